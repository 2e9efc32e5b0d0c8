"""Tests the README's embedding example on pretrained models."""

import numpy as np
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import onnxweld

pytestmark = pytest.mark.real

MODEL = "Xenova/all-MiniLM-L6-v2"
TEXTS = ["Hello.", "A welder joins two plates along one seam.", "Rain is likely over the hills tonight, " * 12]


def compute_embeddings(model, tokenizer):
    encodings = tokenizer.encode_batch(TEXTS)
    mask = np.array([row.attention_mask for row in encodings])
    feed = {"input_ids": np.array([row.ids for row in encodings]), "attention_mask": mask, "token_type_ids": 0 * mask}
    (hidden_states,) = onnxruntime.InferenceSession(model).run(None, feed)
    pooled = (hidden_states * mask[..., None]).sum(1)
    return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)


def test_fused_minilm_matches_original(tmp_path):
    ((path, report),) = onnxweld.optimize_files(MODEL, tmp_path).items()
    assert (len(report.attention), report.refusals, report.rejections) == (6, (), ())
    assert report.verification.status == "passed"
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    tokenizer.enable_padding()
    original = hf_hub_download(MODEL, "onnx/model.onnx")
    np.testing.assert_allclose(compute_embeddings(path, tokenizer), compute_embeddings(original, tokenizer), atol=1e-5)


@pytest.mark.parametrize(
    "checkpoint",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "intfloat/e5-small-v2",
        "distilbert/distilbert-base-cased-distilled-squad",
    ],
)
def test_exported_checkpoints_skip_padding(checkpoint, tmp_path):
    (report,) = onnxweld.optimize_files(checkpoint, tmp_path, skip_padding=True).values()
    assert (report.rewrites["skip-padding"], report.rejections, report.verification.status) == (1, (), "passed")

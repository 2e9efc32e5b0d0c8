import numpy as np
import pytest
from real.generation import PROMPTS, assert_all_fused

import onnxweld

pytestmark = pytest.mark.real

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def test_sentence_transformers_embeddings_match_pytorch(tmp_path):
    from sentence_transformers import SentenceTransformer

    original = SentenceTransformer(MINILM, backend="onnx", model_kwargs={"export": True})
    original.save_pretrained(str(tmp_path / "original"))
    ((path, report),) = onnxweld.optimize_files(tmp_path / "original", tmp_path / "fast").items()
    assert_all_fused(report, 6)
    optimized = SentenceTransformer(str(tmp_path / "fast"), backend="onnx")
    assert path.samefile(optimized[0].auto_model.path), "the library exports its own model when it finds none"
    np.testing.assert_allclose(optimized.encode(PROMPTS), SentenceTransformer(MINILM).encode(PROMPTS), atol=1e-5)


def test_optimum_features_match_pytorch(tmp_path):
    from optimum.onnxruntime import ORTModelForFeatureExtraction
    from transformers import AutoModel, AutoTokenizer

    ((path, report),) = onnxweld.optimize_files("Xenova/all-MiniLM-L6-v2", tmp_path).items()
    assert_all_fused(report, 6)
    optimized = ORTModelForFeatureExtraction.from_pretrained(tmp_path)
    assert path.samefile(optimized.path)
    inputs = AutoTokenizer.from_pretrained(tmp_path)(PROMPTS, padding=True, return_tensors="pt")
    expected = AutoModel.from_pretrained(MINILM)(**inputs).last_hidden_state.detach()
    np.testing.assert_allclose(optimized(**inputs).last_hidden_state.numpy(), expected.numpy(), atol=1e-4)

"""Tests the WebAssembly build of ONNX Runtime under Node. NODE_PATH must contain the onnxruntime-web package."""

import json
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from graphs import EXPORTS
from huggingface_hub import hf_hub_download
from real.generation import extract_cache, make_empty_cache, run_session

import onnxweld

pytestmark = pytest.mark.real

TEST_DIRECTORY = Path(__file__).parent
WEB_RUNTIME_VERSION = "1.31"  # as in .ci/clients; its GroupQueryAttention lacks the query_seqlens input
IDS = np.random.default_rng(0).integers(3, 60, (2, 9))
RIGHT_PADDED = np.array([[1] * 9, [1] * 6 + [0] * 3])


def get_unpadded_output(outputs, feed):
    """Return the first of `outputs` at the unpadded positions of `feed`."""
    mask = feed["attention_mask"][:, -feed["input_ids"].shape[1] :] == 1
    return np.reshape(next(iter(outputs.values())), (*mask.shape, -1))[mask]


def run_web(path, reference, feeds):
    names = [input_info.name for input_info in reference.get_inputs()]
    tensors = [
        {name: (feed[name].dtype.name, feed[name].ravel().tolist(), feed[name].shape) for name in names}
        for feed in feeds
    ]
    command = ["node", TEST_DIRECTORY / "run_web.cjs", path]
    node = subprocess.run(command, input=json.dumps(tensors), capture_output=True, text=True)
    assert node.returncode == 0, node.stderr
    return list(map(get_unpadded_output, json.loads(node.stdout), feeds, strict=True))


def assert_web_matches(path, reference, feeds):
    expected = [get_unpadded_output(run_session(reference, feed), feed) for feed in feeds]
    np.testing.assert_allclose(np.vstack(run_web(path, reference, feeds)), np.vstack(expected), atol=1e-4)


def test_encoder_matches_native_runtime(tmp_path):
    original = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ((path, report),) = onnxweld.optimize_files(original, tmp_path / "fast.onnx").items()
    assert len(report.attention) == 6
    feed = {"input_ids": IDS + 2000, "attention_mask": RIGHT_PADDED, "token_type_ids": 0 * IDS}
    assert_web_matches(path, onnxruntime.InferenceSession(original), [feed])


@pytest.mark.parametrize("name", ["llama", "gemma2", "gptneox"])
@pytest.mark.parametrize("padding", ["any", "right"])
def test_decoder_prefill_and_decode_match_native_runtime(tmp_path, name, padding):
    original = EXPORTS / f"{name}.onnx"
    ((path, report),) = onnxweld.optimize_files(
        original, tmp_path / "fast.onnx", padding=padding, runtime_version=WEB_RUNTIME_VERSION
    ).items()
    assert len(report.attention) == 2
    reference = onnxruntime.InferenceSession(original)
    mask = RIGHT_PADDED[:, ::-1] if padding == "any" else np.ones_like(IDS)
    positions = np.maximum(mask.cumsum(1) - 1, 0)
    prompt = {"input_ids": IDS[:, :-1], "attention_mask": mask[:, :-1], "position_ids": positions[:, :-1]}
    prompt |= make_empty_cache(reference, len(IDS))
    step = {"input_ids": IDS[:, -1:], "attention_mask": mask, "position_ids": positions[:, -1:]}
    assert_web_matches(path, reference, [prompt, step | extract_cache(run_session(reference, prompt))])


@pytest.mark.parametrize("precision", ["int8", "int4", "fp16"])
def test_quantization_error_is_close_to_native_runtime(tmp_path, precision):
    """Compare each build with the original model, since the two builds have different integer kernels."""
    original, path = TEST_DIRECTORY.parent / "exports/bert.onnx", tmp_path / "small.onnx"
    options = {"precision": precision, "max_error": 0.1, "runtime_version": WEB_RUNTIME_VERSION}
    (report,) = onnxweld.optimize_files(original, path, **options).values()
    assert report.bytes_after < report.bytes_before
    feed = {"input_ids": IDS, "attention_mask": RIGHT_PADDED, "token_type_ids": 0 * IDS}
    reference, lossy = onnxruntime.InferenceSession(original), onnxruntime.InferenceSession(path)
    exact, native = (get_unpadded_output(run_session(session, feed), feed) for session in (reference, lossy))
    (web,) = run_web(path, reference, [feed])
    assert np.linalg.norm(web - exact) < 1.25 * np.linalg.norm(native - exact)

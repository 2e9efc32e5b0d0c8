"""The int8 KV cache, and the logits that speculative decoding needs."""

import numpy as np
import onnxruntime as ort
import pytest
from graphs import assert_close, build_decoder, build_encoder, count_ops, create_session, make_token_feed, run_model

import onnxweld
from onnxweld.errors import OnnxweldError


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    path = tmp_path_factory.mktemp("samples") / "texts.npz"
    np.savez(path, **make_token_feed(build_decoder(), 12, 40, padding="none"))
    return path


@pytest.fixture(scope="module")
def right_padded_result(samples):
    return onnxweld.optimize(build_decoder(), cache="int8", padding="right", samples=samples)


def decode_in_chunks(model, chunk_lengths, capacity=None):
    """Return the logits of one sequence fed in chunks, with a dynamic cache or a shared buffer of `capacity` tokens."""
    ort_session, full_feed = (
        create_session(model, optimize=True),
        make_token_feed(build_decoder(), 1, sum(chunk_lengths), seed=5),
    )
    past_inputs = [value for value in ort_session.get_inputs() if value.name.startswith("past")]
    dtype = np.int8 if "int8" in past_inputs[0].type else np.float32
    cache = {
        value.name: ort.OrtValue.ortvalue_from_numpy(np.zeros((1, 2, capacity or 0, 16), dtype))
        for value in past_inputs
    }
    logits, stop = [], 0
    for chunk_length in chunk_lengths:
        binding, stop = ort_session.io_binding(), stop + chunk_length
        binding.bind_output("logits")
        for name in ("input_ids", "position_ids", "attention_mask"):
            binding.bind_cpu_input(name, full_feed[name][:, 0 if "mask" in name else stop - chunk_length : stop].copy())
        for name, buffer in cache.items():
            present = name.replace("past_key_values", "present")
            binding.bind_ortvalue_input(name, buffer)
            binding.bind_ortvalue_output(present, buffer) if capacity else binding.bind_output(present)
        ort_session.run_with_iobinding(binding)
        chunk_logits, *presents = binding.get_outputs()
        logits.append(chunk_logits.numpy().copy())
        cache = cache if capacity else dict(zip(cache, presents, strict=True))
    return np.hstack(logits)


@pytest.mark.parametrize("capacity", [None, 64])
@pytest.mark.parametrize("chunk_lengths", [(20, 1, 1, 6, 1), (1, 1, 9, 2)])
def test_int8_cache_works_with_dynamic_and_shared_buffers(right_padded_result, chunk_lengths, capacity):
    expected, actual = (
        decode_in_chunks(build_decoder(), chunk_lengths),
        decode_in_chunks(right_padded_result.model, chunk_lengths, capacity),
    )
    assert 1e-4 < np.linalg.norm(actual - expected) / np.linalg.norm(expected) < 0.03


def test_int8_cache_error_is_measured_in_decode_steps(right_padded_result, samples):
    assert 1e-6 < right_padded_result.report.quantization.error < 0.02
    assert "--cache int8" in right_padded_result.report.narrowing
    with pytest.raises(OnnxweldError, match="cannot meet the budget"):
        onnxweld.optimize(build_decoder(), cache="int8", samples=samples, max_error=1e-7)


def test_int8_cache_supports_any_padding_and_int8_weights(samples):
    model = onnxweld.optimize(build_decoder(), cache="int8", precision="int8", samples=samples).model
    assert count_ops(model)["If"] == 4
    assert 0 < onnxweld.compare(build_decoder(), model, samples=samples).outputs[0].error < 0.1
    assert len(onnxweld.benchmark(build_decoder(), model, seconds=0.01)) == 4


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (build_encoder(), {}, "has none"),
        (build_decoder(), {}, "real text"),
        (build_decoder(size=12), {}, "read only by GroupQueryAttention"),
        (build_decoder(), {"target": "webgpu"}, "--target cpu"),
        (build_decoder(), {"verify": False}, "calibrated"),
    ],
)
def test_int8_cache_rejects_unsupported_models_and_options(model, options, message):
    with pytest.raises(OnnxweldError, match=message):
        onnxweld.optimize(model, cache="int8", **options)


@pytest.mark.parametrize(("batch", "tokens", "past"), [(1, 40, 0), (1, 17, 9), (3, 40, 0), (1, 1, 30)])
def test_speculate_returns_logits_of_last_17_tokens(batch, tokens, past):
    result = onnxweld.optimize(build_decoder(), speculate=True, verify=False)
    assert result.report.rewrites["unread-positions"] >= 1
    feed = make_token_feed(build_decoder(), batch, tokens, past)
    expected, actual = (run_model(model, feed)[0] for model in (build_decoder(), result.model))
    lengths = feed["attention_mask"].sum(axis=1) - past
    for row, length in enumerate(lengths):
        assert_close(expected[row, max(length - 17, 0) : length], actual[row, max(length - 17, 0) : length])
    assert not actual[:, : max(lengths.min() - 17, 0)].any()

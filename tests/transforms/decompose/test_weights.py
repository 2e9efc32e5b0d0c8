import numpy as np
import pytest
from quantize.models import (
    compute_norm_error,
    count_operators,
    make_normal,
    optimize_unverified,
    parse_model,
    run_ir_model,
)

from onnxweld.graph.nodes import get_op_name

HIDDEN_STATES = make_normal(9, 2, 5, 32)


def assert_decomposed_and_quantized(original, fused_op, kernel, **feed):
    model, report = optimize_unverified(original)
    assert report.layers
    op_names = set(map(get_op_name, model.graph))
    assert (fused_op in op_names, f"ms.{kernel}" in op_names) == (False, True)
    actual, expected = (np.concatenate([np.ravel(y) for y in run_ir_model(m, **feed)]) for m in (model, original))
    assert compute_norm_error(actual, expected) < 0.02


@pytest.mark.parametrize("attributes", ["transB = 1", "transA = 1, alpha = 0.5, beta = 3.0"])
def test_gemm_is_decomposed_and_quantized(attributes):
    text = f"g (float[32, 32] x) => (float[32, 32] y) {{ y = Gemm<{attributes}>(x, w, bias) }}"
    assert_decomposed_and_quantized(
        parse_model(text, w=make_normal(0, 32, 32), bias=make_normal(1, 32)),
        "Gemm",
        "MatMulIntegerToFloat",
        x=make_normal(2, 32, 32),
    )


def test_attention_with_mask_and_past_is_decomposed():
    text = """g (float[b, s, 32] x, int32[b, t] mask, float[2, b, 2, p, 16] past)
        => (float[b, s, 32] y, float[2, b, 2, t, 16] present) {
        y, present = com.microsoft.Attention<num_heads = 2, unidirectional = 1>(x, w, bias, mask, past) }"""
    original, mask = (
        parse_model(text, w=make_normal(0, 32, 96, scale=0.2), bias=make_normal(1, 96)),
        np.ones((2, 8), np.int32),
    )
    mask[1, :2] = 0
    assert_decomposed_and_quantized(
        original,
        "ms.Attention",
        "MatMulIntegerToFloat",
        x=HIDDEN_STATES,
        mask=mask,
        past=make_normal(2, 2, 2, 2, 3, 16),
    )


def test_attention_with_narrow_values_and_length_mask_is_decomposed():
    text = """g (float[b, s, 32] x, int32[b, s] mask) => (float[b, s, 16] y) {
        n = ReduceSum<keepdims = 0>(mask, axes)
        y = com.microsoft.Attention<num_heads = 2, qkv_hidden_sizes = [32, 32, 16], scale = 0.1>(x, w, bias, n) }"""
    original = parse_model(text, w=make_normal(0, 32, 80, scale=0.2), bias=make_normal(1, 80), axes=[1])
    assert_decomposed_and_quantized(
        original, "ms.Attention", "MatMulIntegerToFloat", x=HIDDEN_STATES, mask=np.tri(2, 5, 2, np.int32)
    )


def test_attention_with_start_end_mask_is_not_decomposed():
    text = """g (float[2, s, 32] x, int32[4] bounds) => (float[2, s, 32] y) {
        y = com.microsoft.Attention<num_heads = 2>(x, w, bias, bounds) }"""
    model, _ = optimize_unverified(parse_model(text, w=make_normal(0, 32, 96), bias=make_normal(1, 96)))
    assert count_operators(model) == {"Attention": 1}


def test_embedding_norm_is_decomposed_and_quantized():
    text = """g (int32[b, s] ids, int32[b, s] mask) => (float[b, s, 32] y, int32[b] lengths) {
        y, lengths = com.microsoft.EmbedLayerNormalization(
            ids, mask, words, positions, segments, gain, shift, mask) }"""
    tables = {"words": make_normal(0, 50, 32), "positions": make_normal(1, 20, 32), "segments": make_normal(2, 2, 32)}
    original = parse_model(text, **tables, gain=make_normal(3, 32), shift=make_normal(4, 32))
    feed = {"ids": np.array([[4, 9, 49], [7, 0, 0]], np.int32), "mask": np.array([[1, 1, 1], [1, 0, 0]], np.int32)}
    assert_decomposed_and_quantized(original, "ms.EmbedLayerNormalization", "GatherBlockQuantized", **feed)

"""Attention behind dynamically quantized projections lowers to QAttention."""

from pathlib import Path

import graphs
import numpy as np
import onnx
import pytest
from graphs import EXPORTS, count_ops, make_token_feed, select_unpadded_tokens
from quantize.models import compute_norm_error, count_operators, make_normal, parse_model, run_ir_model
from scipy.special import softmax

import onnxweld
from onnxweld.runtime.session import Session

DEPTH, SIZE, SCALE, LOWEST = 32, 8, 0.3, float(np.finfo(np.float32).min)
PATTERNS = {
    "integer": """{y}_i = MatMulInteger(xq, {y}_w, xz, {y}_z)  {y}_f = Cast<to = 1>({y}_i)  {y}_t = Mul(xs, {y}_s)
        {y}_m = Mul({y}_f, {y}_t)  {y} = Add({y}_b, {y}_m)""",
    "to float": "{y} = com.microsoft.MatMulIntegerToFloat(xq, {y}_w, xs, {y}_s, xz, {y}_z, {y}_b)",
    "dynamic": "{y} = com.microsoft.DynamicQuantizeMatMul(x, {y}_w, {y}_s, {y}_z, {y}_b)",
}


def make_projection_weights(heads, dtype, names="qkv"):
    rng, width, weights = np.random.default_rng(0), heads * SIZE * 3 // len(names), {}
    for name in names:
        signed = dtype == np.int8
        weights[f"{name}_w"] = (rng.integers(-60, 60, (DEPTH, width)) + 128 * (not signed)).astype(dtype)
        weights[f"{name}_z"] = np.zeros(width, dtype) if signed else rng.integers(120, 136, width).astype(dtype)
        weights[f"{name}_s"] = rng.uniform(0.002, 0.008, width).astype(np.float32)
        weights[f"{name}_b"] = rng.standard_normal(width).astype(np.float32)
    return weights


def optimize_graph(signature, body, weights, pattern="integer", names="qkv"):
    lines = " ".join(PATTERNS[pattern].format(y=name) for name in names)
    quantizer = "xq, xs, xz = DynamicQuantizeLinear(x)" if "xq" in lines else ""
    result = onnxweld.optimize(
        parse_model(f"g {signature} {{ {quantizer}  {lines}  {body} }}", **weights), verify=False
    )
    assert not result.report.rejections
    return result.model


def compute_reference(hidden, weights, heads, mask, past=None, names="qkv"):
    """Compute QAttention in NumPy. With `past` it is causal, and query i aligns to key i + the past length."""
    low, high = min(hidden.min(), 0), max(hidden.max(), 0)
    input_scale = (high - low) / 255
    zero_point = np.rint(-low / input_scale)
    hidden = (np.clip(np.rint(hidden / input_scale) + zero_point, 0, 255) - zero_point) * input_scale
    weight, weight_zero_point, weight_scale, bias = (
        np.concatenate([weights[f"{n}_{part}"] for n in names], -1).astype(float) for part in "wzsb"
    )
    query, key, value = (
        (hidden @ ((weight - weight_zero_point) * weight_scale) + bias)
        .reshape(*hidden.shape[:2], 3, heads, SIZE)
        .transpose(2, 0, 3, 1, 4)
    )
    is_visible = mask[:, None, None, :] != 0
    if past is not None:
        key, value = (np.concatenate(pair, axis=2) for pair in zip(past, (key, value), strict=True))
        is_visible = is_visible & np.tri(hidden.shape[1], key.shape[2], past[0].shape[2], dtype=bool)
    context = softmax(np.where(is_visible, query @ key.swapaxes(2, 3) * SCALE, LOWEST), axis=-1) @ value
    return context.swapaxes(1, 2).reshape(*hidden.shape[:2], -1), key, value


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize(("pattern", "heads"), [("integer", 4), ("to float", 3), ("dynamic", 1)])
def test_padded_encoder_matches_reference_for_each_head_count(dtype, pattern, heads):
    weights = make_projection_weights(heads, dtype)
    signature = f"(float[b, s, {DEPTH}] x, int32[b, s] mask) => (float[b, s, {heads * SIZE}] y)"
    body = f"""y = com.microsoft.MultiHeadAttention<num_heads = {heads}, scale = {SCALE}, mask_filter_value = -1e9>
        (q, k, v, , mask)"""
    model = optimize_graph(signature, body, weights, pattern)
    assert [op for op in count_operators(model) if "MatMul" in op or "Attention" in op] == ["QAttention"]
    assert model.graph[-1].attributes["mask_filter_value"].value == -1e9
    hidden, mask = make_normal(1, 3, 5, DEPTH), np.array([[1, 1, 1, 0, 0], [0, 0, 1, 1, 1], [1, 0, 1, 0, 1]], np.int32)
    np.testing.assert_allclose(
        run_ir_model(model, x=hidden, mask=mask), compute_reference(hidden, weights, heads, mask)[0], atol=1e-4
    )


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("padded", [False, True])
def test_packed_projection_matches_reference_in_prefill_and_decode(dtype, padded):
    weights, cache = make_projection_weights(2, dtype, "p"), f"float[b, 2, past, {SIZE}]"
    signature = f"""(float[b, s, {DEPTH}] x, int32[b, t] mask, {cache} pk, {cache} pv)
        => (float[b, s, 16] y, float[b, 2, t, {SIZE}] nk, float[b, 2, t, {SIZE}] nv)"""
    body = f"""q, k, v = Split<axis = 2, num_outputs = 3>(p)
        y, nk, nv = com.microsoft.MultiHeadAttention<num_heads = 2, scale = {SCALE}, unidirectional = 1
        {(", mask_filter_value = -1e9" if padded else "")}>(q, k, v, , {("mask" if padded else "")}, , pk, pv)"""
    model = optimize_graph(signature, body, weights, names="p")
    [node] = [node for node in model.graph if "Attention" in node.op_type]
    assert (node.op_type, node.attributes["mask_filter_value"].value) == ("QAttention", -1e9 if padded else -1e4)
    mask = np.ones((2, 9), np.int32)
    mask[1, :2] = not padded
    past, total = [np.zeros((2, 2, 0, SIZE), np.float32)] * 2, 0
    with Session(model) as session:
        for token_count in (4, 1, 1, 3):
            hidden, total = make_normal(total, 2, token_count, DEPTH), total + token_count
            output, *present = session.run(
                {"x": hidden, "mask": mask[:, :total], "pk": past[0], "pv": past[1]}
            ).values()
            expected, *expected_present = compute_reference(hidden, weights, 2, mask[:, :total], past, "p")
            is_unpadded = mask[:, total - token_count : total] != 0
            np.testing.assert_allclose(output[is_unpadded], expected[is_unpadded], atol=1e-4)
            np.testing.assert_allclose(present, expected_present, atol=1e-4)
            past = present


@pytest.mark.parametrize(
    "body",
    [
        "y = com.microsoft.MultiHeadAttention<num_heads = 4>(q, k, v, , , bias)",
        "y = com.microsoft.MultiHeadAttention<num_heads = 4>(q, k, x)",
        "r = Relu(k)  y = com.microsoft.MultiHeadAttention<num_heads = 4>(q, r, v)",
        "r = Transpose<perm = [1, 0, 2]>(k)  y = com.microsoft.MultiHeadAttention<num_heads = 4>(q, r, v)",
        "y = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 4>(q, k, v, , , lengths, longest)",
    ],
)
def test_unsupported_attention_is_not_lowered_to_qattention(body):
    signature = "(float[5, 5, 32] x, float[1, 4, 5, 5] bias, int32[5] lengths, int32 longest) => (float[5, 5, 32] y)"
    assert "QAttention" not in count_operators(optimize_graph(signature, body, make_projection_weights(4, np.int8)))


def test_cached_export_has_one_qattention_per_layer():
    original = onnx.load(EXPORTS / "gpt2.onnx")
    model = onnxweld.optimize(original, precision="int8", activations="tensor", verify=False).model
    assert [count_ops(model)[op] for op in ("QAttention", "GroupQueryAttention", "Softmax")] == [8, 0, 0]
    for shape in [(3, 6, 0), (3, 1, 9), (3, 4, 9)]:
        feed = make_token_feed(original, *shape, padding="left")
        is_unpadded = select_unpadded_tokens("logits", feed)
        expected_logits, actual_logits = (
            graphs.run_model(candidate, feed)[0][is_unpadded] for candidate in (original, model)
        )
        unmasked = graphs.run_model(original, feed | {"attention_mask": np.ones_like(feed["attention_mask"])})[0][
            is_unpadded
        ]
        assert (
            compute_norm_error(actual_logits, expected_logits)
            < 0.05
            < compute_norm_error(unmasked, expected_logits) / 2
        )


def test_first_encoder_layer_uses_qattention_and_broadcasts_batch():
    original = graphs.build_encoder()
    model = onnxweld.optimize(original, precision="int8", activations="tensor", verify=False).model
    assert count_ops(model)["QAttention"] == 2
    feed = make_token_feed(original)
    for rows in (1, 3):
        row_feed = feed | {"input_ids": feed["input_ids"][:rows]}
        assert compute_norm_error(*(graphs.run_model(candidate, row_feed)[0] for candidate in (model, original))) < 0.05


@pytest.mark.real
def test_prequantized_model_lowers_to_qattention():
    from huggingface_hub import hf_hub_download

    result = onnxweld.optimize(Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")))
    assert (count_operators(result.model)["QAttention"], result.report.verification.status) == (6, "passed")

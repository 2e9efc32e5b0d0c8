"""Activation quantization: dynamic scales per token, or with `activations="norm"` a static scale after a norm."""

import numpy as np
import pytest
from graphs import build_decoder, build_encoder, count_ops, make_token_feed, select_unpadded_tokens
from graphs import run_model as run_proto
from quantize.models import (
    compute_norm_error,
    count_operators,
    get_layer_schemes,
    make_normal,
    make_samples,
    parse_model,
    quantize_model,
    run_ir_model,
)

import onnxweld

STATIC, PER_TOKEN = "int8 after a norm", "int8 per token"
LARGE_SAMPLE_SET = make_samples(x=make_normal(0, 4, 600, 64))  # half of the rows calibrate


def build_linear_model(nodes, opset=18):
    """Build `y = h @ w + bias`, where the ONNX text `nodes` computes `h` from the input `x`."""
    text = f"g (float[b, s, 64] x) => (float[b, s, 32] y) {{ {nodes}  p = MatMul(h, w)  y = Add(bias, p) }}"
    weights = {
        "gain": 1 + make_normal(1, 64, scale=0.1),
        "w": make_normal(2, 64, 32),
        "bias": make_normal(3, 32, scale=5),
    }
    return parse_model(text, opset=opset, **weights)


@pytest.mark.parametrize(
    ("nodes", "scheme_name"),
    [
        ("h = LayerNormalization(x, gain)", STATIC),
        ("n = LayerNormalization(x, gain)  h = Mul(gain, n)", STATIC),
        ("h = com.microsoft.SkipSimplifiedLayerNormalization(x, x, gain)", STATIC),
        ("n = LayerNormalization(x, gain)  h = com.microsoft.MultiHeadAttention<num_heads = 2>(n, n, n)", STATIC),
        # Near misses: the range of h scales with that of x
        ("h = Identity(x)", PER_TOKEN),
        ("n = LayerNormalization(x, gain)  h = Add(n, x)", PER_TOKEN),
        ("n, m, v, h = com.microsoft.SkipSimplifiedLayerNormalization(x, x, gain)", PER_TOKEN),
        ("n = LayerNormalization(x, gain)  h = com.microsoft.MultiHeadAttention<num_heads = 2>(n, n, x)", PER_TOKEN),
    ],
)
def test_static_scale_requires_normalized_input(nodes, scheme_name):
    original = build_linear_model(nodes)
    model, report = quantize_model(original, LARGE_SAMPLE_SET, activations="norm", max_error=1)
    assert get_layer_schemes(report) == {"w": scheme_name}
    assert count_operators(model)["ReduceMax"] == (scheme_name == PER_TOKEN)
    for input_scale in (1, 1000):
        x = make_normal(5, 2, 9, 64, scale=input_scale)
        assert compute_norm_error(run_ir_model(model, x=x), run_ir_model(original, x=x)) < 0.04


@pytest.mark.parametrize(
    ("samples", "options"),
    [(make_samples(x=make_normal(0, 3, 99, 64)), {"activations": "norm"}), (LARGE_SAMPLE_SET, {})],
)
def test_static_scale_requires_option_and_enough_tokens(samples, options):
    assert get_layer_schemes(
        quantize_model(build_linear_model("h = LayerNormalization(x, gain)"), samples, **options)[1]
    ) == {"w": PER_TOKEN}


def test_static_scale_fuses_bias_and_is_batch_invariant(tmp_path):
    options = {"precision": "int8", "activations": "norm", "samples": tmp_path / "many.npz"}
    np.savez(options["samples"], **LARGE_SAMPLE_SET.feeds[0])
    model = onnxweld.optimize(build_linear_model("h = LayerNormalization(x, gain)"), **options).model
    assert count_operators(model) == {"LayerNormalization": 1, "QuantizeLinear": 1, "MatMulIntegerToFloat": 1}
    x = make_normal(5, 3, 9, 64)
    np.testing.assert_array_equal(run_ir_model(model, x=x)[:1], run_ir_model(model, x=x[:1]))


@pytest.mark.parametrize(("opset", "div_count"), [(18, 1), (21, 0)])
def test_nonnegative_input_gets_asymmetric_zero_point(opset, div_count):
    text = "g (float[b, s, 64] x) => (float[b, s, 64] y) { y = MatMul(x, w) }"
    original, x = parse_model(text, opset=opset, w=np.eye(64, dtype=np.float32)), np.abs(make_normal(1, 3, 50, 64))
    symmetric, asymmetric = (
        quantize_model(original, make_samples(x=data))[0] for data in (make_normal(2, 3, 200, 64), x)
    )
    assert (count_operators(symmetric)["ReduceMin"], count_operators(asymmetric)["ReduceMin"]) == (0, 1)
    assert count_operators(symmetric)["Div"] == count_operators(asymmetric)["Div"] == div_count
    assert compute_norm_error(run_ir_model(asymmetric, x=x), x) < 0.6 * compute_norm_error(
        run_ir_model(symmetric, x=x), x
    )
    # Tokens of the opposite sign are not clipped, and an all-zero token stays zero.
    negated = -x * np.array([1, 1e4, 0], np.float32)[:, None, None]
    y = run_ir_model(asymmetric, x=negated)
    assert max(compute_norm_error(y[row], negated[row]) for row in (0, 1)) < 0.04 and not y[2].any()
    assert run_ir_model(asymmetric, x=x[:, :0]).shape == (3, 0, 64)


@pytest.mark.parametrize(
    ("build_model", "options", "kernel"),
    [
        (build_encoder, {}, "Attention"),
        (build_encoder, {"skip_padding": True}, "Attention"),
        (build_decoder, {}, "GroupQueryAttention"),
    ],
)
@pytest.mark.slow
def test_transformer_uses_per_token_scales_only_after_activation_functions(build_model, options, kernel, tmp_path):
    model = build_model()
    np.savez(tmp_path / "samples.npz", **make_token_feed(model, batch=64, tokens=40, padding="none"))
    options = options | {"precision": "int8", "activations": "norm", "max_error": 0.1}
    result = onnxweld.optimize(model, samples=tmp_path / "samples.npz", **options)
    op_counts = count_ops(result.model)
    assert (op_counts[kernel], op_counts["Div"], op_counts["BiasGelu"]) == (2, 0, 0)
    assert list(get_layer_schemes(result.report.quantization).values()).count(PER_TOKEN) == 2
    feed = make_token_feed(model, padding="left", seed=1)
    expected, actual = (run_proto(proto, feed)[0][select_unpadded_tokens("", feed)] for proto in (model, result.model))
    assert compute_norm_error(actual, expected) < 0.06
    reoptimized = onnxweld.optimize(result.model, verify=False).model
    assert count_ops(reoptimized)[kernel] == 2

"""Conversion to fp16, and the values that must stay in fp32."""

import numpy as np
import onnx_ir as ir
import pytest
from quantize.models import (
    build_linear,
    compute_norm_error,
    count_operators,
    get_layer_schemes,
    make_normal,
    make_samples,
    parse_model,
    quantize_model,
    run_ir_model,
)

from onnxweld.analysis.inference import Inference
from onnxweld.inputs.samples import Samples

INPUT = make_normal(9, 3, 8, 32)
F16, F32 = ir.DataType.FLOAT16, ir.DataType.FLOAT


def get_output_dtypes(model, op_type):
    inference = Inference.from_model(model)
    return [inference.get_dtype(node.outputs[0]) for node in model.graph if node.op_type == op_type]


@pytest.mark.parametrize(("fp16_io", "dtype", "cast_count"), [(False, F32, 2), (True, F16, 0)])
def test_io_types_change_only_with_fp16_io(fp16_io, dtype, cast_count):
    weight = make_normal(0, 32, 32)
    model, _ = quantize_model(build_linear(weight), make_samples(x=INPUT), precision="fp16", fp16_io=fp16_io)
    assert [(value.name, value.dtype) for value in (*model.graph.inputs, *model.graph.outputs)] == [
        ("x", dtype),
        ("y", dtype),
    ]
    assert (get_output_dtypes(model, "MatMul"), count_operators(model)["Cast"]) == ([F16], cast_count)
    assert (
        compute_norm_error(run_ir_model(model, x=INPUT.astype(dtype.numpy())).astype(np.float32), INPUT @ weight) < 1e-3
    )


def test_overflowing_values_stay_in_fp32():
    text = """g (float[b, s, 32] x) => (float[b, s, 32] y) {
        a = MatMul(x, small)  h = MatMul(a, large)  n = LayerNormalization(h, gain)  y = MatMul(n, last) }"""
    weights = {
        "small": make_normal(0, 32, 32),
        "large": make_normal(1, 32, 32, scale=3000),
        "last": make_normal(2, 32, 32),
    }
    original = parse_model(text, gain=np.ones(32, np.float32), **weights)
    model, report = quantize_model(original, make_samples(x=INPUT), precision="fp16")
    assert (get_output_dtypes(model, "MatMul"), get_output_dtypes(model, "LayerNormalization")) == (
        [F16, F32, F16],
        [F32],
    )
    assert (get_layer_schemes(report)["large"], report.kept_higher) == ("unquantized", ("large",))
    assert compute_norm_error(run_ir_model(model, x=INPUT), run_ir_model(original, x=INPUT)) < 2e-3


@pytest.mark.parametrize(
    "attention",
    [
        "y = com.microsoft.MultiHeadAttention<num_heads = 2, mask_filter_value = -3.4e38>(q, x, x, , mask)",
        """keep = Cast<to = 9>(mask)  row = Unsqueeze(keep, axes)  b = Where(row, zero, fill)  bias = Expand(b, grid)
        y = com.microsoft.MultiHeadAttention<num_heads = 2>(q, x, x, , , bias)""",
        """keep = Cast<to = 9>(mask)  row = Unsqueeze(keep, axis)  b = Where(row, zero, fill)
        k = Transpose<perm = [0, 2, 1]>(x)  s = MatMul(q, k)  m = Add(s, b)  p = Softmax(m)  y = MatMul(p, x)""",
    ],
)
def test_mask_stays_finite_after_calibration_without_padding(attention):
    text = f"g (float[b, 8, 32] x, int32[b, 8] mask) => (float[b, 8, 32] y) {{ q = MatMul(x, w)  {attention} }}"
    constants = {"axes": [1, 2], "axis": [1], "grid": [1, 1, 8, 8], "zero": np.float32(0), "fill": np.finfo("f").min}
    original, mask = parse_model(text, w=make_normal(0, 32, 32, scale=0.05), **constants), np.ones((3, 8), np.int32)
    model, _ = quantize_model(original, make_samples(x=INPUT, mask=mask), precision="fp16")
    assert get_output_dtypes(model, "MatMul")[0] == F16
    mask[1, 5:] = mask[2] = 0
    for node in model.graph:
        assert node.attributes.get_float("mask_filter_value", 0) > -65504
        if node.op_type == "Cast" and node.attributes["to"].value == F16:
            node.outputs[0].dtype = F16
            model.graph.outputs.append(node.outputs[0])
    y, *fp16_outputs = run_ir_model(model, x=INPUT, mask=mask)
    assert all(np.isfinite(array).all() for array in (y, *fp16_outputs))
    assert compute_norm_error(y[:2], run_ir_model(original, x=INPUT, mask=mask)[:2]) < 2e-3


def test_positions_and_epsilons_stay_in_fp32():
    text = """g (float[b, s, 32] x, int64[s, 1] positions) => (float[b, s, 32] y) {
        p = Cast<to = 1>(positions)  angle = Mul(p, freqs)  c = Cos(angle)
        h = MatMul(x, w)  r = Mul(h, c)  y = Add(r, epsilon) }"""
    original = parse_model(text, w=make_normal(0, 32, 32), freqs=make_normal(1, 32), epsilon=np.float32(1e-12))
    positions = np.arange(8)[:, None]
    model, _ = quantize_model(
        original, Samples([{"x": INPUT, "positions": positions}], "small positions"), precision="fp16"
    )
    assert (get_output_dtypes(model, "Mul"), get_output_dtypes(model, "Add")) == ([F32, F16], [F32])
    large_position_feed = {"x": INPUT, "positions": positions + 9001}
    assert (
        compute_norm_error(run_ir_model(model, **large_position_feed), run_ir_model(original, **large_position_feed))
        < 2e-3
    )


def test_float_timestep_stays_in_fp32():
    text = """g (float[b, s, 32] x, float[b] t) => (float[b, s, 32] y) {
        column = Unsqueeze(t, axes)  angle = Mul(column, freqs)  c = Sin(angle)  h = MatMul(x, w)  y = Add(h, c) }"""
    original = parse_model(text, w=make_normal(0, 32, 32, scale=0.2), freqs=make_normal(1, 32), axes=[1, 2])
    model, _ = quantize_model(original, make_samples(x=INPUT, t=np.zeros(3, np.float32)), precision="fp16")
    large_position_feed = {"x": INPUT, "t": np.array([999.3, 4001.7, 9001.1], np.float32)}
    assert get_output_dtypes(model, "MatMul") == [F16]
    assert (
        compute_norm_error(run_ir_model(model, **large_position_feed), run_ir_model(original, **large_position_feed))
        < 2e-3
    )

"""int8 and int4 quantization of matrix multiplications and embedding tables."""

import graphs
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

import onnxweld
from onnxweld.config.options import Options
from onnxweld.errors import OnnxweldError
from onnxweld.graph.nodes import F32
from onnxweld.runtime import workers
from onnxweld.targets import CPU, Target, resolve_target


def make_target_with_kernels(*kernels):
    class LimitedTarget(Target):
        def supports_kernel(self, kernel, dtype):
            return kernel in kernels

    return LimitedTarget(**vars(CPU))


def make_outlier_array(seed, *shape):
    x = make_normal(seed, *shape)
    x[..., [3, 20]] *= 60
    return x


@pytest.mark.parametrize("in_features", [64, 50])
@pytest.mark.parametrize(
    ("options", "calibrated", "scheme_name", "kernel", "tolerance"),
    [
        ({}, True, "int8 per token", "MatMulIntegerToFloat", 0.015),
        ({}, False, "int8 per token, rotated", "MatMulIntegerToFloat", 0.015),
        ({"activations": "tensor"}, True, "int8 per tensor", "DynamicQuantizeMatMul", 0.02),
        ({"target": make_target_with_kernels("ms.MatMulNBits")}, True, "int8 per block", "MatMulNBits", 0.01),
        ({"precision": "int4"}, True, "int4", "MatMulNBits", 0.1),
        ({"precision": "int4"}, False, "int4", "MatMulNBits", 0.1),
    ],
)
def test_each_scheme_computes_the_product(in_features, options, calibrated, scheme_name, kernel, tolerance):
    weight, x = make_normal(0, in_features, 40), make_normal(1, 2, 9, in_features)
    model, report = quantize_model(
        build_linear(weight), make_samples(x=make_normal(2, 3, 200, in_features)) if calibrated else None, **options
    )
    assert get_layer_schemes(report) == {"w": scheme_name}
    assert count_operators(model)[kernel] == 1
    assert "w" not in model.graph.initializers
    assert compute_norm_error(run_ir_model(model, x=x), x @ weight) < tolerance


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_output_row_is_independent_of_other_batch_rows(precision):
    model, _ = quantize_model(build_linear(make_normal(0, 64, 32)), None, precision=precision)
    x = make_normal(1, 3, 5, 64)
    rescaled = x * np.array([1, 1e4, 0], np.float32)[:, None, None]
    y, rescaled_y = run_ir_model(model, x=x), run_ir_model(model, x=rescaled)
    np.testing.assert_array_equal(y[0], rescaled_y[0])
    assert not rescaled_y[2].any()


def test_empty_sequence_retrips_empty_output():
    model, _ = quantize_model(build_linear(make_normal(0, 64, 32)), None)
    assert run_ir_model(model, x=make_normal(1, 2, 0, 64)).shape == (2, 0, 32)


@pytest.mark.parametrize("is_norm_shared", [False, True])
def test_smoothing_is_folded_into_norm_only_without_other_consumers(is_norm_shared):
    text = f"""g (float[b, s, 64] x) => (float[b, s, 64] y) {{
        n = LayerNormalization(x, gain, shift)
        p = MatMul(n, w)  q = MatMul(n, v)
        y = Sum(p, q, {"n" if is_norm_shared else "x"}) }}"""
    weights = {
        name: make_normal(seed, 64, 64) / np.abs(make_outlier_array(9, 1, 64) / make_normal(9, 1, 64)).T
        for seed, name in enumerate("wv")
    }
    original = parse_model(
        text, gain=make_outlier_array(0, 64) / make_normal(0, 64), shift=make_normal(3, 64), **weights
    )
    model, report = quantize_model(original, make_samples(x=make_normal(4, 3, 100, 64)))
    assert set(get_layer_schemes(report).values()) == {"int8 per token"}
    assert count_operators(model)["QuantizeLinear"] == 1
    assert (
        count_operators(model)["Mul"] == 3 + is_norm_shared
    )  # one computes the scales, and one per product applies them
    x = make_normal(5, 2, 7, 64)
    assert compute_norm_error(run_ir_model(model, x=x), run_ir_model(original, x=x)) < 0.015


@pytest.mark.parametrize(("precision", "tolerance"), [("int8", 0.03), ("int4", 0.16)])
def test_smoothing_is_folded_through_gated_mlp(precision, tolerance):
    text = """g (float[b, s, 64] x) => (float[b, s, 32] y) {
        g = MatMul(x, gate)  u = MatMul(x, up)  a = Sigmoid(g)  h = Mul(a, u)  y = MatMul(h, down) }"""
    outliers = make_outlier_array(0, 64) / make_normal(0, 64)
    weights = {"gate": make_normal(1, 64, 64, scale=0.1), "up": make_normal(2, 64, 64) * outliers}
    original = parse_model(text, **weights, down=make_normal(3, 64, 32) / outliers[:, None])
    model, report = quantize_model(
        original, make_samples(x=make_normal(4, 3, 200, 64)), precision=precision, max_error=1
    )
    assert set(get_layer_schemes(report).values()) == {"int4" if precision == "int4" else "int8 per token"}
    assert [node.inputs[0].name for node in model.graph if "smoothing" in str(node.inputs[-1].name)] in ([], ["x"])
    x = make_normal(5, 2, 7, 64)
    assert compute_norm_error(run_ir_model(model, x=x), run_ir_model(original, x=x)) < tolerance


@pytest.mark.parametrize("embedding_size", [64, 40])
@pytest.mark.parametrize(("precision", "copy_count", "tolerance"), [("int4", 1, 0.12), ("int8", 2, 0.02)])
def test_tied_embedding_shares_blockwise_weights_with_head(embedding_size, precision, copy_count, tolerance):
    text = f"""g (int64[b, s] ids) => (float[b, s, 600] scores, float[b, s, {embedding_size}] rows) {{
        rows = Gather(table, ids)  h = Mul(rows, gain)  head = Transpose(table)  scores = MatMul(h, head) }}"""
    gain = make_outlier_array(1, embedding_size) / make_normal(1, embedding_size)
    original = parse_model(text, table=make_normal(0, 600, embedding_size, scale=0.01), gain=gain)
    ids = np.random.default_rng(0).integers(-600, 600, (3, 100))
    model, report = quantize_model(original, make_samples(ids=ids), precision=precision, max_error=1)
    assert (len(report.layers), count_operators(model)["GatherBlockQuantized"]) == (1, 1)
    assert sum(value.const_value.size > 9000 for value in model.graph.initializers.values()) == copy_count
    assert "table" not in model.graph.initializers
    for actual, expected in zip(run_ir_model(model, ids=ids), run_ir_model(original, ids=ids), strict=True):
        assert compute_norm_error(actual, expected) < tolerance * (1 + (precision == "int4"))


@pytest.mark.parametrize(
    ("embedding_size", "runtime_version", "bits_and_block"),
    [(64, None, (4, 64)), (64, "1.26", (4, 32)), (96, "1.26", (8, 32)), (128, "1.26", (4, 64))],
)
def test_embedding_zero_points_are_byte_aligned_for_old_runtime(embedding_size, runtime_version, bits_and_block):
    text = f"g (int64[b, s] ids) => (float[b, s, {embedding_size}] rows) {{ rows = Gather(table, ids) }}"
    original, ids = parse_model(text, table=make_normal(0, 50, embedding_size)), np.arange(50)[None]
    target = resolve_target(Options(runtime_version=runtime_version).rewrite_spec, CPU.runtime_version)
    model, _ = quantize_model(original, None, target, precision="int4")
    (lookup,) = (node.attributes for node in model.graph if node.op_type == "GatherBlockQuantized")
    assert (lookup["bits"].value, lookup["block_size"].value) == bits_and_block
    assert compute_norm_error(run_ir_model(model, ids=ids), run_ir_model(original, ids=ids)) < 0.12


def test_position_embedding_is_not_quantized():
    text = """g (int64[b, s] ids) => (float[b, s, 32] y) {
        a = Gather(words, ids)  p = Gather(positions, ids)  y = Add(a, p) }"""
    _, report = quantize_model(
        parse_model(text, words=make_normal(0, 99, 32), positions=make_normal(1, 20, 32)), None, precision="int4"
    )
    assert get_layer_schemes(report) == {"words": "int4"}


@pytest.mark.parametrize("precision", ["int8", "int4", "fp16"])
def test_if_branches_share_weight_when_calibration_executes_one(precision):
    text = """g (float[b, s, 64] x, bool flag) => (float[b, s, 64] y) {
        y = If(flag) <
            then_branch = yes () => (float[b, s, 64] p) { r = Relu(x)  p = MatMul(r, w) },
            else_branch = no () => (float[b, s, 64] q) { t = Tanh(x)  u = MatMul(t, w)  q = MatMul(u, v) } > }"""
    original = parse_model(text, w=make_normal(0, 64, 64), v=make_normal(1, 64, 64))
    model, report = quantize_model(
        original, make_samples(x=make_normal(2, 3, 200, 64), flag=np.array(True)), precision=precision
    )
    if precision == "int8":
        assert get_layer_schemes(report) == {"w": "int8 per token", "v": "int8 per token, rotated"}
    assert sum(value.const_value.size >= 2048 for value in model.graph.initializers.values()) == 2
    assert not {"w", "v"} & set(model.graph.initializers)
    for flag in (True, False):
        feed = {"x": make_normal(3, 2, 5, 64), "flag": np.array(flag)}
        assert (
            compute_norm_error(run_ir_model(model, **feed), run_ir_model(original, **feed))
            < {"int8": 0.02, "int4": 0.15, "fp16": 0.002}[precision]
        )


def test_loop_body_is_quantized_without_statistics():
    text = """g (float[b, s, 64] x) => (float[b, s, 64] y) {
        y = Loop(trips, , x) <body = step (int64 i, bool go, float[b, s, 64] h) => (bool again, float[b, s, 64] next) {
            again = Identity(go)  next = MatMul(h, w) }> }"""
    original, x = parse_model(text, w=make_normal(0, 64, 64), trips=np.array(2)), make_normal(1, 3, 9, 64)
    model, report = quantize_model(original, make_samples(x=x))
    assert get_layer_schemes(report) == {"w": "int8 per token, rotated"}
    assert compute_norm_error(run_ir_model(model, x=x), run_ir_model(original, x=x)) < 0.02


def test_activation_of_unknown_type_and_rank_is_quantized():
    text = """g (float[b, s, 64] x) => (float[b, s, 64] y) {
        parts = SequenceConstruct(x, x)  joined = ConcatFromSequence<axis = 0>(parts)  y = MatMul(joined, w) }"""
    original, x = parse_model(text, w=make_normal(0, 64, 64)), make_normal(1, 3, 9, 64)
    for samples in (make_samples(x=x), None):
        model, _ = quantize_model(original, samples)
        assert count_operators(model)["MatMulIntegerToFloat"] == 1
        assert compute_norm_error(run_ir_model(model, x=x), run_ir_model(original, x=x)) < 0.02


def test_overridable_initializer_is_not_quantized():
    text = "g (float[b, 64] x, float[64, 64] w) => (float[b, 64] y) { y = MatMul(x, w) }"
    model, report = quantize_model(parse_model(text, w=make_normal(0, 64, 64)), None)
    assert (report.layers, count_operators(model)) == ((), {"MatMul": 1})


@pytest.mark.parametrize("precision", ["int8", "int4", "auto"])
def test_quantization_without_samples_reads_no_weights_and_runs_no_model(precision, monkeypatch):
    original = build_linear(make_normal(0, 64, 32))
    unreadable = ir.LazyTensor(lambda: pytest.fail("read"), F32, ir.Shape([64, 32]), name="w")
    original.graph.initializers["w"].const_value = unreadable
    monkeypatch.setattr(workers, "acquire_worker", lambda: pytest.fail("run"))
    model, report = quantize_model(original, None, precision=precision)
    assert "w" not in model.graph.initializers
    assert (report.error, report.measured_on, report.calibrated) == (None, None, False)


def test_infinite_weights_are_rejected():
    weight = make_normal(0, 64, 32)
    weight[3, 4] = np.inf
    model, _ = quantize_model(build_linear(weight), None)
    with pytest.raises(OnnxweldError, match=r"'w'.*infinite"):
        run_ir_model(model, x=make_normal(1, 1, 1, 64))


def test_target_without_integer_kernels_is_rejected():
    with pytest.raises(OnnxweldError, match="target has no kernels"):
        quantize_model(build_linear(make_normal(0, 64, 32)), None, make_target_with_kernels())


def test_smoothing_is_folded_through_split_of_packed_projection():
    text = """g (float[b, s, 64] x) => (float[b, s, 32] y) {
        p = MatMul(x, packed)  g, u = Split<axis = 2>(p, sizes)  a = Sigmoid(g)  h = Mul(a, u)  y = MatMul(h, down) }"""
    outliers = make_outlier_array(0, 64) / make_normal(0, 64)
    packed_weight = np.hstack([make_normal(1, 64, 64, scale=0.1), make_normal(2, 64, 64) * outliers])
    original = parse_model(text, packed=packed_weight, sizes=[64, 64], down=make_normal(3, 64, 32) / outliers[:, None])
    model, _ = quantize_model(original, make_samples(x=make_normal(4, 3, 200, 64)))
    assert {node.inputs[0].name for node in model.graph if "smoothing" in str(node.inputs[-1].name)} <= {"x"}
    assert count_operators(model)["Split"] == 1
    x = make_normal(5, 2, 7, 64)
    assert compute_norm_error(run_ir_model(model, x=x), run_ir_model(original, x=x)) < 0.03


@pytest.mark.parametrize(("precision", "tolerance"), [("int8", 0.02), ("int4", 0.1)])
def test_quantized_fp16_model_is_correct_without_runtime_optimizations(precision, tolerance):
    original = graphs.build_encoder(1, dtype=np.float16)
    model, feed = onnxweld.optimize(original, precision=precision, verify=False).model, graphs.make_token_feed(original)
    expected, actual = (graphs.run_model(proto, feed)[0].astype(np.float32) for proto in (original, model))
    assert compute_norm_error(actual, expected) < tolerance

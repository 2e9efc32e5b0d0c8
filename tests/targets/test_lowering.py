"""Every target's output is correct on the CPU, and uses only kernels in the target's capability table."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from graphs import (
    EXPORTS,
    Graph,
    assert_close,
    build_decoder,
    build_encoder,
    count_ops,
    make_token_feed,
    make_token_feeds,
    optimize_and_compare,
    run_model,
    select_unpadded_tokens,
)
from targets.providers import MODELS

import onnxweld
from onnxweld import OnnxweldError
from onnxweld.config.options import Options
from onnxweld.runtime.installation import get_runtime_version
from onnxweld.runtime.session import Session
from onnxweld.targets import resolve_target

KERNELS = ("Attention", "GroupQueryAttention", "MultiHeadAttention")
TARGET_OPTIONS = [{"target": name} for name in ("cpu", "cuda", "dml", "onnx", "webgpu")] + [{"runtime_version": "1.21"}]


def lower_and_compare(model, **options):
    return optimize_and_compare(model, make_token_feeds(model), where=select_unpadded_tokens, options=options)


def assert_valid(model):
    """Run the ONNX checker, after declaring the output ranks that it requires and the test models omit."""
    for output, array in zip(model.graph.output, run_model(model, make_token_feed(model)), strict=True):
        output.CopyFrom(onnx.helper.make_tensor_value_info(output.name, onnx.TensorProto.FLOAT, [None] * array.ndim))
    onnx.checker.check_model(model, full_check=True)


def find_nodes(model, op_type):
    return [node for node in model.graph.node if node.op_type == op_type]


def read_value(model, name, feed):
    probed = onnx.ModelProto.FromString(model.SerializeToString())
    probed.graph.output.append(onnx.ValueInfoProto(name=name))
    return run_model(probed, feed)[-1]


@pytest.mark.parametrize("options", TARGET_OPTIONS, ids=str)
@pytest.mark.parametrize("name", [name for name in MODELS if name != "softcap"])
def test_output_uses_only_supported_kernels(name, options):
    checked = lower_and_compare(MODELS[name](), **options)
    assert sum(checked.ops[kernel] for kernel in KERNELS) == 1 + checked.ops["If"]
    target = resolve_target(Options(**options).rewrite_spec, get_runtime_version())
    for node in ir.from_proto(checked.model).graph.all_nodes():
        assert not target.get_missing_features(node)
        assert not node.domain or target.supports_kernel(f"ms.{node.op_type}", ir.DataType.FLOAT)


@pytest.mark.parametrize("opset", [None, 14, 17, 20, 24])
@pytest.mark.parametrize("name", ["encoder", "windowed"])
def test_onnx_target_writes_valid_standard_model(name, opset):
    checked = lower_and_compare(MODELS[name](), target="onnx", opset=opset)
    assert_valid(checked.model)
    assert [(entry.domain, entry.version) for entry in checked.model.opset_import] == [("", opset or 23)]
    assert checked.ops["Attention"] == 1 - checked.ops["Softmax"] == ((opset or 23) >= 23)
    assert ["opset 23" in refusal.expected for refusal in checked.report.refusals] == [True] * checked.ops["Softmax"]


def test_unfused_attention_passes_verification_with_fully_masked_queries():
    model = EXPORTS / "gpt2_nopast.onnx"
    checked = onnxweld.optimize(model, target="onnx", opset=21)
    assert (checked.report.rejections, checked.report.rewrites["attention-form"]) == ((), 2)
    assert onnxweld.compare(model, checked.model).equal


def test_opset_without_required_operator_raises():
    graph = Graph(opset=18)
    with pytest.raises(OnnxweldError, match=r"Mish .* cannot be written in opset 17"):
        onnxweld.optimize(graph.model(graph.Mish(graph.input("x", [3]))), target="onnx", opset=17)


@pytest.mark.parametrize(("target", "fused"), [("cpu", True), ("onnx", True), ("webgpu", False), ("dml", False)])
def test_softcap_is_unfused_where_kernel_ignores_it(target, fused):
    checked = lower_and_compare(MODELS["softcap"](), target=target)
    assert checked.ops["Softmax"] == len(checked.report.refusals) == (not fused)


def test_directml_uses_explicit_causal_bias_offset_by_past():
    checked = lower_and_compare(MODELS["decoder"](), target="dml")
    [node] = find_nodes(checked.model, "MultiHeadAttention")
    assert not node.input[4] and "unidirectional" not in {attribute.name for attribute in node.attribute}
    bias = read_value(checked.model, node.input[5], make_token_feed(checked.model, 2, 3, 5, "none"))
    np.testing.assert_array_equal(bias == 0, np.broadcast_to(np.tri(3, 8, 5, dtype=bool), (2, 4, 3, 8)))


@pytest.mark.parametrize("past", [False, True])
def test_directml_qattention_never_uses_unidirectional(past):
    graph = Graph()
    hidden, scale, zero_point = graph.DynamicQuantizeLinear(graph.input("x", ["batch", 5, 16]), outputs=3)
    weights = graph.rng.integers(-60, 60, (16, 48), dtype=np.int8)
    cache = graph.input("past", [2, "batch", 2, 4, 8]) if past else None
    operands = (hidden, weights, graph.weight(48), scale, 0.01, None, zero_point, None, cache)
    model = graph.model(
        *graph.QAttention(*operands, outputs=1 + past, domain="com.microsoft", num_heads=2, unidirectional=1)
    )
    checked = optimize_and_compare(model, options={"target": "dml"})
    assert (checked.ops["QAttention"], checked.ops["MultiHeadAttention"]) == (not past, past)
    assert "unidirectional" not in {attribute.name for node in checked.model.graph.node for attribute in node.attribute}


def test_cuda_uses_lengths_for_right_padding_and_bias_otherwise():
    model, feed = build_encoder(1), make_token_feed(build_encoder(1), 2, 5)
    [node] = find_nodes(lower_and_compare(model, target="cuda").model, "Attention")
    assert not node.input[3] and node.input[5]
    checked = optimize_and_compare(model, [feed], options={"target": "cuda", "padding": "right"})
    lengths = read_value(checked.model, find_nodes(checked.model, "Attention")[0].input[3], feed)
    assert lengths.tolist() == feed["attention_mask"].sum(1).tolist()
    with pytest.raises(Exception, match="padded on the right"):
        run_model(checked.model, make_token_feed(model, 2, 5, padding="left"))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_cuda_uses_gqa_only_in_fp16(precision):
    checked = onnxweld.optimize(build_decoder(1), verify=False, target="cuda", padding="right", precision=precision)
    assert count_ops(checked.model)["GroupQueryAttention"] == (precision == "fp16")


@pytest.mark.parametrize("target", ["cuda", "webgpu"])
def test_gpu_targets_quantize_weights_only(target):
    ops = count_ops(onnxweld.optimize(build_encoder(1), verify=False, target=target, precision="int8").model)
    assert ops["MatMulNBits"] and not any("Integer" in name or "Dynamic" in name for name in ops)


def test_directml_quantizes_fp16_model_blockwise(tmp_path):
    path = EXPORTS / "siglip_fp16.onnx"
    [pixels] = onnx.load(path).graph.input
    shape = [dim.dim_value for dim in pixels.type.tensor_type.shape.dim[1:]]
    np.savez(tmp_path / "images.npz", **{pixels.name: np.random.default_rng(0).normal(size=(10, *shape))})
    checked = onnxweld.optimize(path, target="dml", precision="int8", samples=tmp_path / "images.npz")
    assert any(node.op_type == "MatMulNBits" for node in checked.model.graph)
    assert checked.report.quantization.error < 0.001


def test_int4_reports_minimum_runtime_that_supports_it():
    checked = onnxweld.optimize(EXPORTS / "siglip_fp16.onnx", verify=False, precision="int4")
    assert checked.report.runtime == "1.23"


def test_cuda_skips_padding_in_packed_attention():
    model = build_encoder()
    result = onnxweld.optimize(model, verify=False, target="cuda", skip_padding=True).model
    assert count_ops(result)["PackedMultiHeadAttention"] == 2 and not count_ops(result)["Loop"]
    with Session(ir.from_proto(result)) as session:
        for feed in make_token_feeds(model):
            assert_close(
                run_model(model, feed)[0] * feed["attention_mask"][..., None].astype("f"), *session.run(feed).values()
            )


@pytest.mark.parametrize("options", [*TARGET_OPTIONS[1:5], {"target": "onnx", "opset": 14}], ids=str)
@pytest.mark.parametrize("name", ["encoder", "decoder"])
def test_unsupported_fused_operators_are_decomposed(name, options):
    fused = onnxweld.optimize(MODELS[name](), verify=False, runtime_version="1.21").model
    checked = lower_and_compare(fused, **options)
    target = resolve_target(Options(**options).rewrite_spec, get_runtime_version())
    assert not any(map(target.get_missing_features, ir.from_proto(checked.model).graph))
    assert checked.ops["Softmax"] == ("opset" in options)


def test_standard_operators_are_decomposed_for_older_opset():
    checked = lower_and_compare(
        onnxweld.optimize(build_decoder(1), verify=False, target="onnx").model, target="onnx", opset=17
    )
    assert_valid(checked.model)


@pytest.mark.parametrize("options", [{"target": "dml"}, {"target": "onnx"}, {"target": "onnx", "opset": 14}], ids=str)
@pytest.mark.parametrize("interleaved", [0, 1])
def test_decompositions_preserve_results(interleaved, options):
    graph, contrib = Graph(), {"domain": "com.microsoft"}
    hidden, tables = graph.input("x", ["batch", 5, 16]), [graph.weight(9, 3), graph.weight(9, 3)]
    rotary = {"num_heads": 2, "rotary_embedding_dim": 6, "interleaved": interleaved}
    lengths = graph.input("lengths", ["batch"], np.int32)
    model = graph.model(
        graph.RotaryEmbedding(hidden, [2], *tables, **rotary, **contrib),
        graph.FastGelu(hidden, graph.weight(16), **contrib),
        graph.QuickGelu(hidden, **contrib),
        graph.FusedMatMul(hidden, graph.weight(4, 16), transB=1, alpha=0.5, **contrib),
        graph.SkipSimplifiedLayerNormalization(
            hidden, graph.weight(5, 16), graph.weight(16), graph.weight(16), **contrib
        ),
        graph.MultiHeadAttention(
            hidden, hidden, hidden, graph.weight(48), lengths, num_heads=2, unidirectional=1, **contrib
        ),
    )
    checked = optimize_and_compare(model, options=options, lengths=[5, 2, 3])
    is_dml = options["target"] == "dml"
    assert [len(node.input) for node in find_nodes(checked.model, "SkipSimplifiedLayerNormalization")] == [3] * is_dml
    assert any(node.domain for node in checked.model.graph.node) == is_dml


def test_cpu_decomposes_skip_layer_norm():
    fused = onnxweld.optimize(build_encoder(1), verify=False, target="webgpu").model
    assert (count_ops(fused)["SkipLayerNormalization"], lower_and_compare(fused).ops["SkipLayerNormalization"]) == (
        2,
        0,
    )


@pytest.mark.parametrize("options", [{"target": "onnx"}, {"target": "webgpu"}, {"runtime_version": "1.31"}], ids=str)
def test_unsupported_operator_without_decomposition_raises(options):
    with pytest.raises(OnnxweldError, match=r"GroupQueryAttention .* cannot be decomposed"):
        onnxweld.optimize(onnxweld.optimize(build_decoder(1), verify=False).model, verify=False, **options)


def test_opset_without_kernel_raises_with_operator_name():
    graph = Graph()
    model = graph.model(y=graph.RandomNormalLike(graph.input("x", [2, 3])))
    with pytest.raises(OnnxweldError, match=r"no kernel for RandomNormalLike .* pass --opset 21"):
        onnxweld.optimize(model, verify=False, target="onnx")
    assert onnxweld.optimize(model, target="onnx", opset=21).report.verification.status == "passed"


@pytest.mark.parametrize(("opset", "runtime", "expected_opset"), [(23, "1.23", 22), (28, None, 27)])
def test_int8_lowers_opset_to_supported_quantize_linear(opset, runtime, expected_opset):
    model = onnxweld.optimize(MODELS["encoder"](), verify=False, target="onnx", opset=opset).model
    quantized = onnxweld.optimize(model, precision="int8", runtime_version=runtime).model
    assert {entry.domain: entry.version for entry in quantized.opset_import}[""] == expected_opset
    assert count_ops(quantized)["QuantizeLinear"]


@pytest.mark.parametrize(
    ("name", "options", "minimum_runtime"),
    [
        ("encoder", {}, "1.21"),
        ("encoder", {"target": "onnx"}, "1.23"),
        ("encoder", {"precision": "int8"}, "1.24"),
        ("encoder", {"precision": "int8", "runtime_version": "1.23"}, "1.23"),
        ("encoder", {"precision": "int4"}, "1.27"),
        ("grouped", {"target": "onnx"}, "1.24"),
        ("grouped", {"target": "onnx", "runtime_version": "1.23"}, "1.23"),
        ("grouped", {}, "1.32"),
        ("grouped", {"runtime_version": "1.31"}, "1.21"),
        ("windowed", {"padding": "right"}, "1.24"),
    ],
)
def test_report_states_minimum_runtime(name, options, minimum_runtime):
    assert onnxweld.optimize(MODELS[name](), verify=False, **options).report.runtime == minimum_runtime


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"graph_capture": True, "padding": "right"}, "needs --target webgpu"),
        ({"graph_capture": True, "target": "webgpu"}, "needs --padding right"),
        ({"target": "onnx", "precision": "int8"}, "own operators"),
        ({"target": "dml", "genai": True}, "needs GroupQueryAttention"),
        ({"target": "dml", "skip_padding": True}, "packed tokens"),
        ({"target": "cuda", "precision": "int8", "activations": "tensor"}, "only the weights"),
        ({"runtime_version": "1.22", "precision": "int4"}, "1.23 or later"),
        ({"runtime_version": "1.22", "opset": 23}, "13 to 22"),
        ({"runtime_version": "1.23", "opset": 23, "precision": "int8"}, "13 to 22 for --precision int8"),
        ({"runtime_version": "1.20"}, "1.21 or later"),
        ({"runtime_version": "new"}, "must look like"),
    ],
)
def test_invalid_option_combinations_raise(options, reason):
    with pytest.raises(OnnxweldError, match=reason):
        resolve_target(Options(**options).rewrite_spec, (1, 32))


def test_captured_graph_has_no_shape_nodes():
    model = build_decoder(1)
    feeds = [make_token_feed(model, 3, 9), make_token_feed(model, 1, 1, 6)]
    options = {"target": "webgpu", "graph_capture": True, "padding": "right"}
    checked = optimize_and_compare(model, feeds, where=select_unpadded_tokens, options=options)
    assert (checked.ops["GroupQueryAttention"], checked.ops["RotaryEmbedding"], checked.ops["Shape"]) == (1, 2, 0)
    with pytest.raises(OnnxweldError, match="needs a decoder"):
        onnxweld.optimize(build_encoder(1), verify=False, **options)

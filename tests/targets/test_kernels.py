"""The capability tables against the real kernels: a feature has a row if and only if its result is correct."""

import math
import os
import subprocess
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx
import pytest
from convolutions import add_conv, add_residual_stack, build_adaptive_norm, build_resnet, make_filters
from graphs import (
    Graph,
    assert_close,
    build_decoder,
    build_encoder,
    build_long_encoder,
    count_ops,
    make_token_feed,
    make_token_feeds,
    run_model,
    select_unpadded_tokens,
)
from onnxruntime.capi import _pybind_state as runtime
from targets.providers import MODELS, assert_outputs_match, create_webgpu_session

import onnxweld
from onnxweld.config.options import Options
from onnxweld.ops import GQA, MHA, Feature
from onnxweld.runtime.installation import get_runtime_version
from onnxweld.targets import CPU, get_first_unsupported_opset, resolve_target


def build_single_node(kernel, *inputs, outputs=1, **attributes):
    """Return a model of one `kernel` node and its feed. A tuple in `inputs` is the shape of random floats."""
    graph, feed = Graph(), {}
    for slot, operand in enumerate(inputs):
        if operand is not None:
            feed[f"x{slot}"] = (
                graph.rng.normal(size=operand).astype("f") if isinstance(operand, tuple) else np.asarray(operand)
            )
    operands = [
        graph.input(name, feed[name].shape, feed[name].dtype) if (name := f"x{slot}") in feed else None
        for slot in range(len(inputs))
    ]
    domain = "com.microsoft" if kernel.startswith("ms.") else ""
    return graph.model(
        *graph.op(kernel.removeprefix("ms."), *operands, outputs=outputs, domain=domain, **attributes)
    ), feed


def build_gqa_probe(*, past=0, bias=None, query_seqlens=None, outputs=3, **attributes):
    cache = (2, 2, past, 8) if past else None
    lengths = np.full(2, 4 + past, np.int32), np.int32(5 + past)
    extra_operands = (
        [None] * 3 + [bias] + ([None] * 5 + [query_seqlens]) * (query_seqlens is not None)
        if bias or query_seqlens is not None
        else []
    )
    operands = (2, 5, 32), (2, 5, 16), (2, 5, 16), cache, cache, *lengths, *extra_operands
    return build_single_node(GQA, *operands, outputs=outputs, num_heads=4, kv_num_heads=2, **attributes)


def build_mha_probe(*extra_operands, keys=(2, 5, 32), **attributes):
    return build_single_node(MHA, (2, 5, 32), keys, keys, None, *extra_operands, num_heads=4, **attributes)


def build_nbits_probe(bits):
    codes = np.arange(8 * 4 * bits, dtype=np.uint8).reshape(8, 1, -1)
    return build_single_node("ms.MatMulNBits", (5, 32), codes, (8,), K=32, N=8, bits=bits, block_size=32)


INPUT_SHAPE, VECTOR_SHAPE = (2, 5, 32), (32,)
KEY_MASK, CODES = np.tri(2, 8, 2, dtype=np.int32), np.arange(64, dtype=np.uint8).reshape(2, 32)
PROBES = {
    GQA: build_gqa_probe(),
    Feature.GQA_BIAS: build_gqa_probe(bias=(2, 1, 5, 5)),
    Feature.GQA_WINDOW: build_gqa_probe(local_window_size=2),
    Feature.GQA_SOFTCAP: build_gqa_probe(softcap=0.5),
    Feature.GQA_CHUNKS: build_gqa_probe(past=3, query_seqlens=np.full(2, 5, np.int32)),
    Feature.GQA_NOT_CAUSAL: build_gqa_probe(causal=0),
    Feature.GQA_CAUSAL_ATTRIBUTE: build_gqa_probe(causal=1),
    Feature.GQA_NO_CACHE: build_gqa_probe(outputs=1),
    MHA: build_mha_probe(),
    Feature.KEY_MASK: build_mha_probe(KEY_MASK[:, :5].copy()),
    Feature.KEY_MASK_WITH_PAST: build_mha_probe(KEY_MASK, None, (2, 4, 3, 8), (2, 4, 3, 8), outputs=3),
    Feature.CAUSAL: build_mha_probe(unidirectional=1),
    Feature.BROADCAST_BIAS: build_mha_probe(None, (2, 1, 5, 5)),
    Feature.UNALIGNED_BIAS: build_single_node(
        MHA, (2, 8, 32), INPUT_SHAPE, INPUT_SHAPE, None, None, (2, 4, 8, 5), num_heads=4
    ),
    Feature.RANK_4_KEYS: build_mha_probe(keys=(2, 4, 7, 8)),
    "ms.RotaryEmbedding": build_single_node("ms.RotaryEmbedding", INPUT_SHAPE, [0], (5, 4), (5, 4)),
    Feature.PARTIAL_ROTARY: build_single_node(
        "ms.RotaryEmbedding", INPUT_SHAPE, [0], (5, 2), (5, 2), num_heads=4, rotary_embedding_dim=4
    ),
    Feature.BROADCAST_SKIP: build_single_node("ms.SkipLayerNormalization", INPUT_SHAPE, INPUT_SHAPE[1:], VECTOR_SHAPE),
    "ms.MatMulNBits": build_nbits_probe(4),
    Feature.NBITS_8: build_nbits_probe(8),
    Feature.DEFAULT_ZERO_POINT: build_nbits_probe(8),
    "ms.GatherBlockQuantized": build_single_node(
        "ms.GatherBlockQuantized", CODES, [1], (2, 1), CODES[:, 3:4] * 3, bits=8, block_size=32
    ),
    Feature.GATHER_ODD_BLOCK_COUNT: build_single_node(
        "ms.GatherBlockQuantized", CODES[:, :16], [1], (2, 1), CODES[:, 3:4] * 3, bits=4, block_size=32
    ),
    "ms.BiasGelu": build_single_node("ms.BiasGelu", INPUT_SHAPE, VECTOR_SHAPE),
    **{name: build_single_node(name, INPUT_SHAPE) for name in ("ms.Gelu", "ms.FastGelu", "ms.QuickGelu")},
    **{
        name: build_single_node(name, INPUT_SHAPE, VECTOR_SHAPE)
        for name in ("LayerNormalization", "SimplifiedLayerNormalization")
    },
    **{
        name: build_single_node(name, INPUT_SHAPE, INPUT_SHAPE, VECTOR_SHAPE)
        for name in ("ms.SkipLayerNormalization", "ms.SkipSimplifiedLayerNormalization")
    },
}


def is_probe_correct(name, run_candidate):
    model, feed = PROBES[name]
    expected = run_model(model, feed)
    try:
        actual = run_candidate(model, feed)
    except Exception:  # the runtime's errors share no narrower base class
        return False
    return all(np.allclose(a, b, atol=1e-4 * np.abs(a).max()) for a, b in zip(expected, actual, strict=True))


def test_cpu_registers_every_kernel_in_table():
    kernels = {
        ("ms." if kernel.domain else "") + kernel.op_name
        for kernel in runtime.get_all_opkernel_def()
        if kernel.provider == "CPUExecutionProvider"
    }
    assert {name for name in CPU.capabilities if not isinstance(name, Feature)} <= kernels
    for name in PROBES.keys() & resolve_target(Options().rewrite_spec, get_runtime_version()).capabilities.keys():
        assert np.isfinite(run_model(*PROBES[name])[0]).all()


def test_opsets_without_kernel_are_listed():
    since_versions = defaultdict(list)
    for kernel in runtime.get_all_opkernel_def():
        if kernel.provider == "CPUExecutionProvider" and not kernel.domain:
            since_versions[kernel.op_name].append(kernel.version_range[0])
    gaps = [
        (schema.name, schema.since_version)
        for schema in onnx.defs.get_all_schemas_with_history()
        if not (schema.domain or schema.has_function or schema.has_context_dependent_function)
        and max(since_versions[schema.name], default=math.inf) < schema.since_version
        and 13 <= schema.since_version < CPU.opsets.stop
    ]
    assert gaps
    assert [
        (name, opset) for name, opset in gaps if get_first_unsupported_opset(name, get_runtime_version()) > opset
    ] == []


@pytest.mark.real
def test_webgpu_table_matches_provider():
    create_webgpu_session(PROBES[MHA][0])  # skips without a driver
    supported = {
        name
        for name in PROBES
        if is_probe_correct(name, lambda model, feed: create_webgpu_session(model, cpu_fallback=False).run(None, feed))
    }
    rows = resolve_target(Options(target="webgpu").rewrite_spec, get_runtime_version()).capabilities
    assert supported == rows.keys() - {Feature.FP16_FUSED_NORM}  # test_webgpu.py covers it, at an fp16 tolerance


class OldRuntime:
    """Runs models in the interpreter `python`, which has an older ONNX Runtime."""

    _RUN_SCRIPT = """
import sys, numpy, onnxruntime
outputs = onnxruntime.InferenceSession(sys.argv[1] + "/model.onnx").run(None, dict(numpy.load(sys.argv[1] + "/in.npz")))
numpy.savez(sys.argv[1] + "/out.npz", *outputs)
"""

    def __init__(self, python, directory):
        self.python, self.directory = python, directory
        self.version = self._run_python("import onnxruntime; print(onnxruntime.__version__)").strip()

    def run(self, model, feed):
        (self.directory / "model.onnx").write_bytes(model.SerializeToString())
        np.savez(self.directory / "in.npz", **feed)
        self._run_python(self._RUN_SCRIPT)
        with np.load(self.directory / "out.npz") as outputs:
            return list(outputs.values())

    def _run_python(self, code):
        return subprocess.check_output([self.python, "-c", code, self.directory], text=True)


@pytest.fixture(params=os.environ.get("ONNXWELD_OLD_PYTHONS", "").split() or [None])
def old_runtime(request, tmp_path):
    if request.param is None:
        pytest.skip("ONNXWELD_OLD_PYTHONS names no Python with an older ONNX Runtime")
    return OldRuntime(Path(request.param), tmp_path)


@pytest.mark.real
def test_cpu_table_matches_old_runtime(old_runtime):
    rows = resolve_target(Options(runtime_version=old_runtime.version).rewrite_spec, get_runtime_version()).capabilities
    assert {name for name in PROBES if is_probe_correct(name, old_runtime.run)} == PROBES.keys() & rows.keys()


@pytest.mark.real
@pytest.mark.parametrize("target", ["cpu", "onnx"])
@pytest.mark.parametrize("name", ["encoder", "windowed", "causal"])
def test_old_runtime_runs_model_for_its_version(old_runtime, name, target):
    model = MODELS[name]()
    optimized = onnxweld.optimize(model, verify=False, target=target, runtime_version=old_runtime.version).model
    assert_outputs_match(model, lambda feed: old_runtime.run(optimized, feed), make_token_feeds(model)[1::2])


@pytest.mark.real
@pytest.mark.parametrize("mask", ["padding", "band"])
def test_old_runtime_runs_long_sequence_branches(old_runtime, mask):
    model = build_long_encoder(mask, layers=1)
    optimized = onnxweld.optimize(model, verify=False, runtime_version=old_runtime.version).model
    feeds = [make_token_feed(model, rows, 700, padding=padding) for rows, padding in ((1, "none"), (2, "right"))]
    assert any(node.op_type == "If" for node in optimized.graph.node)
    assert_outputs_match(model, lambda feed: old_runtime.run(optimized, feed), feeds)


@pytest.mark.real
@pytest.mark.parametrize("shape", [(6, 3, 24, 24), (3, 256, 700)])
def test_old_runtime_runs_rewritten_convolutions(old_runtime, tmp_path, shape):
    graph = Graph()
    wide = add_conv(graph, graph.input("pixel_values", ["batch", 256, "frames"]), 256, 256, 7)
    sequence = graph.model(
        add_residual_stack(graph, graph.ConvTranspose(wide, make_filters(graph, 256, 16, 8), strides=[4]))
    )
    model, feed = (
        build_resnet() if len(shape) == 4 else sequence,
        {"pixel_values": graph.rng.normal(size=shape).astype("f")},
    )
    np.savez(tmp_path / "samples.npz", **feed)
    lossy_options = (
        {"precision": "int8", "max_error": 0.01, "samples": tmp_path / "samples.npz"}
        if old_runtime.version >= "1.23"
        else {}
    )
    optimized = onnxweld.optimize(model, verify=False, runtime_version=old_runtime.version, **lossy_options).model
    [expected], [actual] = run_model(model, feed), old_runtime.run(optimized, feed)
    assert np.linalg.norm(actual - expected) < (0.06 if lossy_options else 1e-5) * np.linalg.norm(expected)


@pytest.mark.real
def test_old_runtime_runs_instance_norm(old_runtime):
    model, feed = build_adaptive_norm()
    optimized = onnxweld.optimize(model, verify=False, runtime_version=old_runtime.version).model
    assert count_ops(optimized)["InstanceNormalization"] == 1
    assert_close(run_model(model, feed)[0], old_runtime.run(optimized, feed)[0])


@pytest.mark.real
def test_webgpu_runs_default_instance_norm():
    model, feed = build_adaptive_norm()
    optimized = onnxweld.optimize(model, verify=False).model
    assert count_ops(optimized)["InstanceNormalization"] == 1
    assert_close(run_model(model, feed)[0], create_webgpu_session(optimized).run(None, feed)[0])


@pytest.mark.real
@pytest.mark.parametrize("precision", ["fp16", "int8", "int4"])
@pytest.mark.parametrize(
    ("build", "padding"), [(build_encoder, "any"), (MODELS["causal"], "any"), (build_decoder, "right")]
)
def test_old_runtime_matches_installed_runtime_in_each_precision(old_runtime, build, padding, precision):
    model = build()
    settings = {"verify": False, "precision": precision, "padding": padding, "runtime_version": old_runtime.version}
    if precision != "fp16" and old_runtime.version < "1.23":
        with pytest.raises(onnxweld.OnnxweldError, match="needs ONNX Runtime"):
            onnxweld.optimize(model, **settings)
        return
    optimized = onnxweld.optimize(model, **settings).model
    for feed in make_token_feeds(model)[:2]:
        expected, actual = (
            outputs[0][select_unpadded_tokens("", feed)]
            for outputs in (run_model(optimized, feed), old_runtime.run(optimized, feed))
        )
        assert np.linalg.norm(actual - expected) < 0.01 * np.linalg.norm(expected)
    for feed in make_token_feeds(model)[1::2] if precision != "int4" and padding == "any" else ():
        expected, actual = (
            outputs[0][select_unpadded_tokens("", feed)]
            for outputs in (run_model(model, feed), old_runtime.run(optimized, feed))
        )
        assert np.linalg.norm(actual - expected) < 0.05 * np.linalg.norm(expected)


@pytest.mark.real
@pytest.mark.parametrize("opset", [17, 23])
@pytest.mark.parametrize("name", MODELS)
def test_openvino_runs_standard_onnx_output(name, opset):
    openvino = pytest.importorskip("openvino")
    model, core = MODELS[name](), openvino.Core()
    optimized = onnxweld.optimize(model, verify=False, target="onnx", opset=opset).model
    compiled = core.compile_model(
        core.read_model(optimized.SerializeToString()), "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    assert_outputs_match(model, lambda feed: compiled(feed).to_tuple(), make_token_feeds(model))

"""Kernels that cannot run here: each graph is checked against the kernel's preconditions, and run on the CPU."""

import json

import numpy as np
import onnx
import pytest
from attention_graphs import Layer, optimize_and_compare_layer
from graphs import (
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
from onnxweld.assets.model_assets import ModelAssets
from onnxweld.clients.genai import build_genai_config
from onnxweld.config.options import Options
from onnxweld.io.load import load_model
from onnxweld.targets import resolve_target

BIAS_INDEX, KEY_MASK_INDEX = 5, 4  # input indices of MultiHeadAttention


def read_operands(model, op_type, index, feed):
    names = [node.input[index] for node in model.graph.node if node.op_type == op_type]
    probed = onnx.ModelProto.FromString(model.SerializeToString())
    probed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names))
    return run_model(probed, feed)[len(model.graph.output) :]


def test_cuda_uses_bias_for_causal_attention_with_right_padding():
    model = MODELS["causal"]()
    checked = optimize_and_compare(
        model, [make_token_feed(model)], where=select_unpadded_tokens, options={"target": "cuda", "padding": "right"}
    )
    [node] = (node for node in checked.model.graph.node if "Attention" in node.op_type)
    assert not node.input[3 if node.op_type == "Attention" else KEY_MASK_INDEX] and node.input[BIAS_INDEX]


@pytest.mark.parametrize("kv_heads", [2, 4])
def test_cuda_aligns_key_count_under_bias(kv_heads):
    model = build_decoder(1, kv_heads=kv_heads)
    feeds = [*make_token_feeds(model), make_token_feed(model, 2, 8, 3), make_token_feed(model, 2, 4, 12)]
    checked = optimize_and_compare(model, feeds, where=select_unpadded_tokens, options={"target": "cuda"})
    for feed in feeds:
        [bias] = read_operands(checked.model, "MultiHeadAttention", BIAS_INDEX, feed)
        assert bias.shape[3] % 8 == 0 and bias.shape[3] - feed["attention_mask"].shape[1] < 8


def test_cuda_pads_keys_of_cross_attention_only():
    cross_attention, self_attention = (
        optimize_and_compare_layer(Layer(key_source=keys, padding="where"), target="cuda") for keys in ("cross", "self")
    )
    assert (cross_attention.ops["Pad"], self_attention.ops["Pad"]) == (3, 0)


@pytest.mark.parametrize("target", ["cuda", "cpu"])
@pytest.mark.parametrize("is_fp16_input", [False, True])
def test_fp16_skip_norm_requires_runtime_1_27(target, is_fp16_input):
    model = build_decoder(1, dtype=np.float16 if is_fp16_input else np.float32)
    options = {"verify": False, "target": target, "precision": "fp32" if is_fp16_input else "fp16"}

    def get_gain_types(result):
        types = {tensor.name: tensor.data_type for tensor in result.model.graph.initializer}
        return {types[node.input[2]] for node in result.model.graph.node if node.op_type.startswith("Skip")}

    new, old = (onnxweld.optimize(model, runtime_version=version, **options) for version in ("1.27", "1.26"))
    assert (get_gain_types(new), new.report.runtime) == ({onnx.TensorProto.FLOAT16}, "1.27")
    assert onnx.TensorProto.FLOAT16 not in get_gain_types(old)


def test_directml_int8_has_explicit_zero_points():
    model = build_encoder(1, dtype=np.float16)
    optimized = onnxweld.optimize(model, verify=False, target="dml", precision="int8").model
    matmuls = [node for node in optimized.graph.node if node.op_type == "MatMulNBits"]
    initializers = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in optimized.graph.initializer}
    assert matmuls and all(len(node.input) == 4 and (initializers[node.input[3]] == 128).all() for node in matmuls)
    expected, actual = (
        run_model(candidate, make_token_feed(model))[0].astype(np.float32) for candidate in (model, optimized)
    )
    assert np.linalg.norm(actual - expected) < 0.03 * np.linalg.norm(expected)


def test_directml_runtime_version_is_capped():
    assert resolve_target(Options(target="dml").rewrite_spec, (1, 32)).runtime_version == (1, 24)
    assert resolve_target(Options(target="dml", runtime_version="1.22").rewrite_spec, (1, 32)).runtime_version == (
        1,
        22,
    )


@pytest.fixture
def model_directory(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": 1, "vocab_size": 50}))
    return tmp_path


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, []),
        ({"target": "webgpu"}, [{"webgpu": {}}]),
        ({"target": "webgpu", "graph_capture": True}, [{"webgpu": {"enableGraphCapture": "1"}}]),
        ({"target": "cuda"}, [{"cuda": {}}]),
        ({"target": "cuda", "precision": "int4"}, [{"cuda": {}}]),
    ],
    ids=str,
)
def test_genai_config_names_provider(model_directory, options, expected):
    result = onnxweld.optimize(build_decoder(), genai=True, verify=False, **options)
    config = build_genai_config(
        load_model(result.model),
        ModelAssets(model_directory),
        "model.onnx",
        Options(genai=True, **options).rewrite_spec,
    )
    assert config["model"]["decoder"]["session_options"]["provider_options"] == expected
    assert ("--precision fp16" in result.report.narrowing) == (options.get("target") == "cuda")
    assert bool(count_ops(result.model)["MatMulNBits"]) == ("precision" in options)


def test_cuda_genai_model_is_verified_in_fp16_before_quantization():
    report = onnxweld.optimize(build_decoder(), genai=True, target="cuda", precision="int8").report
    assert (report.verification.status, len(report.attention)) == ("passed", 2)
    assert 0 < report.quantization.error <= report.quantization.budget

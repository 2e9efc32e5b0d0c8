"""Mixtures of experts in each exported pattern, and attention with sinks."""

from functools import reduce

import numpy as np
import onnx
import pytest
from graphs import (
    Graph,
    add_causal_bias,
    add_head_projection,
    count_ops,
    make_random_feed,
    optimize_and_compare,
    repeat_heads,
    run_model,
)

import onnxweld
from onnxweld.quantize import quantizer
from onnxweld.transforms.lower import experts as lowering

EXPERTS, TOP_K, WIDTH, HIDDEN = 6, 2, 64, 32


def add_router(graph, hidden, router):
    logits = hidden @ graph.weight(WIDTH, EXPERTS)
    if router == "sigmoid with a bias":
        scores = graph.Sigmoid(logits)
        _, choices = graph.TopK(scores + graph.weight(EXPERTS), [TOP_K], outputs=2)
        return graph.GatherElements(scores, choices, axis=1) * 2.5, choices
    weights, choices = graph.TopK(graph.Softmax(logits) if router == "softmax" else logits, [TOP_K], outputs=2)
    return graph.Softmax(weights) if router == "softmax of the top k" else weights, choices


def add_activation(graph, projected, gate):
    gate_input, up = projected.slice(-1, 0, HIDDEN), projected.slice(-1, HIDDEN)
    if gate == "clamped":
        gate_input, up = (
            graph.Clip(projected.slice(-1, 0, step=2), None, 1.0),
            graph.Clip(projected.slice(-1, 1, step=2), -1.0, 1.0),
        )
        return gate_input * graph.Sigmoid(gate_input * 1.702) * (up + 1.0)
    return {
        "silu": lambda: gate_input * graph.Sigmoid(gate_input) * up,
        "relu": lambda: graph.Relu(gate_input),
        "tanh": lambda: graph.Tanh(gate_input) * up,
    }[gate]()


def build_mixture(pattern="gathered", router="softmax", gate="silu", biased=False, skipped=None):
    graph = Graph()
    hidden = graph.input("x", ["batch", "tokens", WIDTH]).reshape(-1, WIDTH)
    weights, choices = add_router(graph, hidden, router)
    first, last = (
        (graph.rng.normal(size=(EXPERTS, *n)) / 8).astype("f") for n in ((WIDTH, 2 * HIDDEN), (HIDDEN, WIDTH))
    )
    biases = [graph.rng.normal(size=(EXPERTS, n)).astype("f") for n in (2 * HIDDEN, WIDTH)]

    def apply_expert(rows, select_weight, select_bias):
        projected = rows @ select_weight(first)
        output = add_activation(
            graph, projected + select_bias(biases[0]) if biased else projected, gate
        ) @ select_weight(last)
        return output + select_bias(biases[1]) if biased else output

    def apply_expert_at(rows, index):
        return apply_expert(rows, lambda stacked: stacked[index], lambda stacked: stacked[index])

    zeros, expert_indices = (
        graph.ConstantOfShape(graph.sizes(hidden.size(0), EXPERTS)),
        [n for n in range(EXPERTS) if n != skipped],
    )
    table = graph.ScatterElements(zeros, choices, weights, axis=1)
    if pattern == "gathered":
        output = apply_expert(
            hidden.unsqueeze(1, 2),
            lambda weight: graph.Gather(weight, choices),
            lambda bias: graph.Gather(bias, choices).unsqueeze(2),
        )
        output = graph.ReduceSum(graph.Squeeze(output, axes=[2]) * weights.unsqueeze(2), axes=[1], keepdims=0)
    elif pattern == "stacked":
        output = apply_expert(hidden.unsqueeze(0), lambda weight: weight, lambda bias: bias[:, None])
        output = graph.ReduceSum(output * table.transpose(1, 0).unsqueeze(2), axes=[0], keepdims=0)
    elif pattern == "dense":
        terms = [apply_expert_at(hidden, n) * table.slice(1, n, n + 1) for n in expert_indices]
        output = reduce(graph.Add, terms)
    else:
        output = graph.ConstantOfShape(graph.Shape(hidden))
        for expert_index in expert_indices:
            matches = graph.NonZero(graph.Equal(choices, expert_index))
            tokens, ranks = graph.Gather(matches, 0), graph.Gather(matches, 1)
            routing_weights = graph.Gather(weights.reshape(-1), tokens * TOP_K + ranks).unsqueeze(1)
            output = graph.ScatterND(
                output,
                tokens.unsqueeze(1),
                apply_expert_at(graph.Gather(hidden, tokens), expert_index) * routing_weights,
                reduction="add",
            )
    return graph.model(y=output + graph.Relu(hidden @ graph.weight(WIDTH, WIDTH)))


def make_feeds(model):
    """Return feeds that route tokens to every expert, and one of zeros that ties all scores."""
    return [
        make_random_feed(model, tokens=40),
        make_random_feed(model, batch=1, tokens=1),
        {"x": np.zeros((1, 2, WIDTH), "f")},
    ]


@pytest.mark.parametrize("pattern", ["gathered", "stacked", "dense", "loop"])
@pytest.mark.parametrize(
    ("router", "gate", "biased"),
    [("softmax", "silu", False), ("softmax of the top k", "clamped", True), ("sigmoid with a bias", "relu", True)],
)
def test_experts_fuse_into_moe(pattern, router, gate, biased):
    model = build_mixture(pattern, router, gate, biased)
    checked = optimize_and_compare(model, make_feeds(model))
    assert (checked.ops["MoE"], checked.ops["MatMul"]) == (1, 2)
    assert not checked.report.refusals


@pytest.mark.parametrize(
    ("settings", "options", "reason"),
    [
        ({"gate": "tanh"}, {}, "SiLU gate"),
        ({"router": "logits"}, {}, "cannot be negative"),
        ({"pattern": "dense", "skipped": 3}, {}, "one term for each expert"),
        ({"pattern": "loop", "skipped": 0}, {}, "one term for each expert"),
        *(({}, {"target": target}, "a kernel for experts") for target in ("cuda", "dml", "webgpu")),
        ({}, {"runtime_version": "1.30"}, "a kernel for experts"),
    ],
)
def test_unfused_experts_report_reason(settings, options, reason):
    model = build_mixture(**settings)
    checked = optimize_and_compare(model, make_feeds(model), options=options)
    assert not checked.ops["MoE"]
    assert reason in checked.report.unfused_experts[0].expected


@pytest.mark.parametrize("corrupted_index", range(EXPERTS))
def test_verification_detects_error_in_each_expert(monkeypatch, corrupted_index):
    interleaved = lowering._interleave_weights
    scales = np.where(np.arange(EXPERTS) == corrupted_index, 1.01, 1).astype("f")[:, None, None]
    monkeypatch.setattr(lowering, "_interleave_weights", lambda *arguments: interleaved(*arguments) * scales)
    [rejection] = onnxweld.optimize(build_mixture()).report.rejections
    assert "tokens for the experts" in rejection.reason


@pytest.mark.parametrize(("precision", "limit"), [("int8", 0.02), ("int4", 0.15)])
@pytest.mark.parametrize("calibrated", [False, True])
def test_quantized_experts_use_qmoe_within_error_limit(tmp_path, precision, limit, calibrated):
    model = build_mixture(gate="clamped", biased=True)
    np.savez(tmp_path / "x.npz", **make_random_feed(model, seed=1, batch=9, tokens=60))
    options = {"samples": tmp_path / "x.npz", "max_error": 0.5} if calibrated else {"verify": False}
    result = onnxweld.optimize(model, precision=precision, **options)
    ops = count_ops(result.model)
    assert (ops["QMoE"], ops["MoE"]) == (1, 0)
    assert result.report.quantization.calibrated == calibrated
    [expected], [actual] = (run_model(hidden, make_feeds(model)[0]) for hidden in (model, result.model))
    assert 0 < np.linalg.norm(actual - expected) / np.linalg.norm(expected) < limit


def test_experts_fall_back_to_smaller_blocks_before_floats(tmp_path, monkeypatch):
    model = build_mixture()
    np.savez(tmp_path / "x.npz", **make_random_feed(model, seed=1, batch=9, tokens=60))
    options = {"precision": "int8", "samples": tmp_path / "x.npz", "max_error": 0.5}
    default_quantization = onnxweld.optimize(model, **options).report.quantization
    monkeypatch.setattr(
        quantizer, "get_initial_plan", lambda candidates: {group: list(candidates[group])[-2] for group in candidates}
    )
    result = onnxweld.optimize(model, **options)
    [experts] = [node for node in result.model.graph.node if node.op_type == "QMoE"]
    assert onnx.helper.get_node_attr_value(experts, "block_size") == 16
    assert 0 < result.report.quantization.error < default_quantization.error


def test_wide_router_is_not_quantized(monkeypatch):
    monkeypatch.setitem(globals(), "EXPERTS", 16)
    layers = onnxweld.optimize(build_mixture(), precision="int8", verify=False).report.quantization.layers
    assert sorted(layer.weights for layer in layers) == [WIDTH * WIDTH, 16 * WIDTH * 2 * HIDDEN]


def build_attention_with_sinks(sinks=(1, 4, 1, 1), retained_range=(0, -1), scaled=1.0):
    graph = Graph()
    hidden, mask = graph.input("x", ["batch", 7, 32]), graph.input("mask", ["batch", 7], np.int64)
    query, key, value = (add_head_projection(graph, hidden, heads, 8) for heads in (4, 2, 2))
    key, value = (repeat_heads(output, 2, 2, 8) for output in (key, value))
    scores = query @ key.transpose(0, 1, 3, 2) * 0.35 + add_causal_bias(graph, mask, 7)
    logits = graph.Concat(scores, graph.weight(*sinks).expand(hidden.size(0), 4, 7, 1), axis=-1) * scaled
    weights = graph.Softmax(logits - graph.ReduceMax(logits, axes=[-1]), axis=-1).slice(3, *retained_range)
    return graph.model((weights @ value).transpose(0, 2, 1, 3).reshape(0, 0, -1))


@pytest.mark.parametrize("sinks", [(1, 4, 1, 1), (1,)])
def test_sinks_fuse_into_gqa(sinks):
    mask = np.array([[1] * 7, [1] * 3 + [0] * 4, [0] * 2 + [1] * 5])
    checked = optimize_and_compare(build_attention_with_sinks(sinks), mask=mask)
    assert (checked.ops["GroupQueryAttention"], checked.ops["Softmax"]) == (1, 0)


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"sinks": (1, 4, 7, 1)}, {}),
        ({"retained_range": (1, 8)}, {}),
        ({"scaled": 2.0}, {}),
        ({}, {"target": "webgpu"}),
    ],
)
def test_extra_columns_other_than_sinks_are_refused(settings, options):
    checked = optimize_and_compare(build_attention_with_sinks(**settings), mask=np.ones((3, 7)), options=options)
    [refusal] = checked.report.refusals
    assert "sink" in refusal.expected

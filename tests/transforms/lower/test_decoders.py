"""Decode-step optimizations: rotation inside the attention kernel, and one MatMul for a gated MLP."""

import numpy as np
import pytest
from attention_graphs import Layer, optimize_and_compare_layer
from graphs import (
    WIDTH,
    Graph,
    add_linear,
    assert_idempotent,
    build_decoder,
    make_token_feeds,
    optimize_and_compare,
    select_unpadded_tokens,
)


@pytest.mark.parametrize(
    ("choice", "options", "is_fused"),
    [
        ({"rotary": "halves"}, {}, True),
        ({"rotary": "interleaved", "heads": (4, 2)}, {}, True),
        ({"rotary": "table", "band": "window"}, {}, True),
        ({"rotary": "partial", "head_size": 32}, {}, True),
        ({"rotary": "halves", "axis_names": "static"}, {}, True),
        ({"rotary": "halves", "opset": 11}, {}, True),
        # Near misses
        ({"rotary": "halves", "positions": "input"}, {}, False),  # WebGPU would ignore them
        ({"rotary": "partial"}, {}, False),
        ({"rotary": "halves", "head_size": 8}, {}, False),
        ({"rotary": "halves", "scaling": "per head"}, {}, False),
        ({"rotary": "halves", "key_source": "self", "heads": (4, 2)}, {}, False),
        ({"rotary": "halves"}, {"runtime_version": "1.30"}, False),
    ],
    ids=str,
)
def test_rotation_moves_into_gqa_when_supported(choice, options, is_fused):
    layer = Layer(
        **{"key_source": "cache", "band": "causal", "padding": "where", "head_size": 16, "positions": "range"} | choice
    )
    ops = optimize_and_compare_layer(layer, **options).ops
    assert (ops["RotaryEmbedding"], ops["Softmax"]) == (0 if is_fused else 2, 0)


def test_decoder_layer_has_four_matmuls():
    model = build_decoder()
    checked = optimize_and_compare(model, make_token_feeds(model), where=select_unpadded_tokens)
    assert (checked.ops["MatMul"], checked.ops["Split"], checked.ops["RotaryEmbedding"]) == (2 * 4 + 1, 4, 4)
    assert_idempotent(checked.model)


class GatedHeadGraph(Graph):
    """A graph whose output is the gated MLP that `build` applies to the decoder's logits."""

    def model(self, logits, **presents):
        return super().model(logits=self.build(logits), **presents)


def emit_gated_mlp(graph, x, depth, width, other=None, bias=False):
    return graph.Relu(add_linear(graph, x, depth, width, bias)) * add_linear(graph, other or x, depth, width, bias)


def emit_mlp_with_shared_up(graph, x):
    up = add_linear(graph, x, 50, 16, bias=False)
    return graph.Relu(add_linear(graph, x, 50, 16, bias=False)) * up + up


@pytest.mark.parametrize(
    ("build", "is_packed"),
    [
        (lambda graph, x: emit_gated_mlp(graph, x, 50, 16, bias=True), True),
        # Near misses
        (lambda graph, x: emit_gated_mlp(graph, x, 50, 16, other=graph.Tanh(x)), False),
        (lambda graph, x: emit_gated_mlp(graph, x, 50, 42_000), False),
        (emit_mlp_with_shared_up, False),
    ],
)
def test_gate_and_up_projections_are_packed_when_private(build, is_packed):
    model = build_decoder(layers=1, graph_class=type("Built", (GatedHeadGraph,), {"build": build}))
    assert (
        optimize_and_compare(model, make_token_feeds(model), where=select_unpadded_tokens).report.rewrites["pack-gate"]
        == 1 + is_packed
    )


def test_gate_is_not_packed_without_cache():
    graph = Graph()
    model = graph.model(emit_gated_mlp(graph, graph.input("x", ["batch", "tokens", WIDTH], np.float32), WIDTH, 16))
    assert optimize_and_compare(model).ops["MatMul"] == 2

"""The standard Attention that is emitted for a model whose projections will be quantized."""

import numpy as np
import onnx_ir as ir
import pytest
from attention_graphs import Layer
from graphs import Graph, add_encoder_layers, assert_equivalent, count_ops, make_token_feeds
from pipeline_stages import lower_without_quantizing


def lower_and_compare(model, feeds, **options):
    rewritten = ir.to_proto(lower_without_quantizing(model, **options))
    assert_equivalent(model, rewritten, feeds)
    return count_ops(rewritten)


def lower_and_compare_layer(layer, **options):
    model = layer.build_model()
    feeds = [{value.name: feed[value.name] for value in model.graph.input} for feed in layer.make_feeds()]
    return lower_and_compare(model, feeds, **options)


@pytest.mark.parametrize(
    ("layer", "kernel"),
    [
        (Layer(padding="where"), "Attention"),
        (Layer(padding="arithmetic", fill=-3.0, opset=11), "Attention"),
        (Layer(padding="where", band="causal", packing="stacked"), "Attention"),
        (Layer(padding="where", key_source="cross"), "Attention"),
        (Layer(axis_names="static"), "Attention"),
        # Near misses
        (Layer(), "MultiHeadAttention"),  # any number of tokens and no mask, which has a flash path
        (Layer(padding="where", scaling="negative"), "MultiHeadAttention"),
        (Layer(padding="where", bias="table"), "MultiHeadAttention"),
        (Layer(padding="where", key_source="cache"), "MultiHeadAttention"),
    ],
    ids=str,
)
def test_layer_selects_expected_kernel(layer, kernel):
    assert {op for op in lower_and_compare_layer(layer) if "Attention" in op} == {kernel}


@pytest.mark.parametrize("options", [{"activations": "tensor"}, {"disable": "attention-in-place"}, {"target": "cuda"}])
def test_options_select_multi_head_attention(options):
    assert lower_and_compare_layer(Layer(padding="where"), **options)["MultiHeadAttention"] == 1


@pytest.mark.slow
def test_random_layers_preserve_results():
    op_counts = [lower_and_compare_layer(layer) for layer in map(Layer.from_seed, range(40))]
    assert any(ops["Attention"] for ops in op_counts)


def test_standard_attention_is_used_with_packed_tokens():
    graph = Graph()
    model = graph.model(y=graph.Gather(add_encoder_layers(graph, layers=3)[0], 0, axis=1))
    ops = lower_and_compare(model, make_token_feeds(model))
    assert (ops["Loop"], ops["Attention"], ops["MultiHeadAttention"]) == (2, 3, 0)


@pytest.mark.parametrize(
    ("add_last_node", "options"),
    [
        (
            lambda graph, hidden: graph.GroupNormalization(
                hidden.transpose(0, 2, 1), *np.ones((2, 2), np.float32), num_groups=2
            ),
            {},
        ),
        (lambda graph, hidden: hidden + graph.RandomNormalLike(hidden), {}),
        (lambda graph, hidden: hidden, {"opset": 18}),
        (lambda graph, hidden: hidden, {"runtime_version": "1.23"}),
    ],
    ids=["changed semantics", "no kernel", "explicit opset", "old runtime"],
)
def test_opset_is_not_raised_when_conversion_is_blocked(add_last_node, options):
    graph = Graph()
    model = graph.model(y=add_last_node(graph, add_encoder_layers(graph, layers=1)[0]))
    rewritten = lower_without_quantizing(model, **options)
    assert (rewritten.opset_imports[""], count_ops(ir.to_proto(rewritten))["MultiHeadAttention"]) == (18, 1)

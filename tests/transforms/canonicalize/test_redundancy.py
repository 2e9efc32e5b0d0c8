import numpy as np
import pytest
from graphs import SLICE_END, Graph, assert_idempotent, make_random_feed, optimize_and_compare

import onnxweld

NO_OPS = {
    "neutral operands": lambda graph, x: graph.Pow(1.0 * (0.0 + x - 0.0) / 1.0, 1.0),
    "same type": lambda graph, x: graph.CastLike(x.cast(np.float32), x),
    "lossless cast round trip": lambda graph, x: x.cast(np.float64).cast(np.float32),
    "full slice": lambda graph, x: x.slice(1, 0, SLICE_END).slice(0, 0, x.size(0)),
    "reshape and expand to same shape": lambda graph, x: graph.Expand(graph.Reshape(x, graph.Shape(x)), graph.Shape(x)),
    "inverse transposes": lambda graph, x: x.transpose(2, 0, 1).unsqueeze(0).transpose(0, 2, 3, 1).reshape(-1, 4, 6),
    "identity pad, concat and tile": lambda graph, x: graph.Tile(
        graph.Concat(graph.Pad(x, [0] * 6), axis=1), [1, 1, 1]
    ),
    "empty concat input": lambda graph, x: graph.Concat(x, x.slice(2, 6), axis=-1),
    "dropout": lambda graph, x: graph.Dropout(x, 0.5),
    "constant condition": lambda graph, x: graph.Where(True, x, 0.0),
}
NEAR_MISSES = {
    "zeros that broadcast": lambda graph, x: x + np.zeros((2, 1, 1, 1), np.float32),
    "negation": lambda graph, x: 0.0 - x,
    "reciprocal": lambda graph, x: 1.0 / x,
    "integer cast round trip": lambda graph, x: x.cast(np.int32).cast(np.float32),
    "bool cast round trip": lambda graph, x: x.cast(bool).cast(np.float32),
    "reversal": lambda graph, x: x.slice(1, -1, -SLICE_END, -1),
    "possibly truncating slice": lambda graph, x: x.slice(0, 0, 2),
    "possibly empty concat input": lambda graph, x: graph.Concat(x, x.slice(0, 1), axis=0),
    "padding that shifts": lambda graph, x: graph.Pad(x, [0, 1, 0, 0, -1, 0]),
    "reshape for transpose": lambda graph, x: x.transpose(0, 2, 1).reshape(-1, 4, 6),
}


@pytest.mark.parametrize("name", NO_OPS | NEAR_MISSES)
def test_only_no_ops_are_removed(name):
    graph = Graph()
    x = graph.Sin(graph.input("x", ["batch", 4, 6]))
    result = optimize_and_compare(graph.model(graph.Exp((NO_OPS | NEAR_MISSES)[name](graph, x))))
    assert (result.ops == {"Sin": 1, "Exp": 1}) == (name in NO_OPS)
    assert_idempotent(result.model)


def test_duplicates_merge_unless_random_or_attributes_differ():
    graph = Graph()
    x = graph.input("x", [4, 4])
    same = graph.Sin(x * 2.0) + graph.Sin(x * 2.0)
    different = graph.LeakyRelu(x, alpha=0.1) + graph.LeakyRelu(x, alpha=0.2)
    noise = graph.Equal(graph.RandomNormalLike(x), graph.RandomNormalLike(x))
    result = optimize_and_compare(graph.model(same, different, graph.ReduceMin(noise.cast(np.int32))))
    assert (result.ops["Sin"], result.ops["LeakyRelu"], result.ops["RandomNormalLike"]) == (1, 2, 2)


def test_aliased_output_names_are_preserved():
    graph = Graph()
    x, weight = graph.input("x", ["n", 3]), graph.weight(3)
    relu = graph.Relu(x)
    model = graph.model(x, weight, relu, graph.Relu(x), x * 1.0, copy=relu, again=relu, weight=weight)
    model.graph.output[0].CopyFrom(model.graph.input[0])
    model.graph.output[1].type.tensor_type.shape.dim.add(dim_value=3)
    result = optimize_and_compare(model)
    assert result.ops["Relu"] == 1
    assert_idempotent(result.model)


def test_empty_tensor_shapes_are_preserved():
    graph = Graph()
    x, empty = graph.input("x", ["batch", "tokens", 6]), graph.input("empty", [3, 0, 2])
    model = graph.model(
        x.unsqueeze(2).transpose(2, 0, 1, 3).transpose(1, 2, 0, 3).unsqueeze(0),
        empty.transpose(2, 1, 0).unsqueeze(0).transpose(0, 3, 2, 1),
        graph.Concat(x.slice(1, 0, 0), x, axis=1),
    )
    optimize_and_compare(model, [make_random_feed(model, tokens=tokens) for tokens in (0, 2)])


def test_unknown_operators_are_not_merged():
    graph = Graph()
    x = graph.input("x", [2]) * 1.0
    model = graph.model(graph.CustomOp(x, domain="custom") + graph.CustomOp(x, domain="custom") + 0.0)
    nodes = onnxweld.optimize(model, verify=False).model.graph.node
    assert [node.op_type for node in nodes][:2] == ["CustomOp", "CustomOp"]

"""Normalization formulas fuse into one kernel, together with a preceding residual or embedding sum."""

import numpy as np
import onnx
import pytest
from graphs import (
    WIDTH,
    Graph,
    add_layer_norm,
    add_linear,
    add_rms_norm,
    assert_idempotent,
    make_random_feed,
    optimize_and_compare,
)

SHAPE = ["batch", "tokens", WIDTH]


def add_tensorflow_norm(graph, x, reduce_mean):
    mean = reduce_mean(x)
    deviation = x - mean
    factor = graph.Reciprocal(graph.Sqrt(reduce_mean(deviation * deviation) + 1e-3)) * graph.weight(WIDTH)
    return x * factor + (graph.weight(WIDTH) - mean * factor)


def add_flax_norm(graph, x):
    mean, squares = (graph.ReduceSum(y, axes=[2], keepdims=0) / float(WIDTH) for y in (x, x * x))
    variance = graph.Max(0.0, squares - mean * mean).reshape(0, 0, 1)
    factor = graph.Expand(1.0 / graph.Sqrt(variance + 1e-6), graph.Shape(x)) * graph.weight(1, 1, WIDTH)
    return (x - graph.Expand(mean.unsqueeze(-1), graph.Shape(x))) * factor + graph.weight(1, 1, WIDTH)


def add_norm_without_affine(graph, x, mean=None, variance=None):
    centered = x - (mean or x.mean())
    return centered / graph.Sqrt(
        (variance or (lambda centered_values: (centered_values * centered_values).mean()))(centered) + 0.1
    )


NORMS = {
    "pytorch": add_layer_norm,
    "no affine": add_norm_without_affine,
    "tensorflow": lambda graph, x: add_tensorflow_norm(graph, x, lambda y: y.mean()),
    "pooled": lambda graph, x: add_tensorflow_norm(graph, x, graph.GlobalAveragePool),
    "flax": add_flax_norm,
    "rms": add_rms_norm,
    "rms by power": lambda graph, x: graph.Pow(1e-2 + (x * x).mean(2), -0.5) * x * (1.0 + graph.weight(WIDTH)),
    "rms with the gain first": lambda graph, x: x * graph.weight(WIDTH) / graph.Sqrt((x * x).mean()),
    "rms with a late axis": lambda graph, x: x / graph.Sqrt((x * x).mean(keepdims=0) + 1e-5).unsqueeze(2),
    "rms by a sum": lambda graph, x: x / graph.Sqrt(graph.ReduceSumSquare(x, axes=[-1]) * (1 / WIDTH) + 1e-5),
}
NEAR_MISSES = {
    "over tokens": lambda graph, x: add_norm_without_affine(
        graph, x, x.mean(1), lambda centered_values: (centered_values * centered_values).mean(1)
    ),
    "fourth power": lambda graph, x: add_norm_without_affine(
        graph, x, variance=lambda centered_values: graph.Pow(centered_values, 4.0).mean()
    ),
    "unbiased": lambda graph, x: add_norm_without_affine(
        graph,
        x,
        variance=lambda centered_values: graph.ReduceSum(centered_values * centered_values, axes=[-1]) / (WIDTH - 1.0),
    ),
    "epsilon outside the root": lambda graph, x: x / (graph.Sqrt((x * x).mean()) + 0.1),
    "no root": lambda graph, x: x / ((x * x).mean() + 0.1),
    "uncentered variance": lambda graph, x: (x - x.mean()) / graph.Sqrt((x * x).mean() + 0.1),
    "uncentered result": lambda graph, x: x / graph.Sqrt(graph.Pow(x - x.mean(), 2.0).mean() + 0.1),
    "high clamp": lambda graph, x: (x - x.mean()) / graph.Sqrt(graph.Max((x * x).mean() - x.mean() * x.mean(), 1.0)),
    "axis put back elsewhere": lambda graph, x: x / graph.Sqrt((x * x).mean(keepdims=0) + 0.1).unsqueeze(1),
}


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("name", NORMS)
def test_norms_fuse(name, opset):
    graph = Graph(opset)
    result = optimize_and_compare(graph.model(NORMS[name](graph, graph.input("x", SHAPE))))
    assert result.ops == {"SkipSimplifiedLayerNormalization" if name.startswith("rms") else "LayerNormalization": 1}
    assert_idempotent(result.model)
    result.model.graph.output[0].type.CopyFrom(result.model.graph.input[0].type)
    onnx.checker.check_model(result.model)


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_other_formulas_are_not_fused(name):
    graph = Graph()
    assert (
        "norm"
        not in optimize_and_compare(
            graph.model(NEAR_MISSES[name](graph, graph.input("x", [2, WIDTH, WIDTH])))
        ).report.rewrites
    )


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_layer_norm_fuses_in_float16_but_not_float64(dtype):
    graph = Graph(dtype=dtype)
    result = optimize_and_compare(graph.model(add_layer_norm(graph, graph.input("x", SHAPE))))
    assert (result.ops == {"LayerNormalization": 1}) == (dtype == np.float16)


def test_gain_or_shift_other_than_constant_vector_is_not_fused():
    graph = Graph()
    x = graph.input("x", [2, 5, WIDTH])
    result = optimize_and_compare(
        graph.model(
            add_norm_without_affine(graph, x) * graph.weight(5, WIDTH),
            add_norm_without_affine(graph, -x) + graph.input("shift", [WIDTH]),
        )
    )
    assert (result.ops["LayerNormalization"], result.ops["Mul"], result.ops["Add"]) == (2, 1, 1)


def test_norm_fuses_with_intermediate_graph_outputs():
    graph = Graph()
    x = graph.input("x", SHAPE)
    normalized = add_norm_without_affine(graph, x, mean := x.mean())
    assert (
        optimize_and_compare(graph.model(mean, normalized, normalized * graph.weight(WIDTH))).ops["LayerNormalization"]
        == 1
    )


def test_overridable_gain_remains_an_input():
    graph = Graph()
    model = graph.model(
        add_norm_without_affine(graph, graph.input("x", SHAPE)) * graph.input("gain", [WIDTH], default=np.ones(WIDTH))
    )
    assert (
        "norm"
        in optimize_and_compare(
            model, [make_random_feed(model), make_random_feed(model, gain=np.arange(WIDTH))]
        ).report.rewrites
    )


@pytest.mark.parametrize("norm", [add_layer_norm, add_rms_norm])
@pytest.mark.parametrize("skip_first", [False, True])
@pytest.mark.parametrize(
    "skip_shape", [None, SHAPE, [1, "tokens", WIDTH], ["batch", 1, WIDTH], ["other", "tokens", WIDTH]]
)
def test_residual_fuses_only_if_kernel_can_broadcast_it(norm, skip_first, skip_shape):
    graph = Graph()
    hidden = graph.input("x", SHAPE)
    x, skip = add_linear(graph, hidden, WIDTH, WIDTH), graph.input("skip", skip_shape) if skip_shape else hidden
    total = skip + x if skip_first else x + skip
    model = graph.model(norm(graph, total), total)
    result = optimize_and_compare(
        model, [make_random_feed(model, batch=batch, other=other) for batch, other in ((3, 3), (1, 3), (3, 1))]
    )
    if norm is add_rms_norm:
        assert ("skip-norm" in result.report.rewrites) == (skip_shape is None)  # either of two inputs may be broadcast
    else:  # SkipLayerNormalization is slower than its parts on the CPU
        assert (result.ops["LayerNormalization"], result.ops["SkipLayerNormalization"]) == (1, 0)
    assert_idempotent(result.model)


@pytest.mark.parametrize("positions", ["counted", "offset", "per row", "shared"])
@pytest.mark.parametrize("sum_is_output", [False, True])
def test_embedding_sum_fuses_into_norm(positions, sum_is_output):
    graph = Graph()
    ids, types = (graph.input(name, ["batch", "tokens"], np.int64) for name in ("ids", "types"))
    if positions in ("per row", "shared"):
        position_ids = graph.input("position_ids", ["batch" if positions == "per row" else 1, "tokens"], np.int64)
    else:
        position_ids = graph.Range(0, ids.size(1), 1) + 2 * (positions == "offset")
    total = graph.Gather(graph.weight(20, WIDTH), ids) + graph.Gather(graph.weight(2, WIDTH), types)
    total = graph.Gather(graph.weight(9, WIDTH), position_ids) + total
    result = optimize_and_compare(
        graph.model(add_layer_norm(graph, total), *([total] if sum_is_output else [])),
        ids=[[19, -1, 0], [-20, 3, 4], [5, 6, 7]],
    )
    assert result.ops["EmbedLayerNormalization"] == (not sum_is_output)
    assert_idempotent(result.model)

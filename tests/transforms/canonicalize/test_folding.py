import numpy as np
import pytest
from graphs import SLICE_END, Graph, assert_idempotent, make_random_feed, optimize_and_compare
from onnx import TensorProto, helper

import onnxweld

ROW = np.arange(6, dtype=np.float32)
SIGNED = np.array([-7, -1, 0, 5, 8])
FOLDABLE_GRAPHS = {
    "integer division truncates": lambda graph: graph.Div(SIGNED, 2),
    "both remainders": lambda graph: graph.Mod(SIGNED, -3) + graph.Mod(SIGNED, -3, fmod=1) * 10,
    "casts truncate": lambda graph: graph.constant([-1.7, 2.9]).cast(np.int64),
    "to and from bool": lambda graph: graph.constant(SIGNED).cast(bool).cast(np.int64),
    "int32 wraps": lambda graph: graph.constant([2**31 + 5]).cast(np.int32).cast(np.int64),
    "backward slices clamp": lambda graph: graph.constant(ROW).slice(0, -9, -SLICE_END, -1),
    "float ranges": lambda graph: graph.Range(0.0, 8.0, 2.0),
    "trilu": lambda graph: graph.Trilu(graph.ConstantOfShape([3, 3]) + 1.0, -1, upper=0),
    "uneven splits": lambda graph: graph.Split(np.arange(7.0), num_outputs=3, outputs=3)[2],
    "half precision": lambda graph: graph.Sqrt(graph.constant(ROW).cast(np.float16)),
}


@pytest.mark.parametrize("name", FOLDABLE_GRAPHS)
def test_constant_folding_matches_runtime(name):
    graph = Graph()
    graph.input("unused", [1])
    assert set(optimize_and_compare(graph.model(FOLDABLE_GRAPHS[name](graph))).ops) <= {"Identity"}


def test_overridable_initializer_is_not_folded():
    graph = Graph()
    x, one = graph.input("x", [2, 3]), graph.input("one", [], default=1)
    model = graph.model(
        x.reshape(-1) * (one + 0.0), graph.Reshape(x, graph.input("shape", [2], np.int64, default=[2, 3]))
    )
    result = optimize_and_compare(model, [make_random_feed(model), make_random_feed(model, one=3, shape=[3, 2])])
    assert result.ops == {"Mul": 1, "Reshape": 2}


@pytest.mark.parametrize("opset", [11, 13, 15, 23])
def test_shape_arithmetic_folds_to_constant_reshape_target(opset):
    graph = Graph(opset)
    x = graph.input("x", ["batch", "tokens", 12])
    result = optimize_and_compare(graph.model(graph.Relu(x).reshape(x.size(0), x.size(1), x.size(2) / 4, 4)))
    assert result.ops == {"Relu": 1, "Reshape": 1}
    assert_idempotent(result.model)


def test_clamped_slice_size_is_preserved():
    graph = Graph()
    model = graph.model(graph.Shape(graph.input("x", ["n", 2]).slice(0, 0, 5)))
    optimize_and_compare(model, [make_random_feed(model, n=n) for n in (0, 3, 9)])


def test_broadcast_size_is_not_folded_to_either_operand():
    graph = Graph()
    model = graph.model(graph.Shape(graph.input("a", [2, "n"], np.int64) + graph.input("b", [2, "m"], np.int64)))
    optimize_and_compare(model, [make_random_feed(model, n=n, m=m) for n, m in ((1, 4), (4, 1), (4, 4))])


def test_axes_with_same_name_are_not_equated():
    graph = Graph()
    a, b = graph.input("a", ["sequence"]), graph.input("b", ["sequence"])
    model = graph.model(graph.Shape(graph.Concat(a, b, axis=0)), a.size(0) - b.size(0))
    optimize_and_compare(model, a=ROW, b=ROW[:2])


@pytest.mark.parametrize(
    "build_condition",
    [lambda graph, n: graph.Equal(n, 0), lambda graph, n: graph.Greater(n, 0), lambda graph, n: graph.Less(n, 1)],
)
def test_empty_input_condition_is_not_folded(build_condition):
    graph = Graph()
    model = graph.model(build_condition(graph, graph.input("pairs", ["n", 2], np.int64).size(0)))
    optimize_and_compare(model, [make_random_feed(model, n=n) for n in (0, 2)])


def test_declared_intermediate_sizes_are_ignored():
    graph = Graph()
    nonzero = graph.NonZero(graph.input("x", [6]))
    model = graph.model(graph.Shape(nonzero))
    model.graph.value_info.append(helper.make_tensor_value_info(nonzero, TensorProto.INT64, [1, 2]))
    result = onnxweld.optimize(model, verify=False)
    assert [node.op_type for node in result.model.graph.node] == ["NonZero", "Shape"]


def apply_repeatedly(step, start, repeat_count):
    for _ in range(repeat_count):
        start = step(start)
    return start


def build_doubled_scores(graph):
    x = graph.input("x", [2, 4, 4])
    return graph.Softmax(apply_repeatedly(lambda s: s + s, graph.Relu(x), 40), axis=-1)


def build_shifted_mask(graph):
    x, row = graph.input("x", [1, 4, 8]), graph.input("row", [2**40 + 4])
    for power in range(40):
        row = row.slice(0, 0, -(2**power)) * row.slice(0, 2**power)
    return graph.Softmax(x @ x.transpose(0, 2, 1) + row.slice(0, 0, 4), axis=-1) @ x


PATHOLOGICAL_GRAPHS = {
    "fill": lambda graph: graph.ConstantOfShape([2**20, 2**20]),
    "range": lambda graph: graph.Range(0, 2**40, 1),
    "doubling": lambda graph: apply_repeatedly(lambda x: graph.Concat(x, x, axis=0), graph.constant(ROW), 50),
    "outer products": lambda graph: apply_repeatedly(
        lambda x: (x.unsqueeze(1) * x).reshape(-1), graph.input("x", ["n"]), 60
    ),
    "flattened outer products": lambda graph: apply_repeatedly(
        lambda x: graph.Flatten(x.transpose(1, 0) * x, axis=0), graph.input("x", [1, "n"]), 60
    ),
    "squared sizes": lambda graph: apply_repeatedly(lambda n: n * n + 1, graph.input("x", ["n"]).size(0), 60),
    "sums of sizes": lambda graph: apply_repeatedly(
        lambda n: n * (graph.input(f"x{len(graph.inputs)}", [None]).size(0) + 1), graph.constant(1), 40
    ),
    "nested slices": lambda graph: apply_repeatedly(
        lambda x: x.slice(0, 1, x.size(0) / 2, 2), graph.input("x", ["n"]), 40
    ),
    "sums of a weight": lambda graph: apply_repeatedly(
        lambda w: w + w, graph.constant(np.ones(2**20 + 1, np.float32)), 40
    ),
    "sums of scores": build_doubled_scores,
    "shifts of a mask": build_shifted_mask,
    "long chain": lambda graph: apply_repeatedly(
        lambda x: graph.Relu(x.transpose(1, 0)), graph.input("x", ["n", 3]), 1100
    ),
}


@pytest.mark.parametrize("name", PATHOLOGICAL_GRAPHS)
def test_pathological_graph_size_stays_bounded(name):
    graph = Graph()
    graph.input("unused", [1])
    model = graph.model(PATHOLOGICAL_GRAPHS[name](graph))
    result = onnxweld.optimize(model, verify=False)
    assert not result.report.rejections
    assert result.model.ByteSize() < 2 * model.ByteSize() + (256 << 10)

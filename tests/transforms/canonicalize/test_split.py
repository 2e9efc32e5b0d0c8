import pytest
from graphs import SLICE_END, Graph, assert_idempotent, optimize_and_compare

# An integer or a list is gathered, and a tuple is sliced.
TILINGS = {
    "scalars": [0, 1, 2, 3],
    "vectors": [[0], [1], [2, 3]],
    "negative and unordered": [-1, 1, -4, [-2]],
    "mixed": [(0, 2), 2, (-1, SLICE_END)],
    "read twice": [0, [0], (1, 4)],
}
NEAR_MISSES = {
    "gap": [0, 1, 3],
    "overlap": [(0, 3), (2, 4)],
    "strides": [(0, SLICE_END, 2), (1, SLICE_END, 2)],
    "reversed pair": [[1, 0], (2, 4)],
    "indices of rank 2": [[[0, 1]], (2, 4)],
}


def add_selections(graph, x, parts, axis):
    return [graph.Relu(x.slice(axis, *p) if isinstance(p, tuple) else graph.Gather(x, p, axis=axis)) for p in parts]


@pytest.mark.parametrize("opset", [11, 13, 18])
@pytest.mark.parametrize("name", TILINGS)
def test_selections_that_tile_axis_become_split(name, opset):
    graph = Graph(opset)
    result = optimize_and_compare(
        graph.model(*add_selections(graph, graph.input("x", ["batch", 4, 4]), TILINGS[name], -2))
    )
    assert (result.ops["Split"], result.ops["Gather"], result.ops["Slice"]) == (1, 0, 0)
    assert_idempotent(result.model)


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_non_tiling_selections_are_not_merged(name):
    graph = Graph()
    assert (
        "Split"
        not in optimize_and_compare(
            graph.model(*add_selections(graph, graph.input("x", ["batch", 4, 4]), NEAR_MISSES[name], 1))
        ).ops
    )


def test_selections_on_mixed_or_dynamic_axes_are_not_merged():
    graph = Graph()
    x = graph.input("x", ["batch", 2, 2])
    parts = [*add_selections(graph, x, [0], 1), *add_selections(graph, x, [1], 2), *add_selections(graph, x, [0, 1], 0)]
    assert "Split" not in optimize_and_compare(graph.model(*parts)).ops


def test_selection_outside_tiling_is_preserved():
    graph = Graph()
    result = optimize_and_compare(
        graph.model(*add_selections(graph, graph.input("x", [4, 3]), [(1, 3), (0, 2), (2, 4)], 0))
    )
    assert (result.ops["Split"], result.ops["Slice"]) == (1, 1)

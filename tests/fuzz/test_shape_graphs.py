"""Fuzzes movement and shape arithmetic on axes that may be 1 or empty, with NumPy as the reference."""

import random

import numpy as np
import pytest
from fuzz.seeds import make_seed_batches
from graphs import SLICE_END, Graph, assert_equivalent
from shape_checks import assert_inference_matches_runtime

import onnxweld

QUICK_SEED_COUNT, TOTAL_SEED_COUNT, SEED_BATCH_SIZE = 100, 5000, 50
OPERATIONS = ["slice"] * 3 + ["transpose", "merge", "split", "unsqueeze", "concat", "add", "tile", "gather", "range"]
INPUT_SIZES = [(2, 3, 4), (1, 1, 1), (3, 7, 1), (2, 0, 5), (2, 6, 0), (4, 1, 6)]


class RandomGraph:
    """A random graph. Each tensor and size is a pair of a graph value and its NumPy result for every feed."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.graph = graph = Graph(rng.choice([11, 13, 14, 18, 23]))
        normal = np.random.default_rng(seed).normal
        self.feeds = [
            {"x": normal(size=(b, n, 6)).astype(graph.dtype), "y": normal(size=(b, m, 6)).astype(graph.dtype)}
            for b, n, m in INPUT_SIZES
        ]
        self.tensors = [(graph.input(name, ["b", name, 6]), [feed[name] for feed in self.feeds]) for name in "xy"]
        self.outputs = []
        for _ in range(14):
            node_count = len(graph.nodes)
            try:
                value, arrays = self.add_random_operation(*rng.choice(self.tensors[-3:]))
            except ValueError, IndexError:  # NumPy rejects the operation, as the runtime would
                del graph.nodes[node_count:]
                continue
            if all(0 < array.ndim < 6 and array.size < 5000 for array in arrays):
                self.tensors.append((value, arrays))
                self.outputs += [rng.choice([value, graph.Shape(value)])] if rng.random() < 0.5 else []
            else:
                del graph.nodes[node_count:]
        self.model = graph.model(*self.outputs, last=self.tensors[-1][0])

    def add_random_size(self, depth=2):
        rng, graph = self.rng, self.graph
        if not depth or rng.random() < 0.5:
            if rng.random() < 0.4:
                return graph.constant(constant := rng.randint(-3, 5)), np.full(len(INPUT_SIZES), constant)
            value, arrays = rng.choice(self.tensors)
            axis = rng.randrange(arrays[0].ndim)
            return value.size(axis), np.array([array.shape[axis] for array in arrays])
        (a, a_values), (b, b_values) = self.add_random_size(depth - 1), self.add_random_size(depth - 1)
        match rng.randrange(7):
            case 0:
                return a / 2, np.trunc(a_values / 2).astype(int)
            case 1:
                return graph.Mod(a, 3), a_values % 3
            case 2:
                return graph.Where(graph.Less(a, b), a, b), np.minimum(a_values, b_values)
            case 3 if graph.opset > 11:
                return graph.Max(a, b), np.maximum(a_values, b_values)
            case 4:
                return a * b, a_values * b_values
        return (a + b, a_values + b_values) if rng.random() < 0.5 else (a - b, a_values - b_values)

    def add_random_operation(self, value, arrays):
        rng, graph, rank = self.rng, self.graph, arrays[0].ndim
        axis = rng.randrange(rank)
        match rng.choice(OPERATIONS):
            case "slice":
                (start, starts), (stop, stops), step = (
                    self.add_random_size(),
                    self.add_random_size(),
                    rng.choice([1, 1, 1, 2]),
                )
                stop, stops = (stop, stops) if rng.random() < 0.6 else (SLICE_END, [SLICE_END] * len(INPUT_SIZES))
                slice_indices = [
                    np.arange(a.shape[axis])[i:j:step] for a, i, j in zip(arrays, starts, stops, strict=True)
                ]
                return value.slice(axis, start, stop, step), [
                    a.take(c, axis) for a, c in zip(arrays, slice_indices, strict=True)
                ]
            case "transpose":
                order = rng.sample(range(rank), rank)
                return value.transpose(*order), [array.transpose(order) for array in arrays]
            case "merge":
                return value.reshape(*[0] * axis, -1), [array.reshape(*array.shape[:axis], -1) for array in arrays]
            case "split":
                return value.reshape(*[0] * axis, -1, 2), [a.reshape(*a.shape[:axis], -1, 2) for a in arrays]
            case "unsqueeze":
                return value.unsqueeze(axis), [np.expand_dims(array, axis) for array in arrays]
            case "tile":
                repeats = [1 + (index == axis) for index in range(rank)]
                return graph.Tile(value, repeats), [np.tile(array, repeats) for array in arrays]
            case "gather":
                index = rng.choice([0, -1, [0], [1, 0]])
                if any(array.shape[axis] <= max(np.max(index), 0) for array in arrays):
                    raise IndexError  # NumPy does not check an index into an empty array
                return graph.Gather(value, index, axis=axis), [array.take(index, axis) for array in arrays]
            case "range":
                (start, starts), (stop, stops) = self.add_random_size(1), self.add_random_size(1)
                ranges = [np.arange(i, j, dtype=graph.dtype) for i, j in zip(starts, stops, strict=True)]
                return graph.Range(start.cast(graph.dtype), stop.cast(graph.dtype), 1.0), ranges
            case "concat":
                other, others = rng.choice(self.tensors)
                concatenated = [np.concatenate(pair, axis) for pair in zip(arrays, others, strict=True)]
                return graph.Concat(value, other, axis=axis), concatenated
        other, others = rng.choice(self.tensors)
        return value + other, [a + b for a, b in zip(arrays, others, strict=True)]


@pytest.mark.parametrize("seeds", make_seed_batches(QUICK_SEED_COUNT, TOTAL_SEED_COUNT, SEED_BATCH_SIZE), ids=str)
def test_random_graphs_match_inferred_shapes_and_optimize_equivalently(seeds):
    for seed in seeds:
        print(seed)
        random_graph = RandomGraph(seed)
        assert_inference_matches_runtime(random_graph.model, random_graph.feeds)
        result = onnxweld.optimize(random_graph.model, verify=False)
        assert not result.report.rejections
        # The runtime's optimizer replaces a computed size by -1, which fails if another axis is empty.
        assert_equivalent(random_graph.model, result.model, random_graph.feeds, levels=[False])

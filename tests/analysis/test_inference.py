import numpy as np
import onnx
import pytest
from graphs import EXPORTS, SLICE_END, Graph, make_random_feed, make_token_feeds
from shape_checks import assert_inference_matches_runtime

import onnxweld

OPERATORS = {
    "conv": lambda graph, x: graph.Conv(x, graph.weight(2, 4, 3), strides=[2], pads=[1, 2], dilations=[2]),
    "pad": lambda graph, x: graph.Pad(x, [0, 1, 2, 0, 0, -1]),
    "resize": lambda graph, x: graph.Resize(x, None, None, graph.sizes(x.size(0), 4, x.size(2) * 2)),
    "split": lambda graph, x: graph.Split(x, axis=2, num_outputs=2, outputs=2)[1],
    "strided slice from end": lambda graph, x: x.slice(2, -5, SLICE_END, 2),
    "negative step": lambda graph, x: x.slice(1, -2, -SLICE_END, -2),
    "flatten": lambda graph, x: graph.Flatten(x, axis=-1),
    "vector product": lambda graph, x: graph.weight(4) @ x,
    "einsum": lambda graph, x: graph.Einsum(graph.weight(1, 4), x, equation="bc,bcn->nb"),
    "float range": lambda graph, x: graph.Range(0.0, x.size(2).cast(np.float32), 2.0),
    "onnx inference fallback": lambda graph, x: graph.ArgMax(x, axis=1, keepdims=0),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_inferred_operator_shapes_match_runtime(name):
    graph = Graph()
    model = graph.model(OPERATORS[name](graph, graph.input("x", ["batch", 4, "n"])))
    assert assert_inference_matches_runtime(model, [make_random_feed(model, batch=n - 3, n=n) for n in (4, 5, 9)]) > 0.5


@pytest.mark.parametrize("name", ["bert_classifier", "gptneox", "gemma2", "t5_encoder"])
@pytest.mark.parametrize("is_optimized", [False, True])
def test_inferred_export_shapes_match_runtime(name, is_optimized):
    model = onnx.load(EXPORTS / f"{name}.onnx")
    model = onnxweld.optimize(model, verify=False).model if is_optimized else model
    assert assert_inference_matches_runtime(model, make_token_feeds(model)) > (
        0.6 if is_optimized else 0.8
    )  # pruning adds data-dependent dimensions

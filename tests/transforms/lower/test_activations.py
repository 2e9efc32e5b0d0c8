"""Activation formulas fuse into one kernel; similar formulas do not."""

import numpy as np
import pytest
from graphs import Graph, add_gelu, assert_idempotent, optimize_and_compare

SLOPE = (2 / np.pi) ** 0.5


def add_tanh_gelu(graph, x, cubic=0.044715):
    return 0.5 * x * (1.0 + graph.Tanh(SLOPE * (x + cubic * graph.Pow(x, 3.0))))


FORMS = {
    "erf": ("Gelu", add_gelu),
    "erf, halved first": ("Gelu", lambda graph, x: (1.0 + graph.Erf(0.70710678 * x)) * (x / 2.0)),
    "erf, multiplied out": ("Gelu", lambda graph, x: x * 0.5 * graph.Erf(x / 1.41421) + 0.5 * x),
    "tanh": ("FastGelu", add_tanh_gelu),
    "tanh, factored": (
        "FastGelu",
        lambda graph, x: x * (0.5 * (graph.Tanh(x * SLOPE * (x * x * 0.044715 + 1.0)) + 1.0)),
    ),
    "quick": ("QuickGelu", lambda graph, x: graph.Sigmoid(1.702 * x) * x),
    "silu": ("QuickGelu", lambda graph, x: x * graph.Sigmoid(x)),
}
NEAR_MISSES = {
    "another divisor": lambda graph, x: x * (graph.Erf(x / 1.41) + 1.0) * 0.5,
    "another cubic": lambda graph, x: add_tanh_gelu(graph, x, 0.045),
    "not halved": lambda graph, x: x * (graph.Erf(x / 2**0.5) + 1.0),
    "another gate": lambda graph, x: graph.Cos(x) * graph.Sigmoid(x),
    "a shifted gate": lambda graph, x: x * graph.Sigmoid(x + 1.0),
    "a gate on the magnitude": lambda graph, x: x * graph.Sigmoid(graph.Sqrt(x * x)),
    "a constant that adds axes": lambda graph, x: x * graph.Sigmoid(x * np.full((1, 1, 1), 1.702, np.float32)),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("name", FORMS)
def test_activation_of_graph_input_fuses(name, dtype):
    graph, (kernel, add_activation) = Graph(13, dtype), FORMS[name]
    result = optimize_and_compare(graph.model(add_activation(graph, graph.input("x", ["n", 16]))))
    assert result.ops == {kernel: 1}
    assert_idempotent(result.model)


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_other_formulas_are_not_fused(name):
    graph = Graph()
    assert (
        "activation"
        not in optimize_and_compare(graph.model(NEAR_MISSES[name](graph, graph.input("x", ["n", 16])))).report.rewrites
    )


@pytest.mark.parametrize(
    "add_activation", [add_gelu, add_tanh_gelu, lambda graph, x: graph.Gelu(x, approximate="tanh")]
)
@pytest.mark.parametrize(("bias", "is_fused"), [((16,), True), ((1, 16), True), ((3, 1), False), ((1,), False)])
def test_bias_fuses_only_if_it_is_a_row_vector(add_activation, bias, is_fused):
    graph = Graph(20)
    assert (
        "Add"
        not in optimize_and_compare(
            graph.model(add_activation(graph, graph.weight(*bias) + graph.input("x", [3, 16])))
        ).ops
    ) == is_fused


def test_gate_that_is_graph_output_is_preserved():
    graph = Graph()
    gate = graph.Sigmoid(x := graph.input("x", [3, 16]))
    assert "Sigmoid" in optimize_and_compare(graph.model(gate, gate * x)).ops


def test_float64_activation_is_not_fused():
    graph = Graph(dtype=np.float64)
    assert (
        "activation"
        not in optimize_and_compare(graph.model(add_tanh_gelu(graph, graph.input("x", [3, 16])))).report.rewrites
    )

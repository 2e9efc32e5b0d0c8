import pytest
from graphs import Graph, optimize_and_compare

SIZES = {"b": "batch", "q": "queries", "k": "keys", "n": 3, "h": 4, "d": 5, "i": 4}


def optimize_einsum(equation, shapes=None):
    graph = Graph()
    shapes = shapes or [[SIZES[label] for label in labels] for labels in equation.split("->")[0].split(",")]
    operands = [graph.input(f"x{index}", shape) for index, shape in enumerate(shapes)]
    result = graph.Einsum(*operands, equation=equation)
    return optimize_and_compare(graph.model(result, graph.Shape(result)), batch=2, queries=6, keys=7)


@pytest.mark.parametrize(
    "equation",
    ["bqnh,bknh->bnqk", "bnqk,bknh->bqnh", "bqd,dnh->bqnh", "bqnh,nhd->bqd", "nhd,bqnh->dbq", "qh,kh", "h,h->"],
)
def test_einsum_becomes_matmul(equation):
    assert "Einsum" not in optimize_einsum(equation).ops


def test_einsum_with_broadcast_ellipsis_becomes_matmul():
    assert "Einsum" not in optimize_einsum("...qh,...kh->...qk", [[1, 3, "queries", 4], ["batch", 1, "keys", 4]]).ops


@pytest.mark.parametrize("equation", ["hh,hd->d", "qh,kh->q", "q,h->qh", "qh,hd,dn->qn"])
def test_non_matmul_einsum_is_not_rewritten(equation):
    assert "Einsum" in optimize_einsum(equation).ops


def test_einsum_with_broadcast_summed_axis_is_not_rewritten():
    assert "Einsum" in optimize_einsum("qh,hd->qd", [[3, 1], [4, 5]]).ops


@pytest.mark.parametrize(
    ("attributes", "bias", "is_converted"),
    [({}, [5], True), ({"transB": 1, "beta": 0.5}, [5], True), ({"alpha": 2.0}, [5], False), ({}, [6, 5], False)],
)
def test_gemm_on_flattened_tokens_becomes_matmul(attributes, bias, is_converted):
    graph = Graph()
    x = graph.input("x", [2, 3, 4])
    weight = graph.weight(5, 4) if attributes.get("transB") else graph.weight(4, 5)
    ops = optimize_and_compare(
        graph.model(graph.Gemm(x.reshape(-1, 4), weight, graph.weight(*bias), **attributes).reshape(2, 3, 5))
    ).ops
    assert (not {"Gemm", "Reshape"} & set(ops)) == is_converted


def test_gemm_of_two_activations_becomes_matmul():
    graph = Graph()
    a, b, c = graph.input("a", [4, "n"]), graph.input("b", [5, 4]), graph.input("c", ["n", 1])
    assert (
        "Gemm"
        not in optimize_and_compare(graph.model(graph.Gemm(a, b, c, transA=1, transB=1, alpha=0.3, beta=2.0))).ops
    )

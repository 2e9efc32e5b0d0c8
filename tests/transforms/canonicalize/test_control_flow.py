import numpy as np
import onnx
import pytest
from graphs import (
    WIDTH,
    Graph,
    add_gelu,
    add_layer_norm,
    add_self_attention,
    assert_idempotent,
    make_random_feed,
    optimize_and_compare,
)


def make_feeds_for_both_branches(model, **overrides):
    return [make_random_feed(model, flag=flag, **overrides) for flag in (True, False)]


def test_branches_with_outer_scope_values_are_optimized():
    graph = Graph()
    x, flag = graph.input("x", ["batch", "tokens", WIDTH]), graph.input("flag", [], bool)
    attention_branch, identity_branch = (
        graph.body(lambda: add_self_attention(graph, add_layer_norm(graph, x))),
        graph.body(lambda: x * 1.0),
    )
    model = graph.model(add_gelu(graph, graph.If(flag, then_branch=attention_branch, else_branch=identity_branch)))
    result = optimize_and_compare(model, make_feeds_for_both_branches(model))
    assert not {"Softmax", "ReduceMean", "Erf", "Mul"} & set(result.ops)
    assert_idempotent(result.model)


@pytest.mark.parametrize("width", [1, 4])
def test_nested_constant_branches_are_inlined(width):
    graph = Graph()
    x = graph.input("x", ["batch", width])
    is_one = graph.Equal(x.size(1), 1)

    def add_if(a, b):
        return graph.If(is_one, then_branch=graph.body(a), else_branch=graph.body(b))

    result = optimize_and_compare(
        graph.model(graph.Exp(add_if(lambda: add_if(lambda: graph.Abs(x), lambda: -x), lambda: x)))
    )
    assert set(result.ops) == ({"Exp", "Abs"} if width == 1 else {"Exp"})


def test_branch_shape_constraints_do_not_leak():
    graph = Graph()
    x, flag = graph.input("x", ["n", 4]), graph.input("flag", [], bool)
    squeezed, flat = graph.body(lambda: graph.Squeeze(x, axes=[0])), graph.body(lambda: x.reshape(x.size(0) * 4))
    model = graph.model(graph.Shape(graph.If(flag, then_branch=squeezed, else_branch=flat)), graph.Shape(x))
    optimize_and_compare(model, [make_random_feed(model, flag=True, n=1), make_random_feed(model, flag=False, n=5)])


def test_constant_folding_skips_failing_node_in_branch():
    graph = Graph()
    x, flag = graph.input("x", [1]), graph.input("flag", [], bool)
    failing_branch = graph.body(lambda: x + graph.Gather(graph.weight(3), [7]))
    optimize_and_compare(
        graph.model(graph.If(flag, then_branch=failing_branch, else_branch=graph.body(lambda: -x))), flag=False
    )


def test_loop_with_growing_state_is_optimized():
    graph = Graph()
    x = graph.input("x", ["batch", "tokens", WIDTH])

    def build_body(index, condition, state):
        return condition, graph.Concat(state, add_self_attention(graph, state), axis=1), graph.Shape(state)

    body = graph.body(build_body, ([], np.int64), ([], bool), ([None, None, WIDTH], np.float32))
    last, shapes = graph.Loop(3, True, x, body=body, outputs=2)
    result = optimize_and_compare(graph.model(last, shapes, graph.Shape(last)))
    assert len(result.report.attention) == 1
    assert_idempotent(result.model)


def parse_model(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18, "local": 1]>\n{text}')


def test_reused_and_shadowed_subgraph_names_do_not_collide():
    model = parse_model("""
        main (float[3] x, bool flag) => (float[3] y, float[3] z) <float w = {2.0}, int64 trips = {2}> {
            y = If(flag) <
                then_branch = a () => (float[3] t) <float c = {1.0}> { u = Mul(x, c)  t = Mul(u, w) },
                else_branch = b () => (float[3] t) <float c = {5.0}> { u = Mul(x, c)  t = Mul(u, w) }>
            z = Loop(trips, , y) <body = again (int64 i, bool go, float[3] x) => (bool on, float[3] t) {
                on = Identity(go)  t = Mul(x, w) }>
        }""")
    assert_idempotent(optimize_and_compare(model, make_feeds_for_both_branches(model)).model)


def test_branch_returns_initializer_or_duplicate_values():
    model = parse_model("""
        main (float[2] x, bool flag) => (float[2] y, float[2] z) {
            y, z = If(flag) <
                then_branch = a () => (float[2] c, float[2] t) <float[2] c = {1.0, 2.0}> { t = Neg(c) },
                else_branch = b () => (float[2] u, float[2] v) { u = Relu(x)  v = Relu(x) }>
        }""")
    assert_idempotent(optimize_and_compare(model, make_feeds_for_both_branches(model)).model)


def test_functions_are_inlined_with_their_attributes():
    model = parse_model("""
        main (float[3] x) => (float[3] y) { t = local.leak<slope = 0.5>(x)  y = local.leak<slope = 0.1>(t) }
        <domain: "local", opset_import: ["": 18]>
        leak <slope> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }""")
    assert optimize_and_compare(model, x=[-1, -2, 3]).ops == {"LeakyRelu": 2}


def test_dead_branches_are_removed_and_omitted_outputs_preserved():
    model = parse_model("""
        main (float[3] x, bool flag) => (float[3] y, int64[?] counts) {
            dead = Exp(x)
            unused = If(flag) <
                then_branch = a () => (float[3] t) { t = Neg(dead) },
                else_branch = b () => (float[3] t) { t = Abs(x) }>
            y = If(flag) <
                then_branch = a () => (float[3] t) { u = Cos(x)  t = Neg(x) },
                else_branch = b () => (float[3] t) { t = Abs(x) }>
            values, "", "", counts = Unique(x)
        }""")
    result = optimize_and_compare(model, make_feeds_for_both_branches(model))
    assert result.ops == {"If": 1, "Neg": 1, "Abs": 1, "Unique": 1}
    assert [list(node.output) for node in result.model.graph.node if node.op_type == "Unique"] == [
        ["values", "", "", "counts"]
    ]

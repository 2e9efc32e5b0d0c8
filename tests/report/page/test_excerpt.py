from collections import Counter

import onnx_ir as ir
import pytest
from graphs import build_encoder
from report.page.parts import load_export, optimize_to_part, parse_model_text

from onnxweld.report.page.drawing import MAX_DRAWN_NODES, draw_excerpt
from onnxweld.report.page.excerpt import WINDOW_NODE_COUNT, Excerpt, choose_excerpt, find_attention_node


def optimize_to_excerpt(model, **options):
    part = optimize_to_part(model, **options)
    return choose_excerpt(part.before, part.after)


def count_operators(nodes):
    return Counter(node.op_type for node in nodes)


def format_layers(layer_count):
    """Return a graph body from x to y. Each layer has two different Softmax blocks, like self- and cross-attention."""
    lines = ["h0 = Neg(x)"]
    for i in range(layer_count):
        lines.append(f"a{i} = Sin(h{i}) s{i} = Softmax(a{i}) m{i} = Add(h{i}, s{i})")
        lines.append(f"b{i} = Cos(m{i}) t{i} = Softmax(b{i}) h{i + 1} = Sub(m{i}, t{i})")
    return " ".join([*lines, f"y = Neg(h{layer_count})"])


def make_chain_model(length):
    return parse_model_text(
        f"g (float[4] v0) => (float[4] v{length}) {{ {' '.join(f'v{i + 1} = Sin(v{i})' for i in range(length))} }}"
    )


@pytest.mark.parametrize("name", ["bert", "llama", "gemma2", "gptneox", "gpt2_nopast", "t5_encoder", "siglip_fp16"])
def test_excerpt_contains_one_attention_before_and_after(name):
    excerpt = optimize_to_excerpt(load_export(name))
    assert excerpt.caption.startswith("Attention block 2 of")
    assert count_operators(excerpt.before)["Softmax"] == 1
    assert sum(node.op_type.endswith("Attention") for node in excerpt.after) == 1
    assert len(excerpt.before) > len(excerpt.after)


def test_replaced_nodes_are_grouped_with_fused_kernel():
    before, after = (
        {box.text: box for box, _ in drawing.boxes}
        for drawing in draw_excerpt(optimize_to_excerpt(load_export("llama")))
    )
    kernel = after["GroupQueryAttention"]
    assert before["Softmax"].group == before["Expand"].group == kernel.group != before["Sigmoid"].group
    assert (before["Expand"].category, before["Sqrt"].category) == ("attention", "norm")


def test_layer_with_two_attentions_starts_at_residual_branch():
    excerpt = optimize_to_excerpt(parse_model_text(f"g (float[2, 4] x) => (float[2, 4] y) {{ {format_layers(4)} }}"))
    assert excerpt.caption == "Layer 2 of 4"
    for nodes in (excerpt.before, excerpt.after):
        assert [node.outputs[0].name for node in nodes] == ["a1", "s1", "m1", "b1", "t1", "h2"]


def test_layer_in_subgraph_is_matched_to_same_subgraph():
    model = parse_model_text(f"""g (bool c, float[2, 4] x) => (float[2, 4] z) {{ z = If (c) <
        then_branch = short () => (float[2, 4] y) {{ {format_layers(1)} }},
        else_branch = long () => (float[2, 4] y) {{ {format_layers(3)} }}> }}""")
    excerpt = optimize_to_excerpt(model)
    assert excerpt.caption == "Layer 2 of 3, in the sub-graph 'long'"
    assert (
        count_operators(excerpt.before)
        == count_operators(excerpt.after)
        == Counter(Softmax=2, Sin=1, Cos=1, Add=1, Sub=1)
    )


def test_control_flow_node_has_edges_from_captured_values():
    model = parse_model_text("""g (bool c, float[4] x) => (float[4] z) { s = Sin(x) z = If (c) <
        then_branch = a () => (float[4] y) { t = Cos(s) y = Neg(t) },
        else_branch = b () => (float[4] y) { y = Abs(s) }> }""")
    before, _ = draw_excerpt(Excerpt("", list(model.graph), []))
    assert [box.text for box, _ in before.boxes] == ["x", "c", "Sin", "If", "z"]
    assert len(before.curves) == 4


def test_parallel_attentions_do_not_form_layer():
    model = parse_model_text("""g (float[2, 4] x, float[2, 4] y) => (float[2, 4] z) {
        a = Softmax(x) b = Add(a, x) c = Softmax(y) d = Add(c, y)
        e = Softmax(b) f = Add(e, b) g = Softmax(d) h = Add(g, d)
        z = Mul(f, h) }""")
    excerpt = optimize_to_excerpt(model)
    assert count_operators(excerpt.before)["Softmax"] >= 1
    assert not excerpt.caption.startswith("Layer")


def test_functions_are_inlined_in_excerpt():
    model = parse_model_text("""g (float[4] x) => (float[4] y) { y = local.f(x) }
        <domain: "local", opset_import: ["": 18]> f (a) => (c) { b = Sin(a) c = Cos(b) }""")
    assert count_operators(optimize_to_excerpt(model).before) == Counter(Sin=1, Cos=1)
    assert count_operators(model.graph) == Counter(f=1)


@pytest.mark.parametrize(("length", "expected_node_count"), [(1, 1), (30, 30), (500, WINDOW_NODE_COUNT)])
def test_graph_without_attention_is_truncated_only_if_large(length, expected_node_count):
    excerpt = optimize_to_excerpt(make_chain_model(length))
    assert len(excerpt.before) == len(excerpt.after) == expected_node_count


def test_drawing_is_limited_to_max_node_count():
    before, after = draw_excerpt(Excerpt("", list(make_chain_model(MAX_DRAWN_NODES + 7).graph), []))
    assert (before.omitted_count, len(before.boxes), after.boxes) == (7, MAX_DRAWN_NODES + 2, [])


def test_fp16_excerpt_contains_one_layer():
    excerpt = optimize_to_excerpt(load_export("bert"), precision="fp16")
    assert count_operators(excerpt.before)["Softmax"] == 1
    assert sum(node.op_type.endswith("Attention") for node in excerpt.after) == 1


def test_attention_is_shown_when_padding_is_skipped():
    excerpt = optimize_to_excerpt(ir.from_proto(build_encoder(4)), skip_padding=True)
    assert [len(list(filter(find_attention_node, side))) for side in (excerpt.before, excerpt.after)] == [1, 1]

"""Each attention idiom in isolation. The fuzz tests combine them."""

import numpy as np
import pytest
from attention_graphs import CHOICES, Layer, optimize_and_compare_layer
from graphs import (
    WIDTH,
    Graph,
    add_attention,
    add_linear,
    assert_idempotent,
    build_decoder,
    build_encoder,
    make_random_feed,
    make_token_feeds,
    optimize_and_compare,
    select_unpadded_tokens,
)


def list_choices(*names):
    return [pytest.param({name: x}, id=f"{name}={x}") for name in names for x in [*dict.fromkeys(CHOICES[name])][1:]]


def assert_layer_fuses(layer):
    checked = optimize_and_compare_layer(layer)
    assert "Softmax" not in checked.ops, checked.report.refusals
    assert_idempotent(checked.model)
    return checked.report.attention[0], checked.ops


@pytest.mark.parametrize(
    "choice", list_choices("dtype", "heads", "packing", "product_form", "scaling", "softmax_guard", "bias")
)
def test_attention_idioms_fuse(choice):
    layer = Layer(padding="arithmetic", **choice)
    attention, _ = assert_layer_fuses(layer)
    assert (attention.heads, attention.kv_heads, attention.head_size) == (*layer.heads, layer.head_size)
    assert attention.mask == "key padding" + (" + bias" if layer.bias != "none" else "")


@pytest.mark.parametrize(
    "choice",
    list_choices("opset", "axis_names", "band_source")
    + [{"key_source": f"{key} cache"} for key in ("stacked", "transposed")],
)
def test_cached_attention_lowers_to_gqa(choice):
    attention, ops = assert_layer_fuses(
        Layer(**{"heads": (4, 2), "key_source": "cache", "band": "window", "padding": "where"} | choice)
    )
    assert (attention.kernel, attention.cache, attention.mask) == (
        "GroupQueryAttention",
        True,
        "causal + window 3 + key padding",
    )
    assert "Transpose" not in ops


@pytest.mark.parametrize("choice", list_choices("near_miss"))
def test_unsupported_attention_reports_refusal(choice):
    checked = optimize_and_compare_layer(Layer(**choice))
    assert checked.ops["Softmax"] == len(checked.report.refusals) == 1


def test_shape_of_probabilities_does_not_block_fusion():
    mask = {"band": "chunks", "band_source": "uint8 table", "padding": "float"}
    assert_layer_fuses(
        Layer(seed=2524, opset=11, heads=(3, 3), key_source="cache", product_form="folded", scaling="queries", **mask)
    )


def test_tiled_kv_heads_are_not_grouped():
    assert assert_layer_fuses(Layer(heads=(4, 2), grouping="tile"))[0].kv_heads == 4


@pytest.mark.parametrize(("options", "kernel"), [({}, "Attention"), ({"target": "cuda"}, "GroupQueryAttention")])
def test_softcap_selects_portable_kernel(options, kernel):
    [attention] = optimize_and_compare_layer(
        Layer(softcap=1.5, band="causal", dtype=np.float16), **options
    ).report.attention
    assert (attention.softcap, attention.kernel) == (1.5, kernel)


def test_unsupported_softcap_is_refused():
    assert (
        "softcap" in optimize_and_compare_layer(Layer(softcap=1.5, head_size=4), opset=18).report.refusals[0].expected
    )


def test_unmasked_attention_has_no_mask_operand():
    checked = optimize_and_compare_layer(Layer(key_source="cross"))
    (node,) = (node for node in checked.model.graph.node if node.op_type == "MultiHeadAttention")
    assert not any(node.input[4:])


@pytest.mark.parametrize("choice", list_choices("rotary"))
@pytest.mark.parametrize("key_source", ["self", "cache"])
def test_rope_fuses_only_with_paired_angles(choice, key_source):
    _, ops = assert_layer_fuses(Layer(key_source=key_source, band="causal", **choice))
    assert ops["RotaryEmbedding"] == (0 if choice["rotary"] == "unpaired" else 2)


def test_rope_with_separate_pair_axis_is_preserved():
    graph = Graph()
    x, cos, sin = graph.input("x", [2, 4, 4, 8]), *(graph.input(name, [4, 1, 4, 1]) for name in ("cos", "sin"))
    a, b = (x.reshape(0, 0, 0, 4, 2).slice(4, index, index + 1) for index in (0, 1))
    optimize_and_compare(graph.model(graph.Concat(a * cos - b * sin, b * cos + a * sin, axis=4).reshape(0, 0, 0, 8)))


@pytest.mark.parametrize("shape", [["tokens", 8], ["batch", "tokens", 8], ["batch", 2, 3, "tokens", 8]])
def test_attention_fuses_at_any_rank(shape):
    graph = Graph()
    query, key, value = (graph.input(name, shape) for name in "qkv")
    scores = (
        graph.Gemm(query, key, transB=1, alpha=0.3)
        if len(shape) == 2
        else graph.Einsum(query, key, equation="...qh,...kh->...qk")
    )
    assert "Softmax" not in optimize_and_compare(graph.model(graph.Softmax(scores, axis=-1) @ value), tokens=5).ops


@pytest.mark.parametrize("shared", ["q", "kv", "v"])
def test_batch_broadcast_operands_fuse(shared):
    graph = Graph()
    query, key, value = (graph.input(name, ["other" if name in shared else "batch", 2, 5, 8]) for name in "qkv")
    model = graph.model(graph.Softmax(query @ key.transpose(0, 1, 3, 2), axis=-1) @ value)
    assert (
        "Softmax"
        not in optimize_and_compare(model, [make_random_feed(model, other=n, batch=4 - n) for n in (1, 3)]).ops
    )


def test_attention_fuses_between_flattened_gemms():
    graph = Graph()
    x = graph.input("x", ["batch", "tokens", WIDTH])
    flat = graph.Relu(x.reshape(-1, WIDTH))
    query, key, value = (
        graph.Gemm(flat, graph.weight(WIDTH, WIDTH), graph.weight(WIDTH)).reshape(x.size(0), -1, 4, 8) for _ in range(3)
    )
    weights = graph.Softmax(query.transpose(0, 2, 1, 3) @ key.transpose(0, 2, 3, 1), axis=-1)
    checked = optimize_and_compare(
        graph.model(
            add_linear(
                graph, (weights @ value.transpose(0, 2, 1, 3)).transpose(0, 2, 1, 3).reshape(-1, WIDTH), WIDTH, 4
            )
        )
    )
    assert not {"Softmax", "Transpose"} & set(checked.ops)


def test_double_precision_is_refused():
    assert "DOUBLE" in optimize_and_compare_layer(Layer(dtype=np.float64)).report.refusals[0].found


@pytest.mark.parametrize("opset", [11, 12, 14, 17, 21, 24])
@pytest.mark.parametrize(("build", "kernel"), [(build_encoder, "Attention"), (build_decoder, "GroupQueryAttention")])
def test_full_models_fuse_in_every_opset(build, kernel, opset):
    model = build(opset=opset)
    checked = optimize_and_compare(model, make_token_feeds(model), where=select_unpadded_tokens)
    assert checked.ops[kernel] == 2
    assert not {"Softmax", "Transpose", "ReduceMean", "Erf", "Sigmoid", "Neg"} & set(checked.ops)
    assert_idempotent(checked.model)


@pytest.mark.parametrize("cached", [False, True])
def test_attention_fuses_with_values_wider_than_keys(cached):
    graph, sizes = Graph(), (8, 10)
    query, key, value = (
        graph.input(name, ["batch", 2, "tokens", size]) for name, size in zip("qkv", (8, *sizes), strict=True)
    )
    if cached:
        pasts = (graph.input(f"past_{size}", ["batch", 2, "past", size]) for size in sizes)
        key, value = (graph.Concat(past, new, axis=2) for past, new in zip(pasts, (key, value), strict=True))
    assert (
        "Softmax"
        not in optimize_and_compare(
            graph.model(add_attention(graph, query, key, value, 0.3), *([key, value] if cached else []))
        ).ops
    )

"""Input models that already use the operators of opset 23."""

import numpy as np
import pytest
from graphs import (
    WIDTH,
    Graph,
    add_causal_bias,
    add_head_projection,
    add_linear,
    assert_idempotent,
    make_padding_mask,
    make_random_feed,
    optimize_and_compare,
)


def optimize_layer(*, rank=4, cache="none", mask="none", opset=23, **attributes):
    graph = Graph(opset)
    hidden = graph.RMSNormalization(graph.input("x", ["batch", "tokens", WIDTH]), graph.weight(WIDTH))
    if rank == 3:
        query, key, value = (add_linear(graph, hidden, WIDTH, heads * 8) for heads in (4, 2, 2))
        attributes |= {"q_num_heads": 4, "kv_num_heads": 2}
    else:
        query, key, value = (add_head_projection(graph, hidden, heads, 8) for heads in (4, 2, 2))
        tables = [graph.input(name, ["batch", "tokens", 4]) for name in ("cos", "sin")]
        query, key = (graph.RotaryEmbedding(tensor, *tables) for tensor in (query, key))
    pasts = [graph.input(f"past_{name}", ["batch", 2, "past", 8]) for name in ("kv" if cache != "none" else "")]
    presents, bias = [], None
    if cache == "outside":
        key, value = presents = [graph.Concat(past, new, axis=2) for past, new in zip(pasts, (key, value), strict=True)]
    if mask != "none":
        bias = add_causal_bias(graph, graph.input("mask", ["batch", "total"], np.int64), hidden.size(1))
        bias = graph.Equal(bias, 0.0) if mask == "bool" else bias
    has_internal_cache = cache == "inside"
    model = graph.model(
        *graph.Attention(
            query, key, value, bias, *pasts * has_internal_cache, outputs=3 if has_internal_cache else 1, **attributes
        ),
        *presents,
    )
    rng, sizes = np.random.default_rng(0), [(5, 0), *([(1, 4), (3, 4)] if pasts else [])]
    feeds = [
        make_random_feed(model, tokens=n, past=p, mask=make_padding_mask(3, n + p, "right", rng)) for n, p in sizes
    ]
    return optimize_and_compare(model, feeds)


@pytest.mark.parametrize(
    ("layer_options", "mask"),
    [
        ({}, "none"),
        ({"rank": 3, "is_causal": 1, "scale": 0.2}, "causal"),
        ({"cache": "inside", "is_causal": 1}, "causal"),
        ({"cache": "inside", "rank": 3, "mask": "bool"}, "causal + key padding"),
        ({"cache": "outside", "mask": "float"}, "causal + key padding"),
    ],
    ids=str,
)
def test_standard_attention_becomes_grouped_query_attention(layer_options, mask):
    result = optimize_layer(**layer_options)
    (attention,) = result.report.attention
    assert (attention.kernel, attention.mask, attention.cache) == (
        "GroupQueryAttention",
        mask,
        "cache" in layer_options,
    )
    assert not {"Attention", "Softmax"} & set(result.ops)
    assert result.ops["Transpose"] == (layer_options.get("rank", 4) == 4)  # the Transpose of the rank-4 output
    assert_idempotent(result.model)


def test_causal_mask_without_past_inputs_aligns_to_first_key():
    assert optimize_layer(cache="outside", is_causal=1).report.attention[0].mask == "bias"


def test_softcap_stays_in_standard_attention():
    assert optimize_layer(softcap=2.0).ops["Attention"] == 1

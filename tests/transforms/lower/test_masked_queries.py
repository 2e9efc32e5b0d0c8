"""Fully masked queries, replacement fills and multiplicative masks. Every position of every output is compared."""

import numpy as np
import pytest
from graphs import (
    LOWEST,
    VOCABULARY_SIZE,
    WIDTH,
    Graph,
    add_head_projection,
    add_layer_norm,
    add_linear,
    assert_close,
    make_random_feed,
    optimize_and_compare,
    run_model,
)

import onnxweld
from onnxweld.analysis.assumptions import MASKED_ROWS_UNREAD

MASK = np.array([[1, 1, 1, 1, 1, 1], [0, 0, 0, 1, 1, 1], [1, 1, 0, 0, 0, 0], [0, 1, 0, 0, 1, 1]])
PAD_ID = 3
IDS = np.where(MASK, np.arange(10, 34).reshape(MASK.shape), PAD_ID)


def fill_merged(fill):
    return lambda graph, scores, is_past, is_real: graph.Where(graph.And(is_past, is_real), scores, fill)


def add_separately(graph, scores, is_past, is_real):
    return scores + graph.Where(is_past, 0.0, LOWEST) + graph.Where(is_real, 0.0, LOWEST)


def fill_then_add(graph, scores, is_past, is_real):
    """Mask as GPT-2 did in transformers 4.19."""
    return graph.Where(is_past, scores, -1e4) + graph.Where(is_real, 0.0, LOWEST)


def build_causal_model(apply_mask, build_head, window=None):
    graph = Graph()
    ids, mask = (graph.input(name, ["batch", "tokens"], np.int64) for name in ("input_ids", "attention_mask"))
    positions = graph.Range(0, ids.size(1), 1)
    distances = positions.unsqueeze(1) - positions
    is_past = graph.GreaterOrEqual(distances, 0)
    is_past = graph.And(is_past, graph.Less(distances, window)) if window else is_past
    states = graph.Gather(graph.weight(VOCABULARY_SIZE, WIDTH), ids)
    for _ in range(2):
        query, key, value = (add_head_projection(graph, states, 4, 8) for _ in range(3))
        scores = apply_mask(graph, query @ key.transpose(0, 1, 3, 2) * 0.3, is_past, mask.cast(bool).unsqueeze(1, 2))
        context = (graph.Softmax(scores, axis=-1) @ value).transpose(0, 2, 1, 3).reshape(0, 0, -1)
        states = add_layer_norm(graph, states + add_linear(graph, context, WIDTH, WIDTH))
    return graph.model(build_head(graph, states, ids, mask))


def pool_mean(graph, states, ids, mask):
    return states.mean(1, keepdims=0)


def pool_masked_sum(graph, states, ids, mask):
    return graph.ReduceSum(states * mask.cast(np.float32).unsqueeze(2), axes=[1])


def pool_inverted_mask_sum(graph, states, ids, mask):
    return pool_masked_sum(graph, states, ids, 1 - mask)


def pool_first(graph, states, ids, mask):
    return graph.Gather(states, 0, axis=1)


def pool_last(graph, states, ids, mask):
    return graph.Gather(states, -1, axis=1)


def pool_last_by_pad_id(graph, states, ids, mask):
    is_token = graph.Not(graph.Equal(ids, PAD_ID)).cast(np.int64)
    indices = graph.ArgMax(graph.Range(0, ids.size(1), 1) * is_token, axis=1)
    return graph.GatherND(states, indices.unsqueeze(2), batch_dims=1)


def convolve_tokens(graph, states, ids, mask):
    return graph.Conv(states.transpose(0, 2, 1), graph.weight(4, WIDTH, 3) * 0.1, pads=[2, 0])


def pool_pairs(graph, states, ids, mask):
    return states.reshape(0, -1, 2, WIDTH).mean(2)


def normalize_flattened_heads(graph, states, ids, mask):
    heads = graph.LpNormalization(states.reshape(-1, 8)).reshape(ids.size(0), ids.size(1), WIDTH)
    return pool_masked_sum(graph, heads, ids, mask)


def pool_flattened_heads(graph, states, ids, mask):
    return states.reshape(-1, 8).mean(0)


def assumes_masked_queries_unread(model, **options):
    result = optimize_and_compare(model, [{"input_ids": IDS, "attention_mask": MASK}], options=options)
    assert len(result.report.attention) == 2 and not result.ops["Softmax"]
    return MASKED_ROWS_UNREAD.text in result.report.assumptions


@pytest.mark.parametrize("target", ["cpu", "onnx"])
@pytest.mark.parametrize(
    "apply_mask", [fill_merged(LOWEST), fill_merged(-1e9), fill_merged(-1e4), add_separately, fill_then_add]
)
def test_masked_queries_keep_their_values_under_mean_pooling(apply_mask, target):
    assert not assumes_masked_queries_unread(build_causal_model(apply_mask, pool_mean), target=target)


@pytest.mark.parametrize(
    "build_head", [pool_first, pool_inverted_mask_sum, convolve_tokens, pool_pairs, pool_flattened_heads]
)
def test_masked_queries_keep_their_values_for_each_consumer(build_head):
    assert not assumes_masked_queries_unread(build_causal_model(fill_merged(LOWEST), build_head))


@pytest.mark.parametrize("build_head", [pool_masked_sum, pool_last, pool_last_by_pad_id, normalize_flattened_heads])
def test_masked_queries_are_proved_unread(build_head):
    assert assumes_masked_queries_unread(build_causal_model(fill_merged(LOWEST), build_head))


def test_last_position_may_be_masked_under_a_window():
    assert not assumes_masked_queries_unread(build_causal_model(fill_merged(LOWEST), pool_last, window=2))


def test_guard_rejects_pooling_of_left_padding():
    result = onnxweld.optimize(build_causal_model(fill_merged(LOWEST), pool_last_by_pad_id), verify=False)
    with pytest.raises(Exception, match="this model needs the last token of input_ids other than 3"):
        run_model(result.model, {"input_ids": np.array([[7, 7, PAD_ID]]), "attention_mask": np.array([[0, 0, 1]])})


def build_multiplicative_model(blend, build_gate, token_count="tokens"):
    graph = Graph()
    query, key, value = (graph.input(name, [2, 2, token_count, 8]) for name in "qkv")
    scores = blend(query @ key.transpose(0, 1, 3, 2), build_gate(graph, query.size(2)))
    return graph.model(graph.Softmax(scores, axis=-1) @ value)


def slice_table(table):
    return lambda graph, length: graph.constant(table.astype(np.float32)).slice(0, 0, length).slice(1, 0, length)


def read_mask_input(dtype):
    return lambda graph, length: graph.input("mask", [2, "tokens"], dtype).unsqueeze(1, 2).cast(np.float32)


def subtract_fill(scores, gate):
    return scores * gate - 1e4 * (1.0 - gate)


@pytest.mark.parametrize(
    ("blend", "build_gate", "expected_masks"),
    [
        (subtract_fill, slice_table(np.tri(8)), ["causal"]),
        (lambda scores, gate: (gate - 1.0) * 1e9 + gate * scores, slice_table(np.tri(8)), ["causal"]),
        (subtract_fill, read_mask_input(np.int64), ["key padding"]),
        # Near misses
        (subtract_fill, read_mask_input(np.float32), []),
        (subtract_fill, slice_table(np.tri(8) * 0.9999), []),
        (lambda scores, gate: scores * gate - 3.0 * (1.0 - gate), slice_table(np.tri(8)), []),
    ],
)
def test_multiplicative_mask_is_fused_if_binary(blend, build_gate, expected_masks):
    result = optimize_and_compare(
        build_multiplicative_model(blend, build_gate), tokens=5, mask=[[1, 1, 1, 0, 0], [0, 1, 1, 0, 1]]
    )
    assert [attention.mask for attention in result.report.attention] == expected_masks


def test_constant_folded_multiplicative_mask_is_fused():
    model = build_multiplicative_model(subtract_fill, slice_table(np.tri(8)), token_count=5)
    assert optimize_and_compare(model).report.attention[0].mask == "causal"


def test_guard_rejects_scores_below_the_replacement_fill():
    model = build_multiplicative_model(subtract_fill, slice_table(np.tri(8)))
    optimized = onnxweld.optimize(model).model  # the guard fails on the verifier's large-mean probe, which is allowed
    feed, ones = make_random_feed(model, tokens=5), np.ones((2, 2, 5, 8), np.float32)
    large_scores = feed | {"q": 30 * ones, "k": -30 * ones}  # -7200
    assert_close(run_model(model, large_scores)[0], run_model(optimized, large_scores)[0])
    with pytest.raises(Exception, match="this model needs attention scores far above -10000"):
        run_model(optimized, feed | {"q": 40 * ones, "k": -40 * ones})


def test_single_query_step_keeps_the_mean_for_a_fully_padded_row():
    graph = Graph()
    states, mask = graph.input("states", ["batch", 1, WIDTH]), graph.input("mask", ["batch", "keys"], np.int64)
    query, *new_tokens = (add_head_projection(graph, states, 4, 8) for _ in range(3))
    key, value = (
        graph.Concat(graph.input(name, ["batch", 4, "past", 8]), new_token, axis=2)
        for name, new_token in zip(("past_key", "past_value"), new_tokens, strict=True)
    )
    scores = query @ key.transpose(0, 1, 3, 2) * 0.3 + graph.Where(mask.cast(bool).unsqueeze(1, 2), 0.0, LOWEST)
    context = (graph.Softmax(scores, axis=-1) @ value).transpose(0, 2, 1, 3).reshape(0, 0, -1)
    model = graph.model(context, key, value)
    feed = make_random_feed(model, batch=2, past=5, keys=6) | {"mask": np.array([[0, 1, 1, 1, 1, 1], [0] * 6])}
    result = optimize_and_compare(model, [feed])
    assert result.ops["GroupQueryAttention"] == 1 and not result.ops["Softmax"]

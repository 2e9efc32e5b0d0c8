"""Computation is pruned exactly where no output depends on it."""

import numpy as np
import onnx
import pytest
from graphs import (
    HEADS,
    WIDTH,
    Graph,
    add_encoder_layers,
    add_layer_norm,
    add_linear,
    add_self_attention,
    assert_close,
    assert_idempotent,
    count_ops,
    create_session,
    make_token_feed,
    make_token_feeds,
    optimize_and_compare,
)
from onnx import numpy_helper

import onnxweld

PRUNING_RULES = {"skip-padding", "unread-positions"}


def add_masked_sum(graph, hidden, mask):
    return graph.ReduceSum(hidden * mask.cast(graph.dtype).unsqueeze(2), axes=[1])


def add_first_token_and_masked_sum(graph, hidden, mask):
    return add_masked_sum(graph, hidden, mask) + hidden.slice(1, 0, 1)


HEADS_AND_EXPECTED_RULES = {
    "first token": (
        lambda graph, hidden, mask: add_linear(graph, graph.Gather(hidden, 0, axis=1), WIDTH, 2),
        PRUNING_RULES,
    ),
    "first token, sliced": (lambda graph, hidden, mask: hidden.slice(1, 0, 1), PRUNING_RULES),
    "last position": (lambda graph, hidden, mask: graph.Gather(hidden, -1, axis=1), PRUNING_RULES),
    "masked sum": (add_masked_sum, {"skip-padding"}),
    "masked maximum": (
        lambda graph, hidden, mask: graph.ReduceMax(
            graph.Where(graph.Equal(mask, 0).unsqueeze(2), -1e9, hidden), axes=[1]
        ),
        {"skip-padding"},
    ),
    "first token and masked sum": (add_first_token_and_masked_sum, {"skip-padding"}),
    # Near misses
    "every token": (lambda graph, hidden, mask: hidden, set()),
    "unmasked mean": (lambda graph, hidden, mask: hidden.mean(1), set()),
    "sum of the padding": (lambda graph, hidden, mask: add_masked_sum(graph, hidden, 1 - mask), set()),
    "maximum of the padding": (
        lambda graph, hidden, mask: graph.Where(mask.cast(bool).unsqueeze(2), 0.0, hidden),
        set(),
    ),
    "first two tokens": (lambda graph, hidden, mask: hidden.slice(1, 0, 2), set()),
    "first and last": (
        lambda graph, hidden, mask: graph.Gather(hidden, 0, axis=1) + graph.Gather(hidden, -1, axis=1),
        set(),
    ),
    "first row": (lambda graph, hidden, mask: graph.Gather(hidden, 0, axis=0), set()),
    "mixed across tokens first": (
        lambda graph, hidden, mask: add_masked_sum(graph, graph.CumSum(hidden, 1), mask),
        set(),
    ),
}


def build_encoder_with_head(name, **graph_options):
    graph = Graph(**graph_options)
    return graph.model(y=HEADS_AND_EXPECTED_RULES[name][0](graph, *add_encoder_layers(graph, layers=3)))


def get_applied_pruning_rules(checked):
    return PRUNING_RULES & set(checked.report.rewrites)


@pytest.mark.parametrize("name", HEADS_AND_EXPECTED_RULES)
def test_head_determines_pruning_rules(name):
    model = build_encoder_with_head(name)
    checked = optimize_and_compare(model, make_token_feeds(model))
    assert get_applied_pruning_rules(checked) == HEADS_AND_EXPECTED_RULES[name][1]
    assert not checked.ops["Softmax"]
    assert_idempotent(checked.model)


@pytest.mark.parametrize("graph_options", [{"opset": 11}, {"opset": 13}, {"opset": 21}, {"dtype": np.float16}], ids=str)
def test_pruning_applies_in_other_opsets_and_types(graph_options):
    model = build_encoder_with_head("first token", **graph_options)
    assert get_applied_pruning_rules(optimize_and_compare(model, make_token_feeds(model))) == PRUNING_RULES


def test_pruning_is_exact_for_random_masks():
    model, rng = build_encoder_with_head("first token and masked sum"), np.random.default_rng(0)
    feeds = [make_token_feed(model, batch=6, tokens=5, seed=seed) for seed in range(20)]
    for feed in feeds:
        feed["attention_mask"] = np.maximum(rng.integers(2, size=(6, 5)), np.eye(5, dtype=int)[rng.integers(5, size=6)])
    assert get_applied_pruning_rules(optimize_and_compare(model, feeds))


def test_fully_padded_row_is_finite_and_does_not_affect_other_rows():
    model = build_encoder_with_head("masked sum")
    feed = make_token_feed(model)
    feed["attention_mask"][1] = 0
    assert get_applied_pruning_rules(optimize_and_compare(model, [feed]))


def count_matmul_rows(model, feed):
    """Return the row count that each MatMul with weights in the main graph processes for `feed`."""
    weights = {tensor.name for tensor in model.graph.initializer}
    names = [node.output[0] for node in model.graph.node if node.op_type == "MatMul" and node.input[1] in weights]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return [result[..., 0].size for result in create_session(model).run(names, feed)]


def test_embedding_lookup_skips_padding():
    model = build_encoder_with_head("masked sum")
    feed = make_token_feed(model, batch=4, tokens=20)
    feed["input_ids"][feed["attention_mask"] == 0] = 10**6  # out of range for the embedding table
    (actual,) = create_session(optimize_and_compare(model, make_token_feeds(model)).model).run(None, feed)
    assert_close(create_session(model).run(None, feed | {"input_ids": feed["input_ids"] % 10**6})[0], actual)


def test_matmuls_skip_padding_and_last_layer_computes_one_token():
    model = build_encoder_with_head("first token, sliced")
    feed = make_token_feed(model, batch=4, tokens=20)
    unpadded_count = feed["attention_mask"].sum()

    counts = count_matmul_rows(
        optimize_and_compare(model, [feed], options={"disable": ["attention-projection"]}).model, feed
    )

    assert unpadded_count < 4 * 20
    assert sorted(counts) == [4] * 4 + [unpadded_count] * (2 * 6 + 2)


def add_hidden_and_mask_inputs(graph):
    return graph.input("x", ["batch", "sequence", WIDTH]), graph.input(
        "attention_mask", ["batch", "sequence"], np.int64
    )


def add_layers(graph, hidden, bias):
    for _ in range(2):
        hidden = add_layer_norm(graph, add_self_attention(graph, hidden, bias) + hidden)
    return hidden


def test_skip_padding_preserves_positions_for_position_bias():
    graph = Graph()
    hidden, mask = add_hidden_and_mask_inputs(graph)
    position_bias = graph.weight(1, HEADS, 16, 16).slice(2, 0, hidden.size(1)).slice(3, 0, hidden.size(1))
    model = graph.model(
        y=add_masked_sum(
            graph,
            add_layers(graph, hidden, position_bias + graph.Where(mask.cast(bool), 0.0, -1e30).unsqueeze(1, 2)),
            mask,
        )
    )
    feed = {"x": np.random.default_rng(0).normal(size=(2, 5, WIDTH)).astype(np.float32)}

    checked = optimize_and_compare(model, [feed | {"attention_mask": np.array([[1, 0, 1, 0, 1], [0, 0, 1, 1, 1]])}])

    assert get_applied_pruning_rules(checked) == {"skip-padding"}


def test_finite_mask_fill_requires_skip_padding_option():
    graph = Graph()
    hidden, mask = add_hidden_and_mask_inputs(graph)
    model = graph.model(
        y=add_masked_sum(graph, add_layers(graph, hidden, (1.0 - mask.unsqueeze(1, 2).cast(graph.dtype)) * -1e4), mask)
    )
    values = np.random.default_rng(0).normal(size=(1, 4, WIDTH)).astype(np.float32)
    feed = {"x": values, "attention_mask": np.array([[1, 1, 0, 0]])}
    huge_padding = feed | {"x": values * np.array([1, 1, 1e6, 1e6], np.float32)[:, None]}

    assert not optimize_and_compare(model, [huge_padding]).ops["Loop"]
    assert count_ops(onnxweld.optimize(model, skip_padding=True).model)["Loop"] == 2


@pytest.mark.parametrize("rule", sorted(PRUNING_RULES))
def test_each_pruning_rule_can_be_disabled(rule):
    model = build_encoder_with_head("first token")
    assert get_applied_pruning_rules(
        optimize_and_compare(model, make_token_feeds(model), options={"disable": [rule]})
    ) == PRUNING_RULES - {rule}


def test_pruning_does_not_duplicate_weights():
    model = build_encoder_with_head("first token")

    def count_matrix_elements(model):
        return sum(numpy_helper.to_array(t).size for t in model.graph.initializer if len(t.dims) == 2)

    assert count_matrix_elements(onnxweld.optimize(model, verify=False).model) == count_matrix_elements(model)

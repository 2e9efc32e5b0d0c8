"""A property that is not proved is either preserved, or reported and guarded."""

import numpy as np
import onnx
import pytest
from graphs import (
    LOWEST,
    WIDTH,
    Graph,
    add_attention,
    add_causal_bias,
    add_head_projection,
    add_layer_norm,
    add_linear,
    add_padding_bias,
    add_self_attention,
    assert_close,
    build_decoder,
    build_encoder,
    make_random_feed,
    make_token_feed,
    optimize_and_compare,
    run_model,
)

import onnxweld


def test_slice_by_equally_named_axis_is_preserved():
    graph = Graph()
    a, b = (graph.input(name, ["batch", "tokens"]) for name in "ab")
    model = graph.model(a + b.slice(1, 0, a.size(1)))
    optimize_and_compare(model, [make_random_feed(model, tokens=3, b=np.ones((3, 7)))])


def test_unit_batch_input_is_still_broadcast():
    graph = Graph()
    x, step = (graph.input(name, ["batch", WIDTH]) for name in ("x", "step"))
    total = x + step
    model = graph.model(add_layer_norm(graph, total), step.expand(total.size(0), WIDTH))
    assert (
        "norm"
        in optimize_and_compare(model, [make_random_feed(model, batch=4, step=np.ones((1, WIDTH)))]).report.rewrites
    )


def test_unit_batch_mask_is_still_broadcast():
    model = build_encoder()
    feed = make_token_feed(model) | {"attention_mask": np.array([[1, 1, 1, 0, 1, 0, 0]])}
    assert optimize_and_compare(model, [feed]).ops["Attention"] == 2


def test_nan_guard_zeroes_fully_masked_row():
    graph = Graph()
    q, k, v = (graph.input(name, ["batch", 2, "queries" if name == "q" else "keys", 8]) for name in "qkv")
    bias = graph.Where(graph.input("mask", ["batch", "keys"], bool).unsqueeze(1, 2), 0.0, -np.inf)
    weights = graph.Softmax(q @ k.transpose(0, 1, 3, 2) + bias, axis=-1)
    model = graph.model(graph.Where(graph.IsNaN(weights), 0.0, weights) @ v)
    feed = make_random_feed(model, batch=2, mask=[[1, 1, 0], [0, 0, 0]])
    checked = optimize_and_compare(model, [feed])
    assert not checked.ops["Softmax"] and not run_model(checked.model, feed)[0][1].any()


def test_skip_padding_confines_nan_to_its_row():
    graph = Graph()
    x, mask = graph.input("x", ["batch", "tokens", WIDTH]), graph.input("mask", ["batch", "tokens"], np.int64)
    bias = graph.Where(mask.cast(bool).unsqueeze(1, 2), 0.0, -np.inf)
    states = add_linear(graph, add_layer_norm(graph, add_self_attention(graph, x, bias) + x), WIDTH, WIDTH)
    model = graph.model(graph.ReduceSum(states * mask.cast(np.float32).unsqueeze(2), axes=[1]))
    result = onnxweld.optimize(model, verify=False)
    assert "skip-padding" in result.report.rewrites
    for row in range(3):
        feed = make_random_feed(model, mask=[[1, 1, 1], [1, 0, 0], [1, 1, 0]])
        feed["x"][row] = np.nan
        others = np.arange(3) != row
        assert_close(run_model(model, feed)[0][others], run_model(result.model, feed)[0][others])


def test_fully_masked_cross_attention_reads_encoder_padding():
    graph = Graph()
    x, mask = graph.input("x", ["batch", "tokens", WIDTH]), graph.input("mask", ["batch", "tokens"], np.int64)
    bias = graph.Where(mask.cast(bool).unsqueeze(1, 2), 0.0, float(np.finfo(np.float32).min))
    memory = add_layer_norm(graph, add_self_attention(graph, x, bias) + x)
    keys, values = (add_linear(graph, memory, WIDTH, WIDTH).unsqueeze(1) for _ in range(2))
    queries = graph.weight(1, 1, 4, WIDTH).expand(x.size(0), 1, 4, WIDTH) + x.mean(1).unsqueeze(1)
    model = graph.model(graph.Softmax(queries @ keys.transpose(0, 1, 3, 2) + bias, axis=-1) @ values)
    checked = optimize_and_compare(model, [make_random_feed(model, mask=[[1, 1, 0], [0, 0, 0], [1, 0, 0]])])
    assert "skip-padding" in checked.report.rewrites


def test_float64_epsilon_is_preserved():
    graph = Graph(dtype=np.float64)
    x = graph.input("x", [2, WIDTH])
    centered = x - x.mean()
    model = graph.model(centered / graph.Sqrt((centered * centered).mean() + 1e-60))
    optimize_and_compare(model, [{"x": make_random_feed(model)["x"] * 1e-31}])


def test_binary_mask_guard_survives_reoptimization():
    first = onnxweld.optimize(build_encoder(), verify=False)
    assert "attention_mask holds only 0 and 1" in first.report.assumptions
    feed = make_token_feed(build_encoder())
    for model in (first.model, onnxweld.optimize(first.model, verify=False).model):
        with pytest.raises(Exception, match="this model needs attention_mask holds only 0 and 1"):
            run_model(model, feed | {"attention_mask": 2 * feed["attention_mask"]})


@pytest.mark.parametrize("target", ["cpu", "webgpu"])
def test_causal_mask_compared_with_one_is_fused(target):
    graph = Graph()
    x, mask = graph.input("x", ["batch", "tokens", WIDTH]), graph.input("mask", ["batch", "tokens"], np.int64)
    bias = add_causal_bias(graph, graph.Equal(mask, 1).cast(np.int64), x.size(1))
    model = graph.model(add_self_attention(graph, x, bias))
    result = onnxweld.optimize(model, target=target)
    assert len(result.report.attention) == 1 and not result.report.rejections
    feed = make_random_feed(model, batch=1, tokens=4, mask=[[1, 2, 1, 0]])
    np.testing.assert_allclose(run_model(result.model, feed)[0], run_model(model, feed)[0], atol=1e-5)


def test_size_guard_survives_reoptimization():
    first = onnxweld.optimize(build_decoder(1), verify=False).model
    feed = make_token_feed(build_decoder(1), batch=3, padding="none")
    widened = {name: array if name == "position_ids" else array[:1] for name, array in feed.items()}
    for model in (first, onnxweld.optimize(first, verify=False).model):
        with pytest.raises(Exception, match=r"this model needs input_ids and position_ids have the same batch size"):
            run_model(model, widened)


@pytest.mark.parametrize("build", [build_encoder, build_decoder])
@pytest.mark.parametrize("opset", [11, 13, 18, 23])
def test_optimized_model_passes_onnx_checker(build, opset):
    model = build(layers=1, opset=opset)
    for output, array in zip(model.graph.output, run_model(model, make_token_feed(model)), strict=True):
        output.CopyFrom(onnx.helper.make_tensor_value_info(output.name, onnx.TensorProto.FLOAT, [None] * array.ndim))
    onnx.checker.check_model(model, full_check=True)
    onnx.checker.check_model(onnxweld.optimize(model, verify=False).model, full_check=True)


def build_per_layer_cache_model(cache_axis_names):
    """Build a decoder whose layers each cut a shared additive mask to the length of their own cache."""
    graph = Graph()
    states = graph.input("x", ["batch", "tokens", WIDTH])
    padding, presents = add_padding_bias(graph, graph.input("mask", ["batch", "width"], np.int64)), []
    for layer, axis_name in enumerate(cache_axis_names):
        pasts = [graph.input(f"past.{layer}.{part}", ["batch", 2, axis_name, 16]) for part in ("key", "value")]
        key, value = (graph.Concat(past, add_head_projection(graph, states, 2, 16), axis=2) for past in pasts)
        key_count = key.size(2)
        query_positions = graph.Range(pasts[0].size(2), key_count, 1).unsqueeze(1)
        is_past = graph.LessOrEqual(graph.Range(0, key_count, 1), query_positions)
        bias = graph.Where(is_past, padding.slice(3, 0, key_count), LOWEST)
        states = states + add_attention(graph, add_head_projection(graph, states, 2, 16), key, value, 0.25, bias)
        presents += [key, value]
    return graph.model(states, *presents)


def make_cache_feed(model, cache_lengths):
    rng = np.random.default_rng(0)
    pasts = {
        f"past.{layer}.{part}": rng.normal(size=(2, 2, length, 16))
        for layer, length in enumerate(cache_lengths)
        for part in ("key", "value")
    }
    return make_random_feed(model, batch=2, tokens=3, mask=np.ones((2, 12), np.int64), **pasts)


def test_caches_with_distinct_axis_names_may_differ_in_length():
    model = build_per_layer_cache_model(["short", "long"])
    assert optimize_and_compare(model, [make_cache_feed(model, [4, 9])]).ops["GroupQueryAttention"] == 2


@pytest.mark.parametrize("cache_lengths", [[4, 9, 4], [4, 4, 2]])
def test_guard_rejects_unequal_caches_with_one_axis_name(cache_lengths):
    model = build_per_layer_cache_model(["past"] * 3)
    result = optimize_and_compare(model, [make_cache_feed(model, [4, 4, 4])])
    with pytest.raises(Exception, match="this model needs the caches of all layers"):
        run_model(result.model, make_cache_feed(model, cache_lengths))

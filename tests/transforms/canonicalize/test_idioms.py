"""Tests the canonicalization of TensorFlow, JAX and model-specific idioms, each with a near miss."""

import numpy as np
import pytest
from graphs import (
    LOWEST,
    WIDTH,
    Graph,
    add_attention,
    add_head_projection,
    add_layer_norm,
    add_rms_norm,
    add_self_attention,
    make_random_feed,
    optimize_and_compare,
    repeat_heads,
    run_model,
)

import onnxweld

MASK = np.array([[1] * 6, [1, 1, 1, 0, 0, 0], [0] * 6])


def build_keras_attention(*, keys_first, zeroed, negated=True):
    graph = Graph()
    x, mask = graph.input("x", ["batch", "tokens", WIDTH]), graph.input("mask", ["batch", "tokens"], np.int64)
    boolean_mask = mask.cast(bool).slice(1, 0, 10**9).unsqueeze(*((1, 3) if keys_first else (1, 2)))
    q, k, v = (
        (
            (x.reshape(-1, WIDTH) @ graph.weight(WIDTH, WIDTH)).reshape(x.size(0), x.size(1), 4, 8) + graph.weight(4, 8)
        ).transpose(0, 2, 1, 3)
        for _ in range(3)
    )

    def apply_mask(values, fill):
        return boolean_mask.cast("f") * values + fill * (graph.Not(boolean_mask) if negated else boolean_mask).cast("f")

    a, b = (k, q) if keys_first else (q, k)
    weights = graph.Softmax(
        apply_mask(a @ b.transpose(0, 1, 3, 2), -1e9 if negated else -3.0), axis=2 if keys_first else 3
    )
    weights = apply_mask(weights, 0.0) if zeroed else weights
    return graph.model((weights.transpose(0, 1, 3, 2) if keys_first else weights) @ v)


@pytest.mark.parametrize(("keys_first", "zeroed"), [(False, False), (False, True), (True, False)])
def test_multiplicative_select_is_recognized_as_key_padding(keys_first, zeroed):
    result = optimize_and_compare(
        build_keras_attention(keys_first=keys_first, zeroed=zeroed), tokens=6, mask=MASK[: 2 + zeroed], batch=2 + zeroed
    )
    assert [record.mask for record in result.report.attention] == ["key padding"]


def test_products_with_same_mask_are_not_a_select():
    assert optimize_and_compare(
        build_keras_attention(keys_first=False, zeroed=False, negated=False), tokens=6, mask=MASK
    ).ops["Softmax"]


@pytest.mark.parametrize("factor", [1.0, 0.5])
def test_double_centered_norm_is_fused(factor):
    graph = Graph()
    x = graph.input("x", ["batch", "tokens", WIDTH])
    centered = x - (x.mean() if factor == 1 else x.mean() * factor)
    residual_mean = graph.GlobalAveragePool(centered)
    variance = graph.Max((centered * centered).mean() - residual_mean * residual_mean, 0.0)
    model = graph.model(
        centered * (graph.Reciprocal(graph.Sqrt(variance + 1e-3)) * graph.weight(WIDTH)) + graph.weight(WIDTH)
    )
    assert optimize_and_compare(model).ops["LayerNormalization"] == (factor == 1)


@pytest.mark.parametrize(
    ("rows", "is_concat"), [(([0, 1, 2], [3, 4]), True), (([0, 1, 2], [2, 3]), False), (([0, 2, 1], [3, 4]), False)]
)
def test_scatters_that_cover_axis_become_concat(rows, is_concat):
    graph = Graph()
    y = graph.input("base", [5, "n"])
    for index, row_indices in enumerate(rows):
        y = graph.ScatterND(
            y, np.array(row_indices)[:, None], graph.Relu(graph.input(f"x{index}", [len(row_indices), 3]))
        )
    model = graph.model(y)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 3
    assert bool(optimize_and_compare(model).ops["ScatterND"]) != is_concat


def add_rotation(graph, x, cos, sin, sign=1.0):
    a, b = x.slice(-1, 0, step=2), x.slice(-1, 1, step=2)
    return [a * cos - b * sin, b * cos + a * sin if sign > 0 else b * cos - a * sin]


@pytest.mark.parametrize("shape", [["batch", 4, "tokens"], ["tokens", 4]])
@pytest.mark.parametrize("sign", [1.0, -1.0])
def test_interleaved_to_half_split_rotation_is_fused(shape, sign):
    graph = Graph()
    x, unrotated = graph.input("x", [*shape, 8]), graph.input("unrotated", [*shape, 3])
    angles = graph.input("angles", [*(1 if size == 4 else size for size in shape), 4])
    model = graph.model(
        graph.Concat(unrotated, *add_rotation(graph, x, graph.Cos(angles), graph.Sin(angles), sign), axis=-1)
    )
    assert optimize_and_compare(model, tokens=5).ops["RotaryEmbedding"] == (sign > 0)


def test_attention_after_strided_convolutions_is_fused():
    graph = Graph()
    waveform = graph.input("waveform", ["batch", 1, "samples"])
    x = graph.Conv(
        graph.Conv(waveform, graph.weight(8, 1, 9), strides=[4]), graph.weight(WIDTH, 8, 3) * 0.05, strides=[2]
    ).transpose(0, 2, 1)
    frames = (waveform.size(2) - 9) / 8
    q, k, v = (
        (x @ graph.weight(WIDTH, WIDTH)).reshape(waveform.size(0), frames, 4, 8).transpose(0, 2, 1, 3) for _ in range(3)
    )
    model = graph.model(add_attention(graph, q, k, v, 0.3))
    assert not optimize_and_compare(model, [make_random_feed(model, samples=n) for n in (17, 80, 83)]).ops["Softmax"]


@pytest.mark.parametrize("gated", [False, True])
def test_per_head_norm_is_fused_without_reshapes(gated):
    graph = Graph()
    x, z = (graph.input(name, [3, 5, WIDTH]).reshape(0, 0, 4, 8) for name in "xz")
    y = add_rms_norm(graph, x, 8)
    model = graph.model((y * (z * graph.Sigmoid(z)) if gated else y).reshape(0, 0, WIDTH))
    result = optimize_and_compare(model)
    assert (result.ops["BranchwiseRMSNorm"], result.ops["Reshape"]) == (1, 0)
    assert not onnxweld.optimize(model).report.rejections


@pytest.mark.parametrize("is_flattened", [False, True])
@pytest.mark.parametrize("is_per_row", [False, True])
def test_per_row_last_token_gather_enables_pruning(is_flattened, is_per_row):
    graph = Graph()
    x, mask = graph.input("x", ["batch", "tokens", WIDTH]), graph.input("mask", ["batch", "tokens"], np.int64)
    states = add_layer_norm(graph, x + add_self_attention(graph, x)) @ graph.weight(WIDTH, WIDTH)
    last, rows = graph.ArgMax(graph.CumSum(mask, 1), axis=1, keepdims=0), graph.Range(0, x.size(0), 1) * int(is_per_row)
    if is_flattened:
        last_states = graph.Gather(graph.Flatten(states, axis=2), last + rows * x.size(1))
    else:
        last_states = graph.GatherND(states, graph.Concat(rows.unsqueeze(1), last.unsqueeze(1), axis=1))
    assert (
        "unread-positions"
        in optimize_and_compare(graph.model(last_states), tokens=6, batch=2, mask=MASK[:2]).report.rewrites
    ) == is_per_row


def test_static_cache_is_read_up_to_filled_length():
    graph = Graph()
    x, positions = graph.input("x", ["batch", "tokens", WIDTH]), graph.input("positions", ["tokens"], np.int64)
    caches = []
    for name in ("keys", "values"):
        past, new = (
            graph.input(name, ["batch", 2, 20, 8]).transpose(2, 0, 1, 3),
            add_head_projection(graph, x, 2, 8).transpose(2, 0, 1, 3),
        )
        caches.append(graph.ScatterND(past, positions.unsqueeze(1), new).transpose(1, 2, 0, 3))
    bias = graph.Where(graph.LessOrEqual(np.arange(20), positions.unsqueeze(1)), 0.0, LOWEST)
    model = graph.model(
        add_attention(
            graph, add_head_projection(graph, x, 4, 8), *(repeat_heads(y, 2, 2, 8) for y in caches), 0.3, bias
        ),
        *caches,
    )
    feeds = [
        make_random_feed(model, tokens=len(indices), positions=indices)
        for indices in ([0], [7], [19], [3, 4, 5], [9, 2])
    ]
    result = optimize_and_compare(model, feeds)
    assert result.ops["GroupQueryAttention"] == 1
    assert all(node.input[0] in ("keys", "values") for node in result.model.graph.node if node.op_type == "ScatterND")
    feeds[1]["values"][:, :, 8:] = np.nan
    assert np.isfinite(run_model(result.model, feeds[1])[0]).all()

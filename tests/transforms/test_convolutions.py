import numpy as np
import pytest
from convolutions import add_conv, add_instance_norm, add_residual_stack, make_filters
from graphs import Graph, assert_idempotent, make_random_feed, optimize_and_compare, run_model

import onnxweld


def make_feeds(model, *frames):
    return [make_random_feed(model, batch=2, frames=count) for count in frames]


@pytest.mark.parametrize(
    ("kernel_size", "attributes"),
    [
        (16, {"strides": [8], "pads": [4, 4]}),
        (7, {"strides": [3], "pads": [0, 2], "output_padding": [1]}),
        (2, {"strides": [2]}),
        (2, {"strides": [5], "output_padding": [3]}),
    ],
)
def test_conv_transpose_becomes_matmul(kernel_size, attributes):
    graph = Graph()
    model = graph.model(
        graph.ConvTranspose(
            graph.input("x", ["batch", 6, "frames"]),
            make_filters(graph, 6, 4, kernel_size),
            graph.weight(4),
            **attributes,
        )
    )
    result = optimize_and_compare(model, make_feeds(model, 1, 2, 13))
    assert (result.ops["ConvTranspose"], result.ops["MatMul"]) == (0, 1)
    assert not onnxweld.optimize(model).report.rejections


@pytest.mark.parametrize(
    "attributes",
    [
        {"strides": [2], "group": 2},
        {"strides": [2], "dilations": [2]},
        {"strides": [2], "auto_pad": "SAME_UPPER"},
        {"strides": [2], "output_padding": [1]},  # an output frame outside every kernel window
    ],
)
def test_unsupported_conv_transpose_is_not_rewritten(attributes):
    graph = Graph()
    model = graph.model(
        graph.ConvTranspose(graph.input("x", ["batch", 6, "frames"]), make_filters(graph, 6, 4, 4), **attributes)
    )
    assert optimize_and_compare(model, make_feeds(model, 5)).ops["ConvTranspose"] == 1


def test_narrow_stack_is_convolved_in_rows():
    """Cover the row counts: with an overlap of 16 frames, there is 1 row up to 511 frames and 16 rows from 4,096."""
    graph = Graph()
    model = graph.model(add_residual_stack(graph, graph.input("x", ["batch", 16, "frames"])))
    result = optimize_and_compare(model, make_feeds(model, 1, 17, 511, 512, 513, 769, 4096, 5003))
    assert result.report.rewrites["conv-rows"] == 1
    assert_idempotent(result.model)


def test_row_convolution_preserves_causal_padding():
    graph = Graph()
    y = graph.input("x", ["batch", 16, "frames"])
    for dilation in (1, 3, 9):
        y = graph.Tanh(add_conv(graph, y, 16, 16, 3, dilation, pads=[2 * dilation, 0])) * 1.5 - y
    model = graph.model(y)
    assert optimize_and_compare(model, make_feeds(model, 3, 900, 2500)).report.rewrites["conv-rows"] == 1


@pytest.mark.parametrize("near_miss", ["norm", "stride", "second input", "inner output", "webgpu"])
def test_unsupported_stack_is_not_convolved_in_rows(near_miss):
    graph = Graph()
    first = add_conv(graph, graph.input("x", ["batch", 16, "frames"]), 16, 16, 3)
    y = add_conv(
        graph, first - first.mean() if near_miss == "norm" else first, 16, 16, 3, strides=[1 + (near_miss == "stride")]
    )
    y = add_conv(graph, y * graph.input("gate", ["batch", 16, 1]) if near_miss == "second input" else y, 16, 16, 3)
    model = graph.model(y, *[first] * (near_miss == "inner output"))
    result = optimize_and_compare(
        model, make_feeds(model, 600), options={"target": "webgpu"} if near_miss == "webgpu" else None
    )
    assert "conv-rows" not in result.report.rewrites


@pytest.mark.parametrize(
    ("add_suffix", "is_folded"),
    [
        (lambda graph, y: y * graph.weight(1, 4, 1, 1) + graph.weight(4, 1, 1), True),
        (
            lambda graph, y: graph.BatchNormalization(
                y, *(graph.weight(4) for _ in range(3)), np.full(4, 0.3, "f4"), epsilon=0.1
            ),
            True,
        ),
        (lambda graph, y: y * graph.weight(4), False),  # along the width
        (lambda graph, y: y * graph.weight(1, 4, 1, 1) + y, False),
    ],
)
def test_per_channel_affine_is_folded_into_conv(add_suffix, is_folded):
    graph = Graph()
    model = graph.model(
        add_suffix(
            graph, graph.Conv(graph.input("x", ["batch", 3, 4, 4]), make_filters(graph, 4, 3, 1, 1), graph.weight(4))
        )
    )
    result, feed = onnxweld.optimize(model, precision="int8", verify=False), make_random_feed(model)
    assert ([node.op_type for node in result.model.graph.node] == ["Conv"]) == is_folded
    np.testing.assert_allclose(run_model(result.model, feed), run_model(model, feed), atol=1e-5)


@pytest.mark.parametrize(("permutation", "transpose_count"), [((0, 2, 1), 0), ((1, 0, 2), 2)])
def test_inverse_transposes_around_activation_cancel(permutation, transpose_count):
    graph = Graph(opset=20)
    assert (
        optimize_and_compare(
            graph.model(graph.Gelu(graph.input("x", ["a", "b", 4]).transpose(0, 2, 1)).transpose(*permutation))
        ).ops["Transpose"]
        == transpose_count
    )


@pytest.mark.parametrize(
    ("add_suffix", "is_absorbed"),
    [
        (lambda graph, x, y: y, True),
        (lambda graph, x, y: graph.weight(6, 1) * y + graph.weight(1, 6, 1), True),
        (lambda graph, x, y: graph.ReduceMax(x, [2]) * y + graph.ReduceMin(x, [2]), True),
        (lambda graph, x, y: y + graph.ReduceMax(x, [1, 2]), True),
        (lambda graph, x, y: y * graph.ReduceMax(x, [1]) + graph.weight(6, 1), False),  # a per-frame gain
        (lambda graph, x, y: y * graph.weight(6, 1) + y, False),
    ],
)
def test_instance_norm_absorbs_per_channel_gain_and_shift(add_suffix, is_absorbed):
    graph = Graph()
    x = graph.input("x", ["batch", 6, "frames"])
    model = graph.model(add_suffix(graph, x, add_instance_norm(graph, x)))
    result = optimize_and_compare(model, make_feeds(model, 1, 2, 700))
    assert (result.ops["InstanceNormalization"], result.ops["ReduceMean"]) == (1, 1)
    assert (result.ops["Add"] == 0) == is_absorbed
    assert not onnxweld.optimize(model).report.rejections


@pytest.mark.parametrize(("mean", "deviation", "frame_count"), [(101325, 0, 64), (100, 1, 700), (4096, 1 / 16, 64)])
def test_instance_norm_is_accurate_with_large_channel_mean(mean, deviation, frame_count):
    graph = Graph()
    model = graph.model(
        add_instance_norm(graph, graph.input("x", ["batch", 6, "frames"])) * graph.weight(6, 1) + graph.weight(6, 1)
    )
    x = graph.rng.normal(size=(2, 6, frame_count))
    x[:, 1] = mean + deviation * graph.rng.integers(-2, 3, frame_count)  # exact in fp32, so the original is accurate
    assert optimize_and_compare(model, x=x).ops["InstanceNormalization"] == 1


@pytest.mark.parametrize("near_miss", ["tiny epsilon", "not centered", "over channels", "webgpu"])
def test_unsupported_norm_is_not_fused_to_instance_norm(near_miss):
    graph = Graph()
    x = graph.input("x", ["batch", 6, "frames"])
    axis = 1 if near_miss == "over channels" else -1
    base = x if near_miss == "not centered" else x - x.mean(axis)
    model = graph.model(base / graph.Sqrt((base * base).mean(axis) + (1e-12 if near_miss == "tiny epsilon" else 1e-5)))
    result = optimize_and_compare(
        model, make_feeds(model, 1, 50), options={"target": "webgpu"} if near_miss == "webgpu" else None
    )
    assert result.ops["InstanceNormalization"] == 0


def test_instance_norm_after_stft_is_fused():
    graph = Graph()
    spectrum = graph.STFT(graph.input("x", ["batch", "frames", 1]), np.int64(4), graph.weight(8), np.int64(8))
    real = spectrum.slice(3, 0, 1).reshape(0, 0, 0).transpose(0, 2, 1)
    model = graph.model(add_instance_norm(graph, add_conv(graph, real, 6, 5, 3)))
    assert optimize_and_compare(model, make_feeds(model, 40, 400)).ops["InstanceNormalization"] == 1

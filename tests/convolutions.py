"""Builders of small convolutional models."""

import numpy as np
from graphs import Graph


def make_filters(graph, out_channels, in_channels, *kernel):
    return graph.constant(
        (graph.rng.normal(size=(out_channels, in_channels, *kernel)) / (in_channels * np.prod(kernel)) ** 0.5).astype(
            "f4"
        )
    )


def add_conv(graph, x, out_channels, in_channels, kernel_size, dilation=1, **attributes):
    """Add a 1-D convolution that preserves the length, unless `attributes` override its padding or stride."""
    attributes = {"pads": [dilation * (kernel_size - 1) // 2] * 2, "dilations": [dilation]} | attributes
    return graph.Conv(
        x, make_filters(graph, out_channels, in_channels, kernel_size), graph.weight(out_channels) * 0.1, **attributes
    )


def add_residual_stack(graph, x, channels=16):
    branches = []
    for taps, dilations in ((3, (1, 2)), (5, (2, 6))):
        y = x
        for dilation in dilations:
            y = add_conv(graph, graph.LeakyRelu(y, alpha=0.1), channels, channels, taps, dilation) + y
        branches.append(y)
    return graph.LeakyRelu((branches[0] + branches[1]) / 2.0)


def build_speech_model(channels=256):
    """Build a text-to-speech model with a duration predictor and random noise on the expanded frames."""
    graph = Graph()
    ids = graph.input("input_ids", [1, "phonemes"], np.int64)
    x = graph.Gather(graph.weight(40, channels) * 6.0, ids).transpose(0, 2, 1)
    hidden = graph.Relu(
        graph.Conv(
            x,
            graph.input(
                "predictor", [channels, channels, 3], default=graph.rng.normal(size=(channels, channels, 3)) / 28
            ),
            pads=[1, 1],
        )
    )
    del graph.inputs[-1]  # the input only served to name the initializer
    ends = graph.CumSum(graph.Ceil(graph.Abs(add_conv(graph, hidden, 1, channels, 1)) * 9.0).reshape(-1), 0)
    is_before_frame = graph.Less(
        ends.unsqueeze(0), graph.Range(1.0, graph.Gather(ends, -1) + 1.0, 1.0).unsqueeze(1)
    ).cast(np.int64)
    frames = graph.Gather(x, graph.ReduceSum(is_before_frame, axes=[1], keepdims=0), axis=2)
    frames = graph.LeakyRelu(add_conv(graph, frames + graph.RandomNormalLike(frames) * 0.3, channels, channels, 7))
    samples = graph.ConvTranspose(frames, make_filters(graph, channels, 16, 64), strides=[32], pads=[16, 16])
    return graph.model(audio=add_conv(graph, add_residual_stack(graph, samples), 1, 16, 7).reshape(1, -1))


def build_resnet(channels=64):
    graph = Graph()

    def add_layer(x, kernel_size, stride=1, in_channels=channels):
        y = graph.Conv(
            x,
            make_filters(graph, channels, in_channels, kernel_size, kernel_size),
            pads=[kernel_size // 2] * 4,
            strides=[stride] * 2,
        )
        channel_scales = np.exp(graph.rng.normal(size=(1, channels, 1, 1)) / 2).astype("f4")
        return y * channel_scales + graph.weight(1, channels, 1, 1) * 0.2

    x = graph.Relu(add_layer(graph.input("pixel_values", ["batch", 3, "height", "width"]), 3, in_channels=3))
    x = graph.MaxPool(graph.Relu(add_layer(x, 3)), kernel_shape=[2, 2], strides=[2, 2])
    x = graph.Relu(add_layer(graph.Relu(add_layer(x, 3)), 3) + x)
    x = graph.Relu(add_layer(graph.Relu(add_layer(x, 3, 2)), 3) + add_layer(x, 1, 2))
    return graph.model(features=graph.Relu(add_layer(graph.Relu(add_layer(x, 3)), 3) + x))


def add_instance_norm(graph, x):
    centered = x - x.mean()
    return centered / graph.Sqrt((centered * centered).mean() + 1e-5)


def build_adaptive_norm():
    """Return an instance norm model with a computed gain and shift, and a feed for it."""
    graph = Graph()
    x = graph.input("x", ["batch", 6, "frames"])
    model = graph.model(graph.ReduceMax(x, [2]) * add_instance_norm(graph, x) + graph.ReduceMin(x, [2]))
    return model, {"x": graph.rng.normal(size=(3, 6, 50)).astype("f")}

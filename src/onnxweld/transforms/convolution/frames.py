"""Emitters for channels-last sequences, in which a convolution window is a set of rows."""

import numpy as np
import onnx_ir as ir

from onnxweld.analysis.convolution import ConvGeometry
from onnxweld.rewrite.builder import Builder

MIN_FRAMES_OPSET = 13  # for Range, pads as an input, and per-axis quantization scales


def transpose_frames(x: ir.Value, builder: Builder) -> ir.Value:
    """Transpose between [batch, channels, frames] and [batch, frames, channels]."""
    return builder.transpose(x, [0, 2, 1])


def emit_frame_count(x: ir.Value, builder: Builder) -> ir.Value:
    """Emit the frame count of `x`, of shape [batch, channels, frames], as a scalar."""
    return builder.squeeze(builder.emit_dim_size(x, 2))


def emit_output_count(input_count: ir.Value, geometry: ConvGeometry, builder: Builder) -> ir.Value:
    """Emit the output length of a convolution with `geometry` over `input_count` frames."""
    [stride], length_change = geometry.strides, sum(geometry.pads) - geometry.kernel_span
    count = builder.op("Add", input_count, length_change + stride - 1) if length_change + stride - 1 else input_count
    return builder.op("Div", count, stride) if stride > 1 else count


def emit_scaled_count(count: ir.Value, factor: int, builder: Builder) -> ir.Value:
    return count if factor == 1 else builder.op("Mul", count, factor)


def pad_frames(frames: ir.Value, pad_begin: int, pad_end: int, builder: Builder) -> ir.Value:
    return builder.op("Pad", frames, [0, pad_begin, 0, 0, pad_end, 0]) if pad_begin or pad_end else frames


def gather_frames(frames: ir.Value, starts: ir.Value, offsets: range, channels: int, builder: Builder) -> ir.Value:
    """Gather the `frames` at each of `starts` plus `offsets`, as [batch, starts, offsets * channels]."""
    indices = builder.op("Add", builder.unsqueeze(starts, 1), np.array(offsets))
    return builder.op("Reshape", builder.op("Gather", frames, indices, axis=1), [0, 0, len(offsets) * channels])


def get_tap_offsets(geometry: ConvGeometry) -> range:
    return range(0, geometry.kernel_span + 1, geometry.dilations[0])


def emit_windows(
    frames: ir.Value, input_count: ir.Value, geometry: ConvGeometry, channels: int, builder: Builder
) -> ir.Value:
    """Emit the convolution windows of `input_count` frames, as [batch, outputs, taps * channels]."""
    [stride], (pad_begin, pad_end) = geometry.strides, geometry.pads
    frames = pad_frames(frames, pad_begin, pad_end, builder)
    if geometry.tap_count == stride == 1:
        return frames
    starts = builder.op(
        "Range", 0, emit_scaled_count(emit_output_count(input_count, geometry, builder), stride, builder), stride
    )
    return gather_frames(frames, starts, get_tap_offsets(geometry), channels, builder)

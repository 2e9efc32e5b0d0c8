"""Converts a 1-D ConvTranspose to a MatMul over windows, which gives `stride` output frames per input frame."""

import numpy as np
import onnx_ir as ir

from onnxweld.analysis.convolution import ConvGeometry, get_dense_geometry
from onnxweld.graph.nodes import F32, Array, get_attribute, get_constant, get_constant_tensor
from onnxweld.ops import Feature, get_operand, require_operand
from onnxweld.rewrite.builder import SLICE_END, Builder
from onnxweld.rewrite.rule import Patch, Region, rule
from onnxweld.transforms.convolution.frames import MIN_FRAMES_OPSET, emit_frame_count, emit_windows, transpose_frames


@rule("conv-transposed", "ConvTranspose")
def convert_conv_transpose_to_matmul(node: ir.Node, builder: Builder) -> Patch | None:
    """Replace the ConvTranspose `node`, whose kernel accumulates overlaps on one thread and has no int8 variant."""
    geometry = get_dense_geometry(node, "ConvTranspose")
    if geometry is None or geometry.dilations != (1,) or "output_shape" in node.attributes:
        return None
    x, weights = require_operand(node, "x"), get_constant_tensor(require_operand(node, "weights"))
    assert weights is not None
    (channels, out_channels, kernel_size), [stride] = weights.shape.numpy(), geometry.strides
    taps = -(-kernel_size // stride)
    trailing_frames = taps * stride - kernel_size + geometry.pads[1] - get_attribute(node, "output_padding", [0])[0]
    if (
        stride == 1
        or trailing_frames < 0
        or builder.opset < MIN_FRAMES_OPSET
        or not builder.target.has_capability(Feature.BLOCKED_CONVOLUTION)
    ):
        return None

    def build_matrix() -> Array:
        by_tap = np.pad(weights.numpy(), [(0, 0), (0, 0), (0, taps * stride - kernel_size)])
        by_tap = by_tap.reshape(channels, out_channels, taps, stride)[:, :, ::-1]  # windows are in frame order
        return by_tap.transpose(2, 0, 3, 1).reshape(taps * channels, stride * out_channels)

    window_geometry = ConvGeometry((taps,), (1,), (1,), (taps - 1, taps - 1))
    rows = emit_windows(transpose_frames(x, builder), emit_frame_count(x, builder), window_geometry, channels, builder)
    name = str(require_operand(node, "weights").name)
    output = builder.op(
        "MatMul",
        rows,
        builder.emit_lazy_weight(
            (id(weights), stride), name, F32, [taps * channels, stride * out_channels], build_matrix
        ),
    )
    if (bias := get_constant(get_operand(node, "bias"))) is not None:
        output = builder.op("Add", output, np.tile(bias, stride))
    output = builder.op("Reshape", output, [0, -1, out_channels])
    if geometry.pads[0] or trailing_frames:
        output = builder.op("Slice", output, [geometry.pads[0]], [-trailing_frames or SLICE_END], [1])
    return Patch({node.outputs[0]: transpose_frames(output, builder)}, Region([x]))

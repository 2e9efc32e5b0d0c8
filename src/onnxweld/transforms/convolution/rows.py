"""Converts a stack of narrow 1-D convolutions to 2-D ones, whose blocked CPU kernels also fuse Add and activations.

Those kernels parallelize over rows, so a single row would use one thread. The sequence is therefore split into rows
that overlap by the receptive field of the stack. The first and last rows are aligned with the ends of the sequence, so
the padding of each layer is unchanged.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxweld.analysis.convolution import ConvGeometry, get_dense_geometry
from onnxweld.graph.nodes import (
    F32,
    find_ancestors,
    get_attributes,
    get_constant_tensor,
    get_input,
    get_inputs,
    get_op_name,
    get_producer,
    get_scalar,
    get_sole_consumer,
)
from onnxweld.ops import Feature, get_operand, require_operand
from onnxweld.rewrite.builder import Builder
from onnxweld.rewrite.rule import Patch, Region, rule
from onnxweld.transforms.convolution.frames import MIN_FRAMES_OPSET, emit_frame_count, transpose_frames

_POINTWISE = ("Add", "Div", "LeakyRelu", "Mul", "Relu", "Sigmoid", "Sub", "Tanh")
_CHANNEL_BLOCK_SIZE = 16
_MAX_CHANNELS = 128  # above this, the runtime's unblocked kernel is as fast
_MIN_CONVOLUTIONS = 3  # amortizes splitting and merging the rows
_MAX_ROWS = 16
_MIN_ROW_TO_OVERLAP_RATIO = 16
_MIN_OVERLAP_FRAMES = 8  # prevents very short rows


@rule("conv-rows", ["Conv", *_POINTWISE])
def convolve_in_rows(node: ir.Node, builder: Builder) -> Patch | None:
    """Convert the stack that ends at `node`."""
    if (
        builder.opset < MIN_FRAMES_OPSET
        or not builder.target.has_capability(Feature.BLOCKED_CONVOLUTION)
        or not _is_stack_member(node, builder)
    ):
        return None
    result = node.outputs[0]
    if any(_is_stack_member(consumer, builder) for consumer in result.consumers()):
        return None
    stack = find_ancestors(
        [result], lambda value: not _is_stack_member(value.producer(), builder) or value.graph is not node.graph
    )
    stack_outputs = {member.outputs[0] for member in stack}
    sources = list(
        dict.fromkeys(x for member in stack for x in _get_activation_inputs(member) if x not in stack_outputs)
    )
    has_only_internal_uses = all(
        set(x.consumers()) <= set(stack) and not x.is_graph_output() for x in stack_outputs - {result}
    )
    if (
        len(sources) != 1
        or not has_only_internal_uses
        or sum(get_op_name(member) == "Conv" for member in stack) < _MIN_CONVOLUTIONS
    ):
        return None
    if any(builder.inference.get_rank(x) != 3 for x in stack_outputs):
        return None
    [x] = sources
    split_indices, merge_indices = _emit_row_indices(
        emit_frame_count(x, builder), max(_compute_overlap(stack), _MIN_OVERLAP_FRAMES), builder
    )
    rows = builder.transpose(builder.op("Gather", transpose_frames(x, builder), split_indices, axis=1), [0, 3, 1, 2])
    converted = {x: _emit_scale_conv(rows, 1, builder)}
    for member in stack:
        converted[member.outputs[0]] = _emit_2d_node(member, [converted.get(y, y) for y in get_inputs(member)], builder)
    out_channels = builder.inference.get_static_size(result, 1)
    frames = builder.op("Reshape", builder.transpose(converted[result], [0, 2, 3, 1]), [0, -1, out_channels])
    return Patch({result: transpose_frames(builder.op("Gather", frames, merge_indices, axis=1), builder)}, Region([x]))


def _is_stack_member(node: ir.Node | None, builder: Builder) -> bool:
    if node is None:
        return False
    if get_op_name(node) in _POINTWISE:
        infos = [builder.inference.get_value_info(x) for x in _get_activation_inputs(node)]
        return bool(infos) and all(info.dtype == F32 and len(info.shape or ()) == 3 for info in infos)
    geometry = get_dense_geometry(node)
    if geometry is None or geometry.strides != (1,) or sum(geometry.pads) != geometry.kernel_span:
        return False
    out_channels, channels, _ = builder.inference.get_static_shape(require_operand(node, "weights"))
    return channels % _CHANNEL_BLOCK_SIZE == 0 and max(out_channels, channels) <= _MAX_CHANNELS


def _get_activation_inputs(node: ir.Node) -> list[ir.Value]:
    return [get_input(node)] if get_op_name(node) == "Conv" else [x for x in get_inputs(node) if get_scalar(x) is None]


def _compute_overlap(stack: Sequence[ir.Node]) -> int:
    """Return the larger one-sided receptive field of `stack`, in frames."""
    receptive_fields: dict[ir.Value, int] = {}
    for member in stack:
        geometry = get_dense_geometry(member)
        receptive_fields[member.outputs[0]] = max(
            receptive_fields.get(x, 0) for x in _get_activation_inputs(member)
        ) + (max(geometry.pads) if geometry else 0)
    return max(receptive_fields.values())


def _emit_row_indices(input_count: ir.Value, overlap: int, builder: Builder) -> tuple[ir.Value, ir.Value]:
    """Emit the frame index of each element of [rows, width], and the flat index of each frame's valid result."""
    op = builder.op
    row_count = op("Clip", op("Div", input_count, _MIN_ROW_TO_OVERLAP_RATIO * overlap), 1, _MAX_ROWS)
    frames_per_row = op("Div", op("Add", input_count, op("Sub", row_count, 1)), row_count)
    width = op("Min", op("Add", frames_per_row, 2 * overlap), input_count)
    row_indices = op("Range", 0, row_count, 1)
    starts = op("Clip", op("Sub", op("Mul", row_indices, frames_per_row), overlap), 0, op("Sub", input_count, width))
    split_indices = op("Add", builder.unsqueeze(starts, 1), op("Range", 0, width, 1))
    shifts = op("Sub", op("Add", op("Mul", row_indices, width), op("Mul", row_indices, frames_per_row)), starts)
    merge_indices = op("Reshape", op("Add", builder.unsqueeze(shifts, 1), op("Range", 0, frames_per_row, 1)), [-1])
    return split_indices, op("Slice", merge_indices, [0], builder.unsqueeze(input_count, 0))


def _emit_2d_node(member: ir.Node, inputs: Sequence[ir.Value], builder: Builder) -> ir.Value:
    if (geometry := get_dense_geometry(member)) is not None:
        return _emit_2d_conv(
            inputs[0], require_operand(member, "weights"), get_operand(member, "bias"), geometry, builder
        )
    if get_op_name(member) in ("Div", "Mul") and (factor := get_scalar(get_input(member, 1))):
        return _emit_scale_conv(inputs[0], factor if get_op_name(member) == "Mul" else 1 / factor, builder)
    if get_op_name(member) == "LeakyRelu" and not (
        get_producer(inputs[0], "Conv") and get_sole_consumer(get_input(member))
    ):
        inputs = [_emit_scale_conv(inputs[0], 1, builder)]
    return builder.op(get_op_name(member), *inputs, **get_attributes(member))


def _emit_scale_conv(x: ir.Value, factor: float, builder: Builder) -> ir.Value:
    """Emit `x * factor` as a depthwise Conv.

    Only a Conv moves a tensor into the blocked layout, or applies a factor or a LeakyRelu in that layout.
    """
    channels = builder.inference.get_static_size(x, 1)
    return builder.op("Conv", x, np.full([channels, 1, 1, 1], factor, np.float32), group=channels, kernel_shape=[1, 1])


def _emit_2d_conv(
    x: ir.Value, weights: ir.Value, bias: ir.Value | None, geometry: ConvGeometry, builder: Builder
) -> ir.Value:
    weight_tensor, (pad_begin, pad_end) = get_constant_tensor(weights), geometry.pads
    assert weight_tensor is not None
    out_channels, channels, taps = weight_tensor.shape.numpy()
    weights_2d = builder.emit_lazy_weight(
        (weights, "rows"),
        str(weights.name),
        F32,
        [out_channels, channels, 1, taps],
        lambda: weight_tensor.numpy()[:, :, None],
    )
    return builder.op(
        "Conv",
        x,
        weights_2d,
        bias,
        pads=[0, pad_begin, 0, pad_end],
        dilations=[1, *geometry.dilations],
        kernel_shape=[1, taps],
    )

"""Transfer functions that infer the output types and shapes of standard operators from their inputs.

A rule also records in `ShapeEnv` the equalities without which its operator fails.
"""

import math
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import cast

import numpy as np
import onnx_ir as ir

from onnxweld.algebra.dims import Dim, Shape, multiply_dims
from onnxweld.algebra.shape_env import ShapeEnv
from onnxweld.analysis import sequences
from onnxweld.graph.nodes import get_attribute, get_constant, get_input, get_inputs, get_producer, get_scalar
from onnxweld.graph.refusal import RefusalError
from onnxweld.ops import ShapeRule, get_integers, get_operand, require_operand
from onnxweld.ops.value_info import ShapeContext, ValueInfo, infer_same_as_input, make_output_info

SHAPE_RULES: dict[str, ShapeRule] = {}
MIN_UNBOUNDED_INDEX = 10**9  # exporters encode an open-ended slice with this value, or the largest int32 or int64
BOOLEAN_OPS = frozenset(
    {"And", "Equal", "Greater", "GreaterOrEqual", "IsNaN", "Less", "LessOrEqual", "Not", "Or", "Xor"}
)


def register_shape_rule(op_names: str) -> Callable[[ShapeRule], ShapeRule]:
    """Return a decorator that registers a shape rule for the space-separated `op_names`."""

    def register(function: ShapeRule) -> ShapeRule:
        SHAPE_RULES.update(dict.fromkeys(op_names.split(), function))
        return function

    return register


def get_slice_ranges(node: ir.Node, context: ShapeContext) -> dict[int, tuple[Dim, Dim, int] | None]:
    """Return (start, count, step) for each axis of the Slice `node`, or None for an axis whose range is unknown."""
    shape = context.get_shape(get_input(node))
    axes, steps = get_integers(node, "axes"), get_integers(node, "steps")
    if axes is None or steps is None:
        return dict.fromkeys(range(len(shape)))
    starts, ends = (context.get_vector_elements(require_operand(node, name)) for name in ("starts", "ends"))
    return {
        axis % len(shape): _compute_slice_range(context.shape_env, shape[axis], start, end, step)
        for axis, start, end, step in zip(axes or range(len(ends)), starts, ends, steps or [1] * len(ends), strict=True)
    }


def _compute_slice_range(
    sizes: ShapeEnv, size: Dim, start: Dim | None, end: Dim | None, step: int
) -> tuple[Dim, Dim, int] | None:
    def clamp_index(index: Dim | None) -> Dim | None:
        if index is None:
            return None
        if isinstance(index, int) and abs(index) >= MIN_UNBOUNDED_INDEX:
            return size if index > 0 else 0
        if sizes.is_at_most(0, index):
            return sizes.get_minimum(index, size)
        return size - sizes.get_minimum(-index, size) if sizes.is_at_most(index, -1) else None

    if step < 0:
        if isinstance(size, int) and isinstance(start, int) and isinstance(end, int) and end < MIN_UNBOUNDED_INDEX:
            indices = range(size)[max(start, -size) : end : step]
            return indices.start, len(indices), step
        is_flip = step == start == -1 and isinstance(end, int) and end <= -MIN_UNBOUNDED_INDEX
        return (size - 1, size, step) if is_flip else None
    first, last = clamp_index(start), clamp_index(end)
    if first is None or last is None:
        return None
    return first, sizes.floor_divide(last - sizes.get_minimum(first, last) + step - 1, step), step


def is_last_axis_reduction(node: ir.Node, rank: int, *, keepdims: bool = True) -> bool:
    """Return whether `node` reduces only the last of `rank` axes, with the specified `keepdims`."""
    return get_attribute(node, "keepdims", 1) == keepdims and get_integers(node, "axes") in ([-1], [rank - 1])


def parse_einsum_equation(equation: str, ranks: Sequence[int]) -> list[str]:
    """Return the labels of each operand and the result of the Einsum `equation`, with digits for the ellipsis."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    operands = left.split(",")
    ellipsis_ranks = [
        rank - len(labels) + 3 if "..." in labels else 0 for labels, rank in zip(operands, ranks, strict=True)
    ]
    if not arrow:
        result = "..." + "".join(sorted(label for label in left if label.isalpha() and left.count(label) == 1))
    counts = [*ellipsis_ranks, max(ellipsis_ranks)]
    return [s.replace("...", "9876543210"[10 - count :]) for s, count in zip([*operands, result], counts, strict=True)]


def _get_sorted_axes(node: ir.Node, rank: int) -> list[int]:
    axes = get_integers(node, "axes")
    if axes is None:
        raise RefusalError(node, "constant axes", "computed ones")
    return sorted(axis % rank for axis in axes)


register_shape_rule(
    "Abs Ceil Clip Cos CumSum Erf Exp Floor Gelu Identity InstanceNormalization LeakyRelu Log Neg Reciprocal Relu "
    "ScatterND Sigmoid Sign Sin Softmax Sqrt Tanh Trilu"
)(infer_same_as_input)


@register_shape_rule("Add Div Max Min Mod Mul Pow Sub Sum Where " + " ".join(BOOLEAN_OPS))
def _infer_elementwise(node: ir.Node, context: ShapeContext) -> ValueInfo:
    dtype = (
        ir.DataType.BOOL
        if node.op_type in BOOLEAN_OPS
        else context.get_dtype(get_input(node, int(node.op_type == "Where")))
    )
    return ValueInfo(dtype, context.shape_env.broadcast_shapes(map(context.get_shape, get_inputs(node))))


@register_shape_rule("STFT")
def _infer_stft(node: ir.Node, context: ShapeContext) -> ValueInfo:
    """Infer the rank of an STFT, which ONNX's inference omits for a signal of dynamic length."""
    return make_output_info(node, context, [context.get_shape(get_input(node))[0], None, None, 2])


@register_shape_rule("Cast")
def _infer_cast(node: ir.Node, context: ShapeContext) -> ValueInfo:
    return ValueInfo(ir.DataType(get_attribute(node, "to")), context.get_value_info(get_input(node)).shape)


@register_shape_rule("Shape")
def _infer_shape(node: ir.Node, context: ShapeContext) -> ValueInfo:
    return ValueInfo(
        ir.DataType.INT64,
        [len(context.get_shape(get_input(node))[get_attribute(node, "start", 0) : get_attribute(node, "end")])],
    )


@register_shape_rule("Reshape")
def _infer_reshape(node: ir.Node, context: ShapeContext) -> ValueInfo:
    sizes, target = context.shape_env, context.get_content(get_input(node, 1))
    if target is None or not all(dim == -1 or sizes.is_at_most(0, dim) for dim in target):
        return make_output_info(node, context, [None] * len(context.get_vector_elements(get_input(node, 1))))
    if context.get_value_info(get_input(node)).shape is None:
        return make_output_info(node, context, [None if dim in (0, -1) else dim for dim in target])
    source = context.get_shape(get_input(node))
    if not get_attribute(node, "allowzero", 0):
        target = [source[axis] if dim == 0 else dim for axis, dim in enumerate(target)]
    if -1 in target:
        target[target.index(-1)] = sizes.divide_exactly(multiply_dims(source), -multiply_dims(target))
    else:
        sizes.require_equal(multiply_dims(source), multiply_dims(target))
    return make_output_info(node, context, target)


@register_shape_rule("Flatten")
def _infer_flatten(node: ir.Node, context: ShapeContext) -> ValueInfo:
    shape, axis = context.get_shape(get_input(node)), get_attribute(node, "axis", 1)
    return make_output_info(node, context, [multiply_dims(shape[:axis]), multiply_dims(shape[axis:])])


@register_shape_rule("Squeeze")
def _infer_squeeze(node: ir.Node, context: ShapeContext) -> ValueInfo:
    shape = context.get_shape(get_input(node))
    axes = _get_sorted_axes(node, len(shape)) or [
        axis for axis in range(len(shape)) if context.get_static_size(get_input(node), axis) == 1
    ]
    for axis in axes:
        context.shape_env.require_equal(shape[axis], 1)
    return make_output_info(node, context, [dim for axis, dim in enumerate(shape) if axis not in axes])


@register_shape_rule("Unsqueeze")
def _infer_unsqueeze(node: ir.Node, context: ShapeContext) -> ValueInfo:
    shape = list(context.get_shape(get_input(node)))
    for axis in _get_sorted_axes(node, len(shape) + len(get_integers(node, "axes") or ())):
        shape.insert(axis, 1)
    return make_output_info(node, context, shape)


@register_shape_rule("Transpose")
def _infer_transpose(node: ir.Node, context: ShapeContext) -> ValueInfo:
    shape = context.get_shape(get_input(node))
    return make_output_info(
        node, context, [shape[axis] for axis in get_attribute(node, "perm", range(len(shape))[::-1])]
    )


@register_shape_rule("Expand")
def _infer_expand(node: ir.Node, context: ShapeContext) -> ValueInfo:
    pairs = zip_longest(
        context.get_shape(get_input(node))[::-1], context.get_vector_elements(get_input(node, 1))[::-1], fillvalue=1
    )
    return make_output_info(
        node, context, [None if b is None else context.shape_env.broadcast(a, b) for a, b in pairs][::-1]
    )


@register_shape_rule("Tile")
def _infer_tile(node: ir.Node, context: ShapeContext) -> ValueInfo:
    pairs = zip(context.get_shape(get_input(node)), context.get_vector_elements(get_input(node, 1)), strict=True)
    return make_output_info(node, context, [None if count is None else dim * count for dim, count in pairs])


@register_shape_rule("Concat")
def _infer_concat(node: ir.Node, context: ShapeContext) -> ValueInfo:
    shapes = [context.get_shape(value) for value in get_inputs(node)]
    return make_output_info(
        node, context, _concatenate_shapes(shapes, get_attribute(node, "axis") % len(shapes[-1]), context.shape_env)
    )


def _concatenate_shapes(shapes: Sequence[Shape], concat_axis: int, sizes: ShapeEnv) -> Sequence[Dim | None]:
    # ONNX Runtime accepts an empty input with any sizes on the other axes.
    shapes = [shape for shape in shapes if shape[concat_axis] != 0] or shapes
    if any(0 in shape for shape in shapes) and len({(*s[:concat_axis], *s[concat_axis + 1 :]) for s in shapes}) > 1:
        return [None] * len(shapes[-1])
    result = list(shapes[-1])
    for shape in shapes[:-1]:
        for axis, (dim, other) in enumerate(zip(shape, result, strict=True)):
            if axis == concat_axis:
                result[axis] = dim + other
            else:
                sizes.require_equal(dim, other)
    return result


@register_shape_rule("Slice")
def _infer_slice(node: ir.Node, context: ShapeContext) -> ValueInfo:
    shape: list[Dim | None] = list(context.get_shape(get_input(node)))
    for axis, axis_range in get_slice_ranges(node, context).items():
        shape[axis] = None if axis_range is None else axis_range[1]
    return make_output_info(node, context, shape)


@register_shape_rule("Split")
def _infer_split(node: ir.Node, context: ShapeContext) -> list[ValueInfo]:
    shape, output_count = context.get_shape(get_input(node)), len(node.outputs)
    axis = get_attribute(node, "axis", 0) % len(shape)
    split_sizes: Sequence[Dim | None] | None = get_integers(node, "split")
    if split_sizes is None:
        split_sizes = context.get_vector_elements(get_input(node, 1))
    elif not split_sizes:
        chunk_size = context.shape_env.floor_divide(shape[axis] + output_count - 1, output_count)
        split_sizes = [chunk_size] * (output_count - 1) + [shape[axis] - chunk_size * (output_count - 1)]
    return [make_output_info(node, context, [*shape[:axis], size, *shape[axis + 1 :]]) for size in split_sizes]


@register_shape_rule("SequenceAt")
def _infer_sequence_at(node: ir.Node, context: ShapeContext) -> ValueInfo:
    try:
        element = sequences.resolve_element(node, context)
    except RefusalError:
        if (split := get_producer(get_input(node), "SplitToSequence")) is None:
            raise
        return make_output_info(
            split, context, sequences.infer_chunk_shape(split, None, context)
        )  # holds at every position
    return ValueInfo(
        context.get_dtype(sequences.get_source_tensor(element)), sequences.infer_element_shape(element, context)
    )


@register_shape_rule("ConcatFromSequence")
def _infer_concat_from_sequence(node: ir.Node, context: ShapeContext) -> ValueInfo:
    elements = sequences.resolve_elements(get_input(node), context)
    shapes = [sequences.infer_element_shape(element, context) for element in elements]
    axis = get_attribute(node, "axis") % (len(shapes[0]) + get_attribute(node, "new_axis", 0))
    if get_attribute(node, "new_axis", 0):
        shapes = [[*shape[:axis], 1, *shape[axis:]] for shape in shapes]
    dtype = context.get_dtype(sequences.get_source_tensor(elements[0]))
    if any(None in shape for shape in shapes):
        return ValueInfo(dtype, [None] * len(shapes[0]))
    return ValueInfo(dtype, _concatenate_shapes(cast("list[Shape]", shapes), axis, context.shape_env))


@register_shape_rule("SequenceLength")
def _infer_sequence_length(node: ir.Node, context: ShapeContext) -> ValueInfo:
    return ValueInfo(ir.DataType.INT64, [])


def _get_integer_scalar(value: ir.Value, context: ShapeContext) -> Dim | None:
    """Return the scalar `value` as a dimension, also if it is an integer that is stored in or cast to a float."""
    if context.get_dtype(value) in (ir.DataType.FLOAT, ir.DataType.DOUBLE):
        if (float_value := get_scalar(value)) is not None:
            return int(float_value) if float_value.is_integer() else None
        value = get_input(cast_node) if (cast_node := get_producer(value, "Cast")) else value
    content = context.get_content(value)
    return content[0] if content else None


@register_shape_rule("Range")
def _infer_range(node: ir.Node, context: ShapeContext) -> ValueInfo:
    start, limit, step = (_get_integer_scalar(value, context) for value in get_inputs(node))
    match [get_constant(value, 1) for value in get_inputs(node)]:
        case [np.ndarray() as a, np.ndarray() as b, np.ndarray() as delta] if delta and a.dtype.kind == "f":
            return make_output_info(node, context, [max(math.ceil((b - a).item() / delta.item()), 0)])
    if start is None or limit is None or not isinstance(step, int) or step == 0:
        return make_output_info(node, context, [None])
    span = (limit - start) * (1 if step > 0 else -1)
    count = (
        context.shape_env.floor_divide(span + abs(step) - 1, abs(step))
        if context.shape_env.is_at_most(0, span)
        else None
    )
    return make_output_info(node, context, [count])


@register_shape_rule("ConstantOfShape")
def _infer_constant_of_shape(node: ir.Node, context: ShapeContext) -> ValueInfo:
    fill = get_attribute(node, "value")
    return ValueInfo(ir.DataType.FLOAT if fill is None else fill.dtype, context.get_vector_elements(get_input(node)))


@register_shape_rule("Einsum")
def _infer_einsum(node: ir.Node, context: ShapeContext) -> ValueInfo:
    *operands, result = parse_einsum_equation(
        get_attribute(node, "equation"), [context.get_rank(value) for value in get_inputs(node)]
    )
    extents: dict[str, Dim] = {}
    for labels, value in zip(operands, get_inputs(node), strict=True):
        for label, size in zip(labels, context.get_shape(value), strict=True):
            extents[label] = context.shape_env.broadcast(extents.get(label, 1), size)
    return make_output_info(node, context, [extents.get(label) for label in result])


@register_shape_rule("Conv QLinearConv")
def _infer_conv(node: ir.Node, context: ShapeContext) -> ValueInfo:
    if get_attribute(node, "auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        raise RefusalError(node, "explicit padding", "auto_pad")
    (batch, channels, *spatial_shape), (out_channels, group_channels, *kernel) = (
        context.get_shape(require_operand(node, name)) for name in ("x", "weights")
    )
    context.shape_env.require_equal(channels, group_channels * get_attribute(node, "group", 1))
    rank = len(spatial_shape)
    pads, strides = get_attribute(node, "pads", [0] * 2 * rank), get_attribute(node, "strides", [1] * rank)
    shape = [batch, out_channels]
    for axis, dilation in enumerate(get_attribute(node, "dilations", [1] * rank)):
        last_start = spatial_shape[axis] + pads[axis] + pads[axis + rank] - dilation * (kernel[axis] - 1) - 1
        shape.append(context.shape_env.floor_divide(last_start + strides[axis], strides[axis]))
        context.shape_env.require_at_most(0, last_start)
        context.shape_env.require_at_most(1, shape[-1])
    return make_output_info(node, context, shape)


@register_shape_rule("Resize")
def _infer_resize(node: ir.Node, context: ShapeContext) -> ValueInfo:
    sizes = get_operand(node, "sizes")
    if (
        sizes is None
        or not context.get_static_size(sizes, 0)
        or {"axes", "keep_aspect_ratio_policy"} & set(node.attributes)
    ):
        raise RefusalError(node, "a size for every axis", "scales")
    return make_output_info(node, context, context.get_vector_elements(sizes))


@register_shape_rule("Pad")
def _infer_pad(node: ir.Node, context: ShapeContext) -> ValueInfo:
    shape, pads = context.get_shape(get_input(node)), context.get_content(get_input(node, 1))
    if pads is None or get_operand(node, "axes") is not None:
        raise RefusalError(node, "known padding of every axis", "other padding")
    return make_output_info(
        node, context, [dim + pads[axis] + pads[axis + len(shape)] for axis, dim in enumerate(shape)]
    )

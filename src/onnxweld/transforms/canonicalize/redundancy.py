"""Removes no-ops and duplicate nodes."""

import onnx_ir as ir

from onnxweld.analysis.shape_rules import get_slice_ranges
from onnxweld.graph.nodes import (
    CONTRIB_DOMAIN,
    RANDOM_OPS,
    get_attribute,
    get_constant,
    get_input,
    get_input_permutations,
    get_inputs,
    get_op_name,
    get_producer,
    is_used,
)
from onnxweld.ops import get_operand, require_operand
from onnxweld.rewrite.builder import Builder
from onnxweld.rewrite.rule import Patch, rule

MAX_SCANNED_ELEMENTS = 1 << 16
_IDENTITY_ELEMENTS = {"Add": 0, "Sub": 0, "Or": 0, "Mul": 1, "Div": 1, "Pow": 1, "And": 1}
_COMMUTATIVE = frozenset({"Add", "Or", "Mul", "And"})
_DataType = ir.DataType
_LOSSLESS_CASTS = {
    _DataType.BOOL: {
        _DataType.UINT8,
        _DataType.INT8,
        _DataType.INT32,
        _DataType.INT64,
        _DataType.FLOAT16,
        _DataType.FLOAT,
        _DataType.DOUBLE,
    },
    _DataType.INT32: {_DataType.INT64, _DataType.DOUBLE},
    _DataType.FLOAT16: {_DataType.FLOAT, _DataType.DOUBLE},
    _DataType.BFLOAT16: {_DataType.FLOAT, _DataType.DOUBLE},
    _DataType.FLOAT: {_DataType.DOUBLE},
}


def _is_filled(value: ir.Value | None, fill: int) -> bool:
    array = get_constant(value, MAX_SCANNED_ELEMENTS)
    return array is not None and bool((array == fill).all())


def _find_forwarded_input(node: ir.Node, builder: Builder) -> ir.Value | None:
    """Return the input that equals the output of `node`, provided that their shapes and types are equal."""
    op_name, x = get_op_name(node), get_input(node)
    if op_name in _IDENTITY_ELEMENTS:
        orders = get_input_permutations(node)[: 1 + (op_name in _COMMUTATIVE)]
        return next((x for x, other in orders if _is_filled(other, _IDENTITY_ELEMENTS[op_name])), None)
    match op_name:
        case "Where":
            return (
                require_operand(node, "X")
                if _is_filled(x, 1)
                else require_operand(node, "Y")
                if _is_filled(x, 0)
                else None
            )
        case "Not":
            inner = get_producer(x, "Not")
            return None if inner is None else get_input(inner)
        case "Pad":
            is_unchanged = _is_filled(get_operand(node, "pads"), 0)
        case "Concat":
            is_unchanged = len(get_inputs(node)) == 1
        case "Slice":
            is_unchanged = all(
                axis_range is not None and axis_range[2] == 1
                for axis_range in get_slice_ranges(node, builder.inference).values()
            )
        case "Dropout":
            training = get_operand(node, "training_mode")
            is_unchanged = (training is None or _is_filled(training, 0)) and not any(map(is_used, node.outputs[1:]))
        case _:
            is_unchanged = True
    return x if is_unchanged else None


@rule(
    "no-ops",
    [*_IDENTITY_ELEMENTS, "Cast", "Concat", "Dropout", "Expand", "Identity", "Not", "Pad", "Slice", "Tile", "Where"],
)
def drop_no_op(node: ir.Node, builder: Builder) -> ir.Value | None:
    inference, result = builder.inference, node.outputs[0]
    x = _find_forwarded_input(node, builder)
    if x is None or get_op_name(node) in ("Identity", "Dropout"):
        return x
    same_shape = get_op_name(node) == "Cast" or inference.get_shape(x) == inference.get_shape(result)
    return x if same_shape and inference.get_dtype(x) == inference.get_dtype(result) else None


@rule("no-ops", "Concat")
def drop_empty_concat_inputs(node: ir.Node, builder: Builder) -> ir.Value | None:
    """Remove inputs of size 0 on the concatenation axis, such as the unrotated part of a fully rotated head."""
    axis = get_attribute(node, "axis")
    inputs = [value for value in get_inputs(node) if builder.inference.get_shape(value)[axis] != 0]
    return builder.concat(inputs, axis) if 0 < len(inputs) < len(get_inputs(node)) else None


@rule("no-ops", "Cast CastLike")
def simplify_casts(node: ir.Node, builder: Builder) -> ir.Value | None:
    """Convert CastLike to Cast, and skip a lossless Cast in front of another Cast."""
    inference, x = builder.inference, get_input(node)
    if get_op_name(node) == "CastLike":
        return None if node.attributes else builder.cast(x, inference.get_dtype(get_input(node, 1)))
    input_cast, target_dtype = get_producer(x, "Cast"), inference.get_dtype(node.outputs[0])
    if input_cast is None or inference.get_dtype(x) not in _LOSSLESS_CASTS.get(
        inference.get_dtype(get_input(input_cast)), ()
    ):
        return None
    return (
        builder.cast(get_input(input_cast), target_dtype)
        if target_dtype in {*_LOSSLESS_CASTS, _DataType.INT64}
        else None
    )


@rule("duplicates", None)
def merge_duplicate(node: ir.Node, builder: Builder) -> Patch | None:
    # An operator of another domain may have side effects, and an Identity provides the name of a graph output.
    if node.domain not in ("", CONTRIB_DOMAIN) or node.op_type in RANDOM_OPS or node.op_type == "Identity":
        return None
    equivalent = builder.find_equivalent_node(node)
    replacements = {old: new for old, new in zip(node.outputs, equivalent.outputs, strict=True) if is_used(old)}
    return Patch(replacements) if equivalent is not node and all(new.name for new in replacements.values()) else None

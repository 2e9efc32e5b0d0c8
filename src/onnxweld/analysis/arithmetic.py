"""Shape arithmetic: the elements of small integer tensors as symbolic dimensions."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from onnxweld.algebra.dims import Dim, get_terms, is_within_limits, multiply_dims
from onnxweld.algebra.shape_env import ShapeEnv
from onnxweld.graph.interpreter import RESHAPE_OPS, evaluate_node
from onnxweld.graph.nodes import Array, get_attribute, get_input, get_inputs, get_op_name
from onnxweld.ops.value_info import MAX_TRACKED_ELEMENTS, ShapeContext, ValueInfo

TRACKED_DTYPES = frozenset({ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL})
_MOVEMENT_OPS = RESHAPE_OPS | {"Concat", "Expand", "Gather", "Slice", "Split", "Tile", "Transpose"}


def _compare_less(sizes: ShapeEnv, a: Dim, b: Dim) -> int | None:
    is_less = 1 if sizes.is_at_most(a + 1, b) else 0 if sizes.is_at_most(b, a) else None
    # A graph that tests whether an input is empty must also handle the empty case, so the test is not folded.
    if sizes.is_assumed_nonempty(b - a) and is_less != (get_terms(b - a).get((), 0) > 0):
        return None
    return is_less


def _compute_division(sizes: ShapeEnv, a: Dim, b: Dim) -> Dim | None:
    return sizes.floor_divide(a, b) if b != 0 and sizes.is_at_most(0, a) and sizes.is_at_most(0, b) else None


def _compute_modulo(sizes: ShapeEnv, a: Dim, b: Dim) -> Dim | None:
    quotient = _compute_division(sizes, a, b)
    return None if quotient is None else a - quotient * b


def _compute_minimum(sizes: ShapeEnv, a: Dim, b: Dim) -> Dim | None:
    is_ordered = sizes.is_at_most(a, b) or sizes.is_at_most(b, a)
    return sizes.get_minimum(a, b) if is_ordered or (sizes.is_at_most(0, a) and sizes.is_at_most(0, b)) else None


def _compute_maximum(sizes: ShapeEnv, a: Dim, b: Dim) -> Dim | None:
    is_ordered = sizes.is_at_most(a, b) or sizes.is_at_most(b, a)
    return sizes.get_maximum(a, b) if is_ordered or (sizes.is_at_most(0, a) and sizes.is_at_most(0, b)) else None


_BINARY_OPS: dict[str, Callable[[ShapeEnv, Dim, Dim], Dim | None]] = {
    "Add": lambda _, a, b: a + b,
    "Sub": lambda _, a, b: a - b,
    "Mul": lambda _, a, b: a * b,
    "Div": _compute_division,
    "Mod": _compute_modulo,
    "Min": _compute_minimum,
    "Max": _compute_maximum,
    "Less": _compare_less,
    "Greater": lambda sizes, a, b: _compare_less(sizes, b, a),
    "LessOrEqual": lambda sizes, a, b: _compare_less(sizes, a, b + 1),
    "GreaterOrEqual": lambda sizes, a, b: _compare_less(sizes, b, a + 1),
    "Equal": lambda sizes, a, b: (
        1 if a == b else 0 if _compare_less(sizes, a, b) or _compare_less(sizes, b, a) else None
    ),
}


def is_tracked(info: ValueInfo) -> bool:
    """Return whether `info` describes an integer or boolean tensor that is small enough to track its elements."""
    if info.dtype not in TRACKED_DTYPES or info.shape is None or len(info.shape) > 2:
        return False
    static = [dim for dim in info.shape if isinstance(dim, int) and dim <= MAX_TRACKED_ELEMENTS]
    return len(static) == len(info.shape) and math.prod(static) <= MAX_TRACKED_ELEMENTS


def infer_contents(node: ir.Node, context: ShapeContext, outputs: Sequence[ValueInfo]) -> list[Array] | None:
    """Return the symbolic elements of the tracked `outputs` of `node`, or None if they depend on tensor data."""
    shapes = [tuple(dim for dim in info.shape or () if isinstance(dim, int)) for info in outputs]
    result = _compute_contents(node, context, shapes)
    if result is None or not all(_is_representable(item, outputs[0]) for array in result for item in array.ravel()):
        return None
    return result


def _is_representable(item: Dim | None, info: ValueInfo) -> bool:
    """Return whether `item` is inferred, within the polynomial limits, and in the range of `info.dtype`."""
    return item is not None and is_within_limits(item, 32 if info.dtype == ir.DataType.INT32 else 64)


def _compute_contents(node: ir.Node, context: ShapeContext, shapes: list[tuple[int, ...]]) -> list[Array] | None:
    op_name = get_op_name(node)
    if op_name == "Shape":
        return [
            np.array(
                context.get_shape(get_input(node))[get_attribute(node, "start", 0) : get_attribute(node, "end")],
                dtype=object,
            )
        ]
    if op_name == "Size":
        return [np.array(multiply_dims(context.get_shape(get_input(node))), dtype=object)]
    input_contents = [
        content for value in get_inputs(node) if (content := context.get_value_info(value).content) is not None
    ]
    if not input_contents or len(input_contents) < len(get_inputs(node)):
        return None
    arrays = [
        np.asarray(np.frompyfunc(context.shape_env.resolve, 1, 1)(array), dtype=object) for array in input_contents
    ]
    if op_name in _BINARY_OPS and len(arrays) == 2:
        return [
            np.asarray(
                np.frompyfunc(lambda a, b: _BINARY_OPS[op_name](context.shape_env, a, b), 2, 1)(*arrays), dtype=object
            )
        ]
    if op_name == "Cast":
        return (
            None
            if get_attribute(node, "to") == ir.DataType.BOOL and context.get_dtype(get_input(node)) != ir.DataType.BOOL
            else arrays
        )
    if op_name == "ReduceProd" and not any(dim != 1 for dim in shapes[0]):
        return [np.full(shapes[0], multiply_dims(arrays[0].ravel()), dtype=object)]
    if op_name == "ConstantOfShape":
        return [evaluate_node(node, arrays, shapes)[0].astype(np.int64).astype(object)]
    selectors = arrays[:1] if op_name == "Where" else [] if op_name == "Concat" else arrays[1:]
    if (op_name in _MOVEMENT_OPS or op_name in ("Where", "Neg")) and all(
        isinstance(i, int) for selector in selectors for i in selector.ravel()
    ):
        operands = [None if value is None else arrays.pop(0) for value in node.inputs]
        return [array.astype(object) for array in evaluate_node(node, operands, shapes)]
    return None

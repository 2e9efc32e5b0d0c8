"""NumPy implementations of simple operators.

Constant folding runs them on numeric arrays, and the analyses run them on arrays of symbols.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxweld.graph.nodes import Array, get_attribute, get_op_name

Operands = Sequence[Any]  # arrays, and None for an absent input


def _compute_division(a: Array, b: Array) -> Any:
    if a.dtype.kind not in "iu":
        return a / b
    if not b.all():
        raise ValueError("integer division by zero")
    return (a - np.fmod(a, b)) // b  # ONNX truncates


def _compute_power(a: Array, b: Array) -> Any:
    return np.power(a.astype(np.float64), b).astype(a.dtype)


ELEMENTWISE_OPS: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Ceil": np.ceil,
    "Cos": np.cos,
    "Div": _compute_division,
    "Equal": np.equal,
    "Exp": np.exp,
    "Floor": np.floor,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Log": np.log,
    "Max": lambda *parts: reduce(np.maximum, parts),
    "Min": lambda *parts: reduce(np.minimum, parts),
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Pow": _compute_power,
    "Reciprocal": np.reciprocal,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Sign": np.sign,
    "Sin": np.sin,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Tanh": np.tanh,
    "Where": np.where,
    "Xor": np.logical_xor,
}


def _compute_slice(
    x: Array, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None
) -> Array:
    index = [slice(None)] * x.ndim
    for position, (start, end) in enumerate(zip(starts, ends, strict=True)):
        axis = position if axes is None else int(axes[position])
        # With a negative step, ONNX clamps a start before the axis to index 0, whereas Python gives an empty slice.
        index[axis] = slice(max(int(start), -x.shape[axis]), int(end), 1 if steps is None else int(steps[position]))
    return x[tuple(index)]


def _compute_clip(x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    x = x if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


def get_fill_value(node: ir.Node) -> Array:
    """Return the scalar that the ConstantOfShape `node` fills its output with."""
    value = get_attribute(node, "value")
    return np.zeros((), np.float32) if value is None else np.asarray(value.numpy()).reshape(())


def _compute_trilu(node: ir.Node, x: Array, diagonal: Array | None = None) -> Array:
    return (np.triu if get_attribute(node, "upper", 1) else np.tril)(x, 0 if diagonal is None else int(diagonal.item()))


def _compute_one_hot(node: ir.Node, indices: Array, depth: Array, values: Array) -> Array:
    class_count, class_indices = int(depth.item()), indices.astype(np.int64)[..., None]
    is_hot = np.where(class_indices < 0, class_indices + class_count, class_indices) == np.arange(class_count)
    return np.asarray(np.moveaxis(np.where(is_hot, values[1], values[0]), -1, get_attribute(node, "axis", -1)))


RESHAPE_OPS = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"})

# Each function takes the node, its operands and its inferred output shapes.
_STRUCTURAL_OPS: dict[str, Callable[[ir.Node, Operands, Sequence[tuple[int, ...]]], Any]] = {
    **dict.fromkeys(RESHAPE_OPS, lambda node, x, shapes: x[0].reshape(shapes[0])),
    "Cast": lambda node, x, shapes: x[0].astype(ir.DataType(get_attribute(node, "to")).numpy()),
    "CastLike": lambda node, x, shapes: x[0].astype(x[1].dtype),
    "Clip": lambda node, x, shapes: _compute_clip(*x),
    "Concat": lambda node, x, shapes: np.concatenate(x, get_attribute(node, "axis")),
    "ConstantOfShape": lambda node, x, shapes: np.full(shapes[0], get_fill_value(node)),
    "Expand": lambda node, x, shapes: np.broadcast_to(x[0], shapes[0]),
    "Gather": lambda node, x, shapes: np.take(x[0], x[1].astype(np.int64), get_attribute(node, "axis", 0)),
    "MatMul": lambda node, x, shapes: np.matmul(*x),
    "Mod": lambda node, x, shapes: (np.fmod if get_attribute(node, "fmod", 0) else np.mod)(*x),
    "OneHot": lambda node, x, shapes: _compute_one_hot(node, *x),
    "Range": lambda node, x, shapes: x[0] + np.arange(shapes[0][0]).astype(x[0].dtype) * x[2],
    "Slice": lambda node, x, shapes: _compute_slice(*x),
    "Split": lambda node, x, shapes: np.split(
        x[0],
        np.cumsum([shape[get_attribute(node, "axis", 0)] for shape in shapes[:-1]], dtype=int),
        get_attribute(node, "axis", 0),
    ),
    "Tile": lambda node, x, shapes: np.tile(x[0], x[1]),
    "Transpose": lambda node, x, shapes: np.transpose(x[0], get_attribute(node, "perm")),
    "Trilu": lambda node, x, shapes: _compute_trilu(node, *x),
}
EVALUABLE_OPS = frozenset({*ELEMENTWISE_OPS, *_STRUCTURAL_OPS})


def evaluate_node(node: ir.Node, operands: Operands, shapes: Sequence[tuple[int, ...]]) -> list[Array]:
    """Compute the outputs of `node`, one of `EVALUABLE_OPS`, from `operands` and the output `shapes`.

    Raise ValueError or IndexError if the operator rejects the operands.
    """
    op_name = get_op_name(node)
    with np.errstate(all="ignore"):
        result = (
            ELEMENTWISE_OPS[op_name](*operands)
            if op_name in ELEMENTWISE_OPS
            else _STRUCTURAL_OPS[op_name](node, operands, shapes)
        )
    return [np.asarray(output) for output in (result if isinstance(result, list) else [result])]

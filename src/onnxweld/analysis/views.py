"""Views: a value expressed as a strided and optionally scaled layout of an earlier value."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnxweld.algebra.dims import Dim, Shape
from onnxweld.algebra.layout import Layout
from onnxweld.analysis.shape_rules import get_slice_ranges
from onnxweld.graph.interpreter import RESHAPE_OPS
from onnxweld.graph.nodes import (
    FLOAT_DTYPES,
    Array,
    get_attribute,
    get_constant,
    get_input,
    get_input_permutations,
    get_op_name,
    get_producer,
    get_scalar,
)
from onnxweld.graph.refusal import RefusalError
from onnxweld.ops.value_info import ShapeContext

REARRANGEMENT_OPS = RESHAPE_OPS | {"Transpose"}
SELECTION_OPS = frozenset({"Gather", "Slice", "Split"})
MOVEMENT_OPS = REARRANGEMENT_OPS | SELECTION_OPS | {"Expand", "Tile"}
HEADS_FIRST = (0, 2, 1, 3)  # between [batch, tokens, heads, size] and [batch, heads, tokens, size]
MAX_CHAIN_LENGTH = 64


@dataclass(frozen=True)
class View:
    """The elements of `source` in `layout`, multiplied by `scale`."""

    source: ir.Value
    layout: Layout
    scale: float = 1.0
    chain: tuple[ir.Value, ...] = ()  # the values after `source`, ending with the traced value

    @staticmethod
    def from_value(value: ir.Value, context: ShapeContext) -> View:
        shape = context.get_shape(value)
        if 0 in shape:
            raise RefusalError(value, "a tensor with elements", "an empty one")
        return View(value, Layout.from_shape(shape))

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    def transpose(self, *order: int) -> View:
        return replace(self, layout=self.layout.transpose(order))

    def swap_last_axes(self) -> View:
        rank = len(self.layout.axes)
        return self.transpose(*range(rank - 2), rank - 1, rank - 2)

    def reshape(self, shape: Sequence[Dim]) -> View:
        return self._with_layout(self.layout.reshape(shape))

    def expand(self, shape: Sequence[Dim]) -> View:
        return self._with_layout(self.layout.expand(shape))

    def select(self, axis: int, start: int, stop: int) -> View:
        return self._with_layout(self.layout.select(axis, start, stop))

    def _with_layout(self, layout: Layout | None) -> View:
        if layout is None:
            raise RefusalError(self.source, "axes that regroup evenly", "a regrouping that cuts across them")
        return replace(self, layout=layout)


def strip_reshapes(value: ir.Value) -> ir.Value:
    """Return the earliest value that has the elements of `value` in the same order."""
    while node := get_producer(value, *RESHAPE_OPS):
        value = get_input(node)
    return value


def is_contiguous_view(view: View, context: ShapeContext) -> bool:
    """Return whether `view` has all elements of its source in their original order."""
    return view.layout.factors == Layout.from_shape(context.get_shape(view.source)).factors


def get_static_view_shape(view: View) -> tuple[int, ...]:
    sizes = tuple(size for size in view.shape if isinstance(size, int))
    if len(sizes) < len(view.shape):
        raise RefusalError(view.source, "weights of a fixed shape", "a computed one")
    return sizes


def apply_view(source_array: Array, view: View) -> Array:
    """Return the elements of `view`, where `source_array` is the data of its constant source."""
    factors = [factor for axis in view.layout.axes for factor in axis]
    sizes, strides = np.array(factors, np.int64).reshape(-1, 2).T
    flat = source_array.reshape(-1)[np.int64(view.layout.offset) :]  # type: ignore[arg-type]
    return np.lib.stride_tricks.as_strided(flat, sizes, strides * source_array.itemsize).reshape(
        get_static_view_shape(view)
    )


def match_scaling(node: ir.Node) -> tuple[ir.Value, float] | None:
    """Return (operand, factor) if `node` multiplies or divides by a constant scalar, otherwise None."""
    if get_op_name(node) == "Mul":
        return next(
            ((x, factor) for x, other in get_input_permutations(node) if (factor := get_scalar(other)) is not None),
            None,
        )
    if get_op_name(node) == "Div" and (divisor := get_scalar(get_input(node, 1))):
        return get_input(node), 1 / divisor
    return None


def match_selection(value: ir.Value, context: ShapeContext) -> tuple[int, int, int] | None:
    """Return (axis, start, stop) if `value` is a static, contiguous range of its producer's input."""
    node = value.producer()
    assert node is not None
    if get_op_name(node) == "Slice":
        shape = context.get_shape(get_input(node))
        sliced_axes = [
            (axis, selected)
            for axis, selected in get_slice_ranges(node, context).items()
            if selected != (0, shape[axis], 1)
        ]
        match sliced_axes:
            case [(axis, (int(start_index), int(count), 1))]:
                return axis, start_index, start_index + count
        return None
    axis = get_attribute(node, "axis", 0) % context.get_rank(get_input(node))
    if get_op_name(node) == "Split":
        start = sum(context.get_static_size(earlier, axis) for earlier in node.outputs[: value.index()])
        return axis, start, start + context.get_static_size(value, axis)
    size = context.get_static_size(get_input(node), axis)
    indices = get_constant(get_input(node, 1), max_size=size)
    if indices is None or indices.ndim > 1 or not indices.size:
        return None
    selected = [int(index) + size * (int(index) < 0) for index in indices.ravel()]
    in_range = selected[0] >= 0 and selected[-1] < size
    return (
        (axis, selected[0], selected[-1] + 1)
        if in_range and selected == list(range(selected[0], selected[-1] + 1))
        else None
    )


def trace_view(
    value: ir.Value,
    context: ShapeContext,
    *,
    include_scales: bool = False,
    predicate: Callable[[ir.Value], bool] = lambda value: True,
) -> View:
    """Trace `value` back through the movement operators whose outputs `predicate` accepts.

    With `include_scales`, also trace through multiplications by constant scalars.
    """
    chain: list[tuple[ir.Value, float]] = []
    while len(chain) < MAX_CHAIN_LENGTH and (node := value.producer()) is not None and predicate(value):
        scaled = match_scaling(node) if include_scales and context.get_dtype(value) in FLOAT_DTYPES else None
        source, factor = scaled or (get_input(node) if get_op_name(node) in MOVEMENT_OPS else None, 1.0)
        if source is None or context.get_value_info(source).shape is None:
            break
        chain.append((value, factor))
        value = source
    view = View.from_value(value, context)
    for value, factor in reversed(chain):
        try:
            layout = _apply_movement(value, view, context)
        except RefusalError:
            layout = None
        if layout is None:
            view = View.from_value(value, context)
        else:
            view = View(view.source, layout, view.scale * factor, (*view.chain, value))
    return view


def _apply_movement(value: ir.Value, view: View, context: ShapeContext) -> Layout | None:
    node, layout, shape = value.producer(), view.layout, context.get_shape(value)
    assert node is not None
    if get_op_name(node) == "Transpose":
        return layout.transpose(get_attribute(node, "perm", range(len(shape))[::-1]))
    if get_op_name(node) == "Expand":
        return layout.expand(shape)
    if get_op_name(node) == "Tile":
        repeats = context.get_content(get_input(node, 1))
        return None if repeats is None else layout.tile(repeats)
    if get_op_name(node) in SELECTION_OPS:
        axis_range = match_selection(value, context)
        selected_layout = None if axis_range is None else layout.select(*axis_range)
        return (
            None
            if selected_layout is None or selected_layout.plan_steps(context.get_shape(view.source)) is None
            else selected_layout.reshape(shape)
        )
    return layout.reshape(shape)

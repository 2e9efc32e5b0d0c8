"""Symbolic expressions for one element of a tensor, as a function of its indices.

Indices are propagated back through movement operators and into arithmetic, so every idiom for a mask reduces to the
same few comparisons. An unsupported operator yields a `Load`, which makes no claim about the value.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import onnx_ir as ir

from onnxweld.algebra.dims import (
    Dim,
    Polynomial,
    Shape,
    divide_dims,
    get_atoms,
    get_sole_atom,
    get_terms,
    make_atom,
    multiply_dims,
    substitute_atoms,
)
from onnxweld.algebra.layout import compute_strides
from onnxweld.analysis.inference import Inference
from onnxweld.analysis.shape_rules import get_slice_ranges
from onnxweld.analysis.views import match_selection
from onnxweld.graph.interpreter import ELEMENTWISE_OPS, RESHAPE_OPS, get_fill_value
from onnxweld.graph.nodes import (
    BOOL,
    INT32,
    INT64,
    Array,
    get_attribute,
    get_constant,
    get_input,
    get_inputs,
    get_op_name,
)
from onnxweld.graph.refusal import RefusalError
from onnxweld.ops import get_operand, require_operand

MAX_DEPTH = 80
MAX_STEPS = 5000  # for one query
MAX_SCANNED = 1 << 20  # elements of a constant
_INDEX_TYPES = (ir.DataType.INT64, ir.DataType.INT32)


@dataclass(frozen=True)
class Load:
    value: ir.Value
    index: Shape


@dataclass(frozen=True)
class NotNegative:
    dim: Dim


@dataclass(frozen=True)
class LessThan:
    """The condition `index < limit`, as between a token's position and the length of its row."""

    index: Dim
    limit: Load


@dataclass(frozen=True, eq=False)
class Call:
    """An element-wise operator or a Cast. Calls are interned, so equal calls are identical."""

    op: str
    operands: tuple[Expr, ...]
    dtype: ir.DataType


type Expr = Dim | np.generic | Load | NotNegative | LessThan | Call


def iter_calls(expr: Expr) -> Iterator[Call]:
    pending, seen = [expr], set()
    while pending:
        item = pending.pop()
        if isinstance(item, Call) and item not in seen:
            seen.add(item)
            pending += item.operands
            yield item


def find_leaves(expr: Expr) -> list[Expr]:
    return [x for x in (expr, *(x for call in iter_calls(expr) for x in call.operands)) if not isinstance(x, Call)]


class Elements:
    """Builds and caches the element expressions of one graph."""

    def __init__(self, inference: Inference) -> None:
        self.inference, self.shape_env = inference, inference.shape_env
        self._extents: dict[str, Dim] = {}
        self._variables: dict[Hashable, Dim] = {}
        self._unbroadcast_indices: dict[Dim, Dim] = {}
        self._element_cache: dict[tuple[ir.Value, Shape], Expr] = {}
        self._calls: dict[Hashable, Call] = {}
        self._unproven_indices: set[str] = set()  # indices that may not span their range, so imply no size bound
        self._depth = self._steps = 0

    @staticmethod
    def get_shared(inference: Inference) -> Elements:
        return inference.memoize(Elements, lambda: Elements(inference))

    def get_index_variable(self, role: Hashable, extent: Dim) -> Dim:
        """Return the index variable for `role`, which ranges from 0 to `extent - 1`."""
        if extent == 1:
            return 0
        if (role, extent) not in self._variables:
            variable = self._variables[role, extent] = self.shape_env.create_symbol()
            self._extents[str(get_sole_atom(variable))] = extent
        return self._variables[role, extent]

    def get_extent(self, index: Dim) -> Dim:
        """Return the maximum of `index`, plus 1."""
        return self.shape_env.resolve(self._get_upper_bound(index) + 1)

    def get_unbroadcast_index(self, index: Dim) -> Dim:
        """Return the index that `index` equals unless its axis has size 1 and is broadcast."""
        return self._unbroadcast_indices.get(index, index)

    def assume_not_broadcast(self, index: Dim) -> None:
        """Assume that no axis which `index` runs along is broadcast."""
        for variable in map(make_atom, get_atoms(index)):
            if get_sole_atom(self._unbroadcast_indices.get(variable, 0)):
                self.shape_env.assume_equal(
                    self._get_upper_bound(variable) + 1, self._get_upper_bound(self._unbroadcast_indices[variable]) + 1
                )

    def get_element(self, value: ir.Value, index: Shape) -> Expr:
        """Return the expression for `value[index]`."""
        if (value, index) not in self._element_cache:
            self._steps = self._steps + 1 if self._depth else 0
            self._depth += 1
            try:
                element = (
                    self._evaluate_element(value, index)
                    if self._depth < MAX_DEPTH and self._steps < MAX_STEPS
                    else None
                )
            except RefusalError:
                element = None
            finally:
                self._depth -= 1
            self._element_cache[value, index] = Load(value, index) if element is None else element
        return self._element_cache[value, index]

    def get_broadcast_element(self, value: ir.Value, index: Shape, shape: Shape) -> Expr:
        """Return the element at `index` of `value`, after broadcasting it to `shape`."""
        value_shape = self.inference.get_shape(value)
        missing_rank = len(shape) - len(value_shape)
        value_index: list[Dim] = []
        for size, position, full_size in zip(value_shape, index[missing_rank:], shape[missing_rank:], strict=True):
            if size == 1 or position == 0:
                position = 0
            elif not self.shape_env.is_equal(size, full_size):
                position = self._make_broadcast_index(position, size)
            value_index.append(position)
        return self.get_element(value, tuple(value_index))

    def reshape_index(self, index: Shape, shape: Shape, new_shape: Shape) -> Shape | None:
        """Convert `index` from `shape` to `new_shape`. Return None if the result needs a division."""
        old_sizes, new_sizes = ([size for size in shape_env if size != 1] for shape_env in (shape, new_shape))
        is_swap = old_sizes != new_sizes and Counter(old_sizes) == Counter(new_sizes)
        if (
            len(old_sizes) == len(new_sizes)
            and not is_swap
            and all(map(self._assume_axis_preserved, old_sizes, new_sizes, strict=True))
        ):
            positions = (position for position, size in zip(index, shape, strict=True) if size != 1)
            return tuple(0 if size == 1 else next(positions) for size in new_shape)
        flat_index = self.shape_env.resolve(
            sum(i * stride for i, stride in zip(index, compute_strides(shape), strict=True))
        )
        coordinates = []
        for size, stride in zip(new_shape, compute_strides(new_shape), strict=True):
            coordinate, flat_index = divide_dims(flat_index, stride) if size != 1 and stride != 0 else (0, flat_index)
            coordinates.append(coordinate)
        if flat_index != 0 or not all(
            self.shape_env.is_at_most(self._get_upper_bound(-coordinate), 0) for coordinate in coordinates
        ):
            return None
        # The first coordinate is in range if the element exists. Any other may overflow into the preceding one.
        for coordinate, size in zip(coordinates[1:], new_shape[1:], strict=True):
            if not self._is_within(coordinate, 0, size) and not self._assume_in_range(coordinate, size):
                return None
        return tuple(coordinates)

    def _assume_axis_preserved(self, old_size: Dim, new_size: Dim) -> bool:
        """Assume that two input axes are equal, as `mask.view(batch, -1)` requires. Return whether they now are."""
        are_axes = all(
            (name := get_sole_atom(self.shape_env.resolve(size))) and self.shape_env.symbols[name].is_input_axis
            for size in (old_size, new_size)
        )
        return self.shape_env.is_equal(old_size, new_size) or (
            are_axes and self.shape_env.assume_equal(old_size, new_size)
        )

    def _assume_in_range(self, index: Dim, size: Dim) -> bool:
        """Assume `index < size`, an input axis, for a lookup such as `mask.flatten()[row * width + column]`."""
        name = get_sole_atom(self.shape_env.resolve(size))
        is_column = all(len(monomial) <= 1 and c == 1 for monomial, c in get_terms(index).items() if monomial)
        spans_rows = any(
            len(monomial) > 1 for monomial in get_terms(self.shape_env.resolve(self._get_upper_bound(index)))
        )
        if (
            name is None
            or not self.shape_env.symbols[name].is_input_axis
            or not is_column
            or spans_rows  # as the index into a flattened image does
            or not self._unproven_indices.isdisjoint(get_atoms(index))
        ):
            return False
        return self.shape_env.assume_at_most(self._get_upper_bound(index) + 1, size)

    def make_index_variables(self, shape: Shape) -> Shape:
        return tuple(self.get_index_variable(axis, size) for axis, size in enumerate(shape))

    def _make_broadcast_index(self, position: Dim, size: Dim) -> Dim:
        """Return the index into an axis whose `size` is either 1 or the full extent of `position`."""
        full_index = self.get_unbroadcast_index(position)
        if self.shape_env.is_equal(size, self._get_upper_bound(full_index) + 1):
            return full_index
        variable = self.get_index_variable(("broadcast", position), size)
        self._unbroadcast_indices[variable] = full_index
        return variable

    def _get_upper_bound(self, dim: Dim) -> Dim:
        def get_extreme(coefficient: int, name: str) -> Dim:
            return make_atom(name) if name not in self._extents else self._extents[name] - 1 if coefficient > 0 else 0

        return sum(
            c * multiply_dims(get_extreme(c, name) for name in monomial) for monomial, c in get_terms(dim).items()
        )

    def _is_within(self, index: Dim, start: Dim, stop: Dim) -> bool:
        return self.shape_env.is_at_most(self._get_upper_bound(-index), -start) and self.shape_env.is_at_most(
            self._get_upper_bound(index) + 1, stop
        )

    def _evaluate_element(self, value: ir.Value, index: Shape) -> Expr | None:
        inference, node = self.inference, value.producer()
        content = inference.get_value_info(value).content
        if content is not None and all(isinstance(position, int) for position in index):
            item = self.shape_env.resolve(content.item(*cast("tuple[int, ...]", index)))
            return np.bool_(item) if inference.get_dtype(value) == BOOL else item
        if node is None:
            return self._read_constant(value, index)
        name, shape = get_op_name(node), inference.get_shape(value)
        if name in ELEMENTWISE_OPS or name == "Cast":
            return self._make_call(
                name,
                [self.get_broadcast_element(x, index, shape) for x in get_inputs(node)],
                inference.get_dtype(value),
            )
        if name in RESHAPE_OPS:
            input_index = self.reshape_index(index, shape, inference.get_shape(get_input(node)))
            return (
                self._get_uniform_element(get_input(node))
                if input_index is None
                else self.get_element(get_input(node), input_index)
            )
        match name:
            case "Expand":
                return self.get_broadcast_element(get_input(node), index, shape)
            case "Tile" if all(a in (1, b) for a, b in zip(inference.get_shape(get_input(node)), shape, strict=True)):
                return self.get_broadcast_element(get_input(node), index, shape)
            case "Transpose":
                order = list(get_attribute(node, "perm", range(len(index))[::-1]))
                return self.get_element(get_input(node), tuple(index[order.index(axis)] for axis in range(len(index))))
            case "Slice":
                return self._read_slice(node, list(index))
            case "Split" if selected_range := match_selection(value, inference):
                return self.get_element(get_input(node), _shift_index(index, selected_range[0], selected_range[1]))
            case "Concat":
                return self._read_concat(node, index)
            case "Gather" | "GatherND":
                return self._read_gather(node, index)
            case "ScatterND":
                return self._read_full_assignment(node, index)
            case "Range":
                start, step = (self.get_element(require_operand(node, name), ()) for name in ("start", "delta"))
                return (
                    start + index[0] * step if isinstance(start, int | Polynomial) and isinstance(step, int) else None
                )
            case "ConstantOfShape":
                return _to_scalar(get_fill_value(node), inference.get_dtype(value))
            case "CumSum" if self.get_element(get_input(node), self.make_index_variables(shape)) == 0:
                return 0
            case "Resize" if get_attribute(node, "mode", "nearest") == "nearest" and not _may_extrapolate(node):
                return self._get_uniform_element(get_input(node))
            case "Trilu":
                return self._read_trilu(node, index)
        return None

    def _get_uniform_element(self, value: ir.Value) -> Expr | None:
        """Return the scalar that fills `value`, or None if its elements differ."""
        element = self.get_element(value, self.make_index_variables(self.inference.get_shape(value)))
        return element if isinstance(element, int | np.generic) else None

    def _read_constant(self, value: ir.Value, index: Shape) -> Expr | None:
        array, dtype = get_constant(value, MAX_SCANNED), self.inference.get_dtype(value)
        if array is None or not array.size:
            return None
        flat = array.ravel()
        if (flat == flat[0]).all():
            return _to_scalar(flat[:1], dtype)
        if dtype in _INDEX_TYPES and array.size in array.shape and (np.diff(flat) == flat[1] - flat[0]).all():
            return int(flat[0]) + int(flat[1] - flat[0]) * index[array.shape.index(array.size)]
        return None

    def _read_slice(self, node: ir.Node, index: list[Dim]) -> Expr | None:
        for axis, axis_range in get_slice_ranges(node, self.inference).items():
            if axis_range is None:
                return None
            index[axis] = axis_range[0] + index[axis] * axis_range[2]
        return self.get_element(get_input(node), tuple(index))

    def _read_concat(self, node: ir.Node, index: Shape) -> Expr | None:
        axis = get_attribute(node, "axis") % len(index)
        start: Dim = 0
        for part in get_inputs(node):
            stop = start + self.inference.get_shape(part)[axis]
            if self._is_within(index[axis], start, stop):
                return self.get_element(part, _shift_index(index, axis, -start))
            start = stop
        if len(get_inputs(node)) != 2 or isinstance(index[axis], int):
            return None
        element = self._read_prepended_progression(node, index, axis)
        return self._select_concat_part(node, index, axis) if element is None else element

    def _select_concat_part(self, node: ir.Node, index: Shape, axis: int) -> Expr:
        """Return a Where over the two operands of a Concat. Each is read at an index that may be out of its range."""
        first_size = self.inference.get_shape(get_input(node))[axis]
        self._unproven_indices.update(get_atoms(index[axis]))
        parts = [
            self.get_element(get_input(node, 1), _shift_index(index, axis, -first_size)),
            self.get_element(get_input(node, 0), index),
        ]
        return self._make_call(
            "Where",
            [self._make_not_negative(index[axis] - first_size), *parts],
            self.inference.get_dtype(node.outputs[0]),
        )

    def _read_prepended_progression(self, node: ir.Node, index: Shape, axis: int) -> Expr | None:
        """Read a Concat of one element and the progression that continues it, as in `diff` with `prepend`."""
        if self.inference.get_shape(get_input(node))[axis] != 1:
            return None
        step = self.get_index_variable("step", self.inference.get_shape(get_input(node, 1))[axis])
        first_element = self.get_element(get_input(node, 0), _shift_index(index, axis, -index[axis]))
        progression = self.get_element(get_input(node, 1), _shift_index(index, axis, step - index[axis]))
        if not isinstance(progression, int | Polynomial):
            return None

        def extend_progression(position: Dim) -> Dim:
            return substitute_atoms(
                progression, lambda name: position - 1 if make_atom(name) == step else make_atom(name)
            )

        return extend_progression(index[axis]) if extend_progression(0) == first_element else None

    def _read_gather(self, node: ir.Node, index: Shape) -> Expr | None:
        data, indices = get_input(node, 0), get_input(node, 1)
        rank, shape = self.inference.get_rank(indices), self.inference.get_shape(data)
        if get_op_name(node) == "Gather":
            axis = get_attribute(node, "axis", 0) % len(shape)
            gathered_index, trailing_index = (
                [self.get_element(indices, index[axis : axis + rank])],
                index[axis + rank :],
            )
        elif get_attribute(node, "batch_dims", 0):
            return None
        else:
            axis, trailing_index = 0, index[rank - 1 :]
            gathered_index = [
                self.get_element(indices, (*index[: rank - 1], i))
                for i in range(self.inference.get_static_size(indices, -1))
            ]
        data_index: list[Dim] = []
        for position, size in zip(gathered_index, shape[axis:], strict=False):
            if isinstance(position, int | Polynomial) and self.shape_env.is_at_most(
                self._get_upper_bound(-position), 0
            ):
                if node.graph is self.inference.graph and self._unproven_indices.isdisjoint(get_atoms(position)):
                    self.shape_env.require_at_most(
                        self._get_upper_bound(position) + 1, size
                    )  # or the Gather would fail
                data_index.append(position)
            else:
                data_index.append(self.get_index_variable(("gathered", position), size))
                self._unproven_indices.update(get_atoms(data_index[-1]))
        return self.get_element(data, (*index[:axis], *data_index, *trailing_index))

    def _read_full_assignment(self, node: ir.Node, index: Shape) -> Expr | None:
        """Read a ScatterND that overwrites its entire input."""
        data, indices, updates = get_inputs(node)
        depth = self.inference.get_static_size(indices, -1)
        if get_attribute(node, "reduction", "none") != "none" or self.inference.get_shape(
            updates
        ) != self.inference.get_shape(data):
            return None
        variables = self.make_index_variables(self.inference.get_shape(data)[:depth])
        is_identity = all(self.get_element(indices, (*variables, axis)) == variables[axis] for axis in range(depth))
        return self.get_element(updates, index) if is_identity else None

    def _read_trilu(self, node: ir.Node, index: Shape) -> Expr | None:
        diagonal = [0] if get_operand(node, "k") is None else self.inference.get_content(require_operand(node, "k"))
        if diagonal is None:
            return None
        diagonal_offset, dtype = index[-1] - index[-2] - diagonal[0], self.inference.get_dtype(get_input(node))
        is_retained = self._make_not_negative(diagonal_offset if get_attribute(node, "upper", 1) else -diagonal_offset)
        return self._make_call(
            "Where",
            [is_retained, self.get_element(get_input(node), index), _to_scalar(np.zeros((), dtype.numpy()), dtype)],
            dtype,
        )

    def _make_not_negative(self, dim: Dim) -> Expr:
        if self.shape_env.is_at_most(self._get_upper_bound(-dim), 0):
            return np.True_
        return (
            np.False_
            if self.shape_env.is_at_most(self._get_upper_bound(dim), -1)
            else NotNegative(self.shape_env.resolve(dim))
        )

    def _make_call(self, op: str, operands: Sequence[Expr], dtype: ir.DataType) -> Expr:
        match op, operands:
            case "Cast", [int() | Polynomial() as a] if dtype in _INDEX_TYPES:
                return a
            case "Cast", [Load() as a] if dtype == INT64 and self.inference.get_dtype(a.value) == INT32:
                return a
            case "Where", [np.bool_() as condition, a, b]:
                return a if condition else b
            case "Neg", [int() | Polynomial() as a]:
                return -a
            case "Add" | "Sub" | "Mul", [int() | Polynomial() as a, int() | Polynomial() as b]:
                return a * b if op == "Mul" else a + b if op == "Add" else a - b
            case "Greater" | "GreaterOrEqual", [a, b]:
                return self._make_call(op.replace("Greater", "Less"), [b, a], dtype)
            case "Less" | "LessOrEqual", [int() | Polynomial() as a, int() | Polynomial() as b]:
                return self._make_not_negative(b - a - (op == "Less"))
            case "Less", [Polynomial() as a, Load() as limit]:
                return LessThan(a, limit)
            case "LessOrEqual", [Load() as limit, Polynomial() as a]:
                return self._make_call("Not", [LessThan(a, limit)], dtype)
            case "Equal", [int() | Polynomial() as a, int() | Polynomial() as b]:
                return self._make_call("And", [self._make_not_negative(a - b), self._make_not_negative(b - a)], dtype)
            case "Less" | "LessOrEqual", [Call("Abs", (int() | Polynomial() as a,)), int() | Polynomial() as b]:
                return self._make_call("And", [self._make_call(op, [side, b], dtype) for side in (a, -a)], dtype)
            case "Less" | "LessOrEqual", [int() | Polynomial() as a, Call("Abs", (int() | Polynomial() as b,))]:
                return self._make_call("Or", [self._make_call(op, [a, side], dtype) for side in (b, -b)], dtype)
        if all(isinstance(x, int | np.generic) for x in operands):
            return _to_scalar(evaluate_call(op, [np.asarray(x) for x in operands], dtype), dtype)
        key = (op, dtype, *((type(x), x) for x in operands))
        return self._calls.setdefault(key, Call(op, tuple(operands), dtype))


def evaluate_call(op: str, operands: Sequence[Array], dtype: ir.DataType) -> Array:
    """Compute the operator `op` of a `Call` on `operands`, and cast the result to `dtype`."""
    with np.errstate(all="ignore"):
        return np.asarray(operands[0] if op == "Cast" else ELEMENTWISE_OPS[op](*operands)).astype(dtype.numpy())


def _to_scalar(array: Array, dtype: ir.DataType) -> Expr:
    element: np.generic = array.flat[0]
    return int(array.item()) if dtype in _INDEX_TYPES else element


def _may_extrapolate(resize: ir.Node) -> bool:
    return bool(get_attribute(resize, "coordinate_transformation_mode") == "tf_crop_and_resize")


def _shift_index(index: Shape, axis: int, offset: Dim) -> Shape:
    return (*index[:axis], index[axis] + offset, *index[axis + 1 :])

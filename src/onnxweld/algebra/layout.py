"""Strided layouts that map each element of a tensor to its offset in a row-major source tensor.

An axis is an ordered list of factors, each with a size and a source stride. The strides distinguish `[3, N, H]` from
`[N, 3, H]`, and repeat from tile, even when the sizes are equal.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, cmp_to_key, lru_cache
from typing import NamedTuple

from onnxweld.algebra.dims import Dim, Shape, divide_dims, divide_exactly, multiply_dims


class Factor(NamedTuple):
    size: Dim
    stride: Dim  # 0 broadcasts the data


type Axis = tuple[Factor, ...]  # outermost first, without factors of size 1


@dataclass(frozen=True)
class ReshapeStep:
    shape: Shape


@dataclass(frozen=True)
class TransposeStep:
    permutation: tuple[int, ...]


@dataclass(frozen=True)
class ExpandStep:
    shape: Shape


@dataclass(frozen=True)
class SliceStep:
    axis: int
    start: int
    stop: int


type MovementStep = ReshapeStep | TransposeStep | ExpandStep | SliceStep


def compute_strides(shape: Sequence[Dim]) -> Shape:
    return tuple(multiply_dims(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class Layout:
    axes: tuple[Axis, ...]
    offset: Dim = 0

    @staticmethod
    def from_shape(shape: Sequence[Dim]) -> Layout:
        """Return the contiguous row-major layout of `shape`."""
        return _make_row_major(tuple(shape))

    @cached_property
    def shape(self) -> Shape:
        return tuple(multiply_dims(factor.size for factor in axis) for axis in self.axes)

    @cached_property
    def factors(self) -> Axis:
        """The factors of all axes in order, with contiguous factors merged."""
        return merge_factors(factor for axis in self.axes for factor in axis)

    def transpose(self, order: Sequence[int]) -> Layout:
        return replace(self, axes=tuple(self.axes[axis] for axis in order))

    def reshape(self, shape: Sequence[Dim]) -> Layout | None:
        """Return the layout reshaped to `shape`, or None if an axis boundary does not divide a factor evenly."""
        return _reshape_layout(self, tuple(shape))

    def expand(self, shape: Sequence[Dim]) -> Layout | None:
        """Return the layout broadcast to `shape`, or None unless each axis has size 1 or its new size."""
        padded = Layout(((),) * (len(shape) - len(self.axes)) + self.axes)
        if any(old not in (1, new) for old, new in zip(padded.shape, shape, strict=True)):
            return None
        axes = (axis or _make_axis(Factor(size, 0)) for axis, size in zip(padded.axes, shape, strict=True))
        return replace(self, axes=tuple(axes))

    def tile(self, repeats: Sequence[Dim]) -> Layout:
        axes = (_make_axis(Factor(count, 0), *axis) for axis, count in zip(self.axes, repeats, strict=True))
        return replace(self, axes=tuple(axes))

    def select(self, axis: int, start: int, stop: int) -> Layout | None:
        """Return the slice `start:stop` of `axis`, or None if it is not aligned to the axis's inner factors."""
        outer, *inner = merge_factors(self.axes[axis]) or (Factor(1, 0),)
        block = multiply_dims(factor.size for factor in inner)
        if not isinstance(block, int) or stop <= start or start % block or stop % block:
            return None
        axes = list(self.axes)
        axes[axis] = _make_axis(Factor((stop - start) // block, outer.stride), *inner)
        return Layout(tuple(axes), self.offset + start // block * outer.stride)

    def plan_steps(self, source: Shape) -> list[MovementStep] | None:
        """Return a short list of steps that produces this layout from the shape `source`, or None if none exists."""
        return _find_shortest_plan(self, source)

    def _plan_factors(self, source: Shape, factors: Sequence[Factor]) -> list[MovementStep] | None:
        strided_factors = [factor for factor in factors if factor.stride != 0]
        memory_order = sorted(strided_factors, key=cmp_to_key(_compare_strides))
        slicing = _plan_slices(multiply_dims(source), memory_order, self.offset)
        if slicing is None:
            return None
        extents, selections = slicing
        moves: list[tuple[Shape, MovementStep, Shape]] = []  # (input shape, step, output shape)
        shape = extents
        for selection in selections:
            input_shape, axis = shape, selection.axis
            shape = (*shape[:axis], selection.stop - selection.start, *shape[axis + 1 :])
            moves.append((input_shape, selection, shape))
        if memory_order != strided_factors:
            order = TransposeStep(tuple(memory_order.index(factor) for factor in strided_factors))
            moves.append(
                (tuple(part.size for part in memory_order), order, tuple(part.size for part in strided_factors))
            )
        if len(strided_factors) < len(factors):
            full_shape = tuple(factor.size for factor in factors)
            moves.append(
                (tuple(part.size if part.stride != 0 else 1 for part in factors), ExpandStep(full_shape), full_shape)
            )
        steps: list[MovementStep] = []
        shape = source
        for input_shape, step, output_shape in moves:
            steps += [step] if input_shape == shape else [ReshapeStep(input_shape), step]
            shape = output_shape
        return steps if shape == self.shape else [*steps, ReshapeStep(self.shape)]


# Every layer of a model repeats the same queries, so the three expensive ones are cached.


@lru_cache(1024)
def _make_row_major(shape: Shape) -> Layout:
    return Layout(tuple(_make_axis(Factor(*pair)) for pair in zip(shape, compute_strides(shape), strict=True)))


@lru_cache(1024)
def _reshape_layout(layout: Layout, shape: Shape) -> Layout | None:
    pending = list(layout.factors)
    axes = []
    for size in reversed(shape):
        axis: list[Factor] = []
        while size != 1:
            if not pending:
                return None
            factor = pending.pop()
            if (quotient := divide_exactly(size, factor.size)) is not None:
                axis.insert(0, factor)
                size = quotient
            elif (quotient := divide_exactly(factor.size, size)) is not None:
                axis.insert(0, Factor(size, factor.stride))
                pending.append(Factor(quotient, factor.stride * size))
                size = 1
            else:
                return None
        axes.append(tuple(axis))
    return None if pending else replace(layout, axes=tuple(reversed(axes)))


@lru_cache(1024)
def _find_shortest_plan(layout: Layout, source: Shape) -> list[MovementStep] | None:
    split_factors = [part for factor in layout.factors for part in _split_factor(factor, compute_strides(source))]
    plans = [
        plan
        for factors in (split_factors, layout.factors)
        if (plan := layout._plan_factors(source, factors)) is not None
    ]
    return min(plans, key=len, default=None)


def merge_factors(factors: Iterable[Factor]) -> Axis:
    """Merge adjacent `factors` that are contiguous in memory."""
    result: list[Factor] = []
    for factor in factors:
        if result and result[-1].stride == factor.size * factor.stride:
            factor = Factor(result.pop().size * factor.size, factor.stride)
        result.append(factor)
    return tuple(result)


def _make_axis(*factors: Factor) -> Axis:
    return tuple(factor for factor in factors if factor.size != 1)


def _compare_strides(left: Factor, right: Factor) -> int:
    """Order factors from the largest stride to the smallest."""
    return -1 if divide_exactly(left.stride, right.stride) is not None else 1


def _split_factor(factor: Factor, boundaries: Shape) -> list[Factor]:
    """Split `factor` at `boundaries`, the strides of the source's axes."""
    parts = []
    for boundary in boundaries:
        inner = divide_exactly(boundary, factor.stride)
        outer = None if inner is None else divide_exactly(factor.size, inner)
        if inner is not None and outer is not None and 1 not in (inner, outer):
            parts.append(Factor(outer, boundary))
            factor = Factor(inner, factor.stride)
    return [*parts, factor]


def _plan_slices(
    element_count: Dim, memory_order: Sequence[Factor], offset: Dim
) -> tuple[Shape, list[SliceStep]] | None:
    """Return a shape of the source with one axis per factor, and the slices of it that the factors cover."""
    if not memory_order or memory_order[-1].stride != 1:
        memory_order = [*memory_order, Factor(1, 1)]
    extents, selections = [], []
    for axis, factor in enumerate(memory_order):
        extent = divide_exactly(element_count, factor.stride)
        if extent is None:
            return None
        start, offset = divide_dims(offset, factor.stride)
        if (start, factor.size) != (0, extent):
            stop = start + factor.size
            if not (isinstance(start, int) and isinstance(stop, int) and isinstance(extent, int) and stop <= extent):
                return None
            selections.append(SliceStep(axis, start, stop))
        extents.append(extent)
        element_count = factor.stride
    return tuple(extents), selections

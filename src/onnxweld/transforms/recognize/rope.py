"""Recognizes rotary embedding.

Each lane of a head is traced back through the graph as a signed sum of input lanes times table lanes. The result is a
rotation if the lanes form pairs and both lanes of a pair read the same angle, regardless of the idiom.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import onnx_ir as ir

from onnxweld.algebra.dims import Shape
from onnxweld.analysis.elements import Call, Elements, Expr, Load
from onnxweld.analysis.inference import Inference
from onnxweld.analysis.shape_rules import get_slice_ranges
from onnxweld.analysis.views import SELECTION_OPS, View, match_selection, trace_view
from onnxweld.graph.interpreter import RESHAPE_OPS
from onnxweld.graph.nodes import (
    FLOAT_DTYPES,
    Array,
    get_attribute,
    get_constant,
    get_constant_tensor,
    get_input,
    get_input_permutations,
    get_inputs,
    get_op_name,
)
from onnxweld.graph.refusal import RefusalError

PREFIX_RANK = 3  # batch, heads and tokens, with the last two in either order; the batch may be omitted
MAX_STEPS = 64  # values visited
MAX_LANES = 1024


@dataclass(frozen=True)
class RotaryTable:
    value: ir.Value
    lanes: tuple[int, ...]  # one for each pair
    sign: int = 1


@dataclass(frozen=True)
class Rope:
    x: View  # [batch, tokens, heads, size]
    result: ir.Value
    head_axis: int  # of the result and the tables
    interleaved: bool
    cos: RotaryTable
    sin: RotaryTable


@dataclass(frozen=True)
class _LaneTerm:
    source: ir.Value
    lane: int
    sign: int = 1
    table: ir.Value | None = None
    table_lane: int = 0


@dataclass(frozen=True)
class _Lane:
    parts: tuple[_LaneTerm, ...]

    def __neg__(self) -> _Lane:
        return _Lane(tuple(replace(part, sign=-part.sign) for part in self.parts))

    def __add__(self, other: _Lane) -> _Lane:
        return _Lane(self.parts + other.parts)

    def multiply(self, table: ir.Value, lane: int) -> _Lane:
        return _Lane(tuple(_LaneTerm(part.source, part.lane, part.sign, table, int(lane)) for part in self.parts))


def recognize_rope(node: ir.Node, inference: Inference) -> Rope | None:
    """Recognize a rotation from `node`, which produces its result."""
    result = node.outputs[0]
    prefix_rank = inference.get_rank(result) - 1
    if (
        prefix_rank not in (PREFIX_RANK - 1, PREFIX_RANK)
        or inference.get_dtype(result) not in FLOAT_DTYPES
        or not _is_sum_of_products(result)
    ):
        return None
    _assume_tables_broadcast(result, inference)
    lanes: list[_Lane] = list(_trace_lanes(result, prefix_rank, inference, iter(range(MAX_STEPS)), arithmetic=True))
    width = sum(len(lane.parts) == 2 for lane in lanes)
    if not width or width % 2:
        return None
    source, first_lane = lanes[0].parts[0].source, min(part.lane for lane in lanes for part in lane.parts)
    if any(lanes[j].parts != (_LaneTerm(source, first_lane + j),) for j in range(width, len(lanes))):
        return None
    halves, adjacent_pairs = [(i, i + width // 2) for i in range(width // 2)], [(i, i + 1) for i in range(0, width, 2)]
    # Each form is (output pairs, input pairs). DeepSeek reads adjacent lanes and writes halves.
    forms = [(halves, halves), (adjacent_pairs, adjacent_pairs), (halves, adjacent_pairs)][: 2 + (width == len(lanes))]
    for output_pairs, input_pairs in forms:
        if tables := _match_tables(
            lanes, output_pairs, [(first_lane + a, first_lane + b) for a, b in input_pairs], source, inference
        ):
            leading = (1, *inference.get_shape(result)[:prefix_rank])[-PREFIX_RANK:]
            head_axis = _find_head_axis(leading, tables, inference)
            if head_axis is None:
                return None
            x = trace_view(source, inference).reshape(
                [*leading, math.prod(_get_lane_shape(source, prefix_rank, inference))]
            )
            x = x.select(PREFIX_RANK, first_lane, first_lane + len(lanes)).transpose(
                0, PREFIX_RANK - head_axis, head_axis, PREFIX_RANK
            )
            if output_pairs is not input_pairs:
                x = x.reshape([*x.shape[:PREFIX_RANK], width // 2, 2]).swap_last_axes().reshape(x.shape)
            return Rope(x, result, head_axis, output_pairs is adjacent_pairs, *tables)
    return None


def _is_sum_of_products(value: ir.Value, depth: int = 4) -> bool:
    """Return whether `value` is a sum of products. This cheap test excludes most nodes from the analysis."""
    node = value.producer()
    if node is not None and get_op_name(node) in ("Add", "Sub"):
        return all(
            (operand_node := x.producer()) is not None and get_op_name(operand_node) == "Mul" for x in get_inputs(node)
        )
    return bool(
        node
        and depth
        and get_op_name(node) in {"Concat", *RESHAPE_OPS}
        and _is_sum_of_products(get_input(node), depth - 1)
    )


def _assume_tables_broadcast(value: ir.Value, inference: Inference) -> None:
    """Assume that the angle tables are broadcast to the batch and tokens of the heads, and not the reverse."""
    while (node := value.producer()) is not None and get_op_name(node) not in ("Add", "Sub"):
        value = get_input(node)
    for term in get_inputs(node) if node else ():
        factors = get_inputs(product) if (product := term.producer()) else []
        head_factors = [
            x for x in factors if inference.get_rank(x) == inference.get_rank(term) and not _is_table_like(x)
        ]
        for x in sorted(head_factors, key=lambda x: inference.get_shape(x).count(1))[:1]:
            for factor_size, result_size in zip(inference.get_shape(x), inference.get_shape(term), strict=True):
                inference.shape_env.assume_not_broadcast(factor_size, result_size)


def _get_lane_shape(value: ir.Value, prefix_rank: int, inference: Inference) -> list[int]:
    return [inference.get_static_size(value, axis) for axis in range(prefix_rank, inference.get_rank(value))]


def _trace_lanes(
    value: ir.Value, prefix_rank: int, inference: Inference, steps: Iterator[int], *, arithmetic: bool
) -> Array:
    """Return a `_Lane` for each element of the axes after `prefix_rank`. Trace sums and products if `arithmetic`."""
    node, lane_shape, leading = (
        value.producer(),
        _get_lane_shape(value, prefix_rank, inference),
        inference.get_shape(value)[:prefix_rank],
    )
    if not 0 < math.prod(lane_shape) <= MAX_LANES:
        raise RefusalError(value, f"heads of at most {MAX_LANES} lanes", inference.describe_shape(value))

    def trace_operand(x: ir.Value, arithmetic: bool = arithmetic) -> Array:
        return _trace_lanes(x, prefix_rank, inference, steps, arithmetic=arithmetic)

    def are_aligned(*values: ir.Value) -> bool:
        return all(
            inference.get_value_info(x).shape is not None and inference.get_shape(x)[:prefix_rank] == leading
            for x in values
        )

    name = "" if node is None or next(steps, None) is None else get_op_name(node)
    if node is None:
        pass
    elif name in RESHAPE_OPS and are_aligned(get_input(node)):
        return trace_operand(get_input(node)).reshape(lane_shape)
    elif name == "Neg":
        return -trace_operand(get_input(node))
    elif (
        name == "Concat"
        and are_aligned(*get_inputs(node))
        and (axis := get_attribute(node, "axis") % inference.get_rank(value)) >= prefix_rank
    ):
        return np.concatenate([trace_operand(x) for x in get_inputs(node)], axis - prefix_rank)
    elif (
        name in SELECTION_OPS
        and are_aligned(get_input(node))
        and (selections := _find_selected_lanes(value, prefix_rank, inference))
    ):
        selected_lanes = trace_operand(get_input(node), arithmetic=False)
        for axis, indices in selections.items():
            selected_lanes = selected_lanes.take(indices, axis - prefix_rank)
        return selected_lanes.reshape(lane_shape)
    elif (
        arithmetic
        and name in ("Add", "Sub")
        and all(inference.get_shape(x) == inference.get_shape(value) for x in get_inputs(node))
    ):
        a, b = trace_operand(get_input(node, 0)), trace_operand(get_input(node, 1))
        return np.asarray(a + (b if name == "Add" else -b))
    elif arithmetic and name == "Mul" and len(lane_shape) == 1:
        permutations = [
            (x, table)
            for x, table in get_input_permutations(node)
            if inference.get_shape(x) == inference.get_shape(value)
        ]
        for x, table in sorted(permutations, key=lambda pair: _is_table_like(pair[0]))[:1]:
            table_lanes = np.arange(inference.get_static_size(table, -1) if inference.get_rank(table) else 1)
            return np.asarray(
                np.frompyfunc(lambda lane, j, t=table: lane.multiply(t, j), 2, 1)(trace_operand(x, False), table_lanes)
            )
    return np.array([_Lane((_LaneTerm(value, lane),)) for lane in range(math.prod(lane_shape))], dtype=object).reshape(
        lane_shape
    )


def _is_table_like(value: ir.Value) -> bool:
    """Return whether `value` is an angle table. With one head, shapes do not distinguish it from the heads."""
    node = value.producer()
    return get_constant_tensor(value) is not None or (
        node is not None and get_op_name(node) in ("Unsqueeze", "Cos", "Sin")
    )


def _find_selected_lanes(value: ir.Value, prefix_rank: int, inference: Inference) -> dict[int, range] | None:
    node = value.producer()
    assert node is not None
    selections = {}
    if get_op_name(node) != "Slice":
        selected_range = match_selection(value, inference)
        return (
            None
            if selected_range is None or selected_range[0] < prefix_rank
            else {selected_range[0]: range(*selected_range[1:])}
        )
    for axis, axis_range in get_slice_ranges(node, inference).items():
        match axis_range:
            case (int(start), int(count), step) if axis >= prefix_rank:
                selections[axis] = range(start, start + count * step, step)
            case _:
                return None
    return selections


def _match_tables(
    lanes: list[_Lane],
    output_pairs: list[tuple[int, int]],
    input_pairs: list[tuple[int, int]],
    source: ir.Value,
    inference: Inference,
) -> tuple[RotaryTable, RotaryTable] | None:
    """Return the cosine and sine tables, if each pair (a, b) becomes (a cos - b sin, b cos + a sin)."""

    def find_term(lane: int, source_lane: int) -> _LaneTerm | None:
        return next((p for p in lanes[lane].parts if (p.source, p.lane) == (source, source_lane)), None)

    def match_table(
        term_pairs: list[tuple[_LaneTerm | None, _LaneTerm | None]], relative_sign: int
    ) -> RotaryTable | None:
        first_term = term_pairs[0][0]
        if first_term is None or first_term.table is None:
            return None
        first_lanes, second_lanes = [], []
        for a, b in term_pairs:
            if a is None or b is None or not a.table is b.table is first_term.table:
                return None
            if not a.sign == b.sign * relative_sign == first_term.sign:
                return None
            first_lanes.append(a.table_lane)
            second_lanes.append(b.table_lane)
        value, key = first_term.table, (first_term.table, *first_lanes, *second_lanes)
        paired = first_lanes == second_lanes or inference.memoize(
            key, lambda: _are_lanes_equal(value, first_lanes, second_lanes, inference)
        )
        return RotaryTable(value, tuple(first_lanes), first_term.sign) if paired else None

    pairs = list(zip(output_pairs, input_pairs, strict=True))
    cos = match_table([(find_term(i, a), find_term(j, b)) for (i, j), (a, b) in pairs], 1)
    sin = cos and match_table([(find_term(j, a), find_term(i, b)) for (i, j), (a, b) in pairs], -1)
    return (cos, sin) if cos and sin else None


def _are_lanes_equal(table: ir.Value, first_lanes: list[int], second_lanes: list[int], inference: Inference) -> bool:
    elements = Elements.get_shared(inference)
    row = elements.make_index_variables(inference.get_shape(table)[:-1])

    @cache
    def are_equivalent(a: Expr, b: Expr) -> bool:
        if not isinstance(a, Call) or not isinstance(b, Call) or a is b:
            return _is_same_leaf(a, b)
        is_same_call = (a.op, a.dtype, len(a.operands)) == (b.op, b.dtype, len(b.operands))
        return is_same_call and all(map(are_equivalent, a.operands, b.operands, strict=True))

    return all(
        are_equivalent(elements.get_element(table, (*row, a)), elements.get_element(table, (*row, b)))
        for a, b in zip(first_lanes, second_lanes, strict=True)
    )


def _is_same_leaf(a: Expr, b: Expr) -> bool:
    if isinstance(a, Load) and isinstance(b, Load) and a.value is b.value and a.index[:-1] == b.index[:-1] and a != b:
        array, i, j = get_constant(a.value), a.index[-1], b.index[-1]
        if array is not None and isinstance(i, int) and isinstance(j, int):
            return np.array_equal(array[..., i], array[..., j])
    return type(a) is type(b) and bool(a == b)


def _find_head_axis(leading: Shape, tables: tuple[RotaryTable, RotaryTable], inference: Inference) -> int | None:
    shape, (cos, sin) = (*leading, 1), (inference.get_shape(table.value) for table in tables)
    if cos != sin or not 0 < len(cos) <= len(shape):
        return None
    table_shape = (1,) * (len(shape) - len(cos)) + cos
    broadcast_axes = [axis for axis in (1, 2) if table_shape[axis] == 1 and isinstance(shape[axis], int)]
    return min(broadcast_axes, key=lambda axis: shape[axis] == 1, default=None)

"""Guards: nodes that fail at run time on inputs that violate an assumption, and whose names state it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, chain

import numpy as np
import onnx_ir as ir

from onnxweld.analysis.assumptions import (
    Assumption,
    BinaryMask,
    GuardedAssumption,
    InputAxis,
    PooledTokenSeesKey,
    Size,
    SizeCondition,
    find_input_axes,
    have_same_addends,
    substitute_axes,
)
from onnxweld.analysis.signature import State
from onnxweld.graph.nodes import BOOL, F16, F32, FLOAT_DTYPES, GUARD_PREFIX, INT32, INT64, get_input, get_op_name
from onnxweld.ops import GQA, MHA, PROJECTING_ATTENTION, get_definition, get_operand, require_operand
from onnxweld.rewrite.builder import SLICE_END, Builder
from onnxweld.rewrite.rule import Patch, rebuild_node, rule
from onnxweld.transforms.lower.lengths import find_length_source_mask

_ARITHMETIC = {"+": "Add", "*": "Mul", "floor": "Div", "quotient": "Div"}


def guard_assumptions(assumptions: Iterable[Assumption], builder: Builder) -> None:
    """Insert a guard for each of `assumptions`. This runs last, because clean-up would fold the guards away."""
    if builder.spec.target.graph_capture:
        return  # a captured graph is replayed on the device, where nothing can fail
    builder.snapshot_nodes()
    inputs = {str(value.name): value for value in builder.model.graph.inputs}
    for graph in builder.model.graphs():
        guarded = [x for x in assumptions if isinstance(x, GuardedAssumption) and x.scope == graph.name]
        guarded = [x for x in guarded if _should_guard(x, builder)]
        if not guarded or (anchor := _find_guard_anchor(graph, inputs.values(), builder)) is None:
            continue
        anchor_uses = [use for use in anchor.uses() if use.node.graph is graph and get_op_name(use.node) != "Shape"]
        builder.set_insertion_point(graph[0])
        guarded_value = anchor
        cache_conditions = [x for x in guarded if isinstance(x, SizeCondition) and x.involves_later_cache]
        other_assumptions = [x for x in guarded if x not in cache_conditions]
        if cache_conditions:
            violations = _emit_cache_violation_count(cache_conditions, other_assumptions, inputs, builder)
            guarded_value = emit_guard(guarded_value, violations, cache_conditions[0].text, builder)
        for assumption in other_assumptions:
            guarded_value = emit_guard(
                guarded_value, _emit_violation_count(assumption, inputs, builder), assumption.text, builder
            )
        for node, index in anchor_uses:
            node.replace_input_with(index, guarded_value)
    builder.sort_and_remove_dead_values()


def _should_guard(assumption: GuardedAssumption, builder: Builder) -> bool:
    if not isinstance(assumption, SizeCondition):
        return True
    # With right padding a cache may be a buffer of any length, with a mask of the same width.
    is_buffer = builder.spec.interface.padding == "right" and bool(builder.signature.carried)
    involves_tokens = any(axis.axis for side in (assumption.left, assumption.right) for axis in find_input_axes(side))
    return not (is_buffer and (involves_tokens or assumption.involves_later_cache))


@rule("padding-guard", [GQA, MHA, PROJECTING_ATTENTION])
def guard_right_padding(node: ir.Node, builder: Builder) -> Patch | None:
    mask = find_length_source_mask(node)
    if mask is None or builder.spec.interface.padding != "right" or builder.spec.target.graph_capture:
        return None
    if any(get_op_name(consumer) == "Slice" for consumer in mask.consumers()):
        return None  # it is guarded already
    violation_count = builder.cast(_emit_padding_violation_count(node, mask, builder), INT64)
    guarded_query = emit_guard(get_input(node), violation_count, "a mask that is padded on the right", builder)
    return rebuild_node(node, builder, **{get_definition(node).operands[0]: guarded_query})


def emit_guard(x: ir.Value, violation_count: ir.Value, requirement: str, builder: Builder) -> ir.Value:
    """Return `x` times a 1 whose computation fails unless `violation_count`, one non-negative int64, is 0.

    A Reshape fails on every provider, since shapes are checked on the host. An out-of-range Gather would not.
    """
    one = builder.op(
        "Reshape",
        builder.emit_typed_constant(np.ones(1), builder.inference.get_dtype(x)),
        builder.op("Add", violation_count, [1]),
    )
    guard = one.producer()
    assert guard is not None
    guard.name = builder.make_unique_name(GUARD_PREFIX + requirement)
    return builder.op("Mul", x, one)


def _find_guard_anchor(graph: ir.Graph, inputs: Iterable[ir.Value], builder: Builder) -> ir.Value | None:
    """Return the smallest numeric input whose elements `graph` reads, or else the first such value that it computes."""

    def is_candidate(value: ir.Value) -> bool:
        info = builder.model_inference.get_value_info(value)
        is_read_in_graph = any(node.graph is graph and get_op_name(node) != "Shape" for node in value.consumers())
        return is_read_in_graph and bool(info.shape) and info.dtype in (INT32, INT64, F16, F32, ir.DataType.DOUBLE)

    candidate_inputs = sorted(
        filter(is_candidate, inputs), key=lambda value: (value.dtype in FLOAT_DTYPES, len(value.shape or ()))
    )
    return next(
        chain(candidate_inputs, filter(is_candidate, (value for node in graph for value in node.outputs))), None
    )


def _emit_violation_count(assumption: GuardedAssumption, inputs: Mapping[str, ir.Value], builder: Builder) -> ir.Value:
    op = builder.op
    if isinstance(assumption, BinaryMask):
        mask = builder.cast(inputs[assumption.input], INT64)
        return builder.reduce("ReduceSum", op("Sub", op("Mul", mask, mask), mask))
    if isinstance(assumption, PooledTokenSeesKey):
        # Without Identity the builder would reuse nodes of the model, which are about to depend on this guard.
        ids, mask = (op("Identity", inputs[name]) for name in (assumption.ids, assumption.mask))
        is_token = op("Not", op("Equal", builder.cast(ids, INT64), assumption.pad_id))
        counts = op("CumSum", builder.cast(is_token, INT32), 1)  # first reaches its total at the last such token
        first_real_indices = op("ArgMax", builder.cast(builder.cast(mask, BOOL), INT32), axis=1)
        is_left_padding = op("Less", op("ArgMax", counts, axis=1), first_real_indices)
        return builder.reduce("ReduceSum", builder.cast(is_left_padding, INT64))
    excess = op("Sub", *(_emit_size(size, inputs, builder) for size in (assumption.left, assumption.right)))
    return op("Abs", excess) if assumption.relation == "==" else op("Add", excess, op("Abs", excess))


def _emit_cache_violation_count(
    conditions: Sequence[SizeCondition],
    guarded_elsewhere: Sequence[Assumption],
    inputs: Mapping[str, ir.Value],
    builder: Builder,
) -> ir.Value:
    """Check the `conditions` of all layers at once, at the cost of one Shape node for each cache.

    Once equal axes are substituted, the other conditions of a later layer repeat those of the first.
    """
    axis_pairs = [pair for condition in conditions if (pair := condition.get_equal_axes())]
    input_indices = {name: index for index, name in enumerate(inputs)}
    ordered_pairs = (sorted(pair, key=lambda axis: input_indices[axis.input]) for pair in axis_pairs)
    replacements = {later: earlier for earlier, later in ordered_pairs}
    checked = {(x.left, x.relation, x.right) for x in guarded_elsewhere if isinstance(x, SizeCondition)}
    counts = [_emit_axis_differences(axis_pairs, inputs, builder)] if axis_pairs else []
    for condition in (x for x in conditions if not x.get_equal_axes()):
        left, right = (substitute_axes(side, replacements) for side in (condition.left, condition.right))
        if not have_same_addends(left, right) and (left, condition.relation, right) not in checked:
            checked.add((left, condition.relation, right))
            counts.append(_emit_violation_count(replace(condition, left=left, right=right), inputs, builder))
    return builder.reduce("ReduceSum", builder.concat(counts or [builder.emit_constant([0])], 0))


def _emit_axis_differences(
    axis_pairs: Sequence[tuple[InputAxis, InputAxis]], inputs: Mapping[str, ir.Value], builder: Builder
) -> ir.Value:
    names = list(dict.fromkeys(axis.input for pair in axis_pairs for axis in pair))
    ranks = (builder.model_inference.get_rank(inputs[name]) for name in names)
    offsets = dict(zip(names, accumulate(ranks, initial=0), strict=False))
    sizes = builder.concat([builder.op("Shape", inputs[name]) for name in names], 0)
    left, right = (
        builder.op("Gather", sizes, [offsets[axis.input] + axis.axis for axis in side])
        for side in zip(*axis_pairs, strict=True)
    )
    return builder.op("Abs", builder.op("Sub", left, right))


def _emit_size(size: Size, inputs: Mapping[str, ir.Value], builder: Builder) -> ir.Value:
    """Emit `size` from the Shape of the inputs, without using any inferred or assumed equality."""
    if isinstance(size, int):
        return builder.emit_constant([size])
    if isinstance(size, InputAxis):
        return builder.emit_dim_size(inputs[size.input], size.axis)
    left, right = (_emit_size(side, inputs, builder) for side in (size.left, size.right))
    if size.function in _ARITHMETIC:
        return builder.op(_ARITHMETIC[size.function], left, right)
    if builder.opset >= 12:
        return builder.op("Min" if size.function == "min" else "Max", left, right)
    return builder.op(
        "Where", builder.op("Less", left, right), *((left, right) if size.function == "min" else (right, left))
    )


def _emit_padding_violation_count(node: ir.Node, mask: ir.Value, builder: Builder) -> ir.Value:
    op, new_tokens = builder.op, builder.inference.get_shape(get_input(node))[1]
    new_columns = op(
        "Slice", mask, builder.emit_shape([-new_tokens]) if get_op_name(node) == GQA else [0], [SLICE_END], [1]
    )
    starts_with_padding = op("Sub", np.int32(1), builder.slice(mask, 1, 0, 1))
    real_after_padding = op("Sub", builder.slice(new_columns, 1, 1), builder.slice(new_columns, 1, 0, -1))
    violation_count = builder.reduce("ReduceMax", builder.concat([starts_with_padding, real_after_padding], 1))
    if builder.signature.get_inputs_by_role(State):  # recurrent layers read the last columns as the new tokens
        violation_count = op("Add", violation_count, op("Sub", np.int32(1), builder.reduce("ReduceMax", new_columns)))
    if get_op_name(node) == GQA and (past := get_operand(node, "past_key")) and not builder.spec.target.genai:
        # New tokens are written at the counted length, so those of the longest row must not be padding.
        past_length, max_length = builder.inference.get_shape(past)[2], require_operand(node, "total_sequence_length")
        old_length, new_length = (
            builder.cast(builder.emit_size(n), INT32) for n in (past_length, past_length + new_tokens)
        )
        has_padded_new_tokens = op("And", op("Less", old_length, max_length), op("Less", max_length, new_length))
        violation_count = op("Add", violation_count, builder.cast(has_padded_new_tokens, INT32))
    return violation_count

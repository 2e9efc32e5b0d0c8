"""Recognizes the operators that transform attention scores between the two MatMul nodes."""

from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxweld.algebra.dims import Shape
from onnxweld.analysis.inference import Inference
from onnxweld.analysis.shape_rules import get_slice_ranges, is_last_axis_reduction
from onnxweld.analysis.views import match_scaling
from onnxweld.graph.interpreter import RESHAPE_OPS
from onnxweld.graph.nodes import (
    FLOAT_DTYPES,
    describe_node,
    get_attribute,
    get_input,
    get_input_permutations,
    get_op_name,
    get_producer,
    get_scalar,
    get_sole_consumer,
)
from onnxweld.graph.refusal import RefusalError
from onnxweld.ops import require_operand

MAX_DEPTH = 24
MASKING_FILL = -1e4  # a score that is replaced by this or less counts as masked
_EXPECTED = "a product of queries and keys, then only scales, a softcap, biases and masks"


@dataclass(frozen=True)
class Term:
    """A tensor that is broadcast against the scores: an addend or, with `keep_if`, a condition."""

    value: ir.Value
    stage: Shape  # the shape of the scores where the term is applied
    weight: float = 1.0  # the factor of an addend, or the fill of a condition
    keep_if: bool | None = None


@dataclass(frozen=True)
class Scores:
    """softcap * tanh(scale * gain * product / softcap), and then the terms in order."""

    product: ir.Node
    transposed: bool = False  # the product is keys by queries
    scale: float = 1.0
    gain: Term | None = None  # a factor that is not a constant scalar, but is equal for all keys
    softcap: float = 0.0
    terms: tuple[Term, ...] = ()
    clamped: bool = False  # infinite scores are made finite
    shifted: bool = False  # each row's maximum is subtracted, which Softmax does itself
    stages: tuple[Shape, ...] = ()
    sinks: ir.Value | None = None  # a last column of logits, which belong to no key


@dataclass(frozen=True)
class Weighting:
    """The product of the probabilities with the values."""

    product: ir.Node
    transposed: bool  # values by probabilities
    zeroes_nan: bool  # a row whose scores are all -inf is set to zero
    zeroed_where: ir.Value | None  # a condition that both masks scores and zeroes their probabilities


def read_scores(value: ir.Value, inference: Inference, depth: int = MAX_DEPTH) -> Scores:
    """Recognize the scores by walking back from `value`, the input of a Softmax."""
    node, shape = value.producer(), inference.get_shape(value)
    if node is None or not depth or len(shape) < 2:
        raise RefusalError(value, _EXPECTED, "no such product")
    if get_op_name(node) == "MatMul":
        if any(x.const_value is not None for x in (get_input(node, 0), get_input(node, 1))):
            raise RefusalError(node, "a product of two activations", "a product with weights")
        return Scores(node, stages=(shape,))
    scores = _read_step(node, shape, inference, depth - 1)
    if scores.sinks:
        return scores
    if scores.stages and get_op_name(node) not in RESHAPE_OPS:
        inference.shape_env.assume_equal_cache_lengths(shape[-1:])
        # Assume that a mask is broadcast to the queries and keys, and never the reverse.
        for previous_size, size in zip(scores.stages[-1][:0:-1], shape[::-1], strict=False):
            inference.shape_env.assume_not_broadcast(previous_size, size)
    return replace(scores, stages=(*scores.stages, shape))


def _read_step(node: ir.Node, shape: Shape, inference: Inference, depth: int) -> Scores:
    def read_operand(x: ir.Value, *other_consumers: ir.Node) -> Scores:
        if x.is_graph_output() or set(x.consumers()) - {node, *other_consumers}:
            raise RefusalError(x, "scores that only attention reads", "another consumer")
        scores = read_scores(x, inference, depth)
        if scores.sinks and not other_consumers and get_op_name(node) != "Cast":
            raise RefusalError(node, "sinks that are concatenated directly before the Softmax", node.op_type)
        return scores

    def read_either_operand() -> tuple[Scores, ir.Value]:
        # Try the operand with the full shape first, and report its refusal if both fail.
        (first, first_other), (second, second_other) = sorted(
            get_input_permutations(node), key=lambda order: inference.get_shape(order[0]) != shape
        )
        if first is first_other:
            raise RefusalError(node, _EXPECTED, f"{node.op_type} of a value with itself")
        try:
            return read_operand(first), first_other
        except RefusalError as refusal:
            try:
                return read_operand(second), second_other
            except RefusalError:
                raise refusal from None

    def require_unmasked(scores: Scores) -> Scores:
        if scores.terms or scores.softcap or scores.shifted or scores.clamped:
            raise RefusalError(
                node, f"{node.op_type} before any mask or softcap", f"{node.op_type} after a mask or softcap"
            )
        return scores

    name = get_op_name(node)
    if (scaled := match_scaling(node)) and scaled[1]:
        scores, factor = read_operand(scaled[0]), scaled[1]
        if scores.clamped:
            raise RefusalError(node, "a scale before the scores are clamped", "a scale after the clamp")
        terms = tuple(replace(term, weight=term.weight * factor) for term in scores.terms)
        return replace(scores, scale=scores.scale * factor, softcap=scores.softcap * abs(factor), terms=terms)
    match name:
        case "Cast" if inference.get_dtype(get_input(node)) in FLOAT_DTYPES:
            return read_operand(get_input(node))
        case _ if (
            name in RESHAPE_OPS
            and (scores := read_operand(get_input(node)))
            and inference.get_shape(get_input(node))[-1:] == shape[-1:]
        ):
            return scores
        case "Transpose" if (
            _swaps_last_axes(node, len(shape)) and not (scores := require_unmasked(read_operand(get_input(node)))).gain
        ):
            if scores.stages[0] == scores.stages[-1]:
                return replace(scores, transposed=not scores.transposed, stages=())
        case "Tanh":
            return replace(require_unmasked(read_operand(get_input(node))), softcap=1.0)
        case "Mul":
            scores, factor_value = read_either_operand()
            if require_unmasked(scores).gain is None and inference.get_shape(factor_value)[-1:] in ((), (1,)):
                return replace(scores, gain=Term(factor_value, (*shape[:-1], 1)))
        case "Add":
            scores, addend = read_either_operand()
            return replace(scores, terms=(*scores.terms, Term(addend, shape)))
        case "Sub":
            row_maximum = get_producer(get_input(node, 1), "ReduceMax")
            if (
                row_maximum
                and get_input(row_maximum) is get_input(node)
                and is_last_axis_reduction(row_maximum, len(shape))
            ):
                return replace(read_operand(get_input(node), row_maximum), shifted=True)
            scores = read_operand(get_input(node))
            return replace(scores, terms=(*scores.terms, Term(get_input(node, 1), shape, -1.0)))
        case "Where" if selected := split_selection(node, shape):
            scores = read_operand(selected[0])
            return replace(scores, terms=(*scores.terms, selected[1]))
        case "Concat" if len(node.inputs) == 2 and get_attribute(node, "axis") in (-1, len(shape) - 1):
            if inference.get_shape(get_input(node, 1))[-1] == 1:
                return replace(read_operand(get_input(node)), sinks=get_input(node, 1))
        case "Max" if len(node.inputs) == 2:
            scores, floor = read_either_operand()
            if (get_scalar(floor) or 0) <= MASKING_FILL:
                return replace(scores, clamped=True)
    raise RefusalError(node, _EXPECTED, node.op_type)


def split_selection(node: ir.Node, stage: Shape) -> tuple[ir.Value, Term] | None:
    """Return the data operand and the condition of a Where `node` that fills in a negative constant."""
    for data_name, fill_name in (("X", "Y"), ("Y", "X")):
        if (fill := get_scalar(require_operand(node, fill_name))) is not None and fill < 0:
            return require_operand(node, data_name), Term(get_input(node), stage, fill, keep_if=data_name == "X")
    return None


def read_weighting(softmax: ir.Node, scores: Scores, inference: Inference) -> Weighting:
    """Recognize the product with the values by walking forward from `softmax`."""
    value, transposed, zeroes_nan, zeroed_where = softmax.outputs[0], False, False, None
    if scores.sinks:
        value = _skip_sink_slice(value, inference)
    for _ in range(MAX_DEPTH):
        if guard := _find_zeroing_where(value, scores):
            if get_producer(get_input(guard), "IsNaN"):
                zeroes_nan = True
            else:
                zeroed_where = get_input(guard)
            value = guard.outputs[0]
            continue
        node = get_sole_consumer(value)
        if node is None:
            consumer_names = (
                "a graph output" if value.is_graph_output() else ", ".join(map(describe_node, value.consumers()))
            )
            raise RefusalError(value, "probabilities that only the product with the values reads", consumer_names)
        inference.refresh_node(node)
        name, result = get_op_name(node), node.outputs[0]
        if name == "MatMul" and get_input(node, int(transposed)) is value is not get_input(node, int(not transposed)):
            return Weighting(node, transposed, zeroes_nan, zeroed_where)
        if name == "Transpose" and _swaps_last_axes(node, inference.get_rank(value)):
            transposed = not transposed
        elif not (name == "Cast" and inference.get_dtype(result) in FLOAT_DTYPES) and not (
            name in RESHAPE_OPS
            and inference.get_shape(result)[-1 - transposed :] == inference.get_shape(value)[-1 - transposed :]
        ):
            raise RefusalError(node, "a product of the probabilities with the values", node.op_type)
        value = result
    raise RefusalError(softmax, "a product of the probabilities with the values", f"no MatMul within {MAX_DEPTH} nodes")


def _skip_sink_slice(probabilities: ir.Value, inference: Inference) -> ir.Value:
    while cast := get_sole_consumer(probabilities, "Cast"):
        probabilities = cast.outputs[0]
    shape, slice_node = inference.get_shape(probabilities), get_sole_consumer(probabilities, "Slice")
    if slice_node:
        inference.refresh_node(slice_node)
        if get_slice_ranges(slice_node, inference) == {len(shape) - 1: (0, shape[-1] - 1, 1)}:
            return slice_node.outputs[0]
    raise RefusalError(probabilities, "a Slice that drops the sinks' probabilities", "another consumer")


def _find_zeroing_where(probabilities: ir.Value, scores: Scores) -> ir.Node | None:
    """Return a Where that zeroes NaN or masked `probabilities`. It affects only fully masked rows."""
    consumers = probabilities.consumers()
    for node in (node for node in consumers if get_op_name(node) == "Where"):
        keep_if = require_operand(node, "X") is probabilities
        if get_scalar(require_operand(node, "Y" if keep_if else "X")) == 0 and probabilities is not get_input(node):
            nan_test = None if keep_if else get_producer(get_input(node), "IsNaN")
            is_nan_condition = (
                nan_test is not None
                and get_input(nan_test) is probabilities
                and get_sole_consumer(get_input(node)) is node
            )
            is_mask_condition = any(term.value is get_input(node) and term.keep_if is keep_if for term in scores.terms)
            if (
                (is_nan_condition or is_mask_condition)
                and len(consumers) == 1 + is_nan_condition
                and not probabilities.is_graph_output()
            ):
                return node
    return None


def _swaps_last_axes(node: ir.Node, rank: int) -> bool:
    return list(get_attribute(node, "perm", range(rank)[::-1])) == [*range(rank - 2), rank - 1, rank - 2]

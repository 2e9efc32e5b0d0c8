"""Recognizes a mixture of experts, starting from its final sum.

Models gather each token's weights, or run all experts on all tokens, or loop over the experts and the tokens of each.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxweld.algebra.dims import Dim, divide_exactly, multiply_dims
from onnxweld.algebra.layout import Layout
from onnxweld.analysis.inference import Inference
from onnxweld.analysis.signature.padding import get_uniform_value
from onnxweld.analysis.views import View, is_contiguous_view, strip_reshapes, trace_view
from onnxweld.graph.nodes import (
    get_attribute,
    get_input,
    get_input_permutations,
    get_inputs,
    get_op_name,
    get_producer,
    get_sole_consumer,
)
from onnxweld.graph.refusal import RefusalError
from onnxweld.ops import get_integers
from onnxweld.transforms.recognize.feed_forward import FeedForward, Linear, read_feed_forward, read_linear
from onnxweld.transforms.recognize.routing import (
    Assignment,
    Routing,
    read_assigned_weights,
    read_assignment,
    read_expert_weight,
    read_routing,
    read_routing_table,
)

_SCATTERS = ("ScatterElements", "ScatterND")


@dataclass(frozen=True)
class Mixture:
    """`result` is the sum of `other_addends` and, for each token, of its selected experts' weighted outputs."""

    result: ir.Value
    tokens: View  # [tokens, width]
    routing: Routing
    experts: tuple[FeedForward, ...]  # in index order; one entry may hold the stacked weights of all
    other_addends: tuple[ir.Value, ...] = ()

    @property
    def expert_count(self) -> int:
        return sum(expert.down_projection.expert_count for expert in self.experts)


@dataclass(frozen=True)
class _ExpertTerm:
    """The addend that one expert contributes."""

    expert_index: int
    tokens: View
    routing: Routing
    expert: FeedForward


def recognize_mixture(node: ir.Node, inference: Inference) -> Mixture | None:
    """Return the mixture that ends in `node`, or None. Raise `RefusalError` only for an unsupported mixture."""
    if get_op_name(node) == "ReduceSum":
        return _read_reduction(node, inference)
    consumer = get_sole_consumer(node.outputs[0], "Add", *_SCATTERS)
    return (
        None
        if consumer and (get_op_name(consumer) == "Add" or get_input(consumer) is node.outputs[0])
        else _read_sum(node, inference)
    )


def _read_reduction(node: ir.Node, inference: Inference) -> Mixture | None:
    shape, axes = inference.get_shape(get_input(node)), get_integers(node, "axes")
    if not axes or len(axes) > 1 or len(shape) < 3:
        return None
    axis = axes[0] % len(shape)
    for down_projection, row_weights in _iter_weighted_products(get_input(node), inference):
        if (
            down_projection.expert_indices
            and axis == len(shape) - 2
            and (routing := read_routing(down_projection.expert_indices, row_weights, inference))
        ):
            expert = read_feed_forward(down_projection, inference)
            if inference.get_shape(routing.selected_experts)[-1] != shape[axis]:
                raise RefusalError(node, "a sum over each token's experts", "another sum")
            return Mixture(node.outputs[0], _remove_token_repeats(expert, 1, shape[axis]), routing, (expert,))
        table = trace_view(row_weights, inference)
        routing = read_routing_table(table.source, inference)
        if routing and not down_projection.expert_indices and axis == 0 and shape[0] == down_projection.expert_count:
            token_count = multiply_dims(shape[1:-1])
            expert_major_layout = Layout.from_shape([token_count, down_projection.expert_count]).transpose([1, 0])
            if (table.layout.factors, inference.get_shape(table.source)[-1]) == (
                expert_major_layout.factors,
                down_projection.expert_count,
            ):
                expert = read_feed_forward(down_projection, inference)
                return Mixture(
                    node.outputs[0], _remove_token_repeats(expert, 0, down_projection.expert_count), routing, (expert,)
                )
    return None


def _remove_token_repeats(expert: FeedForward, axis: int, repeat_count: Dim) -> View:
    """Return the tokens that the rows of `expert` repeat `repeat_count` times, tiled (`axis` 0) or interleaved (1)."""
    rows, width = expert.rows, expert.input_projections[0].in_features
    token_count = divide_exactly(multiply_dims(rows.shape), repeat_count * width)
    if token_count is not None:
        axes = list(
            rows.reshape([token_count, repeat_count, width] if axis else [repeat_count, token_count, width]).layout.axes
        )
        if all(factor.stride == 0 for factor in axes.pop(axis)):
            return replace(rows, layout=replace(rows.layout, axes=tuple(axes)))
    raise RefusalError(rows.source, "the same token for each of its experts", "other rows")


def _iter_weighted_products(value: ir.Value, inference: Inference) -> Iterator[tuple[Linear, ir.Value]]:
    """Yield the projection and the weights, if `value` is a projection times one weight for each row."""
    multiplication = get_producer(strip_reshapes(value), "Mul")
    for x, row_weights in get_input_permutations(multiplication) if multiplication else ():
        shape = inference.get_shape(x)
        down_projection = read_linear(x, inference) if inference.get_shape(row_weights) == (*shape[:-1], 1) else None
        if down_projection and shape[-1] == len(down_projection.features) == inference.get_shape(value)[-1]:
            yield down_projection, row_weights


def _read_sum(node: ir.Node, inference: Inference) -> Mixture | None:
    result, terms, other_addends = node.outputs[0], [], []
    pending = [result]
    while pending:
        value = pending.pop()
        is_private = value is result or get_sole_consumer(value)
        producer = (
            value.producer() if is_private and inference.get_shape(value) == inference.get_shape(result) else None
        )
        if producer and get_op_name(producer) == "Add":
            pending += get_inputs(producer)
        elif producer and (
            expert_term := (_read_scattered if get_op_name(producer) in _SCATTERS else _read_dense)(producer, inference)
        ):
            terms.append(expert_term)
            pending += [get_input(producer)] if get_op_name(producer) in _SCATTERS else []
        elif get_uniform_value(value) != 0 or inference.get_shape(value) != inference.get_shape(result):
            other_addends.append(value)
    if not terms:
        return None
    terms.sort(key=lambda expert_term: expert_term.expert_index)
    first_term, top_k = terms[0], terms[0].routing.selected_experts.producer()
    assert top_k is not None
    if [expert_term.expert_index for expert_term in terms] != list(
        range(inference.get_static_size(get_input(top_k), -1))
    ):
        raise RefusalError(node, "a sum with one term for each expert", f"{len(terms)} terms")
    if len({_make_form_key(expert_term) for expert_term in terms}) > 1:
        raise RefusalError(node, "experts of one form, on the same tokens", "several forms")
    return Mixture(
        result,
        first_term.tokens,
        first_term.routing,
        tuple(expert_term.expert for expert_term in terms),
        tuple(other_addends),
    )


def _make_form_key(expert_term: _ExpertTerm) -> Hashable:
    expert = expert_term.expert
    return (
        expert_term.tokens.source,
        expert_term.tokens.layout,
        expert_term.routing,
        expert.nonlinearity,
        expert.down_projection.in_features,
    )


def _read_dense(node: ir.Node, inference: Inference) -> _ExpertTerm | None:
    for down_projection, row_weights in _iter_weighted_products(node.outputs[0], inference):
        if down_projection.expert_count == 1 and (expert_weight := read_expert_weight(row_weights, inference)):
            expert = read_feed_forward(down_projection, inference)
            return _ExpertTerm(expert_weight[1], _flatten_to_rows(expert.rows), expert_weight[0], expert)
    return None


def _read_scattered(node: ir.Node, inference: Inference) -> _ExpertTerm | None:
    """Recognize a scatter that adds an expert's outputs to the rows of its tokens. No token occurs twice."""
    base, indices, updates = get_inputs(node)
    is_addition = get_attribute(node, "reduction", "none") == "add" or (
        get_attribute(node, "reduction", "none") == "none" and get_uniform_value(base) == 0
    )
    if not is_addition or get_attribute(node, "axis", 0) or inference.get_rank(base) != 2:
        return None
    if get_op_name(node) == "ScatterElements":
        expand = get_producer(indices, "Expand")
        if expand is None or inference.get_shape(indices)[1:] != inference.get_shape(base)[1:]:
            return None
        indices = get_input(expand)
    assignment = read_assignment(indices, inference) if inference.get_shape(indices)[1:] == (1,) else None
    for down_projection, row_weights in _iter_weighted_products(updates, inference) if assignment else ():
        assert assignment is not None
        if down_projection.expert_count == 1 and (routing := read_assigned_weights(row_weights, assignment, inference)):
            expert = read_feed_forward(down_projection, inference)
            return _ExpertTerm(
                assignment.expert, _read_gathered_tokens(expert.rows, assignment, inference), routing, expert
            )
    return None


def _read_gathered_tokens(rows: View, assignment: Assignment, inference: Inference) -> View:
    lookup = get_producer(rows.source, "Gather", "GatherND")
    if (
        lookup
        and is_contiguous_view(rows, inference)
        and read_assignment(get_input(lookup, 1), inference) == assignment
    ):
        *leading_shape, _, width = inference.get_shape(get_input(lookup))
        axis = get_attribute(lookup, "axis", 0) % inference.get_rank(get_input(lookup))
        if multiply_dims(leading_shape) == 1 and axis == len(leading_shape) and width == rows.shape[-1]:
            return _flatten_to_rows(trace_view(get_input(lookup), inference))
    raise RefusalError(rows.source, "the tokens that are routed to the expert", "other rows")


def _flatten_to_rows(view: View) -> View:
    return view.reshape([multiply_dims(view.shape[:-1]), view.shape[-1]])

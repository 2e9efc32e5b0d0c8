"""Recognizes the experts and weights that a router selects for each token, in the lookup forms that models use."""

from dataclasses import dataclass

import onnx_ir as ir

from onnxweld.algebra.dims import multiply_dims
from onnxweld.algebra.layout import Factor, Layout
from onnxweld.analysis.formulas import extract_formula, find_arithmetic_operands, make_term
from onnxweld.analysis.inference import Inference
from onnxweld.analysis.signature.padding import get_uniform_value
from onnxweld.analysis.views import match_selection, strip_reshapes, trace_view
from onnxweld.graph.interpreter import RESHAPE_OPS
from onnxweld.graph.nodes import (
    get_attribute,
    get_constant,
    get_constant_tensor,
    get_input,
    get_input_permutations,
    get_inputs,
    get_op_name,
    get_producer,
    get_scalar,
)
from onnxweld.ops import get_integers

_MAX_DEPTH = 12
_NEVER_NEGATIVE = ("Abs", "Exp", "Relu", "Sigmoid", "Softmax", "Softplus", "Sqrt")
_OPS_BEFORE_TOP_K = RESHAPE_OPS | {"Cast", "Sigmoid", "Softmax", "Where"}
_SIGN_PRESERVING = RESHAPE_OPS | {
    "Cast",
    "Expand",
    "Gather",
    "GatherElements",
    "ReduceSum",
    "Slice",
    "TopK",
    "Transpose",
}


@dataclass(frozen=True)
class Routing:
    """The experts that a TopK selects, without duplicates, and their weights. Both are [tokens, k] up to a reshape."""

    selected_experts: ir.Value
    weights: ir.Value


@dataclass(frozen=True)
class Assignment:
    """The NonZero output that lists the tokens routed to one expert, and the top-k slot of each."""

    nonzero_node: ir.Node
    selected_experts: ir.Value
    expert: int
    token_row: int  # the row of the NonZero output that holds tokens; the other holds slots


def read_routing(selected_experts: ir.Value, weights: ir.Value, inference: Inference) -> Routing | None:
    selected_experts, weights = strip_reshapes(selected_experts), strip_reshapes(weights)
    top_k = get_producer(selected_experts, "TopK")
    if (
        top_k is None
        or selected_experts.index() != 1
        or get_attribute(top_k, "axis", -1) not in (-1, inference.get_rank(selected_experts) - 1)
    ):
        return None
    return (
        Routing(selected_experts, weights)
        if multiply_dims(inference.get_shape(weights)) == multiply_dims(inference.get_shape(selected_experts))
        else None
    )


def is_in_router(softmax: ir.Node) -> bool:
    """Return whether `softmax` computes the scores of a TopK or the weights of its selection."""

    def is_top_k_output(value: ir.Value) -> bool:
        node = get_producer(value, "Cast", *RESHAPE_OPS)
        return is_top_k_output(get_input(node)) if node else get_producer(value, "TopK") is not None

    feeds_matmul = any(get_op_name(node) == "MatMul" for node in softmax.outputs[0].consumers())
    return not feeds_matmul and (is_top_k_output(get_input(softmax)) or feeds_router(softmax.outputs[0]))


def feeds_router(scores: ir.Value, depth: int = _MAX_DEPTH) -> bool:
    """Return whether `scores` reach a TopK whose indices the model uses, with no MatMul in between."""
    for node in scores.consumers():
        if get_op_name(node) == "TopK" and node.outputs[1].uses():
            return True
        is_intermediate = get_op_name(node) in _OPS_BEFORE_TOP_K or (
            get_op_name(node) == "Add" and any(map(get_constant_tensor, get_inputs(node)))
        )
        if depth and is_intermediate and feeds_router(node.outputs[0], depth - 1):
            return True
    return False


def is_never_negative(value: ir.Value, depth: int = _MAX_DEPTH) -> bool:
    node = value.producer()
    if node is None or not depth:
        return (array := get_constant(value)) is not None and bool((array >= 0).all())
    if get_op_name(node) in _SIGN_PRESERVING:
        return is_never_negative(get_input(node), depth - 1)
    if get_op_name(node) in ("Add", "Clip", "Div", "Max", "Mul"):
        return all(is_never_negative(x, depth - 1) for x in get_inputs(node))
    return get_op_name(node) in _NEVER_NEGATIVE


def read_routing_table(value: ir.Value, inference: Inference) -> Routing | None:
    """Recognize a [tokens, experts] `value` that holds each token's weights at its selected experts, and else zeros."""
    node = get_producer(value, "ScatterElements", "ReduceSum")
    if node is None:
        return None
    if get_op_name(node) == "ScatterElements":
        base, selected_experts, weights = get_inputs(node)
        is_expert_axis = get_attribute(node, "axis", 0) in (-1, inference.get_rank(base) - 1)
        covers_all_tokens = inference.get_shape(selected_experts)[:-1] == inference.get_shape(base)[:-1]
        writes_into_zeros = get_attribute(node, "reduction", "none") in ("none", "add") and get_uniform_value(base) == 0
        is_match = (
            is_expert_axis
            and covers_all_tokens
            and writes_into_zeros
            and _preserves_slot_axis(selected_experts, inference)
        )
        return read_routing(selected_experts, weights, inference) if is_match else None
    multiplication, rank = get_producer(get_input(node), "Mul"), inference.get_rank(get_input(node))
    for flags, weights in (
        get_input_permutations(multiplication)
        if multiplication and get_integers(node, "axes") in ([-2], [rank - 2])
        else ()
    ):
        hot_indices = _find_one_hot_indices(_strip_casts(flags), inference)
        if hot_indices and inference.get_shape(weights) == (*inference.get_shape(flags)[:-1], 1):
            return read_routing(hot_indices, weights, inference)
    return None


def read_expert_weight(value: ir.Value, inference: Inference) -> tuple[Routing, int] | None:
    """Recognize a `value` that holds each token's weight for one expert. Return the routing and the expert's index."""
    view = trace_view(value, inference)
    if routing := read_routing_table(view.source, inference):
        *tokens, experts = inference.get_shape(view.source)
        is_column = view.layout.factors == (Factor(multiply_dims(tokens), experts),)
        return (routing, view.layout.offset) if is_column and isinstance(view.layout.offset, int) else None
    reduction = get_producer(strip_reshapes(value), "ReduceSum")
    multiplication = reduction and get_producer(get_input(reduction), "Mul")
    if (
        not reduction
        or not multiplication
        or get_integers(reduction, "axes") not in ([-1], [inference.get_rank(get_input(reduction)) - 1])
    ):
        return None
    for flags, weights in get_input_permutations(multiplication):
        match _read_flags(flags, inference):
            case (selected_experts, expert, False) if inference.get_shape(flags) == inference.get_shape(weights):
                routing = read_routing(selected_experts, weights, inference)
                return (routing, expert) if routing else None
    return None


def read_assignment(tokens: ir.Value, inference: Inference) -> Assignment | None:
    """Recognize the assignment from `tokens`, the indices of an expert's tokens."""
    nonzero_row = _find_nonzero_row(tokens, inference)
    flags = (
        nonzero_row
        and inference.get_rank(get_input(nonzero_row[0])) == 2
        and _read_flags(get_input(nonzero_row[0]), inference)
    )
    if not nonzero_row or not flags or nonzero_row[1] != int(flags[2]):
        return None
    return Assignment(nonzero_row[0], flags[0], flags[1], nonzero_row[1])


def read_assigned_weights(value: ir.Value, assignment: Assignment, inference: Inference) -> Routing | None:
    """Recognize a `value` that holds the router's weight for each token of `assignment`."""
    lookup = get_producer(strip_reshapes(value), "Gather", "GatherND")
    if lookup is None or get_attribute(lookup, "axis", 0) or get_attribute(lookup, "batch_dims", 0):
        return None
    token, slot = ((assignment.nonzero_node, row) for row in (assignment.token_row, 1 - assignment.token_row))
    indices, slot_count = get_input(lookup, 1), inference.get_static_size(assignment.selected_experts, -1)
    if get_op_name(lookup) == "Gather":
        rows = {x: row for x in find_arithmetic_operands(indices) if (row := _find_nonzero_row(x, inference))}
        formula = extract_formula(indices, rows) or {}
        coefficients = {
            rows.get(x): factor for key, factor in formula.items() for x, power in key if key == make_term((x, 1))
        }
        is_flat = multiply_dims(inference.get_shape(get_input(lookup))[1:]) == 1
        is_match = is_flat and len(formula) == 2 and coefficients == {token: slot_count, slot: 1}
    else:
        pairs = get_producer(indices, "Concat")
        parts = (
            [_find_nonzero_row(x, inference) for x in get_inputs(pairs)]
            if pairs and inference.get_shape(indices)[-1] == 2
            else []
        )
        is_match = parts == [token, slot] and inference.get_shape(get_input(lookup))[1:] in (
            (slot_count,),
            (slot_count, 1),
        )
    return read_routing(assignment.selected_experts, get_input(lookup), inference) if is_match else None


def _read_flags(value: ir.Value, inference: Inference) -> tuple[ir.Value, int, bool] | None:
    """Recognize the test `selected_experts == expert`. Return both, and whether the layout is slot-major."""
    view = trace_view(_strip_casts(value), inference)
    source, expert = _strip_casts(view.source), view.layout.offset
    if selected_experts := _find_one_hot_indices(source, inference):
        step = inference.get_static_size(source, -1)
    elif (
        (equal_node := get_producer(source, "Equal"))
        and (compared_index := get_scalar(get_input(equal_node, 1))) is not None
        and expert == 0
    ):
        selected_experts, expert, step = get_input(equal_node), int(compared_index), 1
    else:
        return None
    *leading, slot_count = inference.get_shape(selected_experts)
    token_major = Layout.from_shape([multiply_dims(leading), slot_count, step]).select(2, 0, 1)
    token_major = token_major and token_major.reshape([multiply_dims(leading), slot_count])
    if token_major is None or not isinstance(expert, int) or not _preserves_slot_axis(selected_experts, inference):
        return None
    if view.layout.factors == token_major.factors and view.shape[-1] == slot_count:
        return selected_experts, expert, False
    slot_major = token_major.transpose([1, 0])
    return (
        (selected_experts, expert, True)
        if (view.layout.factors, view.shape) == (slot_major.factors, slot_major.shape)
        else None
    )


def _find_one_hot_indices(value: ir.Value, inference: Inference) -> ir.Value | None:
    node = get_producer(value, "OneHot", "Equal")
    if node is None:
        return None
    if get_op_name(node) == "OneHot":
        values = get_constant(get_input(node, 2))
        is_binary = values is not None and values.tolist() == [0, 1]
        return (
            get_input(node)
            if is_binary and get_attribute(node, "axis", -1) in (-1, inference.get_rank(value) - 1)
            else None
        )
    expert_indices, selected_experts = get_constant(get_input(node, 1)), strip_reshapes(get_input(node))
    is_arange = expert_indices is not None and expert_indices.ravel().tolist() == list(
        range(inference.get_static_size(value, -1))
    )
    return (
        selected_experts
        if is_arange and inference.get_shape(get_input(node)) == (*inference.get_shape(selected_experts), 1)
        else None
    )


def _find_nonzero_row(value: ir.Value, inference: Inference) -> tuple[ir.Node, int] | None:
    value = strip_reshapes(value)
    node = get_producer(value, "Gather", "Slice", "Split")
    if node is None:
        return None
    transpose = get_producer(get_input(node), "Transpose")
    nonzero = get_producer(get_input(transpose or node), "NonZero")
    selected_range = nonzero and match_selection(value, inference)
    return (
        (nonzero, selected_range[1])
        if nonzero
        and selected_range
        and (selected_range[0], selected_range[2] - selected_range[1]) == (int(bool(transpose)), 1)
        else None
    )


def _preserves_slot_axis(selected_experts: ir.Value, inference: Inference) -> bool:
    return inference.get_shape(selected_experts)[-1:] == inference.get_shape(strip_reshapes(selected_experts))[-1:]


def _strip_casts(flags: ir.Value) -> ir.Value:
    """Return `flags` before its Cast nodes, which preserve 0 and 1 in every type."""
    while cast := get_producer(flags, "Cast"):
        flags = get_input(cast)
    return flags

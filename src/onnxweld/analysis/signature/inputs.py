"""Classifies each input by its uses."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxweld.analysis.inference import Inference
from onnxweld.analysis.signature.padding import (
    PaddingEvidence,
    get_uniform_value,
    propagate_lengths,
    propagate_mask_values,
)
from onnxweld.analysis.signature.roles import (
    MIN_TABLE_ROWS,
    Features,
    Ids,
    InputRole,
    Lengths,
    Memory,
    PaddingMask,
    Past,
    Positions,
    Segments,
    State,
    Switch,
)
from onnxweld.analysis.views import MOVEMENT_OPS
from onnxweld.graph.nodes import (
    BOOL,
    FLOAT_DTYPES,
    find_ancestors,
    get_all_inputs,
    get_attribute,
    get_constant_tensor,
    get_dtype_min,
    get_input,
    get_inputs,
    get_op_name,
    get_scalar,
    is_guard,
)
from onnxweld.ops import get_definition, get_operand, get_operand_name, get_results, require_operand

_MAX_TRACED_USES = 400  # per input
_MAX_SEGMENTS = 16
_VALUE_PRESERVING = MOVEMENT_OPS | {"Cast"}
_RANGE_PRESERVING = ("Where", "Clip", "Min", "Max", "Mod", "Abs", "Concat", "Pad")  # valid indices stay valid
# The graph does not distinguish between inputs that index tables, so the conventional names select the role.
_INDEX_ROLES_BY_NAME: dict[str, Callable[[int], InputRole]] = {
    "input_ids": Ids,
    "decoder_input_ids": Ids,
    "position_ids": Positions,
    "cache_position": Positions,
    "token_type_ids": Segments,
    "segment_ids": Segments,
}


@dataclass(frozen=True)
class Use:
    """A consumer of an input, or of a copy of it."""

    node: ir.Node
    index: int
    shift: int = 0  # the sum of the constants added between the input and this use


@dataclass(frozen=True)
class InputClassification:
    """The role of an input, with the attention nodes that it masks."""

    role: InputRole | None
    attention: Sequence[ir.Node] = ()  # the nodes in which the input masks keys


def classify_inputs(inference: Inference) -> dict[ir.Value, InputClassification]:
    uses = {value: list(trace_uses(value)) for value in inference.graph.inputs if value.const_value is None}
    row_counts = {value: _get_table_row_count(value_uses, inference) for value, value_uses in uses.items()}
    max_row_count = max(filter(None, row_counts.values()), default=0)
    classifications = {}
    for value, value_uses in uses.items():
        info = inference.get_value_info(value)
        if info.shape is None or info.dtype in (None, ir.DataType.STRING):
            classifications[value] = InputClassification(None)
        elif info.dtype in FLOAT_DTYPES or any(
            get_operand_name(x.node, x.index) in get_definition(x.node).state for x in value_uses
        ):
            classifications[value] = _classify_float_input(value, value_uses, inference)
        elif row_count := row_counts[value]:
            classifications[value] = _classify_index_input(value, row_count, max_row_count, value_uses, inference)
        else:
            classifications[value] = _classify_integer_input(value, value_uses, inference)
    return classifications


def trace_uses(value: ir.Value, through: Collection[str] = ()) -> Iterator[Use]:
    """Yield the uses of `value` and of its copies, and those behind any operator named in `through`."""
    pending = [Use(use.node, use.idx) for use in value.uses()]
    for _ in range(_MAX_TRACED_USES):
        if not pending:
            return
        yield (use := pending.pop(0))
        addend = get_scalar(get_input(use.node, 1 - use.index)) if get_op_name(use.node) == "Add" else None
        is_copy = (get_op_name(use.node) in _VALUE_PRESERVING or is_guard(use.node)) and use.index == 0
        if is_copy or get_op_name(use.node) in through or (addend is not None and addend.is_integer()):
            shift = use.shift + int(addend or 0)
            pending += [
                Use(next_use.node, next_use.idx, shift) for output in use.node.outputs for next_use in output.uses()
            ]


def is_keys_or_values(uses: Iterable[Use]) -> bool:
    """Return whether any of `uses` is the key or value operand of attention."""
    for use in uses:
        if get_op_name(use.node) == "MatMul" and use.index == 1 and get_input(use.node).const_value is None:
            return True
        if get_operand_name(use.node, use.index) in ("key", "value"):
            return True
    return False


def _get_table_row_count(uses: Sequence[Use], inference: Inference) -> int | None:
    limits = []
    for use in uses:
        table = get_definition(use.node).lookups.get(get_operand_name(use.node, use.index) or "")
        if shape := table and inference.get_value_info(require_operand(use.node, table)).shape:
            row_count = shape[get_attribute(use.node, "axis", 0) % len(shape)]
            limits.append((row_count if isinstance(row_count, int) else MIN_TABLE_ROWS) - use.shift)
        elif get_op_name(use.node) == "OneHot" and use.index == 0 and (depth := get_scalar(get_input(use.node, 1))):
            limits.append(int(depth) - use.shift)
    return max(min(limits), 1) if limits else None


def _classify_index_input(
    value: ir.Value, row_count: int, max_row_count: int, uses: Sequence[Use], inference: Inference
) -> InputClassification:
    if value.name in _INDEX_ROLES_BY_NAME:
        role = _INDEX_ROLES_BY_NAME[value.name](row_count)
    elif row_count == max_row_count:
        role = Ids(row_count)
    else:
        role = Segments(row_count) if row_count <= _MAX_SEGMENTS else Positions(row_count)
    if isinstance(role, Ids):
        compared_values = (
            get_uniform_value(get_input(use.node, 1 - use.index)) for use in uses if get_op_name(use.node) == "Equal"
        )
        for pad_id in dict.fromkeys([*(int(constant) for constant in compared_values if constant is not None), 0]):
            evidence = propagate_mask_values(value, [pad_id, pad_id + 1], inference)
            if evidence.masked_index == 0:
                return InputClassification(Ids(row_count, pad_id), evidence.attention)
    return InputClassification(role)


def _classify_integer_input(value: ir.Value, uses: Sequence[Use], inference: Inference) -> InputClassification:
    shape, is_boolean = inference.get_shape(value), inference.get_dtype(value) == BOOL
    if is_boolean and all(size == 1 for size in shape):
        return InputClassification(Switch())
    if not is_boolean and any(_reaches_sin_or_cos(use.node) for use in uses):
        return InputClassification(Positions())
    if value.name in _INDEX_ROLES_BY_NAME:
        row_count = _get_table_row_count(list(trace_uses(value, through=_RANGE_PRESERVING)), inference)
        return InputClassification(_INDEX_ROLES_BY_NAME[value.name](row_count or MIN_TABLE_ROWS))
    if not is_boolean and shape and all(size == 1 for size in shape[1:]):
        evidence = propagate_lengths(value, ((use.node, use.index) for use in uses), inference)
        if evidence.padding_index == 1:
            return InputClassification(Lengths(), evidence.attention)
    evidence = propagate_mask_values(value, [0, 1], inference)
    if len(shape) > 1 and evidence.masked_index is not None:
        return _classify_mask(value, 1 - evidence.masked_index, evidence.masked_index, evidence, inference)
    if len(shape) == 2 and not evidence.attention:  # no attention reads it, so assume the usual convention
        padded = evidence.zeroed_index or 0
        return InputClassification(PaddingMask(1 - padded, padded))
    return InputClassification(None, evidence.attention)


def _classify_float_input(value: ir.Value, uses: Sequence[Use], inference: Inference) -> InputClassification:
    shape = inference.get_shape(value)
    if len(shape) > 2 and (past := next(filter(None, (_match_past(value, use, inference) for use in uses)), None)):
        return InputClassification(past)
    if len(shape) == 4 and is_keys_or_values(uses):
        return InputClassification(Memory())
    if len(shape) < 3 and any(_reaches_sin_or_cos(use.node) for use in uses) and not _is_weighted(uses):
        return InputClassification(Positions())
    if len(shape) > 1:
        evidence = propagate_mask_values(value, [0, 1], inference)
        if evidence.masked_index is not None:
            return _classify_mask(value, 1 - evidence.masked_index, evidence.masked_index, evidence, inference)
        fill = get_dtype_min(inference.get_dtype(value))
        if evidence.attention and propagate_mask_values(value, [0, fill], inference).masked_index == 1:
            if len(shape) == 2 or shape[1] == 1:
                return _classify_mask(value, 0, fill, evidence, inference)
            return InputClassification(None, evidence.attention)  # a bias for each head, or for each query
        if len(shape) == 2 and any(_is_binary_test(use.node) for use in uses):
            return InputClassification(PaddingMask())
    return InputClassification(_match_state(value, inference) or Features())


def _classify_mask(
    value: ir.Value, real: float, padded: float, evidence: PaddingEvidence, inference: Inference
) -> InputClassification:
    shape = inference.get_shape(value)
    if len(shape) == 2 and shape[0] == shape[1] and not isinstance(shape[0], int):
        return InputClassification(None, evidence.attention)  # queries by keys
    is_time_major = len(shape) == 2 and _is_transposed(value)
    return InputClassification(PaddingMask(real, padded, 0 if is_time_major else -1), evidence.attention)


def _is_transposed(matrix: ir.Value) -> bool:
    transposes = (use.node for use in trace_uses(matrix) if get_op_name(use.node) == "Transpose")
    return any(list(get_attribute(node, "perm", [1, 0])) == [1, 0] for node in transposes)


def _is_weighted(uses: Sequence[Use]) -> bool:
    """Return whether any of `uses` multiplies by a weight matrix, which rules out a list of positions."""
    weights = (get_constant_tensor(get_operand(use.node, "weights")) for use in uses)
    return any(weight is not None and min(weight.shape.numpy(), default=1) > 1 for weight in weights)


def _reaches_sin_or_cos(node: ir.Node, depth: int = 6) -> bool:
    if get_op_name(node) in ("Cos", "Sin"):
        return True
    is_linear = depth > 0 and get_op_name(node) in {"Mul", "Div", "MatMul", "Einsum", "Concat", *_VALUE_PRESERVING}
    return is_linear and any(_reaches_sin_or_cos(consumer, depth - 1) for consumer in node.outputs[0].consumers()[:4])


def _is_binary_test(node: ir.Node) -> bool:
    if get_op_name(node) == "Cast":
        return bool(get_attribute(node, "to") == BOOL)
    return get_op_name(node) in ("Sub", "Equal") and any(get_scalar(x) in (0, 1) for x in get_inputs(node))


def _match_past(value: ir.Value, use: Use, inference: Inference) -> Past | None:
    node, shape = use.node, inference.get_shape(value)
    dynamic_axes = [axis for axis, size in enumerate(shape) if axis and not isinstance(size, int)]
    state = get_definition(node).state.get(get_operand_name(node, use.index) or "", "")
    if get_op_name(node) == "Concat" and use.index == 0 and len(node.inputs) == 2:
        extended, new_shape, axis = (
            node.outputs[0],
            inference.get_value_info(get_input(node, 1)).shape,
            get_attribute(node, "axis"),
        )
    elif state in get_results(node):
        extended, new_shape, axis = get_results(node)[state], inference.get_value_info(get_input(node)).shape, -2
    else:
        return None
    present = _find_dependent_output(extended, inference.get_subgraph_parents())
    is_attended = bool(state) or _reaches_attention(extended)
    is_cache = present is not None or (is_attended and len(shape) == 4)
    if not dynamic_axes or not new_shape or not is_cache or (new_token_count := new_shape[axis]) is None:
        return None
    return Past(str(present.name) if present else None, dynamic_axes[-1], new_token_count, is_attended)


def _reaches_attention(cache: ir.Value) -> bool:
    """Return whether attention reads `cache`, possibly after scaling it or projecting it from a latent space."""
    uses = list(trace_uses(cache, through=("Mul", "Div", "Concat", "ScatterND", "MatMul")))
    einsums = (use.node for use in uses if get_op_name(use.node) == "Einsum")
    return is_keys_or_values(uses) or any(all(x.const_value is None for x in get_inputs(node)) for node in einsums)


def _match_state(value: ir.Value, inference: Inference) -> State | None:
    """Match a float input beside the token ids to a dependent output of the same shape and order."""
    shape, inputs = inference.get_shape(value), inference.graph.inputs
    if (
        len(shape) < 2
        or not all(isinstance(size, int) for size in shape[1:])
        or all(x.dtype in FLOAT_DTYPES for x in inputs)
    ):
        return None

    def has_matching_type(other: ir.Value) -> bool:
        info = inference.get_value_info(other)
        return (
            info.dtype == inference.get_dtype(value)
            and info.shape is not None
            and inference.get_shape(other)[1:] == shape[1:]
        )

    state_inputs, state_outputs = (
        list(filter(has_matching_type, values)) for values in (inputs, inference.graph.outputs)
    )
    if len(state_inputs) != len(state_outputs) or len(state_outputs) == len(inference.graph.outputs):
        return None
    state_output = state_outputs[state_inputs.index(value)]
    return (
        State(str(state_output.name))
        if any(value in get_all_inputs(node) for node in find_ancestors([state_output]))
        else None
    )


def _find_dependent_output(value: ir.Value, owners: Mapping[ir.Graph, ir.Node], depth: int = 4) -> ir.Value | None:
    graph = value.graph
    if value.is_graph_output() and graph is not None:
        if graph not in owners:
            return value
        is_branch = get_op_name(owners[graph]) == "If"
        return _find_dependent_output(owners[graph].outputs[graph.outputs.index(value)], owners) if is_branch else None
    copy_ops = ("Identity", "Unsqueeze", "Concat", "Cast", "Gather")
    consumers = (node for node in value.consumers() if depth and get_op_name(node) in copy_ops)
    return next(filter(None, (_find_dependent_output(node.outputs[0], owners, depth - 1) for node in consumers)), None)

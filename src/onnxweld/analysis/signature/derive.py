"""Combines the roles into a signature: the token sequences, their padding inputs, and their axes in each output."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import onnx_ir as ir

from onnxweld.algebra.dims import Dim, get_sole_atom, get_terms, make_atom
from onnxweld.analysis.inference import Inference
from onnxweld.analysis.signature.inputs import InputClassification, classify_inputs
from onnxweld.analysis.signature.outputs import classify_output, get_width
from onnxweld.analysis.signature.roles import (
    Features,
    Ids,
    Lengths,
    Output,
    OutputRole,
    PaddingMask,
    Past,
    Signature,
    TokenSequence,
)
from onnxweld.graph.nodes import get_input, get_op_name, get_producer
from onnxweld.graph.refusal import RefusalError
from onnxweld.ops import ATTENTION_KERNELS, SDPA, get_operand


def derive_signature(inference: Inference) -> Signature:
    classifications = classify_inputs(inference)
    inputs = {str(value.name): classification.role for value, classification in classifications.items()}
    sequences = _find_sequences(classifications, inference)
    outputs = {
        str(value.name): _locate_sequence_axes(
            Output(classify_output(value, inputs, inference), None), value, sequences, inference
        )
        for value in inference.graph.outputs
    }
    for value, classification in classifications.items():
        if isinstance(past := classification.role, Past) and past.present and sequences:
            first_dynamic_axis = next(
                axis for axis, size in enumerate(inference.get_shape(value)) if not isinstance(size, int)
            )
            matching_sequences = (
                x for source, x in sequences.items() if past.new_tokens == inference.get_shape(source)[x.token_axis]
            )
            sequence = next(matching_sequences, next(iter(sequences.values())))
            batch_axis = (
                first_dynamic_axis if first_dynamic_axis != past.axis else max(inference.get_rank(value) - 4, 0)
            )
            outputs[past.present] = Output(
                OutputRole.CACHE, inference.get_rank(value), None, sequence, batch_axis, past.axis
            )
    return Signature(inputs, outputs, tuple(sequences.values()))


def _find_sequences(
    classifications: Mapping[ir.Value, InputClassification], inference: Inference
) -> dict[ir.Value, TokenSequence]:
    ids_inputs = [
        x
        for x, classification in classifications.items()
        if isinstance(classification.role, Ids) and inference.get_rank(x) == 2
    ]
    vector_inputs = [
        x
        for x, classification in classifications.items()
        if isinstance(classification.role, Features) and inference.get_rank(x) == 3
    ]
    lengths = [_get_attention_lengths(node, inference) for node in inference.graph.all_nodes()]
    attended_sizes = {size for pair in lengths if pair for size in pair if not isinstance(size, int)}
    sequences = {}
    for value in ids_inputs + vector_inputs:
        is_first_attended, is_second_attended = (
            any(_contributes_to(size, x, inference) for x in attended_sizes) for size in inference.get_shape(value)[:2]
        )
        is_time_major = is_first_attended and not is_second_attended
        sequences[value] = TokenSequence(str(value.name), int(is_time_major), int(not is_time_major))
    has_cache = any(isinstance(classification.role, Past) for classification in classifications.values())
    padding_inputs = [
        x
        for x, classification in classifications.items()
        if isinstance(classification.role, PaddingMask | Lengths | Ids)
    ]
    # Inputs that attention reads take precedence.
    for padding_input in sorted(padding_inputs, key=lambda value: not classifications[value].attention):
        unassigned = {value: sequence for value, sequence in sequences.items() if sequence.padding is None}
        sequence_input = _find_masked_sequence(
            padding_input, classifications[padding_input], unassigned, has_cache, inference
        )
        if sequence_input is not None:
            sequences[sequence_input] = replace(sequences[sequence_input], padding=padding_input.name)
    return sequences


def _find_masked_sequence(
    padding_input: ir.Value,
    classification: InputClassification,
    unassigned: Mapping[ir.Value, TokenSequence],
    has_cache: bool,
    inference: Inference,
) -> ir.Value | None:
    """Return the input in `unassigned` whose tokens `padding_input` masks as keys."""
    if isinstance(classification.role, Ids):
        return padding_input if classification.role.pad_id is not None and padding_input in unassigned else None
    token_counts = {value: inference.get_shape(value)[sequence.token_axis] for value, sequence in unassigned.items()}
    masked_lengths = list(filter(None, (_get_attention_lengths(node, inference) for node in classification.attention)))
    if not masked_lengths and isinstance(classification.role, PaddingMask):
        declared_size = padding_input.shape and padding_input.shape[classification.role.token_axis]
        matching = [
            value for value in unassigned if value.shape and value.shape[unassigned[value].token_axis] == declared_size
        ]
        return next(iter(matching or unassigned), None)
    for value, size in token_counts.items():
        for queries, keys in masked_lengths:
            if _contributes_to(size, keys, inference):
                return value
            if has_cache and isinstance(size, int) and size == queries and _includes_cache(keys):
                return value
    # If the graph only reshapes the ids to another input's sizes, the declared axis names are the only evidence.
    labels = {
        inference.shape_env.symbols[root].label
        for _, keys in masked_lengths
        for root in _get_root_symbols(keys, inference)
    } - {""}
    for value, size in token_counts.items():
        if any(inference.shape_env.symbols[root].label in labels for root in _get_root_symbols(size, inference)):
            return value
    is_unknown = not any(inference.shape_env.is_determined_by_inputs(keys) for _, keys in masked_lengths)
    return next(iter(unassigned)) if is_unknown and len(unassigned) == 1 else None


def _includes_cache(keys: Dim) -> bool:
    """Return whether the key count `keys` is a cache length plus a fixed count of new tokens."""
    return len(get_terms(keys)) > 1


def _get_attention_lengths(node: ir.Node, inference: Inference) -> tuple[Dim, Dim] | None:
    """Return the query count and the key count of `node`, if it is a Softmax or an attention kernel."""
    if get_op_name(node) not in ("Softmax", SDPA, *ATTENTION_KERNELS) or node.graph is None:
        return None
    scope = inference.get_scope(node.graph)
    with suppress(RefusalError, IndexError):
        if get_op_name(node) == "Softmax":
            return scope.get_shape(get_input(node))[-2], scope.get_shape(get_input(node))[-1]
        return scope.get_shape(get_input(node))[-2], scope.get_shape(get_operand(node, "key") or get_input(node))[-2]
    return None


def _contributes_to(size: Dim, total: Dim, inference: Inference) -> bool:
    """Return whether the input axis `size` contributes to `total`, directly or by broadcasting against another."""
    roots = _get_root_symbols(total, inference)
    if size == total or _get_root_symbols(size, inference) & roots:
        return True
    return size != 1 and any(inference.shape_env.can_broadcast_to(size, make_atom(root)) for root in roots)


def _get_root_symbols(size: Dim, inference: Inference) -> set[str]:
    return inference.shape_env.get_root_atoms(inference.shape_env.resolve(size))


def _locate_sequence_axes(
    output: Output, value: ir.Value, sequences: Mapping[ir.Value, TokenSequence], inference: Inference
) -> Output:
    """Return `output` with its rank and width, and with the batch and token axes of one of `sequences`."""
    if inference.get_value_info(value).shape is None:
        return output
    output = replace(output, rank=inference.get_rank(value), width=get_width(value, inference))
    fallback = output
    for source, sequence in sequences.items():
        batch_axes, token_axes = (
            _find_matching_axes(value, source, axis, inference) for axis in (sequence.batch_axis, sequence.token_axis)
        )
        batch_axis = next(iter(batch_axes), None)
        # An attention map has two token axes, and the first is that of the queries.
        token_axis = next((axis for axis in token_axes if axis != batch_axis), None)
        if output.role is OutputRole.CACHE and len(token_axes) > 1:
            token_axis = token_axes[-1]
        if batch_axis is not None and token_axis is not None:
            return replace(output, sequence=sequence, batch_axis=batch_axis, token_axis=token_axis)
        if batch_axis is not None and fallback is output:
            fallback = replace(output, sequence=sequence, batch_axis=batch_axis)
    return fallback


def _find_matching_axes(output: ir.Value, source: ir.Value, axis: int, inference: Inference) -> list[int]:
    """Return the axes of `output` whose size follows `axis` of `source`. Declared shapes are the fallback."""
    size, shape, shape_env = inference.get_shape(source)[axis], inference.get_shape(output), inference.shape_env
    if isinstance(size, int):  # static sizes may coincide, so the last of several axes counts as the width
        axis_limit = len(shape) - (len(shape) > 2 or (len(shape) == 2 and not _is_squeezed(output)))
        return [
            index
            for index, dim in enumerate(shape[:axis_limit])
            if dim == size or _is_past_plus_tokens(dim, size, axis)
        ]
    declared_size = source.shape[axis] if source.shape else None
    axes = []
    for index, dim in enumerate(shape):
        if shape_env.is_determined_by_inputs(dim):
            is_match = any(
                _is_past_plus_tokens(part, size, axis) or part == size for part in shape_env.get_broadcast_operands(dim)
            )
            is_match = is_match or (
                shape_env.is_determined_by_inputs(size)
                and shape_env.evaluate_as_declared(dim) == shape_env.evaluate_as_declared(size)
            )
        elif output.shape and len(output.shape) == len(shape) and str(output.shape[index]) == str(declared_size):
            is_match = True
        else:
            is_match = index == axis and index < len(shape) - 1 and len(shape) <= 3
        if is_match:
            axes.append(index)
    return axes


def _is_past_plus_tokens(dim: Dim, tokens: Dim, axis: int) -> bool:
    return axis == 1 and get_sole_atom(dim - tokens) is not None


def _is_squeezed(value: ir.Value) -> bool:
    while node := get_producer(value, "Identity", "Cast"):
        value = get_input(node)
    return get_producer(value, "Squeeze") is not None

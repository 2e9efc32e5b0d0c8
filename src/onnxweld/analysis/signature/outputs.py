"""Classifies each output by the last operators that produce it."""

from collections.abc import Mapping

import onnx_ir as ir

from onnxweld.algebra.dims import make_atom
from onnxweld.analysis.inference import Inference
from onnxweld.analysis.signature.inputs import is_keys_or_values, trace_uses
from onnxweld.analysis.signature.padding import get_uniform_value
from onnxweld.analysis.signature.roles import Ids, InputRole, OutputRole, Past, State
from onnxweld.analysis.views import MOVEMENT_OPS
from onnxweld.graph.interpreter import RESHAPE_OPS
from onnxweld.graph.nodes import (
    BOOL,
    FLOAT_DTYPES,
    find_ancestors,
    get_attribute,
    get_input,
    get_input_permutations,
    get_inputs,
    get_op_name,
    get_producer,
    iter_subgraphs,
)
from onnxweld.ops import EMBED_NORM, NORM_OPS, SKIP_NORM_OPS, get_definition, get_results

_MAX_STEPS = 32
_LARGE_VOCABULARY = 1000
_MAX_AUDIO_CHANNELS = 2
_MIN_UPSAMPLING_FACTOR = 16
_ROLE_PRESERVING = MOVEMENT_OPS | {"Cast", "GatherND", "Pad", "ReduceMean", "ReduceSum", "Tanh"}


def classify_output(value: ir.Value, inputs: Mapping[str, InputRole | None], inference: Inference) -> OutputRole:
    info = inference.get_value_info(value)
    rank = None if info.shape is None else len(info.shape)
    if any(isinstance(role, Past | State) and role.present == value.name for role in inputs.values()):
        return OutputRole.CACHE
    if (value.dtype or info.dtype) not in FLOAT_DTYPES:
        return OutputRole.LABELS
    if rank is not None and rank > 3 and _is_key_value_tensor(value):
        return OutputRole.CACHE
    if rank and _is_waveform(value, inference):
        return OutputRole.AUDIO
    last_node = _find_last_computation(value, inference)
    op_name = "" if last_node is None else get_op_name(last_node)
    if op_name == "Softmax" and _is_over_last_axis(last_node, value, inference):
        return OutputRole.PROBABILITIES
    if op_name == "LogSoftmax" and _is_over_last_axis(last_node, value, inference):
        return OutputRole.LOGITS
    if op_name == "Sigmoid" and rank == 3 and get_width(value, inference) == 4 and _has_2d_convolution(inference):
        return OutputRole.BOXES
    if rank in (None, 0) or rank > 3:
        return OutputRole.VALUES
    if (
        last_node is not None
        and get_definition(last_node).weights
        and _is_vocabulary_width(get_width(value, inference), inputs)
    ):
        return OutputRole.LOGITS
    return (
        OutputRole.EMBEDDINGS
        if last_node is not None and _is_normalization(last_node, inference)
        else OutputRole.SCORES
    )


def get_width(value: ir.Value, inference: Inference) -> int | None:
    inferred = inference.get_shape(value) if inference.get_value_info(value).shape else ()
    return next((shape[-1] for shape in (inferred, value.shape) if shape and isinstance(shape[-1], int)), None)


def _has_2d_convolution(inference: Inference) -> bool:
    return any(
        get_op_name(node) == "Conv" and len(inference.get_value_info(get_input(node, 1)).shape or ()) == 4
        for node in inference.graph
    )


def _is_waveform(value: ir.Value, inference: Inference) -> bool:
    """Return whether `value` is one or two channels from 1-D convolutions, of an upsampled or data-dependent length."""
    (*leading, length), sizes = inference.get_shape(value), inference.shape_env
    if isinstance(length, int) or any(isinstance(size, int) and size > _MAX_AUDIO_CHANNELS for size in leading):
        return False
    if sizes.is_determined_by_inputs(length):
        input_sizes = (sizes.evaluate_as_declared(make_atom(root)) for root in sizes.get_root_atoms(length))
        if sizes.evaluate_as_declared(length) < _MIN_UPSAMPLING_FACTOR * max(input_sizes, default=0):
            return False
    kernel_shapes = (
        inference.get_value_info(get_input(node, 1)).shape
        for node in find_ancestors([value])
        if get_op_name(node) == "Conv"
    )
    kernel_ranks = [sum(size != 1 for size in shape[2:]) for shape in kernel_shapes if shape]
    return max(kernel_ranks, default=0) == 1


def _find_last_computation(value: ir.Value, inference: Inference) -> ir.Node | None:
    """Return the producer of `value`, skipping movement, pooling, masking, and constant scales and shifts."""
    for _ in range(_MAX_STEPS):
        node = value.producer()
        if node is None:
            break
        varying = [x for x in get_inputs(node) if not _is_constant(x) and inference.get_value_info(x).dtype != BOOL]
        if get_op_name(node) == "If":
            value = next(iter_subgraphs(node)).outputs[node.outputs.index(value)]
        elif get_op_name(node) in _ROLE_PRESERVING:
            value = get_input(node)
        elif get_op_name(node) in ("Add", "Sub", "Mul", "Div", "Where") and len(varying) == 1:
            value = varying[0]
        elif get_op_name(node) == "Mul" and (scaled := _match_per_token_scale(node, inference)):
            value = scaled
        else:
            return node
    return None


def _match_per_token_scale(node: ir.Node, inference: Inference) -> ir.Value | None:
    """Return the operand that `node` multiplies by one scalar per vector, unless that scalar is an inverse norm."""
    for x, factor in get_input_permutations(node):
        if get_width(factor, inference) == 1 != get_width(x, inference) and not get_producer(
            factor, "Reciprocal", "Div", "Pow"
        ):
            return x
    return None


def _is_constant(value: ir.Value) -> bool:
    node = get_producer(value, "Cast", "Identity", *RESHAPE_OPS)
    return (
        _is_constant(get_input(node)) if node else value.const_value is not None or get_uniform_value(value) is not None
    )


def _is_normalization(node: ir.Node, inference: Inference) -> bool:
    """Return whether `node` is a norm, or divides a vector by its length, its deviation or a token count."""
    if get_op_name(node) in (*NORM_OPS, *SKIP_NORM_OPS, EMBED_NORM, "LpNormalization"):
        return True
    if get_op_name(node) not in ("Div", "Mul"):
        return False
    factors = (get_input(expand) if (expand := get_producer(x, "Expand")) else x for x in get_inputs(node))
    return any(get_width(x, inference) == 1 for x in factors) and get_width(node.outputs[0], inference) != 1


def _is_over_last_axis(node: ir.Node | None, output: ir.Value, inference: Inference) -> bool:
    assert node is not None
    shape = inference.get_value_info(node.outputs[0]).shape
    if not shape or get_attribute(node, "axis", -1 if inference.opset >= 13 else 1) % len(shape) != len(shape) - 1:
        return False
    while (copy := get_producer(output, "Identity", "Cast")) is not None:
        output = get_input(copy)
    return output is node.outputs[0]


def _is_vocabulary_width(width: int | None, inputs: Mapping[str, InputRole | None]) -> bool:
    """Return whether `width` matches the vocabulary. A large head may be padded, or lack a few special tokens."""
    if any(isinstance(role, Past) and role.present for role in inputs.values()):
        return True
    row_counts = [role.row_count for role in inputs.values() if isinstance(role, Ids)]
    return width is not None and any(
        width == row_count or (row_count > _LARGE_VOCABULARY and width > 0.9 * row_count) for row_count in row_counts
    )


def _is_key_value_tensor(value: ir.Value, depth: int = 8) -> bool:
    node = value.producer()
    if is_keys_or_values(trace_uses(value)) or value.is_graph_input():
        return True
    if node is None or not depth:
        return False
    if get_op_name(node) == "If":
        return any(
            _is_key_value_tensor(body.outputs[node.outputs.index(value)], depth - 1) for body in iter_subgraphs(node)
        )
    if any(get_results(node).get(name) is value for name in get_definition(node).state.values()):
        return True
    return get_op_name(node) in {*MOVEMENT_OPS, "Cast", "Concat"} and _is_key_value_tensor(get_input(node), depth - 1)

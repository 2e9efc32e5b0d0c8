"""Folds a per-channel scale and shift into the preceding convolution, as the runtime does for float models."""

from functools import partial

import numpy as np
import onnx_ir as ir

from onnxweld.analysis.convolution import get_dense_geometry
from onnxweld.graph.nodes import (
    F32,
    Array,
    get_attribute,
    get_attributes,
    get_constant,
    get_constant_tensor,
    get_input,
    get_input_permutations,
    get_inputs,
    get_op_name,
    get_sole_consumer,
)
from onnxweld.ops import get_operand, require_operand
from onnxweld.rewrite.builder import Builder
from onnxweld.rewrite.rule import rule


@rule("conv-affine", "Add BatchNormalization Mul")
def fold_affine(node: ir.Node, builder: Builder) -> ir.Value | None:
    for conv_output, _ in get_input_permutations(node):
        conv = conv_output.producer()
        if conv is None or get_dense_geometry(conv) is None or get_sole_consumer(conv_output) is not node:
            continue
        source = require_operand(conv, "weights")
        weights = get_constant_tensor(source)
        assert weights is not None
        shape = weights.shape.numpy()
        if len(source.uses()) > 1 or (affine := _match_affine(node, conv_output, shape[0], len(shape))) is None:
            return None
        (scale, shift), bias = affine, get_constant(get_operand(conv, "bias"))
        if (scale != 1).any():
            factors = scale.reshape(-1, *[1] * (len(shape) - 1))
            source = builder.emit_lazy_weight(
                object(), str(source.name), F32, shape, partial(_scale_weights, weights, factors)
            )
        folded_bias = (shift if bias is None else bias * scale + shift).astype(np.float32)
        return builder.op("Conv", get_input(conv), source, folded_bias, **get_attributes(conv))
    return None


def _scale_weights(weights: ir.TensorProtocol, factors: Array) -> Array:
    return np.asarray(weights.numpy() * factors, np.float32)


def _match_affine(node: ir.Node, conv_output: ir.Value, channel_count: int, rank: int) -> tuple[Array, Array] | None:
    """Return the per-channel (scale, shift) that `node` applies to `conv_output`, or None."""
    parameters = [
        array
        for x in get_inputs(node)
        if x is not conv_output and (array := get_constant(x, max_size=channel_count)) is not None
    ]
    if len(parameters) != len(get_inputs(node)) - 1:
        return None
    if get_op_name(node) == "BatchNormalization":
        if get_input(node) is not conv_output or get_attribute(node, "training_mode", 0) or len(node.outputs) > 1:
            return None
        gain, shift, mean, variance = (x.astype(np.float64) for x in parameters)
        scale = gain / np.sqrt(variance + get_attribute(node, "epsilon", 1e-5))
        return scale, shift - mean * scale
    [vector] = parameters
    shape = (1,) * (rank - vector.ndim) + vector.shape
    if len(shape) != rank or vector.size != shape[1] or vector.size not in (1, channel_count):
        return None
    vector = np.broadcast_to(vector.reshape(-1), channel_count).astype(np.float64)
    return (vector, np.zeros(channel_count)) if get_op_name(node) == "Mul" else (np.ones(channel_count), vector)

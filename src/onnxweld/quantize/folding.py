"""Folds the smoothing factors of a layer's input into the weights that produce that input."""

import numpy as np
import onnx_ir as ir

from onnxweld.graph.nodes import (
    Array,
    get_attribute,
    get_constant,
    get_constant_tensor,
    get_input,
    get_inputs,
    get_op_name,
)
from onnxweld.ops import MATMUL_NBITS, get_definition, get_integers, get_operands, set_operand
from onnxweld.rewrite.builder import Builder


def fold_smoothing_factors(product: ir.Value, builder: Builder) -> None:
    """Remove the Mul by positive per-channel factors that produces `product`, if an upstream node can absorb them."""
    node = product.producer()
    assert node is not None
    activation, factors = get_input(node), get_constant(get_input(node, 1))
    assert factors is not None
    builder.set_insertion_point(node)
    if _absorb_factors(activation, factors, builder):
        builder.replace_value(product, activation)
        builder.remove_unused_nodes([node])


def _absorb_factors(value: ir.Value, factors: Array, builder: Builder) -> bool:
    """Rescale upstream constants so that `value` is multiplied by `factors`, and return whether that succeeded.

    `value` must have a single consumer, since any other would receive the scaled value too.
    """
    node = value.producer()
    if node is None or len(value.uses()) != 1 or value.is_graph_output():
        return False
    if get_op_name(node) == "Split":
        return _absorb_through_split(value, node, factors, builder)
    if value.index():
        return False
    if get_op_name(node) in ("Mul", "Relu"):
        return any(_absorb_factors(operand, factors, builder) for operand in get_inputs(node))
    if get_op_name(node) == "Gather" and get_attribute(node, "axis", 0) in range(
        _get_rank(get_input(node), builder) - 1
    ):
        return _absorb_factors(get_input(node), factors, builder)
    parameters = {
        name: operand for name, operand in get_operands(node).items() if name in get_definition(node).channel_factors
    }
    max_rank = 2 if get_op_name(node) == MATMUL_NBITS else 1
    if not parameters or any(
        weights is None or len(weights.shape) > max_rank or weights.shape[:1] != (len(factors),)
        for weights in map(get_constant_tensor, parameters.values())
    ):
        return False
    for name, parameter in parameters.items():
        set_operand(node, name, builder.emit_constant(_scale_constant(parameter, factors), str(parameter.name)))
    return True


def _absorb_through_split(value: ir.Value, split: ir.Node, factors: Array, builder: Builder) -> bool:
    """Absorb `factors` for the output `value` of a last-axis `split`, with factors of 1 for its other outputs."""
    rank, sizes = _get_rank(value, builder), get_integers(split, "split")
    if (
        not sizes
        or not rank
        or get_attribute(split, "axis", 0) % rank != rank - 1
        or sizes[value.index() or 0] != len(factors)
    ):
        return False
    padded_factors = [
        factors if output is value else np.ones(size, factors.dtype)
        for output, size in zip(split.outputs, sizes, strict=True)
    ]
    return _absorb_factors(get_input(split), np.concatenate(padded_factors), builder)


def _get_rank(value: ir.Value, builder: Builder) -> int:
    """Return the rank of `value`, or 0 if it is unknown."""
    return len(builder.inference.get_value_info(value).shape or ())


def _scale_constant(parameter: ir.Value, factors: Array) -> Array:
    array = get_constant(parameter)
    assert array is not None
    return np.asarray((array.T * factors).T, array.dtype, order="C")

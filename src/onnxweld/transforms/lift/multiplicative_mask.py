"""Rewrites `scores * mask - 10000 * (1 - mask)` and its variants as a Where, which attention recognition reads."""

from contextlib import suppress

import numpy as np
import onnx_ir as ir

from onnxweld.analysis.assumptions import BinaryMask
from onnxweld.analysis.views import MOVEMENT_OPS
from onnxweld.graph.interpreter import ELEMENTWISE_OPS, get_fill_value
from onnxweld.graph.nodes import (
    BOOL,
    FLOAT_DTYPES,
    Array,
    get_constant,
    get_input,
    get_input_permutations,
    get_inputs,
    get_op_name,
    get_producer,
    get_scalar,
    get_sole_consumer,
)
from onnxweld.graph.refusal import RefusalError
from onnxweld.rewrite.builder import Builder
from onnxweld.rewrite.events import AssumptionMade
from onnxweld.rewrite.rule import Patch, rule
from onnxweld.transforms.recognize.scores import MASKING_FILL, MAX_DEPTH

_MAX_FORMULA_DEPTH = 6


@rule("attention", "Add Sub")
def convert_multiplicative_mask(node: ir.Node, builder: Builder) -> Patch | None:
    if not _reaches_softmax(node.outputs[0]):
        return None
    sign, permutations = (
        (1, get_input_permutations(node)) if get_op_name(node) == "Add" else (-1, get_input_permutations(node)[:1])
    )
    for gated, addend in permutations:
        multiplication = get_producer(gated, "Mul") if get_sole_consumer(gated) else None
        for scores, gate in get_input_permutations(multiplication) if multiplication else ():
            with suppress(RefusalError):
                fill, unmasked_addend = sign * _evaluate_at_zero_and_one(addend, gate, builder)
                if unmasked_addend != 0 or not -np.inf < fill <= MASKING_FILL:
                    continue
                events = [
                    AssumptionMade(BinaryMask(name, str(builder.graph.name))) for name in _prove_binary(gate, builder)
                ]
                fill_constant = builder.emit_typed_constant(fill, builder.inference.get_dtype(scores))
                result = builder.op("Where", builder.cast(gate, BOOL), scores, fill_constant)
                if builder.inference.get_shape(result) == builder.inference.get_shape(node.outputs[0]):
                    return Patch({node.outputs[0]: result}, events=events)
    return None


def _reaches_softmax(value: ir.Value) -> bool:
    for _ in range(MAX_DEPTH):
        if any(get_op_name(consumer) == "Softmax" for consumer in value.consumers()):
            return True
        if (node := get_sole_consumer(value, *ELEMENTWISE_OPS, *MOVEMENT_OPS, "Cast")) is None:
            break
        value = node.outputs[0]
    return False


def _evaluate_at_zero_and_one(addend: ir.Value, gate: ir.Value, builder: Builder) -> Array:
    """Return `addend` where `gate` is 0 and where it is 1. Raise `RefusalError` unless it depends only on `gate`."""
    gate_array, addend_array = get_constant(gate), get_constant(addend)
    if gate_array is not None and addend_array is not None and gate_array.shape == addend_array.shape:
        levels = [np.unique(addend_array[gate_array == level]) for level in (0, 1)]
        if all(len(level) == 1 for level in levels):
            return np.concatenate(levels).astype(np.float64)
    _prove_binary(gate, builder)
    aliases = [gate]
    while cast := get_producer(aliases[-1], "Cast"):
        aliases.append(get_input(cast))

    def evaluate(value: ir.Value, depth: int) -> Array:
        if value in aliases:
            return np.array([0.0, 1.0])
        if (scalar_value := get_scalar(value)) is not None:
            return np.full(2, scalar_value)
        node = get_producer(value, "Add", "Cast", "Equal", "Mul", "Neg", "Not", "Sub") if depth else None
        if node is None:
            raise RefusalError(value, "an element-wise function of the mask", "another operand")
        operands = [evaluate(operand, depth - 1) for operand in get_inputs(node)]
        dtype = builder.inference.get_dtype(value).numpy()
        with np.errstate(all="ignore"):
            result = operands[0] if get_op_name(node) == "Cast" else ELEMENTWISE_OPS[get_op_name(node)](*operands)
            return np.asarray(result).astype(dtype).astype(np.float64)

    return evaluate(addend, _MAX_FORMULA_DEPTH)


def _prove_binary(value: ir.Value, builder: Builder, depth: int = MAX_DEPTH) -> list[str]:
    """Return the integer inputs that must hold only 0 and 1 for `value` to do so, or raise `RefusalError`."""
    node, dtype = value.producer(), builder.inference.get_dtype(value)
    array = get_fill_value(node) if node and get_op_name(node) == "ConstantOfShape" else get_constant(value)
    if dtype == BOOL or (array is not None and np.isin(array, (0, 1)).all()):
        return []
    if value in builder.model.graph.inputs and dtype not in FLOAT_DTYPES:
        return [str(value.name)]
    if node is None or not depth or get_op_name(node) not in {*MOVEMENT_OPS, "Cast", "Mul", "Trilu"}:
        raise RefusalError(value, "a mask of 0 and 1", "one that may hold other values")
    operands = get_inputs(node) if get_op_name(node) == "Mul" else get_inputs(node)[:1]
    return [name for operand in operands for name in _prove_binary(operand, builder, depth - 1)]

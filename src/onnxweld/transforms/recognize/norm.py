"""Recognizes LayerNorm and RMSNorm over the last axis, decomposed or as one operator."""

from dataclasses import dataclass

import onnx_ir as ir

from onnxweld.analysis.formulas import (
    extract_formula,
    find_arithmetic_operands,
    find_constant_operands,
    is_formula_close,
    iter_arithmetic_results,
    make_term,
)
from onnxweld.analysis.inference import Inference
from onnxweld.analysis.shape_rules import is_last_axis_reduction
from onnxweld.graph.nodes import (
    get_attribute,
    get_constant_tensor,
    get_input,
    get_input_permutations,
    get_inputs,
    get_op_name,
    get_producer,
    get_scalar,
    get_sole_consumer,
    is_used,
)
from onnxweld.ops import LAYER_NORM, get_operand, require_operand


@dataclass(frozen=True)
class Norm:
    x: ir.Value
    result: ir.Value
    is_centered: bool  # LayerNorm subtracts the mean; RMSNorm does not
    epsilon: float
    gain: ir.Value | None
    shift: ir.Value | None


def recognize_norm(node: ir.Node, inference: Inference) -> Norm | None:
    """Recognize a decomposed norm from `node`, the ReduceMean of the squares."""
    squares, dtype = get_input(node), inference.get_dtype(get_input(node))
    if not is_last_axis_reduction(node, inference.get_rank(squares)):
        return None
    base = next(
        (
            operand
            for operand in find_arithmetic_operands(squares)
            if is_formula_close(extract_formula(squares, [operand]), {make_term((operand, 2)): 1}, dtype)
        ),
        None,
    )
    if base is None:
        return None
    x, mean, variance = _read_statistics(base, node.outputs[0], inference)
    epsilon = 0.0
    if add := get_sole_consumer(variance, "Add"):
        epsilon_formula = extract_formula(add.outputs[0], [variance])
        if epsilon_formula is None or make_term() not in epsilon_formula:
            return None
        variance, epsilon = add.outputs[0], epsilon_formula[make_term()]
    for result in iter_arithmetic_results(variance):
        vectors = [
            vector
            for vector in find_constant_operands(result)
            if is_row_vector(vector, x, inference) and get_scalar(vector) is None
        ]
        formula = extract_formula(result, [x, mean or x, variance, *vectors]) or {}
        gain = next((vector for vector in vectors if make_term((x, 1), (variance, -0.5), (vector, 1)) in formula), None)
        shift = next((vector for vector in vectors if make_term((vector, 1)) in formula), None) if mean else None
        scaled = make_term((variance, -0.5), (gain, 1)) if gain else make_term((variance, -0.5))
        expected = {scaled | make_term((x, 1)): 1.0} | ({scaled | make_term((mean, 1)): -1.0} if mean else {})
        if is_formula_close(formula, expected | ({make_term((shift, 1)): 1.0} if shift else {}), dtype):
            if inference.get_shape(result) != inference.get_shape(x):
                return None
            if gain is None and shift is None:
                result, gain = _absorb_row_vector(result, "Mul", inference)
            if mean and shift is None:
                result, shift = _absorb_row_vector(result, "Add", inference)
            return Norm(x, result, mean is not None, epsilon, gain, shift)
    return None


def read_norm(node: ir.Node, inference: Inference) -> Norm | None:
    """Return the `Norm` that `node`, one of `NORM_OPS`, computes, or None if it is unsupported."""
    x, gain, shift = get_input(node), require_operand(node, "gain"), get_operand(node, "shift")
    if get_attribute(node, "axis", -1) not in (-1, inference.get_rank(x) - 1) or any(map(is_used, node.outputs[1:])):
        return None
    if not all(
        is_row_vector(vector, x, inference) and inference.get_dtype(vector) == inference.get_dtype(x)
        for vector in (gain, shift)
        if vector is not None
    ):
        return None
    return Norm(x, node.outputs[0], get_op_name(node) == LAYER_NORM, get_attribute(node, "epsilon", 1e-5), gain, shift)


def is_row_vector(value: ir.Value, reference: ir.Value, inference: Inference) -> bool:
    """Return whether `value` is a constant vector with one element for each column of `reference`."""
    if value.const_value is None or not 0 < inference.get_rank(value) <= inference.get_rank(reference):
        return False
    *leading, width = inference.get_shape(value)
    return width == inference.get_shape(reference)[-1] and all(size == 1 for size in leading)


def split_private_bias(value: ir.Value, inference: Inference) -> tuple[ir.Value, ir.Value | None]:
    """Split `value` into an operand and a constant bias, if it is such a sum and has one consumer."""
    add = get_producer(value, "Add")
    return split_bias(add, inference) if add is not None and get_sole_consumer(value) else (value, None)


def split_bias(add: ir.Node, inference: Inference) -> tuple[ir.Value, ir.Value | None]:
    """Return the other operand and the constant bias of `add`, or else its output and None."""
    permutations = (
        (x, bias)
        for x, bias in get_input_permutations(add)
        if get_constant_tensor(bias) is not None and is_row_vector(bias, x, inference)
    )
    return next(permutations, (add.outputs[0], None))


def _read_statistics(
    base: ir.Value, mean_square: ir.Value, inference: Inference
) -> tuple[ir.Value, ir.Value | None, ir.Value]:
    """Return the norm's input, its mean if that is subtracted, and its variance, from the `mean_square` of `base`."""
    x, subtracted_mean, variance = base, None, mean_square
    if difference := get_sole_consumer(mean_square, "Sub"):
        for mean in _find_row_means(base, inference):
            if extract_formula(difference.outputs[0], [mean_square, mean]) == {
                make_term((mean_square, 1)): 1,
                make_term((mean, 2)): -1,
            }:
                subtracted_mean, variance = mean, _skip_variance_clamp(difference.outputs[0])
    # A centered tensor has mean zero, but Keras still computes that mean and subtracts its square.
    if (centering := get_producer(base, "Sub")) and get_input(centering, 1) in _find_row_means(
        get_input(centering), inference
    ):
        x, subtracted_mean = get_input(centering), get_input(centering, 1)
    return x, subtracted_mean, variance


def _find_row_means(x: ir.Value, inference: Inference) -> list[ir.Value]:
    means = (
        node
        for node in x.consumers()
        if get_op_name(node) == "ReduceMean" and is_last_axis_reduction(node, inference.get_rank(x))
    )
    return [node.outputs[0] for node in means]


def _skip_variance_clamp(variance: ir.Value) -> ir.Value:
    """Skip a clamp of `variance` at 0. Models add one because rounding can make a difference of means negative."""
    clamp = get_sole_consumer(variance, "Max", "Relu", "Clip")
    if clamp is None or get_operand(clamp, "max") is not None:
        return variance
    return clamp.outputs[0] if all(x is variance or get_scalar(x) == 0 for x in get_inputs(clamp)) else variance


def _absorb_row_vector(value: ir.Value, op: str, inference: Inference) -> tuple[ir.Value, ir.Value | None]:
    node = get_sole_consumer(value, op)
    for x, vector in get_input_permutations(node) if node is not None else ():
        if node is not None and x is value and is_row_vector(vector, value, inference):
            return node.outputs[0], vector
    return value, None

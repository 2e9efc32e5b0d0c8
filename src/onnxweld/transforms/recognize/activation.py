"""Recognizes GELU in its three forms, and SiLU."""

import math
from dataclasses import dataclass
from typing import Literal

import onnx_ir as ir

from onnxweld.analysis.formulas import (
    extract_formula,
    find_arithmetic_operands,
    is_formula_close,
    iter_arithmetic_results,
    make_term,
)
from onnxweld.analysis.inference import Inference
from onnxweld.graph.nodes import get_input, get_op_name

_TANH_SLOPE = math.sqrt(2 / math.pi)
_TANH_CUBIC = 0.044715


@dataclass(frozen=True)
class Activation:
    form: Literal["erf", "tanh", "sigmoid"]
    x: ir.Value
    result: ir.Value
    alpha: float = 1.0  # of x * sigmoid(alpha * x)


def recognize_activation(node: ir.Node, inference: Inference) -> Activation | None:
    """Recognize an activation from `node`, its Erf, Tanh or Sigmoid."""
    gate, dtype = node.outputs[0], inference.get_dtype(get_input(node))
    for x in find_arithmetic_operands(get_input(node)):
        argument_formula, linear_term, gated_term = (
            extract_formula(get_input(node), [x]),
            make_term((x, 1)),
            make_term((x, 1), (gate, 1)),
        )
        if argument_formula is None or linear_term not in argument_formula:
            continue
        form: Literal["erf", "tanh", "sigmoid"]
        if get_op_name(node) == "Erf":
            form, expected_argument, expected_result = (
                "erf",
                {linear_term: math.sqrt(0.5)},
                {linear_term: 0.5, gated_term: 0.5},
            )
        elif get_op_name(node) == "Tanh":
            expected_argument = {linear_term: _TANH_SLOPE, make_term((x, 3)): _TANH_SLOPE * _TANH_CUBIC}
            form, expected_result = "tanh", {linear_term: 0.5, gated_term: 0.5}
        else:
            form, expected_argument, expected_result = (
                "sigmoid",
                {linear_term: argument_formula[linear_term]},
                {gated_term: 1.0},
            )
        if is_formula_close(argument_formula, expected_argument, dtype):
            for result in iter_arithmetic_results(gate):
                if is_formula_close(extract_formula(result, [x, gate]), expected_result, dtype) and inference.get_shape(
                    result
                ) == inference.get_shape(x):
                    return Activation(form, x, result, argument_formula[linear_term])
    return None

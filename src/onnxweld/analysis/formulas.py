"""Element-wise arithmetic normalized to a sum of products, independent of operand order and grouping."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping

import onnx_ir as ir

from onnxweld.graph.nodes import get_constant_tensor, get_input, get_inputs, get_op_name, get_producer, get_scalar

type FormulaTerm = frozenset[tuple[ir.Value, float]]  # (variable, exponent) pairs
type Formula = Mapping[FormulaTerm, float]
ARITHMETIC_OPS = ("Add", "Sub", "Mul", "Div", "Neg", "Pow", "Reciprocal", "Sqrt")
MAX_DEPTH = 8
MAX_TERMS = 8
MAX_CONSUMER_RESULTS = 12


def make_term(*factors: tuple[ir.Value, float]) -> FormulaTerm:
    return frozenset(factors)


def extract_formula(value: ir.Value, variables: Collection[ir.Value], depth: int = MAX_DEPTH) -> Formula | None:
    """Return `value` as a formula of `variables` and constant scalars, or None if it depends on anything else."""
    if value in variables:
        return {make_term((value, 1)): 1.0}
    if (scalar_value := get_scalar(value)) is not None:
        return {make_term(): scalar_value}
    node = get_producer(value, *ARITHMETIC_OPS)
    if node is None or not depth:
        return None
    parts = [
        part for operand in get_inputs(node) if (part := extract_formula(operand, variables, depth - 1)) is not None
    ]
    result: Formula | None = None
    match get_op_name(node), parts:
        case "Add" | "Sub", [a, b]:
            sign = 1 if get_op_name(node) == "Add" else -1
            result = {key: a.get(key, 0) + sign * b.get(key, 0) for key in {**a, **b}}
        case "Neg", [a]:
            result = {key: -coefficient for key, coefficient in a.items()}
        case "Mul", [a, b]:
            result = _multiply_formulas(a, b)
        case "Div", [a, b]:
            inverse = _raise_to_power(b, -1)
            result = None if inverse is None else _multiply_formulas(a, inverse)
        case "Pow", [a, _] if (exponent := get_scalar(get_input(node, 1))) is not None:
            result = _raise_to_power(a, exponent)
        case "Reciprocal" | "Sqrt", [a]:
            result = _raise_to_power(a, 0.5 if get_op_name(node) == "Sqrt" else -1)
    return result if result is not None and len(result) <= MAX_TERMS else None


def is_formula_close(formula: Formula | None, expected: Formula, dtype: ir.DataType) -> bool:
    """Return whether `formula` equals `expected`, up to the rounding of constants in source code and in `dtype`."""
    tolerance = {ir.DataType.FLOAT16: 2e-3, ir.DataType.BFLOAT16: 1e-2}.get(dtype, 1e-5)
    if formula is None or formula.keys() != expected.keys():
        return False
    return all(math.isclose(formula[key], expected[key], rel_tol=tolerance) for key in expected)


def find_arithmetic_operands(value: ir.Value) -> list[ir.Value]:
    """Return `value` and the non-constant values that it is computed from by arithmetic, nearest first."""
    visited, frontier = {value: None}, [value]
    for _ in range(MAX_DEPTH):
        producers = (node for item in frontier if (node := get_producer(item, *ARITHMETIC_OPS)) is not None)
        frontier = [
            operand
            for node in producers
            for operand in get_inputs(node)
            if get_constant_tensor(operand) is None and operand not in visited
        ]
        visited.update(dict.fromkeys(frontier))
    return list(visited)


def find_constant_operands(value: ir.Value) -> list[ir.Value]:
    """Return the initializers that `value` is computed from by arithmetic."""
    producers = (
        node for item in find_arithmetic_operands(value) if (node := get_producer(item, *ARITHMETIC_OPS)) is not None
    )
    return [operand for node in producers for operand in get_inputs(node) if operand.const_value is not None]


def iter_arithmetic_results(value: ir.Value) -> Iterator[ir.Value]:
    """Yield the results of arithmetic on `value` within its graph, nearest first."""
    results = [value]
    for source in results:
        for node in source.consumers():
            if len(results) > MAX_CONSUMER_RESULTS:
                return
            if get_op_name(node) in ARITHMETIC_OPS and node.graph is value.graph and node.outputs[0] not in results:
                results.append(node.outputs[0])
                yield results[-1]


def _multiply_formulas(a: Formula, b: Formula) -> Formula:
    total: dict[FormulaTerm, float] = {}
    for left, left_coefficient in a.items():
        for right, right_coefficient in b.items():
            powers = Counter(dict(left))
            powers.update(dict(right))
            key = make_term(*powers.items())
            total[key] = total.get(key, 0) + left_coefficient * right_coefficient
    return total


def _raise_to_power(base: Formula, exponent: float) -> Formula | None:
    if len(base) != 1:
        return None
    ((product, coefficient),) = base.items()
    # A root of an even power discards the sign: sqrt(x * x) is not x.
    if coefficient <= 0 or abs(exponent) > 4 or (exponent % 1 and any(power % 2 == 0 for _, power in product)):
        return None
    return {make_term(*((variable, power * exponent) for variable, power in product)): coefficient**exponent}

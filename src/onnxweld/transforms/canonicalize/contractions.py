"""Converts Einsum and Gemm to MatMul."""

import onnx_ir as ir

from onnxweld.algebra.dims import Shape, multiply_dims
from onnxweld.analysis.shape_rules import parse_einsum_equation
from onnxweld.graph.nodes import FLOAT_DTYPES, get_attribute, get_input, get_inputs, get_producer, get_sole_consumer
from onnxweld.ops import get_operand
from onnxweld.rewrite.builder import Builder
from onnxweld.rewrite.rule import rule


@rule("contractions", "Einsum")
def convert_einsum_to_matmul(node: ir.Node, builder: Builder) -> ir.Value | None:
    inference, factors = builder.inference, get_inputs(node)
    if len(factors) != 2 or inference.get_dtype(factors[0]) not in FLOAT_DTYPES:
        return None
    left, right, result = parse_einsum_equation(
        get_attribute(node, "equation"), [inference.get_rank(value) for value in factors]
    )
    if result and result[-1] not in right:
        left, right, factors = right, left, factors[::-1]
    summed = [label for label in left if label not in result]
    if any(len(set(labels)) < len(labels) for labels in (left, right)) or not summed:
        return None
    sizes = [dict(zip(s, inference.get_shape(x), strict=True)) for s, x in zip((left, right), factors, strict=True)]
    if set(summed) != set(right) - set(result) or not all(
        inference.shape_env.assume_equal(sizes[0][label], sizes[1][label]) for label in summed
    ):
        return None
    columns = [label for label in result if label not in left]
    # One left-only label becomes the row axis. Prefer a dynamic one, which is most likely the token axis.
    left_only = [label for label in result if label not in right]
    rows = sorted(left_only, key=lambda label: not isinstance(sizes[0][label], int))[-1:]
    batch = [label for label in result if label not in rows + columns]

    def arrange_operand(side: int, groups: list[list[str]]) -> ir.Value:
        labels = (left, right)[side]
        order = [labels.index(label) for group in groups for label in group if label in labels]
        shape = [multiply_dims(sizes[side].get(label, 1) for label in group) for group in groups]
        return builder.reshape(builder.transpose(factors[side], order), shape)

    batched = [[label] for label in batch]
    right_batch = batched if any(label in right for label in batch) else []
    a, b = arrange_operand(0, [*batched, rows, summed]), arrange_operand(1, [*right_batch, summed, columns])
    output = builder.op("MatMul", a, b)
    output = builder.reshape(
        output, [*inference.get_shape(output)[: len(batch) + len(rows)], *(sizes[1][label] for label in columns)]
    )
    return builder.transpose(output, [(batch + rows + columns).index(label) for label in result])


@rule("contractions", "Gemm")
def convert_gemm_to_matmul(node: ir.Node, builder: Builder) -> ir.Value | None:
    """Convert a Gemm of two activations, or one whose tokens were flattened only because Gemm requires rank 2."""
    inference, bias, result = builder.inference, get_operand(node, "bias"), node.outputs[0]
    token_shape = _find_unflattened_shape(node, builder)
    has_weights = any(x.const_value is not None for x in get_inputs(node)[:2])
    if inference.get_dtype(result) not in FLOAT_DTYPES or (token_shape is None and has_weights):
        return None
    a, b = (
        builder.transpose(get_input(node, i), [1, 0] if get_attribute(node, f"trans{side}") else [])
        for i, side in enumerate("AB")
    )
    a = a if token_shape is None else builder.reshape(a, [*token_shape, inference.get_shape(a)[-1]])
    output = builder.emit_scaled(builder.op("MatMul", a, b), get_attribute(node, "alpha", 1.0))
    if bias is not None and get_attribute(node, "beta", 1.0):
        output = builder.op("Add", output, builder.emit_scaled(bias, get_attribute(node, "beta", 1.0)))
    return builder.reshape(output, inference.get_shape(result))


def _find_unflattened_shape(gemm: ir.Node, builder: Builder) -> Shape | None:
    """Return the leading dimensions that are flattened before or restored after `gemm`, if there are several."""
    inference, a, bias, result = builder.inference, get_input(gemm), get_operand(gemm, "bias"), gemm.outputs[0]
    if (
        get_attribute(gemm, "transA")
        or get_attribute(gemm, "alpha", 1.0) != 1
        or (bias is not None and inference.get_rank(bias) > 1)
    ):
        return None
    pairs = [(a, get_input(input_reshape))] if (input_reshape := get_producer(a, "Reshape", "Flatten")) else []
    pairs += [(result, output_reshape.outputs[0])] if (output_reshape := get_sole_consumer(result, "Reshape")) else []
    shapes = (
        inference.get_shape(unflattened)
        for flat, unflattened in pairs
        if inference.get_shape(unflattened)[-1:] == inference.get_shape(flat)[-1:]
    )
    return next((shape[:-1] for shape in shapes if len(shape) > 2), None)

"""Recognizes projections whose input is quantized dynamically, with a per-tensor scale."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxweld.algebra.layout import Layout
from onnxweld.analysis.inference import Inference
from onnxweld.analysis.views import trace_view
from onnxweld.graph.nodes import (
    F32,
    Array,
    get_constant,
    get_constant_tensor,
    get_input,
    get_input_permutations,
    get_producer,
)
from onnxweld.ops import DYNAMIC_MATMUL, MATMUL_INTEGER, MATMUL_INTEGER_TO_FLOAT, get_operands


@dataclass(frozen=True)
class IntegerProjection:
    """The `columns` of `(quantized x - its zero point) @ (weight - zero_points) * scales + bias`, up to a broadcast."""

    x: ir.Value
    weight: ir.TensorProtocol
    scales: Array
    zero_points: Array
    bias: Array
    columns: Array


def recognize_integer_projection(value: ir.Value, inference: Inference) -> IntegerProjection | None:
    view = trace_view(_strip_batch_expand(value, inference), inference)
    product, bias = view.source, None
    shape = inference.get_shape(product)
    *row_axes, column_axis = view.layout.axes
    if len(shape) != 3 or view.scale != 1 or tuple(row_axes) != Layout.from_shape(shape).axes[:-1]:
        return None
    if not all(isinstance(extent, int) for factor in (*column_axis, [view.layout.offset]) for extent in factor):
        return None
    sizes, strides = np.array([(1, 0), *column_axis]).T
    columns = strides @ np.indices(sizes).reshape(len(sizes), -1) + view.layout.offset
    if add := get_producer(product, "Add"):
        product, bias = next(
            (
                (x, b)
                for x, b in get_input_permutations(add)
                if get_constant_tensor(b) and inference.get_shape(b) == shape[2:]
            ),
            (product, None),
        )
    named_operands = _read_integer_product(_strip_batch_expand(product, inference))
    if (
        "x" not in named_operands
        or (weight := get_constant_tensor(named_operands.get("weights"))) is None
        or len(weight.shape) != 2
    ):
        return None
    vectors = [
        named_operands.get("weight_scales"),
        named_operands.get("weight_zero_points"),
        named_operands.get("bias"),
        bias,
    ]
    arrays = [np.zeros(1, weight.dtype.numpy()) if vector is None else get_constant(vector) for vector in vectors]
    column_vectors = [np.broadcast_to(array.ravel(), weight.shape.numpy()[1]) for array in arrays if array is not None]
    if len(column_vectors) < len(arrays) or inference.get_dtype(product) != F32:
        return None
    scales, zero_points, kernel_bias, added_bias = column_vectors
    return IntegerProjection(
        named_operands["x"], weight, scales, zero_points, np.add(kernel_bias, added_bias, dtype=np.float32), columns
    )


def _strip_batch_expand(x: ir.Value, inference: Inference) -> ir.Value:
    """Skip an Expand of the batch axis of `x`, which a mask causes in a first layer and which preserves the scale."""
    expand = get_producer(x, "Expand")
    return (
        get_input(expand) if expand and inference.get_shape(get_input(expand))[1:] == inference.get_shape(x)[1:] else x
    )


def _read_integer_product(output: ir.Value) -> dict[str, ir.Value]:
    """Return the operands of DynamicQuantizeMatMul from any of its three idioms, or an empty dict."""
    if node := get_producer(output, DYNAMIC_MATMUL):
        return get_operands(node)
    if node := get_producer(output, MATMUL_INTEGER_TO_FLOAT):
        return _strip_dynamic_quantization(get_operands(node))
    for cast, factors in get_input_permutations(node) if (node := get_producer(output, "Mul")) else ():
        cast_node, scale_product = get_producer(cast, "Cast"), get_producer(factors, "Mul")
        if cast_node and scale_product and (product := get_producer(get_input(cast_node), MATMUL_INTEGER)):
            for input_scale, scales in get_input_permutations(scale_product):
                if product_operands := _strip_dynamic_quantization(
                    get_operands(product) | {"x_scale": input_scale, "weight_scales": scales}
                ):
                    return product_operands
    return {}


def _strip_dynamic_quantization(named_operands: dict[str, ir.Value]) -> dict[str, ir.Value]:
    node = get_producer(named_operands["x"], "DynamicQuantizeLinear")
    if node is None or tuple(node.outputs) != (
        named_operands["x"],
        named_operands.get("x_scale"),
        named_operands.get("x_zero_point"),
    ):
        return {}
    return named_operands | {"x": get_input(node)}

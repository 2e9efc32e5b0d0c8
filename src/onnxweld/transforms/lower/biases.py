"""Fuses a bias into the preceding integer MatMul."""

import onnx_ir as ir

from onnxweld.graph.nodes import get_op_name, get_producer, get_sole_consumer
from onnxweld.ops import MATMUL_INTEGER_TO_FLOAT, get_operand, get_operands, require_operand
from onnxweld.rewrite.builder import Builder
from onnxweld.rewrite.rule import rule
from onnxweld.transforms.recognize.norm import split_bias


@rule("product-bias", "Add")
def fuse_matmul_bias(node: ir.Node, builder: Builder) -> ir.Value | None:
    """Fuse a bias Add into MatMulIntegerToFloat, which adds it while converting its accumulators to floats."""
    unbiased, bias = split_bias(node, builder.inference)
    matmul = get_producer(unbiased, MATMUL_INTEGER_TO_FLOAT)
    if bias is None or matmul is None or not get_sole_consumer(unbiased) or get_operand(matmul, "bias"):
        return None
    if builder.inference.get_rank(require_operand(matmul, "x_scale")):  # a per-row scale would apply to the bias too
        return None
    return builder.emit_kernel(get_op_name(matmul), get_operands(matmul) | {"bias": builder.reshape_to_vector(bias)})[0]

"""The kernels of layers with a fixed-size state. Their operands have shape [batch, tokens, channels]."""

import onnx_ir as ir

from onnxweld.graph.nodes import get_attribute
from onnxweld.ops import require_operand
from onnxweld.ops.definitions import define_op
from onnxweld.ops.value_info import ShapeContext, ValueInfo, infer_same_as_input, make_output_info


def _infer_linear_attention(node: ir.Node, context: ShapeContext) -> list[ValueInfo]:
    value_shape, state_shape = (
        context.get_shape(require_operand(node, "value")),
        context.get_shape(require_operand(node, "past_state")),
    )
    group_size = max(get_attribute(node, "q_num_heads") // get_attribute(node, "kv_num_heads"), 1)
    return [
        make_output_info(node, context, [*value_shape[:2], value_shape[2] * group_size]),
        make_output_info(node, context, state_shape),
    ]


def _infer_convolution(node: ir.Node, context: ShapeContext) -> list[ValueInfo]:
    return [
        infer_same_as_input(node, context),
        make_output_info(node, context, context.get_shape(require_operand(node, "past_state"))),
    ]


LINEAR_ATTENTION = define_op(
    "ms.LinearAttention", "query key value past_state decay beta", "output present_state", infer=_infer_linear_attention
)
CAUSAL_CONV = define_op(
    "ms.CausalConvWithState", "x filters bias past_state", "output present_state", infer=_infer_convolution
)

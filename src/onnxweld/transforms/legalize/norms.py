"""Rewrites the two norms that ONNX Runtime accepts but the ONNX checker rejects."""

import onnx_ir as ir

from onnxweld.algebra.dims import multiply_dims
from onnxweld.graph.nodes import F16, get_op_name
from onnxweld.ops import LAYER_NORM, RMS_NORM, SIMPLIFIED_NORM, SKIP_RMS_NORM, STANDARD_ATTENTION_OPSET
from onnxweld.rewrite.builder import Builder
from onnxweld.rewrite.rule import rule
from onnxweld.transforms.decompose.kernels import emit_decomposed_norm
from onnxweld.transforms.recognize.norm import Norm, read_norm

LAYER_NORM_OPSET = 17


@rule("valid-norm", [LAYER_NORM, SIMPLIFIED_NORM], is_required=True)
def legalize_norm(node: ir.Node, builder: Builder) -> ir.Value | None:
    if get_op_name(node) == LAYER_NORM and builder.opset >= LAYER_NORM_OPSET:
        return None
    norm = read_norm(node, builder.inference)
    if norm is None or norm.gain is None:
        return None
    if norm.is_centered or not builder.target.supports_kernel(SKIP_RMS_NORM, builder.inference.get_dtype(norm.x)):
        return emit_decomposed_norm(norm, builder)  # the runtime fuses it again when it loads the model
    if builder.opset >= STANDARD_ATTENTION_OPSET and builder.target.name == "cpu":
        return builder.emit_kernel(RMS_NORM, {"x": norm.x, "gain": norm.gain}, axis=-1, epsilon=norm.epsilon)[0]
    return _emit_as_skip_norm(norm, norm.gain, builder)


def _emit_as_skip_norm(norm: Norm, gain: ir.Value, builder: Builder) -> ir.Value:
    """Emit the RMS `norm` as a skip norm, using norm(x + x, 4 * epsilon) == norm(x, epsilon).

    In fp16, x + x could overflow, so the skip operand is zero instead.
    """
    shape = builder.inference.get_shape(norm.x)
    leading_shape = [shape[0], multiply_dims(shape[1:-1])] if len(shape) > 2 else [multiply_dims(shape[:-1])]
    x = builder.reshape(norm.x, [*leading_shape, shape[-1]])
    is_fp16 = builder.target.converts_to_fp16 or builder.inference.get_dtype(x) == F16
    skip, epsilon = (builder.emit_scaled(x, 0), norm.epsilon) if is_fp16 else (x, 4 * norm.epsilon)
    [normalized] = builder.emit_kernel(
        SKIP_RMS_NORM, {"x": x, "skip": skip, "gain": builder.reshape_to_vector(gain)}, epsilon=epsilon
    )
    return builder.reshape(normalized, shape)

"""Quantizes a MatMul with constant weights to MatMulNBits or to an integer MatMul kernel."""

from functools import partial

import numpy as np
import onnx_ir as ir

from onnxweld.graph.nodes import F16, F32, Array, get_attributes, get_inputs, get_op_name
from onnxweld.ops import Feature, require_operand
from onnxweld.quantize.activations import ActivationQuantParams
from onnxweld.quantize.candidate import QuantizationCandidate
from onnxweld.quantize.gptq import QuantizedWeight
from onnxweld.quantize.layers import WeightMatrix, match_weight_matrix
from onnxweld.quantize.observers import Observer
from onnxweld.quantize.schemes import Fallbacks, Scheme
from onnxweld.quantize.weighted.storage import WeightStorage
from onnxweld.rewrite.builder import Builder
from onnxweld.rewrite.editor import Operand
from onnxweld.targets import Target
from onnxweld.transforms.recognize.routing import feeds_router

INT8_ACCURACY_LEVEL = 4  # the `accuracy_level` at which MatMulNBits quantizes its activations to int8
_BLOCKED_QUANTIZE_OPSET = 21  # the first in which QuantizeLinear has `block_size`


class MatMulOperator:
    """The `WeightedOperator` for a MatMul by a constant matrix."""

    def match_layer(self, node: ir.Node) -> WeightMatrix | None:
        """Match the weights of `node`, unless it is a router, where any error may select a different expert."""
        is_quantizable = get_op_name(node) == "MatMul" and not feeds_router(node.outputs[0])
        return match_weight_matrix(require_operand(node, "weights")) if is_quantizable else None

    def get_activation(self, node: ir.Node) -> ir.Value:
        return require_operand(node, "x")

    def create_observer(self, node: ir.Node) -> Observer:
        return Observer(str(self.get_activation(node).name))

    def adapt_schemes(self, fallbacks: Fallbacks, layer: WeightMatrix, target: Target) -> Fallbacks:
        return tuple(scheme for scheme in fallbacks if not scheme.requires_convolution)

    def supports_scheme(self, scheme: Scheme, layer: WeightMatrix, target: Target) -> bool:
        return True

    def emit_quantized(
        self, node: ir.Node, layer: WeightMatrix, candidate: QuantizationCandidate, storage: WeightStorage
    ) -> ir.Value:
        if candidate.scheme.is_fp16:
            return emit_fp16_node(node, layer, storage.builder)
        activation = emit_preconditioner(self.get_activation(node), layer, candidate, storage)
        return emit_quantized_matmul(activation, layer, candidate, storage)


def emit_fp16_node(node: ir.Node, layer: WeightMatrix, builder: Builder) -> ir.Value:
    """Emit `node` in fp16 between Casts. This serves sensitivity analysis only: `convert_to_fp16` builds the model."""
    fp16_inputs = (builder.op("Cast", value, to=int(F16)) for value in get_inputs(node))
    return builder.op(
        "Cast", builder.op(get_op_name(node), *fp16_inputs, **get_attributes(node)), to=int(layer.weight_tensor.dtype)
    )


def emit_preconditioner(
    activation: ir.Value, layer: WeightMatrix, candidate: QuantizationCandidate, storage: WeightStorage
) -> ir.Value:
    """Emit the smoothing and rotation of `activation`, whose last axis has the input channels of `layer`."""
    smoothing, rotation = candidate.preconditioner.smoothing, candidate.preconditioner.rotation
    if smoothing is not None:
        activation = storage.emit_smoothing(activation, smoothing, layer.weight_tensor.dtype, layer.in_channels)
        storage.smoothed_values[activation] = None
    if rotation is not None:
        activation = _emit_rotation(storage.builder, activation, rotation, layer.in_channels)
    return activation


def emit_quantized_matmul(
    activation: ir.Value, layer: WeightMatrix, candidate: QuantizationCandidate, storage: WeightStorage
) -> ir.Value:
    """Emit the product of the preconditioned, floating-point `activation` and the quantized weights of `layer`."""
    emit_matmul = _emit_blockwise_matmul if candidate.scheme.is_blockwise else _emit_per_channel_matmul
    return emit_matmul(activation, layer, candidate, storage)


def emit_integer_kernel(
    activation: ir.Value,
    layer: WeightMatrix,
    candidate: QuantizationCandidate,
    storage: WeightStorage,
    **extra_operands: Operand,
) -> ir.Value:
    """Emit the scheme's kernel on `activation` and the per-channel int8 weights of `layer`."""
    create_initializer = partial(storage.create_initializer, layer, candidate)
    shape = [layer.in_features, layer.out_features]
    weights = create_initializer("codes", ir.DataType.INT8, shape, QuantizedWeight.to_int8)
    scales = create_initializer(
        "scales", layer.weight_tensor.dtype, [layer.out_features], lambda weight: weight.scales[:, 0]
    )
    operands = {"x": activation, "weights": weights, "weight_scales": scales, **extra_operands}
    return storage.builder.emit_kernel(candidate.scheme.kernel, operands)[0]


def _emit_blockwise_matmul(
    activation: ir.Value, layer: WeightMatrix, candidate: QuantizationCandidate, storage: WeightStorage
) -> ir.Value:
    builder, scheme, target = storage.builder, candidate.scheme, storage.builder.target
    quantizes_activations = target.provider == "cpu"
    # The CPU provider would insert a Cast of fp16 scales, and its int8 path ignores scales that are not constant,
    # which they are only if the runtime folds that Cast.
    dtype = F32 if quantizes_activations else layer.weight_tensor.dtype
    has_default_zero_point = target.has_capability(Feature.DEFAULT_ZERO_POINT)
    product = builder.op(
        scheme.kernel,
        activation if dtype == layer.weight_tensor.dtype else builder.op("Cast", activation, to=int(dtype)),
        *storage.create_blockwise_initializers(layer, candidate, dtype, has_default_zero_point=has_default_zero_point),
        K=layer.in_features,
        N=layer.out_features,
        bits=scheme.bits,
        block_size=scheme.get_block_size(layer.in_features),
        accuracy_level=INT8_ACCURACY_LEVEL if quantizes_activations else None,
    )
    return builder.cast(product, layer.weight_tensor.dtype) if dtype != layer.weight_tensor.dtype else product


def _emit_per_channel_matmul(
    activation: ir.Value, layer: WeightMatrix, candidate: QuantizationCandidate, storage: WeightStorage
) -> ir.Value:
    builder, params = storage.builder, candidate.preconditioner.activation_params
    emit_kernel = partial(emit_integer_kernel, layer=layer, candidate=candidate, storage=storage)
    zero_point = np.uint8(params.zero_point)
    if params.scale is not None:
        scale = np.float32(params.scale)
        quantized = builder.op("QuantizeLinear", activation, scale, zero_point)
        return emit_kernel(quantized, x_scale=scale, x_zero_point=zero_point)
    if candidate.scheme.is_per_tensor:
        return emit_kernel(activation)
    scales = emit_row_scales(builder, activation, params)
    quantized = _emit_row_quantization(builder, activation, scales, zero_point, layer.in_features)
    # The CPU kernel can apply row scales itself, on one thread. That saves one node per product in a decode step.
    if builder.signature.carried and _supports_row_scales(scales, builder):
        return emit_kernel(quantized, x_scale=scales, x_zero_point=zero_point)
    return builder.op("Mul", emit_kernel(quantized, x_scale=np.float32(1), x_zero_point=zero_point), scales)


def emit_row_scales(builder: Builder, activation: ir.Value, params: ActivationQuantParams) -> ir.Value:
    """Emit one scale per row of `activation`, so that the result for a token does not depend on other tokens."""
    if params.positive_levels == params.negative_levels:
        magnitudes = builder.reduce("ReduceMax", builder.op("Abs", activation), -1, keepdims=True)
    else:
        maxima, minima = (
            builder.reduce(op_type, activation, -1, keepdims=True) for op_type in ("ReduceMax", "ReduceMin")
        )
        level_ratio = np.float32(-params.positive_levels / params.negative_levels)
        magnitudes = builder.op("Max", maxima, builder.op("Mul", minima, level_ratio))
    return builder.op("Mul", magnitudes, np.float32(1 / params.positive_levels))


def _supports_row_scales(scales: ir.Value, builder: Builder) -> bool:
    """Return whether QuantizeLinear and the MatMul kernel can take `scales` as an operand."""
    has_row_axis = len(builder.inference.get_value_info(scales).shape or ()) > 1
    return (
        has_row_axis
        and builder.opset >= _BLOCKED_QUANTIZE_OPSET
        and builder.target.has_capability(Feature.SCALE_PER_ROW)
    )


def _emit_row_quantization(
    builder: Builder, activation: ir.Value, scales: ir.Value, zero_point: np.uint8, in_features: int
) -> ir.Value:
    """Emit the uint8 form of `activation`, with one of `scales` per row.

    An all-zero row divides to NaN and gets arbitrary codes, but the product with its zero scale is zero again.
    """
    inference = builder.inference
    if not _supports_row_scales(scales, builder):
        return builder.op("QuantizeLinear", builder.op("Div", activation, scales), np.float32(1), zero_point)
    # A shape that derives from the model's inputs is computed once for all layers.
    is_shape_known = inference.is_complete(inference.get_value_info(scales))
    shape = builder.emit_shape(inference.get_shape(scales)) if is_shape_known else builder.op("Shape", scales)
    zero_points = builder.op("Expand", zero_point, shape)
    return builder.op("QuantizeLinear", activation, scales, zero_points, axis=-1, block_size=in_features)


def _emit_rotation(builder: Builder, activation: ir.Value, rotation: Array, in_channels: int) -> ir.Value:
    shape, block_size = builder.inference.get_value_info(activation).shape, len(rotation)
    leading_dims = [0] * (len(shape) - 1) if shape else [-1]
    blocks = builder.op("Reshape", activation, [*leading_dims, in_channels // block_size, block_size])
    rotated = builder.op("MatMul", blocks, rotation)
    return builder.op("Reshape", rotated, [*leading_dims, in_channels] if shape else builder.op("Shape", activation))

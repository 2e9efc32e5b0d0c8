"""Quantizes an image convolution to QLinearConv, whose output stays uint8 through Relu, MaxPool and Add.

The runtime keeps such a chain in channels-last layout, and transposes only at its ends.
"""

from collections.abc import Mapping
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxweld.graph.nodes import F32, INT32, Array, get_attributes, get_constant, get_input, get_op_name
from onnxweld.ops import INTEGER_ADD, INTEGER_CONV, get_operand
from onnxweld.quantize.activations import StaticRange
from onnxweld.quantize.candidate import QuantizationCandidate
from onnxweld.quantize.gptq import QuantizedWeight
from onnxweld.quantize.layers import WeightMatrix
from onnxweld.quantize.ranges import get_uint8_operands, is_image_convolution
from onnxweld.quantize.schemes import STATIC_INPUT_OUTPUT, UNCHANGED, Fallbacks
from onnxweld.quantize.weighted.convolution import ConvolutionOperator
from onnxweld.quantize.weighted.matmul import emit_fp16_node
from onnxweld.quantize.weighted.storage import WeightStorage
from onnxweld.rewrite.editor import Operand
from onnxweld.targets import CostModel, Target

# The kernel multiplies this many channels at once. With another channel count, the pairs of weights that it sums in
# int16 are not those that `quantize_matrix` bounds.
_CHANNEL_ALIGNMENT = 4
_MAX_INT32_BIAS = 2.0**30


class ImageConvolutionOperator(ConvolutionOperator):
    """The `WeightedOperator` for a Conv with two or more spatial axes."""

    def match_layer(self, node: ir.Node) -> WeightMatrix | None:
        layer = self.match_conv_weight(node) if is_image_convolution(node) else None
        return layer if layer and layer.in_channels % _CHANNEL_ALIGNMENT == 0 else None

    def adapt_schemes(self, fallbacks: Fallbacks, layer: WeightMatrix, target: Target) -> Fallbacks:
        return tuple(scheme for scheme in fallbacks if scheme.quantizes_output or not scheme.is_integer)

    def emit_quantized(
        self, node: ir.Node, layer: WeightMatrix, candidate: QuantizationCandidate, storage: WeightStorage
    ) -> ir.Value:
        if candidate.scheme.is_fp16:
            return emit_fp16_node(node, layer, storage.builder)
        statistics = candidate.statistics
        assert statistics is not None and statistics.input_range is not None
        ranges, input_range = statistics.static_ranges, statistics.input_range
        output_range, node_bias = ranges[str(node.outputs[0].name)], get_constant(get_operand(node, "bias"))
        bias = np.zeros(layer.out_features) if node_bias is None else node_bias.astype(np.float64)

        def compute_product_scales(weight: QuantizedWeight) -> Array:
            return np.asarray(weight.scales[:, 0].astype(np.float64) * input_range.scale)

        def compute_accumulator_scales(weight: QuantizedWeight) -> Array:
            """Return the scale of each channel's int32 sum, increased where the bias would otherwise overflow."""
            return np.maximum(compute_product_scales(weight), np.abs(bias) / _MAX_INT32_BIAS)

        def compute_filters(weight: QuantizedWeight) -> Array:
            codes = np.trunc(weight.to_int8() * (compute_product_scales(weight) / compute_accumulator_scales(weight)))
            out_channels, in_channels, *kernel = layer.weight_tensor.shape.numpy()
            return np.array(np.moveaxis(codes.T.reshape(out_channels, *kernel, in_channels), -1, 1), np.int8)

        def compute_weight_scales(weight: QuantizedWeight) -> Array:
            scales = compute_accumulator_scales(weight) / input_range.scale / output_range.channel_factors
            return np.asarray(scales, np.float32)

        def compute_bias(weight: QuantizedWeight) -> Array:
            return np.asarray(np.rint(bias / compute_accumulator_scales(weight)), np.int32)

        create_initializer = partial(storage.create_initializer, layer, candidate)
        operands = {
            **_build_operands("x", _emit_uint8_value(get_input(node), ranges, storage), input_range),
            "weights": create_initializer(
                "codes", ir.DataType.INT8, list(layer.weight_tensor.shape.numpy()), compute_filters
            ),
            "weight_scales": create_initializer("scales", F32, [layer.out_features], compute_weight_scales),
            "weight_zero_points": np.int8(0),
            "scale": output_range.scale,
            "zero_point": output_range.zero_point,
            "bias": create_initializer("bias", INT32, [layer.out_features], compute_bias),
        }
        output = storage.builder.emit_kernel(INTEGER_CONV, operands, **get_attributes(node))[0]
        return _emit_dequantization(output, output_range, storage)


def is_uint8_faster(
    node: ir.Node, layer: WeightMatrix, ranges: Mapping[str, StaticRange], cost_model: CostModel
) -> bool:
    """Return whether QLinearConv is faster for `node`, including conversions where it adjoins no other convolution."""
    if not is_image_convolution(node) or node.outputs[0].name not in ranges:
        return False

    def has_upstream_convolution(value: ir.Value) -> bool:
        producer = value.producer()
        return is_image_convolution(producer) or any(map(has_upstream_convolution, get_uint8_operands(producer)[:1]))

    def has_downstream_convolution(value: ir.Value) -> bool:
        successors = (consumer.outputs[0] for consumer in value.consumers() if get_uint8_operands(consumer))
        return any(map(is_image_convolution, value.consumers())) or any(map(has_downstream_convolution, successors))

    converted_channels = 0 if has_upstream_convolution(get_input(node)) else layer.in_channels
    converted_channels += 0 if has_downstream_convolution(node.outputs[0]) else layer.out_features
    uint8_latency = layer.estimate_latency(STATIC_INPUT_OUTPUT, layer.out_features, cost_model)
    float_latency = layer.estimate_latency(UNCHANGED, layer.out_features, cost_model)
    return uint8_latency + cost_model.estimate_layout_conversion_latency(converted_channels) < float_latency


def _emit_uint8_value(value: ir.Value, ranges: Mapping[str, StaticRange], storage: WeightStorage) -> ir.Value:
    """Return the uint8 form of `value`, emitting a QuantizeLinear only if no uint8 chain can produce it."""
    builder, value_range = storage.builder, ranges[str(value.name)]
    if value in storage.uint8_values:
        return storage.uint8_values[value]
    if (quantized := _emit_uint8_chain(value, ranges, storage)) is not None:
        # Redirect the other consumers too, or the chain would be computed in both uint8 and floating point.
        dequantized = builder.op("Identity", _emit_dequantization(quantized, value_range, storage))
        storage.uint8_values[dequantized] = quantized
        builder.replace_value(value, dequantized)
        return quantized
    smoothed = builder.op("Mul", value, _align_to_channel_axis(1 / value_range.channel_factors, value, storage))
    return builder.op("QuantizeLinear", smoothed, value_range.scale, value_range.zero_point)


def _emit_uint8_chain(value: ir.Value, ranges: Mapping[str, StaticRange], storage: WeightStorage) -> ir.Value | None:
    """Emit the uint8 form of `value` from existing uint8 values, or return None if that needs floating point."""
    node, builder = value.producer(), storage.builder
    if value in storage.uint8_values or node is None or value.name not in ranges or not get_uint8_operands(node):
        return storage.uint8_values.get(value)
    output_range, op_name = ranges[str(value.name)], get_op_name(node)
    input_ranges = [ranges.get(str(source.name)) for source in get_uint8_operands(node)]
    if not all(
        input_range
        and input_range.channel_factors is output_range.channel_factors
        and (op_name == "Add" or input_range.params == output_range.params)
        for input_range in input_ranges
    ):
        return None
    inputs = [_emit_uint8_chain(source, ranges, storage) for source in get_uint8_operands(node)]
    if any(quantized is None for quantized in inputs) or (op_name == "Relu" and output_range.zero_point):
        return None
    if op_name == "Add":
        operands = _build_operands("x", inputs[0], input_ranges[0]) | _build_operands(
            "other", inputs[1], input_ranges[1]
        )
        return builder.emit_kernel(
            INTEGER_ADD, operands | {"scale": output_range.scale, "zero_point": output_range.zero_point}
        )[0]
    # With a zero point of 0, saturation has already applied the Relu.
    return inputs[0] if op_name == "Relu" else builder.op(op_name, inputs[0], **get_attributes(node))


def _build_operands(name: str, value: ir.Value | None, value_range: StaticRange | None) -> dict[str, Operand]:
    """Return the operand `name` of a QLinear operator, with its scale and zero point."""
    assert value_range is not None
    return {name: value, f"{name}_scale": value_range.scale, f"{name}_zero_point": value_range.zero_point}


def _emit_dequantization(quantized: ir.Value, value_range: StaticRange, storage: WeightStorage) -> ir.Value:
    builder = storage.builder
    smoothed = builder.op("DequantizeLinear", quantized, value_range.scale, value_range.zero_point)
    dequantized = builder.op("Mul", smoothed, _align_to_channel_axis(value_range.channel_factors, quantized, storage))
    storage.uint8_values[dequantized] = quantized
    return dequantized


def _align_to_channel_axis(vector: Array, feature_map: ir.Value, storage: WeightStorage) -> Array:
    """Reshape `vector` so that it broadcasts along axis 1 of `feature_map`."""
    return vector.reshape(-1, *[1] * (storage.builder.inference.get_rank(feature_map) - 2))

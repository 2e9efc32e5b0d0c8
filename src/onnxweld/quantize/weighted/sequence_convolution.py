"""Quantizes a 1-D convolution as a matrix multiplication over its patches.

Activation scales are per patch or per segment and never per tensor, since the amplitude of audio varies over time.
"""

import numpy as np
import onnx_ir as ir

from onnxweld.analysis.convolution import ConvGeometry
from onnxweld.graph.nodes import F32
from onnxweld.ops import Feature, get_operand
from onnxweld.quantize.candidate import QuantizationCandidate
from onnxweld.quantize.layers import WeightMatrix
from onnxweld.quantize.schemes import PER_SEGMENT, PER_TOKEN, UNCHANGED, Fallbacks, Scheme
from onnxweld.quantize.weighted.convolution import ConvolutionOperator
from onnxweld.quantize.weighted.matmul import (
    emit_fp16_node,
    emit_integer_kernel,
    emit_preconditioner,
    emit_quantized_matmul,
    emit_row_scales,
)
from onnxweld.quantize.weighted.storage import WeightStorage
from onnxweld.targets import Target
from onnxweld.transforms.convolution.frames import (
    emit_frame_count,
    emit_output_count,
    emit_scaled_count,
    emit_windows,
    gather_frames,
    get_tap_offsets,
    transpose_frames,
)

_SEGMENT_LENGTH = 128  # output frames that share one scale
_MAX_LATENCY_RATIO = 0.9  # of the latency in floating point


class SequenceConvolutionOperator(ConvolutionOperator):
    """The `WeightedOperator` for a Conv with one spatial axis."""

    def match_layer(self, node: ir.Node) -> WeightMatrix | None:
        layer = self.match_conv_weight(node)
        return layer if layer and len(layer.weight_tensor.shape) == 3 else None

    def adapt_schemes(self, fallbacks: Fallbacks, layer: WeightMatrix, target: Target) -> Fallbacks:
        """Drop the integer schemes that are not faster: with few channels, the elementwise passes dominate."""

        def estimate_latency(scheme: Scheme) -> float:
            return layer.estimate_latency(scheme, layer.out_features, target.cost_model)

        def is_beneficial(scheme: Scheme) -> bool:
            is_dominated = scheme.is_per_segment and estimate_latency(PER_TOKEN) <= estimate_latency(PER_SEGMENT)
            is_faster = estimate_latency(scheme) < _MAX_LATENCY_RATIO * estimate_latency(UNCHANGED)
            return is_faster and not is_dominated and not scheme.is_per_tensor

        has_kernels = target.supports_kernel(Feature.INTEGER_CONVOLUTION, F32)
        return tuple(scheme for scheme in fallbacks if not scheme.is_integer or (has_kernels and is_beneficial(scheme)))

    def emit_quantized(
        self, node: ir.Node, layer: WeightMatrix, candidate: QuantizationCandidate, storage: WeightStorage
    ) -> ir.Value:
        builder, activation, geometry = storage.builder, self.get_activation(node), self.get_geometry(node)
        if candidate.scheme.is_fp16:
            return emit_fp16_node(node, layer, builder)
        frames = emit_preconditioner(transpose_frames(activation, builder), layer, candidate, storage)
        input_length = emit_frame_count(activation, builder)
        if candidate.scheme.is_per_segment:
            output = _emit_segmented_matmul(frames, input_length, geometry, layer, candidate, storage)
        else:
            patches = emit_windows(frames, input_length, geometry, layer.in_channels, builder)
            output = emit_quantized_matmul(patches, layer, candidate, storage)
        if bias := get_operand(node, "bias"):
            output = builder.op("Add", output, bias)
        return transpose_frames(output, builder)


def _emit_segmented_matmul(
    frames: ir.Value,
    input_length: ir.Value,
    geometry: ConvGeometry,
    layer: WeightMatrix,
    candidate: QuantizationCandidate,
    storage: WeightStorage,
) -> ir.Value:
    """Quantize each segment of `frames`, including its receptive field, and multiply the patches gathered as uint8."""
    builder, params = storage.builder, candidate.preconditioner.activation_params
    op, zero_point, [stride], in_channels = builder.op, np.uint8(params.zero_point), geometry.strides, layer.in_channels
    output_length = emit_output_count(input_length, geometry, builder)
    hop_length, segment_span = _SEGMENT_LENGTH * stride, (_SEGMENT_LENGTH - 1) * stride + geometry.kernel_span + 1
    frames = op("Pad", frames, [0, geometry.pads[0], 0, 0, geometry.pads[1] + hop_length, 0])
    segment_starts = op("Range", 0, emit_scaled_count(output_length, stride, builder), hop_length)
    segments = gather_frames(frames, segment_starts, range(segment_span), in_channels, builder)
    scales = emit_row_scales(builder, segments, params)
    flat_scales = op("Reshape", scales, [-1])
    quantized = op(
        "QuantizeLinear",
        op("Reshape", segments, [-1, segment_span * in_channels]),
        flat_scales,
        op("Expand", zero_point, op("Shape", flat_scales)),
        axis=0,
    )
    quantized = op("Reshape", op("Reshape", quantized, op("Shape", segments)), [0, -1, in_channels])
    output_indices = op("Range", 0, output_length, 1)
    segment_indices = op("Div", output_indices, _SEGMENT_LENGTH)
    patch_starts = op(
        "Add", emit_scaled_count(output_indices, stride, builder), op("Mul", segment_indices, segment_span - hop_length)
    )
    patches = gather_frames(quantized, patch_starts, get_tap_offsets(geometry), in_channels, builder)
    product = emit_integer_kernel(patches, layer, candidate, storage, x_scale=np.float32(1), x_zero_point=zero_point)
    return op("Mul", product, op("Gather", scales, segment_indices, axis=1))

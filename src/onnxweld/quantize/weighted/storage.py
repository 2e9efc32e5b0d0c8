"""Lazy initializers for quantized weights, which are computed only when their data is read."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import numpy as np
import onnx_ir as ir

from onnxweld.graph.nodes import Array
from onnxweld.quantize.activations import SYMMETRIC_ZERO_POINT
from onnxweld.quantize.candidate import QuantizationCandidate
from onnxweld.quantize.gptq import QuantizedWeight, pack_nibbles, quantize_layer
from onnxweld.quantize.layers import WeightMatrix
from onnxweld.rewrite.builder import Builder

ArrayExtractor = Callable[[QuantizedWeight], Array]


class WeightStorage:
    """The initializers and intermediate values that the quantized nodes of one model share."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.smoothed_values: dict[ir.Value, None] = {}  # an ordered set of activations after smoothing
        self.uint8_values: dict[ir.Value, ir.Value] = {}  # maps a float feature map to its uint8 form
        # A layer's codes, scales and zero points are read consecutively, so one cache entry suffices.
        self._quantize_layer = lru_cache(maxsize=1)(quantize_layer)

    def emit_smoothing(
        self, value: ir.Value, smoothing: Array, dtype: ir.DataType, channel_count: int | None = None
    ) -> ir.Value:
        """Emit the division of `value` by the first `channel_count` entries of `smoothing`, as a Mul."""
        factors = (1 / smoothing[:channel_count]).astype(dtype.numpy())
        initializer = self.builder.emit_lazy_weight(id(smoothing), "smoothing", dtype, factors.shape, lambda: factors)
        return self.builder.op("Mul", value, initializer)

    def create_blockwise_initializers(
        self,
        layer: WeightMatrix,
        candidate: QuantizationCandidate,
        scale_dtype: ir.DataType,
        *,
        has_default_zero_point: bool,
        leading_shape: Sequence[int] = (),
    ) -> list[ir.Value]:
        """Return the codes, scales and zero points of `layer`.

        Symmetric zero points are all 128, and are omitted if `has_default_zero_point`. A `leading_shape` replaces the
        `out_features` axis, and the blocks of codes are then flattened into one axis.
        """
        scheme, uint8 = candidate.scheme, ir.DataType.UINT8
        block_count = scheme.count_blocks(layer.in_features)
        bytes_per_block = scheme.get_block_size(layer.in_features) * scheme.bits // 8

        def pack_codes(codes: Array) -> Array:
            return pack_nibbles(codes) if scheme.bits == 4 else codes

        def create_array(suffix: str, dtype: ir.DataType, row_shape: list[int], extract: ArrayExtractor) -> ir.Value:
            shape = [*(leading_shape or [layer.out_features]), *row_shape]
            return self.create_initializer(
                layer, candidate, suffix, dtype, shape, lambda weight: extract(weight).reshape(shape)
            )

        codes_shape = [block_count * bytes_per_block] if leading_shape else [block_count, bytes_per_block]
        initializers = [
            create_array("codes", uint8, codes_shape, lambda weight: pack_codes(weight.codes)),
            create_array(
                "scales", scale_dtype, [block_count], lambda weight: weight.scales.astype(scale_dtype.numpy())
            ),
        ]
        if not scheme.is_symmetric:
            packed_shape = [-(-block_count // 2)]
            initializers.append(
                create_array("zeros", uint8, packed_shape, lambda weight: pack_codes(weight.zero_points))
            )
        elif not has_default_zero_point:
            shape = layer.out_features, block_count
            create_zero_points = partial(np.full, shape, SYMMETRIC_ZERO_POINT, np.uint8)
            key = (shape, SYMMETRIC_ZERO_POINT)
            initializers.append(
                self.builder.emit_lazy_weight(key, f"{layer.name}_zeros", uint8, shape, create_zero_points)
            )
        return initializers

    def create_initializer(
        self,
        layer: WeightMatrix,
        candidate: QuantizationCandidate,
        suffix: str,
        dtype: ir.DataType,
        shape: list[int],
        extract: ArrayExtractor,
    ) -> ir.Value:
        """Return a lazy initializer, named after `layer` and `suffix`, for `extract` of the quantized weights."""
        quantize = self._quantize_layer  # capturing `self` would keep the builder alive as long as the initializer

        def compute_array() -> Array:
            weight = candidate.gptq_weights.get(layer) or quantize(
                layer, candidate.scheme, candidate.preconditioner, None
            )
            return extract(weight)

        key = (layer, candidate.scheme, suffix, dtype)
        return self.builder.emit_lazy_weight(key, f"{layer.name}_{suffix}", dtype, shape, compute_array)

"""Weight quantization: round to nearest, or GPTQ, which compensates each rounding error in the remaining weights."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from onnxweld.errors import OnnxweldError
from onnxweld.graph.nodes import Array
from onnxweld.quantize.activations import SYMMETRIC_ZERO_POINT
from onnxweld.quantize.layers import WeightMatrix
from onnxweld.quantize.preconditioning import Preconditioner, split_into_blocks
from onnxweld.quantize.schemes import Scheme

# Without VNNI, x86 sums the products of two adjacent weights in saturating int16, which holds 255 * 128.
_MAX_PAIR_SUM = 128
_WEIGHTS_PER_CHUNK = 1 << 22
_TRANSPOSE_TILE_SIZE = 128  # columns transposed at a time, so that they fit in the CPU cache
_PANEL_SIZE = 64  # channels whose error updates are applied in one matrix product
_MAX_COUPLING = 0.02  # the relative error increase allowed for rounding a channel together with its predecessors
_CLIP_RATIOS = (1.0, 0.95, 0.9, 0.85, 0.8)
_DAMPING = 0.01
_SHRINKAGE = 0.5


@dataclass(frozen=True)
class QuantizedWeight:
    """A weight matrix represented as `(codes - zero_points) * scales`."""

    codes: Array  # uint8 [out_features, blocks, block_size]
    scales: Array  # float32 [out_features, blocks]
    zero_points: Array  # uint8 [out_features, blocks]

    def dequantize(self, in_features: int, columns: slice = slice(None)) -> Array:
        """Return the selected `columns` as float32, [in_features, columns]."""
        centered = self.codes[columns].astype(np.float32) - self.zero_points[columns, :, None]
        weights: Array = (centered * self.scales[columns, :, None]).reshape(len(centered), -1)[:, :in_features].T
        return weights

    def to_int8(self) -> Array:
        """Return the codes of a symmetric, per-channel scheme as int8, [in_features, out_features]."""
        transposed = np.empty(self.codes[:, 0].shape[::-1], np.uint8)
        for start in range(0, len(self.codes), _TRANSPOSE_TILE_SIZE):
            tile = slice(start, start + _TRANSPOSE_TILE_SIZE)
            transposed[:, tile] = self.codes[tile, 0].T ^ np.uint8(SYMMETRIC_ZERO_POINT)
        return transposed.view(np.int8)


@dataclass(frozen=True)
class HessianFactor:
    """The factorized Hessian, which tells GPTQ how to propagate one input channel's error to the later channels."""

    channel_order: Array  # by decreasing activation magnitude
    cholesky_upper: Array  # upper triangular with a unit diagonal, in `channel_order`
    diagonal: Array  # of the Hessian, divided by its mean

    @staticmethod
    def from_hessian(hessian: Array, token_count: int) -> HessianFactor:
        """Factorize `hessian`. A low `token_count` overestimates correlations, so it increases the damping."""
        from scipy.linalg import cholesky  # slow to import, but NumPy's computes in fp64 and is six times slower

        relative_diagonal = np.diag(hessian) / max(np.diag(hessian).mean(), np.finfo(np.float32).tiny)
        channel_order = np.argsort(-relative_diagonal, kind="stable")
        reverse_order = channel_order[::-1]
        damped = hessian[reverse_order].take(reverse_order, axis=1)
        diagonal = np.diag(damped)
        min_damping = _DAMPING * (np.median(diagonal) or diagonal.mean() or 1)
        np.fill_diagonal(damped, diagonal * (1 + _DAMPING + _SHRINKAGE * len(diagonal) / token_count) + min_damping)
        # The reversed Cholesky factor is U in hessian = U @ U.T. Standard GPTQ uses its inverse, with equal results.
        upper = cholesky(damped.T, overwrite_a=True, check_finite=False).T[::-1, ::-1]
        return HessianFactor(channel_order, upper / np.diag(upper), relative_diagonal.astype(np.float32))


def quantize_layer(
    layer: WeightMatrix, scheme: Scheme, preconditioner: Preconditioner, hessian_factor: HessianFactor | None
) -> QuantizedWeight:
    """Apply `preconditioner` to the weights of `layer` and quantize them, in chunks of columns to limit memory."""
    layer, block_size = layer.materialize_weights(), scheme.get_block_size(layer.in_features)
    shape = (layer.out_features, scheme.count_blocks(layer.in_features))
    codes = np.empty((*shape, block_size), np.uint8)
    scales, zero_points = np.empty(shape, np.float32), np.empty(shape, np.uint8)
    chunk_size = max(1, _WEIGHTS_PER_CHUNK // layer.in_features)
    for columns in (slice(start, start + chunk_size) for start in range(0, layer.out_features, chunk_size)):
        weights = layer.read_columns(columns)
        if not np.isfinite(weights).all():
            raise OnnxweldError(f"cannot quantize {layer.name!r}: it contains infinite or NaN weights")
        chunk = quantize_matrix(preconditioner.transform_weights(weights), scheme, hessian_factor)
        codes[columns], scales[columns], zero_points[columns] = chunk.codes, chunk.scales, chunk.zero_points
    return QuantizedWeight(codes, scales, zero_points)


def quantize_matrix(weights: Array, scheme: Scheme, hessian_factor: HessianFactor | None = None) -> QuantizedWeight:
    """Quantize `weights`, [in_features, out_features], with GPTQ, or by rounding if `hessian_factor` is None."""
    block_size, max_code = scheme.get_block_size(len(weights)), 2**scheme.bits - 1
    blocks = split_into_blocks(weights, block_size)
    if scheme.is_symmetric:
        scales = _compute_symmetric_scales(blocks, scheme)
        zero_points = np.full_like(scales, SYMMETRIC_ZERO_POINT)
    else:
        importance = split_into_blocks(hessian_factor.diagonal[:, None], block_size) if hessian_factor else None
        scales, zero_points = _compute_asymmetric_params(blocks, importance, max_code)
    min_levels, max_levels = -zero_points + scheme.is_symmetric, max_code - zero_points
    if hessian_factor is None:
        levels = blocks / scales
        np.clip(np.rint(levels, out=levels), min_levels, max_levels, out=levels)
    else:
        levels = _quantize_gptq(weights, scales[:, 0], min_levels[:, 0], max_levels[:, 0], scheme, hessian_factor)
        levels = split_into_blocks(levels, block_size)
    levels += zero_points
    codes = levels.astype(np.uint8).transpose(2, 0, 1)
    return QuantizedWeight(codes, scales[:, 0].T, zero_points[:, 0].T.astype(np.uint8))


def pack_nibbles(codes: Array) -> Array:
    """Pack two 4-bit `codes` per byte along the last axis, low nibble first."""
    packed = codes[..., 0::2].copy()
    packed[..., : codes.shape[-1] // 2] |= codes[..., 1::2] << 4
    return packed


def _clamp_to_positive(scales: Array) -> Array:
    clamped: Array = np.maximum(scales, np.finfo(np.float32).tiny)
    return clamped


def _compute_symmetric_scales(blocks: Array, scheme: Scheme) -> Array:
    """Return each block's int8 scale. A per-channel scale also keeps adjacent weights within `_MAX_PAIR_SUM`."""
    scales = np.abs(blocks).max(axis=1, keepdims=True) / 127
    if not scheme.is_blockwise:
        max_pair_sums = np.abs(split_into_blocks(blocks[0], 2).sum(axis=1)).max(axis=0)
        scales = np.maximum(scales, max_pair_sums / (_MAX_PAIR_SUM - 1))  # rounding may add 1
    return _clamp_to_positive(scales)


def _compute_asymmetric_params(blocks: Array, importance: Array | None, max_code: int) -> tuple[Array, Array]:
    """Return each block's scale and zero point.

    With a per-channel `importance`, each range is clipped by the ratio that minimizes the weighted squared error.
    """
    minima = np.minimum(blocks.min(axis=1, keepdims=True), 0)
    spans = np.maximum(blocks.max(axis=1, keepdims=True), 0) - minima
    scales = _clamp_to_positive(spans / max_code)
    zero_points = np.rint(-minima / scales)
    if importance is None:
        return scales, zero_points
    errors = []
    for clip_ratio in _CLIP_RATIOS:
        residuals = blocks / (scales * clip_ratio)
        residuals -= np.clip(np.rint(residuals), -zero_points, max_code - zero_points)
        errors.append(importance.transpose(0, 2, 1) @ np.square(residuals, out=residuals) * clip_ratio**2)
    return scales * np.array(_CLIP_RATIOS, np.float32)[np.argmin(errors, axis=0)], zero_points


def _quantize_gptq(
    weights: Array, scales: Array, min_levels: Array, max_levels: Array, scheme: Scheme, hessian_factor: HessianFactor
) -> Array:
    """Return `weights` as integer multiples of their block's scale, between `min_levels` and `max_levels`."""
    in_features, block_size = len(weights), scheme.get_block_size(len(weights))
    channel_order, upper = hessian_factor.channel_order, hessian_factor.cholesky_upper
    errors = weights[channel_order]  # each row contains its weights until they are rounded
    # The extra row of zeros completes the last pair if `in_features` is odd.
    levels = np.zeros((in_features + 1, weights.shape[1]), np.float32)
    for start in range(0, in_features, _PANEL_SIZE):
        stop = min(start + _PANEL_SIZE, in_features)
        panel = errors[start:stop] + upper[:start, start:stop].T @ errors[:start]
        for panel_rows in _iter_weakly_coupled_rows(upper[start:stop, start:stop]):
            rows = slice(start + panel_rows.start, start + panel_rows.stop)
            channels = channel_order[rows]
            block_indices = channels // block_size if scheme.is_blockwise else np.zeros(1, int)
            scale = scales[block_indices]
            compensated = panel[panel_rows] + upper[start : rows.start, rows].T @ errors[start : rows.start]
            rounded = np.rint(compensated / scale)
            levels[channels] = np.minimum(np.maximum(rounded, min_levels[block_indices]), max_levels[block_indices])
            if not scheme.is_blockwise:
                pair_sums = levels[channels] + levels[channels ^ 1]
                levels[channels] -= pair_sums - pair_sums.clip(-_MAX_PAIR_SUM, _MAX_PAIR_SUM)
            errors[rows] -= levels[channels] * scale
    return levels[:in_features]


def _iter_weakly_coupled_rows(upper: Array) -> Iterator[slice]:
    """Yield slices of channels whose coupling in `upper` is weak enough to round them in one vectorized step."""
    coupling = np.cumsum(np.square(np.triu(upper, 1))[::-1], axis=0)[::-1]  # indexed by slice start and channel
    start = 0
    for channel in range(len(upper)):
        if coupling[start, channel] > _MAX_COUPLING:
            yield slice(start, channel)
            start = channel
    yield slice(start, len(upper))

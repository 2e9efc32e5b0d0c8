"""Smoothing and rotation, which preserve the product of activations and weights and reduce their quantization error."""

import math
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import product

import numpy as np

from onnxweld.graph.nodes import Array
from onnxweld.quantize.activations import ActivationQuantParams, ActivationStatistics
from onnxweld.quantize.schemes import Scheme

_ACTIVATION_EXPONENTS = (0.25, 0.5, 0.75, 1.0)
_WEIGHT_EXPONENTS = (0.0, 0.25, 0.5)
_MIN_RELATIVE_MAGNITUDE = 0.1  # of the median: a channel that is inactive in calibration may be active in inference
_MAX_SMOOTHED_ERROR_RATIO = 0.8  # smoothing may need one more node, so it must reduce the error this far
_ROTATION_BLOCK_SIZE = 32
# Without these signs, the rotation would concentrate a mean that is common to all channels in one channel.
_HADAMARD_SIGNS = [1 if sign == "+" else -1 for sign in "+--+-+++--+----++-+-++---+++-+-+"]


@dataclass(frozen=True, eq=False)
class Preconditioner:
    """A change of basis: activations are divided by `smoothing` (SmoothQuant), then rotated block by block."""

    smoothing: Array | None = None
    rotation: Array | None = None
    activation_params: ActivationQuantParams = field(default_factory=ActivationQuantParams)  # in the new basis

    @staticmethod
    def from_scheme(scheme: Scheme, in_channels: int) -> Preconditioner:
        """Return the preconditioner that needs no calibration: the rotation of `scheme`, without smoothing."""
        rotation = _build_hadamard_matrix(math.gcd(in_channels, _ROTATION_BLOCK_SIZE)) if scheme.is_rotated else None
        return Preconditioner(rotation=rotation)

    def transform_activations(self, activations: Array) -> Array:
        """Smooth and rotate `activations`, [in_features, tokens]."""
        return self._rotate_rows(activations if self.smoothing is None else activations / self.smoothing[:, None])

    def transform_weights(self, weights: Array) -> Array:
        """Apply the inverse smoothing and the rotation to `weights`, [in_features, out_features]."""
        return self._rotate_rows(weights if self.smoothing is None else weights * self.smoothing[:, None])

    def _rotate_rows(self, matrix: Array) -> Array:
        if self.rotation is None:
            return matrix
        rotated: Array = self.rotation.T @ split_into_blocks(matrix, len(self.rotation))
        return rotated.reshape(matrix.shape)


def fit_preconditioner(
    scheme: Scheme, statistics: ActivationStatistics, weights: Array, in_channels: int
) -> Preconditioner:
    """Return the preconditioner with the lowest estimated error, without smoothing if that improves it only slightly.

    All kernel taps of a convolution share the smoothing factors of its `in_channels`.
    """
    unsmoothed, tap_count = Preconditioner.from_scheme(scheme, in_channels), len(weights) // in_channels
    if scheme.quantizes_output:
        input_range = statistics.input_range
        assert input_range is not None
        return Preconditioner(np.tile(input_range.channel_factors, tap_count), activation_params=input_range.params)
    activation_norms, weight_norms = (
        _divide_by_median(np.tile(np.linalg.norm(norms.reshape(tap_count, in_channels), axis=0), tap_count))
        for norms in (_get_channel_magnitudes(scheme, statistics), np.linalg.norm(weights, axis=1))
    )
    smoothings = [
        (activation_norms**alpha / weight_norms**beta).astype(np.float32)
        for alpha, beta in product(_ACTIVATION_EXPONENTS, _WEIGHT_EXPONENTS)
    ]
    candidates = [
        _fit_activation_params(replace(unsmoothed, smoothing=smoothing), scheme, statistics)
        for smoothing in (None, *smoothings)
    ]
    errors = [_estimate_error(candidate, scheme, statistics, weights) for candidate in candidates]
    errors[0] *= _MAX_SMOOTHED_ERROR_RATIO
    return candidates[np.argmin(errors)]


def split_into_blocks(matrix: Array, block_size: int) -> Array:
    """Reshape `matrix` to [blocks, block_size, columns], padding its rows with zeros."""
    if padding := -len(matrix) % block_size:
        matrix = np.pad(matrix, ((0, padding), (0, 0)))
    return matrix.reshape(-1, block_size, matrix.shape[1])


@cache
def _build_hadamard_matrix(size: int) -> Array:
    parity = np.bitwise_count(np.bitwise_and.outer(np.arange(size), np.arange(size))) % 2
    return np.asarray(np.where(parity, -1, 1) * np.array(_HADAMARD_SIGNS[:size])[:, None] / math.sqrt(size), np.float32)


def _get_channel_magnitudes(scheme: Scheme, statistics: ActivationStatistics) -> Array:
    """Return the per-channel statistic that determines the quantization error under `scheme`."""
    if scheme.is_static:
        return np.asarray(np.abs(statistics.channel_min_max).max(axis=1))
    # Peaks matter less if a rotation distributes them over a block, or if the error of 4-bit weights dominates.
    return statistics.channel_rms if scheme.is_rotated or scheme.bits == 4 else statistics.channel_l4_norm


def _fit_activation_params(
    preconditioner: Preconditioner, scheme: Scheme, statistics: ActivationStatistics
) -> Preconditioner:
    if scheme.is_static:
        min_max = preconditioner.transform_activations(statistics.channel_min_max)
        return replace(preconditioner, activation_params=ActivationQuantParams.from_range(min_max))
    if scheme.has_row_scales and not scheme.is_rotated and statistics.is_complete:
        tokens = preconditioner.transform_activations(statistics.tokens)
        return replace(preconditioner, activation_params=ActivationQuantParams.fit_zero_point(tokens))
    return preconditioner


def _divide_by_median(magnitudes: Array) -> Array:
    ratios: Array = np.maximum(magnitudes / (np.median(magnitudes) or magnitudes.max() or 1), _MIN_RELATIVE_MAGNITUDE)
    return ratios


def _estimate_error(
    preconditioner: Preconditioner, scheme: Scheme, statistics: ActivationStatistics, weights: Array
) -> float:
    """Estimate the output's squared error up to a constant, modeling rounding as noise proportional to the scale."""
    block_size = scheme.get_block_size(len(weights))
    tokens = split_into_blocks(preconditioner.transform_activations(statistics.tokens), block_size)
    squared_weights = split_into_blocks(np.square(preconditioner.transform_weights(weights)), block_size)
    scales = preconditioner.activation_params.compute_scales(tokens, statistics.token_norms, scheme)
    activation_error = np.square(scales).sum(axis=(1, 2)) @ squared_weights.sum(axis=(1, 2))
    weight_error = squared_weights.max(axis=1).sum(axis=1) @ np.square(tokens).sum(axis=(1, 2))
    return float(activation_error + weight_error / 4 ** (scheme.bits - 1))

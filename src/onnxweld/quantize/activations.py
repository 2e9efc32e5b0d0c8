"""Statistics and uint8 quantization parameters of activations. Matrices of activations are [in_features, tokens]."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from onnxweld.graph.nodes import Array
from onnxweld.quantize.schemes import Scheme

SYMMETRIC_ZERO_POINT = 128
_MAX_CODE = 255
_STATIC_HEADROOM = 1.25  # the ratio of a static range to the range of the calibration samples
_MAX_ASYMMETRIC_ERROR_RATIO = 0.8  # an asymmetric range needs two more nodes, so it must reduce the error this far
# More extreme zero points would leave too few codes for tokens that are skewed in the opposite direction.
_CANDIDATE_ZERO_POINTS = range(24, 233, 8)
_SEGMENT_PEAK_RATIO = 1.6  # the approximate ratio of a segment's maximum to that of one patch in it
_MIN_SCALE = float(np.finfo(np.float32).tiny)


@dataclass(frozen=True)
class ActivationQuantParams:
    """The mapping from a uint8 code to `(code - zero_point) * scale`.

    If `scale` is None, it is computed at run time as the smallest that clips no value.
    """

    zero_point: int = SYMMETRIC_ZERO_POINT
    scale: float | None = None

    @staticmethod
    def from_range(min_max: Array, headroom: float = _STATIC_HEADROOM) -> ActivationQuantParams:
        """Return static parameters that cover zero and all values of `min_max`, widened by the factor `headroom`."""
        minimum, maximum = min(float(min_max.min()), 0), max(float(min_max.max()), 0)
        span = max(maximum - minimum, _MIN_SCALE)
        return ActivationQuantParams(round(-minimum / span * _MAX_CODE), span * headroom / _MAX_CODE)

    @staticmethod
    def fit_zero_point(tokens: Array) -> ActivationQuantParams:
        """Return dynamic parameters whose zero point minimizes the error on `tokens`.

        The zero point is low after a GELU, for example, whose outputs are rarely negative.
        """
        min_max = np.stack([tokens.min(axis=0), tokens.max(axis=0)])
        errors = {
            zero_point: np.square(ActivationQuantParams(zero_point)._compute_dynamic_scales(min_max, 0)).sum()
            for zero_point in _CANDIDATE_ZERO_POINTS
        }
        best_zero_point = min(errors, key=errors.__getitem__)
        is_better = errors[best_zero_point] < _MAX_ASYMMETRIC_ERROR_RATIO * errors[SYMMETRIC_ZERO_POINT]
        return ActivationQuantParams(best_zero_point if is_better else SYMMETRIC_ZERO_POINT)

    @property
    def positive_levels(self) -> int:
        return _MAX_CODE - self.zero_point

    @property
    def negative_levels(self) -> int:
        return self.positive_levels if self.zero_point == SYMMETRIC_ZERO_POINT else self.zero_point

    def compute_scales(self, blocks: Array, token_norms: Array, scheme: Scheme) -> Array:
        """Return the scales, [blocks, 1, tokens], for `blocks` of tokens that were divided by `token_norms`."""
        if self.scale is not None:
            return np.reshape(self.scale / token_norms, (1, 1, -1))
        scales = self._compute_dynamic_scales(blocks, None if scheme.is_per_tensor else 1)
        scales = scales * _SEGMENT_PEAK_RATIO if scheme.is_per_segment else scales
        return np.broadcast_to(scales + _MIN_SCALE, blocks[:, :1].shape)

    def _compute_dynamic_scales(self, activations: Array, axis: int | None) -> Array:
        maxima, minima = activations.max(axis, keepdims=True), activations.min(axis, keepdims=True)
        scales: Array = np.maximum(maxima / self.positive_levels, -minima / self.negative_levels)
        return scales


@dataclass(frozen=True, eq=False)
class StaticRange:
    """The uint8 format of a feature map: it is divided by `channel_factors` and then quantized with `params`."""

    channel_factors: Array
    params: ActivationQuantParams

    @property
    def scale(self) -> np.float32:
        return np.float32(self.params.scale)

    @property
    def zero_point(self) -> np.uint8:
        return np.uint8(self.params.zero_point)


@dataclass
class ActivationStatistics:
    """The calibration statistics of a layer group's input."""

    tokens: Array  # a subsample, normalized to unit length
    token_norms: Array  # the L2 norms of `tokens` before normalization
    channel_rms: Array  # up to a constant factor
    channel_l4_norm: Array  # dominated by each channel's peaks
    channel_min_max: Array  # [in_features, 2]
    token_count: int  # before subsampling
    is_complete: bool  # False if a consumer of the weights is in a branch that no sample executed
    hessian: Array | None  # X @ X.T over all normalized tokens; None if memory is insufficient
    row_count: float = 1  # the rows that the group computes, if only a subsample of them was observed
    input_range: StaticRange | None = None  # the input's format between uint8 convolutions
    static_ranges: Mapping[str, StaticRange] = field(default_factory=dict)  # for all such feature maps, by value name

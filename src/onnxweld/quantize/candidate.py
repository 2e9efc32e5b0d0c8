"""A layer group under one scheme: its preconditioner, its quantized weights and its local error."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from onnxweld.graph.nodes import Array
from onnxweld.quantize.activations import ActivationStatistics
from onnxweld.quantize.gptq import HessianFactor, QuantizedWeight, quantize_layer, quantize_matrix
from onnxweld.quantize.layers import LayerGroup, WeightMatrix
from onnxweld.quantize.preconditioning import Preconditioner, fit_preconditioner, split_into_blocks
from onnxweld.quantize.schemes import FP16_MAX, Scheme

SUBSAMPLE_SIZE = 192  # the number of tokens, and of weight columns, on which errors are estimated
_GPTQ_ERROR_RATIO = 0.7  # the approximate ratio of the error with GPTQ to the error without it, at 8 bits


@dataclass(frozen=True, eq=False)
class QuantizationCandidate:
    """One possible quantization of `group`. Its properties are lazy, since most candidates are never selected."""

    group: LayerGroup
    scheme: Scheme
    statistics: ActivationStatistics | None = None
    # A layer without an entry is rounded to nearest when its initializer is read.
    gptq_weights: dict[WeightMatrix, QuantizedWeight] = field(default_factory=dict)
    _cached_errors: dict[WeightMatrix, float] = field(default_factory=dict, init=False)

    @cached_property
    def preconditioner(self) -> Preconditioner:
        scheme, statistics, in_channels = self.scheme, self.statistics, self.group[0].in_channels
        if statistics is None or not scheme.is_integer:
            return Preconditioner.from_scheme(scheme, in_channels)
        column_count = SUBSAMPLE_SIZE // len(self.group)
        weights = [layer.read_columns(_sample_columns(layer, column_count)) for layer in self.group]
        return fit_preconditioner(scheme, statistics, np.hstack(weights), in_channels)

    @property
    def layer_errors(self) -> dict[WeightMatrix, float]:
        """The relative squared error of each layer's output."""
        if not self._cached_errors:
            errors = {layer: self._measure_error(layer) if self.scheme.is_quantized else 0.0 for layer in self.group}
            self._cached_errors.update(errors)
        return self._cached_errors

    @property
    def expected_error(self) -> float:
        """The sum of `layer_errors` that is expected after `apply_gptq`."""
        return sum(self.layer_errors.values()) * (_GPTQ_ERROR_RATIO if self.can_apply_gptq else 1)

    @property
    def can_apply_gptq(self) -> bool:
        has_hessian = self.statistics is not None and self.statistics.hessian is not None
        return has_hessian and self.scheme.is_integer and not self.gptq_weights

    def apply_gptq(self) -> None:
        """Quantize the layers with GPTQ and cache the result, if `can_apply_gptq`."""
        statistics, preconditioner = self.statistics, self.preconditioner
        if not self.can_apply_gptq:
            return
        assert statistics is not None and statistics.hessian is not None
        hessian = preconditioner.transform_activations(preconditioner.transform_activations(statistics.hessian).T)
        hessian_factor = HessianFactor.from_hessian(hessian, statistics.token_count)
        self.gptq_weights.update(
            {layer: quantize_layer(layer, self.scheme, preconditioner, hessian_factor) for layer in self.group}
        )
        self._cached_errors.clear()

    def _measure_error(self, layer: WeightMatrix) -> float:
        columns, in_features = _sample_columns(layer, SUBSAMPLE_SIZE), layer.in_features
        random_tokens = np.random.default_rng(0).standard_normal((in_features, 16), np.float32)
        tokens = self.preconditioner.transform_activations(
            random_tokens if self.statistics is None else self.statistics.tokens
        )
        weights = self.preconditioner.transform_weights(layer.read_columns(columns))
        if self.scheme.is_fp16:
            actual = weights.clip(-FP16_MAX, FP16_MAX).astype(np.float16).astype(np.float32).T @ tokens
        elif layer in self.gptq_weights:
            actual = self.gptq_weights[layer].dequantize(in_features, columns).T @ self._fake_quantize_tokens(tokens)
        else:
            actual = quantize_matrix(weights, self.scheme).dequantize(in_features).T @ self._fake_quantize_tokens(
                tokens
            )
        expected = weights.T @ tokens
        return float(np.square(actual - expected).sum() / (np.square(expected).sum() or 1))

    def _fake_quantize_tokens(self, tokens: Array) -> Array:
        """Quantize and dequantize `tokens`, [in_features, tokens], as the scheme's kernel does."""
        blocks = split_into_blocks(tokens, self.scheme.get_block_size(len(tokens)))
        token_norms = self.statistics.token_norms if self.statistics else np.ones(1)
        scales = self.preconditioner.activation_params.compute_scales(blocks, token_norms, self.scheme)
        rounded: Array = (np.rint(blocks / scales) * scales).reshape(-1, tokens.shape[1])[: len(tokens)]
        return rounded


def _sample_columns(layer: WeightMatrix, column_count: int) -> slice:
    """Select about `column_count` columns. The stride is odd, so that it covers every offset within a head."""
    return slice(None, None, (layer.out_features // max(column_count, 1)) | 1)

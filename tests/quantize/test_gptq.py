"""Weight quantization, GPTQ and the preconditioner."""

import numpy as np
import pytest
from quantize.models import compute_norm_error, make_normal

from onnxweld.quantize.activations import ActivationStatistics
from onnxweld.quantize.gptq import HessianFactor, pack_nibbles, quantize_matrix
from onnxweld.quantize.preconditioning import Preconditioner, fit_preconditioner
from onnxweld.quantize.schemes import INT4, PER_BLOCK, PER_TOKEN, PER_TOKEN_ROTATED


def make_correlated_inputs(seed, token_count, in_features):
    return make_normal(seed, token_count, 8) @ make_normal(0, 8, in_features) + make_normal(
        seed + 1, token_count, in_features, scale=0.3
    )


@pytest.mark.parametrize("use_gptq", [False, True])
@pytest.mark.parametrize("in_features", [33, 96])
@pytest.mark.parametrize("offset", [0, 5, -5])
def test_adjacent_weights_cannot_saturate_int16(use_gptq, in_features, offset):
    inputs = make_correlated_inputs(1, 500, in_features)
    hessian_factor = HessianFactor.from_hessian(inputs.T @ inputs, len(inputs)) if use_gptq else None
    weights = make_normal(2, in_features, 400) + offset
    quantized = quantize_matrix(weights, PER_TOKEN, hessian_factor)
    pairs = np.pad(quantized.to_int8().astype(int), ((0, in_features % 2), (0, 0))).reshape(-1, 2, 400)
    assert 255 * np.maximum(pairs, 0).sum(axis=1).max() <= 32767
    assert 255 * np.minimum(pairs, 0).sum(axis=1).min() >= -32768
    assert compute_norm_error(inputs @ quantized.dequantize(in_features), inputs @ weights) < 0.02


def test_vectorized_gptq_step_respects_pair_sum_limit():
    """Propagate a large error from channel 0 to 16 mutually uncoupled channels, which are rounded in one step."""
    cholesky_upper = np.eye(32, dtype=np.float32)
    cholesky_upper[0, 16:] = 40
    weights = np.ones((32, 400), np.float32)
    weights[0] = np.linspace(0, 1, 400)
    quantized = quantize_matrix(
        weights, PER_TOKEN, HessianFactor(np.arange(32), cholesky_upper, np.ones(32, np.float32))
    )
    assert quantized.to_int8().astype(int).reshape(-1, 2, 400).sum(axis=1).max() == 128


def test_pair_sum_limit_is_more_accurate_than_7_bit_weights():
    weights = make_normal(0, 512, 64)
    scales = np.abs(weights).max(axis=0) / 64
    seven_bit_error = compute_norm_error(np.rint(weights / scales) * scales, weights)
    assert compute_norm_error(quantize_matrix(weights, PER_TOKEN).dequantize(512), weights) < 0.75 * seven_bit_error


@pytest.mark.parametrize("scheme", [INT4, PER_TOKEN])
def test_gptq_reduces_error_on_held_out_inputs(scheme):
    calibration, held_out, weights = (
        make_correlated_inputs(1, 1000, 160),
        make_correlated_inputs(5, 200, 160),
        make_normal(3, 160, 32),
    )
    rounding_error, gptq_error = (
        compute_norm_error(
            held_out @ quantize_matrix(weights, scheme, hessian_factor).dequantize(160), held_out @ weights
        )
        for hessian_factor in (None, HessianFactor.from_hessian(calibration.T @ calibration, len(calibration)))
    )
    assert gptq_error < 0.6 * rounding_error


@pytest.mark.parametrize("scheme", [INT4, PER_BLOCK, PER_TOKEN])
def test_zero_weights_and_inactive_channels_stay_finite(scheme):
    weights, inputs = make_normal(0, 64, 16), make_normal(1, 3, 64)
    weights[:, 0] = inputs[:, :40] = 0
    dequantized = quantize_matrix(weights, scheme, HessianFactor.from_hessian(inputs.T @ inputs, 3)).dequantize(64)
    assert not dequantized[:, 0].any()
    assert compute_norm_error(dequantized, weights) < 2.5 / 2**scheme.bits + 0.01


def test_rank_one_hessian_has_finite_factor():
    inputs = make_normal(0, 100, 1) * np.exp(3 * make_normal(1, 1024))
    assert np.isfinite(HessianFactor.from_hessian(inputs.T @ inputs, 10**6).cholesky_upper).all()


def test_nibbles_are_packed_low_first_and_padded():
    assert pack_nibbles(np.array([[1, 2, 15]], np.uint8)).tolist() == [[0x21, 0x0F]]


@pytest.mark.parametrize("in_features", [17, 48, 64])
def test_preconditioner_preserves_product(in_features):
    inputs, weights = make_normal(0, in_features, 5), make_normal(1, in_features, 7)
    preconditioner = Preconditioner(
        np.exp(make_normal(2, in_features)), Preconditioner.from_scheme(PER_TOKEN_ROTATED, in_features).rotation
    )
    assert (
        compute_norm_error(
            preconditioner.transform_weights(weights).T @ preconditioner.transform_activations(inputs),
            weights.T @ inputs,
        )
        < 1e-6
    )


def build_statistics(tokens):
    magnitudes, min_max = np.abs(tokens).max(axis=1), np.stack([tokens.min(axis=1), tokens.max(axis=1)], axis=1)
    return ActivationStatistics(
        tokens, np.ones(tokens.shape[1]), magnitudes, magnitudes, min_max, tokens.shape[1], True, None
    )


def test_smoothing_is_applied_only_with_outlier_channels():
    inputs, weights = make_normal(0, 64, 100), make_normal(1, 64, 32)
    assert fit_preconditioner(PER_TOKEN, build_statistics(inputs), weights, 64).smoothing is None
    inputs[5] *= 100
    assert fit_preconditioner(PER_TOKEN, build_statistics(inputs), weights, 64).smoothing.argmax() == 5

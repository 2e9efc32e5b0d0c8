"""Quantization of sequence and image convolutions."""

import json

import numpy as np
import onnx
import pytest
from convolutions import add_conv, build_resnet, build_speech_model, make_filters
from graphs import Graph, count_ops, run_model
from quantize.models import compute_norm_error, get_layer_schemes, make_normal

import onnxweld
from onnxweld.evaluate.metrics import SpectralDistance


def optimize_to_int8(model, tmp_path, samples, **options):
    np.savez(tmp_path / "samples.npz", **samples)
    result = onnxweld.optimize(model, precision="int8", samples=tmp_path / "samples.npz", **options)
    assert not result.report.rejections
    return result.model, result.report.quantization


@pytest.mark.parametrize(
    ("kernel_size", "attributes", "scheme_name"),
    [
        (7, {}, "int8 per segment"),
        (7, {"dilations": [3], "pads": [18, 0]}, "int8 per segment"),
        (9, {"strides": [2], "pads": [1, 4]}, "int8 per segment"),
        (2, {"strides": [2], "pads": [0, 0]}, "int8 per token"),
        (1, {}, "int8 per token"),
    ],
)
def test_relative_error_is_independent_of_frame_amplitude(tmp_path, kernel_size, attributes, scheme_name):
    graph = Graph()
    x = graph.input("x", ["batch", 256, "frames"])
    model = graph.model(
        graph.Conv(
            x,
            make_filters(graph, 2048 if kernel_size == 1 else 512, 256, kernel_size),
            **{"pads": [kernel_size // 2] * 2} | attributes,
        )
    )
    quantized, report = optimize_to_int8(model, tmp_path, {"x": make_normal(0, 3, 256, 200)}, max_error=0.01)
    assert list(get_layer_schemes(report).values()) == [scheme_name]
    x = make_normal(1, 2, 256, 701) * np.where(np.arange(701) < 200, 100, 0.01).astype("f4")
    for feed in (x, x[:1, :, -9:], x[:, :, -128:], x[:, :, -129:]):
        [expected], [actual] = (run_model(proto, {"x": feed}) for proto in (model, quantized))
        assert compute_norm_error(actual, expected) < 0.03
        assert compute_norm_error(actual[..., -50:], expected[..., -50:]) < 0.03


def test_narrow_convolution_is_skipped_and_zero_input_returns_bias(tmp_path):
    graph = Graph()
    model = graph.model(
        add_conv(graph, add_conv(graph, graph.input("x", ["batch", 32, "frames"]), 256, 32, 3), 256, 256, 7)
    )
    quantized, report = optimize_to_int8(model, tmp_path, {"x": make_normal(0, 3, 32, 200)})
    assert list(get_layer_schemes(report).values()) == ["unquantized", "int8 per segment"]
    graph = Graph()
    model = graph.model(add_conv(graph, graph.input("x", ["batch", 256, "frames"]), 256, 256, 7))
    quantized, _ = optimize_to_int8(model, tmp_path, {"x": make_normal(0, 3, 256, 200)})
    silence = {"x": np.zeros((1, 256, 300), "f4")}
    np.testing.assert_allclose(run_model(quantized, silence), run_model(model, silence), atol=1e-7)


def test_feature_maps_stay_uint8_between_convolutions(tmp_path):
    model = build_resnet()
    quantized, report = optimize_to_int8(
        model, tmp_path, {"pixel_values": make_normal(0, 6, 3, 40, 40)}, max_error=0.01
    )
    op_counts = count_ops(quantized)
    assert (op_counts["QLinearConv"], op_counts["Conv"], op_counts["QuantizeLinear"], op_counts["QLinearAdd"]) == (
        8,
        1,
        1,
        2,
    )
    feed = {"pixel_values": make_normal(1, 2, 3, 33, 57)}
    assert compute_norm_error(*(run_model(proto, feed)[0] for proto in (quantized, model))) < 0.05
    assert report.error <= report.budget


@pytest.mark.slow
def test_search_promotes_image_convolution_to_float(tmp_path):
    _, loose_report = optimize_to_int8(
        build_resnet(), tmp_path, {"pixel_values": make_normal(0, 6, 3, 24, 24)}, max_error=1
    )
    assert not loose_report.kept_higher
    _, tight_report = optimize_to_int8(
        build_resnet(), tmp_path, {"pixel_values": make_normal(0, 6, 3, 24, 24)}, max_error=loose_report.error * 0.8
    )
    assert tight_report.kept_higher and tight_report.error <= loose_report.error * 0.8


def test_bias_is_preserved_for_all_zero_filters(tmp_path):
    graph = Graph()
    weights = make_normal(0, 64, 64, 3, 3, scale=0.04)
    weights[0] = 0
    model = graph.model(graph.Conv(graph.input("x", ["batch", 64, 12, 12]), weights, np.ones(64, "f4")))
    quantized, report = optimize_to_int8(model, tmp_path, {"x": make_normal(1, 6, 64, 12, 12)}, max_error=0.01)
    assert list(get_layer_schemes(report).values()) == ["int8 in a fixed range"]
    np.testing.assert_allclose(run_model(quantized, {"x": make_normal(2, 1, 64, 12, 12)})[0][:, 0], 1, atol=0.03)


def test_int8_without_images_is_rejected_unless_verification_is_off():
    with pytest.raises(onnxweld.OnnxweldError, match=r"'pixel_values'.*--samples"):
        onnxweld.optimize(build_resnet(), precision="int8")


@pytest.mark.parametrize("options", [{}, {"target": "cuda"}])
def test_static_ranges_require_real_images(options):
    result = onnxweld.optimize(build_resnet(), precision="int8", verify=False, **options)
    assert "QLinearConv" not in count_ops(result.model)
    assert any("--samples" in hint for hint in result.report.hints) == ("target" not in options)


def test_speech_model_keeps_duration_predictor_exact_and_uses_spectral_distance(tmp_path):
    onnx.save(build_speech_model(), tmp_path / "voice.onnx")
    phoneme_id_map = {symbol: [index] for index, symbol in enumerate("_^$ abdefhijklmnpstuvwzæðŋɐɑɔəɛɪɹʃʊʌˈː")}  # noqa: RUF001
    (tmp_path / "voice.onnx.json").write_text(json.dumps({"phoneme_id_map": phoneme_id_map}))
    report = onnxweld.optimize(tmp_path / "voice.onnx", precision="int8").report.quantization
    assert (report.metric, report.measured_on) == ("spectral distance", "the built-in phonemes")
    assert 0 < report.error <= report.budget == 0.05
    assert get_layer_schemes(report)["predictor"] == "unquantized"
    assert "int8 per segment" in get_layer_schemes(report).values()


def test_fp16_speech_model_matches_random_noise_and_output_length():
    report = onnxweld.optimize(build_speech_model(), precision="fp16").report.quantization
    assert (report.metric, report.kept_higher) == ("spectral distance", ())
    assert 0 < report.error < 0.003


def test_spectral_distance_ignores_phase_and_detects_frequency_shift():
    time = np.arange(16_000)[None] / 16_000
    tone, shifted, higher = (
        np.sin(2 * np.pi * frequency * time + phase) for frequency, phase in ((440, 0), (440, 2), (494, 0))
    )
    assert SpectralDistance().compute_errors(tone, 0.9 * tone) == pytest.approx(0.1)
    assert (
        SpectralDistance().compute_errors(tone, shifted) < 0.05 < 0.5 < SpectralDistance().compute_errors(tone, higher)
    )

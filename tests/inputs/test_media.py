import json

import numpy as np
import pytest
import soundfile
from convolutions import add_conv
from graphs import Graph
from PIL import Image

from onnxweld.assets.model_assets import ModelAssets
from onnxweld.config.specs import SampleSpec
from onnxweld.errors import OnnxweldError
from onnxweld.inputs.audio import read_clips
from onnxweld.inputs.builtin import load_builtin_samples
from onnxweld.inputs.images import read_image
from onnxweld.inputs.processors import convert_to_feed
from onnxweld.inputs.sample_files import load_samples
from onnxweld.inputs.synthetic import Case, create_synthesizer, make_synthetic_samples
from onnxweld.io.load import load_model

BASE_SETTINGS = {"image_mean": [0.5] * 3, "image_std": [0.25] * 3, "resample": 2}


def build_model_with_input(name, shape):
    graph = Graph()
    return load_model(graph.model(graph.Tanh(graph.input(name, shape))))


def load_feeds(directory, model):
    return load_samples(
        SampleSpec(path=directory), model, create_synthesizer(model).signature, ModelAssets(directory)
    ).feeds


def save_image_and_settings(directory, settings, file_name="preprocessor_config.json"):
    (directory / file_name).write_text(json.dumps(settings))
    Image.fromarray(np.random.default_rng(0).integers(256, size=(50, 77, 3), dtype=np.uint8)).save(directory / "a.png")
    return build_model_with_input("pixel_values", ["batch", 3, "height", "width"])


@pytest.mark.parametrize(
    ("suffix", "rate", "subtype"), [("wav", 44_100, "PCM_24"), ("flac", 8_000, None), ("mp3", 48_000, None)]
)
def test_audio_is_downmixed_and_resampled(tmp_path, suffix, rate, subtype):
    tone = np.sin(2 * np.pi * 440 * np.arange(rate) / rate)
    soundfile.write(tmp_path / f"é.{suffix}", np.stack([tone * 0.8, tone * 0.2], axis=1), rate, subtype)
    [clip] = read_clips(tmp_path / f"é.{suffix}", 16_000)
    np.testing.assert_allclose(
        clip[2000:-2000], np.sin(2 * np.pi * 440 * np.arange(2000, 14_000) / 16_000) / 2, atol=0.03
    )


def test_long_audio_is_split_and_invalid_audio_is_rejected(tmp_path):
    soundfile.write(tmp_path / "long.wav", np.zeros(65_000), 1000)
    assert [len(clip) for clip in read_clips(tmp_path / "long.wav", 2000)] == [60_000, 60_000, 10_000]
    (tmp_path / "bad.wav").write_bytes(b"RIFF")
    soundfile.write(tmp_path / "empty.wav", np.zeros(0), 1000)
    for name, message in (("bad", r"cannot read the recording .*bad\.wav"), ("empty", "shorter than")):
        with pytest.raises(OnnxweldError, match=message):
            list(read_clips(tmp_path / f"{name}.wav", 2000))


def test_nested_processor_config_disables_resizing(tmp_path):
    model = save_image_and_settings(
        tmp_path, {"image_processor": BASE_SETTINGS | {"do_resize": False, "size": 8}}, "processor_config.json"
    )
    assert load_feeds(tmp_path, model)[0]["pixel_values"].shape == (1, 3, 50, 77)


def test_class_specific_setting_without_class_is_rejected(tmp_path):
    model = save_image_and_settings(tmp_path, BASE_SETTINGS | {"size": 8, "crop_pct": 0.875})
    with pytest.raises(OnnxweldError, match=r"'crop_pct' .* image_processor_type"):
        load_feeds(tmp_path, model)
    assert "crop_pct" in load_builtin_samples(model, create_synthesizer(model), ModelAssets(tmp_path)).origin


GRADIENT = np.arange(0, 256, 4, dtype=np.uint8).reshape(8, 8)


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("a.png", Image.fromarray(GRADIENT.astype(np.uint16) * 257)),
        ("a.tif", Image.fromarray((GRADIENT.astype(np.uint16) * 257).astype(">u2"))),
        ("a.tif", Image.fromarray(GRADIENT / np.float32(255))),
        *(("a.png", Image.fromarray(GRADIENT).convert(mode)) for mode in ("L", "LA", "P", "RGBA")),
    ],
)
def test_every_pixel_format_keeps_its_intensities(tmp_path, name, image):
    image.save(tmp_path / name)
    np.testing.assert_array_equal(read_image(tmp_path / name), np.dstack([GRADIENT] * 3))


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparency_becomes_white(tmp_path, mode):
    Image.new("RGBA", (2, 2), (0, 0, 0, 0)).convert(mode).save(tmp_path / "a.png")
    assert np.asarray(read_image(tmp_path / "a.png")).min() == 255


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_image_with_unknown_white_level_is_rejected(tmp_path, dtype):
    Image.fromarray(GRADIENT.astype(dtype)).save(tmp_path / "a.tif")
    with pytest.raises(OnnxweldError, match=r"a\.tif has .* from 0 to 252"):
        read_image(tmp_path / "a.tif")


@pytest.mark.parametrize("channels", [1, "channels"])
@pytest.mark.parametrize("class_setting", [{}, {"image_processor_type": "ViTImageProcessor"}])
def test_single_channel_model_gets_luminance(tmp_path, channels, class_setting):
    save_image_and_settings(tmp_path, {"do_resize": False, "image_mean": [0.5], "image_std": [0.25]} | class_setting)
    [feed] = load_feeds(tmp_path, build_model_with_input("pixel_values", ["batch", channels, "height", "width"]))
    luminance = np.asarray(Image.open(tmp_path / "a.png").convert("L")) / 255
    np.testing.assert_allclose(feed["pixel_values"], (luminance[None, None] - 0.5) / 0.25, atol=1e-5)


def test_builtin_pictures_have_distinct_kinds(tmp_path):
    save_image_and_settings(tmp_path, {"do_normalize": False})
    model = build_model_with_input("pixel_values", ["batch", 3, 64, 64])
    samples = load_builtin_samples(model, create_synthesizer(model), ModelAssets(tmp_path))
    pixels = np.concatenate([feed["pixel_values"] for feed in samples.feeds])
    photos, documents, low_contrast, dark = (pixels[np.equal(samples.kinds, x)] for x in dict.fromkeys(samples.kinds))
    assert len(photos) == len(documents) == len(low_contrast) == len(dark) == 4
    assert dark.mean() < 0.15 < photos.mean() < 0.8 < documents.mean()
    assert low_contrast.std(axis=(1, 2, 3)).max() < 0.05 < photos.std(axis=(1, 2, 3)).min()


@pytest.mark.real
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ConvNext", {"size": {"shortest_edge": 24}, "crop_pct": 0.75}),
        ("CLIP", {"size": {"shortest_edge": 24}, "do_center_crop": True, "crop_size": {"height": 20, "width": 20}}),
    ],
)
def test_image_feed_matches_transformers_processor(tmp_path, kind, settings):
    import transformers

    model = save_image_and_settings(
        tmp_path, BASE_SETTINGS | settings | {"image_processor_type": f"{kind}ImageProcessor"}
    )
    expected = transformers.AutoImageProcessor.from_pretrained(tmp_path)(
        Image.open(tmp_path / "a.png"), return_tensors="np"
    )
    np.testing.assert_array_equal(load_feeds(tmp_path, model)[0]["pixel_values"], expected["pixel_values"])


def test_synthetic_audio_lasts_seconds():
    graph = Graph()
    frames = add_conv(
        graph, graph.input("samples", ["batch", "length"]).unsqueeze(1), 4, 1, 400, strides=[320], pads=[0, 0]
    )
    synthesizer = create_synthesizer(load_model(graph.model(frames)))
    assert make_synthetic_samples(synthesizer).feeds[0]["samples"].size > 3 * 16_000
    assert synthesizer.make_scenario(Case(1, 13)).feeds[0]["samples"].size >= 13 * 320


def test_voice_vector_is_loaded_and_never_synthesized(tmp_path):
    graph = Graph()
    x = graph.Gather(graph.weight(9, 4), graph.input("input_ids", [1, "tokens"], np.int64)) + graph.input(
        "style", [1, 4]
    )
    waveform = graph.ConvTranspose(add_conv(graph, x.transpose(0, 2, 1), 4, 4, 3), graph.weight(4, 1, 64), strides=[64])
    model = load_model(graph.model(waveform.reshape(1, -1)))
    (tmp_path / "tokenizer.json").write_text(json.dumps({"model": {"vocab": {"a": 1, "d": 2}}}))
    with pytest.raises(OnnxweldError, match="'style' needs a real voice"):
        load_builtin_samples(model, create_synthesizer(model), ModelAssets(tmp_path))
    (tmp_path / "voices").mkdir()
    np.arange(100, dtype="f4").repeat(4).tofile(tmp_path / "voices" / "a.bin")
    feed = load_builtin_samples(model, create_synthesizer(model), ModelAssets(tmp_path)).feeds[0]
    assert feed["style"].tolist() == [[feed["input_ids"].size] * 4]


def test_synthetic_image_satisfies_channel_and_size_constraints():
    graph = Graph()
    pixels = graph.input("pixels", ["batch", "channels", "height", "width"])
    patches = graph.Conv(pixels, graph.weight(4, 3, 16, 16), strides=[16, 16], auto_pad="VALID").reshape(0, 4, -1)
    [feed] = create_synthesizer(load_model(graph.model(patches + graph.weight(4, 196)))).make_scenario(Case(2, 7)).feeds
    assert feed["pixels"].shape == (2, 3, 224, 224)


def test_pixel_values_fill_only_float_input_despite_unused_mask():
    arrays = {"pixel_mask": np.ones((1, 5, 7), np.int64), "pixel_values": np.zeros((1, 3, 5, 7))}
    assert convert_to_feed(arrays, build_model_with_input("image", ["batch", 3, "h", "w"]), "a.png")["image"].shape == (
        1,
        3,
        5,
        7,
    )

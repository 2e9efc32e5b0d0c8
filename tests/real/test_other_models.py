"""Tests that non-transformer models are optimized correctly, and verified without extra options."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download

import onnxweld

pytestmark = pytest.mark.real

RESNET = "microsoft/resnet-50"
VOICES, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def test_resnet_logits_match_pytorch(tmp_path):
    import torch
    from transformers import AutoModelForImageClassification

    ((path, report),) = onnxweld.optimize_files(RESNET, tmp_path).items()
    assert (report.verification.status, report.rejections) == ("passed", ())
    images = np.random.default_rng(0).standard_normal((2, 3, 224, 224), np.float32)
    expected = AutoModelForImageClassification.from_pretrained(RESNET)(torch.from_numpy(images)).logits.detach()
    (logits,) = onnxruntime.InferenceSession(path).run(["logits"], {"pixel_values": images})
    np.testing.assert_allclose(logits, expected.numpy(), atol=1e-3)


def test_piper_waveform_matches_original(tmp_path):
    ((path, report),) = onnxweld.optimize_files(f"{VOICES}/{VOICE}", tmp_path).items()
    assert (report.verification.status, report.rejections) == ("passed", ())
    ids_by_phoneme = json.loads(Path(f"{path}.json").read_text(encoding="utf-8"))["phoneme_id_map"]
    ids = [phoneme_id for phoneme in "^həlˈoʊ wˈɜːld$" for phoneme_id in ids_by_phoneme[phoneme] + ids_by_phoneme["_"]]  # noqa: RUF001
    noiseless_scales = np.array([0, 1, 0], np.float32)
    feed = {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": noiseless_scales}
    (expected,), (waveform,) = (
        onnxruntime.InferenceSession(model).run(None, feed) for model in (hf_hub_download(VOICES, VOICE), path)
    )
    assert np.abs(expected).max() > 0.05
    np.testing.assert_allclose(waveform, expected, atol=1e-3)

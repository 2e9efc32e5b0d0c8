import numpy as np
import pytest
from real.generation import GREEDY_OPTIONS, assert_all_fused

pytestmark = pytest.mark.real

WHISPER = "openai/whisper-tiny"


def test_whisper_is_fused_and_matches_pytorch(optimized_export):
    from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
    from transformers import AutoFeatureExtractor, AutoModelForSpeechSeq2Seq

    model_directory, reports = optimized_export(WHISPER, "automatic-speech-recognition-with-past")
    assert_all_fused(reports["encoder_model"], 4)
    assert_all_fused(reports["decoder_model_merged"], 16)
    rising_tone = np.sin(2000 * np.linspace(0, 2, 32_000) ** 2)
    inputs = AutoFeatureExtractor.from_pretrained(model_directory)(
        rising_tone, sampling_rate=16_000, return_tensors="pt"
    )
    optimized, original = (
        ORTModelForSpeechSeq2Seq.from_pretrained(model_directory),
        AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER),
    )
    tokens, expected = (
        model.generate(**inputs, **GREEDY_OPTIONS, min_new_tokens=8).tolist() for model in (optimized, original)
    )
    assert tokens == expected

from importlib.resources import files

import numpy as np
import pytest

import onnxweld
from onnxweld.inputs.audio import read_clips

pytestmark = pytest.mark.real

WHISPER, CLIP = "openai/whisper-tiny", files("onnxweld.inputs") / "builtin_speech" / "00.opus"


def test_whisper_matches_pytorch_in_genai(tmp_path):
    import onnxruntime_genai as genai
    import soundfile
    from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor

    [waveform], pytorch_processor = read_clips(CLIP, 16_000), AutoProcessor.from_pretrained(WHISPER)
    features = pytorch_processor(waveform, sampling_rate=16_000, return_tensors="pt")
    [expected] = AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER).generate(**features, language="en")

    onnxweld.optimize_files(WHISPER, tmp_path / "out", genai=True)
    soundfile.write(tmp_path / "clip.wav", waveform, 16_000)
    model = genai.Model(str(tmp_path / "out"))
    processor, prompt = model.create_multimodal_processor(), "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
    generator = genai.Generator(model, genai.GeneratorParams(model))
    generator.set_inputs(processor([prompt], audios=genai.Audios.open(str(tmp_path / "clip.wav"))))
    while not generator.is_done():
        generator.generate_next_token()
    transcripts = [
        pytorch_processor.decode(np.asarray(token_ids), skip_special_tokens=True)
        for token_ids in (generator.get_sequence(0), expected)
    ]
    assert transcripts[0] == transcripts[1] and "carbon dioxide" in transcripts[0]


def test_piper_convolutions_are_rewritten_and_verified():
    report = onnxweld.optimize("rhasspy/piper-voices/en/en_US/ljspeech/medium").report
    assert (report.verification.status, report.rejections) == ("passed", ())
    assert (report.rewrites["conv-transposed"], report.rewrites["conv-rows"]) == (3, 3)

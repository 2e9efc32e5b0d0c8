"""Tests onnxweld's exports in Optimum and in transformers.js, which uses an older ONNX Runtime."""

import json
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.real

T5, WHISPER = "google/flan-t5-small", "openai/whisper-tiny"


def run_transformers_js(model_directory, task, pipeline_input):
    command = ["node", Path(__file__).with_name("run_pipeline.cjs"), task, model_directory]
    node = subprocess.run(command, input=json.dumps(pipeline_input), capture_output=True, text=True)
    assert node.returncode == 0, node.stderr
    return json.loads(node.stdout)


def test_translation_matches_pytorch(onnxweld_export, translation):
    from optimum.onnxruntime import ORTModelForSeq2SeqLM
    from transformers import AutoTokenizer

    model_directory, (prompt, expected) = onnxweld_export(T5), translation
    tokenizer, model = (
        AutoTokenizer.from_pretrained(model_directory),
        ORTModelForSeq2SeqLM.from_pretrained(model_directory),
    )
    # Optimum computes hidden size / head count, which is wrong for this model, also with Optimum's export.
    model.decoder.embed_size_per_head = model.config.d_kv
    padded = tokenizer([prompt, prompt * 2], padding=True, return_tensors="pt")
    assert tokenizer.decode(model.generate(**padded, max_new_tokens=40)[0], skip_special_tokens=True) == expected
    assert model.generate(**padded, max_new_tokens=4, num_beams=2).shape == (2, 5)
    assert run_transformers_js(model_directory, "text2text-generation", prompt) == [{"generated_text": expected}]


def test_transcription_matches_pytorch(onnxweld_export, transcription):
    from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
    from transformers import AutoProcessor

    model_directory, (waveform, expected) = onnxweld_export(WHISPER), transcription
    processor, model = (
        AutoProcessor.from_pretrained(model_directory),
        ORTModelForSpeechSeq2Seq.from_pretrained(model_directory),
    )
    [tokens] = model.generate(**processor(waveform, sampling_rate=16_000, return_tensors="pt"))
    assert "carbon dioxide" in expected and processor.decode(tokens, skip_special_tokens=True) == expected
    assert run_transformers_js(model_directory, "automatic-speech-recognition", waveform.tolist()) == {"text": expected}

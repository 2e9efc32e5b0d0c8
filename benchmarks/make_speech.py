"""Writes the built-in phonemes and the built-in speech. It needs espeak-ng.

    python benchmarks/make_speech.py

Three Piper voices, all trained on public-domain recordings, synthesize sentences of the built-in text. Each clip gets
a random gain, reverberation and noise, to resemble a recording.
"""

import argparse
import json
import subprocess
from pathlib import Path

import numpy as np
import soundfile
from scipy.signal import fftconvolve, lfilter, resample_poly

import onnxweld.inputs
from onnxweld.config.specs import SourceSpec
from onnxweld.inputs.phonemes import make_phoneme_feeds
from onnxweld.inputs.synthetic import create_synthesizer
from onnxweld.runtime.session import Session
from onnxweld.sources.bundle import open_bundle

INPUTS_DIRECTORY = Path(onnxweld.inputs.__file__).parent
VOICES = ("en_US/ljspeech/medium", "en_US/john/medium", "en_GB/cori/high")
VOICE_SAMPLE_RATE, SAMPLE_RATE = 22_050, 16_000
CLIP_COUNT, LINE_COUNT = 24, 15


def phonemize_text(text):
    command = ["espeak-ng", "-q", "--ipa", "-v", "en-us", "--stdin"]
    clauses = subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout.splitlines()
    return ", ".join(filter(None, map(str.strip, clauses))) + "."


def synthesize_speech(voice, lines):
    with open_bundle(f"rhasspy/piper-voices/en/{voice}", SourceSpec()) as bundle:
        [model] = bundle.models.values()
        feeds = make_phoneme_feeds(lines, model, create_synthesizer(model).signature, bundle.assets)
        with Session(model) as session:
            return [
                resample_poly(session.run(feed)["output"].ravel(), SAMPLE_RATE, VOICE_SAMPLE_RATE) for feed in feeds
            ]


def simulate_recording(speech, rng):
    decay = np.exp(-np.arange(SAMPLE_RATE // 4) / (SAMPLE_RATE * rng.uniform(0.005, 0.06)))
    impulse_response = rng.normal(0, rng.uniform(0, 0.03), decay.size) * decay
    impulse_response[0] = 1
    waveform = np.pad(fftconvolve(speech, impulse_response), rng.integers(SAMPLE_RATE // 10, SAMPLE_RATE // 2, 2))
    noise = lfilter([1], [1, -rng.uniform(0, 0.98)], rng.normal(size=waveform.size))
    waveform += noise / noise.std() * waveform.std() * 10 ** rng.uniform(-2.2, -0.8)
    return waveform / np.abs(waveform).max() * 10 ** rng.uniform(-1, -0.05)


def main():
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    records = map(json.loads, (INPUTS_DIRECTORY / "builtin_text.jsonl").read_text(encoding="utf-8").splitlines())
    prose = [record for record in records if record["kind"] == "prose"]
    lines = "".join(phonemize_text(record["text"]) + "\n" for record in prose[:LINE_COUNT])
    (INPUTS_DIRECTORY / "builtin_phonemes.txt").write_text(lines, encoding="utf-8")
    sentences = [phonemize_text(record["text_pair"].partition(". ")[0][:120]) for record in prose[:CLIP_COUNT]]
    (INPUTS_DIRECTORY / "builtin_speech").mkdir(exist_ok=True)
    rng, clips_per_voice = np.random.default_rng(0), CLIP_COUNT // len(VOICES)
    for voice_index, voice in enumerate(VOICES):
        for clip_index, speech in enumerate(
            synthesize_speech(voice, sentences[voice_index * clips_per_voice :][:clips_per_voice]),
            voice_index * clips_per_voice,
        ):
            path = INPUTS_DIRECTORY / "builtin_speech" / f"{clip_index:02}.opus"
            soundfile.write(
                path, simulate_recording(speech, rng), SAMPLE_RATE, "OPUS", format="OGG", compression_level=0.95
            )


if __name__ == "__main__":
    main()

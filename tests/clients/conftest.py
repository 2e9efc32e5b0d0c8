"""These tests need the packages that .ci/clients installs."""

import functools
import os
import subprocess
from importlib.resources import files

import pytest

import onnxweld
from onnxweld.inputs.audio import read_clips


def patch_optimum_exporter():
    """Wrap the partials in Optimum's config classes in `staticmethod`, since Python 3.14 binds them as methods."""
    from optimum.exporters.onnx import model_configs

    for config in vars(model_configs).values():
        if isinstance(config, type) and isinstance(
            config_class := vars(config).get("NORMALIZED_CONFIG_CLASS"), functools.partial
        ):
            config.NORMALIZED_CONFIG_CLASS = staticmethod(config_class)


@pytest.fixture(scope="session")
def optimized_export(tmp_path_factory):
    """A function that exports a checkpoint with Optimum and optimizes it. It returns the directory and the reports."""

    @functools.cache
    def export_model(name, task):
        from optimum.exporters.onnx import main_export

        patch_optimum_exporter()
        exported, optimized = tmp_path_factory.mktemp("exported"), tmp_path_factory.mktemp("optimized")
        main_export(name, exported, task=task, do_validation=False)
        for redundant_path in exported.glob("decoder_*model.onnx"):  # the merged decoder contains both
            redundant_path.unlink()
        return optimized, {path.stem: report for path, report in onnxweld.optimize_files(exported, optimized).items()}

    return export_model


@pytest.fixture(scope="session")
def onnxweld_export(tmp_path_factory):
    """A function that exports a Hub id with the command in ONNXWELD_EXPORTER, which has a newer transformers."""

    @functools.cache
    def export_model(name):
        output_directory = tmp_path_factory.mktemp("onnxweld")
        subprocess.run([os.environ["ONNXWELD_EXPORTER"], "optimize", name, "-o", output_directory], check=True)
        return output_directory

    return export_model


@pytest.fixture(scope="session")
def translation():
    """A prompt and its greedy translation by PyTorch."""
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    name, prompt = "google/flan-t5-small", "translate English to German: The house is small, but the garden is large."
    tokenizer = AutoTokenizer.from_pretrained(name)
    [tokens] = AutoModelForSeq2SeqLM.from_pretrained(name).generate(
        **tokenizer(prompt, return_tensors="pt"), max_new_tokens=40
    )
    return prompt, tokenizer.decode(tokens, skip_special_tokens=True)


@pytest.fixture(scope="session")
def transcription():
    """A recording, and PyTorch's greedy transcript."""
    from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor

    name, [waveform] = (
        "openai/whisper-tiny",
        read_clips(files("onnxweld.inputs") / "builtin_speech" / "00.opus", 16_000),
    )
    processor = AutoProcessor.from_pretrained(name)
    [tokens] = AutoModelForSpeechSeq2Seq.from_pretrained(name).generate(
        **processor(waveform, sampling_rate=16_000, return_tensors="pt")
    )
    return waveform, processor.decode(tokens, skip_special_tokens=True)

"""The inputs and error metrics for the speech, translation and vision models.

None of these inputs is among onnxweld's built-in samples. They need Debian's espeak-ng, and pocketsphinx-testdata for
recordings of human speech.
"""

import shutil
from pathlib import Path

import numpy as np
from make_speech import phonemize_text
from models import (
    COSINE_BUDGET,
    KL_BUDGET,
    compute_cosine_distance,
    compute_kl_divergence,
    list_sample_images,
    load_paragraphs,
)
from scipy.signal import stft

RECORDINGS_DIRECTORY = Path("/usr/share/pocketsphinx/test/data")
TIMED_RECORDING_ID = "0890"  # 5.3 seconds
PHONEME_SENTENCE_COUNT = 6


def write_samples(model, work_directory):
    """Write the samples for `model`, and return the calibration path (None for built-in) and the evaluation path.

    Latency is measured on the first evaluation sample.
    """
    if model.input_kind in ("text", "phonemes"):
        sentences = [text.partition(". ")[0] for _, text in load_paragraphs()]
        if model.input_kind == "text":
            lines = [f"translate English to German: {text}." for text in sentences if 120 < len(text) < 200][:24]
        else:
            sentences = [text for text in sentences if 40 < len(text) < 70 and text.replace(" ", "").isalpha()]
            lines = [phonemize_text(text) for text in sentences[:PHONEME_SENTENCE_COUNT]]
        evaluation_path = work_directory / "evaluation.txt"
        evaluation_path.write_text("\n".join(lines), encoding="utf-8")
        return None, evaluation_path
    calibration_directory, evaluation_directory = work_directory / "calibration", work_directory / "evaluation"
    evaluation_directory.mkdir(exist_ok=True)
    if model.input_kind == "speech":
        for path in RECORDINGS_DIRECTORY.glob("*/*.wav"):
            shutil.copy(
                path, evaluation_directory / (f"0-{path.name}" if TIMED_RECORDING_ID in path.name else path.name)
            )
        return None, evaluation_directory
    calibration_directory.mkdir(exist_ok=True)
    for index, path in enumerate(list_sample_images()):
        shutil.copy(path, calibration_directory if index % 2 else evaluation_directory)
    return calibration_directory, evaluation_directory


def compute_error(model, expected, actual):
    """Return the metric's name, value and budget. `expected` and `actual` hold a list of outputs per sample."""
    metric, budget, compute_sample_errors = {
        "logits": ("KL", KL_BUDGET, _compute_logit_errors),
        "boxes": ("box shift", 0.02, _compute_detection_error),
        "embeddings": ("1 - cosine", COSINE_BUDGET, _compute_embedding_errors),
        "audio": ("spectral distance", 0.05, _compute_spectral_distance),
    }[model.output_kind]
    errors = []
    for output_pair in zip(expected, actual, strict=True):
        expected_outputs, actual_outputs = (
            [output.astype(np.float64) for output in outputs] for outputs in output_pair
        )
        if expected_outputs[0].shape != actual_outputs[0].shape:
            return metric, np.inf, budget
        errors.append(np.ravel(compute_sample_errors(expected_outputs, actual_outputs)))
    return metric, float(np.concatenate(errors).mean()), budget


def _compute_logit_errors(expected, actual):
    return compute_kl_divergence(expected[0], actual[0])


def _compute_detection_error(expected, actual):
    """Return the larger of the mean box shift and the mean KL divergence of the classes, which have equal budgets."""
    return max(np.abs(expected[1] - actual[1]).mean(), _compute_logit_errors(expected, actual).mean())


def _compute_embedding_errors(expected, actual):
    return compute_cosine_distance(expected[0], actual[0])


def _compute_spectral_distance(expected, actual):
    expected_spectrum, actual_spectrum = (
        np.abs(stft(outputs[0].ravel(), nperseg=1024, noverlap=768)[2]) for outputs in (expected, actual)
    )
    return np.linalg.norm(expected_spectrum - actual_spectrum) / np.linalg.norm(expected_spectrum)

"""Reads audio files as mono clips."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from onnxweld.errors import OnnxweldError
from onnxweld.graph.nodes import Array

SUFFIXES = (".aif", ".aiff", ".flac", ".mp3", ".oga", ".ogg", ".opus", ".wav")
CLIP_SECONDS = 30
_MIN_CLIP_SECONDS = 0.1


def read_clips(path: Path, sampling_rate: int) -> Iterator[Array]:
    """Yield mono clips of at most `CLIP_SECONDS` from `path`, resampled to `sampling_rate`. The file is read lazily."""
    import soundfile
    from scipy.signal import resample_poly

    try:
        with path.open("rb") as stream, soundfile.SoundFile(stream) as sound:
            min_frame_count = _MIN_CLIP_SECONDS * sound.samplerate
            if sound.frames < min_frame_count:
                raise OnnxweldError(f"the recording {path} is shorter than {_MIN_CLIP_SECONDS} s")
            while (
                len(frames := sound.read(CLIP_SECONDS * sound.samplerate, "float32", always_2d=True)) >= min_frame_count
            ):
                yield resample_poly(frames.mean(axis=1), sampling_rate, sound.samplerate).astype(np.float32)
    except soundfile.LibsndfileError as error:
        raise OnnxweldError(f"cannot read the recording {path}: {error.error_string}") from None

"""Reports the stage of a long job to the listener that the caller installed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum
from typing import Protocol

Progress = Callable[[str, int, int], None]  # the stage, the steps completed in it, and their total or 0


class Stage(Enum):
    READ = "Reading"
    MERGE_ADAPTER = "Merging the adapter"
    LOAD_CHECKPOINT = "Loading the checkpoint"
    RUN_PYTORCH = "Running it in PyTorch"
    EXPORT_TORCHSCRIPT = "Exporting with TorchScript"
    EXPORT_DYNAMO = "Exporting with torch.export"
    CHECK_EXPORT = "Checking the export against PyTorch"
    REWRITE = "Rewriting"
    TUNE = "Tuning"
    VERIFY = "Checking"
    BISECT = "Bisecting a mismatch"
    VERIFY_REGIONS = "Checking each rewrite in isolation"
    VERIFY_WINDOWS = "Checking the sliding windows"
    VERIFY_TASK = "Running the whole task"
    QUANTIZE = "Quantizing"
    RUN_SAMPLES = "Running the samples"
    MEASURE_RANGES = "Measuring ranges"
    CALIBRATE_CACHE = "Calibrating the cache"
    CALIBRATE = "Calibrating"
    QUANTIZE_WEIGHTS = "Quantizing weights"
    MEASURE_ERROR = "Measuring the error"
    MEASURE_SENSITIVITY = "Finding sensitive layers"
    TIME_CANDIDATES = "Timing the candidates"
    TIME = "Timing"
    WRITE = "Writing"


class ProgressListener(Protocol):
    def update(self, stage: Stage | None, completed: int, total: int) -> None:
        """Record `completed` of `total` steps in `stage`, or in the current stage if that is None."""


_listener: ContextVar[ProgressListener | None] = ContextVar("progress_listener", default=None)


def ignore_progress(stage: str, completed: int, total: int) -> None:
    """Discard a progress update."""


def report_stage(stage: Stage, completed: int = 0, total: int = 0) -> None:
    if listener := _listener.get():
        listener.update(stage, completed, total)


def report_steps(completed: int, total: int) -> None:
    """Report steps within the current stage, for code that several stages share."""
    if listener := _listener.get():
        listener.update(None, completed, total)


@contextmanager
def track_progress[L: ProgressListener](listener: L) -> Iterator[L]:
    """Send the updates that are reported inside the block to `listener`."""
    token = _listener.set(listener)
    try:
        yield listener
    finally:
        _listener.reset(token)

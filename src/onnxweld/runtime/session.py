"""A model loaded in ONNX Runtime."""

import contextlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from onnxweld.runtime import workers
from onnxweld.runtime.memory import get_memory_limit
from onnxweld.runtime.payload import make_payload
from onnxweld.runtime.workers import RuntimeFailure

_BASE_TIMEOUT = 60.0
_BYTES_PER_TIMEOUT_SECOND = 5_000_000
_MAX_REUSED_MEMORY = 300_000_000  # a worker above this peak is stopped, since only that frees all its memory
_COPIES_OF_WEIGHTS = 6  # parsed, packed, and upcast where the CPU has no kernel for their type
_COPIES_WHILE_RUNNING = 2.5  # of the weights, as the runtime loads and packs them


class Session:
    """A model loaded in a worker process. Use it as a context manager, or call `close`.

    `optimize` enables ONNX Runtime's graph optimizations. A run longer than `timeout` seconds is treated as a hang;
    the default is 60 seconds plus an allowance for the model size. `working_memory` limits the bytes that the model
    may allocate in addition to its weights, on Linux with the CPU provider.
    """

    def __init__(
        self,
        model: ir.Model | Path,
        *,
        optimize: bool = True,
        provider: str = "cpu",
        threads: int | None = None,
        timeout: float | None = None,
        working_memory: int | None = None,
    ) -> None:
        self._cleanup = contextlib.ExitStack()
        self._worker: workers.Worker | None = workers.acquire_worker()  # starts while the weights are written
        try:
            payload = self._cleanup.enter_context(make_payload(model, provider))
            self._files = payload.files
            load_timeout = _BASE_TIMEOUT + payload.size / _BYTES_PER_TIMEOUT_SECOND
            self._timeout = timeout or load_timeout
            memory_limit = (
                working_memory + _COPIES_OF_WEIGHTS * payload.size if working_memory and provider == "cpu" else None
            )
            settings = {"optimize": optimize, "provider": provider, "threads": threads}
            arguments = (
                payload.model,
                payload.scratch_directory and str(payload.scratch_directory),
                memory_limit,
                settings,
            )
            self._worker.call(
                "open_session", *arguments, action="loading the model", timeout=max(load_timeout, self._timeout)
            )
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(
        self,
        feed: Mapping[str, np.ndarray],
        *,
        outputs: Collection[str] | None = None,
        carry: Mapping[str, str] | None = None,
    ) -> dict[str, Any]:
        """Run the model on `feed`, and return `outputs` by name, or all outputs if that is None.

        `carry` maps input names to output names. If it is set, the next run needs only the inputs that change: the
        others default to those of this run, with each carried input replaced by its output.
        """
        results: dict[str, Any] = self._call_worker(
            "run", dict(feed), None if outputs is None else list(outputs), dict(carry or {})
        )
        return results

    def get_run_seconds(self) -> float:
        """Return the total duration of all calls to `run`, measured inside the worker."""
        seconds: float = self._call_worker("get_run_seconds")
        return seconds

    def time(self, feed: Mapping[str, np.ndarray], repeats: int) -> list[float]:
        """Run the model `repeats` times on `feed`, and return each latency in seconds, measured inside the worker."""
        seconds: list[float] = self._call_worker("measure_latencies", dict(feed), repeats, run_count=repeats)
        return seconds

    def profile(self, feed: Mapping[str, np.ndarray]) -> dict[str, float]:
        """Return the seconds per warm run of each operator type, slowest first. This reloads the model twice."""
        for file in self._files:
            file.check_at_path()
        seconds: dict[str, float] = self._call_worker("profile", dict(feed), run_count=6)
        return seconds

    def get_peak_memory(self) -> int | None:
        """Return the worker's peak resident bytes since this session opened, or None on systems other than Linux."""
        peak_bytes: int | None = self._call_worker("get_peak_memory")
        return peak_bytes

    def close(self) -> None:
        with self._cleanup:
            worker, self._worker = self._worker, None
            if worker is None:
                return
            with contextlib.suppress(RuntimeFailure):
                peak_bytes = worker.call("close_session", action="closing the model", timeout=_BASE_TIMEOUT)
                if (peak_bytes or 0) > _MAX_REUSED_MEMORY:
                    worker.stop()
            workers.release_worker(worker)

    def _call_worker(self, method: str, *arguments: Any, run_count: int = 1) -> Any:
        if self._worker is None:
            raise ValueError("the session is closed")
        return self._worker.call(
            method, *arguments, action="running the model", timeout=self._timeout * max(run_count, 1)
        )


def fits_in_memory(size: int) -> bool:
    """Return whether a model of `size` bytes can run within the memory limit of this machine or container."""
    return size * _COPIES_WHILE_RUNNING < get_memory_limit()

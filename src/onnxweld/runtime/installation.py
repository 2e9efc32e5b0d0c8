"""Queries the version and execution providers of the ONNX Runtime installation that workers import."""

import functools
import re
from pathlib import Path
from typing import Any

import onnx

from onnxweld.errors import OnnxweldError
from onnxweld.runtime import workers
from onnxweld.runtime.workers import RuntimeFailure, format_error_message

_TIMEOUT = 120.0  # CUDA's libraries are large
_PROBE_MODEL = '<ir_version: 8, opset_import: ["" : 17]> probe (float[2, 2] x) => (float[2, 2] y) { y = MatMul(x, x) }'
_LOGGED_ERROR = re.compile(r"\[E:onnxruntime[^\]]*\] (.*)")


def get_runtime_version() -> tuple[int, int]:
    """Return the library's major and minor version. Several packages install it, so their metadata is unreliable."""
    return _query_version(workers.interpreter.get())


def get_available_providers() -> set[str]:
    """Return the installed providers among cpu, cuda, dml and webgpu. An installed provider may still fail to start."""
    return set(_call_worker("list_providers", action="listing its providers"))


def get_provider_error(provider: str) -> str | None:
    """Return the reason why `provider` cannot run a minimal model, or None if it can."""
    return None if provider == "cpu" else _probe_provider(workers.interpreter.get(), provider)


@functools.cache
def _query_version(python: Path | None) -> tuple[int, int]:
    try:
        major, minor, *_ = _call_worker("get_version", action="starting").split(".")
    except RuntimeFailure as failure:
        raise OnnxweldError(f"{python or 'this Python'} has no ONNX Runtime that works: {failure}") from None
    return int(major), int(minor)


@functools.cache
def _probe_provider(python: Path | None, provider: str) -> str | None:
    if provider not in get_available_providers():
        return f"{provider} is not installed"
    worker = workers.Worker(python)  # a new worker, so that its log contains only this probe
    try:
        model = onnx.parser.parse_model(_PROBE_MODEL).SerializeToString()
        worker.call("probe_provider", model, provider, action="running a tiny model", timeout=_TIMEOUT)
    except RuntimeFailure as failure:
        # The runtime only logs why it could not load a provider's library, and falls back to the CPU.
        logged_error = _LOGGED_ERROR.search(worker.read_log()) if worker.is_alive else None
        reason = format_error_message(logged_error[1]) if logged_error else failure
        return f"{provider} is installed but does not start: {reason}"
    finally:
        worker.stop()
    return None


def _call_worker(method: str, *, action: str) -> Any:
    worker = workers.acquire_worker()
    try:
        return worker.call(method, action=action, timeout=_TIMEOUT)
    finally:
        workers.release_worker(worker)

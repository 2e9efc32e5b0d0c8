"""The worker process, which is the only code that imports onnxruntime.

It runs as a script and does not import onnxweld, so that it starts quickly and in any environment with ONNX Runtime.
Each request on standard input is a pickled (method, arguments), and each response a pickled (succeeded, result), where
the result of a failed request is its error message.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import importlib.util
import json
import os
import pickle
import select
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

_PROVIDERS = {
    "cpu": "CPUExecutionProvider",
    "cuda": "CUDAExecutionProvider",
    "dml": "DmlExecutionProvider",
    "webgpu": "WebGpuExecutionProvider",
}
# Element types that NumPy lacks and `InferenceSession.run` cannot convert: ml_dtypes' name, and ONNX's enum value.
_ONNX_TYPES = {"bfloat16": 16, "float8_e4m3fn": 17, "float8_e4m3fnuz": 18, "float8_e5m2": 19, "float8_e5m2fnuz": 20}
_ARRAY_TYPES = {f"tensor({name.replace('_', '')})": name for name in _ONNX_TYPES}
_SEVERITY_ERROR = 3
_SEVERITY_FATAL = 4
_PROFILED_RUNS = 3
_THREAD_STACK = 8 * 1024 * 1024
_PIPE_SIZE = 1024 * 1024  # the default maximum on Linux

Feed = dict[str, Any]


class Server:
    """The request handler of a worker, with at most one open session. The parent calls its methods by name."""

    def __init__(self) -> None:
        self.scratch_directory: str | None = None
        self._session: Any = None
        self._provider = "cpu"
        self._carried_inputs: Feed = {}  # default inputs of the next run
        self._run_seconds = 0.0
        self._session_factory: Callable[..., Any] = _create_session

    def get_version(self) -> str:
        return str(ort.__version__)

    def probe_provider(self, model: bytes, provider: str) -> None:
        ort.set_default_logger_severity(_SEVERITY_ERROR)
        session = _create_session(model, root="", optimize=False, provider=provider, threads=1)
        session.run(None, {"x": np.ones((2, 2), np.float32)})

    def list_providers(self) -> set[str]:
        built_in = {name for name, provider in _PROVIDERS.items() if provider in ort.get_available_providers()}
        return built_in | ({"webgpu"} if _get_webgpu_plugin_devices() else set())

    def open_session(
        self, model: bytes | str, scratch_directory: str | None, memory_limit: int | None, settings: dict[str, Any]
    ) -> None:
        """Load `model`: a file path, or a graph whose weight paths are relative to the root of `scratch_directory`."""
        self.scratch_directory, self._provider = scratch_directory, settings["provider"]
        _set_memory_limit(memory_limit)
        if settings["provider"] != "cpu" and settings["provider"] not in self.list_providers():
            raise ValueError(f"provider {settings['provider']!r} is not available in this installation")
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # reset the previous session's peak memory
        self._session_factory = functools.partial(
            _create_session, model, root=Path(scratch_directory or "").anchor, **settings
        )
        self._session = self._session_factory()
        if _has_extended_types(self._session):
            importlib.import_module("ml_dtypes")  # only such models need it

    def close_session(self) -> int | None:
        self._session, self._session_factory, self.scratch_directory = None, _create_session, None
        self._carried_inputs, self._run_seconds = {}, 0.0
        _set_memory_limit(None)
        return self.get_peak_memory()

    def run(self, feed: Feed, output_names: list[str] | None, carry: dict[str, str]) -> dict[str, Any]:
        names = [output.name for output in self._session.get_outputs()]
        feed = self._carried_inputs | feed
        run_session, start = _prepare_run(self._session, feed), time.perf_counter()
        values = dict(zip(names, run_session(), strict=True))
        self._run_seconds += time.perf_counter() - start
        self._carried_inputs = (
            feed | {name: _convert_from_ort_value(values[output]) for name, output in carry.items()} if carry else {}
        )
        return {
            name: _convert_from_ort_value(value)
            for name, value in values.items()
            if output_names is None or name in output_names
        }

    def get_run_seconds(self) -> float:
        return self._run_seconds

    def measure_latencies(self, feed: Feed, repeats: int) -> list[float]:
        is_on_device = self._provider != "cpu" and not _has_extended_types(self._session)
        run_session = (
            _prepare_bound_run(self._session, feed, self._provider)
            if is_on_device
            else _prepare_run(self._session, feed)
        )
        seconds = []
        for _ in range(repeats):
            start = time.perf_counter()
            run_session()
            seconds.append(time.perf_counter() - start)
        return seconds

    def profile(self, feed: Feed) -> dict[str, float]:
        """Return the seconds per operator type. Profiling is a session option, so the model is reloaded."""
        self._session = None
        try:
            return _sum_seconds_by_operator(self._collect_trace(feed))
        finally:
            self._session = self._session_factory()

    def _collect_trace(self, feed: Feed) -> Any:
        with tempfile.TemporaryDirectory() as trace_directory:
            session = self._session_factory(profile_prefix=str(Path(trace_directory, "profile")))
            run_session = _prepare_run(session, feed)
            for _ in range(1 + _PROFILED_RUNS):
                run_session()
            return json.loads(Path(session.end_profiling()).read_bytes(), strict=False)

    def get_peak_memory(self) -> int | None:
        return _read_memory_status("VmHWM") if sys.platform == "linux" else None


def _read_memory_status(name: str) -> int:
    kilobytes = Path("/proc/self/status").read_text().partition(f"{name}:")[2].split()[0]
    return int(kilobytes) * 1024


def _set_memory_limit(additional_bytes: int | None) -> None:
    """Make allocations fail above the current usage plus `additional_bytes`. None removes the limit."""
    if sys.platform == "linux":
        import resource

        _, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
        limit = (
            hard_limit
            if additional_bytes is None
            else _read_memory_status("VmData") + _THREAD_STACK * (os.cpu_count() or 1) + additional_bytes
        )
        if hard_limit == resource.RLIM_INFINITY or limit <= hard_limit:
            resource.setrlimit(resource.RLIMIT_DATA, (limit, hard_limit))


def _create_session(
    model: bytes | str, *, root: str, optimize: bool, provider: str, threads: int | None, profile_prefix: str = ""
) -> Any:
    options = ort.SessionOptions()
    levels = ort.GraphOptimizationLevel
    options.graph_optimization_level = levels.ORT_ENABLE_ALL if optimize else levels.ORT_DISABLE_ALL
    options.log_severity_level = _SEVERITY_FATAL
    options.intra_op_num_threads = threads or 0
    # Threads spin within a run, as in production, but must not take CPU time from the next session.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if root:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", root)
    if profile_prefix:
        options.enable_profiling, options.profile_file_prefix = True, profile_prefix
    if provider == "cuda":
        _preload_cuda()
    if provider == "dml":
        options.enable_mem_pattern = False  # DirectML does not support it
    # CUDA would round fp32 products to 10 bits, which hides small errors and exceeds the verification tolerance.
    providers: list[Any] | None = [(_PROVIDERS[provider], {"use_tf32": "0"} if provider == "cuda" else {})]
    if provider == "webgpu" and _get_webgpu_plugin_devices():
        options.add_provider_for_devices(_get_webgpu_plugin_devices()[:1], {})
        providers = None
    session = ort.InferenceSession(model, options, providers, enable_fallback=0)
    if _PROVIDERS[provider] not in session.get_providers():
        raise ValueError(f"provider {provider!r} did not start")
    return session


@functools.cache
def _preload_cuda() -> None:
    """Load CUDA and cuDNN from NVIDIA's Python packages, which are not on the library search path."""
    ort.preload_dlls()


@functools.cache
def _get_webgpu_plugin_devices() -> list[Any]:
    if importlib.util.find_spec("onnxruntime_ep_webgpu") is None:
        return []
    import onnxruntime_ep_webgpu as plugin

    ort.register_execution_provider_library("webgpu", plugin.get_library_path())
    return [device for device in ort.get_ep_devices() if device.ep_name == plugin.get_ep_name()]


def _prepare_run(session: Any, feed: Feed) -> Callable[[], list[Any]]:
    """Convert `feed` in advance, and return a function that runs `session` on it."""
    feed = {name: np.asarray(value) if isinstance(value, np.generic) else value for name, value in feed.items()}
    if not _has_extended_types(session):
        return functools.partial(session.run, None, feed)
    values = {name: _convert_to_ort_value(np.asarray(array, order="C")) for name, array in feed.items()}
    return functools.partial(session.run_with_ort_values, None, values)


def _prepare_bound_run(session: Any, feed: Feed, device: str) -> Callable[[], None]:
    """Return a function that runs `session` without copies: `feed` and the outputs are bound to `device`."""
    binding = session.io_binding()
    for name, array in feed.items():
        binding.bind_cpu_input(name, np.asarray(array, order="C"))
    for output in session.get_outputs():
        binding.bind_output(output.name, device)
    binding.synchronize_inputs()

    def run_session() -> None:
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()

    return run_session


def _has_extended_types(session: Any) -> bool:
    return any(value.type in _ARRAY_TYPES for value in (*session.get_inputs(), *session.get_outputs()))


def _convert_to_ort_value(array: np.ndarray) -> Any:
    if array.dtype.name not in _ONNX_TYPES:
        return ort.OrtValue.ortvalue_from_numpy(array)
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(
        array.view(f"u{array.itemsize}"), _ONNX_TYPES[array.dtype.name]
    )


def _convert_from_ort_value(value: Any) -> Any:
    if not isinstance(value, ort.OrtValue):
        return value
    if value.data_type() not in _ARRAY_TYPES:
        return value.numpy().copy()
    array = np.empty(value.shape(), _ARRAY_TYPES[value.data_type()])  # ml_dtypes has registered the name
    if array.size:
        ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array


def _sum_seconds_by_operator(events: list[dict[str, Any]]) -> dict[str, float]:
    """Return the mean seconds per run of each operator type, slowest first.

    The warm-up run is excluded, and control-flow operators are counted through their bodies.
    """
    warm_up_event = next(event for event in events if event["name"] == "model_run")
    seconds: dict[str, float] = collections.defaultdict(float)
    for event in events:
        if event["name"].endswith("_kernel_time") and event["ts"] >= warm_up_event["ts"] + warm_up_event["dur"]:
            seconds[event["args"]["op_name"]] += event["dur"] / 1e6 / _PROFILED_RUNS
    ranked = sorted(seconds.items(), key=lambda entry: -entry[1])
    return {operator: total for operator, total in ranked if operator not in ("If", "Loop", "Scan")}


def _exit_worker(server: Server) -> None:
    if server.scratch_directory:
        shutil.rmtree(server.scratch_directory, ignore_errors=True)
    os._exit(0)


def _exit_on_parent_hangup(server: Server) -> None:
    """Exit when standard input hangs up, even during a run. No input is consumed."""
    poller = select.poll()
    poller.register(sys.stdin, select.POLLHUP)
    poller.poll()
    _exit_worker(server)


def _enlarge_pipe_buffer(pipe: int) -> None:
    """Enlarge the buffer of `pipe`, which doubles the throughput for logits and activations."""
    if sys.platform == "linux":
        import fcntl

        with contextlib.suppress(OSError):
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_SIZE)


def main() -> None:
    _enlarge_pipe_buffer(1)
    responses = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # keep ONNX Runtime's output out of the response stream
    ort.set_default_logger_severity(_SEVERITY_FATAL)
    server = Server()
    # Windows has no poll. There a thread that is blocked on standard input would hang the loading of libraries.
    if hasattr(select, "poll"):
        threading.Thread(target=_exit_on_parent_hangup, args=(server,), daemon=True).start()
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        pickle.dump(_handle_request(server, *pickle.load(sys.stdin.buffer)), responses, pickle.HIGHEST_PROTOCOL)
        responses.flush()
    _exit_worker(server)


def _handle_request(server: Server, method: str, arguments: tuple[Any, ...]) -> tuple[bool, Any]:
    try:
        return True, getattr(server, method)(*arguments)
    except Exception as error:
        return False, str(error) or type(error).__name__


if __name__ == "__main__":
    main()

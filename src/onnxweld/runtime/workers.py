"""Starts, pools and stops the processes that run ONNX Runtime."""

import contextlib
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import IO, Any

from onnxweld.errors import OnnxweldError

_MAX_IDLE_WORKERS = 4
_MAX_MESSAGE_LENGTH = 400
# The prefix of ONNX Runtime's messages: a status code, and the C++ source line and signature.
_ERROR_PREFIX_PATTERN = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : "
    r"|\S+\.(?:cc|cpp|h):\d+ (?:[^()]*::[^()]*\(.*?\)(?: const)?(?: \[with .*?\])? )?"
)


class RuntimeFailure(OnnxweldError):
    """Raised when ONNX Runtime rejects a model or its inputs, crashes, or exceeds a timeout."""


class Worker:
    """A process that runs serve.py. It exits when its standard input closes, and therefore with this process."""

    def __init__(self, python: Path | None = None) -> None:
        """Start the process. `python` is the interpreter of another environment, whose ONNX Runtime is then used."""
        # Telemetry stores a device id and usage events, so it is off unless the user enables it.
        # NumPy's BLAS threads would compete with ONNX Runtime's.
        environment = {"ORT_DISABLE_TELEMETRY": "1"} | os.environ | {"OPENBLAS_NUM_THREADS": "1", "PYTHONSAFEPATH": "1"}
        if python is None:
            environment["PYTHONPATH"] = os.pathsep.join(str(entry) for entry in sys.path if entry)
        self.python = python
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [python or sys.executable, str(Path(__file__).with_name("serve.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environment,
            start_new_session=True,  # only the parent handles SIGINT
        )
        self._call_lock = threading.Lock()
        self.pid = self._process.pid
        self.stop = weakref.finalize(self, _stop_process, self._process, self._log)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def call(self, method: str, *arguments: Any, action: str, timeout: float) -> Any:
        """Call `method` of the worker's `Server`. `action` completes the message "ONNX Runtime failed while ..."."""
        request = pickle.dumps((method, arguments), pickle.HIGHEST_PROTOCOL)
        with self._call_lock:
            if self._log.closed:
                raise RuntimeFailure(f"ONNX Runtime had already stopped before {action}")
            succeeded, result = self._send_request(request, action, timeout)
        if not succeeded:
            raise RuntimeFailure(f"ONNX Runtime failed while {action}: {format_error_message(result)}")
        return result

    def _send_request(self, request: bytes, action: str, timeout: float) -> Any:
        assert self._process.stdin and self._process.stdout
        timed_out = threading.Event()

        def kill_on_timeout() -> None:
            timed_out.set()
            self._process.kill()

        watchdog = threading.Timer(timeout, kill_on_timeout)
        watchdog.start()
        try:
            self._process.stdin.write(request)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except EOFError, OSError, pickle.UnpicklingError:
            if timed_out.is_set():
                message = f"ONNX Runtime hung while {action}: no response in {timeout:.0f} s"
            else:
                message = f"ONNX Runtime crashed while {action}: {self._describe_exit()}"
            self.stop()
            raise RuntimeFailure(message) from None
        except BaseException:
            self.stop()  # the pending response would be read as that of the next request
            raise
        finally:
            watchdog.cancel()
            watchdog.join()  # it references this worker, and would delay its finalizer

    def read_log(self) -> str:
        """Return the process's standard error output."""
        self._log.seek(0)
        return self._log.read().decode(errors="replace")

    def _describe_exit(self) -> str:
        status = self._process.wait()
        if status >= 0:
            last_line = self.read_log().strip().rpartition("\n")[2]
            return format_error_message(f"exit status {status}. {last_line}")
        return "killed, perhaps for lack of memory" if -status == signal.SIGKILL else str(signal.strsignal(-status))


def _stop_process(process: subprocess.Popen[bytes], log: IO[bytes]) -> None:
    process.kill()
    log.close()
    with contextlib.suppress(OSError), process:  # closes the pipes and waits
        pass


_idle_workers: list[Worker] = []
interpreter: ContextVar[Path | None] = ContextVar("interpreter", default=None)


@contextlib.contextmanager
def use_interpreter(python: str | os.PathLike[str] | None) -> Iterator[None]:
    """Run models in the environment of the interpreter `python` within this context. None selects the current one."""
    executable = python and shutil.which(python)
    if python is not None and not executable:
        raise OnnxweldError(f"--python must name a Python interpreter, such as .venv/bin/python, and not {python}")
    # A virtual environment's interpreter is a link, and following it would leave the environment.
    token = interpreter.set(Path(executable).absolute() if executable else None)
    try:
        yield
    finally:
        interpreter.reset(token)


def acquire_worker() -> Worker:
    """Return an idle worker, or start one. Starting takes about 0.25 s, far longer than loading a small model."""
    with contextlib.suppress(IndexError):
        while not (worker := _idle_workers.pop()).is_alive or worker.python != interpreter.get():
            worker.stop()
        return worker
    return Worker(interpreter.get())


def release_worker(worker: Worker) -> None:
    """Return `worker` to the idle pool, or stop it if the pool is full."""
    if worker.is_alive and len(_idle_workers) < _MAX_IDLE_WORKERS:
        _idle_workers.append(worker)
    else:
        worker.stop()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle_workers.clear)  # a child must not use its parent's workers


def format_error_message(message: str) -> str:
    """Reduce `message` to its cause on one line. It may quote model names, so control characters are removed."""
    text = _ERROR_PREFIX_PATTERN.sub("", " ".join(message[: 20 * _MAX_MESSAGE_LENGTH].split()))
    text = "".join(filter(str.isprintable, text))
    return text if len(text) <= _MAX_MESSAGE_LENGTH else text[: _MAX_MESSAGE_LENGTH - 3] + "..."

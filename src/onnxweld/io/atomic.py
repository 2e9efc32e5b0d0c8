"""Writes a set of files atomically: either all are replaced, or none is."""

import contextlib
import glob
import os
import secrets
import shutil
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import BinaryIO

import filelock

from onnxweld.errors import OnnxweldError
from onnxweld.io.weights import describe_os_error

_LOCK_POLL_INTERVAL = 0.005  # seconds


class Transaction:
    """A set of files that are written to hidden temporary paths, and renamed to their destinations on commit."""

    def __init__(self) -> None:
        self.current_output: Path | None = None  # the path to name in an error message
        self._temporary_paths: list[Path] = []
        self._renames: list[tuple[Path, Path]] = []
        self._commit_callbacks: list[Callable[[], None]] = []

    def create_temporary_path(self, output: Path) -> Path:
        """Return a new temporary path in the directory of `output`, to be removed when the transaction ends."""
        self.current_output = output
        self._temporary_paths.append(output.with_name(_get_temporary_prefix(output) + secrets.token_hex(6)))
        return self._temporary_paths[-1]

    @contextlib.contextmanager
    def open_temporary_file(self, temporary_path: Path, output: Path) -> Iterator[BinaryIO]:
        """Create and open `temporary_path`, with the permissions of `output` if that exists."""
        replaces_existing = output.exists()
        with temporary_path.open("xb") as file:
            if replaces_existing:
                shutil.copymode(output, temporary_path)  # preserve restrictive permissions
            yield file
            if replaces_existing:  # fsync takes seconds, and a power failure loses data only when replacing
                file.flush()
                os.fsync(file.fileno())

    @contextlib.contextmanager
    def open_file(self, output: Path) -> Iterator[BinaryIO]:
        """Open a temporary file that replaces `output` on commit."""
        temporary_path = self.create_temporary_path(output)
        with self.open_temporary_file(temporary_path, output) as file:
            yield file
        self.schedule_rename(temporary_path, output)

    def schedule_rename(self, temporary_path: Path, destination: Path) -> None:
        """Rename `temporary_path` to `destination` on commit, in the order of these calls."""
        self._renames.append((temporary_path, destination))

    def add_commit_callback(self, callback: Callable[[], None]) -> None:
        self._commit_callbacks.append(callback)

    def commit(self) -> None:
        """Perform the scheduled renames, and roll all of them back if one fails."""
        completed_renames: list[tuple[Path, Path | None]] = []
        try:
            for temporary_path, destination in self._renames:
                completed_renames.append(
                    (destination, self._create_backup(destination) if os.path.lexists(destination) else None)
                )
                temporary_path.replace(destination)
        except BaseException:
            for destination, backup_path in reversed(completed_renames):
                with contextlib.suppress(OSError):
                    if backup_path is None:
                        destination.unlink()
                    else:
                        backup_path.replace(destination)
            raise
        self.remove_temporary_files()
        for callback in self._commit_callbacks:
            callback()

    def remove_temporary_files(self) -> None:
        for temporary_path in self._temporary_paths:
            with contextlib.suppress(OSError):
                temporary_path.unlink()

    def _create_backup(self, destination: Path) -> Path:
        backup_path = self.create_temporary_path(destination)
        try:
            os.link(destination, backup_path, follow_symlinks=False)
        except OSError, NotImplementedError:  # a file system without hard links
            shutil.copy2(destination, backup_path, follow_symlinks=False)
        return backup_path


@contextlib.contextmanager
def open_transaction(outputs: Collection[Path]) -> Iterator[Transaction]:
    """Yield a `Transaction` for `outputs`, and commit it if the block succeeds.

    Other writers to the same directories block until then. An `OSError` is converted to a one-line `OnnxweldError`.
    """
    pending, created_directories, is_committed = Transaction(), [], False
    try:
        for pending.current_output in outputs:
            check_writable(pending.current_output)
            created_directories += [
                directory for directory in reversed(pending.current_output.absolute().parents) if not directory.exists()
            ]
            pending.current_output.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as locks:
            for directory in sorted({output.parent.resolve() for output in outputs}):
                locks.enter_context(_lock_directory(directory))
            locks.callback(pending.remove_temporary_files)
            for output in outputs:
                _remove_stale_temporary_files(output)
            yield pending
            pending.commit()
            is_committed = True
    except OSError as error:
        raise OnnxweldError(f"cannot write {pending.current_output}: {describe_os_error(error)}") from None
    finally:
        for directory in () if is_committed else reversed(created_directories):
            with contextlib.suppress(OSError):
                directory.rmdir()


def check_writable(output: Path) -> None:
    """Raise `OnnxweldError` if writing `output` is certain to fail. Nothing is written."""
    directory = output.parent
    existing_ancestor = next(path for path in (directory, *directory.absolute().parents) if os.path.lexists(path))
    if not existing_ancestor.is_dir():
        raise OnnxweldError(f"cannot write into {directory}: {existing_ancestor} is not a directory")
    if not os.access(existing_ancestor, os.W_OK | os.X_OK):
        raise OnnxweldError(f"cannot write into {directory}: permission denied")
    if os.path.exists(output) and not output.is_file():  # noqa: PTH110, since Path.exists raises on an overlong name
        raise OnnxweldError(f"cannot write {output}: it exists and is not a regular file")


@contextlib.contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Lock `directory` itself, which leaves no file behind. Fall back to a lock file on Windows and NFS."""
    with contextlib.ExitStack() as stack:
        try:
            descriptor = os.open(directory, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            filelock.lock_descriptor(descriptor, poll_interval=_LOCK_POLL_INTERVAL)
            stack.callback(filelock.unlock_descriptor, descriptor)
        except OSError:
            stack.enter_context(filelock.FileLock(directory / ".onnxweld.lock"))
        yield


def _get_temporary_prefix(output: Path) -> str:
    return f".{output.name[:100]}.onnxweld-"


def _remove_stale_temporary_files(output: Path) -> None:
    """Remove the temporary files of `output` and its weights that a killed process did not clean up."""
    for temporary_path in output.parent.glob(f".{glob.escape(output.name[:100])}*.onnxweld-*"):
        with contextlib.suppress(OSError):
            temporary_path.unlink()

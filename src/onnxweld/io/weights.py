"""Memory-mapped tensors, whose pages are loaded on access and released after use."""

import math
import mmap
import os
import stat
import weakref
from collections import Counter
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxweld.errors import OnnxweldError
from onnxweld.graph.arrays import copy_contiguous

MIN_EXTERNAL_BYTES = 16 * 1024
"""Tensors below this size in bytes remain inline, because ONNX Runtime cannot infer shapes from external data."""

INLINE_LOCATION = "\0inline"
"""The external-data location of a tensor inside the model file. A file path cannot contain NUL."""

_COPY_CHUNK = 16 * 1024 * 1024
CAN_REPLACE_OPEN_FILES = os.name != "nt"  # Windows cannot replace a file that is open
_MAX_OPEN_FILES = 64  # some exporters write a file per tensor, which can exceed the descriptor limit
_MAX_REUSE = 100  # tied weights overlap, but a small file must not expand to terabytes when saved
_LFS_POINTER = b"version https://git-lfs"


class MappedFile:
    """A read-only memory-mapped file. It remains readable after its path is replaced."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        status = self.path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise OnnxweldError("it is a directory" if stat.S_ISDIR(status.st_mode) else "it is not a regular file")
        if status.st_size == 0:
            raise OnnxweldError("the file is empty")
        self._descriptor = os.open(self.path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self.version = _get_file_version(os.fstat(self._descriptor))
        self.data = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)
        if self.data[: len(_LFS_POINTER)] == _LFS_POINTER:
            raise OnnxweldError("it is a Git LFS pointer, not the file itself; run `git lfs pull`")

    def view(self, offset: int, length: int) -> NDArray[np.uint8]:
        """Return `length` bytes at `offset` without copying. Their pages are released when the array is collected."""
        if _get_file_version(os.fstat(self._descriptor)) != self.version:
            raise _make_modified_error(self.path)
        array = np.frombuffer(self.data, np.uint8, length, offset)
        weakref.finalize(array, self.release, offset, length).atexit = False
        return array

    def release(self, offset: int, length: int) -> None:
        if length and hasattr(mmap, "MADV_DONTNEED"):
            page_offset = offset % mmap.PAGESIZE
            self.data.madvise(mmap.MADV_DONTNEED, offset - page_offset, length + page_offset)


class WeightsFile:
    """A file that backs tensors. Unless it is kept open, it is reopened for each read."""

    def __init__(self, mapped: MappedFile, *, keep_open: bool) -> None:
        self.path = mapped.path
        self.size = len(mapped.data)
        self._file_version = mapped.version
        self._open_file = mapped if keep_open and CAN_REPLACE_OPEN_FILES else None

    def is_at_path(self) -> bool:
        """Return whether `path` still refers to the file that was mapped, unmodified."""
        return self.path.exists() and _get_file_version(self.path.stat()) == self._file_version

    def check_at_path(self) -> None:
        if not self.is_at_path():
            raise _make_modified_error(self.path)

    def view(self, offset: int, length: int) -> NDArray[np.uint8]:
        if self._open_file is None:
            self.check_at_path()
        return (self._open_file or MappedFile(self.path)).view(offset, length)


class FileTensor(ir.TensorProtocol):
    """A tensor whose raw data is in a model file or in an external weights file."""

    def __init__(self, file: WeightsFile, offset: int, template: ir.TensorProtocol) -> None:
        self.raw = self.file = file
        self.offset = offset
        self.name, self.doc_string = template.name, template.doc_string
        self.dtype, self.shape = template.dtype, template.shape
        self.metadata_props, self.meta = dict(template.metadata_props), {}

    def __repr__(self) -> str:
        return f"FileTensor<{self.dtype},{self.shape}>({self.file.path.name!r}, offset={self.offset})"

    @property
    def size(self) -> int:
        return math.prod(self.shape.numpy())

    @property
    def nbytes(self) -> int:
        return (self.size * self.dtype.bitwidth + 7) // 8

    def numpy(self) -> NDArray[Any]:
        """Return a read-only view of the file. Sub-byte types are unpacked into a copy."""
        data = self.file.view(self.offset, self.nbytes)
        if self.dtype.bitwidth < 8:
            return ir.PackedTensor(data, self.dtype, shape=self.shape.numpy()).numpy()
        return data.view(self.dtype.numpy()).reshape(self.shape.numpy())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.numpy(), dtype=dtype, copy=copy)

    def __dlpack__(self, *, stream: Any = None) -> Any:
        return self.numpy().copy().__dlpack__(stream=stream)

    def __dlpack_device__(self) -> Any:
        return np.empty(0).__dlpack_device__()

    def tobytes(self) -> bytes:
        return self.file.view(self.offset, self.nbytes).tobytes()

    def tofile(self, file: BinaryIO) -> None:
        for copied_bytes in range(0, self.nbytes, _COPY_CHUNK):
            file.write(self.file.view(self.offset + copied_bytes, min(_COPY_CHUNK, self.nbytes - copied_bytes)).data)


class ExternalDataResolver:
    """Resolves the external-data references of the models in `directory` to tensors."""

    def __init__(self, directory: Path, model: MappedFile | None = None) -> None:
        self._directory = directory
        self._files = {INLINE_LOCATION: WeightsFile(model, keep_open=True)} if model else {}
        self._referenced_bytes: Counter[str] = Counter()

    def resolve_tensor(self, reference: ir.ExternalTensor) -> ir.TensorProtocol:
        if reference.size == 0:  # its file may be empty, which cannot be mapped
            return ir.Tensor(
                np.empty(reference.shape.numpy(), reference.dtype.numpy()), **get_tensor_metadata(reference)
            )
        location = os.fspath(reference.location)
        if location not in self._files:
            self._files[location] = self._open_weights_file(location)
        tensor = FileTensor(self._files[location], reference.offset or 0, reference)
        if reference.length and reference.length != tensor.nbytes:
            raise OnnxweldError(f"the data of tensor {tensor.name!r} does not fit its shape {tensor.shape}")
        if tensor.offset < 0 or tensor.offset + tensor.nbytes > tensor.file.size:
            raise OnnxweldError(f"tensor {tensor.name!r} extends past the end of weights file {location!r}")
        self._referenced_bytes[location] += tensor.nbytes
        if self._referenced_bytes[location] > _MAX_REUSE * tensor.file.size:
            raise OnnxweldError(f"the tensors in weights file {location!r} add up to over {_MAX_REUSE} times its size")
        return tensor

    def _open_weights_file(self, location: str) -> WeightsFile:
        try:
            if not is_inside_directory(self._directory, Path(location)):
                raise OnnxweldError("it is outside the model's directory")
            return WeightsFile(MappedFile(self._directory / location), keep_open=len(self._files) < _MAX_OPEN_FILES)
        except FileNotFoundError:
            raise OnnxweldError(f"weights file {location!r} is missing; it must be in the model's directory") from None
        except (OSError, ValueError, RuntimeError, OnnxweldError) as error:
            raise OnnxweldError(f"cannot use weights file {location!r}: {describe_os_error(error)}") from None


def is_inside_directory(directory: Path, relative_path: Path) -> bool:
    """Return whether `directory / relative_path` is inside `directory` after resolving symbolic links."""
    if relative_path.anchor or ".." in relative_path.parts:
        return False
    directory, target = directory.resolve(), (directory / relative_path).resolve()
    # The Hub's cache stores CACHE/models--NAME/snapshots/... as links into models--NAME/blobs or CACHE/blobs.
    repos = [
        parent.parent
        for parent in directory.parents
        if parent.name == "snapshots" and parent.parent.name.startswith("models--")
    ]
    blob_directories = [owner / "blobs" for repo in repos for owner in (repo, repo.parent)]
    return any(target.is_relative_to(root) for root in (directory, *blob_directories))


def get_tensor_metadata(tensor: ir.TensorProtocol) -> dict[str, Any]:
    """Return the name, doc string and metadata of `tensor`, as keyword arguments for a new tensor."""
    return {"name": tensor.name, "doc_string": tensor.doc_string, "metadata_props": dict(tensor.metadata_props)}


def copy_to_memory(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.Tensor(tensor.numpy().copy(), tensor.dtype, **get_tensor_metadata(tensor))


def write_tensor_data(tensor: ir.TensorProtocol, file: BinaryIO) -> None:
    """Write the raw data of `tensor` to `file`. A lazy tensor is evaluated once and not cached."""
    start = file.tell()
    if isinstance(tensor, ir.LazyTensor) and not tensor.cache:
        write_tensor_data(tensor.raw(), file)
    elif isinstance(tensor, FileTensor):
        tensor.tofile(file)
    elif isinstance(tensor, ir.Tensor) and tensor.dtype.bitwidth >= 8:
        # Not ndarray.tofile, which is slow on a transposed array and hides the cause of a failed write.
        array = tensor.numpy()
        file.write((array if array.flags.c_contiguous else copy_contiguous(array)).reshape(-1).view(np.uint8).data)
    else:
        file.write(tensor.tobytes())
    if file.tell() - start != tensor.nbytes:
        raise ValueError(f"tensor {tensor.name!r} produced {file.tell() - start} bytes, expected {tensor.nbytes}")


def describe_os_error(error: Exception) -> str:
    """Return the message of `error`, without the errno and path of an `OSError`."""
    return error.strerror.lower() if isinstance(error, OSError) and error.strerror else str(error)


def _make_modified_error(path: Path) -> OnnxweldError:
    return OnnxweldError(f"{path} was changed after the model was loaded from it")


def _get_file_version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns

"""Passes a model to a worker without copying weights that are already in a file."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from onnxweld.errors import OnnxweldError
from onnxweld.io.load import list_weights_locations, load_model
from onnxweld.io.skeleton import get_weight_slots, make_reference, serialize_skeleton, store_tensor
from onnxweld.io.weights import MIN_EXTERNAL_BYTES, FileTensor, MappedFile, WeightsFile, describe_os_error
from onnxweld.runtime.cuda_fallback import define_cuda_operators


@dataclass(frozen=True)
class ModelPayload:
    """The arguments with which a worker loads a model.

    `model` is a file path, or a serialized graph whose external-data locations are relative to the file system root.
    The referenced data is in `files` and in `scratch_directory`.
    """

    model: str | bytes
    size: int
    files: set[WeightsFile]
    scratch_directory: Path | None


@contextlib.contextmanager
def make_payload(model: ir.Model | Path, provider: str) -> Iterator[ModelPayload]:
    if isinstance(model, Path):
        # Weights files go through our loader, since ONNX Runtime's path validation varies by version.
        if not list_weights_locations(model):
            yield _make_file_payload(model)
            return
        model = load_model(model)
    with tempfile.TemporaryDirectory(prefix="onnxweld-") as scratch_directory:
        yield _make_graph_payload(model, Path(scratch_directory).resolve(), provider)


def _make_file_payload(path: Path) -> ModelPayload:
    try:
        file = WeightsFile(MappedFile(path), keep_open=False)
    except (OSError, OnnxweldError) as error:
        raise OnnxweldError(f"cannot read {path}: {describe_os_error(error)}") from None
    return ModelPayload(str(file.path), file.size, {file}, None)


def _make_graph_payload(model: ir.Model, scratch_directory: Path, provider: str) -> ModelPayload:
    root, spill_path = scratch_directory.anchor, scratch_directory / "weights"
    files: set[WeightsFile] = set()
    tensor_sizes: list[int] = []

    def make_placeholder(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        tensor_sizes.append(tensor.nbytes)
        if isinstance(tensor, FileTensor) and tensor.nbytes >= MIN_EXTERNAL_BYTES and _can_reference(tensor.file, root):
            files.add(tensor.file)
            return make_reference(tensor, tensor.file.path.relative_to(root).as_posix(), tensor.offset)
        return store_tensor(tensor, spill_file, spill_path.relative_to(root).as_posix())

    try:
        with spill_path.open("wb") as spill_file:
            proto = serialize_skeleton(model, get_weight_slots, make_placeholder)
    except OSError as error:
        raise OnnxweldError(
            f"cannot write weights to {scratch_directory.parent} in order to run them: {describe_os_error(error)}"
        ) from None
    if provider != "cuda":
        define_cuda_operators(proto)
    graph = proto.SerializeToString()
    return ModelPayload(graph, len(graph) + sum(tensor_sizes), files, scratch_directory)


def _can_reference(file: WeightsFile, root: str) -> bool:
    """Return False if `file` is on another drive than `root`, has a path that is not UTF-8, or has been replaced."""
    return file.path.anchor == root and str(file.path).isprintable() and file.is_at_path()

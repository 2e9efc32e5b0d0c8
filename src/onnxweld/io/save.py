"""Saves a model one tensor at a time. The output path never holds a partially written model."""

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx
import onnx_ir as ir

from onnxweld.errors import OnnxweldError
from onnxweld.io import wire
from onnxweld.io.atomic import Transaction, open_transaction
from onnxweld.io.load import MAX_PROTOBUF_BYTES, list_weights_locations
from onnxweld.io.skeleton import TensorStash, get_weight_slots, make_reference, serialize_skeleton, store_tensor
from onnxweld.io.weights import MIN_EXTERNAL_BYTES, write_tensor_data
from onnxweld.progress import report_steps

_INLINE_LIMIT = 2_000_000_000  # below protobuf's limit, so that a runtime can still re-encode the graph


def save_model(model: ir.Model, path: Path, *, external: bool = False) -> int:
    """Write `model` to `path` and return the byte count. Weights go to a separate file if `external` or over 2 GB."""
    with open_transaction([path]) as pending:
        return stage_model(model, path, pending, external=external)


def stage_model(model: ir.Model, path: Path, pending: Transaction, *, external: bool) -> int:
    """Add the files of `model` to the transaction `pending`, as `save_model` would write them. Return their size."""
    pieces, previous_weights = _encode_inline(model), _find_referenced_files([path])
    external = external and any(slot.tensor.nbytes >= MIN_EXTERNAL_BYTES for slot in get_weight_slots(model))
    external = external or wire.get_encoded_size(pieces) > _INLINE_LIMIT
    if previous_weights or external:
        pending.add_commit_callback(lambda: _remove_unused_weights(path, previous_weights))
    if external:
        return _stage_external(model, path, pending, previous_weights)
    _stage_graph(pieces, path, pending)
    return wire.get_encoded_size(pieces)


def compute_model_size(model: ir.Model) -> int:
    """Return the byte count that `save_model` would write, excluding alignment padding. No weight is evaluated."""
    return wire.get_encoded_size(_encode_inline(model))


def _encode_inline(model: ir.Model) -> list[wire.Piece]:
    """Return the single-file encoding of `model`, with tensor objects as placeholders for their raw data."""
    stash = TensorStash()

    def restore_tensor(field: wire.Field) -> list[wire.Piece]:
        header = onnx.TensorProto.FromString(encoded[field.body : field.end])
        entries = {entry.key: entry.value for entry in header.external_data}
        if entries.get("location") != TensorStash.LOCATION:
            return [encoded[field.body : field.end]]
        header.ClearField("external_data")
        header.ClearField("data_location")
        data = wire.encode_delimited_field(
            onnx.TensorProto.RAW_DATA_FIELD_NUMBER, [stash.tensors[int(entries["offset"])]]
        )
        return [header.SerializeToString(), *data]

    encoded = _serialize_graph(serialize_skeleton(model, get_weight_slots, stash.add_tensor))
    marker = TensorStash.LOCATION.encode()
    return wire.TensorEditor(
        encoded, lambda field: encoded.find(marker, field.body, field.end) >= 0, restore_tensor
    ).edit()


def _stage_external(model: ir.Model, path: Path, pending: Transaction, previous_weights: set[str]) -> int:
    weights_path = pending.create_temporary_path(path)
    with pending.open_temporary_file(weights_path, path) as file:
        slots, tensors = get_weight_slots(model), []
        for slot in slots:
            tensors.append(store_tensor(slot.tensor, file, weights_path.name))
            report_steps(len(tensors), len(slots))

    def stage_with_weights(name: str, data_path: Path) -> int:
        """Schedule renaming `data_path` to the unused `name`, followed by the graph that references that name."""
        references = (
            make_reference(tensor, name, tensor.offset) if isinstance(tensor, ir.ExternalTensor) else tensor
            for tensor in tensors
        )
        encoded = _serialize_graph(serialize_skeleton(model, get_weight_slots, lambda _: next(references)))
        pending.schedule_rename(data_path, path.with_name(name))
        _stage_graph([encoded], path, pending)
        return len(encoded) + data_path.stat().st_size

    reserved_names = _find_referenced_files(file for file in path.parent.iterdir() if file != path)
    name = next(name for name in _generate_weights_names(path) if name not in reserved_names)
    if name not in previous_weights:
        return stage_with_weights(name, weights_path)

    # The previous output references that name until it is replaced, so use an intermediate name first.
    size = stage_with_weights(
        next(name for name in _generate_weights_names(path) if name not in reserved_names | previous_weights),
        weights_path,
    )
    link = pending.create_temporary_path(path)
    try:
        link.hardlink_to(weights_path)
    except OSError:  # without hard links, the output is complete under the intermediate name
        return size
    return stage_with_weights(name, link)


def _serialize_graph(proto: onnx.ModelProto) -> bytes:
    encoded = proto.SerializeToString(deterministic=True)
    if len(encoded) > MAX_PROTOBUF_BYTES:
        raise OnnxweldError("the graph is over 2 GB even without its weights")
    return encoded


def _stage_graph(pieces: list[wire.Piece], path: Path, pending: Transaction) -> None:
    with pending.open_file(path) as file:
        for piece in pieces:
            if isinstance(piece, bytes):
                file.write(piece)
            else:
                write_tensor_data(piece, file)


def _generate_weights_names(path: Path) -> Iterator[str]:
    yield f"{path.name}_data"  # as on the Hugging Face Hub
    yield from (f"{path.name}_data.{index}" for index in itertools.count(1))


def _find_referenced_files(files: Iterable[Path]) -> set[str]:
    """Return the names of the sibling files that the models in `files` reference. A model may have any suffix."""
    names = set()
    for model in (file for file in files if ".onnxweld-" not in file.name):
        for weights_path in (model.parent / location for location in list_weights_locations(model)):
            names |= {
                file.name
                for file in (weights_path, weights_path.resolve())
                if file.parent.resolve() == model.parent.resolve()
            }
    return names


def _remove_unused_weights(path: Path, previous_weights: set[str]) -> None:
    """Remove unreferenced weights files that are named after `path`. Other files may be independent checkpoints."""
    name_pattern = re.compile(re.escape(path.name) + r"_data(\.\d+)?")
    with contextlib.suppress(OSError):  # the output is complete, and the next write tries again
        names = {file.name for file in path.parent.iterdir() if name_pattern.fullmatch(file.name)}
        for name in (names | (previous_weights & {f"{path.name}.data"})) - _find_referenced_files(
            path.parent.iterdir()
        ):
            path.with_name(name).unlink()

"""Loads a model without reading its weights into memory."""

import copy
import functools
import os
from collections.abc import Callable
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from onnxweld.errors import OnnxweldError, get_first_line
from onnxweld.io import wire
from onnxweld.io.skeleton import TensorStash, get_all_slots, serialize_skeleton
from onnxweld.io.validation import check_model, iter_tensors
from onnxweld.io.weights import (
    INLINE_LOCATION,
    MIN_EXTERNAL_BYTES,
    ExternalDataResolver,
    MappedFile,
    copy_to_memory,
    describe_os_error,
    get_tensor_metadata,
)

MAX_PROTOBUF_BYTES = 2**31 - 1

_Tensor = onnx.TensorProto
# Packed floats and doubles have the same encoding as raw data.
_RAW_FIELDS = {_Tensor.RAW_DATA_FIELD_NUMBER, _Tensor.FLOAT_DATA_FIELD_NUMBER, _Tensor.DOUBLE_DATA_FIELD_NUMBER}
_MAX_TENSOR_FIELDS = 256  # more fields imply unpacked elements, which the protobuf parser handles
_TensorResolver = Callable[[ir.ExternalTensor], ir.TensorProtocol]


def load_model(source: Path | onnx.ModelProto | ir.Model) -> ir.Model:
    """Return a validated, topologically sorted copy of `source` that the caller may modify. Weight data is shared."""
    if isinstance(source, ir.Model):
        return _copy_ir_model(source, validate=True)
    if isinstance(source, onnx.ModelProto):
        return _deserialize_model(source, _reject_external_tensor)
    try:
        file = MappedFile(source)
        return _deserialize_model(_parse_model(file), ExternalDataResolver(source.parent, file).resolve_tensor)
    except (OSError, RuntimeError, OnnxweldError) as error:
        raise OnnxweldError(f"cannot read {source}: {describe_os_error(error)}") from None


def copy_model(model: ir.Model) -> ir.Model:
    """Return a copy of `model` as `load_model` does, without validating a model that was loaded before."""
    return _copy_ir_model(model, validate=False)


def list_weights_locations(path: Path) -> set[str]:
    """Return the weights files that the model at `path` references, relative to its directory, if it is valid."""
    try:
        tensors = iter_tensors(_parse_model(MappedFile(path)))
    except OSError, RuntimeError, OnnxweldError:
        return set()
    locations = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    return {os.path.normpath(location) for location in locations if isinstance(location, str) and "\0" not in location}


def _parse_model(file: MappedFile) -> onnx.ModelProto:
    """Parse `file`, converting its large inline tensors to external data that references `file` itself."""
    editor = wire.TensorEditor(
        file.data,
        lambda field: field.end - field.body >= MIN_EXTERNAL_BYTES,
        functools.partial(_externalize_tensor, file),
    )
    has_model_header = file.data[0] == onnx.ModelProto.IR_VERSION_FIELD_NUMBER << 3
    try:
        if len(file.data) > MAX_PROTOBUF_BYTES:
            raise OnnxweldError(
                "not an ONNX model: a model file is limited to 2 GB, with larger weights in external data"
            )
        return onnx.ModelProto.FromString(b"".join(piece for piece in editor.edit() if isinstance(piece, bytes)))
    except (wire.MalformedError, DecodeError) as error:
        if not has_model_header:
            raise OnnxweldError("not an ONNX model") from None
        problem = "truncated" if isinstance(error, wire.TruncatedError) else "damaged, or nested too deeply"
        raise OnnxweldError(f"the file is {problem}") from None
    finally:
        file.release(0, len(file.data))


def _externalize_tensor(file: MappedFile, tensor: wire.Field) -> list[wire.Piece]:
    """Return the encoding of `tensor`, with large raw data replaced by its offset and length in `file`."""
    payloads = []
    for field_index, field in enumerate(wire.iter_fields(file.data, tensor.body, tensor.end)):
        if field_index > _MAX_TENSOR_FIELDS:
            return [file.data[tensor.body : tensor.end]]
        if field.number in _RAW_FIELDS:
            payloads.append(field)
    if len(payloads) != 1 or payloads[0].end - payloads[0].body < MIN_EXTERNAL_BYTES:
        return [file.data[tensor.body : tensor.end]]
    (payload,) = payloads
    header = _Tensor.FromString(file.data[tensor.body : payload.start] + file.data[payload.end : tensor.end])
    if header.data_location != _Tensor.EXTERNAL:
        header.data_location = _Tensor.EXTERNAL
        del header.external_data[:]
        for key, value in {
            "location": INLINE_LOCATION,
            "offset": payload.body,
            "length": payload.end - payload.body,
        }.items():
            header.external_data.add(key=key, value=str(value))
    file.release(0, len(file.data))  # the kernel maps adjacent pages whenever a header is read
    return [header.SerializeToString()]


def _copy_ir_model(source: ir.Model, *, validate: bool) -> ir.Model:
    """Copy `source` through its skeleton, since `Model.clone` shares types and tensor names with the original."""
    stash, get_resolver = TensorStash(), functools.cache(ExternalDataResolver)

    def restore_tensor(reference: ir.ExternalTensor) -> ir.TensorProtocol:
        tensor = stash.tensors[reference.offset or 0]
        tensor = (
            get_resolver(Path(tensor.base_dir)).resolve_tensor(tensor)
            if isinstance(tensor, ir.ExternalTensor)
            else _make_shallow_copy(tensor)
        )
        tensor.name = reference.name
        return tensor

    try:
        proto = serialize_skeleton(source, get_all_slots, stash.add_tensor)
    except ir.serde.SerdeError as error:
        raise _make_invalid_model_error(error) from None
    return _deserialize_model(proto, restore_tensor, validate=validate)


def _reject_external_tensor(reference: ir.ExternalTensor) -> ir.TensorProtocol:
    raise OnnxweldError(
        f"the ModelProto's weights are in {os.fspath(reference.location)!r}, but its directory is unknown; "
        "pass the model's path instead"
    )


def _deserialize_model(proto: onnx.ModelProto, resolve: _TensorResolver, *, validate: bool = True) -> ir.Model:
    if validate:
        check_model(proto)
    try:
        model = ir.serde.deserialize_model(proto)
        for slot in get_all_slots(model):
            slot.set_tensor(
                resolve(slot.tensor) if isinstance(slot.tensor, ir.ExternalTensor) else _make_shallow_copy(slot.tensor)
            )
        if validate:  # fail early on unserializable data, such as a corrupt name
            serialize_skeleton(model, get_all_slots, TensorStash().add_tensor)
    except (ir.serde.SerdeError, ValueError) as error:
        raise _make_invalid_model_error(error) from None
    try:
        model.graph.sort()
        for function in model.functions.values():
            function.sort()
    except ValueError:
        raise OnnxweldError("the graph has a cycle") from None
    return model


def _make_shallow_copy(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """Return a tensor with the data of `tensor` that can be renamed independently of it."""
    if not isinstance(tensor, ir.serde.TensorProtoTensor):
        return copy.copy(tensor)
    if tensor.nbytes < MIN_EXTERNAL_BYTES:
        return copy_to_memory(tensor)
    return ir.LazyTensor(lambda: tensor, tensor.dtype, tensor.shape, **get_tensor_metadata(tensor))


def _make_invalid_model_error(error: BaseException) -> OnnxweldError:
    while error.__cause__ is not None:
        error = error.__cause__
    return OnnxweldError(f"the model is invalid: {get_first_line(error)!r}")

"""Serializes a model's skeleton: its protobuf form, with references replacing the weights."""

import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import BinaryIO

import onnx
import onnx_ir as ir

from onnxweld.io.weights import MIN_EXTERNAL_BYTES, FileTensor, copy_to_memory, get_tensor_metadata, write_tensor_data

_ALIGNMENT = 64  # a cache line, and the widest vector load
_PAGE_ALIGNMENT = 64 * 1024  # Windows maps files at this granularity
_substitution_lock = threading.RLock()


@dataclass(frozen=True)
class TensorSlot:
    """The location of a tensor in a model: an initializer, or an attribute of a node."""

    tensor: ir.TensorProtocol
    owner: ir.Value | ir.Node
    attribute: str = ""

    def set_tensor(self, tensor: ir.TensorProtocol) -> None:
        if isinstance(self.owner, ir.Value):
            self.owner.const_value = tensor
        else:
            doc_string = self.owner.attributes[self.attribute].doc_string
            self.owner.attributes[self.attribute] = ir.AttrTensor(self.attribute, tensor, doc_string)


def iter_slots(bodies: Iterable[ir.Graph | ir.Function]) -> Iterator[TensorSlot]:
    """Yield the tensor slots of the graphs or functions in `bodies`, including their subgraphs."""
    for body in bodies:
        if isinstance(body, ir.Graph):
            yield from (
                TensorSlot(value.const_value, value)
                for value in body.initializers.values()
                if value.const_value is not None
            )
        for node in body:
            for name, attribute in list(node.attributes.items()):
                if attribute.is_ref():
                    continue
                if attribute.type == ir.AttributeType.TENSOR:
                    yield TensorSlot(attribute.value, node, name)
                elif attribute.type == ir.AttributeType.GRAPH:
                    yield from iter_slots([attribute.as_graph()])
                elif attribute.type == ir.AttributeType.GRAPHS:
                    yield from iter_slots(attribute.as_graphs())


def get_all_slots(model: ir.Model) -> list[TensorSlot]:
    return list(iter_slots(chain([model.graph], model.functions.values())))


def get_weight_slots(model: ir.Model) -> list[TensorSlot]:
    """Return the slots of large, lazy or file-backed tensors for which runtimes accept external data."""
    return [
        slot
        for slot in iter_slots([model.graph])
        if (isinstance(slot.owner, ir.Value) or slot.owner.op_type == "Constant")
        and slot.tensor.dtype != ir.DataType.STRING
        and (
            isinstance(slot.tensor, ir.LazyTensor | ir.ExternalTensor | FileTensor)
            or slot.tensor.nbytes >= MIN_EXTERNAL_BYTES
        )
    ]


def serialize_skeleton(
    model: ir.Model,
    find_slots: Callable[[ir.Model], list[TensorSlot]],
    make_placeholder: Callable[[ir.TensorProtocol], ir.TensorProtocol],
) -> onnx.ModelProto:
    """Serialize `model`, replacing each tensor that `find_slots` returns by the result of `make_placeholder`."""
    # onnx-ir has no hook for tensors, so the placeholders are substituted into the model during serialization.
    with _substitution_lock:
        selected_slots = find_slots(model)
        placeholders = [make_placeholder(slot.tensor) for slot in selected_slots]
        try:
            for slot, tensor in zip(selected_slots, placeholders, strict=True):
                slot.set_tensor(tensor)
            return ir.serde.serialize_model(model)
        finally:
            for slot in selected_slots:
                slot.set_tensor(slot.tensor)


class TensorStash:
    """The tensors omitted from a skeleton. The offset of each placeholder is an index into `tensors`."""

    LOCATION = "\0stash"  # a file path cannot contain NUL

    def __init__(self) -> None:
        self.tensors: list[ir.TensorProtocol] = []

    def add_tensor(self, tensor: ir.TensorProtocol) -> ir.ExternalTensor:
        self.tensors.append(tensor)
        return make_reference(tensor, self.LOCATION, len(self.tensors) - 1)


def store_tensor(tensor: ir.TensorProtocol, file: BinaryIO, location: str) -> ir.TensorProtocol:
    """Append a large `tensor` to `file` and return a reference to `location`. Return a copy of a small one."""
    if tensor.nbytes < MIN_EXTERNAL_BYTES:
        return copy_to_memory(tensor)
    # Runtimes map aligned data instead of copying it.
    alignment = _PAGE_ALIGNMENT if tensor.nbytes >= 16 * _PAGE_ALIGNMENT else _ALIGNMENT
    file.write(bytes(-file.tell() % alignment))
    offset = file.tell()
    write_tensor_data(tensor, file)
    return make_reference(tensor, location, offset)


def make_reference(tensor: ir.TensorProtocol, location: str, offset: int | None) -> ir.ExternalTensor:
    shape = ir.Shape(tensor.shape.numpy())
    return ir.ExternalTensor(location, offset, tensor.nbytes, tensor.dtype, shape=shape, **get_tensor_metadata(tensor))

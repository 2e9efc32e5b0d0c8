"""Edits the tensors of a model in the protobuf wire format, so that weight data is never parsed."""

import mmap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx
import onnx_ir as ir

from onnxweld.errors import OnnxweldError
from onnxweld.io.validation import MAX_NODES, check_nesting

Encoded = bytes | mmap.mmap
Piece = bytes | ir.TensorProtocol
"""Part of an encoded message: literal bytes, or a tensor as a placeholder for its raw data."""

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_MAX_FIELDS = 4 * MAX_NODES  # each node has a value_info, and may have initializers

# The fields of each message that can contain a tensor, by field number.
_TENSOR_FIELD_PATHS: dict[str, dict[int, str]] = {
    "model": {onnx.ModelProto.GRAPH_FIELD_NUMBER: "graph"},
    "graph": {onnx.GraphProto.NODE_FIELD_NUMBER: "node", onnx.GraphProto.INITIALIZER_FIELD_NUMBER: "tensor"},
    "node": {onnx.NodeProto.ATTRIBUTE_FIELD_NUMBER: "attribute"},
    "attribute": {
        onnx.AttributeProto.T_FIELD_NUMBER: "tensor",
        onnx.AttributeProto.G_FIELD_NUMBER: "graph",
        onnx.AttributeProto.GRAPHS_FIELD_NUMBER: "graph",
    },
}


class MalformedError(Exception):
    """Raised when the data is not a valid protobuf message."""


class TruncatedError(MalformedError):
    """Raised when a field extends past the end of its enclosing message."""


class Field(NamedTuple):
    """A field of an encoded message. Its tag begins at offset `start`, and its value at offset `body`."""

    number: int
    delimited: bool
    start: int
    body: int
    end: int


def iter_fields(data: Encoded, start: int, end: int) -> Iterator[Field]:
    """Yield the fields of the message in `data[start:end]`, without decoding their values."""
    while start < end:
        tag, body = _read_varint(data, start, end)
        field_number, wire_type = tag >> 3, tag & 7
        if field_number == 0 or wire_type not in (_VARINT, _FIXED64, _DELIMITED, _FIXED32):
            raise MalformedError
        if wire_type == _VARINT:
            _, field_end = _read_varint(data, body, end)
        elif wire_type == _DELIMITED:
            length, body = _read_varint(data, body, end)
            field_end = body + length
        else:
            field_end = body + (8 if wire_type == _FIXED64 else 4)
        if field_end > end:
            raise TruncatedError
        yield Field(field_number, wire_type == _DELIMITED, start, body, field_end)
        start = field_end


def encode_delimited_field(field_number: int, pieces: list[Piece]) -> list[Piece]:
    """Encode `pieces` as the length-delimited field `field_number`."""
    return [_encode_varint(field_number << 3 | _DELIMITED) + _encode_varint(get_encoded_size(pieces)), *pieces]


def get_encoded_size(pieces: list[Piece]) -> int:
    return sum(len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in pieces)


@dataclass
class TensorEditor:
    """Re-encodes a model with selected tensors replaced. Function bodies are not modified."""

    data: Encoded
    may_contain_target: Callable[[Field], bool]
    replace: Callable[[Field], list[Piece]]
    _field_count: int = field(default=0, init=False)

    def edit(self) -> list[Piece]:
        return self._edit_message("model", 0, len(self.data), depth=0)

    def _edit_message(self, message_type: str, start: int, end: int, depth: int) -> list[Piece]:
        check_nesting(depth - 1)
        pieces: list[Piece] = []
        for wire_field in iter_fields(self.data, start, end):
            self._field_count += 1
            if self._field_count > _MAX_FIELDS:
                raise OnnxweldError(f"the graph has more than {_MAX_FIELDS:,} entries")
            field_type = _TENSOR_FIELD_PATHS[message_type].get(wire_field.number)
            if field_type is None or not wire_field.delimited or not self.may_contain_target(wire_field):
                continue
            if field_type == "tensor":
                value = self.replace(wire_field)
            else:
                value = self._edit_message(field_type, wire_field.body, wire_field.end, depth + (field_type == "graph"))
            pieces += [self.data[start : wire_field.start], *encode_delimited_field(wire_field.number, value)]
            start = wire_field.end
        return [*pieces, self.data[start:end]]


def _read_varint(data: Encoded, position: int, end: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        if position >= end:
            raise TruncatedError
        byte = data[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
    raise MalformedError


def _encode_varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)

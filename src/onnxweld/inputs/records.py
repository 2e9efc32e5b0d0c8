"""Reads texts, pairs and conversations, with their labels, from plain text, JSON and tables."""

import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeGuard

import chardet

from onnxweld.assets.model_assets import Settings
from onnxweld.errors import OnnxweldError
from onnxweld.inputs.columns import normalize_name, select_text_columns
from onnxweld.inputs.tables import parse_table

Text = str | tuple[str, str]
COLUMNAR_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv")
TEXT_SUFFIXES = (".txt", *COLUMNAR_SUFFIXES)
_NON_WHITESPACE = re.compile(r"\S")


@dataclass(frozen=True)
class Record:
    text: Text | list[Settings]  # a list holds the messages of a chat
    label: object = None

    def __str__(self) -> str:
        if isinstance(self.text, list):
            return str(self.text[-1]["content"])
        return self.text if isinstance(self.text, str) else " | ".join(self.text)


def read_records(path: Path, text_columns: Sequence[str] = ()) -> list[Record]:
    """Read the samples in `path`. `text_columns` names the column or JSON key of the text, and that of its pair."""
    content = _read_text(path)
    match path.suffix.lower():
        case ".txt":
            return [Record(line.strip()) for line in content.split("\n") if line.strip()]
        case ".json" | ".jsonl":
            return list(_read_json_records(content, path, text_columns))
    return list(_read_table_records(content, path, text_columns))


def _read_text(path: Path) -> str:
    data = path.read_bytes()
    try:
        encoding = chardet.detect(data, max_bytes=len(data) + 1)["encoding"] or "undefined"
        return io.TextIOWrapper(io.BytesIO(data), encoding).read()
    except UnicodeError:
        raise OnnxweldError(f"{path} is not text in a known encoding; save it as UTF-8") from None


def _read_table_records(content: str, path: Path, text_columns: Sequence[str]) -> Iterator[Record]:
    table = parse_table(content, path, text_columns)
    columns = select_text_columns(table.header, text_columns, f"the header on line {table.header_line} of {path}")
    for line_number, row in table.rows.items():
        location = f"line {line_number} of {path}"
        fields: dict[str, object] = {name: cell for name, cell in zip(table.header, row, strict=False) if cell}
        if normalize_name(name := columns[0]) == "messages" and name in fields:
            values = [value for _, value in _parse_json_values(str(fields[name]), f"the cell {name!r} on {location}")]
            fields[name] = values[0] if len(values) == 1 else values
        if any(column in fields for column in columns):
            yield _parse_fields(fields, columns, location)


def _read_json_records(content: str, path: Path, text_columns: Sequence[str]) -> Iterator[Record]:
    items = list(_parse_json_values(content, str(path)))
    if len(items) == 1 and isinstance(array := items[0][1], list):
        is_one_sample = path.suffix.lower() == ".jsonl" and _parse_sample(array) is not None
        if not is_one_sample:
            items = [(f"item {number} of {path}", item) for number, item in enumerate(array, 1)]
    columns_by_index = {
        index: select_text_columns(list(item), text_columns, location, [key for key in item if item[key] is None])
        for index, (location, item) in enumerate(items)
        if isinstance(item, dict)
    }
    # In a file of pairs, an object that omits one key is incomplete.
    pair_by_key = {key: columns for columns in columns_by_index.values() if len(columns) == 2 for key in columns}
    for index, (location, item) in enumerate(items):
        if isinstance(item, dict):
            columns = columns_by_index[index]
            yield _parse_fields(item, columns if columns[1:] else pair_by_key.get(columns[0], columns), location)
        elif text_columns:
            raise OnnxweldError(f"--text-column {text_columns[0]!r} is not in {location}, which is not an object")
        else:
            yield _make_record(item, None, location)


def _parse_json_values(content: str, source: str) -> Iterator[tuple[str, object]]:
    """Yield the location and value of each top-level JSON value, which covers both JSON and JSON Lines."""
    decoder, line_number, start, end = json.JSONDecoder(), 1, 0, 0
    while match := _NON_WHITESPACE.search(content, end):
        line_number += content.count("\n", start, match.start())
        start = match.start()
        try:
            value, end = decoder.raw_decode(content, start)
        except (ValueError, RecursionError) as error:
            raise OnnxweldError(f"line {line_number} of {source} is not JSON: {error}") from None
        yield f"line {line_number} of {source}", value


def _parse_fields(fields: Mapping[str, object], columns: Sequence[str], location: str) -> Record:
    if missing := [column for column in columns if fields.get(column) is None]:
        hint = "complete the pair, or select one text with --text-column NAME" if columns[1:] else "remove it"
        raise OnnxweldError(f"{location} has no value for {missing[0]!r}; {hint}")
    values = [fields[column] for column in columns]
    label = next((value for name, value in fields.items() if normalize_name(name) == "label"), None)
    return _make_record(values[0] if len(values) == 1 and _is_chat(values[0]) else values, label, location)


def _make_record(item: object, label: object, location: str) -> Record:
    if (text := _parse_sample(item)) is None:
        raise OnnxweldError(
            f'{location} must be a string, a list of two, chat messages, or an object with a "text" string'
        )
    return Record(text, label)


def _parse_sample(item: object) -> Text | list[Settings] | None:
    match item:
        case str(text) | [str(text)]:
            return text
        case [str(first), str(second)]:
            return first, second
    return item if _is_chat(item) else None


def _is_chat(item: object) -> TypeGuard[list[Settings]]:
    return (
        isinstance(item, list)
        and bool(item)
        and all(isinstance(x, dict) and isinstance(x.get("content"), str) and "role" in x for x in item)
    )

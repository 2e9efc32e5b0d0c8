"""Parses CSV and TSV files as spreadsheets and scripts write them."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from onnxweld.errors import OnnxweldError
from onnxweld.inputs.columns import has_text_column

_DELIMITERS = ",;\t|"  # spreadsheets write semicolons in locales with a decimal comma
_NO_DELIMITER = "\0"
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t ]*', re.IGNORECASE)  # Excel's declaration of the delimiter
_MAX_TITLE_LINES = 20
_MAX_CELL_LENGTH = 1 << 24


@dataclass(frozen=True)
class Table:
    header: list[str]
    header_line: int
    rows: dict[int, list[str]]  # by the number of their first line


def parse_table(content: str, path: Path, text_columns: Sequence[str]) -> Table:
    """Split `content` into stripped cells. Skip title lines, empty rows and repetitions of the header."""
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_LENGTH))
    lines = content.split("\n")
    delimiters = "\t" + _DELIMITERS if path.suffix.lower() == ".tsv" else _DELIMITERS
    if declaration := _SEPARATOR_LINE.fullmatch(lines[0]):
        delimiters, lines[0] = declaration[1], ""
    if set(delimiters) & set('" '):
        raise OnnxweldError(f"line 1 of {path} declares the unsupported delimiter {delimiters!r}")
    header_index, delimiter = _find_header(lines, delimiters, text_columns)
    if not delimiter:
        raise OnnxweldError(f"{path} holds no text in its first {_MAX_TITLE_LINES} lines")
    header = _split_line(lines[header_index], delimiter)
    if len(header) == 1:  # every comma is then part of the text
        delimiter = _NO_DELIMITER
    rows = _parse_rows(lines, header_index + 1, delimiter, path)
    for line_number, row in rows.items():
        if any(row[len(header) :]):
            raise OnnxweldError(
                f"line {line_number} of {path} has more cells than its header; quote each text that has a {delimiter!r}"
            )
    return Table(header, header_index + 1, {number: row for number, row in rows.items() if any(row) and row != header})


def _split_line(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _count_cells(line: str, delimiter: str) -> int:
    """Count the non-empty cells of `line`. The first always counts, since pandas leaves its index unnamed."""
    cells = _split_line(line, delimiter)
    return 1 + sum(map(bool, cells[1:])) if any(cells) else 0


def _find_header(lines: Sequence[str], delimiters: str, text_columns: Sequence[str]) -> tuple[int, str]:
    """Return the index and delimiter of the first line that names a text column, or else of the first line."""
    first_line = None
    for index, line in enumerate(lines[: _MAX_TITLE_LINES + 1]):
        ranked = sorted(delimiters, key=lambda delimiter: -len(_split_line(line, delimiter)))
        if first_line is None and _count_cells(line, ranked[0]):
            first_line = index, ranked[0]
        for delimiter in ranked:
            if has_text_column(_split_line(line, delimiter), text_columns) and _is_below_title(lines, index, delimiter):
                return index, delimiter
    return first_line or (0, "")


def _is_below_title(lines: Sequence[str], index: int, delimiter: str) -> bool:
    """Return whether the lines above `index` are a title, and not a table with a value such as "question"."""
    *counts_above, cell_count = (_count_cells(line, delimiter) for line in lines[: index + 1])
    return cell_count not in counts_above or not counts_above[-1] or counts_above == [1]


def _parse_rows(lines: Sequence[str], start: int, delimiter: str, path: Path) -> dict[int, list[str]]:
    """Parse `lines[start:]`. A TSV or single-column file needs no quoting, so there a quote may be literal text."""
    rows, line_number = {}, start + 1
    may_be_unquoted = delimiter in ("\t", _NO_DELIMITER)
    body = [line + "\n" for line in lines[start:]]
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            rows[line_number] = [cell.strip() for cell in row]
            line_number = start + reader.line_num + 1
    except csv.Error as error:
        if not may_be_unquoted:
            raise OnnxweldError(f"line {line_number} of {path} has a malformed quoted cell: {error}") from None
    else:
        if not (delimiter == "\t" and _has_swallowed_rows(lines[start - 1 :], rows)):
            return rows
    return {
        number: [cell.strip() for cell in line.split(delimiter)] for number, line in enumerate(lines[start:], start + 1)
    }


def _has_swallowed_rows(lines: Sequence[str], rows: dict[int, list[str]]) -> bool:
    """Return whether a quoted cell spans several of `lines`, although each is a complete TSV row by itself."""
    is_rectangular = len({line.count("\t") for line in lines if line.strip()}) == 1
    return is_rectangular and any("\n" in cell for row in rows.values() for cell in row)

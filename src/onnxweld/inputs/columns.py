"""Selects the columns of a table, or the keys of a JSON object, that hold the text."""

import re
from collections.abc import Collection, Sequence

from onnxweld.errors import OnnxweldError

_TEXT_NAMES = ("text", "query", "question", "prompt", "sentence", "sentence1", "premise", "content", "messages")
_PAIR_NAMES = ("textpair", "passage", "document", "context", "sentence2", "hypothesis")
_MAX_LISTED_NAMES, _MAX_NAME_LENGTH = 8, 40


def normalize_name(name: str) -> str:
    """Remove case, spaces and punctuation, so that "Text Pair" matches "text_pair"."""
    return re.sub(r"[\W_]", "", name.casefold()) or name


def has_text_column(names: Sequence[str], text_columns: Sequence[str]) -> bool:
    return any(_match_columns(names, text_columns))


def select_text_columns(
    names: Sequence[str], text_columns: Sequence[str], location: str, null_names: Collection[str] = ()
) -> list[str]:
    """Return the entry of `names` that holds the text, and the one that holds its pair, if any.

    `text_columns` overrides the conventional names. Of several matches, those in `null_names` are ignored.
    """
    matches = _match_columns(names, text_columns)
    missing = [column for column, match in zip(text_columns, matches, strict=False) if not match]
    if missing or not any(matches):
        listed = ", ".join(repr(name[:_MAX_NAME_LENGTH]) for name in names[:_MAX_LISTED_NAMES]) or "no names"
        if missing:
            raise OnnxweldError(f"--text-column {missing[0]!r} is not in {location}, which has {listed}")
        raise OnnxweldError(f'{location} has {listed}, but no "text"; select the text with --text-column NAME')
    selected = []
    for match in filter(None, matches):
        candidates = [name for name in match if name not in null_names] or match[:1]
        if len(candidates) > 1:
            raise OnnxweldError(
                f"{location} has both {candidates[0]!r} and {candidates[1]!r}; "
                "select the text with --text-column NAME, repeated for a pair"
            )
        selected += candidates
    return selected


def _match_columns(names: Sequence[str], text_columns: Sequence[str]) -> list[list[str]]:
    """Return the matching `names` for each text of a sample. An exact match of `text_columns` takes precedence."""

    def match_any(normalized_names: Collection[str]) -> list[str]:
        return [name for name in names if normalize_name(name) in normalized_names]

    if not text_columns:
        return [match_any(_TEXT_NAMES), match_any(_PAIR_NAMES)]
    return [[name for name in names if name == x] or match_any([normalize_name(x)]) for x in text_columns]

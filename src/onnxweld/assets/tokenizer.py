"""Loads a model's tokenizer."""

from pathlib import Path
from typing import Any

from onnxweld.assets.processors import import_transformers
from onnxweld.errors import OnnxweldError, get_first_line

_VOCABULARY_FILES = ("vocab.txt", "merges.txt", "spiece.model", "sentencepiece.bpe.model", "tokenizer.model")


def load_tokenizer(model_directory: Path | None, name: str | None) -> Any:
    """Load the tokenizer `name`, a Hub id or a path, or else that of `model_directory`. Return None if it has none."""
    path = model_directory if name is None else Path(name).expanduser()
    if path is None:
        return None
    if path.is_dir():
        path /= "tokenizer.json"
    if name is None and not path.is_file():
        return _convert_tokenizer(path.parent)
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_file(str(path)) if path.is_file() else Tokenizer.from_pretrained(str(name))
    except Exception as error:  # the library raises nothing narrower
        raise OnnxweldError(f"cannot load the tokenizer {name or str(path)!r}: {get_first_line(error)}") from None
    tokenizer.no_padding()
    return tokenizer


def _convert_tokenizer(model_directory: Path) -> Any:
    """Build a tokenizer with transformers from the vocabulary file of a checkpoint that has no tokenizer.json."""
    if not any((model_directory / name).is_file() for name in _VOCABULARY_FILES):
        return None
    try:
        with import_transformers(model_directory) as transformers:
            wrapper = transformers.AutoTokenizer.from_pretrained(model_directory, trust_remote_code=False)
            tokenizer = wrapper.backend_tokenizer
    except OnnxweldError:  # such as a tokenizer that is implemented in Python
        return None
    tokenizer.no_padding()
    return tokenizer

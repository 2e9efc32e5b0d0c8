"""Converts a text file to feeds, one per text."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
from jinja2 import TemplateError

from onnxweld.analysis.signature import Signature
from onnxweld.assets.model_assets import ModelAssets, get_context_length
from onnxweld.errors import OnnxweldError
from onnxweld.graph.nodes import Feed
from onnxweld.inputs.chat import compile_chat_template
from onnxweld.inputs.records import Record, Text, read_records
from onnxweld.inputs.samples import Samples
from onnxweld.inputs.token_feeds import get_static_size, get_token_input, make_text_feed

MAX_TEXTS = 1024  # a longer file is subsampled at a constant stride
MAX_TOKENS = 8192
_DEFAULT_TOKEN_LIMIT = 512


def read_texts(
    path: Path,
    model: ir.Model,
    signature: Signature,
    assets: ModelAssets,
    *,
    load_all: bool,
    text_columns: Sequence[str] = (),
) -> Samples:
    get_token_input(model, signature)
    records, tokenizer = read_records(path, text_columns), assets.copy_tokenizer()
    if tokenizer is None:
        raise OnnxweldError("text samples need a tokenizer, and there is no tokenizer.json; name one with --tokenizer")
    tokenizer.enable_truncation(get_token_limit(model, signature, assets))
    render_chat = compile_chat_template(assets) if any(isinstance(record.text, list) for record in records) else None

    def encode_record(record: Record) -> Feed | None:
        if not isinstance(record.text, list):
            return encode_text(record.text, tokenizer, model, signature)
        if render_chat is None:
            raise OnnxweldError(f"{path} holds chat messages, and there is no chat template in the model's directory")
        try:
            return encode_text(render_chat(record.text), tokenizer, model, signature, add_special=False)
        except (TemplateError, TypeError) as error:
            raise OnnxweldError(f"the model's chat template rejects messages in {path}: {error}") from None

    step = 1 if load_all else -(-len(records) // MAX_TEXTS) or 1
    records_with_feeds = [(record, feed) for record in records[::step] if (feed := encode_record(record))]
    if not records_with_feeds:
        raise OnnxweldError(f"{path} holds no text")
    return Samples(
        [feed for _, feed in records_with_feeds],
        path.absolute().name,
        is_text=True,
        display_names=[str(record) for record, _ in records_with_feeds],
        labels=[record.label for record, _ in records_with_feeds],
        queries=[record.text[0] if isinstance(record.text, tuple) else "" for record, _ in records_with_feeds],
    )


def get_token_limit(model: ir.Model, signature: Signature, assets: ModelAssets) -> int:
    """Return the largest token count that the graph, config.json and tokenizer_config.json all allow."""
    ids_input, sequence = get_token_input(model, signature)
    config, tokenizer_config = assets.config, assets.tokenizer_config
    context_length, tokenizer_limit = get_context_length(config), tokenizer_config.get("model_max_length")
    if isinstance(tokenizer_limit, int) and 0 < tokenizer_limit <= (context_length or MAX_TOKENS):
        context_length = tokenizer_limit
    elif (
        context_length and context_length % 8 == 2
    ):  # some models count positions from 2, and declare a table size such as 514
        context_length -= 2
    return get_static_size(ids_input, sequence.token_axis) or min(context_length or _DEFAULT_TOKEN_LIMIT, MAX_TOKENS)


def encode_text(
    text: Text, tokenizer: Any, model: ir.Model, signature: Signature, *, add_special: bool = True
) -> Feed | None:
    try:
        encoding = tokenizer.encode(*([text] if isinstance(text, str) else text), add_special_tokens=add_special)
    except Exception as error:
        raise OnnxweldError(f"the tokenizer cannot encode the samples: {error}") from None
    return make_text_feed(model, signature, encoding.ids, encoding.type_ids) if encoding.ids else None

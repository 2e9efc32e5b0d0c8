"""The built-in samples: text, speech, phonemes and pictures.

The text and the pictures are grouped into kinds, so that the error on each kind can be measured separately.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import cycle
from pathlib import Path

import onnx_ir as ir

from onnxweld.analysis.signature import Features, OutputRole, Signature
from onnxweld.assets.model_assets import ModelAssets, Settings
from onnxweld.errors import OnnxweldError
from onnxweld.inputs.chat import compile_chat_template
from onnxweld.inputs.media import make_audio_feeds, make_image_feeds
from onnxweld.inputs.phonemes import MissingVoiceError, is_text_to_speech, make_phoneme_feeds
from onnxweld.inputs.pictures import generate_pictures
from onnxweld.inputs.records import Text
from onnxweld.inputs.samples import Samples
from onnxweld.inputs.synthetic import Synthesizer, make_synthetic_samples
from onnxweld.inputs.texts import encode_text, get_token_limit
from onnxweld.inputs.token_feeds import make_text_feed

LONG_TEXT_KIND = "long text"
_MAX_LONG_TEXT_TOKENS = 4096
_MAX_TEXT_TOKENS = 512
_TEXT_PATH = Path(__file__).with_name("builtin_text.jsonl")
_PHONEMES_PATH, _SPEECH_DIRECTORY = _TEXT_PATH.with_name("builtin_phonemes.txt"), _TEXT_PATH.with_name("builtin_speech")
# Many embedding models need one of these prefixes, and document it only in their model card.
_COMMON_PROMPTS = (
    "",
    "query: ",
    "search_query: ",
    "Represent this sentence for searching relevant passages: ",
    "passage: ",
)


def load_builtin_samples(model: ir.Model, synthesizer: Synthesizer, assets: ModelAssets) -> Samples:
    """Return the built-in samples that suit `model`, or random inputs if `assets` has no preprocessing for them."""
    try:
        media_samples = _load_media_samples(model, synthesizer.signature, assets)
    except MissingVoiceError:
        raise
    except OnnxweldError as error:
        random_samples = make_synthetic_samples(synthesizer)
        return replace(random_samples, origin=f"{random_samples.origin} ({error})")
    return (
        media_samples or load_builtin_text(model, synthesizer.signature, assets) or make_synthetic_samples(synthesizer)
    )


def _load_media_samples(model: ir.Model, signature: Signature, assets: ModelAssets) -> Samples | None:
    if is_text_to_speech(signature):
        lines = _PHONEMES_PATH.read_text(encoding="utf-8").splitlines()
        return Samples(make_phoneme_feeds(lines, model, signature, assets), "the built-in phonemes")
    if not signature.get_inputs_by_role(Features):
        return None
    if assets.audio_config:
        return Samples(make_audio_feeds(sorted(_SPEECH_DIRECTORY.iterdir()), model, assets, 1), "the built-in speech")
    if assets.image_config:
        pictures = list(generate_pictures())
        feeds = make_image_feeds(pictures, model, signature, assets)
        return Samples(feeds, "generated pictures", [kind for kind, _ in pictures], is_synthetic=True)
    return None


def load_builtin_text(model: ir.Model, signature: Signature, assets: ModelAssets) -> Samples | None:
    """Return the built-in text as samples, or None if `assets` has no tokenizer or `model` needs more than text."""
    try:
        make_text_feed(model, signature, [0], [0])
    except OnnxweldError:
        return None
    if (tokenizer := assets.copy_tokenizer()) is None:
        return None
    records = [json.loads(line) for line in _TEXT_PATH.read_text(encoding="utf-8").splitlines()]
    is_ranker = any(output.rank == 2 and output.width == 1 for output in signature.outputs.values())
    is_span_extractor = sum(output.rank == 2 and output.token_axis == 1 for output in signature.outputs.values()) == 2
    texts = (
        _iter_ranking_pairs(records)
        if is_ranker
        else _iter_question_pairs(records)
        if is_span_extractor
        else _iter_texts(records, assets)
    )
    max_token_count = get_token_limit(model, signature, assets)
    tokenizer.enable_truncation(min(max_token_count, _MAX_TEXT_TOKENS))
    feeds_with_kinds = [(kind, encode_text(text, tokenizer, model, signature)) for kind, text in texts]
    render_chat = (
        compile_chat_template(assets) if any(x.role is OutputRole.LOGITS for x in signature.outputs.values()) else None
    )
    if render_chat:
        feeds_with_kinds += [
            ("chat", encode_text(text, tokenizer, model, signature, add_special=False))
            for text in _iter_chats(records, render_chat)
        ]
    if not is_ranker and not is_span_extractor:
        tokenizer.enable_truncation(min(max_token_count, _MAX_LONG_TEXT_TOKENS), direction="left")
        feeds_with_kinds.append((LONG_TEXT_KIND, encode_text(_build_long_text(records), tokenizer, model, signature)))
    kinds, feeds = zip(*((kind, feed) for kind, feed in feeds_with_kinds if feed), strict=True)
    return Samples(feeds, "the built-in text", kinds, is_text=True)


def _iter_texts(records: Sequence[Settings], assets: ModelAssets) -> Iterator[tuple[str, Text]]:
    for record in records:
        yield record["kind"], f"{record['text']}\n{record['text_pair']}" if "text_pair" in record else record["text"]
    declared_prompts = assets.read_json("config_sentence_transformers.json").get("prompts")
    model_prompts = (
        [prompt for prompt in declared_prompts.values() if isinstance(prompt, str) and prompt]
        if isinstance(declared_prompts, dict)
        else []
    )
    questions = [record["text"] for record in records if record["kind"] == "prose"]
    for prompt, question in zip(cycle(_COMMON_PROMPTS), questions):
        yield "short queries", prompt + question
    for prompt in model_prompts:
        yield from (("short queries with the model's prompts", prompt + question) for question in questions[:9])
    tasks = assets.config.get("task_specific_params")
    prefixes = [task["prefix"] for task in (tasks or {}).values() if isinstance(task, dict) and task.get("prefix")]
    yield from (("the model's own tasks", prefix + text) for prefix, text in zip(cycle(prefixes), questions))


def _iter_question_pairs(records: Sequence[Settings]) -> Iterator[tuple[str, Text]]:
    return ((record["kind"], (record["text"], record["text_pair"])) for record in records if "text_pair" in record)


def _iter_ranking_pairs(records: Sequence[Settings]) -> Iterator[tuple[str, Text]]:
    """Yield each query with its relevant passage and with an unrelated one, since a ranker must distinguish them."""
    pairs = [record for record in records if "text_pair" in record]
    for record, unrelated in zip(pairs, [pairs[-1], *pairs], strict=False):
        yield record["kind"], (record["text"], record["text_pair"])
        yield record["kind"], (record["text"], unrelated["text_pair"])
    for record, unrelated in zip((record for record in records if "text_pair" not in record), pairs[::2], strict=False):
        yield "single words", (record["text"], unrelated["text_pair"])


def _build_long_text(records: Sequence[Settings]) -> str:
    return "\n\n".join(record["text_pair"] for record in records if "text_pair" in record)


def _iter_chats(records: Sequence[Settings], render_chat: Callable[[list[Settings]], str]) -> Iterator[str]:
    """Yield rendered conversations, alternately without and with the assistant's response."""
    for index, record in enumerate([record for record in records if "text_pair" in record][:48:2]):
        messages = [{"role": "user", "content": record["text"]}, {"role": "assistant", "content": record["text_pair"]}]
        yield render_chat(messages if index % 2 else messages[:1])

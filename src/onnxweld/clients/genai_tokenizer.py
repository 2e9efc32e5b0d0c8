"""Builds the tokenizer files and the special token ids of an onnxruntime-genai directory."""

from collections.abc import Iterator

from onnxweld.assets.model_assets import ModelAssets, Settings
from onnxweld.clients.errors import NotServableError
from onnxweld.inputs.chat import compile_chat_template

_ASSISTANT_TEXT = "AssistantMessageText"


def build_tokenizer_files(assets: ModelAssets) -> dict[str, Settings]:
    """Return tokenizer.json and tokenizer_config.json by file name.

    The config embeds the chat template, and omits the entries that the tokenizer of onnxruntime-genai fails on.
    """
    if not assets.has_file("tokenizer.json"):
        raise NotServableError(f"there is no tokenizer.json in {assets.directory}")
    tokenizer = assets.read_json("tokenizer.json")
    if "merges" not in tokenizer.get("model", {}):
        raise NotServableError("its tokenizer is not BPE, and would produce different tokens than in training")
    config = {key: value for key, value in assets.tokenizer_config.items() if value is not None}
    # GenAI recognizes few class names, and treats some as SentencePiece. The generic class follows tokenizer.json.
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    config.pop("chat_template", None)
    if assets.chat_template:
        config["chat_template"] = assets.chat_template
    return {"tokenizer.json": tokenizer, "tokenizer_config.json": config}


def resolve_special_token_ids(assets: ModelAssets, vocabulary_size: int | None = None) -> Settings:
    """Return `bos_token_id`, `eos_token_id` and `pad_token_id` for genai_config.json.

    `eos_token_id` includes the tokenizer's end-of-turn tokens. It excludes ids outside `vocabulary_size`, which the
    model cannot generate and GenAI rejects.
    """
    generation_config = assets.generation_config
    configured = generation_config.get("eos_token_id", [])
    candidates = [*(configured if isinstance(configured, list) else [configured]), *_find_end_of_turn_ids(assets)]
    eos_ids = [
        token_id
        for token_id in dict.fromkeys(candidates)
        if token_id >= 0 and (vocabulary_size is None or token_id < vocabulary_size)
    ]
    if not eos_ids:
        raise NotServableError("config.json, generation_config.json and the tokenizer declare no valid eos_token_id")
    token_ids = {key: generation_config[key] for key in ("bos_token_id", "pad_token_id") if key in generation_config}
    if token_ids.get("pad_token_id", -1) < 0:
        token_ids["pad_token_id"] = eos_ids[0]
    return token_ids | {"eos_token_id": configured if eos_ids == [configured] else eos_ids}


def _find_end_of_turn_ids(assets: ModelAssets) -> Iterator[int]:
    """Yield the ids of the tokenizer's `eos_token` and `eot_token`, and of the token that ends an assistant message."""
    tokenizer = assets.read_json("tokenizer.json")
    added_ids = {token["content"]: token["id"] for token in tokenizer.get("added_tokens", [])}
    vocabulary = tokenizer.get("model", {}).get("vocab")
    ids_by_token = (vocabulary if isinstance(vocabulary, dict) else {}) | added_ids
    for key in ("eos_token", "eot_token"):
        token = assets.tokenizer_config.get(key) or assets.read_json("special_tokens_map.json").get(key)
        if (content := token.get("content") if isinstance(token, dict) else token) in ids_by_token:
            yield ids_by_token[content]
    if render_chat := compile_chat_template(assets):
        chat = render_chat([{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _ASSISTANT_TEXT}])
        suffix = chat.partition(_ASSISTANT_TEXT)[2].lstrip()
        if matches := [content for content in added_ids if content and suffix.startswith(content)]:
            yield added_ids[max(matches, key=len)]

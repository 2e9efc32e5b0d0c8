"""Translates the generation settings of transformers into the `search` section of genai_config.json."""

from collections.abc import Iterator
from dataclasses import dataclass

from onnxweld.assets.model_assets import ModelAssets, Settings
from onnxweld.clients.errors import NotServableError
from onnxweld.config.specs import RewriteSpec

_MAX_BEAMS = 32
_DEFAULT_MAX_LENGTH = 20  # older releases of transformers save this default
_DEFAULT_TOP_K = 50  # in both libraries
# The settings that both libraries implement, with the types that GenAI parses.
_TYPES_BY_SETTING: dict[str, tuple[type, ...]] = {
    "do_sample": (bool,),
    **dict.fromkeys(("temperature", "top_p", "repetition_penalty", "length_penalty"), (int, float)),
    **dict.fromkeys(("top_k", "num_beams", "num_return_sequences", "no_repeat_ngram_size", "min_length"), (int,)),
    "max_length": (int,),
}
# The settings that GenAI 0.20 does not implement, with the value other than 0 or empty that disables each.
_UNSUPPORTED_SETTINGS = {
    **dict.fromkeys(("max_new_tokens", "min_new_tokens", "max_time", "stop_strings", "sequence_bias"), 0),
    **dict.fromkeys(("exponential_decay_length_penalty", "encoder_no_repeat_ngram_size", "diversity_penalty"), 0),
    **dict.fromkeys(("penalty_alpha", "dola_layers", "force_words_ids", "token_healing", "watermarking_config"), 0),
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale", "num_beam_groups"), 1),
}
_UNSUPPORTED_SAMPLING_SETTINGS = {"min_p": 0, "top_h": 0, "epsilon_cutoff": 0, "eta_cutoff": 0, "typical_p": 1}


@dataclass(frozen=True)
class SearchConfig:
    """The search `options` for GenAI, and a note for each generation setting that they do not implement."""

    options: Settings
    notes: tuple[str, ...]


def build_search_config(
    assets: ModelAssets, spec: RewriteSpec, *, context_length: int, vocabulary_size: int, beam_conflict: str | None
) -> SearchConfig:
    """Translate `assets.generation_config`. `beam_conflict` names a feature of the model that excludes beam search."""
    check_search_settings(assets, spec)
    settings = assets.generation_config
    options = {key: settings[key] for key in _TYPES_BY_SETTING if key in settings}
    notes = [_describe_ignored_setting(settings, key) for key in _find_unsupported_settings(settings)]

    def ignore_setting(key: str, reason: str) -> None:
        notes.append(_describe_ignored_setting(settings, key, reason))
        options.pop(key, None)

    max_length = options.get("max_length", _DEFAULT_MAX_LENGTH)
    has_max_length = max_length > 0 and max_length != _DEFAULT_MAX_LENGTH and "max_new_tokens" not in settings
    options["max_length"] = min(max_length, context_length) if has_max_length else context_length
    options |= _resolve_sampling_options(options, vocabulary_size)
    if options.get("no_repeat_ngram_size") and spec.target.name == "cuda":
        ignore_setting("no_repeat_ngram_size", "does not implement it on CUDA")
    beam_conflict = "do_sample" if options.get("do_sample") else beam_conflict
    if options.get("num_beams", 1) > 1 and beam_conflict:
        ignore_setting("num_beams", f"does not support beam search with {beam_conflict}")
    if options.get("num_beams", 1) > 1:
        options["early_stopping"] = settings.get("early_stopping") is True  # the two libraries' defaults differ
        if settings.get("early_stopping") == "never":
            notes.append(_describe_ignored_setting(settings, "early_stopping", "supports only true and false"))
    if options.get("num_return_sequences", 1) > options.get("num_beams", 1):
        ignore_setting("num_return_sequences", "returns at most one sequence per beam")
    return SearchConfig(options, tuple(notes))


def check_search_settings(assets: ModelAssets, spec: RewriteSpec | None = None) -> None:
    """Raise `NotServableError` for a generation setting that is invalid, or that conflicts with `spec`."""
    settings = assets.generation_config
    for key, types in _TYPES_BY_SETTING.items():
        if key in settings and not (type(settings[key]) in types and _is_in_range(key, settings[key])):
            raise NotServableError(f"its generation config has the invalid value {key}={settings[key]!r}")
    for key, default in (("num_beams", 1), ("no_repeat_ngram_size", 0)):
        if spec and spec.interface.speculate and settings.get(key, default) != default:
            raise NotServableError(f"--speculate cannot be combined with {key}={settings[key]}; use --genai")


def get_suppressed_token_ids(assets: ModelAssets) -> list[int]:
    """Return the ids that transformers never generates: `suppress_tokens` and single-token `bad_words_ids`."""
    settings = assets.generation_config
    eos_id = settings.get("eos_token_id")
    eos_ids = eos_id if isinstance(eos_id, list) else [eos_id]
    bad_word_ids = [word[0] for word in settings.get("bad_words_ids", []) if len(word) == 1 and word[0] not in eos_ids]
    return [*settings.get("suppress_tokens", []), *bad_word_ids]


def _is_in_range(key: str, value: float) -> bool:
    match key:
        case "num_beams" | "num_return_sequences":
            return 1 <= value <= _MAX_BEAMS
        case "repetition_penalty":
            return value > 0
        case "top_k" | "length_penalty" | "max_length":
            return True
        case _:
            return value >= 0


def _resolve_sampling_options(options: Settings, vocabulary_size: int) -> Settings:
    """Return the `top_k` and `top_p` that give GenAI the sampling distribution of transformers."""
    top_k, top_p = options.get("top_k", _DEFAULT_TOP_K), options.get("top_p", 1.0)
    if top_p == 0:  # transformers retains one token, whereas GenAI disables the filter
        return {"top_k": 1}
    if not 0 < top_k <= vocabulary_size:  # with top_k=0, GenAI's default top_p of 0 would select greedily
        return {"top_k": 0, "top_p": min(top_p, 1.0)}
    return {"top_p": 1.0} if top_p > 1 else {}


def _find_unsupported_settings(settings: Settings) -> Iterator[str]:
    unsupported = _UNSUPPORTED_SETTINGS | (_UNSUPPORTED_SAMPLING_SETTINGS if settings.get("do_sample") else {})
    yield from (
        key for key, disabled_value in unsupported.items() if settings.get(key) and settings[key] != disabled_value
    )
    yield from (key for key in ("forced_bos_token_id", "forced_eos_token_id") if key in settings)
    if any(len(word) > 1 for word in settings.get("bad_words_ids", [])):
        yield "bad_words_ids"


def _describe_ignored_setting(settings: Settings, key: str, reason: str = "has no such option") -> str:
    setting = key if isinstance(settings[key], list | dict) else f"{key}={settings[key]}"
    return f"the generation setting {setting} is not applied: onnxruntime-genai {reason}"

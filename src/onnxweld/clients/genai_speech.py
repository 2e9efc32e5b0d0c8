"""Builds the files that onnxruntime-genai needs to run a speech encoder and its decoder."""

from collections.abc import Mapping

import onnx_ir as ir

from onnxweld.assets.model_assets import ModelAssets, Settings
from onnxweld.clients.errors import NotServableError
from onnxweld.clients.genai import build_session_options, encode_json_files
from onnxweld.clients.genai_graph import remove_genai_adaptations, suppress_logits
from onnxweld.clients.genai_search import SearchConfig, build_search_config, get_suppressed_token_ids
from onnxweld.clients.genai_tokenizer import build_tokenizer_files, resolve_special_token_ids
from onnxweld.config.specs import RewriteSpec

_FEATURE_EXTRACTOR = "WhisperFeatureExtractor"  # the only one that GenAI's audio processor implements
# The start, language and task tokens. GenAI lets the model complete a shorter prompt, which is how it detects the
# language, and `suppress_tokens` contains the task tokens.
_MULTILINGUAL_PROMPT_LENGTH = 3


def check_speech_servable(assets: ModelAssets) -> None:
    """Raise `NotServableError` unless GenAI implements the feature extractor of `assets`."""
    if (extractor := assets.audio_config.get("feature_extractor_type")) != _FEATURE_EXTRACTOR:
        raise NotServableError(f"its feature extractor is {extractor}, and only {_FEATURE_EXTRACTOR} is supported")


def prepare_speech_files(models: Mapping[str, ir.Model], assets: ModelAssets, spec: RewriteSpec) -> dict[str, bytes]:
    """Adapt the decoder in `models` in place, and return the other files of the directory by name.

    `models` maps file names to the encoder, which also outputs the cross-attention cache, and then to the decoder.
    """
    (encoder_filename, encoder), (decoder_filename, decoder) = models.items()
    keys = [value for value in encoder.graph.outputs if str(value.name).endswith(".key")]
    head_count, vocabulary_size = _get_dimension(keys[0], 1), _get_dimension(decoder.graph.outputs[0], 2)
    common_settings = {
        "session_options": build_session_options(spec),
        "hidden_size": _get_dimension(encoder.graph.outputs[0], 2),
        "num_hidden_layers": len(keys),
        "num_attention_heads": head_count,
        "num_key_value_heads": head_count,
        "head_size": _get_dimension(keys[0], 3),
    }
    config = {
        "model": {
            "type": "whisper",
            "context_length": assets.generation_config["max_target_positions"],
            "vocab_size": vocabulary_size,
            **resolve_special_token_ids(assets, vocabulary_size),
            "encoder": {
                "filename": encoder_filename,
                **common_settings,
                "inputs": {"audio_features": "input_features"},
                "outputs": {
                    "encoder_hidden_states": "last_hidden_state",
                    **_build_cache_patterns("cross_present", "present.%d.encoder"),
                },
            },
            "decoder": {
                "filename": decoder_filename,
                **common_settings,
                "inputs": {
                    "input_ids": "input_ids",
                    **_build_cache_patterns("past", "past_key_values.%d.decoder"),
                    **_build_cache_patterns("cross_past", "past_key_values.%d.encoder"),
                },
                "outputs": {"logits": "logits", **_build_cache_patterns("present", "present.%d.decoder")},
            },
        },
        "search": {"past_present_share_buffer": False, **_build_search_config(decoder, assets, spec).options},
    }
    remove_genai_adaptations(decoder)
    suppress_logits(
        decoder,
        vocabulary_size,
        get_suppressed_token_ids(assets),
        assets.generation_config.get("begin_suppress_tokens", []),
        min_sequence_length=_MULTILINGUAL_PROMPT_LENGTH if assets.generation_config.get("lang_to_id") else 0,
    )
    files = {"genai_config.json": config, "audio_processor_config.json": _build_audio_config(assets.audio_config)}
    return encode_json_files(files | build_tokenizer_files(assets))


def list_speech_notes(models: Mapping[str, ir.Model], assets: ModelAssets, spec: RewriteSpec) -> tuple[str, ...]:
    """Return the report's notes on how the directory from `prepare_speech_files` differs from transformers."""
    _, decoder = models.values()
    notes = _build_search_config(decoder, assets, spec).notes
    if get_suppressed_token_ids(assets) or assets.generation_config.get("begin_suppress_tokens"):
        return (*notes, "suppress_tokens and begin_suppress_tokens are applied to the logits in the decoder's graph")
    return notes


def _build_search_config(decoder: ir.Model, assets: ModelAssets, spec: RewriteSpec) -> SearchConfig:
    return build_search_config(
        assets,
        spec,
        context_length=assets.generation_config["max_target_positions"],
        vocabulary_size=_get_dimension(decoder.graph.outputs[0], 2),
        beam_conflict=None,
    )


def _build_cache_patterns(role: str, name_prefix: str) -> Settings:
    return {f"{role}_{component}_names": f"{name_prefix}.{component}" for component in ("key", "value")}


def _get_dimension(value: ir.Value, axis: int) -> int:
    size = value.shape[axis] if value.shape else None
    if not isinstance(size, int):
        raise NotServableError(f"axis {axis} of {value.name!r} has no fixed size")
    return size


def _build_audio_config(extractor_config: Settings) -> Settings:
    framing = {"n_fft": extractor_config["n_fft"], "hop_length": extractor_config["hop_length"]}
    mel_settings = {"chunk_size": extractor_config["chunk_length"], "n_mel": extractor_config["feature_size"]}
    operations = {
        "AudioDecoder": {},
        "STFTNorm": {"attrs": framing | {"frame_length": extractor_config["n_fft"]}},
        "LogMelSpectrum": {"attrs": framing | mel_settings},
    }
    sequence = [{"operation": {"name": name, "type": name, **settings}} for name, settings in operations.items()]
    return {"feature_extraction": {"sequence": sequence}}

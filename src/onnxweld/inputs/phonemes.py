"""Converts lines of phonemes to feeds for a text-to-speech model."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from onnxweld.analysis.signature import Features, Ids, OutputRole, Signature
from onnxweld.assets.model_assets import ModelAssets, Settings
from onnxweld.errors import OnnxweldError
from onnxweld.graph.nodes import F32, Array, Feed
from onnxweld.inputs.token_feeds import get_required_inputs, get_static_size, make_text_feed

_MAX_PHONEMES = 400
_SCALE_NAMES = ("noise_scale", "length_scale", "noise_w")


class MissingVoiceError(OnnxweldError):
    """Raised when a voice vector is missing. On a random one, such a model's output is noise and not reproducible."""


def is_text_to_speech(signature: Signature) -> bool:
    has_audio_output = any(output.role is OutputRole.AUDIO for output in signature.outputs.values())
    return has_audio_output and bool(signature.get_inputs_by_role(Ids))


def make_phoneme_feeds(lines: Sequence[str], model: ir.Model, signature: Signature, assets: ModelAssets) -> list[Feed]:
    """Return a feed for each of `lines`. Each uses a different voice, if `model` takes a voice vector."""
    settings, feeds = _read_voice_settings(assets), []
    encode_line = _make_piper_encoder(settings["phoneme_id_map"]) if settings else _make_character_encoder(assets)
    for index, line in enumerate(lines):
        ids, partial_feed = encode_line(line[:_MAX_PHONEMES]), {}
        for value in get_required_inputs(model):
            shape = [get_static_size(value, axis) or 1 for axis in range(len(value.shape or ()))]
            is_float = isinstance(signature.inputs[str(value.name)], Features)
            if is_float and len(shape) > 1:
                values = _load_voice_vector(assets, value, shape, index / len(lines), len(ids))
            elif is_float and shape == [len(_SCALE_NAMES)] and "inference" in settings:
                values = np.array([settings["inference"].get(name, 1) for name in _SCALE_NAMES])
            elif len(shape) < 2 and value.name not in signature.padding_inputs:  # a speed or a speaker index
                values = np.full(shape, int(is_float))
            else:
                continue
            partial_feed[str(value.name)] = values.astype((value.dtype or F32).numpy())
        feeds.append(make_text_feed(model, signature, ids, [0] * len(ids), partial_feed))
    return feeds


def _load_voice_vector(
    assets: ModelAssets, value: ir.Value, shape: list[int], relative_position: float, token_count: int
) -> Array:
    """Load the vector for `token_count` from the file at `relative_position` (0 to 1) among voices/*.bin.

    Each file holds one fp32 vector per token count.
    """
    paths = sorted(assets.directory.glob("voices/*.bin")) if assets.directory else []
    values = np.fromfile(paths[int(relative_position * len(paths))], np.float32) if paths else np.zeros(0)
    if not values.size or values.size % math.prod(shape):
        raise MissingVoiceError(
            f"the input {value.name!r} needs a real voice: put the model's voices/*.bin in its directory, "
            "or pass --samples a directory of .npz files"
        )
    vectors = values.reshape(-1, *shape)
    return np.asarray(vectors[min(token_count, len(vectors) - 1)])


def _read_voice_settings(assets: ModelAssets) -> Settings:
    """Read the settings that Piper stores in NAME.onnx.json."""
    paths = sorted(assets.directory.glob("*.onnx.json")) if assets.directory else []
    candidates = (assets.read_json(path.name) for path in paths)
    return next((settings for settings in candidates if isinstance(settings.get("phoneme_id_map"), dict)), {})


def _make_piper_encoder(ids_by_phoneme: dict[str, list[int]]) -> Callable[[str], list[int]]:
    """Return an encoder that adds Piper's start and end tokens, and its pad token after each phoneme."""

    def encode_line(line: str) -> list[int]:
        ids = (
            token_id
            for phoneme in f"^{line}"
            if phoneme in ids_by_phoneme
            for token_id in (*ids_by_phoneme[phoneme], *ids_by_phoneme.get("_", ()))
        )
        return [*ids, *ids_by_phoneme.get("$", ())]

    return encode_line


def _make_character_encoder(assets: ModelAssets) -> Callable[[str], list[int]]:
    """Return an encoder with one id per character.

    It parses tokenizer.json itself, since the tokenizers package rejects the hand-written files of such models.
    """
    if assets.tokenizer_name:
        tokenizer = assets.tokenizer
        return lambda line: list(tokenizer.encode(line).ids)
    settings = assets.read_json("tokenizer.json")
    vocabulary = settings.get("model", {}).get("vocab")
    if not isinstance(vocabulary, dict):
        raise OnnxweldError("phonemes need a tokenizer.json or a voice's .onnx.json in the model's directory")
    template = (settings.get("post_processor") or {}).get("single", [{}])

    def encode_line(line: str) -> list[int]:
        parts = ([part["SpecialToken"]["id"]] if "SpecialToken" in part else line for part in template)
        return [vocabulary[symbol] for part in parts for symbol in part if symbol in vocabulary]

    return encode_line

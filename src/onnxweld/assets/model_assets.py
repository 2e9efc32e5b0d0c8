"""The configuration files and tokenizer of one model, each parsed once."""

import copy
import json
from functools import cached_property
from pathlib import Path
from typing import Any

from onnxweld.assets.processors import load_feature_extractor, load_image_processor
from onnxweld.assets.tokenizer import load_tokenizer
from onnxweld.errors import OnnxweldError

Settings = dict[str, Any]

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "n_ctx")


class ModelAssets:
    """The files in a model's `directory`. Without a directory, every configuration is empty.

    `tokenizer_name` is a Hub id or path that replaces the directory's tokenizer. The dictionaries are shared between
    callers, and must not be modified.
    """

    def __init__(self, directory: Path | None = None, tokenizer_name: str | None = None) -> None:
        self.directory, self.tokenizer_name = directory, tokenizer_name
        self._settings_by_name: dict[str, Settings] = {}

    def has_file(self, name: str) -> bool:
        return self.directory is not None and (self.directory / name).is_file()

    def read_json(self, name: str, *, required: bool = False) -> Settings:
        """Return the JSON object in the file `name`. A missing file is empty, unless it is `required`."""
        if self.directory is None or not self.has_file(name):
            if required:
                raise OnnxweldError(f"there is no {name} in {self.directory or 'a model that has no directory'}")
            return {}
        if name not in self._settings_by_name:
            self._settings_by_name[name] = _parse_json_object(self.directory / name)
        return self._settings_by_name[name]

    @property
    def config(self) -> Settings:
        return self.read_json("config.json")

    @property
    def tokenizer_config(self) -> Settings:
        return self.read_json("tokenizer_config.json")

    @cached_property
    def generation_config(self) -> Settings:
        """The settings that transformers generates with: generation_config.json, then the decoder's and model's."""
        nested = [self.config[key] for key in ("text_config", "decoder") if isinstance(self.config.get(key), dict)]
        layers = (self.config, *nested, self.read_json("generation_config.json"))
        return {key: value for settings in layers for key, value in settings.items() if value is not None}

    @property
    def image_config(self) -> Settings:
        """The settings of the image processor. Empty if the model takes no images."""
        settings = self._get_processor_config("image_processor")
        return {} if "sampling_rate" in settings else settings

    @property
    def audio_config(self) -> Settings:
        """The settings of the audio feature extractor. Empty if the model takes no audio."""
        settings = self._get_processor_config("feature_extractor", "audio_processor")
        return settings if "sampling_rate" in settings else {}

    @cached_property
    def chat_template(self) -> str | None:
        """The Jinja source of the default chat template."""
        if self.directory and self.has_file("chat_template.jinja"):
            return (self.directory / "chat_template.jinja").read_text(encoding="utf-8-sig")
        template = self.tokenizer_config.get("chat_template")
        if isinstance(template, list):
            template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
        return template or None

    @cached_property
    def tokenizer(self) -> Any:
        """A `tokenizers.Tokenizer` with padding off, or None if the model has none. It must not be modified."""
        return load_tokenizer(self.directory, self.tokenizer_name)

    def copy_tokenizer(self) -> Any:
        """Return a copy of `tokenizer` whose truncation the caller may set, or None if the model has none."""
        return copy.deepcopy(self.tokenizer)

    @cached_property
    def image_processor(self) -> Any:
        """The image processor of transformers. Raises OnnxweldError if the model has none."""
        if self.directory is None or not self.image_config:
            raise OnnxweldError("image samples need a preprocessor_config.json in the model's directory")
        return load_image_processor(self.directory, self.image_config, self.config.get("model_type"))

    @cached_property
    def feature_extractor(self) -> Any:
        """The audio feature extractor of transformers. Raises OnnxweldError if the model has none."""
        if self.directory is None or not self.audio_config:
            raise OnnxweldError("audio needs a preprocessor_config.json with a sampling_rate in the model's directory")
        return load_feature_extractor(self.directory)

    def _get_processor_config(self, *keys: str) -> Settings:
        """Prefer the entries `keys` of processor_config.json to preprocessor_config.json, as transformers 5 does."""
        processor = self.read_json("processor_config.json")
        nested = (processor[key] for key in keys if isinstance(processor.get(key), dict))
        return next(nested, None) or self.read_json("preprocessor_config.json")


def get_context_length(config: Settings) -> int | None:
    """Return the maximum token count that `config` declares, if any."""
    lengths = (config.get(key) for key in _CONTEXT_KEYS)
    return next((length for length in lengths if isinstance(length, int) and length > 0), None)


def _parse_json_object(path: Path) -> Settings:
    try:
        settings = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise OnnxweldError(f"{path} cannot be read as JSON: {error}") from error
    if not isinstance(settings, dict):
        raise OnnxweldError(f"{path} does not hold a JSON object")
    return settings

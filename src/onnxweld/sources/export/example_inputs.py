"""Generates the inputs that a model is traced on, and different inputs to check the trace on."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import transformers

from onnxweld.assets.model_assets import ModelAssets, get_context_length
from onnxweld.graph.tensor_names import PAST_PREFIX, rename_present_to_past
from onnxweld.sources.export.cache import is_state
from onnxweld.sources.export.checkpoint import Checkpoint
from onnxweld.sources.export.result import Arrays

_MAX_TEXT_LENGTH = 1024
_DEFAULT_IMAGE_SIZE = 224
_SECONDS_PER_TOKEN = 0.25  # converts a sequence length to a recording's duration
_PIXELS_PER_TOKEN = 8  # converts a sequence length to an image size


@dataclass(frozen=True)
class InputSizes:
    batch: int
    sequence: int = 0
    past: int = 0
    padding: Literal["left", "right"] | None = None
    first_position: int = 0


class ExampleInputs:
    """A generator of seeded inputs for one checkpoint."""

    def __init__(self, checkpoint: Checkpoint, assets: ModelAssets) -> None:
        self._checkpoint, self._assets = checkpoint, assets
        self._random = np.random.default_rng(0)
        self._input_kind = checkpoint.task.input_kind
        self._has_cache = self._input_kind == "cached text"
        self._context_length = get_context_length(checkpoint.config.to_dict()) or _MAX_TEXT_LENGTH
        self._cache_sample: Arrays = {}
        if self._has_cache:  # a run gives the cache's shape and range; config keys differ between models
            self._cache_sample = rename_present_to_past(checkpoint.run(self.make_feed(InputSizes(1, 8))))

    @property
    def has_keys(self) -> bool:
        return not all(map(is_state, self._cache_sample))

    def make_trace_feed(self) -> Arrays:
        """Return a padded feed with distinct sizes above 1, so that the model's code takes no special case."""
        return self.make_feed(InputSizes(3, 9, 5 if self._has_cache else 0, "right"))

    def make_check_feeds(self) -> list[Arrays]:
        """Return feeds that a model narrowed to right padding also accepts.

        The longest is first, since a short input may switch a model to another attention type permanently.
        """
        if self._input_kind in ("images", "audio"):
            sizes = [InputSizes(1, 21), InputSizes(2, 13, padding="right")]
        elif self._has_cache:
            sizes = [
                InputSizes(1, 4, self._get_length_beyond_windows()),
                InputSizes(2, 13, padding="right"),
                InputSizes(2, 1, 11),
            ]
        else:  # some models count positions from 2
            sizes = [
                InputSizes(1, min(self._context_length - 2, _MAX_TEXT_LENGTH)),
                InputSizes(4, 13, padding="right"),
                InputSizes(1, 7),
            ]
        return [self.make_feed(size) for size in sizes]

    def make_edge_case_feeds(self) -> list[Arrays]:
        """Return feeds with left padding, and at the end of the context, where rotary frequencies may change."""
        if "images" in self._input_kind or self._input_kind == "audio":
            return []
        sizes = [InputSizes(2, 6, padding="left")]
        if self._has_cache:
            sizes.append(InputSizes(1, 2, 3, first_position=self._context_length - 5))
        return [self.make_feed(size) for size in sizes]

    def get_dynamic_axes(self, name: str) -> dict[int, str]:
        """Return the names of the dynamic axes of the input `name`."""
        task = self._checkpoint.task
        if name.startswith(PAST_PREFIX):
            return {0: "batch"} if is_state(name) else {0: "batch", 2: "past"}
        # Optimum works out the shapes of an encoder's outputs from these names.
        batch, tokens = ("batch_size", "encoder_sequence_length") if task.has_decoder else ("batch", "sequence")
        if name.startswith("pixel_"):
            rank = 4 if name == "pixel_values" else 3
            image_axes = {rank - 2: "height", rank - 1: "width"} if task.has_dynamic_image_size else {}
            return {0: "images" if "text" in self._input_kind else batch, **image_axes}
        if self._input_kind == "audio":
            short_shape, long_shape = (self._make_audio_feed(InputSizes(1, length))[name].shape for length in (8, 16))
            return {0: batch} | {axis: "frames" for axis, size in enumerate(short_shape) if size != long_shape[axis]}
        return {0: batch, 1: "total" if name == "attention_mask" and self.has_keys else tokens}

    def make_feed(self, sizes: InputSizes) -> Arrays:
        if self._input_kind == "text and images":
            feed = self._make_text_feed(sizes) | self._make_image_feed(replace(sizes, batch=sizes.batch + 1))
            # If the tokenizer returns no mask, the model was trained to attend to its padding.
            input_names = self._assets.tokenizer_config.get("model_input_names")
            return {
                name: x
                for name, x in feed.items()
                if name != "attention_mask" or not input_names or name in input_names
            }
        return {"images": self._make_image_feed, "audio": self._make_audio_feed}.get(
            self._input_kind, self._make_text_feed
        )(sizes)

    def _make_image_feed(self, sizes: InputSizes) -> Arrays:
        checkpoint, config = self._checkpoint, self._checkpoint.vision_config
        height, width = _get_image_size(self._assets, config)
        if checkpoint.task.has_dynamic_image_size:
            height, width = (
                _DEFAULT_IMAGE_SIZE + _PIXELS_PER_TOKEN * sizes.sequence,
                _DEFAULT_IMAGE_SIZE - sizes.sequence,
            )
        shape = (sizes.batch, getattr(config, "num_channels", 3), height, width)
        feed: Arrays = {"pixel_values": self._random.standard_normal(shape, np.float32)}
        if checkpoint.task.has_dynamic_image_size and checkpoint.has_input("pixel_mask"):
            feed["pixel_mask"] = np.ones((sizes.batch, height, width), np.int64)
            feed["pixel_mask"][1:, :, width // 2 :] = 0
        return feed

    def _make_audio_feed(self, sizes: InputSizes) -> Arrays:
        extractor = self._extractor
        sample_counts = (sizes.sequence - 2 * np.arange(sizes.batch)) * _SECONDS_PER_TOKEN * extractor.sampling_rate
        clips = [self._random.standard_normal(int(count), np.float32) / 10 for count in sample_counts]
        clip_features = [extractor(clip, sampling_rate=extractor.sampling_rate, return_tensors="np") for clip in clips]
        feed = {}
        for name in filter(self._checkpoint.has_input, clip_features[0]):
            rows = [np.asarray(features[name]) for features in clip_features]  # the first is the longest
            padded = [np.pad(row, [(0, a - b) for a, b in zip(rows[0].shape, row.shape, strict=True)]) for row in rows]
            feed[name] = np.concatenate(padded).astype(np.float32 if rows[0].dtype.kind == "f" else np.int64)
        return feed

    @cached_property
    def _extractor(self) -> Any:
        return transformers.AutoFeatureExtractor.from_pretrained(
            self._assets.directory, local_files_only=True, trust_remote_code=False
        )

    def _make_text_feed(self, sizes: InputSizes) -> Arrays:
        checkpoint, config = self._checkpoint, self._checkpoint.config
        has_history, sizes = sizes.past > 0, sizes if self.has_keys else replace(sizes, past=0)
        total_length = sizes.past + sizes.sequence
        lengths = total_length - np.arange(sizes.batch) * (2 if sizes.padding else 0)
        mask = (np.arange(total_length) < lengths[:, None]).astype(np.int64)
        if sizes.padding == "left":
            mask = mask[:, ::-1].copy()
        ids = self._random.integers(config.vocab_size, size=(sizes.batch, sizes.sequence))
        if isinstance(pad_id := getattr(config, "pad_token_id", None), int) and 0 <= pad_id < config.vocab_size:
            # Some models identify padding by its token id, not by the mask.
            ids = np.where(
                mask[:, sizes.past :], np.where(ids == pad_id, (pad_id + 1) % config.vocab_size, ids), pad_id
            )
        if checkpoint.model.config.is_encoder_decoder and isinstance(
            eos_id := getattr(config, "eos_token_id", None), int
        ):
            # A classifier with a decoder reads the state at the end token, and needs exactly one.
            ids[ids == eos_id] = eos_id + 1
            ids[np.arange(sizes.batch), mask.cumsum(1).argmax(1)] = eos_id
        feed: Arrays = {"input_ids": ids, "attention_mask": mask}
        if checkpoint.has_input("token_type_ids") and (type_count := getattr(config, "type_vocab_size", 0)) > 1:
            feed["token_type_ids"] = self._random.integers(type_count, size=ids.shape)
        if self._has_cache and checkpoint.has_input("position_ids"):
            feed["position_ids"] = sizes.first_position + np.maximum(mask.cumsum(1) - 1, 0)[:, sizes.past :]
        for name, sample in self._cache_sample.items():
            if is_state(name):
                feed[name] = np.repeat(sample * has_history, sizes.batch, axis=0)
                continue
            token_indices = self._random.integers(sample.shape[2], size=(sizes.batch, sizes.past))
            feed[name] = np.ascontiguousarray(sample[0][:, token_indices].swapaxes(0, 1))
        return feed

    def _get_length_beyond_windows(self) -> int:
        """Return a cache length at which each window or chunk in the config masks enough keys to change the output."""
        window_sizes = [
            value
            for key, value in self._checkpoint.config.to_dict().items()
            if ("window" in key or "chunk" in key) and isinstance(value, int) and value < self._context_length
        ]
        return min(max(window_sizes, default=0) * 9 // 8 + 20, self._context_length - 4)


def _get_image_size(assets: ModelAssets, config: Any) -> tuple[int, int]:
    """Return the height and width that preprocessing produces, which may differ from the training size."""
    image_config = assets.image_config
    crop = image_config.get("crop_size") if image_config.get("do_center_crop", True) else None
    match crop or image_config.get("size") or getattr(config, "image_size", None):
        case {"height": int(height), "width": int(width)} | [int(height), int(width)]:
            return height, width
        case {"shortest_edge": int(side)} | int(side):
            return side, side
    return _DEFAULT_IMAGE_SIZE, _DEFAULT_IMAGE_SIZE

"""Converts images and audio files to complete feeds."""

from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxweld.analysis.signature import PaddingMask, Signature
from onnxweld.assets.model_assets import ModelAssets
from onnxweld.errors import OnnxweldError
from onnxweld.graph.nodes import Feed
from onnxweld.inputs.audio import read_clips
from onnxweld.inputs.images import make_image_preprocessor
from onnxweld.inputs.processors import convert_to_feed, run_processor
from onnxweld.inputs.texts import get_token_limit
from onnxweld.inputs.token_feeds import get_required_inputs, get_static_size, get_token_input, make_text_feed

_CAPTION_SUBJECTS = (
    "a person",
    "a cat",
    "a dog",
    "food",
    "a car",
    "a building",
    "a landscape",
    "a page of text",
    "the sky",
)


def make_audio_feeds(
    paths: Sequence[Path], model: ir.Model, assets: ModelAssets, max_clips_per_file: int | None
) -> list[Feed]:
    extractor, sampling_rate = assets.feature_extractor, assets.audio_config["sampling_rate"]
    return [
        convert_to_feed(run_processor(extractor, clip, sampling_rate=sampling_rate), model, path.name)
        for path in paths
        for clip in islice(read_clips(path, sampling_rate), max_clips_per_file)
    ]


def make_image_feeds(
    images: Iterable[tuple[str, Any]], model: ir.Model, signature: Signature, assets: ModelAssets
) -> list[Feed]:
    """Return a feed for each (name, image) in `images`. A model that also takes text gets a few captions."""
    preprocess = make_image_preprocessor(model, assets)
    feeds = [convert_to_feed(preprocess(image), model, name) for name, image in images]
    if all(value.name in feeds[0] for value in get_required_inputs(model)):
        return feeds
    captions = _make_caption_feed(model, signature, feeds[0], assets)
    return [feed | captions for feed in feeds]


def _make_caption_feed(model: ir.Model, signature: Signature, image_feed: Feed, assets: ModelAssets) -> Feed:
    if not signature.sequences or (tokenizer := assets.tokenizer) is None:
        missing_name = next(value.name for value in get_required_inputs(model) if value.name not in image_feed)
        raise OnnxweldError(f"images cannot fill the model's input {missing_name!r}; pass an .npz file to --samples")
    ids_input, sequence = get_token_input(model, signature)
    caption_ids = [tokenizer.encode(f"a photo of {subject}").ids for subject in _CAPTION_SUBJECTS]
    caption_ids = caption_ids[:1] if get_static_size(ids_input, sequence.batch_axis) else caption_ids
    # A model without a mask was trained on texts that are padded to its full length.
    masks = signature.get_inputs_by_role(PaddingMask)
    width = max(map(len, caption_ids)) if masks else get_token_limit(model, signature, assets)
    rows = []
    for ids in caption_ids:
        padded_ids = ids + [assets.generation_config.get("pad_token_id", 0)] * (width - len(ids))
        rows.append(make_text_feed(model, signature, padded_ids, [0] * width, image_feed))
        for name in masks.keys() - image_feed.keys():
            rows[-1][name][..., len(ids) :] = masks[name].padded
    return {name: np.concatenate([row[name] for row in rows]) for name in rows[0] if name not in image_feed}

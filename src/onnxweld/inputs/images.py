"""Reads image files, and passes them to the model's image processor."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxweld.assets.model_assets import ModelAssets
from onnxweld.errors import OnnxweldError
from onnxweld.graph.nodes import Array
from onnxweld.inputs.processors import Processor, run_processor
from onnxweld.inputs.token_feeds import get_required_inputs, get_static_size

SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")


def make_image_preprocessor(model: ir.Model, assets: ModelAssets) -> Processor:
    """Return a function that converts an RGB image to the arrays that `model` takes."""
    image_inputs = [
        x for x in get_required_inputs(model) if len(x.shape or ()) == 4 and get_static_size(x, 1) in (None, 1, 3)
    ]
    if len(image_inputs) != 1:
        raise OnnxweldError("images need a model with one input of [batch, 1 or 3, height, width]; pass an .npz file")
    processor, settings = assets.image_processor, assets.image_config
    channel_count, height, width = (get_static_size(image_inputs[0], axis) for axis in (1, 2, 3))
    statistics = {key: np.ravel(settings[key]) for key in ("image_mean", "image_std") if settings.get(key) is not None}
    # Many processors take only RGB, so a single channel is processed as three equal ones.
    overrides: dict[str, Any] = {key: values.tolist() * 3 for key, values in statistics.items() if values.size == 1}
    if height and width and not settings.get("size"):
        overrides["size"] = {"height": height, "width": width}
    has_one_mean = np.shape(settings.get("image_mean", 0)) == (1,)
    is_grayscale = (channel_count or assets.config.get("num_channels", 1 if has_one_mean else 3)) == 1

    def preprocess(image: Any) -> Mapping[str, Array]:
        if not is_grayscale:
            return run_processor(processor, image, **overrides)
        arrays = run_processor(processor, image.convert("L").convert("RGB"), **overrides)
        return {name: _merge_channels(array) if array.ndim == 4 else array for name, array in arrays.items()}

    return preprocess


def _merge_channels(pixels: Array) -> Array:
    if not np.allclose(pixels, pixels[:, :1], atol=1e-5):
        raise OnnxweldError("the model takes one channel, but image_mean or image_std has three different values")
    return pixels[:, :1]


def read_image(path: Path) -> Any:
    """Return the image in `path` as upright 8-bit RGB. Transparency becomes white, as in transformers."""
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as stored_image:
            image = ImageOps.exif_transpose(stored_image)
            if image.mode[0] in "IF":  # convert() would clip these modes to 0..255
                image = Image.fromarray(_scale_to_8_bits(np.asarray(image), path))
            background = Image.new("RGBA", image.size, "white")
            return Image.alpha_composite(background, image.convert("RGBA")).convert("RGB")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise OnnxweldError(f"cannot read the image {path}: {error}") from None


def _scale_to_8_bits(pixels: Array, path: Path) -> Array:
    """Map the range of unsigned 16-bit pixels, or 0..1 for floats, to 0..255."""
    white_level = 1 if pixels.dtype.kind == "f" else 0xFFFF
    if pixels.dtype.kind == "i" or not 0 <= pixels.min() <= pixels.max() <= white_level:
        raise OnnxweldError(
            f"the image {path} has {pixels.dtype} values from {pixels.min():g} to {pixels.max():g}, so its white level "
            "is unknown; save it with 8 or 16 unsigned bits or as floats from 0 to 1, or pass an .npz file"
        )
    return np.asarray(np.rint(pixels * (255 / white_level)), np.uint8)

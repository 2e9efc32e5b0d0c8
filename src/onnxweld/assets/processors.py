"""Loads a model's image processor and audio feature extractor with transformers, which is imported on first use."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from onnxweld.errors import OnnxweldError, get_first_line

_CLASS_KEYS = ("image_processor_type", "feature_extractor_type")
_GENERIC_DEFAULTS = {
    "do_resize": True,
    "resample": 3,  # bicubic
    "do_center_crop": False,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
}
_GENERIC_KEYS = (*_GENERIC_DEFAULTS, "size", "crop_size", "image_mean", "image_std")
_IRRELEVANT_KEYS = ("do_convert_rgb", "data_format", "processor_class", "return_tensors")


def load_feature_extractor(directory: Path) -> Any:
    return _load_auto_class("AutoFeatureExtractor", directory)


def load_image_processor(directory: Path, settings: Mapping[str, Any], model_type: str | None) -> Any:
    """Load the class that `settings` or `model_type` selects, or else the generic image processor."""
    if any(settings.get(key) for key in _CLASS_KEYS):
        return _load_auto_class("AutoImageProcessor", directory)
    if model_type:
        with suppress(OnnxweldError):
            return _load_auto_class("AutoImageProcessor", directory)
    return _build_generic_image_processor(directory, settings)


def _load_auto_class(class_name: str, directory: Path) -> Any:
    with import_transformers(directory) as transformers:
        auto_class = getattr(transformers, class_name)
        return auto_class.from_pretrained(directory, local_files_only=True, trust_remote_code=False)


def _build_generic_image_processor(directory: Path, settings: Mapping[str, Any]) -> Any:
    arguments = _GENERIC_DEFAULTS | {key: settings[key] for key in _GENERIC_KEYS if settings.get(key) is not None}
    known_keys = (*_GENERIC_KEYS, *_IRRELEVANT_KEYS)
    if unknown_keys := [key for key, value in settings.items() if value and key not in known_keys and key[:1] != "_"]:
        raise OnnxweldError(
            f"the image setting {unknown_keys[0]!r} in {directory} depends on the processor class; "
            "add an image_processor_type to preprocessor_config.json, or pass an .npz file"
        )
    if arguments["do_normalize"] and not {"image_mean", "image_std"} <= arguments.keys():
        raise OnnxweldError(f"the image settings in {directory} need image_mean and image_std, or do_normalize: false")
    if isinstance(size := arguments.get("size"), int):
        arguments["size"] = {"shortest_edge": size} if arguments["do_center_crop"] else {"height": size, "width": size}
    with import_transformers(directory) as transformers:
        # transformers 4 has no generic class that works without torch, but CLIP's has the same steps.
        processor_class = getattr(transformers, "PilBackend", None) or transformers.CLIPImageProcessor
        return processor_class(**arguments)


@contextmanager
def import_transformers(directory: Path) -> Iterator[Any]:
    """Yield the package with its warnings off, since it warns about the absence of torch."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        import transformers

        yield transformers
    except Exception as error:  # the library raises nothing narrower
        raise OnnxweldError(
            f"transformers cannot load the processor in {directory}: {get_first_line(error)}"
        ) from error
    finally:
        logging.disable(previous_level)

"""Selects, by name only, the files of a directory or repository that make up a model."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from onnxweld.assets.weight_files import WEIGHTS_FILE, WEIGHTS_INDEX
from onnxweld.errors import OnnxweldError

ONNX_DIRECTORY = "onnx"
_MAX_PARTS = 16
_ROOT = PurePosixPath()

# The suffixes that Optimum, Transformers.js and sentence-transformers give to derived copies of a model.
_VARIANT = re.compile(
    r"(?:[_.-](?:fp32|b?fp?16|u?int[48]|q[248](?:f16)?|bnb4|qu?int8\w*|quant(?:ized)?|opt(?:imized)?|O[1-4]))+$"
)
_PREFERRED_VARIANTS = ("", "fp32", "fp16")
_COMPANION = re.compile(
    r"(?:\w+_)?config(?:_sentence_transformers)?\.json|(?:modules|model_index|normalizer)\.json"
    r"|tokenizer\.(?:json|model)|(?:special_tokens_map|added_tokens)\.json|vocab\.(?:json|txt)|merges\.txt"
    r"|(?:spiece|spm|sentencepiece(?:\.bpe)?)\.model|\w+\.(?:spm|tiktoken)|chat_template\.(?:json|jinja)"
)
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_CHECKPOINT_FILES = (WEIGHTS_FILE, WEIGHTS_INDEX, ADAPTER_WEIGHTS)  # in order of precedence
_MODULE_DIRECTORY = re.compile(r"\d+_[A-Z]\w+")  # a sentence-transformers module, such as 1_Pooling or 2_Dense
_PIPELINE_DIRECTORY = re.compile(r"tokenizer(?:_\d)?|scheduler|feature_extractor")


@dataclass(frozen=True)
class Selection:
    """Paths relative to the root. Without an ONNX model, `checkpoint` is the weights file or the shard index."""

    models: list[PurePosixPath]
    companions: list[PurePosixPath]
    checkpoint: PurePosixPath | None


def select_files(
    names: Sequence[PurePosixPath],
    requested_path: PurePosixPath,
    *,
    is_file: bool,
    origin: str,
    skips_onnx: bool = False,
) -> Selection:
    """Select from `names` for `requested_path`, a model file or a directory. `origin` names it in error messages."""
    names = sorted(name for name in names if not (skips_onnx and name.suffix == ".onnx"))
    onnx_files = [name for name in names if name.suffix == ".onnx" and not name.name.startswith(".")]
    checkpoint = next((requested_path / name for name in _CHECKPOINT_FILES if requested_path / name in names), None)
    if is_file:
        models = [requested_path]
    else:
        candidates = [name for name in onnx_files if name.parent in (requested_path, requested_path / ONNX_DIRECTORY)]
        if not candidates and not checkpoint:  # a pipeline, with a directory for each component
            candidates = [name for name in onnx_files if name.parent.parent == requested_path]
        models = _select_one_file_per_part(candidates, origin)
    if not models and not checkpoint:
        hint = f"; name one, such as {str(onnx_files[0])!r}" if onnx_files else ""
        raise OnnxweldError(f"{origin} holds no .onnx file and no model.safetensors at its top{hint}")
    companions = [name for name in names if _is_companion(name, models)]
    return Selection(models, companions, None if models else checkpoint)


def _select_one_file_per_part(files: list[PurePosixPath], origin: str) -> list[PurePosixPath]:
    variants_by_part: dict[PurePosixPath, dict[str, PurePosixPath]] = defaultdict(dict)
    for file in files:
        base_stem = _VARIANT.sub("", file.stem)
        variants_by_part[file.parent / base_stem][file.stem[len(base_stem) + 1 :]] = file
    if len(variants_by_part) > _MAX_PARTS:
        raise OnnxweldError(f"{origin} holds {len(variants_by_part)} models; name one, such as {str(files[0])!r}")
    return [_select_original_variant(variants, origin) for variants in variants_by_part.values()]


def _select_original_variant(variants: dict[str, PurePosixPath], origin: str) -> PurePosixPath:
    preferred = [variants[variant] for variant in _PREFERRED_VARIANTS if variant in variants]
    if not preferred and len(variants) > 1:
        choices = ", ".join(repr(str(file)) for file in variants.values())
        raise OnnxweldError(f"{origin} holds only derived copies of its model; name one of {choices}")
    return (preferred or list(variants.values()))[0]


def _is_companion(name: PurePosixPath, models: list[PurePosixPath]) -> bool:
    if name.suffix == ".json" and name.with_suffix("") in models:
        return True
    is_config_file = _COMPANION.fullmatch(name.name) is not None
    directory = str(name.parent)
    if _MODULE_DIRECTORY.fullmatch(directory):
        return is_config_file or name.name == WEIGHTS_FILE
    if directory == "voices":
        return name.suffix == ".bin"
    if directory == "additional_chat_templates":
        return name.suffix == ".jinja"
    is_beside_model = name.parent == _ROOT or any(name.parent == model.parent for model in models)
    return is_config_file and (is_beside_model or _PIPELINE_DIRECTORY.fullmatch(directory) is not None)

"""Reads the user's samples: arrays, texts, images or audio."""

import zipfile
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxweld.analysis.signature import Signature
from onnxweld.assets.model_assets import ModelAssets
from onnxweld.config.specs import SampleSpec
from onnxweld.errors import OnnxweldError
from onnxweld.graph.nodes import Feed
from onnxweld.inputs import audio, images, texts
from onnxweld.inputs.media import make_audio_feeds, make_image_feeds
from onnxweld.inputs.phonemes import is_text_to_speech, make_phoneme_feeds
from onnxweld.inputs.records import COLUMNAR_SUFFIXES, TEXT_SUFFIXES, read_records
from onnxweld.inputs.samples import Samples
from onnxweld.inputs.token_feeds import cast_to_input, get_required_inputs
from onnxweld.io.weights import describe_os_error

MAX_ARRAY_BYTES = 2**31
MAX_FILES = 128  # a larger directory is subsampled at a constant stride


def load_samples(
    spec: SampleSpec,
    model: ir.Model,
    signature: Signature,
    assets: ModelAssets,
    *,
    load_all: bool = False,
) -> Samples:
    """Read the samples at `spec.path` as feeds for `model`. A large set is subsampled, unless `load_all` is set."""
    path = spec.path
    assert path is not None
    if len(spec.text_columns) > 2:
        raise OnnxweldError(f"--text-column selects one text or a pair, but got {len(spec.text_columns)} names")
    if spec.text_columns and path.suffix.lower() not in COLUMNAR_SUFFIXES:
        raise OnnxweldError(f"--text-column needs a .csv, .tsv, .json or .jsonl file, not {path}")
    try:
        match "directory" if path.is_dir() else path.suffix.lower():
            case "directory":
                feeds, names = _read_directory(path, model, signature, assets, load_all)
            case ".npz":
                feeds, names = [_read_arrays(path, model)], []
            case suffix if suffix in TEXT_SUFFIXES and is_text_to_speech(signature):
                lines = _subsample(list(map(str, read_records(path, spec.text_columns))), load_all)
                return Samples(
                    _require_feeds(make_phoneme_feeds(lines, model, signature, assets), path),
                    path.name,
                    display_names=lines,
                )
            case suffix if suffix in TEXT_SUFFIXES:
                return texts.read_texts(
                    path, model, signature, assets, load_all=load_all, text_columns=spec.text_columns
                )
            case _:
                path.stat()
                raise OnnxweldError(
                    f"samples must be a .txt, .csv, .tsv, .json, .jsonl or .npz file, or a directory, not {path}"
                )
    except OSError as error:
        raise OnnxweldError(f"cannot read {path}: {describe_os_error(error)}") from None
    return Samples(
        _require_feeds(feeds, path), path.absolute().name, display_names=names if len(names) == len(feeds) else ()
    )


def _require_feeds(feeds: list[Feed], path: Path) -> list[Feed]:
    if not feeds:
        raise OnnxweldError(f"{path} holds no samples")
    return feeds


def _read_directory(
    path: Path, model: ir.Model, signature: Signature, assets: ModelAssets, load_all: bool
) -> tuple[list[Feed], list[str]]:
    """Return the feeds and file names in `path`. If audio lies beside cover images, `assets` selects between them."""
    paths = sorted(file for file in path.rglob("[!.]*") if file.is_file())
    audio_paths, image_paths, array_paths = (
        _subsample([file for file in paths if file.suffix.lower() in suffixes], load_all)
        for suffixes in (audio.SUFFIXES, images.SUFFIXES, (".npz",))
    )
    if audio_paths and (not image_paths or assets.audio_config):
        return make_audio_feeds(audio_paths, model, assets, None if load_all else MAX_FILES // len(audio_paths)), [
            x.name for x in audio_paths
        ]
    if image_paths:
        named_images = ((file.name, images.read_image(file)) for file in image_paths)
        return make_image_feeds(named_images, model, signature, assets), [x.name for x in image_paths]
    if not array_paths:
        raise OnnxweldError(f"there are no images, recordings or .npz files in {path}")
    return [_read_arrays(file, model) for file in array_paths], [x.name for x in array_paths]


def _subsample[T](items: list[T], load_all: bool) -> list[T]:
    return items if load_all else items[:: -(-len(items) // MAX_FILES) or 1]


def _read_arrays(path: Path, model: ir.Model) -> Feed:
    inputs = {str(value.name): value for value in model.graph.inputs}
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_ARRAY_BYTES:
                raise OnnxweldError(f"{path} unpacks to more than {MAX_ARRAY_BYTES >> 30} GB")
        with np.load(path, allow_pickle=False) as npz_file:
            if missing_names := [value.name for value in get_required_inputs(model) if value.name not in npz_file]:
                raise OnnxweldError(f"{path} has no array for input {missing_names[0]!r}; it holds {sorted(npz_file)}")
            arrays = {name: np.asarray(npz_file[name]) for name in inputs if name in npz_file}
    except (zipfile.BadZipFile, ValueError, EOFError, MemoryError) as error:
        raise OnnxweldError(f"{path} is not an .npz file of plain arrays: {error}") from None
    return {name: cast_to_input(array, inputs[name], f"{name!r} in {path}") for name, array in arrays.items()}

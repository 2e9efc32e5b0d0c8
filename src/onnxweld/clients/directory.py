"""Determines the output paths: one .onnx file, or a directory with the layout of the source."""

import shutil
from pathlib import Path

from onnxweld.errors import OnnxweldError
from onnxweld.io.atomic import Transaction, check_writable
from onnxweld.io.load import list_weights_locations
from onnxweld.io.weights import describe_os_error, is_inside_directory
from onnxweld.sources.locate import Source


def is_model_file(output_path: Path) -> bool:
    """Return whether `output_path` names a single model file rather than a directory."""
    return output_path.suffix.lower() == ".onnx" and not output_path.is_dir()


def resolve_output_paths(source: Source, output_path: Path) -> dict[Path, Path]:
    """Map each model of `source` to its file in `output_path`. Raise for an unwritable path, without writing."""
    if is_model_file(output_path):
        if len(source.models) > 1:
            names = ", ".join(repr(model.name) for model in source.models)
            raise OnnxweldError(
                f"the model has several parts ({names}), so the output must be a directory, not {output_path}"
            )
        outputs = dict.fromkeys(source.models, output_path)
    else:
        outputs = {model: output_path / model.relative_to(source.root) for model in source.models}
    for target in (*outputs.values(), *map_companion_files(source, output_path).values()):
        check_writable(target)
    _check_inputs_preserved(outputs)
    return outputs


def stage_companion_files(source: Source, output_path: Path, file_transaction: Transaction) -> None:
    """Add copies of the configuration and tokenizer files of `source` to `file_transaction`."""
    for companion, target in map_companion_files(source, output_path).items():
        try:
            original = companion.open("rb")
        except OSError as error:
            raise OnnxweldError(f"cannot read {companion}: {describe_os_error(error)}") from None
        with original, file_transaction.open_file(target) as file:
            shutil.copyfileobj(original, file)


def map_companion_files(source: Source, output_path: Path) -> dict[Path, Path]:
    """Map the configuration and tokenizer files of `source` into `output_path`. Empty for a single .onnx output."""
    if is_model_file(output_path) or output_path.resolve() == source.root.resolve():
        return {}
    relative_paths = [companion.relative_to(source.root) for companion in source.companions]
    for relative_path in relative_paths:
        if not is_inside_directory(source.root, relative_path):
            raise OnnxweldError(
                f"{source.root / relative_path} is a link to outside its directory, so it will not be copied; "
                "replace it with the file itself, or write to an .onnx file"
            )
    return {source.root / relative_path: output_path / relative_path for relative_path in relative_paths}


def _check_inputs_preserved(outputs: dict[Path, Path]) -> None:
    """Raise if a path in `outputs` would overwrite another input model or weights. A model may replace itself."""
    for model, target in outputs.items():
        if target.exists():
            other_models = [other for other in outputs if other != model]
            weights_paths = [model.parent / location for location in list_weights_locations(model)]
            if target.resolve() != model.resolve() and target.resolve() in {
                path.resolve() for path in other_models + weights_paths
            }:
                raise OnnxweldError(f"cannot write {target}: it is another part of the input")

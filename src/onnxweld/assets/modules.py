"""Parses modules.json, the list of a sentence-transformers model's modules."""

import json
from dataclasses import dataclass
from pathlib import Path

from onnxweld.assets.model_assets import ModelAssets
from onnxweld.errors import OnnxweldError

MODULES_FILE = "modules.json"


@dataclass(frozen=True)
class ModuleEntry:
    class_name: str
    directory_name: str


def read_modules(assets: ModelAssets) -> list[ModuleEntry]:
    """Return the modules in execution order. The list is empty if `assets` has no modules.json."""
    if assets.directory is None or not assets.has_file(MODULES_FILE):
        return []
    path = assets.directory / MODULES_FILE
    try:
        entries = json.loads(path.read_bytes())
        return [ModuleEntry(entry["type"].rpartition(".")[2], Path(entry["path"]).name) for entry in entries]
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise OnnxweldError(
            f'{path} is malformed: it must be a JSON list of objects with a "type" and a "path"'
        ) from error

"""Lists the safetensors files of a checkpoint."""

from pathlib import PurePosixPath

from onnxweld.assets.model_assets import ModelAssets
from onnxweld.errors import OnnxweldError

WEIGHTS_FILE = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"


def list_weight_files(assets: ModelAssets) -> list[str]:
    """Return the names of the files that transformers loads: model.safetensors, or else the shards in the index."""
    if assets.has_file(WEIGHTS_FILE):
        return [WEIGHTS_FILE]
    weight_map = assets.read_json(WEIGHTS_INDEX, required=True).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise OnnxweldError(f'{WEIGHTS_INDEX} in {assets.directory} has no "weight_map"')
    shard_names = sorted(set(map(str, weight_map.values())))
    for name in shard_names:
        path = PurePosixPath(name.replace("\\", "/"))
        if path.is_absolute() or ".." in path.parts or path.suffix != ".safetensors":
            raise OnnxweldError(f"{WEIGHTS_INDEX} names {name!r}, which is no .safetensors file of the checkpoint")
    return shard_names

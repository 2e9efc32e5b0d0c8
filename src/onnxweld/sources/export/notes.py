"""Describes what an export omits from its checkpoint."""

from collections.abc import Sequence

from onnxweld.assets.model_assets import ModelAssets
from onnxweld.sources.export.tasks import ExportTask

_MAX_LISTED_NAMES = 6
# The sub-configurations of a multimodal checkpoint, by the input that they describe.
_CONFIG_KEYS_BY_MODALITY = {
    "text": ("text_config",),
    "images": ("vision_config", "visual", "vision_tower", "mm_vision_tower"),
    "audio": ("audio_config", "speech_config"),
}


def describe_dropped_modalities(assets: ModelAssets, task: ExportTask) -> list[str]:
    """Return a note if the checkpoint has encoders for inputs that `task` does not take."""
    # Omni models nest their encoders in the configuration of a sub-model.
    configs = [assets.config, *(value for value in assets.config.values() if isinstance(value, dict))]
    dropped_keys = {
        modality: key
        for modality, keys in _CONFIG_KEYS_BY_MODALITY.items()
        for key in keys
        if modality not in task.input_kind
        and not (modality == "text" and task.has_decoder)
        and any(config.get(key) for config in configs)
    }
    if not dropped_keys:
        return []
    return [
        f"the checkpoint also takes {' and '.join(dropped_keys)} ({', '.join(dropped_keys.values())} in config.json); "
        f"that part was dropped, and the export for {task.name} takes only {task.input_kind.removeprefix('cached ')}"
    ]


def describe_missing_weights(missing_weights: Sequence[str]) -> list[str]:
    if not missing_weights:
        return []
    return [f"the checkpoint lacks {format_names(missing_weights)}; outputs that read a missing parameter were omitted"]


def describe_ignored_inputs(input_names: Sequence[str]) -> list[str]:
    if not input_names:
        return []
    return [f"PEFT does not pass {' or '.join(input_names)} to the adapted model, so the export has no such input"]


def format_names(names: Sequence[str]) -> str:
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return ", ".join(names[:_MAX_LISTED_NAMES]) + (f" and {omitted_count} more weights" if omitted_count > 0 else "")

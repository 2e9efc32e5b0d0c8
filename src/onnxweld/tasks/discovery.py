"""Groups the components of a bundle into tasks."""

from collections.abc import Mapping

import onnx_ir as ir

from onnxweld.assets.model_assets import ModelAssets
from onnxweld.tasks.encoder_decoder import find_encoder_decoder
from onnxweld.tasks.single_model import SingleModelTask
from onnxweld.tasks.task import Task


def find_tasks(models: Mapping[str, ir.Model], assets: ModelAssets) -> list[Task]:
    """Return the one task that connects all `models` or, if there is none, a task for each."""
    task = find_encoder_decoder(models, assets)
    return [task] if task else make_separate_tasks(models, assets)


def make_separate_tasks(models: Mapping[str, ir.Model], assets: ModelAssets) -> list[Task]:
    return [SingleModelTask(name, model, assets) for name, model in models.items()]

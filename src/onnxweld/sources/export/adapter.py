"""Opens a PEFT adapter together with its base model. Importing this module does not import torch."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from onnxweld.assets.declared_task import get_class_task, get_declared_class_name, get_declared_task
from onnxweld.assets.model_assets import ModelAssets
from onnxweld.config.specs import SourceSpec
from onnxweld.errors import OnnxweldError
from onnxweld.sources.export.tasks import ExportTask, select_export_task
from onnxweld.sources.locate import Source, locate_source
from onnxweld.sources.selection import ADAPTER_CONFIG

# PEFT's task types do not distinguish text from images and audio.
_TEXT_TASK_BY_TYPE = {
    "CAUSAL_LM": "text-generation",
    "FEATURE_EXTRACTION": "feature-extraction",
    "QUESTION_ANS": "question-answering",
    "SEQ_CLS": "text-classification",
    "TOKEN_CLS": "token-classification",
}
_IMAGE_TASK_BY_TYPE = {"FEATURE_EXTRACTION": "image-feature-extraction", "SEQ_CLS": "image-classification"}
_AUDIO_TASK_BY_TYPE = {"SEQ_CLS": "audio-classification"}


@dataclass(frozen=True)
class Adapter:
    """A PEFT adapter, its base checkpoint, and the task that it was trained for."""

    assets: ModelAssets
    base_assets: ModelAssets
    task: ExportTask
    class_name: str | None  # the class that it was trained on, if that is declared


@contextmanager
def open_adapter(source: Source, spec: SourceSpec) -> Iterator[tuple[Source, Adapter]]:
    """Yield a temporary source with the adapted model's configuration and tokenizer, and the adapter.

    The adapter's files take precedence over the base model's. No weights are loaded.
    """
    assets = ModelAssets(source.root)
    adapter_config = assets.read_json(ADAPTER_CONFIG, required=True)
    if not all(find_spec(package) for package in ("torch", "transformers", "peft")):
        raise OnnxweldError("merging an adapter needs PyTorch, transformers and PEFT: pip install 'onnxweld[export]'")
    from onnxweld.sources.export.peft_model import build_adapted_config

    base_name = str(adapter_config.get("base_model_name_or_path") or "")
    try:
        base = locate_source(base_name, revision=adapter_config.get("revision"), skips_onnx=True)
    except OnnxweldError as error:
        raise OnnxweldError(f"the adapter's base model, which {ADAPTER_CONFIG} names, is missing: {error}") from error
    if base.is_adapter:
        raise OnnxweldError(f"the adapter's base model {base_name!r} is an adapter too: merge that one first")
    with tempfile.TemporaryDirectory(prefix="onnxweld-") as directory_name:
        directory = Path(directory_name)
        copies = {
            directory / path.relative_to(origin.root): path
            for origin in (base, source)
            for path in origin.companions
            if path.name != ADAPTER_CONFIG
        }
        for destination, path in copies.items():
            destination.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, destination)
        adapted_assets = ModelAssets(directory)
        adapter = _resolve_adapter(assets, ModelAssets(base.root), adapted_assets, spec.task)
        build_adapted_config(adapter, adapted_assets, spec.trust_remote_code).save_pretrained(directory)
        yield Source(directory, (), tuple(sorted(copies)), name=source.name, commit=source.commit), adapter


def _resolve_adapter(
    assets: ModelAssets, base_assets: ModelAssets, adapted_assets: ModelAssets, requested_task: str | None
) -> Adapter:
    """Determine the class and task of training from `auto_mapping`, `task_type` or the base model, in that order."""
    adapter_config = assets.read_json(ADAPTER_CONFIG)
    class_name = (adapter_config.get("auto_mapping") or {}).get("base_model_class")
    task_by_type = _TEXT_TASK_BY_TYPE
    if adapted_assets.audio_config:
        task_by_type = task_by_type | _AUDIO_TASK_BY_TYPE
    elif "num_channels" in adapted_assets.config:
        task_by_type = task_by_type | _IMAGE_TASK_BY_TYPE
    trained_task = task_by_type.get(str(adapter_config.get("task_type")))
    if class_name:
        trained_task = get_class_task(class_name, adapted_assets)
    # Features can be taken from below any head, so only then may the requested task differ from the trained one.
    if requested_task and not (
        trained_task and select_export_task(adapted_assets, requested_task).auto_class_name == "AutoModel"
    ):
        class_name = class_name if trained_task in (None, requested_task) else None
        trained_task = requested_task
    task = select_export_task(adapted_assets, trained_task or get_declared_task(adapted_assets))
    base_class_name = get_declared_class_name(base_assets)
    if not class_name and get_class_task(base_class_name, adapted_assets) == task.name:
        class_name = base_class_name  # such as T5EncoderModel, for which AutoModel would add a decoder
    return Adapter(assets, base_assets, task, class_name)

"""Turns a transformers checkpoint into an ONNX graph. Importing this package does not import torch."""

from importlib.util import find_spec

from onnxweld.assets.model_assets import ModelAssets
from onnxweld.config.specs import SourceSpec
from onnxweld.errors import OnnxweldError
from onnxweld.progress import Stage, report_stage
from onnxweld.sources.export.adapter import Adapter
from onnxweld.sources.export.result import ExportResult, ReferenceRun
from onnxweld.sources.export.tasks import TASKS, ExportTask, select_export_task

__all__ = [
    "TASKS",
    "ExportResult",
    "ExportTask",
    "ReferenceRun",
    "export_checkpoint",
    "get_file_names",
    "select_export_task",
]


def get_file_names(task: ExportTask, *, for_genai: bool) -> tuple[str, ...]:
    """Return the file name of each graph, as Optimum or, with `for_genai`, onnxruntime-genai expects it."""
    if not task.has_decoder:
        return ("model.onnx",)
    return ("encoder.onnx", "decoder.onnx") if for_genai else ("encoder_model.onnx", "decoder_model_merged.onnx")


def export_checkpoint(
    assets: ModelAssets, task: ExportTask, spec: SourceSpec, adapter: Adapter | None = None
) -> list[ExportResult]:
    """Export the model that `assets` describes in fp32, and check each graph against PyTorch.

    The results are in the order of `get_file_names`. The weights are read from `assets.directory` or, if `adapter` is
    set, from the adapter and its base model.
    """
    if not all(find_spec(package) for package in ("torch", "transformers", "onnxscript")):
        raise OnnxweldError("exporting a checkpoint needs PyTorch and transformers: pip install 'onnxweld[export]'")
    report_stage(Stage.LOAD_CHECKPOINT)
    from onnxweld.sources.export.parts import export_parts

    return export_parts(assets, task, spec, adapter)

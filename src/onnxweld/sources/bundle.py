"""A model as the user has it: its graphs, its assets and its declared task."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property

import onnx
import onnx_ir as ir

from onnxweld.assets.model_assets import ModelAssets
from onnxweld.config.options import Location
from onnxweld.config.specs import SourceSpec
from onnxweld.io.load import load_model
from onnxweld.progress import Stage, report_stage
from onnxweld.sources.export import ExportTask, ReferenceRun, export_checkpoint, get_file_names, select_export_task
from onnxweld.sources.export.adapter import Adapter, open_adapter
from onnxweld.sources.locate import Source, locate_source

type ModelLike = Location | onnx.ModelProto | ir.Model

_IN_MEMORY_NAME = "model.onnx"


@dataclass(frozen=True)
class Component:
    """One graph of a bundle. It is shared, so a caller that edits `model` must copy it first."""

    model: ir.Model
    pytorch_runs: Sequence[ReferenceRun] = ()  # if it was exported: the outputs of the source PyTorch model
    notes: tuple[str, ...] = ()  # notes on the export for the report, such as the dropped components


@dataclass(frozen=True)
class ModelBundle:
    """The components are loaded or exported on first use, so that a caller can validate its output paths before."""

    spec: SourceSpec
    assets: ModelAssets = field(default_factory=ModelAssets)
    source: Source | None = None  # None for a model in memory
    export_task: ExportTask | None = None  # None if the source is ONNX already
    in_memory_model: onnx.ModelProto | ir.Model | None = None
    adapter: Adapter | None = None

    @property
    def component_names(self) -> list[str]:
        """The path of each component's file, relative to the source directory."""
        if self.source is None:
            return [_IN_MEMORY_NAME]
        return [path.relative_to(self.source.root).as_posix() for path in self.source.models]

    @cached_property
    def components(self) -> Mapping[str, Component]:
        return dict(zip(self.component_names, self._load_components(), strict=True))

    @property
    def models(self) -> dict[str, ir.Model]:
        return {name: component.model for name, component in self.components.items()}

    def _load_components(self) -> list[Component]:
        if self.source is None:
            assert self.in_memory_model is not None
            return [Component(load_model(self.in_memory_model))]
        if self.export_task is None:
            return [Component(load_model(path)) for path in self.source.models]
        exports = export_checkpoint(self.assets, self.export_task, self.spec, self.adapter)
        return [Component(exported.model, exported.pytorch_runs, exported.notes) for exported in exports]


@contextmanager
def open_bundle(model: ModelLike, spec: SourceSpec) -> Iterator[ModelBundle]:
    """Open an ONNX model, a checkpoint or an adapter. The bundle's files stay readable until the block ends."""
    if isinstance(model, onnx.ModelProto | ir.Model):
        yield ModelBundle(spec, ModelAssets(None, spec.tokenizer), in_memory_model=model)
        return
    report_stage(Stage.READ)
    source = locate_source(os.fspath(model), revision=spec.revision)
    with ExitStack() as stack:
        adapter = None
        if source.is_adapter:
            report_stage(Stage.MERGE_ADAPTER)
            source, adapter = stack.enter_context(open_adapter(source, spec))
        assets = ModelAssets(source.root, spec.tokenizer)
        export_task = (
            None if source.models else select_export_task(assets, spec.task or (adapter.task.name if adapter else None))
        )
        if export_task:
            names = get_file_names(export_task, for_genai=spec.for_genai)
            source = replace(source, models=tuple(source.root / name for name in names))
        yield ModelBundle(spec, assets, source, export_task, adapter=adapter)

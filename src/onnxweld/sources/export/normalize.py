"""Normalizes the graphs of both exporters: equal axis names, and no details of the exporting machine."""

import onnx_ir as ir
from onnx_ir.passes import common

from onnxweld.sources.export.result import ReferenceRun


def normalize_graph(model: ir.Model, axes: dict[str, dict[int, str]], runs: list[ReferenceRun]) -> None:
    """Normalize `model` in place. `axes` names the inputs' dynamic axes; output axes are inferred from `runs`."""
    common.InlinePass()(model)
    common.RemoveUnusedNodesPass()(model)
    graph = model.graph
    for value in [value for value in graph.inputs if not value.uses()]:
        graph.inputs.remove(value)
    _clear_exporter_metadata(model)

    symbol_by_sizes: dict[tuple[int, ...], str] = {}
    for value in graph.inputs:
        name = str(value.name)
        observed_sizes = list(zip(*(run.feed[name].shape for run in runs), strict=True))
        value.shape = ir.Shape([axes[name].get(axis, axis_sizes[0]) for axis, axis_sizes in enumerate(observed_sizes)])
        symbol_by_sizes |= {observed_sizes[axis]: symbol for axis, symbol in axes[name].items()}
    for value in graph.outputs:
        observed_sizes = list(zip(*(run.outputs[str(value.name)].shape for run in runs), strict=True))
        value.shape = ir.Shape(
            [
                axis_sizes[0] if len(set(axis_sizes)) == 1 else symbol_by_sizes.get(axis_sizes)
                for axis_sizes in observed_sizes
            ]
        )


def _clear_exporter_metadata(model: ir.Model) -> None:
    """Remove stack traces and intermediate shapes, which use the exporter's symbols or the sample's sizes."""
    common.ClearMetadataAndDocStringPass()(model)
    model.metadata_props.clear()
    for value in (*model.graph.inputs, *model.graph.initializers.values()):
        value.metadata_props.clear()
    for node in model.graph.all_nodes():
        for value in node.outputs:
            value.metadata_props.clear()
            value.shape = None

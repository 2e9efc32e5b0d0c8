"""Wraps PyTorch's two exporters. Neither copies the weights: the graph's initializers are views of them."""

import contextlib
import io
from collections.abc import Callable
from dataclasses import dataclass
from unittest import mock

import onnx
import onnx_ir as ir
import torch

from onnxweld.io.weights import MIN_EXTERNAL_BYTES
from onnxweld.sources.export.offload import OffloadedWeights

OPSET = 18


@dataclass(frozen=True)
class ExportRequest:
    module: torch.nn.Module
    sample: dict[str, torch.Tensor]
    axes: dict[str, dict[int, str]]
    output_names: list[str]
    weights: OffloadedWeights


def export_with_torchscript(request: ExportRequest) -> ir.Model:
    """Export with the TorchScript tracer, which is fast but records only the branches that the sample takes."""
    buffer = io.BytesIO()
    infer_shapes = torch._C._jit_pass_onnx_graph_shape_type_inference

    def infer_shapes_without_weights(graph: object, weights: dict[str, torch.Tensor], opset: int) -> None:
        """Omit large weights, since the pass copies every weight and no shape depends on a large one."""
        infer_shapes(graph, {name: x for name, x in weights.items() if x.nbytes < MIN_EXTERNAL_BYTES}, opset)

    with (
        mock.patch.object(torch._C, "_jit_onnx_log", create=True),  # a failure prints the full graph from C++
        mock.patch.object(torch._C, "_jit_pass_onnx_graph_shape_type_inference", infer_shapes_without_weights),
    ):
        torch.onnx.export(
            request.module,
            tuple(request.sample.values()),
            buffer,
            input_names=list(request.sample),
            output_names=request.output_names,
            dynamic_axes=request.axes,
            opset_version=OPSET,
            dynamo=False,
            export_params=False,  # weights become inputs: nothing is serialized, and there is no 2 GB limit
            do_constant_folding=False,  # it would store a tied weight a second time, transposed
        )
    model = ir.from_proto(onnx.load_from_string(buffer.getvalue()))
    weights = request.module.state_dict()
    for value in list(model.graph.inputs):
        if value.name not in request.sample:
            model.graph.inputs.remove(value)
            value.const_value = request.weights.get_tensor(weights[value.name], value.name)
            model.graph.register_initializer(value)
    return model


def export_with_dynamo(request: ExportRequest) -> ir.Model:
    """Export with `torch.export` and symbolic sizes, which is several times slower but supports more operators."""
    with contextlib.redirect_stderr(io.StringIO()):  # a failure prints the partial graph
        model: ir.Model = torch.onnx.export(
            request.module,
            tuple(request.sample.values()),
            input_names=list(request.sample),
            output_names=request.output_names,
            dynamic_shapes=(tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in request.axes.values()),),
            opset_version=OPSET,
            dynamo=True,
            optimize=False,
            verbose=False,
        ).model
    for value in model.graph.initializers.values():
        if value.const_value is not None and isinstance(value.const_value.raw, torch.Tensor):
            value.const_value = request.weights.get_tensor(value.const_value.raw, value.name)
    return model


# Fastest first: TorchScript exports SmolLM2-135M ten times as fast as torch.export.
EXPORTERS: dict[str, Callable[[ExportRequest], ir.Model]] = {
    "TorchScript": export_with_torchscript,
    "torch.export": export_with_dynamo,
}
"""The exporters, in the order in which they are tried."""

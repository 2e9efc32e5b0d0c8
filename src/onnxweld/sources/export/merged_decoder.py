"""Merges the first-step and later-step graphs of a decoder into one graph, as Optimum does."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from onnxweld.graph.tensor_names import PAST_PREFIX
from onnxweld.sources.export.result import ExportResult, ReferenceRun

SWITCH_INPUT = "use_cache_branch"


def merge_decoders(decode: ExportResult, prefill: ExportResult) -> ExportResult:
    """Join both graphs in an If. `decode` returns an empty cross-attention cache, since the caller has it."""
    decode_graph, prefill_graph = decode.model.graph, prefill.model.graph
    declared_inputs = {value.name: value for value in (*prefill_graph.inputs, *decode_graph.inputs)}
    inputs = {name: ir.Value(name=name, type=value.type, shape=value.shape) for name, value in declared_inputs.items()}
    switch = ir.val(SWITCH_INPUT, ir.DataType.BOOL, [1])
    outputs = [
        ir.Value(name=value.name, type=value.type, shape=_get_declared_shape(value)) for value in prefill_graph.outputs
    ]
    decode_outputs = {value.name: value for value in decode_graph.outputs}
    decode_graph.outputs.clear()
    decode_graph.outputs.extend(
        decode_outputs.get(value.name) or _emit_empty_cache(value, decode_graph) for value in outputs
    )
    weights: dict[object, ir.Value] = {}
    for name, branch in (("later_steps", decode_graph), ("first_step", prefill_graph)):
        _hoist_inputs_and_weights(branch, name, inputs, weights)
    node = ir.node(
        "If", [switch], {"then_branch": decode_graph, "else_branch": prefill_graph}, outputs=outputs, name=SWITCH_INPUT
    )
    graph = ir.Graph(
        [*inputs.values(), switch],
        outputs,
        nodes=[node],
        initializers=list(weights.values()),
        opset_imports={**decode_graph.opset_imports, **prefill_graph.opset_imports},
        name="decoder",
    )
    model = ir.Model(graph, ir_version=max(decode.model.ir_version, prefill.model.ir_version))
    common.NameFixPass()(model)
    runs = [(run, True) for run in decode.pytorch_runs] + [(run, False) for run in prefill.pytorch_runs]
    return ExportResult(model, [_complete_merged_feed(run, graph, has_past) for run, has_past in runs])


def _get_declared_shape(output: ir.Value) -> ir.Shape | None:
    """Return the shape of `output`, with the axis names from which Optimum computes its size."""
    if output.shape is None or output.name == "logits":
        return output.shape
    total_length = "past_decoder_sequence_length + decoder_sequence_length"
    length = "encoder_sequence_length_out" if ".encoder." in str(output.name) else total_length
    return ir.Shape([*output.shape[:2], length, output.shape[3]])


def _emit_empty_cache(template: ir.Value, graph: ir.Graph) -> ir.Value:
    assert template.shape is not None
    empty = np.zeros([0, *(size if isinstance(size, int) else 1 for size in template.shape[1:])], np.float32)
    graph.append(
        node := ir.node("Constant", [], {"value": ir.tensor(empty)}, outputs=[ir.val(template.name, template.dtype)])
    )
    return node.outputs[0]


def _hoist_inputs_and_weights(
    branch: ir.Graph, name: str, inputs: dict[str | None, ir.Value], weights: dict[object, ir.Value]
) -> None:
    """Make `branch` read its inputs and weights from the outer graph, and deduplicate them in `weights`.

    Weights are views of PyTorch's, so equal ones have one address. Offloaded weights are matched by name.
    """
    branch.name = name
    for value in list(branch.inputs):
        value.replace_all_uses_with(inputs[value.name])
        branch.inputs.remove(value)
    for value in list(branch.initializers.values()):
        assert value.const_value is not None
        del branch.initializers[str(value.name)]
        key: object = value.name
        if not isinstance(value.const_value, ir.LazyTensor):
            array = value.const_value.numpy()
            key = array.ctypes.data, array.shape, array.strides, array.dtype
        if key in weights:
            value.replace_all_uses_with(weights[key])
        else:
            is_taken = any(other.name == value.name for other in weights.values())
            value.name = f"{name}/{value.name}" if is_taken else value.name
            weights[key] = value
    for node in branch.all_nodes():
        node.name = f"{name}/{node.name}"
        for value in node.outputs:
            value.name, value.shape = value.name and f"{name}/{value.name}", None


def _complete_merged_feed(run: ReferenceRun, graph: ir.Graph, has_past: bool) -> ReferenceRun:
    """Add the switch to the feed of `run`, and placeholders for the inputs that only the other branch reads."""
    feed, batch = run.feed | {SWITCH_INPUT: np.array([has_past])}, len(run.feed["input_ids"])
    for value in graph.inputs:
        if value.name not in feed and value.shape is not None:
            dynamic_size = 0 if str(value.name).startswith(PAST_PREFIX) else 1
            sizes = [size if isinstance(size, int) else dynamic_size for size in value.shape[1:]]
            feed[str(value.name)] = np.zeros([batch, *sizes], np.float32)
    return ReferenceRun(feed, run.outputs)

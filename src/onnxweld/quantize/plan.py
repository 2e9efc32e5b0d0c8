"""Applies a plan, which assigns a scheme to each layer group, to the graph."""

from collections.abc import Callable, Mapping

import onnx_ir as ir

from onnxweld.quantize.calibration import Candidates
from onnxweld.quantize.folding import fold_smoothing_factors
from onnxweld.quantize.layers import LayerGroup, WeightMatrix
from onnxweld.quantize.schemes import Scheme
from onnxweld.quantize.weighted import find_weight_consumers
from onnxweld.quantize.weighted.storage import WeightStorage
from onnxweld.rewrite.builder import Builder

Plan = Mapping[LayerGroup, Scheme]
SWITCH_INPUT_NAME = "onnxweld_switches"


def apply_plan(builder: Builder, candidates: Candidates, plan: Plan) -> ir.Model:
    """Quantize the model of `builder` in place according to `plan`, and return it."""
    storage = _replace_consumers(builder, candidates, plan, lambda layer, node, quantized_output: quantized_output)
    for smoothed_value in storage.smoothed_values:
        fold_smoothing_factors(smoothed_value, builder)
    builder.sort_and_remove_dead_values()
    return builder.model


def apply_switchable_plan(builder: Builder, candidates: Candidates, plan: Plan) -> ir.Model:
    """Apply `plan` under an added input, `SWITCH_INPUT_NAME`, whose 0 or 1 per group enables its quantization."""
    switches = ir.val(SWITCH_INPUT_NAME, ir.DataType.FLOAT, [len(plan)])
    builder.model.graph.inputs.append(switches)
    group_indices = {layer: index for index, group in enumerate(plan) for layer in group}

    def blend_outputs(layer: WeightMatrix, node: ir.Node, quantized_output: ir.Value) -> ir.Value:
        exact_output = ir.val(builder.make_unique_name("exact"))
        builder.insert_node(ir.Node(node.domain, node.op_type, node.inputs, node.attributes, outputs=[exact_output]))
        switch = builder.op(
            "Cast", builder.op("Gather", switches, group_indices[layer]), to=int(layer.weight_tensor.dtype)
        )
        error = builder.op("Sub", quantized_output, exact_output)
        return builder.op("Add", exact_output, builder.op("Mul", error, switch))

    _replace_consumers(builder, candidates, plan, blend_outputs)
    builder.sort_and_remove_dead_values()
    return builder.model


def _replace_consumers(
    builder: Builder,
    candidates: Candidates,
    plan: Plan,
    select_output: Callable[[WeightMatrix, ir.Node, ir.Value], ir.Value],
) -> WeightStorage:
    """Replace the output of each weight consumer in `plan` with `select_output(layer, node, quantized_output)`."""
    selected = {
        layer: candidates[group][scheme] for group, scheme in plan.items() if scheme.is_quantized for layer in group
    }
    storage = WeightStorage(builder)
    builder.snapshot_nodes()
    for consumer in find_weight_consumers(builder.model):
        node, layer = consumer.node, consumer.layer
        if layer in selected and consumer.operator.supports_scheme(selected[layer].scheme, layer, builder.target):
            builder.set_insertion_point(node)
            quantized_output = consumer.operator.emit_quantized(node, layer, selected[layer], storage)
            builder.replace_value(node.outputs[0], select_output(layer, node, quantized_output))
            builder.remove_unused_nodes([node])
    builder.remove_unused_nodes(list(builder.model.graph.all_nodes()))
    return storage

"""Runs a model to observe its intermediate values, including those in If branches."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from onnxweld.execute.partitions import iter_partition_outputs
from onnxweld.graph.nodes import Array, Feed, get_inputs, get_op_name, iter_subgraphs
from onnxweld.inputs.synthetic import Scenario
from onnxweld.quantize.context import QuantContext
from onnxweld.quantize.observers import Observer
from onnxweld.rewrite.builder import Builder

_FLOAT = ir.TensorType(ir.DataType.FLOAT)


def observe_values(
    context: QuantContext, observers: Collection[Observer], feeds: Sequence[Feed]
) -> Iterator[dict[Observer, Array]]:
    """Yield the values of `observers` for each of `feeds`, as flat float32 arrays.

    A value in a branch that is not taken is empty, and one in a loop is omitted. A model that is run in partitions
    yields the observers of one partition at a time.
    """
    builder = context.create_builder()
    graph, parent_nodes = builder.model.graph, builder.model_inference.get_subgraph_parents()
    outputs, pending = {}, defaultdict(list)
    for observer in observers:
        pending[observer.value_name].append(observer)
    for node in builder.snapshot_nodes():
        for value in (*get_inputs(node), *node.outputs):
            for observer in pending.pop(str(value.name), ()) if _can_lift(value.graph, parent_nodes) else ():
                builder.set_insertion_point(value.graph[-1] if value.graph in parent_nodes else None)
                observed = observer.reducer(value, builder) if observer.reducer else value
                flat = builder.op("Reshape", builder.op("Cast", observed, to=int(ir.DataType.FLOAT)), [-1])
                outputs[observer] = _lift_to_main_graph(flat, parent_nodes, builder)
    if not outputs:
        return
    output_names = {observer: str(value.name) for observer, value in outputs.items()}
    if not context.task.is_autoregressive:
        graph.outputs.clear()
    graph.outputs.extend(outputs.values())
    builder.sort_and_remove_dead_values()
    common.RemoveUnusedNodesPass()(builder.model)
    model = context.lower(builder.model)
    if context.is_large:
        for _, _, partition_outputs in iter_partition_outputs(
            model, [Scenario("", [feed]) for feed in feeds], optimize=True
        ):
            yield {
                observer: partition_outputs[output]
                for observer, output in output_names.items()
                if output in partition_outputs
            }
        return
    with context.task.with_candidate(model).open() as runner:
        for observations in runner.run(feeds, output_names.values()):
            steps = [observed.outputs for observed in observations]
            yield {
                observer: np.concatenate([np.zeros(0, np.float32), *(step[output] for step in steps if output in step)])
                for observer, output in output_names.items()
            }


def _can_lift(graph: ir.Graph | None, parent_nodes: dict[ir.Graph, ir.Node]) -> bool:
    return graph not in parent_nodes or (
        get_op_name(parent_nodes[graph]) == "If" and _can_lift(parent_nodes[graph].graph, parent_nodes)
    )


def _lift_to_main_graph(value: ir.Value, parent_nodes: dict[ir.Graph, ir.Node], builder: Builder) -> ir.Value:
    """Return `value` as an output of the If nodes that enclose it."""
    value.type = _FLOAT
    while value.graph in parent_nodes:
        if_node = parent_nodes[value.graph]
        for branch in iter_subgraphs(if_node):
            if branch is value.graph:
                branch.outputs.append(value)
            else:
                empty_value = ir.val(builder.make_unique_name("empty"), type=_FLOAT)
                branch.append(
                    ir.node("Constant", [], {"value": ir.tensor(np.zeros(0, np.float32))}, outputs=[empty_value])
                )
                branch.outputs.append(empty_value)
        if_node.resize_outputs(len(if_node.outputs) + 1)
        value = if_node.outputs[-1]
        value.name, value.type = builder.make_unique_name("observed"), _FLOAT
    return value

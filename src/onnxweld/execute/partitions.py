"""Runs a model that exceeds host memory in partitions of a few layers. Each is loaded once for all scenarios."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from onnxweld.analysis.inference import Inference
from onnxweld.execute.randomness import make_deterministic
from onnxweld.graph.nodes import get_all_inputs, get_constant_tensor, get_input, get_op_name
from onnxweld.inputs.synthetic import Scenario
from onnxweld.io.load import copy_model
from onnxweld.io.save import compute_model_size
from onnxweld.progress import report_steps
from onnxweld.runtime.session import Session, fits_in_memory
from onnxweld.transforms.canonicalize.prepare import flatten_model

MAX_PARTITION_BYTES = 1 << 30
Outputs = dict[str, Any]


def exceeds_host_memory(model: ir.Model) -> bool:
    """Return whether `model` is too large to run in a single session within the memory limit."""
    return not fits_in_memory(compute_model_size(model))


def iter_partition_outputs(
    model: ir.Model,
    scenarios: Sequence[Scenario],
    output_names: Collection[str] | None = None,
    *,
    optimize: bool,
    provider: str = "cpu",
) -> Iterator[tuple[int, int, Outputs]]:
    """Yield a scenario index, a step index, and those of `output_names` that one partition computes for that step."""
    model = copy_model(make_deterministic(model))
    flatten_model(model)
    carried = {name: output for scenario in scenarios for name, output in scenario.carried.items()}
    partitions, inference = _partition_graph(model.graph, carried), Inference.from_model(model)
    last_use = {
        value.name: partition_index
        for partition_index, nodes in enumerate(partitions)
        for node in nodes
        for value in get_all_inputs(node)
    }
    result_names = {value.name for value in model.graph.outputs if output_names is None or value.name in output_names}
    live_values = [[dict(feed) for feed in scenario.feeds] for scenario in scenarios]
    for partition_index, nodes in enumerate(partitions):
        live_names = {name for name, use_index in last_use.items() if use_index > partition_index}
        partition = _build_partition_model(nodes, {*live_names, *result_names, *carried.values()}, model, inference)
        with Session(partition, optimize=optimize, provider=provider) as session:
            for scenario_index, scenario in enumerate(scenarios):
                step_outputs: Outputs = {}
                for step_index, values in enumerate(live_values[scenario_index]):
                    for name, output in scenario.carried.items():
                        if output in step_outputs:
                            values[name] = step_outputs[output]
                    step_outputs = session.run(
                        {str(value.name): values[str(value.name)] for value in partition.graph.inputs}
                    )
                    live_values[scenario_index][step_index] = {
                        name: value for name, value in (values | step_outputs).items() if name in live_names
                    }
                    results = {name: value for name, value in step_outputs.items() if name in result_names}
                    yield scenario_index, step_index, results
        report_steps(partition_index + 1, len(partitions))


def run_partitioned(
    model: ir.Model,
    scenarios: Sequence[Scenario],
    output_names: Collection[str] | None = None,
    *,
    optimize: bool,
    provider: str = "cpu",
) -> list[list[Outputs]]:
    """Run `model` in partitions, and return the outputs of each step of each scenario."""
    results: list[list[Outputs]] = [[{} for _ in scenario.feeds] for scenario in scenarios]
    for scenario_index, step_index, outputs in iter_partition_outputs(
        model, scenarios, output_names, optimize=optimize, provider=provider
    ):
        results[scenario_index][step_index] |= outputs
    return results


def _partition_graph(graph: ir.Graph, carried: Mapping[str, str]) -> list[list[ir.Node]]:
    """Split `graph` by weight size. A `carried` input and its update share a partition, which runs every step."""
    partitions: list[list[ir.Node]] = [[]]
    partition_bytes, required_outputs, produced_names = 0, set[str | None](), set[str | None]()
    for node in _sort_nodes(graph):
        weight_bytes = sum(weight.nbytes for weight in map(get_constant_tensor, get_all_inputs(node)) if weight)
        if (
            partition_bytes
            and partition_bytes + weight_bytes > MAX_PARTITION_BYTES
            and required_outputs <= produced_names
        ):
            partitions.append([])
            partition_bytes = 0
        partitions[-1].append(node)
        partition_bytes += weight_bytes
        required_outputs.update(carried[str(value.name)] for value in get_all_inputs(node) if value.name in carried)
        produced_names.update(value.name for value in node.outputs)
    return partitions


def _sort_nodes(graph: ir.Graph) -> list[ir.Node]:
    """Return the nodes of `graph` with each output Identity after its producer. Exporters may emit them last."""
    positions = {node: index for index, node in enumerate(graph)}
    for node in graph:
        if (
            get_op_name(node) == "Identity"
            and node.outputs[0].is_graph_output()
            and (source := get_input(node).producer())
        ):
            positions[node] = positions[source]
    return sorted(graph, key=positions.__getitem__)


def _build_partition_model(
    nodes: Sequence[ir.Node], output_names: Collection[str | None], full_model: ir.Model, inference: Inference
) -> ir.Model:
    """Build a model from copies of `nodes`. Value names are preserved, since subgraphs reference values by name."""
    graph = ir.Graph([], [], nodes=[], name="stage", opset_imports=dict(full_model.opset_imports))
    copies: dict[ir.Value, ir.Value] = {}
    for node in nodes:
        for value in get_all_inputs(node):
            if value.graph is not full_model.graph or value in copies:
                continue
            if value.const_value is None:
                info = inference.get_value_info(value)
                copies[value] = ir.val(value.name, info.dtype, None if info.shape is None else [None] * len(info.shape))
                graph.inputs.append(copies[value])
            else:
                copies[value] = ir.val(value.name, const_value=value.const_value)
                graph.register_initializer(copies[value])
        copies |= {value: ir.Value(name=value.name, type=value.type, shape=value.shape) for value in node.outputs}
        inputs, outputs = [item and copies[item] for item in node.inputs], [copies[item] for item in node.outputs]
        graph.append(ir.Node(node.domain, node.op_type, inputs, node.attributes.values(), outputs=outputs))
        graph.outputs.extend(item for item in outputs if item.name in output_names)
    return ir.Model(graph, ir_version=full_model.ir_version)

"""Selects corresponding regions of a model before and after optimization, for drawing.

A rewrite preserves the name of the value that it replaces, so names in both graphs mark corresponding positions.
"""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import onnx_ir as ir

from onnxweld.graph.nodes import find_ancestors, get_all_inputs, iter_subgraphs
from onnxweld.io.load import copy_model
from onnxweld.transforms.canonicalize.prepare import flatten_model

MAX_FULL_GRAPH_NODES = 40  # a graph up to this size is drawn completely
WINDOW_NODE_COUNT = 20  # for a larger graph without repeated attention
MAX_ATTENTIONS_PER_LAYER = 3
MAX_CANDIDATE_ATTENTIONS = 10

# A caption, the nodes that precede the region, and the nodes up to its end.
_Region = tuple[str, Collection[ir.Node], Collection[ir.Node]]


@dataclass(frozen=True)
class Excerpt:
    """The nodes of one region before and after optimization."""

    caption: str
    before: list[ir.Node]
    after: list[ir.Node]


def choose_excerpt(before: ir.Model, after: ir.Model) -> Excerpt:
    """Select a representative region, preferably one transformer layer, of the models `before` and `after`."""
    before = copy_model(before)
    flatten_model(before)
    optimized_graph = max(after.graphs(), key=lambda graph: (len(_list_attention_nodes(graph)), len(graph)))
    names = _get_output_names(optimized_graph)
    original_graph = max(
        before.graphs(), key=lambda graph: (len(names & _get_output_names(graph)), graph.name == optimized_graph.name)
    )
    common_names = names & _get_output_names(original_graph)
    caption, start, end = _select_region(optimized_graph)
    if optimized_graph is not after.graph:
        caption += f", in the sub-graph {optimized_graph.name!r}"
    start_names, end_names = _get_output_names(start) & common_names, _get_output_names(end) & common_names
    region_nodes = _find_nodes_between(optimized_graph, start_names, end_names)
    if region_nodes and (any(map(find_attention_node, region_nodes)) or not _list_attention_nodes(optimized_graph)):
        return Excerpt(caption, _find_nodes_between(original_graph, start_names, end_names), region_nodes)
    # With packed tokens no value name is preserved, so each graph's region is selected independently.
    return Excerpt(
        caption,
        _get_region_nodes(original_graph, _select_region(original_graph)),
        _get_region_nodes(optimized_graph, (caption, start, end)),
    )


def _get_region_nodes(graph: ir.Graph, region: _Region) -> list[ir.Node]:
    _, start, end = region
    selected_nodes = set(end) - set(start)
    return [node for node in graph if node in selected_nodes]


def _select_region(graph: ir.Graph) -> _Region:
    nodes, attentions = list(graph), _list_attention_nodes(graph)
    if len(attentions) > 1 and (layer := _find_layer_region(nodes, attentions)):
        return layer
    if len(nodes) <= MAX_FULL_GRAPH_NODES:
        return "The complete graph", [], nodes
    start_index = (
        max(0, nodes.index(attentions[0]) - WINDOW_NODE_COUNT // 2)
        if attentions
        else (len(nodes) - WINDOW_NODE_COUNT) // 2
    )
    location = "around the Softmax or attention" if attentions else "from the middle of the graph"
    return f"A region {location}", nodes[:start_index], nodes[: start_index + WINDOW_NODE_COUNT]


def _find_layer_region(nodes: list[ir.Node], attentions: list[ir.Node]) -> _Region | None:
    """Return the region of one layer or attention block, or None if `attentions` do not form a sequence."""
    starts = [_find_preceding_nodes(node, nodes) for node in attentions[:MAX_CANDIDATE_ATTENTIONS]]
    ends = starts if len(attentions) > MAX_CANDIDATE_ATTENTIONS else [*starts, set(nodes)]
    period = _find_layer_period(starts)
    step, name = (period, "Layer") if period else (1, "Attention block")
    # The first layer is tried last, since it also contains shared subgraphs such as the mask.
    for first_index in [*range(step, len(ends) - step, step), 0]:
        start, end = starts[first_index], ends[first_index + step]
        # Where an encoder and a decoder share a graph, adjacent attentions in the file may be independent.
        if (end - start).intersection(attentions) == set(attentions[first_index : first_index + step]):
            return f"{name} {first_index // step + 1} of {len(attentions) // step}", start, end
    return None


def _find_preceding_nodes(attention: ir.Node, nodes: list[ir.Node]) -> set[ir.Node]:
    """Return the ancestors of `attention`, excluding those that only it depends on, such as its projections."""
    descendants = {attention}
    for node in nodes:
        if not descendants.isdisjoint(node.predecessors()):
            descendants.add(node)
    main_path = set(
        find_ancestors(value for node in descendants for value in node.outputs)
    )  # excludes branches to cache outputs
    ancestors, block = find_ancestors(get_all_inputs(attention)), {attention}
    for node in reversed(ancestors):
        if block >= main_path.intersection(node.successors()):
            block.add(node)
    return set(ancestors) - block


def _find_layer_period(starts: list[set[ir.Node]]) -> int | None:
    """Return the attention count per layer if the graph is periodic: 2 if self- and cross-attention alternate."""
    blocks = [Counter(node.op_type for node in starts[i + 1] - starts[i]) for i in range(1, len(starts) - 1)]
    periods = range(1, min(MAX_ATTENTIONS_PER_LAYER + 1, len(blocks)))
    return next((period for period in periods if blocks[period:] == blocks[:-period]), None)


def _find_nodes_between(
    graph: ir.Graph, start_names: Collection[str | None], end_names: Collection[str | None]
) -> list[ir.Node]:
    def find_dependencies(names: Collection[str | None]) -> set[ir.Node]:
        return set(find_ancestors(value for node in graph for value in node.outputs if value.name in names))

    selected_nodes = find_dependencies(end_names) - find_dependencies(start_names)
    return [node for node in graph if node in selected_nodes]


def find_attention_node(node: ir.Node) -> ir.Node | None:
    """Return `node` if it is an attention, or the attention that it wraps in a Loop or If, or None."""
    nested_nodes = [nested_node for body in iter_subgraphs(node) for nested_node in body.all_nodes()]
    candidates = [
        nested_node for nested_node in (node, *nested_nodes) if nested_node.op_type.endswith(("Softmax", "Attention"))
    ]
    contains_layers = any(nested_node.op_type.endswith("Normalization") for nested_node in nested_nodes)
    return candidates[0] if candidates and not contains_layers else None


def _list_attention_nodes(graph: ir.Graph) -> list[ir.Node]:
    return list(filter(find_attention_node, graph))


def _get_output_names(nodes: Iterable[ir.Node]) -> set[str | None]:
    return {value.name for node in nodes for value in node.outputs if value.name}

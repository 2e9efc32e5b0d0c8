"""Converts an excerpt to boxes and curves, colored by the kernel that replaced each node."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

import onnx_ir as ir

from onnxweld.graph.nodes import (
    describe_node,
    find_ancestors,
    get_all_inputs,
    get_constant_tensor,
    get_inputs,
    iter_subgraphs,
)
from onnxweld.report.page.excerpt import Excerpt, find_attention_node
from onnxweld.report.page.layout import BOX_HEIGHT, Point, compute_layout

MAX_DRAWN_NODES = 250
MAX_LABEL_LENGTH = 32  # characters
MAX_PORT_LABEL_LENGTH = 16
CHARACTER_WIDTH = 6.7  # of the page's monospaced font
MIN_WEIGHT_SIZE = 64  # elements

# Keywords are matched against the operator type. A group takes the first category that one of its kernels has.
_KEYWORDS_BY_CATEGORY = {
    "attention": ("Attention", "Softmax"),
    "rotary": ("Rotary",),
    "norm": ("Normalization",),
    "activation": ("Gelu", "Relu", "Sigmoid", "Swish"),
    "weights": ("MatMul", "Gemm", "Conv", "MoE"),
}


@dataclass(frozen=True)
class Box:
    """A drawn node, or a port for values that enter or leave the excerpt."""

    text: str
    note: str
    title: str
    category: str
    group: int | None  # equal in both drawings for nodes that compute the same value
    is_custom: bool = False  # from a non-standard domain, as the fused kernels are

    @property
    def width(self) -> float:
        return round(len(f"{self.text} {self.note}".strip()) * CHARACTER_WIDTH + 14)


@dataclass(frozen=True)
class Drawing:
    """The geometry of one side of an excerpt."""

    node_count: int
    omitted_count: int
    width: float
    height: float
    boxes: list[tuple[Box, Point]]
    curves: list[str]  # as SVG paths


@dataclass(frozen=True)
class _Group:
    """The nodes of both graphs that compute the same value."""

    index: int
    category: str


def draw_excerpt(excerpt: Excerpt) -> tuple[Drawing, Drawing]:
    """Return the drawings of `excerpt` before and after optimization."""
    groups = _group_matching_nodes(excerpt)
    return _draw_nodes(excerpt.before, groups), _draw_nodes(excerpt.after, groups)


def _group_matching_nodes(excerpt: Excerpt) -> dict[ir.Node, _Group]:
    """Group the nodes of both graphs by the common value that they compute."""
    groups: dict[ir.Node, _Group] = {}
    original_values = {value.name: value for node in excerpt.before for value in node.outputs if value.name}
    drawn_nodes = {*excerpt.before, *excerpt.after}

    def find_ungrouped_ancestors(roots: list[ir.Value]) -> list[ir.Node]:
        return find_ancestors(roots, lambda value: value.producer() not in drawn_nodes or value.producer() in groups)

    for index, node in enumerate(excerpt.after):
        if node.outputs[0].name in original_values:
            kernels = find_ungrouped_ancestors([node.outputs[0]])
            results = [
                original_values[value.name]
                for kernel in kernels
                for value in kernel.outputs
                if value.name in original_values
            ]
            categories = set(map(get_node_category, kernels))
            group = _Group(
                index, next((category for category in _KEYWORDS_BY_CATEGORY if category in categories), "plain")
            )
            groups |= dict.fromkeys(kernels + find_ungrouped_ancestors(results), group)
    return groups


def get_node_category(node: ir.Node) -> str | None:
    """Return the color category of `node` according to its operator type, or None if it has none."""
    node = find_attention_node(node) or node
    category = next(
        (
            category
            for category, keywords in _KEYWORDS_BY_CATEGORY.items()
            if any(keyword in node.op_type for keyword in keywords)
        ),
        None,
    )
    return None if category == "weights" and not _format_weight_shape(node) else category


def _draw_nodes(all_nodes: list[ir.Node], groups: Mapping[ir.Node, _Group]) -> Drawing:
    nodes = all_nodes[:MAX_DRAWN_NODES]
    enclosed_nodes = {
        *nodes,
        *(nested_node for node in nodes for body in iter_subgraphs(node) for nested_node in body.all_nodes()),
    }
    operands = dict.fromkeys(value for node in nodes for value in _get_variable_operands(node))
    # Inputs with the same consumers share a port, as do the outputs of one node.
    input_ports = defaultdict(list)
    for value in operands:
        if value.producer() not in enclosed_nodes:
            input_ports[frozenset(enclosed_nodes.intersection(value.consumers()))].append(value)
    escaping_values = (
        [value for value in node.outputs if value.is_graph_output() or set(value.consumers()) - enclosed_nodes]
        for node in nodes
    )
    output_ports = list(filter(None, escaping_values))

    boxes = [
        *map(_make_port_box, input_ports.values()),
        *(_make_node_box(node, groups.get(node)) for node in nodes),
        *map(_make_port_box, output_ports),
    ]
    outputs_by_box = [*input_ports.values(), *(node.outputs for node in nodes)]
    box_by_value = {value: index for index, values in enumerate(outputs_by_box) for value in values}
    inputs_by_box = enumerate([*map(_get_variable_operands, nodes), *output_ports], len(input_ports))
    edges = {(box_by_value[value], index) for index, values in inputs_by_box for value in values}
    layout = compute_layout([box.width for box in boxes], sorted(edges))
    positioned_boxes = list(zip(boxes, layout.centers, strict=True))
    curves = list(map(_format_svg_path, layout.routes))
    return Drawing(len(all_nodes), len(all_nodes) - len(nodes), layout.width, layout.height, positioned_boxes, curves)


def _get_variable_operands(node: ir.Node) -> list[ir.Value]:
    """Return the non-constant values that `node` reads from its graph or from an enclosing graph."""
    subgraphs = {graph for body in iter_subgraphs(node) for graph in (body, *body.subgraphs())}
    return [
        value for value in get_all_inputs(node) if get_constant_tensor(value) is None and value.graph not in subgraphs
    ]


def _format_weight_shape(node: ir.Node) -> str:
    constants = [constant for value in get_inputs(node) if (constant := get_constant_tensor(value)) is not None]
    matrices = [constant for constant in constants if len(constant.shape) > 1 and constant.size >= MIN_WEIGHT_SIZE]
    return "\N{MULTIPLICATION SIGN}".join(map(str, matrices[0].shape)) if matrices else ""


def _make_node_box(node: ir.Node, group: _Group | None) -> Box:
    group_category = group.category if group and group.category != "weights" else "plain"
    category, index = get_node_category(node) or group_category, group.index if group else None
    shown_node = find_attention_node(node) or node
    note = (
        _format_weight_shape(node)
        if shown_node is node
        else f"in {'an' if node.op_type == 'If' else 'a'} {node.op_type}"
    )
    return Box(
        shown_node.op_type[:MAX_LABEL_LENGTH],
        note,
        describe_node(node),
        category,
        index,
        is_custom=bool(shown_node.domain),
    )


def _make_port_box(values: list[ir.Value]) -> Box:
    names = [value.name or "" for value in values]
    text = names[0] if len(names[0]) <= MAX_PORT_LABEL_LENGTH else "…" + names[0][1 - MAX_PORT_LABEL_LENGTH :]
    return Box(text, f"+{len(names) - 1}" * (len(names) > 1), "\n".join(names), "port", None)


def _format_svg_path(route: list[Point]) -> str:
    """Format `route` as an SVG path that is vertical within each row and a cubic curve between rows."""
    half_height = BOX_HEIGHT / 2
    commands = [f"M{route[0][0]} {route[0][1]}"]
    for (x0, y0), (x1, y1) in pairwise(route):
        middle = (y0 + y1) / 2
        if x0 != x1:
            commands.append(f"V{y0 + half_height}C{x0} {middle} {x1} {middle} {x1} {y1 - half_height}")
    return "".join(commands) + f"V{route[-1][1] - half_height}"

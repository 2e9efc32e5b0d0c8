"""Restricts per-token computation to the live tokens.

The selected tokens have shape [selected, 1, ...], so that every operator keeps its axes and attributes.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial, reduce

import onnx_ir as ir

from onnxweld.analysis.shape_rules import get_slice_ranges
from onnxweld.graph.interpreter import RESHAPE_OPS
from onnxweld.graph.nodes import describe_node, get_attributes, get_input, get_op_name, get_sole_consumer
from onnxweld.graph.refusal import RefusalError
from onnxweld.ops import PACKED_MHA, ROTARY, SDPA, get_operands, require_operand
from onnxweld.rewrite.builder import Builder
from onnxweld.rewrite.events import AssumptionMade, Event, PaddingSkipped
from onnxweld.rewrite.rule import Patch, rule
from onnxweld.transforms.lift.masks import emit_key_mask
from onnxweld.transforms.prune.liveness import (
    ALL_TOKENS,
    MATMUL_OPS,
    Liveness,
    LiveTokens,
    get_selected_position,
    get_token_operands,
)
from onnxweld.transforms.prune.packing import Packing, uses_relative_positions
from onnxweld.transforms.prune.ragged import RaggedPacking
from onnxweld.transforms.sdpa import Sdpa

LOOP_SEQUENCE_OPSET = 13  # the first opset whose Loop can carry a sequence
SKIP_PADDING_RULE = "skip-padding"


@rule("unread-positions", None)
def drop_unread_positions(_: ir.Node, builder: Builder) -> Patch | None:
    """Compute nodes for one token per row only, where no other token of their output is read."""
    inference = builder.inference
    prunable = {node: live for node, live in Liveness(builder).nodes.items() if live.mask is None}
    if not any(get_op_name(node) in MATMUL_OPS for node in prunable):
        return None
    selected: dict[ir.Value, ir.Value] = {}

    def select_tokens(live: LiveTokens, value: ir.Value) -> ir.Value:
        if value in selected:
            return selected[value]
        rows, _, *inner_shape = inference.get_shape(value)
        if isinstance(live.position, int):
            expanded = builder.expand_to(value, [rows, live.grid[1], *inner_shape])
            return builder.op("Gather", expanded, [live.position], axis=1)
        return builder.op("GatherND", builder.expand_to(value, [*live.grid, *inner_shape]), live.position, batch_dims=1)

    replacements = {}
    for node in list(builder.graph):
        if live := prunable.get(node):
            selected.update(zip(node.outputs, _reemit_node(node, builder, partial(select_tokens, live)), strict=True))
        elif node.inputs and node.inputs[0] in selected and get_selected_position(node, inference) is not None:
            selected_token = builder.expand_to(
                selected[get_input(node)],
                [inference.get_shape(get_input(node))[0], 1, *inference.get_shape(get_input(node))[2:]],
            )
            replacements[node.outputs[0]] = builder.reshape(selected_token, inference.get_shape(node.outputs[0]))
    return Patch(replacements)


@rule("unread-positions", "Slice")
def slice_tokens_first(node: ir.Node, builder: Builder) -> ir.Value | None:
    """Move a Slice along the token axis in front of the per-token node that produces its input."""
    inference, source_node = builder.inference, get_input(node).producer()
    if (
        source_node is None
        or len(source_node.outputs) > 1
        or get_op_name(source_node) in (*RESHAPE_OPS, "Expand", "Gather", ROTARY)
    ):
        return None
    if not get_sole_consumer(get_input(node)) or get_slice_ranges(node, inference).keys() != {1}:
        return None
    match get_token_operands(source_node, inference):
        case [tensor] if inference.get_shape(tensor)[:2] == inference.get_shape(get_input(node))[:2]:
            return _reemit_node(
                source_node, builder, lambda full_tensor: builder.op("Slice", full_tensor, *node.inputs[1:])
            )[0]
    return None


@rule(SKIP_PADDING_RULE, None)
def skip_padding(last_node: ir.Node, builder: Builder) -> Patch | None:
    """Pack the unpadded tokens for each group of nodes whose outputs are not read at padded positions."""
    if not builder.target.skips_padding or builder.opset < LOOP_SEQUENCE_OPSET:
        return None
    liveness = Liveness(builder)
    replacements: dict[ir.Value, ir.Value] = {}
    events: list[Event] = [
        PaddingSkipped(),
        *map(AssumptionMade, sorted(liveness.assumptions, key=lambda assumption: assumption.text)),
    ]
    for nodes, live, token_mask in _find_packable_groups(liveness):
        if builder.target.has_capability(PACKED_MHA):
            packing: Packing = RaggedPacking(live, token_mask, builder)
        else:
            attentions = (Sdpa.from_node(node, builder.inference) for node in nodes if get_op_name(node) == SDPA)
            packing = Packing(
                live, token_mask, builder, preserve_positions=any(map(uses_relative_positions, attentions))
            )
        replacements |= _pack_nodes(nodes, packing, liveness, events)
    if not replacements:
        raise _explain_refusal(liveness, last_node)
    return Patch(replacements, events=events)


def can_skip_padding(builder: Builder) -> bool:
    """Return whether `skip_padding` would find a group to pack, without changing the model."""
    if not builder.target.skips_padding or SKIP_PADDING_RULE in builder.spec.disabled_rules:
        return False
    builder.snapshot_nodes()
    builder.set_insertion_point(None)
    builder.inference.begin()
    try:
        return any(_find_packable_groups(Liveness(builder)))
    finally:
        builder.remove_unused_nodes()
        builder.inference.roll_back()


def _find_packable_groups(liveness: Liveness) -> Iterator[tuple[list[ir.Node], LiveTokens, ir.Value]]:
    """Yield for each mask: the nodes that need only its tokens, their live tokens, and the boolean mask.

    Packing is profitable for entire layers, not for the last key and value projections alone.
    """
    groups: dict[Hashable, list[ir.Node]] = defaultdict(list)
    for node, live in reversed(liveness.nodes.items()):
        if live.mask:
            groups[live.grid, live.mask].append(node)
    for nodes in groups.values():
        live = reduce(LiveTokens.__or__, (liveness.nodes[node] for node in nodes))
        attentions = (Sdpa.from_node(node, liveness.inference) for node in nodes if get_op_name(node) == SDPA)
        masked = [sdpa for sdpa in attentions if liveness.get_key_mask(sdpa) == live.mask]
        if live.mask and masked and any(get_op_name(node) in MATMUL_OPS for node in nodes):
            batch, tokens = live.grid
            key_mask = next((sdpa.key_mask for sdpa in masked if sdpa.one_key_per_query), None)
            yield nodes, live, key_mask or emit_key_mask(live.mask, batch, tokens, liveness.builder)


def _explain_refusal(liveness: Liveness, last_node: ir.Node) -> RefusalError:
    """Return a refusal that names the node which prevents skipping padding."""
    attentions = [node for node in liveness.builder.graph if get_op_name(node) == SDPA]
    if not attentions:
        return RefusalError(last_node, "attention in the main graph that is recognized", "none")
    for node in reversed(liveness.builder.graph):
        is_live = any(liveness.values.get(value, ALL_TOKENS).mask for value in node.outputs)
        inputs = get_token_operands(node, liveness.inference) if is_live and node in liveness.nodes else []
        full_consumers = (
            consumer for x in inputs if x.producer() and liveness.values[x] == ALL_TOKENS for consumer in x.consumers()
        )
        candidates = [node] if is_live else []
        for blocking_node in (*candidates, *full_consumers):
            if blocking_node not in liveness.nodes and get_op_name(blocking_node) != "Shape":
                return RefusalError(
                    blocking_node,
                    "operators that treat each token by itself, batch first",
                    describe_node(blocking_node),
                )
    return RefusalError(last_node, "outputs that are read at real tokens only", "one that is read at every token")


def _pack_nodes(
    nodes: Sequence[ir.Node], packing: Packing, liveness: Liveness, events: list[Event]
) -> dict[ir.Value, ir.Value]:
    """Re-emit `nodes` on packed tokens, and return replacements for the outputs that other nodes consume."""
    builder, inference = liveness.builder, liveness.inference
    packed: dict[ir.Value, ir.Value] = {}

    @cache
    def get_packed(value: ir.Value) -> ir.Value:
        return packed.get(value) or packing.pack(value)

    consumers = {value: set(value.consumers()) for node in nodes for value in node.outputs}
    reemitted = set()
    for node in nodes:
        if get_op_name(node) != SDPA:
            packed.update(zip(node.outputs, _reemit_node(node, builder, get_packed), strict=True))
        elif liveness.get_key_mask(sdpa := Sdpa.from_node(node, inference)) == liveness.nodes[
            node
        ].mask and packing.supports_attention(sdpa):
            result = packing.emit_attention(node, get_packed)
            packed[node.outputs[0]] = result.context
            events += result.events
        else:
            continue  # it stays on the padded grid: its inputs are unpacked and its output is packed again
        reemitted.add(node)
    used_outside = [
        old for old in packed if consumers[old] - reemitted and inference.get_shape(old)[:2] == packing.grid
    ]
    return {old: packing.unpack(packed[old]) for old in used_outside}


def _reemit_node(node: ir.Node, builder: Builder, select_tokens: Callable[[ir.Value], ir.Value]) -> Sequence[ir.Value]:
    """Emit `node` again, with `select_tokens` applied to each of its per-token inputs."""
    inference = builder.inference
    if get_op_name(node) == "Expand":
        return [select_tokens(get_input(node))]
    if get_op_name(node) in RESHAPE_OPS:
        tensor = select_tokens(get_input(node))
        return [builder.reshape(tensor, [*inference.get_shape(tensor)[:2], *inference.get_shape(node.outputs[0])[2:]])]
    if get_op_name(node) == SDPA:
        sdpa = Sdpa.from_node(node, inference)
        query = builder.expand_to(select_tokens(sdpa.query), [sdpa.grid[0], 1, sdpa.heads * sdpa.head_size])
        return replace(sdpa, query=query, one_key_per_query=False).emit(builder)
    if get_op_name(node) == ROTARY:
        positions = builder.squeeze(select_tokens(builder.unsqueeze(_emit_token_positions(node, builder), 2)), 2)
        tensor = select_tokens(get_input(node))
        tensor = builder.expand_to(tensor, [*inference.get_shape(positions), inference.get_shape(tensor)[2]])
        return builder.emit_kernel(
            ROTARY, get_operands(node) | {"x": tensor, "positions": positions}, **get_attributes(node)
        )
    token_inputs = get_token_operands(node, inference)
    inputs = [
        select_tokens(tensor) if tensor is not None and tensor in token_inputs else tensor for tensor in node.inputs
    ]
    outputs = builder.emit_multi_output(get_op_name(node), len(node.outputs), *inputs, **get_attributes(node))
    for old, new in zip(node.outputs, outputs, strict=True):
        new.name = old.name and new.name  # an omitted optional output stays omitted
    return outputs


def _emit_token_positions(rotation: ir.Node, builder: Builder) -> ir.Value:
    """Emit one position per token for `rotation`, whose operand may hold only the start position."""
    positions, grid = require_operand(rotation, "positions"), builder.inference.get_shape(get_input(rotation))[:2]
    if builder.inference.get_rank(positions) < 2:
        positions = builder.op("Add", positions, builder.op("Range", 0, builder.emit_size(grid[1]), 1))
    return builder.expand(positions, grid)

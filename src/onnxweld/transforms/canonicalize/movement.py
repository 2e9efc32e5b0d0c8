"""Simplifies chains of reshapes and transposes, and merges Gathers and Slices into a Split."""

import onnx_ir as ir

from onnxweld.algebra.dims import Dim
from onnxweld.algebra.layout import TransposeStep
from onnxweld.analysis.views import HEADS_FIRST, REARRANGEMENT_OPS, match_selection, trace_view
from onnxweld.graph.nodes import (
    get_attribute,
    get_attributes,
    get_constant_tensor,
    get_input,
    get_inputs,
    get_op_name,
    get_producer,
    get_sole_consumer,
)
from onnxweld.graph.refusal import RefusalError
from onnxweld.ops import ACTIVATION_OPS, SDPA, STANDARD_ROTARY, get_operands
from onnxweld.rewrite.builder import Builder
from onnxweld.rewrite.rule import Patch, rule


@rule("movement", REARRANGEMENT_OPS - {"Identity"})
def collapse_movement(node: ir.Node, builder: Builder) -> ir.Value | None:
    """Replace a chain of reshapes and transposes by one with fewer transposes or fewer nodes."""
    result, inference = node.outputs[0], builder.inference
    if inference.get_content(result) is not None:
        return None
    full_view = trace_view(
        result, inference, predicate=lambda value: get_producer(value, *REARRANGEMENT_OPS) is not None
    )
    if full_view.chain and not builder.plan_view_steps(full_view):
        return full_view.source
    if builder.opset < 14 and sum(not inference.shape_env.is_at_most(1, size) for size in full_view.shape) > 1:
        return None  # without `allowzero`, a Reshape cannot express two sizes that may be 0
    removable_nodes: list[ir.Node] = []
    value = result
    while len(removable_nodes) < len(full_view.chain) and (value is result or get_sole_consumer(value)):
        removable_nodes.append(step := value.producer() or node)
        value = get_input(step)
    transpose_count = sum(get_op_name(step) == "Transpose" for step in removable_nodes)
    for view in (full_view, trace_view(result, inference, predicate=lambda value: value.producer() in removable_nodes)):
        steps = builder.plan_view_steps(view)
        if view.chain and (sum(isinstance(step, TransposeStep) for step in steps), len(steps)) < (
            transpose_count,
            len(removable_nodes),
        ):
            return builder.emit_view(view)
    return None


@rule("movement", "Transpose")
def cancel_transposes_around(node: ir.Node, builder: Builder) -> ir.Value | None:
    """Cancel inverse Transposes around an activation. The runtime does so for standard operators, not contrib ones."""
    activation = get_producer(get_input(node), "Gelu", *ACTIVATION_OPS)
    input_transpose = (
        activation and len(get_inputs(activation)) == 1 and get_producer(get_input(activation), "Transpose")
    )
    if not activation or not input_transpose or not get_sole_consumer(get_input(node)):
        return None
    input_permutation, output_permutation = (list(get_attribute(step, "perm", ())) for step in (input_transpose, node))
    if (
        not input_permutation
        or len(input_permutation) != len(output_permutation)
        or [input_permutation[axis] for axis in output_permutation] != sorted(input_permutation)
    ):
        return None
    return builder.op(get_op_name(activation), get_input(input_transpose), **get_attributes(activation))


@rule("shape-arithmetic", "Reshape")
def fold_reshape_target(node: ir.Node, builder: Builder) -> ir.Value | None:
    """Replace a computed Reshape target by a constant where possible, so that its shape arithmetic becomes dead."""
    # The shape of a ConcatFromSequence output may be known only from the target.
    if get_input(node, 1).producer() is None or get_producer(get_input(node), "ConcatFromSequence"):
        return None
    reshaped = builder.reshape(get_input(node), builder.inference.get_shape(node.outputs[0]))
    reshape = reshaped.producer()
    return (
        reshaped
        if reshaped is get_input(node) or (reshape is not None and get_input(reshape, 1).producer() is None)
        else None
    )


@rule("movement", "Concat")
def concatenate_before_transposing(node: ir.Node, builder: Builder) -> ir.Value | None:
    """Rewrite Transpose(Concat(Transpose(cache), x)) to concatenate in the layout of the cache."""
    input_transpose = get_producer(get_input(node), "Transpose")
    if input_transpose is None or len(node.inputs) != 2 or not get_sole_consumer(get_input(node)):
        return None
    permutation = list(get_attribute(input_transpose, "perm", ()))
    inverse = sorted(range(len(permutation)), key=permutation.__getitem__)
    output_transposes = (consumer for consumer in node.outputs[0].consumers() if get_op_name(consumer) == "Transpose")
    if not permutation or not any(
        list(get_attribute(consumer, "perm", ())) == inverse for consumer in output_transposes
    ):
        return None
    parts = [get_input(input_transpose), builder.transpose(get_input(node, 1), inverse)]
    return builder.transpose(builder.concat(parts, permutation[get_attribute(node, "axis")]), permutation)


@rule("movement", "RotaryEmbedding")
def rotate_before_transposing(node: ir.Node, builder: Builder) -> ir.Value | None:
    """Apply RotaryEmbedding in the [batch, tokens, heads * size] layout, so that the surrounding Transposes cancel."""
    transpose = get_producer(get_input(node), "Transpose")
    if transpose is None or tuple(get_attribute(transpose, "perm", ())) != HEADS_FIRST:
        return None
    x = get_input(transpose)
    heads, shape = builder.inference.get_static_size(x, 2), builder.inference.get_shape(x)
    flat = builder.reshape(x, [*shape[:2], heads * shape[3]])
    [rotated] = builder.emit_kernel(
        STANDARD_ROTARY, get_operands(node) | {"x": flat}, **get_attributes(node) | {"num_heads": heads}
    )
    return builder.transpose(builder.reshape(rotated, shape), HEADS_FIRST)


@rule("movement", "Expand")
def expand_before_projecting(node: ir.Node, builder: Builder) -> Patch | ir.Value | None:
    """Move the batch Expand of the queries, keys and values in front of their projection, where it runs once."""
    inference, projection = builder.inference, get_input(node).producer()
    if (
        projection is None
        or inference.get_rank(get_input(node)) != 3
        or not _is_only_expanded(projection, inference.get_shape(node.outputs[0])[0], builder)
    ):
        return None
    dynamic_inputs = [x for x in get_inputs(projection) if get_constant_tensor(x) is None]
    if len(dynamic_inputs) != 1 or inference.get_rank(dynamic_inputs[0]) != 3 or not _is_row_wise(projection, builder):
        return None
    if not _reaches_attention(node.outputs[0]):
        return None
    expanded = builder.expand(
        dynamic_inputs[0], [inference.get_shape(node.outputs[0])[0], *inference.get_shape(dynamic_inputs[0])[1:]]
    )
    inputs = [expanded if x is dynamic_inputs[0] else x for x in projection.inputs]
    outputs = builder.emit_multi_output(
        get_op_name(projection), len(projection.outputs), *inputs, **get_attributes(projection)
    )
    return Patch(
        {
            consumer.outputs[0]: new
            for old, new in zip(projection.outputs, outputs, strict=True)
            for consumer in old.consumers()
        }
    )


def _is_only_expanded(node: ir.Node, batch: Dim, builder: Builder) -> bool:
    """Return whether every consumer of the outputs of `node` only expands the first axis to `batch`."""
    shape = builder.inference.get_shape
    return not any(value.is_graph_output() for value in node.outputs) and all(
        get_op_name(consumer) == "Expand"
        and consumer.graph is node.graph
        and shape(consumer.outputs[0]) == (batch, *shape(value)[1:])
        for value in node.outputs
        for consumer in value.consumers()
    )


def _is_row_wise(node: ir.Node, builder: Builder) -> bool:
    if get_op_name(node) == "Split":
        return get_attribute(node, "axis", 0) in (2, -1)
    constant_ranks = [builder.inference.get_rank(x) for x in get_inputs(node) if get_constant_tensor(x) is not None]
    return (get_op_name(node), constant_ranks) in (("Add", [1]), ("MatMul", [2]))


def _reaches_attention(value: ir.Value, depth: int = 4) -> bool:
    return depth > 0 and any(
        get_op_name(node) == SDPA or _reaches_attention(node.outputs[0], depth - 1) for node in value.consumers()[:3]
    )


@rule("split", "Gather Slice")
def merge_selections_into_split(node: ir.Node, builder: Builder) -> Patch | None:
    """Merge Gathers and Slices that tile one axis of a tensor into a Split."""
    inference, source = builder.inference, get_input(node)
    node_range = match_selection(node.outputs[0], inference)
    if node_range is None or node_range[1] != 0 or inference.get_content(source) is not None:
        return None
    axis = node_range[0]
    outputs_by_range: dict[tuple[int, int], list[ir.Value]] = {}
    for consumer in source.consumers():
        if (
            get_op_name(consumer) in ("Gather", "Slice")
            and consumer.graph is node.graph
            and get_input(consumer) is source
        ):
            try:
                axis_range = match_selection(consumer.outputs[0], inference)
            except RefusalError:
                continue
            if axis_range is not None and axis_range[0] == axis and axis_range[1] < axis_range[2]:
                outputs_by_range.setdefault(axis_range[1:], []).append(consumer.outputs[0])
    tilings: dict[int, list[tuple[int, int]]] = {0: []}  # the longest tiling that ends at each index
    for start, stop in sorted(outputs_by_range):
        if start in tilings:
            tilings[stop] = max(tilings.get(stop, []), [*tilings[start], (start, stop)], key=len)
    ranges = tilings.get(inference.get_static_size(source, axis), [])
    if len(ranges) < 2:
        return None
    parts = builder.split(source, axis, [stop - start for start, stop in ranges])
    return Patch(
        {
            value: part if inference.get_rank(value) == inference.get_rank(source) else builder.squeeze(part, axis)
            for axis_range, part in zip(ranges, parts, strict=True)
            for value in outputs_by_range[axis_range]
        }
    )

"""Canonicalizes the TensorFlow, JAX and slice-assignment idioms for Where, Softmax, projections and Concat."""

import math
from collections.abc import Iterator

import onnx_ir as ir

from onnxweld.algebra.dims import Dim
from onnxweld.analysis.elements import Elements
from onnxweld.analysis.views import strip_reshapes
from onnxweld.graph.nodes import (
    BOOL,
    get_attribute,
    get_constant_tensor,
    get_input,
    get_input_permutations,
    get_inputs,
    get_op_name,
    get_producer,
    get_scalar,
    get_sole_consumer,
)
from onnxweld.rewrite.builder import Builder
from onnxweld.rewrite.rule import rule

_POINTWISE = ("Add", "Div", "Mul", "Sub", "Where")
_MAX_DEPTH = 8


@rule("spellings", "Add")
def convert_blend_to_where(node: ir.Node, builder: Builder) -> ir.Value | None:
    """Convert `Cast(mask) * x + Cast(Not(mask)) * fill` to `Where(mask, x, fill)`."""
    for value_term, fill_term in get_input_permutations(node):
        for condition, x in _match_masked_product(value_term, builder):
            for opposite, fill in _match_masked_product(fill_term, builder):
                is_negation = any(
                    operand is other
                    for negation, other in ((opposite, condition), (condition, opposite))
                    for operand in _get_negated_operands(negation)
                )
                if is_negation and (fill_value := get_scalar(fill)) is not None and math.isfinite(fill_value):
                    return builder.op("Where", condition, x, fill)
    return None


def _match_masked_product(value: ir.Value, builder: Builder) -> Iterator[tuple[ir.Value, ir.Value]]:
    """Yield each (condition, x) for which `value` is `Cast(condition) * x`."""
    product = get_producer(value, "Mul")
    for mask, x in get_input_permutations(product) if product else ():
        if (cast := get_producer(mask, "Cast")) and builder.inference.get_dtype(get_input(cast)) == BOOL:
            yield get_input(cast), x


def _get_negated_operands(condition: ir.Value) -> list[ir.Value]:
    return get_inputs(node) if (node := get_producer(condition, "Not")) else []


@rule("spellings", "Softmax")
def move_softmax_to_last_axis(node: ir.Node, builder: Builder) -> ir.Value | None:
    """Transpose scores of shape [keys, queries], so that Softmax runs on the last axis."""
    inference, rank = builder.inference, builder.inference.get_rank(get_input(node))
    if (
        builder.opset < 13
        or rank < 3
        or get_attribute(node, "axis", -1) % rank != rank - 2
        or not _is_attention_scores(get_input(node))
    ):
        return None

    def swap_last_axes(x: ir.Value) -> ir.Value:
        if get_scalar(x) is not None:
            return x
        x = builder.unsqueeze(x, 0) if inference.get_rank(x) == 1 else x
        return builder.transpose(
            x, [*range(inference.get_rank(x) - 2), inference.get_rank(x) - 1, inference.get_rank(x) - 2]
        )

    def rebuild_transposed(x: ir.Value) -> ir.Value:
        source_node = x.producer()
        if source_node is None or not _is_attention_scores(x):
            return swap_last_axes(x)
        if get_op_name(source_node) == "MatMul":
            return builder.op(
                "MatMul", swap_last_axes(get_input(source_node, 1)), swap_last_axes(get_input(source_node))
            )
        return builder.op(get_op_name(source_node), *map(rebuild_transposed, get_inputs(source_node)))

    result = swap_last_axes(builder.op("Softmax", rebuild_transposed(get_input(node)), axis=-1))
    return result if inference.get_shape(result) == inference.get_shape(node.outputs[0]) else None


def _is_attention_scores(value: ir.Value, depth: int = _MAX_DEPTH) -> bool:
    node = value.producer() if depth and get_sole_consumer(value) else None
    if node is not None and get_op_name(node) == "MatMul":
        return not any(map(get_constant_tensor, get_inputs(node)))
    return (
        node is not None
        and get_op_name(node) in _POINTWISE
        and any(_is_attention_scores(x, depth - 1) for x in get_inputs(node))
    )


@rule("spellings", "Reshape")
def project_before_flattening(node: ir.Node, builder: Builder) -> ir.Value | None:
    """Apply a MatMul with constant weights to [batch, tokens, width] rather than to its flattened form."""
    inference, matmul = builder.inference, get_producer(get_input(node), "MatMul")
    input_reshape = matmul and get_producer(get_input(matmul), "Reshape")
    if (
        not matmul
        or not input_reshape
        or not get_sole_consumer(get_input(node))
        or not get_constant_tensor(get_input(matmul, 1))
    ):
        return None
    input_shape, flat_shape, output_shape = map(
        inference.get_shape, (get_input(input_reshape), get_input(matmul), node.outputs[0])
    )
    if len(input_shape) != 3 or len(flat_shape) == 3 or inference.get_rank(get_input(matmul, 1)) != 2:
        return None
    if input_shape[-1] != flat_shape[-1] or input_shape[:2] != output_shape[:2]:
        return None
    return builder.reshape(builder.op("MatMul", get_input(input_reshape), get_input(matmul, 1)), output_shape)


@rule("spellings", "Add")
def add_bias_before_splitting(node: ir.Node, builder: Builder) -> ir.Value | None:
    """Move a bias of shape [heads, size] in front of the Reshape that splits a projection into heads."""
    inference = builder.inference
    for heads, bias in get_input_permutations(node):
        reshape = get_producer(heads, "Reshape") if get_constant_tensor(bias) and get_sole_consumer(heads) else None
        if reshape is None or not get_producer(get_input(reshape), "MatMul") or inference.get_rank(bias) < 2:
            continue
        flat_shape, shape, bias_shape = (
            inference.get_shape(get_input(reshape)),
            inference.get_shape(heads),
            inference.get_shape(bias),
        )
        if (
            len(shape) == len(flat_shape) + 1
            and shape[:-2] == flat_shape[:-1]
            and bias_shape == (1, 1, *shape[-2:])[-len(bias_shape) :]
        ):
            return builder.reshape(builder.op("Add", get_input(reshape), builder.reshape(bias, flat_shape[-1:])), shape)
    return None


@rule("spellings", "ScatterND")
def convert_scatters_to_concat(node: ir.Node, builder: Builder) -> ir.Value | None:
    """Convert a chain of ScatterND nodes whose consecutive slices cover one axis to a Concat."""
    inference, shape = builder.inference, builder.inference.get_shape(node.outputs[0])
    previous_scatter = get_producer(get_input(node), "ScatterND")
    axes = [
        axis for axis, (a, b) in enumerate(zip(shape, inference.get_shape(get_input(node, 2)), strict=False)) if a != b
    ]
    if previous_scatter is None or len(axes) != 1 or inference.get_rank(get_input(node, 2)) != len(shape):
        return None
    [axis], parts = axes, list[ir.Value]()
    scatter: ir.Node | None = node
    stop = shape[axis]
    while stop != 0:
        if scatter is None or not _writes_slice_ending_at(scatter, axis, stop, builder):
            return None
        parts.insert(0, get_input(scatter, 2))
        stop, scatter = stop - inference.get_shape(parts[0])[axis], get_producer(get_input(scatter), "ScatterND")
    transposes = list(filter(None, (get_producer(part, "Transpose") for part in parts)))
    permutations = {tuple(get_attribute(transpose, "perm", ())) for transpose in transposes}
    if (
        len(transposes) < len(parts)
        or len(permutations) > 1
        or len(permutation := permutations.pop()) != inference.get_rank(parts[0])
    ):
        return builder.concat(parts, axis)
    return builder.transpose(
        builder.concat([get_input(transpose) for transpose in transposes], permutation[axis]), permutation
    )


def _writes_slice_ending_at(scatter: ir.Node, axis: int, stop: Dim, builder: Builder) -> bool:
    """Return whether `scatter` writes a slice of `axis` that ends at `stop` and spans all other axes."""
    inference, elements, (data, indices, updates) = (
        builder.inference,
        Elements.get_shared(builder.inference),
        get_inputs(scatter),
    )
    data_shape, update_shape, index_depth = (
        inference.get_shape(data),
        inference.get_shape(updates),
        inference.get_static_size(indices, -1),
    )
    if (
        get_attribute(scatter, "reduction", "none") != "none"
        or not axis < index_depth == inference.get_rank(indices) - 1
    ):
        return False
    index_variables = elements.make_index_variables(update_shape[:index_depth])
    return update_shape == (*data_shape[:axis], update_shape[axis], *data_shape[axis + 1 :]) and all(
        elements.get_element(indices, (*index_variables, n))
        == index_variables[n] + (stop - update_shape[axis] if n == axis else 0)
        for n in range(index_depth)
    )


@rule("spellings", "Concat")
def group_rotated_halves(node: ir.Node, builder: Builder) -> ir.Value | None:
    """Concatenate the two rotated halves after unrotated channels separately, so that the rotation has one output."""
    *unrotated, first_half, second_half = get_inputs(node) if len(node.inputs) > 2 else [get_input(node)] * 2
    halves = [get_producer(first_half, "Sub"), get_producer(second_half, "Add")]
    if not unrotated or not all(half and all(get_producer(x, "Mul") for x in get_inputs(half)) for half in halves):
        return None
    return builder.concat(
        [*unrotated, builder.concat([first_half, second_half], get_attribute(node, "axis"))],
        get_attribute(node, "axis"),
    )


@rule("spellings", "Gather GatherND")
def convert_to_batched_gather(node: ir.Node, builder: Builder) -> ir.Value | None:
    """Convert `x[arange(batch), positions]` to GatherND with batch_dims=1, the form that pruning matches."""
    inference, x = builder.inference, strip_reshapes(get_input(node))
    if (
        builder.opset < 13
        or get_attribute(node, "axis", 0)
        or get_attribute(node, "batch_dims", 0)
        or get_constant_tensor(x)
        or inference.get_rank(x) != 3
    ):
        return None
    (batch, tokens, width), elements = inference.get_shape(x), Elements.get_shared(inference)
    row = elements.make_index_variables((batch,))[0]
    if get_op_name(node) == "GatherND":
        pairs = get_producer(get_input(node, 1), "Concat")
        if (
            x is not get_input(node)
            or not pairs
            or [inference.get_shape(y)[1:] for y in get_inputs(pairs)] != [(1,), (1,)]
        ):
            return None
        is_by_row = (
            inference.get_shape(get_input(pairs))[0] == batch
            and elements.get_element(get_input(pairs), (row, 0)) == row
        )
        positions = get_input(pairs, 1) if is_by_row and inference.get_shape(get_input(node, 1))[1] == 2 else None
    else:
        offsets = (
            get_producer(get_input(node, 1), "Add")
            if inference.get_shape(get_input(node)) == (batch * tokens, width)
            else None
        )
        # After flattening, an out-of-range position would select another row. An ArgMax is always in range.
        candidates = (
            candidate
            for candidate, row_offsets in (get_input_permutations(offsets) if offsets else ())
            if (argmax := get_producer(candidate, "ArgMax"))
            and inference.get_shape(row_offsets) == (batch,)
            and inference.get_rank(candidate) == 1
            and elements.get_element(row_offsets, (row,)) == row * tokens
            and inference.shape_env.assume_at_most(
                inference.get_shape(get_input(argmax))[get_attribute(argmax, "axis", 0)], tokens
            )
            and inference.shape_env.assume_equal(inference.get_shape(candidate)[0], batch)
        )
        positions = next(candidates, None)
    if positions is None:
        return None
    return builder.squeeze(builder.op("GatherND", x, builder.reshape(positions, [batch, 1, 1]), batch_dims=1), 1)

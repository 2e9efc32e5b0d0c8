"""Fused normalization kernels, alone and with the preceding residual or embedding sum."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxweld.algebra.dims import divide_exactly
from onnxweld.analysis.elements import Elements
from onnxweld.analysis.views import strip_reshapes
from onnxweld.graph.nodes import (
    get_attribute,
    get_attributes,
    get_constant_tensor,
    get_input,
    get_input_permutations,
    get_inputs,
    get_op_name,
    get_producer,
    get_scalar,
    get_sole_consumer,
)
from onnxweld.ops import (
    EMBED_NORM,
    LAYER_NORM,
    NORM_OPS,
    QUICK_GELU,
    RMS_NORM,
    SIMPLIFIED_NORM,
    SKIP_LAYER_NORM,
    SKIP_RMS_NORM,
    Feature,
    get_definition_by_name,
)
from onnxweld.ops.layers import HEAD_NORM
from onnxweld.rewrite.builder import Builder
from onnxweld.rewrite.rule import Patch, Region, rule
from onnxweld.transforms.recognize.norm import Norm, read_norm, recognize_norm, split_private_bias


def _emit_parameters(norm: Norm, builder: Builder) -> dict[str, ir.Value | None]:
    width, dtype = builder.inference.get_static_size(norm.x, -1), builder.inference.get_dtype(norm.x)
    gain = (
        builder.emit_typed_constant(np.ones(width), dtype)
        if norm.gain is None
        else builder.reshape_to_vector(norm.gain)
    )
    return {"gain": gain, "shift": norm.shift and builder.reshape_to_vector(norm.shift)}


def lower_norm(norm: Norm, builder: Builder) -> ir.Value | None:
    """Emit `norm` as one kernel, or return None if the target has none."""
    for kernel in (LAYER_NORM,) if norm.is_centered else (SIMPLIFIED_NORM, RMS_NORM):
        if builder.target.supports_kernel(kernel, builder.inference.get_dtype(norm.x)):
            return builder.emit_kernel(
                kernel, {"x": norm.x, **_emit_parameters(norm, builder)}, axis=-1, epsilon=norm.epsilon
            )[0]
    return None


@rule("norm", "ReduceMean")
def fuse_norm(node: ir.Node, builder: Builder) -> Patch | None:
    norm = recognize_norm(node, builder.inference)
    fused = norm and lower_norm(norm, builder)
    return Patch({norm.result: fused}, Region([norm.x])) if norm and fused else None


@rule("norm", "Add")
def preserve_fp64_epsilon(node: ir.Node, builder: Builder) -> ir.Value | None:
    """Replace the Add of an fp64 epsilon by a Sum, since the runtime's norm fusion would round epsilon to fp32."""
    epsilon = next((constant_value for x in get_inputs(node) if (constant_value := get_scalar(x)) is not None), None)
    if (
        epsilon is None
        or builder.inference.get_dtype(node.outputs[0]) != ir.DataType.DOUBLE
        or float(np.float32(epsilon)) == epsilon
    ):
        return None
    return (
        builder.op("Sum", *get_inputs(node))
        if any(get_op_name(consumer) == "Sqrt" for consumer in node.outputs[0].consumers())
        else None
    )


@rule("movement", NORM_OPS)
def move_norm_before_transpose(node: ir.Node, builder: Builder) -> ir.Value | None:
    """Move a Transpose behind the norm, where it cancels the Transpose that lifting attention adds."""
    norm, transpose = read_norm(node, builder.inference), get_producer(get_input(node), "Transpose")
    if norm is None or transpose is None or not get_sole_consumer(norm.x):
        return None
    order = get_attribute(transpose, "perm", [0, 0])
    fused = lower_norm(replace(norm, x=get_input(transpose)), builder) if order[-1] == len(order) - 1 else None
    return fused and builder.transpose(fused, order)


@rule("head-norm", NORM_OPS)
def normalize_heads_in_place(node: ir.Node, builder: Builder) -> Patch | None:
    """Apply a per-head RMSNorm, and its gate if there is one, to all heads without reshaping."""
    inference, norm = builder.inference, read_norm(node, builder.inference)
    if norm is None or norm.is_centered or norm.gain is None or builder.target.converts_to_fp16:
        return None
    flat, head_size, gain = (
        strip_reshapes(norm.x),
        inference.get_static_size(norm.x, -1),
        builder.reshape_to_vector(norm.gain),
    )
    heads = divide_exactly(inference.get_shape(flat)[-1], head_size)
    if not isinstance(heads, int) or not builder.target.supports_kernel(HEAD_NORM, inference.get_dtype(flat)):
        return None
    if heads == 1:
        return None
    [fused] = builder.emit_kernel(HEAD_NORM, {"x": flat, "gain": gain}, epsilon=norm.epsilon, num_branches=heads)
    replacements = {norm.result: builder.reshape(fused, inference.get_shape(norm.result))}
    # GatedRMSNorm would fuse the gate too, but on the CPU it is 40 times slower than the separate operators.
    product = get_sole_consumer(norm.result, "Mul")
    for _, gate in get_input_permutations(product) if product else ():
        activation = get_producer(gate, "Sigmoid", QUICK_GELU) if get_sole_consumer(gate) else None
        if product and activation and inference.get_shape(gate) == inference.get_shape(norm.x):
            source = strip_reshapes(get_input(activation))
            gate = builder.op(
                get_op_name(activation),
                builder.reshape(source, inference.get_shape(flat)),
                **get_attributes(activation),
            )
            gated = builder.reshape(builder.op("Mul", fused, gate), inference.get_shape(norm.x))
            return Patch({product.outputs[0]: gated} | replacements, Region([flat, source]))
    return Patch(replacements, Region([flat]))


@rule("skip-norm", NORM_OPS)
def fuse_skip_norm(node: ir.Node, builder: Builder) -> Patch | None:
    """Fuse the residual Add and its bias into the norm, or prevent that fusion where it is slower."""
    inference = builder.inference
    norm, add = read_norm(node, inference), get_producer(get_input(node), "Add")
    if norm is None or add is None or add.graph is not node.graph:
        return None
    kernel = SKIP_LAYER_NORM if norm.is_centered else SKIP_RMS_NORM
    shape = inference.get_shape(norm.x)
    if norm.is_centered and builder.target.has_slow_skip_norm:
        return _prevent_skip_fusion(add, builder)
    if len(shape) not in (2, 3) or not builder.target.supports_kernel(kernel, inference.get_dtype(norm.x)):
        return None
    # The kernel takes its shape from the first operand, and broadcasts the second over the batch alone.
    skip_shapes = (shape, shape[-2:], (1, *shape[1:])) if len(shape) == 3 else (shape,)
    skip_shapes = skip_shapes if builder.target.has_capability(Feature.BROADCAST_SKIP) else (shape,)
    operand_orders = [
        (*split_private_bias(hidden, inference), skip)
        for hidden, skip in get_input_permutations(add)
        if inference.get_shape(hidden) == shape and inference.get_shape(skip) in skip_shapes
    ]
    if not operand_orders:
        return None
    hidden, bias, skip = min(operand_orders, key=lambda order: order[1] is None)
    kernel_operands = {
        "x": hidden,
        "skip": skip,
        "bias": bias and builder.reshape_to_vector(bias),
        **_emit_parameters(norm, builder),
    }
    outputs_sum, names = get_sole_consumer(norm.x) is None, get_definition_by_name(kernel).results
    outputs = dict(
        zip(
            names,
            builder.emit_kernel(kernel, kernel_operands, len(names) if outputs_sum else 1, epsilon=norm.epsilon),
            strict=False,
        )
    )
    replacements = {norm.result: outputs["output"]}
    if outputs_sum:
        outputs["mean"].name = outputs["inverse_deviation"].name = ""
        replacements[norm.x] = outputs["sum"]
    return Patch(replacements, Region([hidden, skip]))


def _prevent_skip_fusion(add: ir.Node, builder: Builder) -> Patch | None:
    """Rewrite the residual `add` so that the runtime does not fuse it into the norm when it loads the model.

    The runtime does so if the last addition is an Add of two full tensors.
    """
    inference, total = builder.inference, add.outputs[0]
    if inference.get_rank(total) != 3 or any(inference.get_rank(hidden) != 3 for hidden in get_inputs(add)):
        return None
    for hidden, skip in get_input_permutations(add):
        hidden, bias = split_private_bias(hidden, inference)
        if bias is not None:
            return Patch({total: builder.op("Add", builder.op("Add", hidden, skip), builder.reshape_to_vector(bias))})
    return Patch({total: builder.op("Sum", *get_inputs(add))})


@rule("embed-norm", "LayerNormalization")
def fuse_embedding(node: ir.Node, builder: Builder) -> Patch | None:
    """Fuse the word, position and optional segment lookups, their sum and its norm into one kernel."""
    inference = builder.inference
    norm = read_norm(node, inference)
    if (
        norm is None
        or builder.spec.precision.quantizes_weights  # a table inside the kernel cannot be quantized
        or inference.get_rank(norm.x) != 3
        or not builder.target.supports_kernel(EMBED_NORM, inference.get_dtype(norm.x))
    ):
        return None
    batch, tokens, width = inference.get_shape(norm.x)
    lookups = [
        get_producer(addend, "Gather") if get_sole_consumer(addend) else None for addend in _collect_addends(norm.x)
    ]
    tables = [
        (get_input(gather), get_input(gather, 1))
        for gather in lookups
        if gather and get_attribute(gather, "axis", 0) == 0
    ]
    tables = [
        (table, ids)
        for table, ids in tables
        if get_constant_tensor(table) and inference.get_shape(table)[1:] == (width,)
    ]
    if len(tables) != len(lookups) or len(tables) not in (2, 3):
        return None
    # The three tables are interchangeable, except that only the position ids may be broadcast over the batch.
    tables.sort(
        key=lambda lookup: (
            inference.get_shape(lookup[1])[:-1] not in ((), (1,)),
            inference.get_static_size(lookup[0], 0),
        )
    )
    (position_table, positions), *other_tables = tables
    if any(not 0 < inference.get_rank(ids) <= 2 for _, ids in tables):
        return None
    positions = builder.expand_to(
        positions, [1 if inference.get_shape(positions)[:-1] in ((), (1,)) else batch, tokens]
    )
    other_tables = [(table, builder.expand_to(ids, [batch, tokens])) for table, ids in other_tables]

    def normalize_ids(table: ir.Value, ids: ir.Value) -> ir.Value:
        # The kernel requires int32 and rejects the negative indices that Gather accepts. This lookup converts both.
        return builder.op("Gather", np.arange(inference.get_static_size(table, 0), dtype=np.int32), ids)

    elements = Elements.get_shared(inference)
    index = elements.make_index_variables((batch, tokens))
    has_default_positions = elements.get_broadcast_element(positions, index, (batch, tokens)) == index[1]
    position_ids = normalize_ids(position_table, positions)
    (word_table, words), (segment_table, segments) = (
        other_tables[-1],
        other_tables[0] if len(other_tables) == 2 else (None, None),
    )
    parameters = _emit_parameters(norm, builder)
    kernel_operands = {
        "ids": normalize_ids(word_table, words),
        "segments": segment_table and segments and normalize_ids(segment_table, segments),
        "word_table": word_table,
        "position_table": position_table,
        "segment_table": segment_table,
        "gain": parameters["gain"],
        "shift": parameters["shift"]
        or builder.emit_typed_constant(np.zeros(inference.get_static_size(norm.x, -1)), inference.get_dtype(norm.x)),
        "positions": None if has_default_positions else position_ids,
    }
    fused, _ = builder.emit_kernel(EMBED_NORM, kernel_operands, 2, epsilon=norm.epsilon)
    return Patch({norm.result: fused})


def _collect_addends(value: ir.Value, depth: int = 2) -> list[ir.Value]:
    add = get_producer(value, "Add") if depth and get_sole_consumer(value) else None
    return [value] if add is None else [addend for x in get_inputs(add) for addend in _collect_addends(x, depth - 1)]

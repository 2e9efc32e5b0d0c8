"""Decomposes the fused operators of an input model that the target does not support.

The result is a kernel of the target or standard arithmetic, which the recognizers match like any other subgraph.
"""

import math
from collections.abc import Sequence
from functools import partial, reduce

import onnx_ir as ir

from onnxweld.analysis.views import HEADS_FIRST, View
from onnxweld.graph.nodes import F32, get_attribute, get_input, get_op_name, is_used
from onnxweld.graph.refusal import RefusalError
from onnxweld.ops import (
    ACTIVATION_OPS,
    DEFAULT_MASK_FILL,
    FAST_GELU,
    MATMUL_INTEGER_TO_FLOAT,
    MHA,
    NORM_OPS,
    QATTENTION,
    QUICK_GELU,
    ROTARY,
    SKIP_LAYER_NORM,
    SKIP_NORM_OPS,
    STANDARD_ROTARY,
    get_operand,
    get_operands,
    get_results,
    require_operand,
)
from onnxweld.rewrite.builder import Builder
from onnxweld.rewrite.events import KernelDecomposed
from onnxweld.rewrite.rule import Patch, rule
from onnxweld.transforms.lower.activation import lower_activation
from onnxweld.transforms.lower.masks import BAND_FILL, emit_band_mask, emit_boolean_key_mask, is_portable_key_mask
from onnxweld.transforms.lower.norm import lower_norm
from onnxweld.transforms.lower.operands import emit_biased_qkv
from onnxweld.transforms.lower.rope import lower_rotation
from onnxweld.transforms.lower.standard import emit_unfused_attention
from onnxweld.transforms.recognize.activation import Activation
from onnxweld.transforms.recognize.mask import Band
from onnxweld.transforms.recognize.norm import Norm, read_norm
from onnxweld.transforms.sdpa import split_heads


@rule("decompose-norm", NORM_OPS)
def decompose_norm(node: ir.Node, builder: Builder) -> ir.Value | None:
    norm = read_norm(node, builder.inference)
    return _emit_norm(norm, builder) if norm else None


@rule("decompose-skip-norm", SKIP_NORM_OPS)
def decompose_skip_norm(node: ir.Node, builder: Builder) -> Patch | None:
    used_results = {name: value for name, value in get_results(node).items() if is_used(value)}
    if used_results.keys() - {"output", "sum"}:
        return None
    is_centered, bias, shift = (
        get_op_name(node) == SKIP_LAYER_NORM,
        get_operand(node, "bias"),
        get_operand(node, "shift"),
    )
    x = get_input(node) if bias is None else builder.op("Add", get_input(node), bias)
    residual_sum = builder.op("Add", x, require_operand(node, "skip"))
    norm = Norm(
        residual_sum,
        node.outputs[0],
        is_centered,
        get_attribute(node, "epsilon", 1e-12),
        require_operand(node, "gain"),
        shift,
    )
    return Patch(
        {norm.result: _emit_norm(norm, builder)}
        | ({used_results["sum"]: residual_sum} if "sum" in used_results else {})
    )


@rule("skip-norm", [SKIP_LAYER_NORM])
def decompose_slow_skip_norm(node: ir.Node, builder: Builder) -> Patch | ir.Value | None:
    return decompose_skip_norm.rewrite(node, builder) if builder.target.has_slow_skip_norm else None


def _emit_norm(norm: Norm, builder: Builder) -> ir.Value:
    return lower_norm(norm, builder) or emit_decomposed_norm(norm, builder)


def emit_decomposed_norm(norm: Norm, builder: Builder) -> ir.Value:
    """Emit `norm` as standard arithmetic, with statistics in fp32 or a wider type."""
    op, dtype = builder.op, builder.inference.get_dtype(norm.x)
    compute_dtype = dtype if dtype.itemsize >= F32.itemsize else F32
    x = builder.cast(norm.x, compute_dtype)
    x = op("Sub", x, builder.reduce("ReduceMean", x, -1, keepdims=True)) if norm.is_centered else x
    variance = builder.reduce(
        "ReduceMean", op("Pow", x, builder.emit_typed_constant(2, compute_dtype)), -1, keepdims=True
    )
    x = builder.cast(
        op("Div", x, op("Sqrt", op("Add", variance, builder.emit_typed_constant(norm.epsilon, compute_dtype)))), dtype
    )
    x = op("Mul", x, norm.gain) if norm.gain else x
    return op("Add", x, norm.shift) if norm.shift else x


@rule("decompose-activation", ["Gelu", *ACTIVATION_OPS])
def decompose_activation(node: ir.Node, builder: Builder) -> ir.Value:
    op, bias = builder.op, get_operand(node, "bias")
    x = get_input(node) if bias is None else op("Add", get_input(node), bias)
    if get_op_name(node) == QUICK_GELU:
        return op("Mul", x, op("Sigmoid", builder.emit_scaled(x, get_attribute(node, "alpha", 1.702))))
    is_tanh = get_op_name(node) == FAST_GELU or get_attribute(node, "approximate") == "tanh"
    if fused := lower_activation(Activation("tanh" if is_tanh else "erf", x, node.outputs[0]), builder):
        return fused
    if is_tanh:
        cubic = op("Add", x, builder.emit_scaled(op("Mul", x, op("Mul", x, x)), 0.044715))
        gate = op("Tanh", builder.emit_scaled(cubic, math.sqrt(2 / math.pi)))
    else:
        gate = op("Erf", builder.emit_scaled(x, math.sqrt(0.5)))
    return op(
        "Mul",
        builder.emit_scaled(x, 0.5),
        op("Add", gate, builder.emit_typed_constant(1, builder.inference.get_dtype(x))),
    )


@rule("decompose-rope", [ROTARY, STANDARD_ROTARY])
def decompose_rope(node: ir.Node, builder: Builder) -> ir.Value:
    inference, source = builder.inference, View.from_value(get_input(node), builder.inference)
    positions, tables = get_operand(node, "positions"), [require_operand(node, "cos"), require_operand(node, "sin")]
    pair_count, has_head_axis = inference.get_static_size(tables[0], -1), inference.get_rank(get_input(node)) == 4
    if has_head_axis:
        heads, head_size = inference.get_static_size(get_input(node), 1), inference.get_static_size(get_input(node), 3)
    else:
        heads = get_attribute(node, "num_heads") or inference.get_static_size(get_input(node), 2) // (2 * pair_count)
        head_size = inference.get_static_size(get_input(node), 2) // heads
    if (
        get_attribute(node, "is_packed_batching")
        or (get_attribute(node, "rotary_embedding_dim") or head_size) != 2 * pair_count
    ):
        raise RefusalError(node, "one row for each sequence, and tables as wide as the rotation", "another form")
    source = source.transpose(*HEADS_FIRST) if has_head_axis else source
    batch, tokens = source.shape[:2]
    if positions is not None:
        if inference.get_rank(positions) < 2:  # only the start position
            offsets = builder.op("Range", 0, builder.emit_size(tokens), 1)
            positions = builder.unsqueeze(builder.op("Add", positions, offsets), 0)
        tables = [builder.op("Gather", table, positions) for table in tables]
    (cos, sin), interleaved = tables, bool(get_attribute(node, "interleaved"))
    for table_dim, input_dim in zip(inference.get_shape(cos), (batch, tokens), strict=False):
        if table_dim != 1:
            inference.shape_env.require_equal(table_dim, input_dim)  # the kernel does not broadcast
    x = builder.emit_view(source.reshape([batch, tokens, heads * head_size]))
    rotated = lower_rotation(x, cos, sin, heads, builder, interleaved=interleaved)
    rotated = rotated or _emit_rotation(
        builder.reshape(x, [batch, tokens, heads, head_size]), cos, sin, interleaved, builder
    )
    result = View.from_value(rotated, inference).reshape([batch, tokens, heads, head_size])
    return builder.emit_view(result.transpose(*HEADS_FIRST) if has_head_axis else result.reshape(source.shape))


def _emit_rotation(x: ir.Value, cos: ir.Value, sin: ir.Value, interleaved: bool, builder: Builder) -> ir.Value:
    """Emit a rotary embedding of `x`, of shape [batch, tokens, heads, size], as standard arithmetic."""
    op, pair_count = builder.op, builder.inference.get_static_size(cos, 2)
    slices = (
        [(0, 2 * pair_count, 2), (1, 2 * pair_count, 2)]
        if interleaved
        else [(0, pair_count, 1), (pair_count, 2 * pair_count, 1)]
    )
    a, b = (op("Slice", x, [start], [stop], [3], [step]) for start, stop, step in slices)
    cos, sin = (builder.unsqueeze(table, 2) for table in (cos, sin))
    parts = [op("Sub", op("Mul", a, cos), op("Mul", b, sin)), op("Add", op("Mul", b, cos), op("Mul", a, sin))]
    if interleaved:
        stacked = builder.concat([builder.unsqueeze(part, 4) for part in parts], 4)
        parts = [builder.reshape(stacked, [*builder.inference.get_shape(x)[:3], 2 * pair_count])]
    unrotated = (
        [builder.slice(x, 3, 2 * pair_count)] if 2 * pair_count < builder.inference.get_static_size(x, 3) else []
    )
    return builder.concat(parts + unrotated, 3)


@rule("decompose-multi-head", [MHA])
def decompose_multi_head(node: ir.Node, builder: Builder) -> Patch:
    inference, heads = builder.inference, get_attribute(node, "num_heads")
    inputs = get_operands(node)
    key_mask, bias, *pasts = (inputs.get(name) for name in ("key_mask", "attention_bias", "past_key", "past_value"))
    if (
        not {"key", "value"} <= inputs.keys()
        or inputs.keys() & {"past_sequence_length", "cache_indirection"}
        or "scores" in get_results(node)
    ):
        raise RefusalError(node, "separate queries, keys and values, and a cache that grows", "another form")
    query, *new_key_value = (
        split_heads(x, heads, builder) if inference.get_rank(x) == 3 else x for x in emit_biased_qkv(node, builder)
    )
    presents = [
        x if past is None else builder.concat([past, x], 2) for past, x in zip(pasts, new_key_value, strict=True)
    ]
    (batch, _, query_count, _), key_count, dtype = (
        inference.get_shape(query),
        inference.get_shape(presents[0])[2],
        inference.get_dtype(query),
    )
    addends = [bias] if bias else []
    if key_mask is not None:
        if not is_portable_key_mask(key_mask, query, inference):
            raise RefusalError(
                key_mask, "a mask over the keys, or one length for each row", inference.describe_shape(key_mask)
            )
        boolean_mask = emit_boolean_key_mask(key_mask, key_count, builder)
        addends.append(
            builder.emit_additive_mask(boolean_mask, dtype, get_attribute(node, "mask_filter_value", DEFAULT_MASK_FILL))
        )
    if get_attribute(node, "unidirectional"):
        if not inference.shape_env.is_equal(inference.get_shape(new_key_value[0])[2], query_count):
            raise RefusalError(node, "as many new keys as queries under a causal mask", "another key count")
        addends.append(
            builder.emit_additive_mask(emit_band_mask(Band(after=0), query_count, key_count, builder), dtype, BAND_FILL)
        )
    total_bias = reduce(partial(builder.op, "Add"), addends) if addends else None
    scale = get_attribute(node, "scale") or inference.get_static_size(query, 3) ** -0.5
    attention_inputs = [query, builder.transpose(presents[0], [0, 1, 3, 2]), presents[1]]
    context = builder.transpose(
        emit_unfused_attention(attention_inputs, scale, 0, total_bias, dtype, builder), HEADS_FIRST
    )
    context = builder.reshape(context, [batch, query_count, heads * inference.get_static_size(presents[1], 3)])
    return Patch(
        {old: x for old, x in zip(node.outputs, (context, *presents), strict=False) if is_used(old)},
        events=[KernelDecomposed()],
    )


@rule("decompose-qattention", [QATTENTION])
def decompose_qattention(node: ir.Node, builder: Builder) -> Patch:
    """Decompose QAttention into an integer MatMul and MultiHeadAttention, which may be decomposed further."""
    inputs = get_operands(node)
    [packed] = builder.emit_kernel(
        MATMUL_INTEGER_TO_FLOAT, {name: x for name, x in inputs.items() if name not in ("key_mask", "past")}
    )
    return replace_with_multi_head(
        node, builder.split(packed, 2, [builder.inference.get_static_size(packed, 2) // 3] * 3), None, builder
    )


def replace_with_multi_head(
    node: ir.Node, projected: Sequence[ir.Value], bias: ir.Value | None, builder: Builder
) -> Patch:
    """Replace the projecting attention `node` by MultiHeadAttention on the `projected` queries, keys and values."""
    inputs: dict[str, ir.Value | None] = dict(zip(("query", "key", "value"), projected, strict=True))
    inputs |= {
        "bias": bias,
        "key_mask": get_operand(node, "key_mask"),
        "attention_bias": get_operand(node, "attention_bias"),
    }
    if past := get_operand(node, "past"):
        inputs |= {"past_key": builder.op("Gather", past, 0), "past_value": builder.op("Gather", past, 1)}
    has_cache = past is not None or any(map(is_used, node.outputs[1:]))
    attributes = {
        name: get_attribute(node, name) for name in ("num_heads", "scale", "unidirectional", "mask_filter_value")
    }
    context, *presents = builder.emit_kernel(MHA, inputs, 3 if has_cache else 1, **attributes)
    stacked = [builder.concat([builder.unsqueeze(present, 0) for present in presents], 0)] if presents else []
    return Patch({old: new for old, new in zip(node.outputs, (context, *stacked), strict=False) if is_used(old)})


@rule("decompose-matmul", "ms.FusedMatMul")
def decompose_matmul(node: ir.Node, builder: Builder) -> ir.Value | None:
    if get_attribute(node, "transBatchA") or get_attribute(node, "transBatchB"):
        return None
    views = [View.from_value(get_input(node, index), builder.inference) for index in range(2)]
    a, b = (
        builder.emit_view(view.swap_last_axes() if get_attribute(node, flag) and len(view.shape) > 1 else view)
        for view, flag in zip(views, ("transA", "transB"), strict=True)
    )
    return builder.emit_scaled(builder.op("MatMul", a, b), get_attribute(node, "alpha", 1.0))


RULES = (
    decompose_norm,
    decompose_skip_norm,
    decompose_activation,
    decompose_rope,
    decompose_multi_head,
    decompose_qattention,
    decompose_matmul,
)

"""Lowers attention to standard ONNX: the Attention operator of opset 23, or one canonical subgraph."""

from collections.abc import Sequence

import onnx_ir as ir

from onnxweld.analysis.views import View
from onnxweld.graph.nodes import F32, find_ancestors, get_dtype_min, get_op_name
from onnxweld.io.metadata import MAY_MASK_WHOLE_ROWS
from onnxweld.ops import STANDARD_ATTENTION, STANDARD_ATTENTION_OPSET, Feature
from onnxweld.rewrite.builder import Builder
from onnxweld.transforms.lower.masks import BAND_FILL, emit_attention_bias
from onnxweld.transforms.lower.multi_head import benefits_from_flash
from onnxweld.transforms.lower.operands import LoweredAttention, emit_present_kv, find_rank4_kv
from onnxweld.transforms.recognize.mask import Band
from onnxweld.transforms.sdpa import CAUSAL, Sdpa, merge_heads, repeat_heads, split_heads

IN_PLACE_RULE = "attention-in-place"


def lower_to_standard_attention(sdpa: Sdpa, builder: Builder) -> LoweredAttention:
    # Runtimes align the causal mask differently if keys outnumber queries, and some reject it together with a mask.
    is_square = sdpa.one_key_per_query and not sdpa.has_cache
    is_causal = sdpa.band == CAUSAL and is_square and not (sdpa.key_mask or sdpa.attention_bias)
    return _emit_standard_attention(sdpa, builder, is_causal=is_causal, by_head=find_rank4_kv(sdpa, builder))


def lower_in_place(sdpa: Sdpa, builder: Builder) -> LoweredAttention | None:
    """Emit the standard Attention behind quantized projections, which no kernel can fuse.

    MultiHeadAttention first copies its operands into heads. The standard operator reads them in place, which on a CPU
    is faster up to about 500 tokens.
    """
    is_plain = not sdpa.has_cache and not sdpa.attention_bias and sdpa.kv_heads == sdpa.heads
    if (
        not should_use_in_place_attention(builder)
        or builder.opset < STANDARD_ATTENTION_OPSET
        or not is_plain
        or benefits_from_flash(sdpa, builder)
        or find_rank4_kv(sdpa, builder)
    ):
        return None
    is_causal = sdpa.band == CAUSAL and sdpa.one_key_per_query
    if sdpa.dtype != F32 or sdpa.scale < 0 or not (is_causal or sdpa.band == Band()):
        return None
    return _emit_standard_attention(sdpa, builder, is_causal=is_causal, by_head=None)


def should_use_in_place_attention(builder: Builder) -> bool:
    """Return whether the spec and the target select the standard Attention behind quantized projections."""
    spec = builder.spec
    becomes_qattention, is_enabled = spec.precision.activations == "tensor", IN_PLACE_RULE not in spec.disabled_rules
    return (
        spec.precision.quantizes_weights
        and not becomes_qattention
        and is_enabled
        and builder.target.has_capability(Feature.FAST_STANDARD_ATTENTION)
    )


def _emit_standard_attention(
    sdpa: Sdpa, builder: Builder, *, is_causal: bool, by_head: Sequence[ir.Value] | None
) -> LoweredAttention:
    inference, (batch, heads, queries, _) = builder.inference, sdpa.grid
    # For a row filled with the lowest float, the operator returns zero, whereas a Softmax yields the mean.
    bias = emit_attention_bias(
        sdpa, builder, band=not is_causal, padding=True, floor=max(BAND_FILL, get_dtype_min(sdpa.dtype) / 4)
    )
    if bias is not None and inference.get_shape(bias)[1] != 1:
        bias = builder.expand(bias, sdpa.grid)  # ONNX Runtime before 1.25 does not broadcast it over the batch
    query = split_heads(sdpa.query, sdpa.heads, builder) if by_head else sdpa.query
    key, value = by_head or (sdpa.key, sdpa.value)
    query = builder.emit_scaled(query, -1 if sdpa.scale < 0 else 1)  # the operator takes the square root of its scale
    context, *presents = builder.emit_kernel(
        STANDARD_ATTENTION,
        {"query": query, "key": key, "value": value, "attention_bias": bias, **sdpa.pasts},
        3 if sdpa.has_cache else 1,
        is_causal=1 if is_causal else None,
        q_num_heads=None if by_head else heads,
        kv_num_heads=None if by_head else sdpa.kv_heads,
        scale=abs(sdpa.scale),
        softcap=sdpa.softcap or None,
        softmax_precision=None if sdpa.softmax_dtype == sdpa.dtype else int(sdpa.softmax_dtype),
    )
    value_size = sdpa.value_size
    builder.declare_type(
        context, sdpa.dtype, [batch, heads, queries, value_size] if by_head else [batch, queries, heads * value_size]
    )
    if by_head:
        context = builder.emit_view(merge_heads(View.from_value(context, inference)))
    return LoweredAttention([context, *presents], STANDARD_ATTENTION)


def lower_to_primitives(sdpa: Sdpa, builder: Builder) -> LoweredAttention:
    """Emit `sdpa` as MatMul and Softmax nodes."""
    inference, extended = builder.inference, emit_present_kv(sdpa, builder)
    key, value = (repeat_heads(View.from_value(x, inference), sdpa.heads) for x in extended)
    by_head = [
        split_heads(sdpa.query, sdpa.heads, builder),
        builder.emit_view(key.swap_last_axes()),
        builder.emit_view(value),
    ]
    bias = emit_attention_bias(sdpa, builder, band=True, padding=True)
    context = emit_unfused_attention(by_head, sdpa.scale, sdpa.softcap, bias, sdpa.softmax_dtype, builder)
    softmax = next(
        node for node in reversed(find_ancestors([context], by_head.__contains__)) if get_op_name(node) == "Softmax"
    )
    softmax.name = sdpa.origin  # the report looks up the refusal by this name
    if sdpa.attention_bias or (sdpa.key_mask and sdpa.band != Band()):
        softmax.doc_string = MAY_MASK_WHOLE_ROWS
    presents = extended if sdpa.has_cache else []
    return LoweredAttention([builder.emit_view(merge_heads(View.from_value(context, inference))), *presents], None)


def emit_unfused_attention(
    by_head: Sequence[ir.Value],
    scale: float,
    softcap: float,
    bias: ir.Value | None,
    precision: ir.DataType,
    builder: Builder,
) -> ir.Value:
    """Emit Softmax(query @ key * scale + bias) @ value. `by_head` holds query, transposed key and value."""
    (query, key, value), op = by_head, builder.op
    scores = builder.emit_scaled(op("MatMul", query, key), scale / (softcap or 1))
    if softcap:
        scores = builder.emit_scaled(op("Tanh", scores), softcap)
    if bias is not None:
        scores = op("Add", scores, bias)
    weights = op("Softmax", builder.cast(scores, precision), axis=-1)
    return op("MatMul", builder.cast(weights, builder.inference.get_dtype(value)), value)

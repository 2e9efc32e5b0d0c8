"""Lowers attention to MultiHeadAttention, or to the Attention operator that includes the QKV projection."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxweld.analysis.views import View
from onnxweld.graph.nodes import INT32, get_dtype_min
from onnxweld.ops import MHA, PROJECTING_ATTENTION, Feature
from onnxweld.rewrite.builder import Builder
from onnxweld.transforms.lower.lengths import emit_row_lengths
from onnxweld.transforms.lower.masks import emit_attention_bias
from onnxweld.transforms.lower.operands import LoweredAttention, emit_present_kv, extract_qkv_biases, find_rank4_kv
from onnxweld.transforms.lower.packed_weights import PackedProjection, can_pack
from onnxweld.transforms.recognize.linear import find_private_projections
from onnxweld.transforms.recognize.mask import Band
from onnxweld.transforms.sdpa import CAUSAL, Sdpa, merge_heads, repeat_heads, split_heads

PROJECTION_RULE = "attention-projection"
MASK_FORM_RULE = "mask-form"
_KEY_ALIGNMENT = 8  # elements, which are 16 bytes in fp16


@dataclass(frozen=True)
class _MaskArguments:
    """The operands and attributes that pass a mask to either kernel."""

    operands: Mapping[str, ir.Value | None]
    attributes: Mapping[str, Any]
    needs_right_padding: bool = False


def lower_to_mha(sdpa: Sdpa, builder: Builder, bias: ir.Value | None = None) -> LoweredAttention:
    if _needs_aligned_keys(sdpa, builder):
        return _lower_stacked(sdpa, builder)
    if sdpa.kv_heads < sdpa.heads:
        return _lower_shared_heads(sdpa, builder)
    accepts_rank4_keys = not sdpa.has_cache and bias is None and builder.target.has_capability(Feature.RANK_4_KEYS)
    key, value = (accepts_rank4_keys and find_rank4_kv(sdpa, builder)) or (sdpa.key, sdpa.value)
    masks = _emit_mask_arguments(sdpa, builder)
    kernel_operands = {"query": sdpa.query, "key": key, "value": value, "bias": bias, **sdpa.pasts, **masks.operands}
    outputs = builder.emit_kernel(
        MHA, kernel_operands, 3 if sdpa.has_cache else 1, num_heads=sdpa.heads, scale=sdpa.scale, **masks.attributes
    )
    return LoweredAttention(outputs, MHA, masks.needs_right_padding)


def lower_with_biases(sdpa: Sdpa, builder: Builder) -> LoweredAttention | None:
    """Fuse the projection biases into MultiHeadAttention, which adds them while splitting the heads."""
    unbiased, bias = extract_qkv_biases(sdpa, builder)
    if not bias or sdpa.kv_heads < sdpa.heads or _needs_aligned_keys(sdpa, builder):
        return None
    if find_rank4_kv(sdpa, builder):  # the kernel takes no bias with rank-4 keys; they would need a Transpose
        return None
    return lower_to_mha(unbiased, builder, bias)


def lower_with_projection(sdpa: Sdpa, builder: Builder) -> LoweredAttention | None:
    """Fuse the QKV projection into the Attention operator, which projects directly into heads."""
    projection = None if benefits_from_flash(sdpa, builder) else find_fusable_projection(sdpa, builder)
    if projection is None:
        return None
    masks = _emit_mask_arguments(sdpa, builder)
    outputs = builder.emit_kernel(
        PROJECTING_ATTENTION,
        {"x": projection.source, "weights": projection.weight, "bias": projection.bias, **masks.operands},
        qkv_hidden_sizes=list(projection.widths) if len(set(projection.widths)) > 1 else None,
        num_heads=sdpa.heads,
        scale=sdpa.scale,
        **masks.attributes,
    )
    return LoweredAttention(outputs, PROJECTING_ATTENTION, masks.needs_right_padding)


def find_fusable_projection(sdpa: Sdpa, builder: Builder) -> PackedProjection | None:
    """Return the QKV projection if the Attention operator may fuse it. Fused weights cannot be quantized."""
    spec = builder.spec
    if (
        spec.precision.quantizes_weights
        or PROJECTION_RULE in spec.disabled_rules
        or sdpa.has_cache
        or sdpa.kv_heads < sdpa.heads
    ):
        return None
    projections = find_private_projections(sdpa.qkv, builder.inference)
    if (
        not builder.target.supports_kernel(PROJECTING_ATTENTION, sdpa.dtype)
        or not projections
        or not can_pack(projections)
    ):
        return None
    return PackedProjection.from_projections(projections, builder)


def benefits_from_flash(sdpa: Sdpa, builder: Builder) -> bool:
    """Return whether `sdpa` benefits from the flash path, which only an unmasked MultiHeadAttention has."""
    queries = sdpa.grid[2]
    is_short = sdpa.has_short_rows or (isinstance(queries, int) and queries <= builder.target.flash_attention_threshold)
    return sdpa.is_position_independent and not (
        sdpa.key_mask or is_short or builder.target.prefers_projecting_attention
    )


def _emit_mask_arguments(sdpa: Sdpa, builder: Builder) -> _MaskArguments:
    target = builder.target
    # DirectML ignores `unidirectional`. Without a past, the kernel aligns its causal mask to the first key.
    is_causal = (
        sdpa.band == CAUSAL
        and sdpa.one_key_per_query
        and target.has_capability(Feature.CAUSAL)
        and not target.is_portable
    )
    feature = Feature.KEY_MASK_WITH_PAST if sdpa.has_cache else Feature.KEY_MASK
    key_mask, uses_lengths = None, False
    if sdpa.key_mask and (
        target.is_fast(feature) or (target.has_capability(feature) and MASK_FORM_RULE in builder.spec.disabled_rules)
    ):
        key_mask = builder.cast(sdpa.key_mask, INT32)
    elif sdpa.right_padded_mask and target.has_capability(feature) and not sdpa.has_cache and sdpa.band == Band():
        # CUDA's fused attention takes lengths or a bias, and leaves a mask of [batch, keys] to the unfused kernel.
        key_mask, uses_lengths = emit_row_lengths(sdpa.right_padded_mask, builder), True
    bias = emit_attention_bias(sdpa, builder, band=not is_causal, padding=key_mask is None)
    fill = key_mask and max(sdpa.fill, get_dtype_min(sdpa.dtype))
    attributes = {"unidirectional": 1 if is_causal else None, "mask_filter_value": fill}
    return _MaskArguments({"key_mask": key_mask, "attention_bias": bias}, attributes, uses_lengths)


def _lower_shared_heads(sdpa: Sdpa, builder: Builder) -> LoweredAttention:
    """Repeat the key and value heads, as the kernel requires. The cache then stays outside the kernel."""
    if sdpa.has_cache and not all(map(builder.target.is_fast, (Feature.GQA_BIAS, Feature.GQA_CHUNKS))):
        return _lower_stacked(sdpa, builder)
    inference, extended = builder.inference, emit_present_kv(sdpa, builder)
    presents = extended if sdpa.has_cache else []
    key, value = (
        builder.emit_view(merge_heads(repeat_heads(View.from_value(x, inference), sdpa.heads))) for x in extended
    )
    is_square = sdpa.one_key_per_query and not sdpa.has_cache
    repeated = replace(
        sdpa, key=key, value=value, past_key=None, past_value=None, kv_heads=sdpa.heads, one_key_per_query=is_square
    )
    lowered = lower_to_mha(repeated, builder)
    return replace(lowered, outputs=[*lowered.outputs, *presents])


def _needs_aligned_keys(sdpa: Sdpa, builder: Builder) -> bool:
    """Return whether the keys need padding: with aligned queries, CUDA assumes aligned bias rows for any key count."""
    _, _, queries, keys = sdpa.grid
    is_safe = keys == queries or (queries == 1 and sdpa.kv_heads == sdpa.heads)
    if (
        builder.target.has_capability(Feature.UNALIGNED_BIAS)
        or is_safe
        or (isinstance(keys, int) and keys % _KEY_ALIGNMENT == 0)
    ):
        return False
    return _emit_mask_arguments(sdpa, builder).operands["attention_bias"] is not None


def _pad_to_alignment(value: ir.Value, axis: int, fill: float, builder: Builder) -> ir.Value:
    keys = builder.inference.get_shape(value)[axis]
    pad_length = (
        _KEY_ALIGNMENT * builder.inference.shape_env.floor_divide(keys + _KEY_ALIGNMENT - 1, _KEY_ALIGNMENT) - keys
    )
    pads = [0] * 4 + [pad_length if index == axis else 0 for index in range(4)]
    return builder.op(
        "Pad", value, builder.emit_shape(pads), builder.emit_typed_constant(fill, builder.inference.get_dtype(value))
    )


def _lower_stacked(sdpa: Sdpa, builder: Builder) -> LoweredAttention:
    """Merge the heads that share keys into one head with more queries, so that the cache is not repeated."""
    inference, (batch, heads, queries, _) = builder.inference, sdpa.grid
    kv_heads, group_size = sdpa.kv_heads, sdpa.heads // sdpa.kv_heads

    def stack_heads(tensor: ir.Value) -> View:
        rows, head_count, _, width = inference.get_shape(tensor)
        group_count = kv_heads if head_count == heads else 1
        return repeat_heads(View.from_value(tensor, inference), group_count * group_size).reshape(
            [rows, group_count, group_size * queries, width]
        )

    extended, bias = emit_present_kv(sdpa, builder), emit_attention_bias(sdpa, builder, band=True, padding=True)
    presents = extended if sdpa.has_cache else []
    if bias and not builder.target.has_capability(Feature.UNALIGNED_BIAS):
        extended = [_pad_to_alignment(tensor, 2, 0, builder) for tensor in extended]
        bias = _pad_to_alignment(bias, 3, -np.inf, builder)
    if not builder.target.has_capability(Feature.RANK_4_KEYS) or sdpa.head_size != sdpa.value_size:
        extended = [builder.emit_view(merge_heads(View.from_value(tensor, inference))) for tensor in extended]
    kernel_operands = {
        "query": builder.emit_view(merge_heads(stack_heads(split_heads(sdpa.query, sdpa.heads, builder)))),
        "key": extended[0],
        "value": extended[1],
        "attention_bias": bias and builder.emit_view(stack_heads(bias)),
    }
    [context] = builder.emit_kernel(MHA, kernel_operands, num_heads=kv_heads, scale=sdpa.scale)
    view = View.from_value(context, inference).reshape([batch, group_size, queries, kv_heads, sdpa.value_size])
    context = builder.emit_view(view.transpose(0, 2, 3, 1, 4).reshape([batch, queries, heads * sdpa.value_size]))
    return LoweredAttention([context, *presents], MHA)

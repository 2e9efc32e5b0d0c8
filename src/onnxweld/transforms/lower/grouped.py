"""Lowers attention to GroupQueryAttention."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from onnxweld.analysis.signature import Memory
from onnxweld.graph.nodes import (
    get_attribute,
    get_attributes,
    get_dtype_min,
    get_input,
    get_producer,
    get_sole_consumer,
)
from onnxweld.ops import GQA, ROTARY, Feature, require_operand
from onnxweld.rewrite.builder import Builder
from onnxweld.transforms.lower.lengths import emit_full_lengths, emit_right_padded_lengths
from onnxweld.transforms.lower.masks import emit_attention_bias
from onnxweld.transforms.lower.operands import LoweredAttention
from onnxweld.transforms.recognize.mask import Band
from onnxweld.transforms.sdpa import Sdpa

_ROTARY_LANES = 16


def get_gqa_rejection_reason(sdpa: Sdpa, builder: Builder) -> str | None:
    """Return why GroupQueryAttention cannot implement `sdpa`, or None if it can."""
    target = builder.target
    if not target.supports_kernel(GQA, sdpa.dtype):
        return f"no such kernel for {sdpa.dtype.name} on {target.name}"
    if sdpa.head_size % 8 or sdpa.value_size != sdpa.head_size:
        return f"heads of size {sdpa.head_size} and {sdpa.value_size}, not one multiple of 8"
    if sdpa.has_cache and not sdpa.is_causal:
        return "a cache with a mask that is not known to be causal"
    if sdpa.softcap and sdpa.is_causal and target.is_portable and not can_use_row_lengths(sdpa):
        return "a kernel whose softcap WebGPU would ignore, and an opset that cannot be raised to 23"
    if not sdpa.one_key_per_query:
        return "keys that outnumber the queries, without a cache"
    return next(
        (f"no {name} on {target}" for name in _get_required_features(sdpa, builder) if not target.has_capability(name)),
        None,
    )


def should_use_gqa(sdpa: Sdpa, builder: Builder) -> bool:
    """Return whether to use GroupQueryAttention.

    MultiHeadAttention is faster wherever it needs neither repeated heads nor an explicit mask.
    """
    has_sliding_window = sdpa.band.window is not None and sdpa.is_causal
    # The decoder of an encoder-decoder has a short cache, and often runs in transformers.js, whose runtime is older.
    is_plain_step = not can_use_row_lengths(sdpa) and bool(builder.signature.get_inputs_by_role(Memory))
    saves_work = (sdpa.has_cache and not is_plain_step) or sdpa.kv_heads < sdpa.heads or has_sliding_window
    stays_fast = all(map(builder.target.is_fast, _get_required_features(sdpa, builder)))
    return bool(sdpa.softcap) or builder.target.prefers_gqa or (saves_work and stays_fast)


def can_use_row_lengths(sdpa: Sdpa) -> bool:
    """Return whether the row lengths fully describe the mask of `sdpa`."""
    return bool(sdpa.right_padded_mask and sdpa.is_causal and not sdpa.attention_bias)


def lower_to_gqa(
    sdpa: Sdpa, builder: Builder, rotary_tables: Mapping[str, ir.Value] | None = None, **attributes: Any
) -> LoweredAttention:
    """Emit GroupQueryAttention. `rotary_tables` and `attributes` are passed on to the kernel."""
    features, uses_lengths = _get_required_features(sdpa, builder), can_use_row_lengths(sdpa)
    is_causal = Feature.GQA_NOT_CAUSAL not in features
    if uses_lengths and sdpa.right_padded_mask:
        lengths = emit_right_padded_lengths(sdpa.right_padded_mask, builder)
    else:
        lengths = emit_full_lengths(sdpa.grid, builder, chunks=Feature.GQA_CHUNKS in features)
    packed_qkv = _get_packed_qkv(sdpa)
    # The kernel does not return Softmax's mean for a row that is the lowest float throughout.
    floor = get_dtype_min(sdpa.dtype) / 2
    bias = emit_attention_bias(sdpa, builder, band=not is_causal, padding=not uses_lengths, floor=floor)
    outputs = builder.emit_kernel(
        GQA,
        {
            **({"query": packed_qkv} if packed_qkv else {"query": sdpa.query, "key": sdpa.key, "value": sdpa.value}),
            **sdpa.pasts,
            **lengths,
            **(rotary_tables or {}),
            "head_sink": sdpa.head_sink,
            "attention_bias": bias,
        },
        1 if not sdpa.has_cache and builder.target.has_capability(Feature.GQA_NO_CACHE) else 3,
        num_heads=sdpa.heads,
        kv_num_heads=sdpa.kv_heads,
        scale=sdpa.scale,
        softcap=sdpa.softcap or None,
        local_window_size=sdpa.band.window if is_causal else None,
        causal=int(is_causal) if Feature.GQA_CAUSAL_ATTRIBUTE in features else None,
        **attributes,
    )
    return LoweredAttention(outputs if sdpa.has_cache else outputs[:1], GQA, uses_lengths)


def lower_with_rope(sdpa: Sdpa, builder: Builder) -> LoweredAttention | None:
    """Fuse the rotary embedding into GroupQueryAttention, if the batch shares one table of angles.

    The kernel indexes the table by cache position. It accepts per-token positions, but WebGPU silently ignores them.
    """
    query, key = (get_producer(x, ROTARY) for x in (sdpa.query, sdpa.key))
    if not (query and key and sdpa.has_cache and builder.target.has_capability(Feature.GQA_ROTARY)):
        return None
    if can_use_row_lengths(sdpa) or not _can_fuse_rotations(query, key, sdpa, builder):
        return None
    past_length = sdpa.grid[3] - sdpa.grid[2]
    tables = {
        name: builder.op("Pad", require_operand(query, name), builder.emit_shape([past_length, 0, 0, 0]))
        for name in ("cos", "sin")
    }
    unrotated = replace(sdpa, query=get_input(query), key=get_input(key))
    return lower_to_gqa(
        unrotated, builder, tables, do_rotary=1, rotary_interleaved=get_attribute(query, "interleaved") or None
    )


def _can_fuse_rotations(query: ir.Node, key: ir.Node, sdpa: Sdpa, builder: Builder) -> bool:
    """Return whether `query` and `key` are rotated as the kernel would, by tables with one row per new token."""
    inference, table = builder.inference, require_operand(query, "cos")
    width = 2 * inference.get_static_size(table, 1)
    expected_attributes = {"interleaved": get_attribute(query, "interleaved", 0), "rotary_embedding_dim": width}
    return (
        query.inputs[1:] == key.inputs[1:]
        and inference.get_content(require_operand(query, "positions")) == [0]
        and inference.get_shape(table)[0] == sdpa.grid[2]
        and get_attributes(query) == expected_attributes | {"num_heads": sdpa.heads}
        and get_attributes(key) == expected_attributes | {"num_heads": sdpa.kv_heads}
        and all(get_sole_consumer(rotation.outputs[0]) for rotation in (query, key))
        and sdpa.head_size % _ROTARY_LANES == width % _ROTARY_LANES == 0
    )


def _get_packed_qkv(sdpa: Sdpa) -> ir.Value | None:
    """Return the tensor from which query, key and value are split, if there is one."""
    split = get_producer(sdpa.query, "Split")
    if split is None or tuple(split.outputs) != sdpa.qkv or get_attribute(split, "axis", 0) not in (2, -1):
        return None
    return get_input(split)


def _get_required_features(sdpa: Sdpa, builder: Builder) -> list[Feature]:
    """Return the kernel features that `lower_to_gqa` uses for `sdpa`."""
    uses_lengths, (batch, _, queries, _) = can_use_row_lengths(sdpa), sdpa.grid
    # DirectML ignores the past and the bias. None of its releases supports `causal`, so that attribute makes it fail.
    must_fail_if_unsupported, is_causal = builder.target.is_portable and not uses_lengths, sdpa.is_causal
    feature_usage = {
        Feature.GQA_SOFTCAP: sdpa.softcap,
        Feature.GQA_SINK: sdpa.head_sink,
        Feature.GQA_NOT_CAUSAL: not is_causal,
        Feature.GQA_CAUSAL_ATTRIBUTE: must_fail_if_unsupported or not is_causal,
        Feature.GQA_WINDOW: is_causal and sdpa.band.window,
        Feature.GQA_BIAS: sdpa.attention_bias
        or (sdpa.key_mask and not uses_lengths)
        or (not is_causal and sdpa.band != Band()),
        Feature.GQA_CHUNKS: sdpa.has_cache and not uses_lengths and 1 not in (batch, queries),
    }
    return [feature for feature, is_used in feature_usage.items() if is_used]

"""Lifts a MultiHeadAttention node of the source model to SDPA, so that pruning and quantization apply to it."""

from dataclasses import replace

import onnx_ir as ir

from onnxweld.graph.nodes import get_attribute, get_dtype_min, is_used
from onnxweld.io import metadata
from onnxweld.ops import DEFAULT_MASK_FILL, MHA, get_operands, get_results
from onnxweld.rewrite.builder import Builder
from onnxweld.rewrite.rule import Patch, rule
from onnxweld.transforms.lower.attention import select_kernel
from onnxweld.transforms.lower.masks import (
    emit_attention_bias,
    emit_band_mask,
    emit_boolean_key_mask,
    is_portable_key_mask,
)
from onnxweld.transforms.lower.operands import emit_biased_qkv
from onnxweld.transforms.recognize.mask import Band
from onnxweld.transforms.sdpa import CAUSAL, Sdpa

_SUPPORTED_OPERANDS = {"query", "key", "value", "bias", "key_mask", "attention_bias", "past_key", "past_value"}


@rule("attention-kernel", [MHA])
def lift_multi_head(node: ir.Node, builder: Builder) -> Patch | None:
    inference, named_operands, heads = builder.inference, get_operands(node), get_attribute(node, "num_heads")
    if (
        not should_reselect_kernels(builder)
        or named_operands.keys() - _SUPPORTED_OPERANDS
        or "scores" in get_results(node)
    ):
        return None
    if not all(
        name in named_operands and inference.get_rank(named_operands[name]) == 3 for name in ("query", "key", "value")
    ):
        return None
    has_cache = "past_key" in named_operands and "past_value" in named_operands
    if has_cache != any(map(is_used, node.outputs[1:])):
        return None
    query, key, value = emit_biased_qkv(node, builder)
    (batch, queries, _), new_keys = inference.get_shape(query), inference.get_shape(key)[1]
    keys = new_keys + (inference.get_shape(named_operands["past_key"])[2] if has_cache else 0)
    if get_attribute(node, "unidirectional") and new_keys != queries:
        return None
    key_mask, bias, fill = (
        named_operands.get("key_mask"),
        named_operands.get("attention_bias"),
        get_attribute(node, "mask_filter_value", DEFAULT_MASK_FILL),
    )
    if key_mask is not None:
        if inference.get_rank(key_mask) > 2 or not is_portable_key_mask(key_mask, query, inference):
            return None
        key_mask = builder.expand_to(
            builder.squeeze(emit_boolean_key_mask(key_mask, keys, builder), 1, 2), [batch, keys]
        )
    head_size = inference.get_static_size(query, 2) // heads
    sdpa = Sdpa(
        query=query,
        key=key,
        value=value,
        key_mask=key_mask,
        attention_bias=bias,
        past_key=named_operands.get("past_key"),
        past_value=named_operands.get("past_value"),
        origin=str(node.name or node.outputs[0].name),
        heads=heads,
        kv_heads=heads,
        head_size=head_size,
        value_size=inference.get_static_size(value, 2) // heads,
        scale=get_attribute(node, "scale") or head_size**-0.5,
        band=CAUSAL if get_attribute(node, "unidirectional") else Band(),
        fill=fill,
        one_key_per_query=new_keys == queries,
        softmax_dtype=inference.get_dtype(query),
        dtype=inference.get_dtype(query),
        grid=(batch, heads, queries, keys),
    )
    select_kernel(sdpa, node, builder)
    if key_mask and sdpa.band == CAUSAL:
        sdpa = replace(sdpa, may_mask_queries=True, source_bias=_emit_causal_source_bias(sdpa, builder))
    return Patch({old: new for old, new in zip(node.outputs, sdpa.emit(builder), strict=False) if is_used(old)})


def _emit_causal_source_bias(sdpa: Sdpa, builder: Builder) -> ir.Value:
    """Emit the mask of a unidirectional kernel, which sets the scores of future keys to the lowest float."""
    bias = emit_attention_bias(sdpa, builder, band=False, padding=True)
    is_visible = emit_band_mask(CAUSAL, sdpa.grid[2], sdpa.grid[3], builder)
    return builder.op("Where", is_visible, bias, builder.emit_typed_constant(get_dtype_min(sdpa.dtype), sdpa.dtype))


def should_reselect_kernels(builder: Builder) -> bool:
    """Return False for a model that onnxweld wrote, unless an option changes its target, interface or precision."""
    spec = builder.spec
    is_optimized = metadata.RUNTIME in builder.model.metadata_props
    return not is_optimized or spec.target.name != "cpu" or bool(spec.interface.get_flags()) or spec.precision.is_lossy

"""Packs or splits projections to suit the kernels that consume them. This runs before weight quantization."""

from collections.abc import Sequence

import onnx_ir as ir

from onnxweld.analysis.views import REARRANGEMENT_OPS
from onnxweld.graph.nodes import get_input, get_input_permutations, get_producer
from onnxweld.ops import FAST_GELU, GELU, GQA, MHA, NORM_OPS, QUICK_GELU, ROTARY, SDPA, STANDARD_ROTARY, get_operand
from onnxweld.rewrite.builder import Builder
from onnxweld.rewrite.rule import Patch, rebuild_node, rule
from onnxweld.transforms.lower.attention import find_kernel
from onnxweld.transforms.lower.multi_head import benefits_from_flash, find_fusable_projection
from onnxweld.transforms.lower.packed_weights import (
    PackedProjection,
    can_pack,
    covers_entire_weight,
    has_exclusive_weights,
)
from onnxweld.transforms.lower.standard import should_use_in_place_attention
from onnxweld.transforms.recognize.linear import Projection, find_private_projections
from onnxweld.transforms.recognize.norm import split_private_bias
from onnxweld.transforms.sdpa import Sdpa

_PER_TOKEN_OPS = (*NORM_OPS, *REARRANGEMENT_OPS, ROTARY, STANDARD_ROTARY)
_GATE_ACTIVATIONS = ("Gelu", "Relu", "Sigmoid", FAST_GELU, GELU, QUICK_GELU)
_MAX_PACKED_GATE_SIZE = 1 << 22  # weights; above this, the Split costs prefill more than decoding gains


@rule("pack-qkv", [SDPA])
def pack_projections(node: ir.Node, builder: Builder) -> Patch | None:
    """Compute query, key and value in one MatMul, which matters most for single-token decoding."""
    sdpa = Sdpa.from_node(node, builder.inference)
    is_merged = _is_in_merged_decoder(node, builder)  # its prefill branch also outputs keys and values
    if find_kernel(sdpa, builder) != GQA and not is_merged:
        return None
    projections = find_private_projections(
        sdpa.qkv, builder.inference, intermediate_ops=_PER_TOKEN_OPS, allow_shared_outputs=is_merged
    )
    if not projections or not can_pack(projections):
        return None
    projection_outputs = tuple(projection.chain[-1] for projection in projections)
    is_split = (split := get_producer(projection_outputs[0], "Split")) is not None and tuple(
        split.outputs
    ) == projection_outputs
    return None if is_split and covers_entire_weight(projections) else _make_packing_patch(projections, builder)


@rule("attention-bias", [SDPA])
def split_projections(node: ir.Node, builder: Builder) -> Patch | None:
    """Split a packed projection into three, which saves a Split since MultiHeadAttention adds the biases itself."""
    sdpa = Sdpa.from_node(node, builder.inference)
    if find_kernel(sdpa, builder) != MHA or (
        not benefits_from_flash(sdpa, builder) and find_fusable_projection(sdpa, builder)
    ):
        return None
    if _is_in_merged_decoder(node, builder):
        return None
    projections = find_private_projections(sdpa.qkv, builder.inference)
    partial_projections = [projection for projection in projections if not covers_entire_weight([projection])]
    if not any(projection.bias for projection in partial_projections) or not has_exclusive_weights(partial_projections):
        return None
    return Patch(
        {
            p.chain[-1]: PackedProjection.from_projections([p], builder).emit_outputs(builder)[0]
            for p in partial_projections
        }
    )


@rule("attention-bias", [SDPA])
def drop_key_bias(node: ir.Node, builder: Builder) -> Patch | None:
    """Remove the key bias, which shifts all scores of a query equally, unless the kernel adds it at no cost."""
    sdpa = Sdpa.from_node(node, builder.inference)
    key, bias = split_private_bias(sdpa.key, builder.inference)
    is_removable = (
        bias and should_use_in_place_attention(builder) and not (sdpa.has_cache or sdpa.softcap or sdpa.head_sink)
    )
    return rebuild_node(node, builder, key=key) if is_removable else None


@rule("pack-gate", "Mul")
def pack_gated_projections(node: ir.Node, builder: Builder) -> Patch | None:
    """Compute both halves of a decoder's gated MLP in one MatMul, since per-node overhead dominates for one token."""
    inference = builder.inference
    for gate, up in get_input_permutations(node):
        activation = get_producer(gate, *_GATE_ACTIVATIONS)
        projections = find_private_projections([get_input(activation), up], inference) if activation else []
        if projections and can_pack(projections) and not covers_entire_weight(projections):
            is_small = (
                sum(inference.get_static_size(p.weight, 0) * len(p.columns) for p in projections)
                <= _MAX_PACKED_GATE_SIZE
            )
            if is_small and inference.memoize("decodes", lambda: _has_kv_cache(builder)):
                return _make_packing_patch(projections, builder)
    return None


def _is_in_merged_decoder(node: ir.Node, builder: Builder) -> bool:
    """Return whether `node` is in a merged decoder, whose branches must pack weights equally to share them."""
    return node.graph is not builder.model.graph and builder.inference.memoize(
        "decodes", lambda: _has_kv_cache(builder)
    )


def _has_kv_cache(builder: Builder) -> bool:
    return any(get_operand(node, "past_key") for node in builder.model.graph.all_nodes())


def _make_packing_patch(projections: Sequence[Projection], builder: Builder) -> Patch:
    parts = PackedProjection.from_projections(projections, builder).emit_outputs(builder)
    return Patch({projection.chain[-1]: part for projection, part in zip(projections, parts, strict=True)})

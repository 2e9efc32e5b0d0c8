"""The result type of the attention lowerings, and conversions of operands to the layouts that kernels take."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnxweld.analysis.views import View, trace_view
from onnxweld.graph.nodes import get_constant
from onnxweld.ops import get_operand, require_operand
from onnxweld.rewrite.builder import Builder
from onnxweld.transforms.recognize.norm import split_private_bias
from onnxweld.transforms.sdpa import Sdpa, merge_heads, split_heads


@dataclass(frozen=True)
class LoweredAttention:
    """The outputs that an attention lowering emitted, and the kernel that computes them."""

    outputs: Sequence[ir.Value]  # the replacements for the outputs of SDPA
    kernel: str | None  # None for plain operators
    needs_right_padding: bool = False


def emit_present_kv(sdpa: Sdpa, builder: Builder) -> list[ir.Value]:
    """Emit past and new keys, and values, as [batch, kv_heads, keys, size], for a kernel without a cache."""
    new_tensors = (split_heads(x, sdpa.kv_heads, builder) for x in (sdpa.key, sdpa.value))
    return [
        x if past is None else builder.concat([past, x], 2)
        for past, x in zip(sdpa.pasts.values(), new_tensors, strict=True)
    ]


def find_rank4_kv(sdpa: Sdpa, builder: Builder) -> list[ir.Value] | None:
    """Return the rank-4 tensors of which the keys and values are transposed copies, as in a cross-attention cache."""
    inference, sources = builder.inference, []
    for tensor in (sdpa.key, sdpa.value):
        view, (batch, tokens, _) = trace_view(tensor, inference), inference.get_shape(tensor)
        head_shape = (batch, sdpa.kv_heads, tokens, sdpa.head_size)
        if (
            inference.get_shape(view.source) != head_shape
            or view.layout != merge_heads(View.from_value(view.source, inference)).layout
        ):
            return None
        sources.append(view.source)
    return sources


def emit_biased_qkv(node: ir.Node, builder: Builder) -> list[ir.Value]:
    """Emit query, key and value of the MultiHeadAttention `node` plus their biases. Rank-4 operands get no bias."""
    inference, biases, start, biased = builder.inference, get_operand(node, "bias"), 0, []
    for tensor in (require_operand(node, name) for name in ("query", "key", "value")):
        if biases is not None and inference.get_rank(tensor) == 3:
            stop, array = start + inference.get_static_size(tensor, 2), get_constant(biases)
            tensor = builder.op(
                "Add", tensor, builder.slice(biases, 0, start, stop) if array is None else array[start:stop]
            )
            start = stop
        biased.append(tensor)
    return biased


def extract_qkv_biases(sdpa: Sdpa, builder: Builder) -> tuple[Sdpa, ir.Value | None]:
    """Return `sdpa` without the constant biases of its projections, and their concatenation if there are any."""
    parts = [split_private_bias(x, builder.inference) for x in sdpa.qkv]
    if not any(bias for _, bias in parts):
        return sdpa, None
    biases = [
        builder.reshape_to_vector(bias)
        if bias
        else builder.emit_typed_constant(np.zeros(builder.inference.get_static_size(x, 2)), sdpa.dtype)
        for x, bias in parts
    ]
    query, key, value = (x for x, _ in parts)
    return replace(sdpa, query=query, key=key, value=value), builder.concat(biases, 0)


def emit_stacked_past(sdpa: Sdpa, builder: Builder) -> ir.Value | None:
    """Emit the past keys and values as one tensor of shape [2, batch, heads, past length, size]."""
    pasts = [builder.unsqueeze(past, 0) for past in sdpa.pasts.values() if past is not None]
    return builder.concat(pasts, 0) if pasts else None

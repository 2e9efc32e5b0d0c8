"""Decomposes the opset 23 Attention operator of an input model."""

import math

import numpy as np
import onnx_ir as ir

from onnxweld.analysis.views import HEADS_FIRST, View
from onnxweld.graph.nodes import get_attribute, get_attributes, get_input, get_inputs, get_op_name, is_used
from onnxweld.ops import (
    MATMUL_INTEGER_TO_FLOAT,
    MATMUL_NBITS,
    STANDARD_ATTENTION,
    Feature,
    get_operand,
    get_results,
    require_operand,
)
from onnxweld.rewrite.builder import Builder
from onnxweld.rewrite.events import KernelDecomposed
from onnxweld.rewrite.rule import Patch, rule
from onnxweld.transforms.sdpa import repeat_heads, split_heads

_SUPPORTED_ATTRIBUTES = {
    "is_causal",
    "kv_num_heads",
    "q_num_heads",
    "qk_matmul_output_mode",
    "scale",
    "softmax_precision",
}
_QUANTIZED_MATMULS = (MATMUL_INTEGER_TO_FLOAT, MATMUL_NBITS)


@rule("attention-kernel", [STANDARD_ATTENTION])
def decompose_standard_attention(node: ir.Node, builder: Builder) -> Patch | None:
    """Decompose `node` into standard arithmetic, so that its cache, repeated heads and mask can be recognized."""
    inference, op = builder.inference, builder.op
    dtype = inference.get_dtype(get_input(node))
    is_enabled = "attention" not in builder.spec.disabled_rules or builder.opset not in builder.target.opsets
    if not is_enabled or builder.target.has_capability(STANDARD_ATTENTION) or _is_already_lowered(node, builder):
        return None
    if (
        dtype not in (ir.DataType.FLOAT, ir.DataType.FLOAT16)
        or inference.get_dtype(require_operand(node, "value")) != dtype
    ):
        return None
    if any(value for name, value in get_attributes(node).items() if name not in _SUPPORTED_ATTRIBUTES):
        return None
    if get_operand(node, "nonpad_kv_seqlen") or (
        "scores" in get_results(node) and is_used(get_results(node)["scores"])
    ):
        return None
    mask = get_operand(node, "attention_bias")
    # A mask that is a graph input cannot be analyzed, and a product with constant weights is not attention.
    if (mask and mask.is_graph_input()) or any(x.const_value is not None for x in get_inputs(node)[:2]):
        return None
    query = _ensure_head_axis(get_input(node), get_attribute(node, "q_num_heads"), builder)
    new = [
        _ensure_head_axis(require_operand(node, name), get_attribute(node, "kv_num_heads"), builder)
        for name in ("key", "value")
    ]
    pasts = [get_operand(node, name) for name in ("past_key", "past_value")]
    presents = [x if past is None else builder.concat([past, x], 2) for past, x in zip(pasts, new, strict=True)]
    key, value = (
        builder.emit_view(repeat_heads(View.from_value(x, inference), inference.get_static_size(query, 1)))
        for x in presents
    )
    scale = get_attribute(node, "scale") or 1 / math.sqrt(inference.get_static_size(query, 3))
    scores = builder.emit_scaled(op("MatMul", query, builder.transpose(key, [0, 1, 3, 2])), scale)
    query_count, key_count = inference.get_shape(scores)[2:]
    masked_logit, zero = (builder.emit_typed_constant(fill, dtype) for fill in (-np.inf, 0))
    if mask:
        if builder.opset > 23 and not inference.shape_env.assume_equal(inference.get_shape(mask)[-1], key_count):
            return None  # from opset 24, a shorter mask implicitly masks the remaining keys
        is_boolean = inference.get_dtype(mask) == ir.DataType.BOOL
        scores = op("Add", scores, op("Where", mask, zero, masked_logit) if is_boolean else builder.cast(mask, dtype))
    if get_attribute(node, "is_causal"):
        past_length = key_count - inference.get_shape(new[0])[2]
        query_positions = builder.unsqueeze(
            op("Range", builder.emit_size(past_length), builder.emit_size(past_length + query_count), 1), 1
        )
        scores = op(
            "Where", op("Less", query_positions, op("Range", 0, builder.emit_size(key_count), 1)), masked_logit, scores
        )
    weights = op("Softmax", scores, axis=-1)
    if mask:
        weights = op("Where", op("IsNaN", weights), zero, weights)
    result = op("MatMul", weights, value)
    if inference.get_rank(get_input(node)) == 3:
        result = builder.reshape(builder.transpose(result, HEADS_FIRST), inference.get_shape(node.outputs[0]))
    return Patch(
        {old: new for old, new in zip(node.outputs, (result, *presents), strict=False) if is_used(old)},
        events=[KernelDecomposed()],
    )


def _is_already_lowered(node: ir.Node, builder: Builder) -> bool:
    """Return whether `node` has the form that the lowering emits for a quantized model."""
    is_multi_head_without_cache = len(node.outputs) == 1 and get_attribute(node, "q_num_heads", 0) == get_attribute(
        node, "kv_num_heads"
    )
    op_names = builder.inference.memoize("kinds", lambda: set(map(get_op_name, builder.model.graph.all_nodes())))
    return (
        is_multi_head_without_cache
        and builder.target.has_capability(Feature.FAST_STANDARD_ATTENTION)
        and not op_names.isdisjoint(_QUANTIZED_MATMULS)
    )


def _ensure_head_axis(x: ir.Value, heads: int, builder: Builder) -> ir.Value:
    if builder.inference.get_rank(x) == 4:
        builder.inference.get_static_size(x, 3)  # raises unless the head size is static, which fusion requires
        return x
    return split_heads(x, heads, builder)

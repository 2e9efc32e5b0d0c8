"""Decomposes operators with embedded weights into MatMul and Gather, which can be quantized."""

from dataclasses import replace
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from onnxweld.graph.nodes import FLOAT_DTYPES, Array, get_attribute, get_constant_tensor, get_input, get_producer
from onnxweld.ops import (
    EMBED_NORM,
    LAYER_NORM,
    PROJECTING_ATTENTION,
    get_definition,
    get_operand,
    get_operands,
    require_operand,
)
from onnxweld.rewrite.builder import Builder
from onnxweld.rewrite.rule import Patch, Rule, rule
from onnxweld.transforms.decompose.kernels import replace_with_multi_head
from onnxweld.transforms.lower.masks import is_portable_key_mask


@rule("decompose-gemm", "Gemm")
def decompose_gemm(node: ir.Node, builder: Builder) -> ir.Value | None:
    if not builder.spec.precision.quantizes_weights or not _is_float_weight(require_operand(node, "weights")):
        return None
    x, weight = (
        builder.transpose(get_input(node, index), [1, 0] if get_attribute(node, flag, 0) else [0, 1])
        for index, flag in enumerate(("transA", "transB"))
    )
    output, bias = (
        builder.emit_scaled(builder.op("MatMul", x, weight), get_attribute(node, "alpha", 1.0)),
        get_operand(node, "bias"),
    )
    return (
        output
        if bias is None
        else builder.op("Add", output, builder.emit_scaled(bias, get_attribute(node, "beta", 1.0)))
    )


@rule("decompose-attention", [PROJECTING_ATTENTION])
def decompose_attention(node: ir.Node, builder: Builder) -> Patch | None:
    x, weight, mask = require_operand(node, "x"), require_operand(node, "weights"), get_operand(node, "key_mask")
    packed_weights = get_constant_tensor(weight)
    if packed_weights is None or get_attribute(node, "do_rotary") or get_attribute(node, "past_present_share_buffer"):
        return None
    if mask is not None and not is_portable_key_mask(mask, x, builder.inference):
        return None

    def slice_columns(selection: slice) -> Array:
        return packed_weights.numpy()[:, selection]

    in_features, out_features = packed_weights.shape.numpy()
    widths, projected = list(get_attribute(node, "qkv_hidden_sizes") or [out_features // 3] * 3), []
    for part, width, stop in zip(("query", "key", "value"), widths, np.cumsum(widths), strict=True):
        compute = partial(slice_columns, slice(stop - width, stop))
        matrix = builder.emit_lazy_weight(
            (weight, stop), f"{weight.name}_{part}", packed_weights.dtype, [in_features, width], compute
        )
        projected.append(builder.op("MatMul", x, matrix))
    return replace_with_multi_head(node, projected, get_operand(node, "bias"), builder)


@rule("decompose-embedding", [EMBED_NORM])
def decompose_embedding(node: ir.Node, builder: Builder) -> Patch | None:
    inputs = get_operands(node)
    if get_constant_tensor(inputs.get("word_table")) is None:
        return None
    (batch, tokens), mask = builder.inference.get_shape(inputs["ids"]), inputs.get("mask")
    inputs.setdefault("positions", builder.op("Range", 0, builder.emit_size(tokens), 1))
    lookups = [(inputs.get(table), inputs.get(ids)) for ids, table in get_definition(node).lookups.items()]
    embedding_sum = reduce(
        partial(builder.op, "Add"), [builder.op("Gather", *pair) for pair in lookups if None not in pair]
    )
    normalized = builder.op(
        LAYER_NORM,
        embedding_sum,
        inputs["gain"],
        inputs.get("shift"),
        axis=-1,
        epsilon=get_attribute(node, "epsilon", 1e-12),
    )
    lengths = (
        builder.expand(builder.emit_constant(np.int32(0)), [batch])
        if mask is None
        else builder.reduce("ReduceSum", mask, 1)
    )
    return Patch(dict(zip(node.outputs, (normalized, lengths, embedding_sum), strict=False)))


def _is_float_weight(weight: ir.Value) -> bool:
    transpose = get_producer(weight, "Transpose")
    weight_tensor = get_constant_tensor(get_input(transpose) if transpose else weight)
    return weight_tensor is not None and weight_tensor.dtype in FLOAT_DTYPES


def _enable_for_pruning_or_quantization(decomposition: Rule) -> Rule:
    def rewrite(node: ir.Node, builder: Builder) -> Patch | ir.Value | None:
        spec = builder.spec
        is_enabled = spec.precision.quantizes_weights or spec.interface.skip_padding or spec.interface.pool
        return decomposition.rewrite(node, builder) if is_enabled else None

    return replace(decomposition, rewrite=rewrite)


# Pruning and quantization cannot access weights inside a fused kernel.
WEIGHT_EXPOSING_RULES = (
    _enable_for_pruning_or_quantization(decompose_attention),
    _enable_for_pruning_or_quantization(decompose_embedding),
)

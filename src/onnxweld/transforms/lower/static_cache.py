"""A fixed-size KV cache, into which each step scatters its keys and values."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxweld.graph.nodes import INT32, INT64, get_attribute, get_input, get_producer, get_sole_consumer
from onnxweld.ops import GQA, MHA, Feature
from onnxweld.rewrite.builder import Builder
from onnxweld.rewrite.rule import Patch, rule
from onnxweld.transforms.lower.masks import emit_attention_bias
from onnxweld.transforms.lower.operands import LoweredAttention, find_rank4_kv
from onnxweld.transforms.recognize.mask import ABSORBING_FILL
from onnxweld.transforms.sdpa import Sdpa

STATIC_CACHE_RULE = "static-cache"


@rule(STATIC_CACHE_RULE, "ScatterND")
def scatter_in_place(node: ir.Node, builder: Builder) -> Patch | None:
    """Remove the Transposes around a cache update, so that nothing is copied if past and present share a buffer."""
    inference, op, input_transpose = builder.inference, builder.op, get_producer(get_input(node), "Transpose")
    output_transpose = get_sole_consumer(node.outputs[0], "Transpose")
    if (
        not input_transpose
        or not output_transpose
        or not get_input(input_transpose).is_graph_input()
        or get_attribute(node, "reduction", "none") != "none"
    ):
        return None
    order, positions = tuple(get_attribute(input_transpose, "perm", ())), get_input(node, 1)
    if (
        len(order) != 4
        or order[0] != 2
        or [order[axis] for axis in get_attribute(output_transpose, "perm", ())] != [0, 1, 2, 3]
    ):
        return None
    if inference.get_shape(positions)[1:] != (1,):
        return None
    updates = builder.transpose(get_input(node, 2), get_attribute(output_transpose, "perm"))
    batch, heads, tokens, _ = inference.get_shape(updates)
    for update_size, cache_size in zip((batch, heads), inference.get_shape(get_input(input_transpose)), strict=False):
        inference.shape_env.require_equal(update_size, cache_size)
    row_indices, head_indices = (op("Range", 0, builder.emit_size(count), 1) for count in (batch, heads))
    parts = (builder.unsqueeze(row_indices, 1, 2, 3), builder.unsqueeze(head_indices, 1, 2), positions)
    indices = builder.concat([builder.expand(part, [batch, heads, tokens, 1]) for part in parts], 3)
    return Patch({output_transpose.outputs[0]: op("ScatterND", get_input(input_transpose), indices, updates)})


def is_static_cache(value: ir.Value) -> bool:
    update = get_producer(value, "ScatterND", "ScatterElements", "TensorScatter")
    return update is not None and get_input(update).is_graph_input()


def lower_with_static_cache(sdpa: Sdpa, builder: Builder) -> LoweredAttention | None:
    """Attend only up to the last unmasked key. For one query, GroupQueryAttention reads the cache without a copy."""
    caches = (
        find_rank4_kv(sdpa, builder) if builder.target.supports_kernel(Feature.READ_ONLY_CACHE, sdpa.dtype) else None
    )
    if (
        not caches
        or not all(map(is_static_cache, caches))
        or sdpa.has_cache
        or sdpa.head_size % 8
        or builder.target.converts_to_fp16
    ):
        return None
    bias = emit_attention_bias(sdpa, builder, band=True, padding=True)
    if bias is None or sdpa.softcap or sdpa.head_sink:
        return None
    op, (batch, heads, queries, keys) = builder.op, sdpa.grid
    masked_threshold = builder.emit_typed_constant(ABSORBING_FILL, sdpa.dtype)
    all_have_keys = op("Greater", builder.reduce("ReduceMin", builder.reduce("ReduceMax", bias, 3)), masked_threshold)
    # A fully masked query returns the mean of all values.
    is_attended = op(
        "Or", op("Greater", builder.reduce("ReduceMax", bias, 0, 1, 2), masked_threshold), op("Not", all_have_keys)
    )
    key_counts = op("Mul", builder.cast(is_attended, INT64), op("Range", 1, builder.emit_size(keys + 1), 1))
    used_length = op(
        "Max",
        builder.reduce("ReduceMax", key_counts, keepdims=True),
        op("Min", *map(builder.emit_shape, ([queries], [keys]))),
    )
    bias = op("Slice", bias, [0], used_length, [3])

    def emit_in_place() -> Sequence[ir.Value]:
        empty = op("Slice", sdpa.query, [0, 0], [0, sdpa.kv_heads * sdpa.head_size], [1, 2])
        kernel_operands = {
            **{"query": sdpa.query, "key": empty, "value": empty, "past_key": caches[0], "past_value": caches[1]},
            "seqlens_k": builder.expand(builder.cast(op("Sub", used_length, 1), INT32), [batch]),
            "total_sequence_length": builder.cast(builder.squeeze(used_length), INT32),
            "attention_bias": bias,
        }
        return builder.emit_kernel(
            GQA, kernel_operands, num_heads=sdpa.heads, kv_num_heads=sdpa.kv_heads, scale=sdpa.scale, causal=0
        )

    def emit_copying() -> Sequence[ir.Value]:
        kv_head_indices = np.arange(sdpa.heads) * sdpa.kv_heads // sdpa.heads
        key, value = (op("Gather", op("Slice", x, [0], used_length, [2]), kv_head_indices, axis=1) for x in caches)
        kernel_operands = {"query": sdpa.query, "key": key, "value": value, "attention_bias": bias}
        return builder.emit_kernel(MHA, kernel_operands, num_heads=sdpa.heads, scale=sdpa.scale)

    is_decode_step = op("And", op("Equal", builder.emit_size(queries), 1), all_have_keys)
    [context] = builder.emit_if(is_decode_step, [sdpa.dtype], emit_in_place, emit_copying)
    return LoweredAttention(
        [op("Reshape", context, builder.emit_shape([batch, queries, heads * sdpa.value_size]))], GQA
    )

"""Fused rotary embedding.

The cosines and sines that the graph computes become the kernel's table, with one row per token of the current run.
This is correct for any positions and any scaling, and no precomputed table limits the context length.
"""

from typing import Any

import onnx_ir as ir

from onnxweld.analysis.views import View
from onnxweld.ops import ROTARY, STANDARD_ROTARY, Feature
from onnxweld.rewrite.builder import Builder
from onnxweld.rewrite.rule import Patch, Region, rule
from onnxweld.transforms.recognize.rope import Rope, RotaryTable, recognize_rope


@rule("rope", "Add Concat Reshape")
def fuse_rope(node: ir.Node, builder: Builder) -> Patch | None:
    inference = builder.inference
    rope = recognize_rope(node, inference)
    if rope is None:
        return None
    batch, tokens, heads, head_size = rope.x.shape
    assert isinstance(heads, int)
    cos, sin = (_emit_table(table, rope, builder) for table in (rope.cos, rope.sin))
    merged = builder.emit_view(rope.x.reshape([batch, tokens, heads * head_size]))
    rotated = lower_rotation(merged, cos, sin, heads, builder, interleaved=rope.interleaved)
    if rotated is None:
        return None
    result = (
        View.from_value(rotated, inference).reshape(rope.x.shape).transpose(0, 3 - rope.head_axis, rope.head_axis, 3)
    )
    return Patch(
        {rope.result: builder.emit_view(result.reshape(inference.get_shape(rope.result)))}, Region([rope.x.source])
    )


def lower_rotation(
    hidden: ir.Value, cos: ir.Value, sin: ir.Value, heads: int, builder: Builder, *, interleaved: bool
) -> ir.Value | None:
    """Emit the rotary kernel for `hidden`, or return None if the target has none.

    `hidden` is [batch, tokens, heads * size]; `cos` and `sin` are [1 or batch, tokens, pairs].
    """
    inference, target = builder.inference, builder.target
    (batch, tokens, width), (rows, _, pairs) = inference.get_shape(hidden), inference.get_shape(cos)
    if 2 * pairs * heads != width and not target.has_capability(Feature.PARTIAL_ROTARY):
        return None
    attributes: dict[str, Any] = {
        "interleaved": int(interleaved),
        "num_heads": heads,
        "rotary_embedding_dim": 2 * pairs,
    }
    if target.supports_kernel(STANDARD_ROTARY, inference.get_dtype(hidden)):
        cos, sin = (builder.expand(table, [batch, tokens, pairs]) for table in (cos, sin))
        return builder.emit_kernel(STANDARD_ROTARY, {"x": hidden, "cos": cos, "sin": sin}, **attributes)[0]
    if not target.supports_kernel(ROTARY, inference.get_dtype(hidden)):
        return None
    positions = builder.emit_constant([0])  # one start position for the entire batch
    if rows != 1 and builder.spec.target.graph_capture:
        positions = builder.expand(_emit_row_indices(cos, builder), [batch, tokens])
    elif rows != 1:
        row_indices = builder.op("Range", 0, builder.emit_size(rows * tokens), 1)
        positions = builder.expand(builder.reshape(row_indices, [rows, tokens]), [batch, tokens])
    cos, sin = (builder.reshape(table, [rows * tokens, pairs]) for table in (cos, sin))
    return builder.emit_kernel(ROTARY, {"x": hidden, "positions": positions, "cos": cos, "sin": sin}, **attributes)[0]


def _emit_row_indices(table: ir.Value, builder: Builder) -> ir.Value:
    """Emit 0, 1, 2... over the [batch, tokens] of `table`, without a Shape node, which a captured graph cannot run."""
    op, row_maxima = builder.op, builder.reduce("ReduceMax", table, 2)
    ones = builder.cast(op("Equal", row_maxima, row_maxima), ir.DataType.INT32)
    row_offsets = op("CumSum", builder.reduce("ReduceSum", ones, 1, keepdims=True), 0, exclusive=1)
    return builder.cast(op("Add", row_offsets, op("CumSum", ones, 1, exclusive=1)), ir.DataType.INT64)


def _emit_table(table: RotaryTable, rope: Rope, builder: Builder) -> ir.Value:
    """Emit `table` with shape [1 or batch, tokens, pairs]."""
    shape = (1, 1, 1, *builder.inference.get_shape(table.value))[-4:]
    rows, tokens, lanes = shape[0], shape[3 - rope.head_axis], table.lanes
    if builder.spec.target.graph_capture:  # a captured graph has no sizes to broadcast to
        for table_size, input_size in zip((rows, tokens), rope.x.shape, strict=False):
            if table_size != 1:
                builder.inference.shape_env.assume_equal(table_size, input_size)
    values = builder.reshape(table.value, [rows, tokens, shape[3]])
    if lanes == tuple(range(lanes[0], lanes[-1] + 1)):
        values = builder.slice(values, 2, lanes[0], lanes[-1] + 1)
    else:
        values = builder.op("Gather", values, lanes, axis=2)
    return builder.emit_scaled(builder.expand_to(values, [rows, rope.x.shape[1], len(lanes)]), table.sign)

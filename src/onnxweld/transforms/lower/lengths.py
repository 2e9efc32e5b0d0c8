"""The sequence lengths that kernels take instead of a mask."""

import numpy as np
import onnx_ir as ir

from onnxweld.algebra.dims import Dim, Shape
from onnxweld.graph.nodes import INT32, get_input, get_producer
from onnxweld.ops import get_operand
from onnxweld.rewrite.builder import Builder


def emit_full_lengths(grid: Shape, builder: Builder, *, chunks: bool) -> dict[str, ir.Value | None]:
    """Emit GroupQueryAttention's length operands with every row full, which is correct for a mask passed as a bias.

    With `chunks`, a batch may append several tokens to a cache, for which the kernel requires `query_seqlens`.
    """
    batch, _, queries, keys = grid

    def emit_per_row(size: Dim) -> ir.Value:
        return builder.expand(builder.cast(builder.emit_shape([size]), INT32), [batch])

    return {
        "seqlens_k": emit_per_row(keys - 1),
        "total_sequence_length": builder.cast(builder.emit_size(keys), INT32),
        "query_seqlens": emit_per_row(queries) if chunks else None,
    }


def emit_right_padded_lengths(mask: ir.Value, builder: Builder) -> dict[str, ir.Value | None]:
    """Emit GroupQueryAttention's length operands from `mask` alone, so that the cache buffer may have any size."""
    lengths = emit_row_lengths(mask, builder)
    return {
        "seqlens_k": builder.op("Sub", lengths, np.int32(1)),
        "total_sequence_length": builder.reduce("ReduceMax", lengths),
    }


def emit_row_lengths(mask: ir.Value, builder: Builder) -> ir.Value:
    return builder.reduce("ReduceSum", builder.cast(mask, INT32), 1)


def find_length_source_mask(node: ir.Node) -> ir.Value | None:
    """Return the int32 mask from which the length operands of the attention `node` are computed, if any."""
    max_length = get_producer(get_operand(node, "total_sequence_length"), "ReduceMax")
    lengths = get_producer(get_input(max_length) if max_length else get_operand(node, "key_mask"), "ReduceSum")
    return get_input(lengths) if lengths else None

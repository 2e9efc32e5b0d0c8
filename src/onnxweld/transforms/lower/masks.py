"""Emits the mask operands of attention kernels. The builder shares them between layers."""

from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from onnxweld.algebra.dims import Dim, get_sole_atom
from onnxweld.analysis.inference import Inference
from onnxweld.analysis.views import HEADS_FIRST
from onnxweld.graph.nodes import BOOL, INT64, get_dtype_min
from onnxweld.ops import Feature
from onnxweld.rewrite.builder import Builder
from onnxweld.transforms.recognize.mask import Band
from onnxweld.transforms.sdpa import Sdpa

BAND_FILL = -1e30  # masks any score, yet stays finite when the lowest float is added for padding


def emit_band_mask(band: Band, queries: Dim, keys: Dim, builder: Builder) -> ir.Value:
    """Emit the boolean [queries, keys] mask of `band`, with the last query aligned to the last key."""
    op = builder.op
    query_positions = op("Range", builder.emit_size(keys - queries), builder.emit_size(keys), 1)
    distance = op("Sub", op("Range", 0, builder.emit_size(keys), 1), builder.unsqueeze(query_positions, 1))
    limits = [] if band.after is None else [op("Less", distance, band.after + 1)]
    limits += [] if band.before is None else [op("Greater", distance, -band.before - 1)]
    return limits[0] if len(limits) == 1 else op("And", *limits)


def emit_boolean_key_mask(key_mask: ir.Value, keys: Dim, builder: Builder) -> ir.Value:
    """Convert a kernel's `key_mask` operand, flags or row lengths, to boolean [batch, 1, 1 or queries, keys]."""
    rank = builder.inference.get_rank(key_mask)
    if rank > 1:
        return builder.unsqueeze(builder.cast(key_mask, BOOL), *range(1, 5 - rank))
    lengths = builder.unsqueeze(builder.cast(key_mask, INT64), 1, 2, 3)
    return builder.op("Less", builder.op("Range", 0, builder.emit_size(keys), 1), lengths)


def is_portable_key_mask(key_mask: ir.Value, query: ir.Value, inference: Inference) -> bool:
    """Return whether all kernels interpret `key_mask` equally: flags per key, or one length per row of `query`."""
    if inference.get_rank(key_mask) != 1:
        return inference.get_rank(key_mask) <= 3
    [size] = inference.get_shape(key_mask)
    if size == inference.get_shape(query)[0]:
        return True
    # Lengths that are computed from another input, or are an input, have a separate size symbol.
    origin = inference.origins.get(get_sole_atom(size) or "")
    if origin is None or origin[1] != 0:
        return False
    return inference.get_rank(origin[0]) > 1 or inference.shape_env.assume_equal(size, inference.get_shape(query)[0])


def emit_attention_bias(
    sdpa: Sdpa, builder: Builder, *, band: bool, padding: bool, floor: float = -np.inf
) -> ir.Value | None:
    """Emit the sum of the attention bias and, if requested, the `band` and `padding` masks. No fill is below `floor`.

    Its shape is [batch, heads, queries, keys], where the first two may be 1 if the target broadcasts them.
    """
    dtype, addends = sdpa.dtype, []
    if band and sdpa.band != Band():
        band_mask = builder.unsqueeze(emit_band_mask(sdpa.band, sdpa.grid[2], sdpa.grid[3], builder), 0, 1)
        addends.append(builder.emit_additive_mask(band_mask, dtype, max(BAND_FILL, floor)))
    if padding and sdpa.key_mask:
        addends.append(builder.emit_additive_mask(builder.unsqueeze(sdpa.key_mask, 1, 2), dtype, max(sdpa.fill, floor)))
    if sdpa.attention_bias:
        addends.append(sdpa.attention_bias)
    if not addends:
        return None
    total = reduce(partial(builder.op, "Add"), addends)
    if sdpa.attention_bias and sdpa.zeroes_masked_rows:
        total = builder.op("Max", total, builder.emit_typed_constant(get_dtype_min(dtype), dtype))
    bias_shape = (
        builder.inference.get_shape(total) if builder.target.has_capability(Feature.BROADCAST_BIAS) else sdpa.grid
    )
    leading_dims = [1 if size == 1 else grid_size for size, grid_size in zip(bias_shape, sdpa.grid[:2], strict=False)]
    return builder.expand_to(total, [*leading_dims, *sdpa.grid[2:]])


def zero_masked_rows(context: ir.Value, sdpa: Sdpa, builder: Builder) -> ir.Value:
    """Multiply `context` by zero for fully masked queries, on whose result the kernels disagree."""
    op, (batch, heads, queries, keys), masks = builder.op, sdpa.grid, []
    if sdpa.band != Band():
        masks.append(builder.unsqueeze(emit_band_mask(sdpa.band, queries, keys, builder), 0, 1))
    if sdpa.key_mask and sdpa.fill == -np.inf:
        masks.append(builder.unsqueeze(sdpa.key_mask, 1, 2))
    if sdpa.attention_bias:
        masks.append(op("Greater", sdpa.attention_bias, builder.emit_typed_constant(-np.inf, sdpa.dtype)))
    if not masks:
        return context
    has_unmasked_key = builder.reduce(
        "ReduceMax", builder.cast(reduce(partial(op, "And"), masks), sdpa.dtype), 3, keepdims=True
    )
    if builder.inference.get_shape(has_unmasked_key)[1] == 1:
        return op("Mul", context, builder.squeeze(has_unmasked_key, 1))
    by_head = builder.reshape(context, [batch, queries, heads, sdpa.value_size])
    return builder.reshape(
        op("Mul", by_head, builder.transpose(has_unmasked_key, HEADS_FIRST)), builder.inference.get_shape(context)
    )

"""Attention variants that are faster only on long sequences. An If selects them, so short ones are not slowed."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxweld.analysis.signature import Ids
from onnxweld.graph.nodes import BOOL, FLOAT_DTYPES, INT32, get_constant_tensor, get_dtype_min, get_input, get_op_name
from onnxweld.ops import GQA, MHA, QUANTIZED_GATHER, SDPA, Feature
from onnxweld.rewrite.builder import Builder
from onnxweld.rewrite.events import LongSequenceBranchAdded
from onnxweld.rewrite.rule import Patch, rule
from onnxweld.transforms.lower.attention import find_kernel
from onnxweld.transforms.lower.grouped import can_use_row_lengths
from onnxweld.transforms.lower.masks import BAND_FILL, emit_band_mask
from onnxweld.transforms.lower.multi_head import find_fusable_projection
from onnxweld.transforms.recognize.integer_linear import recognize_integer_projection
from onnxweld.transforms.recognize.mask import ABSORBING_FILL, Band
from onnxweld.transforms.sdpa import Sdpa

LONG_INPUTS_RULE = "long-inputs"
_BLOCK_SIZE = 64  # queries
_SHORT_POSITION_TABLE_ROWS = range(17, 1027)  # row counts of a position embedding; a token type embedding has fewer


@rule(LONG_INPUTS_RULE, [SDPA])
def add_blocked_attention_branch(node: ir.Node, builder: Builder) -> Patch | None:
    """Compute two-sided band attention in blocks: each block of queries, with its keys, becomes a row of the batch."""
    sdpa = Sdpa.from_node(node, builder.inference)
    before, after, tokens = sdpa.band.before, sdpa.band.after, sdpa.grid[2]
    if not _is_eligible(sdpa, builder) or before is None or not after or min(before, after) < 0:
        return None
    threshold = 2 * (before + _BLOCK_SIZE + after)
    is_absorbing = sdpa.key_mask is None or sdpa.fill <= max(ABSORBING_FILL, get_dtype_min(sdpa.dtype))
    if (
        builder.inference.shape_env.is_at_most(tokens, threshold)
        or not is_absorbing
        or (sdpa.zeroes_masked_rows and sdpa.key_mask)
    ):
        return None

    def emit_dense_attention() -> Sequence[ir.Value]:
        bias = _emit_short_band_bias(sdpa, threshold, node, builder)
        return replace(sdpa, band=Band(), attention_bias=bias).emit(builder)

    is_long = builder.op("Greater", builder.emit_size(tokens), threshold)
    outputs = builder.emit_if(
        is_long, [sdpa.dtype], lambda: [_emit_blocked_attention(sdpa, before, after, builder)], emit_dense_attention
    )
    return _make_patch(node, outputs[0], threshold, builder)


@rule(LONG_INPUTS_RULE, [SDPA])
def add_unmasked_attention_branch(node: ir.Node, builder: Builder) -> Patch | None:
    """Add a branch without the mask for unpadded inputs, since a mask disables the linear-memory flash kernel."""
    sdpa, op = Sdpa.from_node(node, builder.inference), builder.op
    tokens, threshold, kernel = sdpa.grid[2], builder.target.flash_attention_threshold, find_kernel(sdpa, builder)
    if kernel == MHA:
        is_profitable = bool(sdpa.key_mask or sdpa.has_short_rows) and sdpa.band == Band()
    else:
        is_profitable = kernel == GQA and bool(sdpa.key_mask) and not can_use_row_lengths(sdpa)
    if (
        not is_profitable
        or not _is_eligible(sdpa, builder)
        or builder.inference.shape_env.is_at_most(tokens, threshold)
    ):
        return None
    if not builder.inference.memoize("is long", lambda: _accepts_long_sequences(builder)):
        return None
    if any(recognize_integer_projection(x, builder.inference) for x in sdpa.qkv):
        return None  # QAttention fuses those projections
    can_drop_mask = op("Greater", builder.emit_size(tokens), threshold)
    if sdpa.key_mask:
        can_drop_mask = op(
            "And", can_drop_mask, builder.cast(builder.reduce("ReduceMin", builder.cast(sdpa.key_mask, INT32)), BOOL)
        )
    projection = find_fusable_projection(sdpa, builder) if kernel == MHA else None

    def emit_attention(variant: Sdpa) -> Sequence[ir.Value]:
        query, key, value = projection.emit_outputs(builder) if projection else sdpa.qkv
        return replace(variant, query=query, key=key, value=value).emit(builder)

    unmasked = replace(sdpa, key_mask=None, right_padded_mask=None, has_short_rows=False, zeroes_masked_rows=False)
    outputs = builder.emit_if(
        can_drop_mask, [sdpa.dtype], partial(emit_attention, unmasked), partial(emit_attention, sdpa)
    )
    return _make_patch(node, outputs[0], threshold, builder)


def _make_patch(node: ir.Node, context: ir.Value, token_threshold: int, builder: Builder) -> Patch:
    """Replace `node` by `context`, adding a Reshape if a later shape inference could not recover its shape."""
    shape = builder.inference.get_shape(node.outputs[0])
    sizes = builder.emit_shape(shape)
    is_known = (
        builder.inference.get_value_info(context).shape is not None and builder.inference.get_shape(context) == shape
    )
    return Patch(
        {node.outputs[0]: context if is_known else builder.op("Reshape", context, sizes)},
        events=[LongSequenceBranchAdded(token_threshold)],
    )


def _is_eligible(sdpa: Sdpa, builder: Builder) -> bool:
    is_self_attention = sdpa.one_key_per_query and not sdpa.has_cache and sdpa.attention_bias is None
    is_supported = (
        builder.target.has_capability(Feature.LONG_SEQUENCE_BRANCH)
        and not builder.target.converts_to_fp16
        and builder.opset >= 13
    )
    return is_supported and is_self_attention and not (sdpa.softcap or sdpa.head_sink)


def _accepts_long_sequences(builder: Builder) -> bool:
    """Return whether the model takes token ids and has no position embedding that limits it to short sequences."""
    tables = (
        get_constant_tensor(get_input(node)) for node in builder.model.graph if get_op_name(node) in ("Gather", "Slice")
    )
    row_counts = sorted(
        table.shape.numpy()[0] for table in tables if table and table.dtype in FLOAT_DTYPES and len(table.shape) == 2
    )
    is_quantized = any(get_op_name(node) == QUANTIZED_GATHER for node in builder.model.graph)
    is_short = any(count in _SHORT_POSITION_TABLE_ROWS for count in (row_counts if is_quantized else row_counts[:-1]))
    return bool(builder.signature.get_inputs_by_role(Ids)) and not is_short


def _emit_short_band_bias(sdpa: Sdpa, threshold: int, outer_node: ir.Node, builder: Builder) -> ir.Value:
    """Emit the band bias in front of `outer_node`, once for all layers, and for at most `threshold` tokens."""
    tokens = sdpa.grid[2]
    with builder.preserve_insertion_point():
        builder.set_insertion_point(outer_node)
        length = builder.inference.shape_env.get_minimum(tokens, threshold)
        bias = builder.emit_additive_mask(emit_band_mask(sdpa.band, length, length, builder), sdpa.dtype, BAND_FILL)
        bias = builder.unsqueeze(bias, 0, 1)
    return builder.op("Reshape", bias, builder.emit_shape([1, 1, tokens, tokens]))


def _emit_blocked_attention(sdpa: Sdpa, before: int, after: int, builder: Builder) -> ir.Value:
    op, (batch, _, tokens, _) = builder.op, sdpa.grid
    block_count, span = (
        builder.inference.shape_env.floor_divide(tokens + _BLOCK_SIZE - 1, _BLOCK_SIZE),
        before + _BLOCK_SIZE + after,
    )
    starts = builder.unsqueeze(op("Mul", op("Range", 0, builder.emit_size(block_count), 1), _BLOCK_SIZE), 1)
    query_indices, key_indices = op("Add", starts, np.arange(_BLOCK_SIZE)), op("Add", starts, np.arange(span) - before)
    clamped_indices = op("Min", op("Max", key_indices, 0), last_index := builder.emit_size(tokens - 1))

    def gather_blocks(source: ir.Value, indices: ir.Value, length: int) -> ir.Value:
        return builder.reshape(
            op("Gather", source, indices, axis=1),
            [batch * block_count, length, *builder.inference.get_shape(source)[2:]],
        )

    key_mask = builder.expand(
        builder.unsqueeze(op("Equal", key_indices, clamped_indices), 0), [batch, block_count, span]
    )
    key_mask = op("And", key_mask, op("Gather", sdpa.key_mask, clamped_indices, axis=1)) if sdpa.key_mask else key_mask
    distance = np.arange(span) - np.arange(_BLOCK_SIZE)[:, None]
    band = np.where((distance >= 0) & (distance <= before + after), 0, max(BAND_FILL, get_dtype_min(sdpa.dtype)))
    [context] = replace(
        sdpa,
        query=gather_blocks(sdpa.query, op("Min", query_indices, last_index), _BLOCK_SIZE),
        key=gather_blocks(sdpa.key, clamped_indices, span),
        value=gather_blocks(sdpa.value, clamped_indices, span),
        key_mask=builder.reshape(key_mask, [batch * block_count, span]),
        right_padded_mask=None,
        attention_bias=builder.emit_typed_constant(band[None, None], sdpa.dtype),
        band=Band(),
        fill=-np.inf,
        one_key_per_query=False,
        zeroes_masked_rows=False,
        grid=(batch * block_count, sdpa.heads, _BLOCK_SIZE, span),
    ).emit(builder)
    context = builder.reshape(context, [batch, block_count * _BLOCK_SIZE, sdpa.heads * sdpa.value_size])
    return op("Slice", context, [0], builder.emit_shape([tokens]), [1])

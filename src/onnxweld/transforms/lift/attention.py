"""Lifts a Softmax and the MatMul nodes around it to SDPA."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxweld.algebra.dims import Dim
from onnxweld.analysis.assumptions import BinaryMask
from onnxweld.analysis.signature import Memory, PaddingMask
from onnxweld.analysis.views import HEADS_FIRST, View, strip_reshapes
from onnxweld.graph.interpreter import RESHAPE_OPS
from onnxweld.graph.nodes import (
    describe_node,
    find_ancestors,
    get_input,
    get_inputs,
    get_producer,
    get_sole_consumer,
    split_op_name,
)
from onnxweld.graph.refusal import RefusalError
from onnxweld.ops import MHA
from onnxweld.rewrite.builder import Builder
from onnxweld.rewrite.events import AssumptionMade, FusedAttention, PaddingMaskMatched
from onnxweld.rewrite.rule import Patch, Region, rule
from onnxweld.transforms.lift.masks import (
    can_mask_keys,
    can_row_be_all_infinite,
    emit_attention_bias,
    emit_key_mask,
    emit_source_mask,
    emit_term_on_grid,
    find_right_padded_mask,
)
from onnxweld.transforms.lower.attention import lower, select_kernel
from onnxweld.transforms.lower.static_cache import is_static_cache
from onnxweld.transforms.recognize.attention import Attention, recognize_attention
from onnxweld.transforms.recognize.mask import Band, reduce_mask
from onnxweld.transforms.recognize.scores import read_scores
from onnxweld.transforms.sdpa import Sdpa, merge_heads

_MAX_HINTS = 6


@rule("attention", "Softmax")
def lift_attention(node: ir.Node, builder: Builder) -> Patch:
    attention = _recognize_for_target(node, builder)
    sdpa = _build_sdpa(attention, builder)
    kernel = select_kernel(sdpa, node, builder)  # raises RefusalError if no kernel supports it
    patch = _build_patch(attention, sdpa, builder)
    mask = attention.mask
    record = FusedAttention(
        describe_node(node),
        split_op_name(kernel)[1],
        sdpa.heads,
        sdpa.kv_heads,
        sdpa.head_size,
        sdpa.scale,
        sdpa.softcap,
        mask.describe(),
        sdpa.has_cache,
    )
    padding_events = [PaddingMaskMatched()] if mask.padding else []
    return replace(patch, events=[record, *padding_events, *patch.events])


@rule("attention-form", "Softmax")
def canonicalize_attention(node: ir.Node, builder: Builder) -> Patch | None:
    """Rewrite attention in the canonical decomposed form that other compilers match, if the target has no kernel."""
    if builder.target.has_capability(MHA):
        return None
    attention = _recognize_for_target(node, builder)
    return None if attention.sinks else _build_patch(attention, _build_sdpa(attention, builder), builder)


def _recognize_for_target(softmax: ir.Node, builder: Builder) -> Attention:
    attention = _recognize_with_hints(softmax, builder)
    if _assume_kernel_preconditions(attention, builder):
        builder.inference.clear_cache()
        attention = recognize_attention(softmax, builder.inference)
    if (
        (builder.spec.interface.skip_padding or builder.spec.interface.pool)
        and attention.mask.bias
        and not attention.mask.padding
    ):
        mask = reduce_mask(
            attention.mask.terms, attention.grid, attention.dtype, builder.inference, for_real_queries=True
        )
        attention = replace(attention, mask=mask) if mask.padding and mask.bias else attention
    if attention.caches and not _can_fuse_cache_update(attention, builder):
        attention = replace(attention, caches=None)
    return attention


def _recognize_with_hints(softmax: ir.Node, builder: Builder) -> Attention:
    """Recognize attention. If that fails, retry with as few assumed axis equalities as possible."""
    inference = builder.inference

    def try_with_equalities(pairs: Sequence[tuple[Dim, Dim]]) -> Attention | None:
        inference.roll_back()
        inference.begin()
        for left, right in pairs:
            inference.shape_env.assume_equal(left, right)
        inference.clear_cache()
        try:
            return recognize_attention(softmax, inference)
        except RefusalError:
            return None

    try:
        without_hints: Attention | None = recognize_attention(softmax, inference)
    except RefusalError as refusal:
        if refusal.actual not in RESHAPE_OPS:
            read_scores(get_input(softmax), inference)  # raises RefusalError if no MatMul precedes the Softmax
        without_hints = None
    if without_hints is not None and not _has_padding_in_bias(without_hints, builder):
        return without_hints
    inference.roll_back()
    pairs = inference.shape_env.find_likely_equal_pairs()[:_MAX_HINTS]
    for assumed_pairs in [*([pair] for pair in pairs), *(pairs[:count] for count in range(2, len(pairs) + 1))]:
        with_hints = try_with_equalities(assumed_pairs)
        if with_hints is not None and (without_hints is None or not _has_padding_in_bias(with_hints, builder)):
            return with_hints
    inference.roll_back()
    inference.begin()
    return recognize_attention(softmax, inference)


def _has_padding_in_bias(attention: Attention, builder: Builder) -> bool:
    if attention.mask.padding or not attention.mask.bias:
        return False
    masks = {name for name, role in builder.signature.get_inputs_by_role(PaddingMask).items() if not role.is_additive}
    nodes = find_ancestors(
        (term.value for term in attention.mask.bias), lambda value: get_producer(value, "MatMul", "Shape") is not None
    )
    return any(x.is_graph_input() and x.name in masks for node in nodes for x in get_inputs(node))


def _assume_kernel_preconditions(attention: Attention, builder: Builder) -> bool:
    """Assume the size equalities that the kernels require. Return whether any of them is new."""
    shape_env, generation = builder.inference.shape_env, builder.inference.shape_env.generation
    padding = attention.mask.padding
    if (
        padding and padding.batch_axis is not None and builder.spec.interface.padding == "right"
    ):  # one length for each row
        shape_env.assume_equal(
            builder.inference.get_shape(padding.source)[padding.batch_axis], attention.query.shape[0]
        )
    # Unless the key counts are equal, each layer of a decoder would rebuild its mask at each step.
    shared_mask = padding.source if padding else next((term.value for term in attention.mask.bias), None)
    if attention.caches and shared_mask:
        first_key_count = builder.key_count_by_mask.setdefault(shared_mask, attention.grid[3])
        if shape_env.evaluate_as_declared(first_key_count) == shape_env.evaluate_as_declared(attention.grid[3]):
            shape_env.assume_equal_cache_lengths([first_key_count, attention.grid[3]])
    for view in (attention.key, attention.value):
        source = strip_reshapes(view.source)  # heads may be folded into the queries' batch
        repeat = get_producer(source, "Expand")
        if is_static_cache(cache := strip_reshapes(get_input(repeat)) if repeat else source):
            for x in (cache, source)[: 1 + bool(repeat)]:
                shape_env.assume_equal(builder.inference.get_shape(x)[0], attention.query.shape[0])
        is_memory = source.is_graph_input() and builder.signature.inputs.get(str(source.name)) == Memory()
        if is_memory and builder.signature.carried:
            shape_env.assume_equal(builder.inference.get_shape(source)[0], attention.query.shape[0])
    if _folds_extra_rows_into_tokens(attention, builder):
        shape_env.assume_not_broadcast(attention.query.shape[0], attention.grid[0])
    return shape_env.generation != generation


def _folds_extra_rows_into_tokens(attention: Attention, builder: Builder) -> bool:
    """Return whether the heads are merged by the queries' batch size, which makes a mask with more rows invalid."""
    inference, value = builder.inference, attention.result
    while node := get_sole_consumer(value, "Transpose", *RESHAPE_OPS):
        value = node.outputs[0]
    batch, shape = attention.query.shape[0], inference.get_value_info(value).shape
    return (
        bool(shape)
        and not inference.shape_env.is_equal(batch, attention.grid[0])
        and inference.get_shape(value)[0] == batch
    )


def _build_sdpa(attention: Attention, builder: Builder) -> Sdpa:
    batch, _, queries, keys = attention.grid
    padding, caches = attention.mask.padding, attention.caches
    key, value = (cache.new for cache in caches) if caches else (attention.key, attention.value)
    attention = replace(
        attention, zeroes_masked_rows=attention.zeroes_masked_rows and can_row_be_all_infinite(attention, builder)
    )

    def emit_token_major(view: View) -> ir.Value:
        x = builder.cast(builder.emit_view(merge_heads(view)), attention.dtype)
        return builder.expand_to(x, [batch, *builder.inference.get_shape(x)[1:]])

    mask, bias_may_mask_keys = attention.mask, can_mask_keys(attention.mask.bias, builder)
    fills = [term.weight for term in mask.terms if term.keep_if is not None]
    may_mask_queries = bias_may_mask_keys or (mask.band != Band() and bool(padding))
    may_mask_queries |= mask.band != Band() and not (
        mask.band.includes_diagonal and builder.inference.shape_env.is_at_most(queries, keys)
    )
    is_all_infinite = not mask.bias and all(fill == -np.inf for fill in [*fills, *([padding.fill] if padding else [])])
    # A sink takes all the weight of a fully masked query, so that every kernel returns zero for it.
    may_mask_queries &= not attention.sinks and not (attention.zeroes_masked_rows and is_all_infinite and bool(padding))
    source_bias, source_gate = emit_source_mask(attention, builder) if may_mask_queries else (None, None)
    return Sdpa(
        query=emit_token_major(_apply_query_gain(attention, builder)),
        key=emit_token_major(key),
        value=emit_token_major(value),
        key_mask=emit_key_mask(padding, batch, keys, builder) if padding else None,
        attention_bias=emit_attention_bias(attention, builder),
        past_key=caches and caches[0].past,
        past_value=caches and caches[1].past,
        right_padded_mask=find_right_padded_mask(padding, attention.grid[0], builder),
        head_sink=builder.cast(builder.emit_view(attention.sinks), attention.dtype) if attention.sinks else None,
        source_bias=source_bias,
        source_gate=source_gate,
        origin=str(attention.softmax.name or attention.softmax.outputs[0].name),
        heads=attention.heads,
        kv_heads=attention.kv_heads,
        head_size=attention.head_size,
        value_size=attention.value_size,
        scale=attention.scale,
        softcap=attention.softcap,
        band=attention.mask.band,
        fill=padding.fill if padding else -np.inf,
        one_key_per_query=key.shape[2] == queries,
        zeroes_masked_rows=attention.zeroes_masked_rows,
        may_mask_queries=may_mask_queries,
        bias_may_mask_keys=bias_may_mask_keys,
        replacement_fill=max(fills, default=-np.inf),
        softmax_dtype=builder.inference.get_dtype(get_input(attention.softmax)),
        dtype=attention.dtype,
        grid=attention.grid,
    )


def _apply_query_gain(attention: Attention, builder: Builder) -> View:
    if attention.gain is None:
        return attention.query
    gain = builder.cast(emit_term_on_grid(attention.gain, (*attention.grid[:3], 1), builder), attention.dtype)
    return View.from_value(builder.op("Mul", builder.emit_view(attention.query), gain), builder.inference)


def _build_patch(attention: Attention, sdpa: Sdpa, builder: Builder) -> Patch:
    inference, (batch, heads, queries, _) = builder.inference, attention.grid

    def restore_source_layout(outputs: Sequence[ir.Value]) -> list[ir.Value]:
        context = View.from_value(builder.cast(outputs[0], inference.get_dtype(attention.result)), inference)
        context = context.reshape([batch, queries, heads, attention.value_size]).transpose(*HEADS_FIRST)
        context = context.swap_last_axes() if attention.transposed else context
        return [builder.reshape(builder.emit_view(context), inference.get_shape(attention.result)), *outputs[1:]]

    replaced_values = [attention.result, *(cache.present for cache in attention.caches or ())]
    region = replace(
        _build_region(attention, sdpa), emit_lowered=lambda: restore_source_layout(lower(sdpa, builder).outputs)
    )
    padding, events = attention.mask.padding, []
    if padding and padding.assumes_binary:
        events.append(AssumptionMade(BinaryMask(str(padding.source.name), str(builder.graph.name))))
    return Patch(dict(zip(replaced_values, restore_source_layout(sdpa.emit(builder)), strict=True)), region, events)


def _build_region(attention: Attention, sdpa: Sdpa) -> Region:
    key_value_sources = [attention.key.source, attention.value.source]
    if attention.caches:
        key_value_sources = [value for cache in attention.caches for value in (cache.past, cache.new.source)]
    return Region(
        operands=[attention.query.source, *key_value_sources],
        queries=attention.query.source,
        logits=get_input(attention.softmax),
        operand_std=(2 / abs(attention.scale or 1) / attention.head_size**0.5) ** 0.5,  # logits of about 2
        row_axis=-1 if attention.transposed else -2,
        boundary_lengths=[edge for edge in (sdpa.band.before, sdpa.band.after) if edge],
        zeroes_masked_rows=attention.zeroes_masked_rows,
    )


def _can_fuse_cache_update(attention: Attention, builder: Builder) -> bool:
    """Return whether the kernel can write the presents, which requires that none of its operands depends on them."""
    assert attention.caches
    terms = [*attention.mask.terms, *filter(None, [attention.gain])]
    operands = [attention.query.source, *(term.value for term in terms)]
    operands += [attention.sinks.source] if attention.sinks else []
    operands += [value for cache in attention.caches for value in (cache.past, cache.new.source)]
    key, value = (cache.present for cache in attention.caches)
    return key is not value and all(
        builder.inference.get_dtype(present) == attention.dtype and not builder.depends_on(operands, concat)
        for present in (key, value)
        if (concat := present.producer())
    )

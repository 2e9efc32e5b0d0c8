"""Emits a recognized mask as operands of SDPA. The builder shares them between layers."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxweld.algebra.dims import Dim, Shape
from onnxweld.analysis.signature import MASKING_BIAS, PaddingMask
from onnxweld.analysis.views import MOVEMENT_OPS, View
from onnxweld.graph.nodes import BOOL, FLOAT_DTYPES, INT64, get_constant, get_dtype_min, get_inputs, get_op_name
from onnxweld.graph.refusal import RefusalError
from onnxweld.rewrite.builder import Builder
from onnxweld.transforms.recognize.attention import Attention
from onnxweld.transforms.recognize.mask import REPLACING_FILL, Band, KeyPadding
from onnxweld.transforms.recognize.scores import MASKING_FILL, Term

_MAX_STEPS = 24
_FINITE_OPS = frozenset({"MatMul", "Gemm", "Relu", "Sigmoid", "Tanh", "Cos", "Sin"})
_ARITHMETIC_OPS = MOVEMENT_OPS | {"Add", "Cast", "Concat", "GatherElements", "Max", "Min", "Mul", "Neg", "Sub", "Where"}


def emit_key_mask(padding: KeyPadding, batch: Dim, keys: Dim, builder: Builder) -> ir.Value:
    """Emit `padding` as a boolean [batch, keys] that is true for visible keys."""
    inference, source = builder.inference, padding.source
    for axis, size in ((padding.batch_axis, batch), (padding.key_axis, keys)):
        extent = padding.extents[axis] if padding.extents and axis is not None else size
        if axis is not None and not inference.shape_env.can_broadcast_to(inference.get_shape(source)[axis], extent):
            source = builder.slice(source, axis, 0, extent)
    if padding.key_axis is None:
        lengths = builder.cast(builder.reshape(source, [inference.get_shape(source)[0], 1]), INT64)
        source, padding = (
            builder.op("Less", builder.op("Range", 0, builder.emit_size(keys), 1), lengths),
            replace(padding, key_axis=1),
        )
    if padding.marker and inference.get_dtype(source) != BOOL:
        key_mask, inverted = (
            builder.op("Equal", source, builder.emit_typed_constant(padding.marker, inference.get_dtype(source))),
            not padding.keep_marked,
        )
    else:
        key_mask, inverted = builder.cast(source, BOOL), padding.keep_marked != bool(padding.marker)
    key_mask = builder.op("Not", key_mask) if inverted else key_mask
    if unit_axes := [
        axis for axis in range(inference.get_rank(source)) if axis not in (padding.batch_axis, padding.key_axis)
    ]:
        key_mask = builder.squeeze(key_mask, *unit_axes)
    if padding.batch_axis is not None and padding.key_axis is not None and padding.key_axis < padding.batch_axis:
        key_mask = builder.transpose(key_mask, [1, 0])
    return builder.expand_to(key_mask, [batch, keys])


def find_right_padded_mask(padding: KeyPadding | None, batch: Dim, builder: Builder) -> ir.Value | None:
    """Return the source of `padding` if `--padding right` is set and each of its rows sums to that row's length."""
    if padding is None or builder.spec.interface.padding != "right" or padding.fill > MASKING_FILL:
        return None
    source = padding.source
    is_one_for_tokens = (padding.marker, padding.keep_marked) in ((0, False), (1, True))
    is_matrix = source.is_graph_input() and builder.inference.get_rank(source) == 2 and padding.key_axis == 1
    if not (is_one_for_tokens and is_matrix and str(source.name) in builder.signature.get_inputs_by_role(PaddingMask)):
        return None
    return source if builder.inference.shape_env.is_equal(builder.inference.get_shape(source)[0], batch) else None


def emit_attention_bias(attention: Attention, builder: Builder) -> ir.Value | None:
    """Emit the mask terms that are neither band nor padding as one tensor of rank 4."""
    dtype, total = attention.dtype, None
    floor = builder.emit_typed_constant(get_dtype_min(dtype), dtype)
    for term in attention.mask.bias:
        operand = emit_term_on_grid(term, attention.grid, builder)
        if term.keep_if is None:
            operand = builder.emit_scaled(builder.cast(operand, dtype), term.weight)
            total = operand if total is None else builder.op("Add", total, operand)
        else:
            visible_bias = total or builder.emit_typed_constant(0, dtype)
            masked_bias = (
                builder.emit_typed_constant(-np.inf, dtype)
                if attention.zeroes_masked_rows and term.weight == -np.inf
                else floor
            )
            total = builder.op(
                "Where", operand, *((visible_bias, masked_bias) if term.keep_if else (masked_bias, visible_bias))
            )
    if total is not None and _needs_clamp(attention, builder):
        total = builder.op("Max", total, floor)
    return total


def emit_source_mask(attention: Attention, builder: Builder) -> tuple[ir.Value | None, ir.Value | None]:
    """Return `Sdpa.source_bias` and `Sdpa.source_gate`, or two Nones if the reduced mask is exact for every query."""
    mask, dtype = attention.mask, attention.dtype
    replacements = [term for term in mask.terms if term.keep_if is not None]
    # `emit_attention_bias` replaces each fill with the lowest float. That matters only if another term masks keys.
    is_replaced_last = replacements == list(mask.terms[-1:]) and not mask.padding
    is_fill_exact = is_replaced_last and (
        mask.terms[-1].weight == get_dtype_min(dtype) or not can_mask_keys(mask.terms[:-1], builder)
    )
    if mask.band == Band() and (not mask.bias or not replacements or is_fill_exact):
        return None, None
    bias, gate = builder.emit_typed_constant(0, dtype), None
    for term in mask.terms:
        operand = emit_term_on_grid(term, attention.grid, builder)
        if term.keep_if is None:
            bias = builder.op("Add", bias, builder.emit_scaled(builder.cast(operand, dtype), term.weight))
            continue
        is_visible = operand if term.keep_if else builder.op("Not", operand)
        fill = term.weight if term.weight == -np.inf else max(term.weight, get_dtype_min(dtype))
        bias = builder.op("Where", is_visible, bias, builder.emit_typed_constant(fill, dtype))
        if term.weight > REPLACING_FILL:
            gate = is_visible if gate is None else builder.op("And", gate, is_visible)
    if _needs_clamp(attention, builder):
        bias = builder.op("Max", bias, builder.emit_typed_constant(get_dtype_min(dtype), dtype))
    return bias, gate


def _needs_clamp(attention: Attention, builder: Builder) -> bool:
    """Return whether -inf in the bias represents a finite score of the source graph."""
    is_softmax_upcast = builder.inference.get_dtype(attention.softmax.outputs[0]) != attention.dtype
    return (attention.clamps_scores or is_softmax_upcast) and not attention.zeroes_masked_rows


def emit_term_on_grid(term: Term, grid: Shape, builder: Builder) -> ir.Value:
    """Emit `term` with the four axes of `grid`, any of which may have size 1."""
    x, inference = term.value, builder.inference
    if term.stage[1:] == grid[1:]:
        return x if inference.get_rank(x) == 4 else builder.unsqueeze(x, *range(4 - inference.get_rank(x)))
    with suppress(RefusalError):
        view = View.from_value(x, inference).expand(term.stage).reshape(grid)
        axes = tuple(axis if any(factor.stride != 0 for factor in axis) else () for axis in view.layout.axes)
        return builder.emit_view(replace(view, layout=replace(view.layout, axes=axes)))
    return builder.reshape(builder.expand(x, term.stage), grid)


def can_row_be_all_infinite(attention: Attention, builder: Builder) -> bool:
    """Return whether a row of scores can be -inf throughout, the only case in which a NaN guard has an effect."""
    mask, (queries, keys) = attention.mask, attention.grid[2:]
    if mask.padding and mask.padding.fill == -np.inf:
        return True
    if mask.band != Band() and not builder.inference.shape_env.is_at_most(queries, keys):
        return True
    return any(
        term.weight == -np.inf or (term.keep_if is None and _may_reach_magnitude(term.value, np.inf, builder))
        for term in mask.bias
    )


def can_mask_keys(terms: Iterable[Term], builder: Builder) -> bool:
    """Return whether any of `terms` may mask a key, which a position bias cannot."""
    return any(
        term.keep_if is not None or _may_reach_magnitude(term.value, -MASKING_BIAS / abs(term.weight), builder)
        for term in terms
    )


def _may_reach_magnitude(value: ir.Value, magnitude: float, builder: Builder, depth: int = _MAX_STEPS) -> bool:
    """Return whether `value` may be computed from a float input, or from a constant of at least `magnitude`."""
    node = value.producer()
    if builder.inference.get_value_info(value).dtype not in (*FLOAT_DTYPES, None):
        return False
    if (array := get_constant(value)) is not None:
        return not (np.abs(array) < np.float64(magnitude)).all()
    if node is None or not depth or get_op_name(node) not in _ARITHMETIC_OPS:
        return node is None or get_op_name(node) not in _FINITE_OPS
    return any(_may_reach_magnitude(x, magnitude, builder, depth - 1) for x in get_inputs(node))

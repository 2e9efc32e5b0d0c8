"""Covers the cases in which the reduced mask of an SDPA node differs from the mask of the source graph.

A fully masked query is proved to be unread, or else gets the source mask. A small replacement fill gets a guard.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxweld.analysis.assumptions import MASKED_ROWS_UNREAD, Assumption, ScoresAboveFill
from onnxweld.analysis.signature import MASKING_BIAS
from onnxweld.analysis.views import View
from onnxweld.graph.nodes import F32, INT64, get_dtype_min
from onnxweld.ops import GQA, SDPA, STANDARD_ATTENTION
from onnxweld.rewrite.builder import Builder
from onnxweld.rewrite.events import AssumptionMade
from onnxweld.rewrite.rule import Patch, rule
from onnxweld.transforms.guards import emit_guard
from onnxweld.transforms.lift.masked_queries import prove_masked_queries_unread
from onnxweld.transforms.lower.attention import find_kernel
from onnxweld.transforms.lower.operands import emit_present_kv
from onnxweld.transforms.recognize.mask import ABSORBING_FILL, Band
from onnxweld.transforms.sdpa import Sdpa, merge_heads

_SCORE_MARGIN = 30  # a score that is this far below another has no weight in fp32


@rule("finalize-masks", [SDPA], is_required=True)
def finalize_masks(node: ir.Node, builder: Builder) -> Patch | None:
    sdpa, interface = Sdpa.from_node(node, builder.inference), builder.spec.interface
    # These options discard the padded positions, and the result is verified against unpadded rows.
    discards_padding = bool(interface.skip_padding or interface.pool)
    is_exempt = discards_padding or interface.padding == "right"
    assumptions: list[Assumption] = []
    if sdpa.may_mask_queries:
        assumptions += [MASKED_ROWS_UNREAD] if is_exempt else prove_masked_queries_unread(node, builder)
    if sdpa.may_mask_queries and not assumptions:
        sdpa = _apply_source_mask(sdpa, builder)
        if sdpa.source_gate:
            return Patch(dict(zip(node.outputs, _emit_gated_attention(sdpa, builder), strict=True)))
    if sdpa.replacement_fill > max(ABSORBING_FILL, get_dtype_min(sdpa.dtype)):
        assumption = ScoresAboveFill(sdpa.replacement_fill)
        assumptions.append(assumption)
        if not discards_padding and not builder.spec.target.graph_capture:
            violations = _emit_score_range_violation(sdpa, builder)
            sdpa = replace(sdpa, query=emit_guard(sdpa.query, violations, assumption.text, builder))
    events = [AssumptionMade(assumption) for assumption in assumptions]
    return Patch(dict(zip(node.outputs, _clear_source_mask(sdpa).emit(builder), strict=True)), events=events)


def _clear_source_mask(sdpa: Sdpa) -> Sdpa:
    return replace(
        sdpa,
        source_bias=None,
        source_gate=None,
        may_mask_queries=False,
        bias_may_mask_keys=False,
        replacement_fill=-np.inf,
    )


def _apply_source_mask(sdpa: Sdpa, builder: Builder) -> Sdpa:
    if sdpa.source_bias:
        sdpa = replace(sdpa, attention_bias=sdpa.source_bias, key_mask=None, band=Band(), fill=-np.inf)
    if sdpa.attention_bias and find_kernel(sdpa, builder) in (GQA, STANDARD_ATTENTION):
        # These kernels do not return Softmax's mean for a row that is the lowest float throughout.
        floor, bias = get_dtype_min(sdpa.dtype), sdpa.attention_bias
        is_lowest = builder.op("Equal", bias, builder.emit_typed_constant(floor, sdpa.dtype))
        sdpa = replace(
            sdpa,
            attention_bias=builder.op("Where", is_lowest, builder.emit_typed_constant(floor / 2, sdpa.dtype), bias),
        )
    return sdpa


def _emit_gated_attention(sdpa: Sdpa, builder: Builder) -> Sequence[ir.Value]:
    """Emit attention over `where(source_gate, scores, 0) + attention_bias`, which no additive mask can express.

    Each value appears twice: with its key where the gate is true, and with a key of zeros where it is false.
    """
    presents = emit_present_kv(sdpa, builder)
    key, value = (builder.emit_view(merge_heads(View.from_value(present, builder.inference))) for present in presents)
    zeros = builder.expand(builder.emit_typed_constant(0, sdpa.dtype), builder.inference.get_shape(key))
    masked_bias, bias = builder.emit_typed_constant(-np.inf, sdpa.dtype), sdpa.attention_bias
    biases = [
        builder.op("Where", sdpa.source_gate, *branches) for branches in ((bias, masked_bias), (masked_bias, bias))
    ]
    biases = [builder.expand_to(bias, [*builder.inference.get_shape(bias)[:3], sdpa.grid[3]]) for bias in biases]
    [context] = replace(
        _clear_source_mask(sdpa),
        key=builder.concat([key, zeros], 1),
        value=builder.concat([value, value], 1),
        attention_bias=builder.concat(biases, 3),
        past_key=None,
        past_value=None,
        one_key_per_query=False,
        grid=(*sdpa.grid[:3], 2 * sdpa.grid[3]),
    ).emit(builder)
    return [context, *presents] if sdpa.has_cache else [context]


def _emit_score_range_violation(sdpa: Sdpa, builder: Builder) -> ir.Value:
    """Emit 1 if the largest unmasked score of a query may approach `replacement_fill`, and 0 otherwise.

    Scores are bounded by the product of the largest query and key norms. A real query under a causal mask attends to
    the key at its position, so the cache need not be read unless a bias may mask that key.
    """
    op, inference = builder.op, builder.inference

    def emit_head_norms(x: ir.Value) -> ir.Value:
        head_count = inference.get_static_size(x, -1) // sdpa.head_size
        heads = builder.reshape(builder.cast(x, F32), [*inference.get_shape(x)[:-1], head_count, sdpa.head_size])
        return builder.reduce("ReduceL2", heads, inference.get_rank(x))

    def emit_maximum(x: ir.Value) -> ir.Value:
        """Emit the maximum of `x`, or 0 if it is empty. Ignore NaN, which must not affect other rows."""
        zero = builder.emit_typed_constant(np.zeros(1), F32)
        return builder.reduce(
            "ReduceMax", builder.concat([zero, op("Reshape", op("Where", op("IsNaN", x), zero, x), [-1])], 0)
        )

    key_norms = emit_head_norms(sdpa.key)
    if sdpa.key_mask and not sdpa.has_cache:
        key_norms = op("Where", builder.unsqueeze(sdpa.key_mask, 2), key_norms, builder.emit_typed_constant(0, F32))
    max_key_norm = emit_maximum(key_norms)
    if sdpa.past_key and (sdpa.bias_may_mask_keys or not sdpa.band.includes_diagonal):
        max_key_norm = op("Max", max_key_norm, emit_maximum(emit_head_norms(sdpa.past_key)))
    bound = builder.emit_scaled(op("Mul", emit_maximum(emit_head_norms(sdpa.query)), max_key_norm), abs(sdpa.scale))
    if sdpa.softcap:
        bound = builder.emit_typed_constant(sdpa.softcap, F32)
    if sdpa.attention_bias:  # it may lower a real score and raise a masked one; its masking entries are ignored
        bias = builder.cast(sdpa.attention_bias, F32)
        bias = op(
            "Where",
            op("Greater", bias, builder.emit_typed_constant(MASKING_BIAS, F32)),
            bias,
            builder.emit_typed_constant(0, F32),
        )
        bound = op("Add", bound, builder.emit_scaled(emit_maximum(op("Abs", bias)), 2))
    return builder.cast(
        op("Greater", bound, builder.emit_typed_constant(-sdpa.replacement_fill - _SCORE_MARGIN, F32)), INT64
    )

"""Selects the kernel for each SDPA. The rules are tried in order, and the last one is required."""

from collections.abc import Callable
from dataclasses import replace

import onnx_ir as ir

from onnxweld.errors import OnnxweldError
from onnxweld.graph.nodes import F16, F32, describe_node, get_attribute, get_op_name
from onnxweld.graph.refusal import RefusalError
from onnxweld.ops import GQA, MHA, SDPA, STANDARD_ATTENTION, STANDARD_ATTENTION_OPSET, Feature
from onnxweld.rewrite.builder import Builder
from onnxweld.rewrite.driver import Driver
from onnxweld.rewrite.events import KernelSelected, RewriteSite
from onnxweld.rewrite.rule import Patch, Rule, rule
from onnxweld.transforms.lower.grouped import get_gqa_rejection_reason, lower_to_gqa, lower_with_rope, should_use_gqa
from onnxweld.transforms.lower.masks import zero_masked_rows
from onnxweld.transforms.lower.multi_head import PROJECTION_RULE, lower_to_mha, lower_with_biases, lower_with_projection
from onnxweld.transforms.lower.operands import LoweredAttention
from onnxweld.transforms.lower.quantized import lower_to_qattention
from onnxweld.transforms.lower.standard import (
    IN_PLACE_RULE,
    lower_in_place,
    lower_to_primitives,
    lower_to_standard_attention,
)
from onnxweld.transforms.lower.static_cache import STATIC_CACHE_RULE, lower_with_static_cache
from onnxweld.transforms.sdpa import Sdpa

_LOWERINGS: dict[str, Callable[[Sdpa, Builder], LoweredAttention]] = {
    GQA: lower_to_gqa,
    MHA: lower_to_mha,
    STANDARD_ATTENTION: lower_to_standard_attention,
}


def select_kernel(sdpa: Sdpa, location: ir.Node | ir.Value, builder: Builder) -> str:
    """Return the kernel for `sdpa`, among those that take query, key and value as they are.

    Raise `RefusalError`, located at `location`, if the target has no suitable kernel.
    """
    target = builder.target
    if sdpa.head_sink:
        if rejection_reason := get_gqa_rejection_reason(sdpa, builder):
            raise RefusalError(location, "sinks that GroupQueryAttention can take", rejection_reason)
        return GQA
    if target.supports_kernel(STANDARD_ATTENTION, sdpa.dtype):
        if sdpa.softcap and not target.has_capability(Feature.STANDARD_SOFTCAP):
            raise RefusalError(
                location, "a softcap that Attention can apply", f"a kernel that computes it incorrectly on {target}"
            )
        if sdpa.has_cache and not target.has_capability(Feature.STANDARD_PAST):
            raise RefusalError(
                location, "a cache that Attention can take", f"a kernel that may fail on one on {target}"
            )
        return STANDARD_ATTENTION
    if not target.has_capability(MHA) and not target.has_capability(STANDARD_ATTENTION):
        raise RefusalError(location, "opset 23 or later, which has an Attention operator", f"opset {builder.opset}")
    rejection_reason = get_gqa_rejection_reason(sdpa, builder)
    if rejection_reason is None and should_use_gqa(sdpa, builder):
        return GQA
    if (
        sdpa.softcap
        and needs_standard_softcap(builder)
        and builder.opset >= STANDARD_ATTENTION_OPSET
        and sdpa.dtype in (F32, F16)
    ):
        return STANDARD_ATTENTION
    if sdpa.softcap:
        raise RefusalError(location, "a softcap that GroupQueryAttention can apply", str(rejection_reason))
    if not target.supports_kernel(MHA, sdpa.dtype):
        raise RefusalError(location, f"a type for which {target.name} has an attention kernel", sdpa.dtype.name)
    return MHA


def needs_standard_softcap(builder: Builder) -> bool:
    """Return whether a softcap goes into the standard Attention: WebGPU silently ignores GroupQueryAttention's."""
    return builder.target.is_portable and builder.target.has_capability(Feature.STANDARD_SOFTCAP)


def find_kernel(sdpa: Sdpa, builder: Builder) -> str | None:
    """Return the kernel for `sdpa`, or None if the target has no suitable one."""
    try:
        return select_kernel(sdpa, sdpa.query, builder)
    except RefusalError:
        return None


def lower(sdpa: Sdpa, builder: Builder) -> LoweredAttention:
    """Emit `sdpa` as its kernel or as plain operators, without fusing the producers of its operands."""
    return _finalize_lowering(
        _LOWERINGS.get(find_kernel(sdpa, builder) or "", lower_to_primitives)(sdpa, builder), sdpa, builder
    )


def _finalize_lowering(lowered: LoweredAttention, sdpa: Sdpa, builder: Builder) -> LoweredAttention:
    """Zero the output of fully masked queries, if `sdpa` requires it."""
    if not sdpa.zeroes_masked_rows or lowered.needs_right_padding:  # each row starts with an unpadded token
        return lowered
    return replace(lowered, outputs=[zero_masked_rows(lowered.outputs[0], sdpa, builder), *lowered.outputs[1:]])


def _make_patch(node: ir.Node, sdpa: Sdpa, lowered: LoweredAttention) -> Patch:
    events = [KernelSelected(sdpa.origin, lowered.kernel, lowered.needs_right_padding)] if lowered.kernel else []
    return Patch(dict(zip(node.outputs, lowered.outputs, strict=True)), events=events)


def _make_fusing_rule(
    name: str, lowering: Callable[[Sdpa, Builder], LoweredAttention | None], *base_kernels: str
) -> Rule:
    """Return a rule that replaces one of `base_kernels` by a `lowering` that also fuses producers of the operands."""

    def rewrite(node: ir.Node, builder: Builder) -> Patch | None:
        sdpa = Sdpa.from_node(node, builder.inference)
        lowered = lowering(sdpa, builder) if find_kernel(sdpa, builder) in base_kernels else None
        return _make_patch(node, sdpa, _finalize_lowering(lowered, sdpa, builder)) if lowered else None

    return Rule(name, [SDPA], rewrite)


@rule("lower-attention", [SDPA], is_required=True)
def lower_attention(node: ir.Node, builder: Builder) -> Patch:
    sdpa = Sdpa.from_node(node, builder.inference)
    return _make_patch(node, sdpa, lower(sdpa, builder))


def check_fully_lowered(driver: Driver) -> None:
    """Raise `OnnxweldError` if any graph or subgraph still contains an SDPA node, which no runtime implements."""
    for node in driver.builder.model.graph.all_nodes():
        if get_op_name(node) == SDPA:
            message = f"cannot lower {describe_node(node)}, the attention at {get_attribute(node, 'origin')!r}"
            refusal = driver.refusals.get(RewriteSite(lower_attention.name, describe_node(node)))
            if refusal:
                message += f": expected {refusal.expected} at {refusal.location_label}, found {refusal.actual}"
            raise OnnxweldError(f"{message}; pass --disable attention to leave it unfused") from refusal


RULES = (
    _make_fusing_rule("qattention", lower_to_qattention, MHA, GQA),
    _make_fusing_rule(STATIC_CACHE_RULE, lower_with_static_cache, MHA),
    _make_fusing_rule(IN_PLACE_RULE, lower_in_place, MHA),
    _make_fusing_rule(PROJECTION_RULE, lower_with_projection, MHA),
    _make_fusing_rule("attention-bias", lower_with_biases, MHA),
    _make_fusing_rule("attention-rope", lower_with_rope, GQA),
    lower_attention,
)

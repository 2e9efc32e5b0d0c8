"""Decomposes the operators that the target does not support, or raises an error. These rules cannot be disabled."""

from dataclasses import replace
from typing import Any

import onnx
import onnx_ir as ir

from onnxweld.errors import OnnxweldError
from onnxweld.graph.nodes import (
    CONTRIB_DOMAIN,
    INT32,
    describe_node,
    get_attribute,
    get_attributes,
    get_dtype_min,
    get_input,
    get_op_name,
)
from onnxweld.ops import DEFAULT_MASK_FILL, MHA, QATTENTION, ROTARY, SKIP_NORM_OPS, Feature, get_operand, get_operands
from onnxweld.rewrite.builder import Builder
from onnxweld.rewrite.rule import Patch, Rule, rule
from onnxweld.targets import CPU, get_format_limits
from onnxweld.transforms.decompose import kernels
from onnxweld.transforms.decompose.standard_attention import decompose_standard_attention
from onnxweld.transforms.decompose.weights import decompose_attention, decompose_embedding
from onnxweld.transforms.lower.masks import emit_band_mask, emit_boolean_key_mask, is_portable_key_mask
from onnxweld.transforms.lower.multi_head import MASK_FORM_RULE
from onnxweld.transforms.opset import lower_opset, raise_opset
from onnxweld.transforms.sdpa import CAUSAL

MIN_OPSET = 11


def require_supported_opset(builder: Builder) -> None:
    if builder.opset < MIN_OPSET:
        raise OnnxweldError(f"opset {builder.opset} is too old to convert; export with opset {MIN_OPSET} or later")
    raise_opset(builder, builder.target.opsets.start)


def needs_older_opset(builder: Builder) -> bool:
    return builder.opset not in builder.target.opsets


def finish_legalizing(builder: Builder) -> None:
    """Lower the opset to the target's, and raise `OnnxweldError` if an unsupported operator remains."""
    model = builder.model
    lower_opset(builder, builder.target.opsets[-1])
    if builder.spec.target.runtime_version:
        model.ir_version = min(model.ir_version, get_format_limits(builder.target.runtime_version)[1])
    for node in model.graph.all_nodes():
        builder.set_insertion_point(node)
        if reason := _get_unsupported_reason(node, builder):
            raise OnnxweldError(
                f"{describe_node(node)} cannot be decomposed, and {reason}; start from the plain export"
            )


@rule(MASK_FORM_RULE, [QATTENTION])
def emit_explicit_causal_mask(node: ir.Node, builder: Builder) -> ir.Value | None:
    """Replace `unidirectional` by an explicit mask for DirectML, whose causal mask is incorrect.

    DirectML accepts a mask of shape [batch, queries, queries], so the node must have no past.
    """
    inference, key_mask = builder.inference, get_operand(node, "key_mask")
    if (
        builder.target.has_capability(Feature.CAUSAL)
        or not get_attribute(node, "unidirectional")
        or not builder.target.has_capability(get_op_name(node))
    ):
        return None
    if (
        get_operand(node, "past")
        or len(node.outputs) > 1
        or (key_mask and not is_portable_key_mask(key_mask, get_input(node), inference))
    ):
        return None
    batch, tokens, _ = inference.get_shape(get_input(node))
    boolean_mask = emit_band_mask(CAUSAL, tokens, tokens, builder)
    if key_mask is not None:
        boolean_mask = builder.op(
            "And", boolean_mask, builder.squeeze(emit_boolean_key_mask(key_mask, tokens, builder), 1)
        )
    mask = builder.expand(builder.cast(boolean_mask, INT32), [batch, tokens, tokens])
    fill = get_attribute(
        node,
        "mask_filter_value",
        DEFAULT_MASK_FILL if key_mask else get_dtype_min(inference.get_dtype(node.outputs[0])),
    )
    attributes: dict[str, Any] = get_attributes(node) | {"unidirectional": None, "mask_filter_value": fill}
    return builder.emit_kernel(QATTENTION, get_operands(node) | {"key_mask": mask}, **attributes)[0]


def is_opset_too_old(builder: Builder) -> bool:
    """Return whether the opset is too old to rewrite. A model that imports no standard operator has opset 0."""
    return builder.opset < MIN_OPSET and not 0 < builder.opset < builder.target.opsets.start


def _require_if_unsupported(decomposition: Rule) -> Rule:
    def rewrite(node: ir.Node, builder: Builder) -> Patch | ir.Value | None:
        return decomposition.rewrite(node, builder) if _find_missing_features(node, builder) else None

    return replace(decomposition, rewrite=rewrite, is_required=True)


def _find_missing_features(node: ir.Node, builder: Builder) -> list[str]:
    """Return the operators and features that `node` requires and the target does not support."""
    target = builder.target
    if not node.domain and onnx.defs.has(node.op_type) and not target.has_capability(node.op_type):
        return [] if onnx.defs.has(node.op_type, min(builder.opset, target.opsets[-1])) else [node.op_type]
    if node.domain == CONTRIB_DOMAIN and not target.has_capability(MHA):
        return [get_op_name(node)]
    return target.get_missing_features(node) + [
        name for name in _get_shape_dependent_features(node, builder) if not target.has_capability(name)
    ]


def _get_shape_dependent_features(node: ir.Node, builder: Builder) -> list[Feature]:
    def get_shape(name: str) -> tuple[object, ...]:
        value = get_operand(node, name)
        return (
            ()
            if value is None or builder.inference.get_value_info(value).shape is None
            else builder.inference.get_shape(value)
        )

    is_used_by_feature: dict[Feature, object] = {}
    if get_op_name(node) == MHA:
        is_bias_broadcast = get_shape("attention_bias") and get_shape("attention_bias")[:2] != (
            *get_shape("query")[:1],
            get_attribute(node, "num_heads"),
        )
        is_used_by_feature = {
            Feature.BROADCAST_BIAS: is_bias_broadcast,
            Feature.RANK_4_KEYS: len(get_shape("key")) == 4,
        }
    elif get_op_name(node) == ROTARY and (width := get_attribute(node, "rotary_embedding_dim")):
        is_used_by_feature = {
            Feature.PARTIAL_ROTARY: get_shape("x")[-1:]
            not in ((width,), (width * get_attribute(node, "num_heads", 0),))
        }
    elif get_op_name(node) in SKIP_NORM_OPS:
        is_used_by_feature = {Feature.BROADCAST_SKIP: get_shape("x") != get_shape("skip")}
    return [feature for feature, is_present in is_used_by_feature.items() if is_present]


def _get_unsupported_reason(node: ir.Node, builder: Builder) -> str | None:
    """Return why the target cannot run `node`, or None if it can.

    A missing kernel falls back to the CPU, but an existing kernel may silently ignore an unsupported feature.
    """
    target, missing = builder.target, _find_missing_features(node, builder)
    if not missing or (target.name == "cpu" and builder.spec.target.runtime_version is None):
        return None
    if not target.has_capability(MHA) and not target.has_capability(get_op_name(node)):
        return "standard ONNX has no such operator"
    too_new = [
        name
        for name in missing
        if CPU.has_capability(name) and CPU.capabilities[name].min_runtime_version > target.runtime_version
    ]
    if too_new or target.has_capability(get_op_name(node)):
        return f"there is no {(too_new or missing)[0]} on {target}"
    return None


_DECOMPOSITIONS = (
    emit_explicit_causal_mask,
    decompose_attention,
    decompose_embedding,
    decompose_standard_attention,
    *kernels.RULES,
)
RULES = tuple(map(_require_if_unsupported, _DECOMPOSITIONS))

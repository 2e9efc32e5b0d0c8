"""The phases that raise a model's opset. Each does so only if a node benefits and the conversion is possible."""

from collections.abc import Callable

import onnx_ir as ir

from onnxweld.graph.nodes import find_ancestors, get_input, get_op_name, get_producer
from onnxweld.ops import GQA, LAYER_NORM, MHA, SDPA, STANDARD_ATTENTION_OPSET, Feature
from onnxweld.rewrite.builder import Builder
from onnxweld.transforms.convolution import frames
from onnxweld.transforms.legalize.norms import LAYER_NORM_OPSET
from onnxweld.transforms.lower.attention import needs_standard_softcap
from onnxweld.transforms.lower.standard import should_use_in_place_attention
from onnxweld.transforms.opset import can_raise_opset, raise_opset
from onnxweld.transforms.prune.rules import LOOP_SEQUENCE_OPSET, can_skip_padding


def raise_opset_for_softcaps(builder: Builder) -> None:
    if (
        needs_standard_softcap(builder)
        and builder.spec.interface.padding != "right"
        and "attention" not in builder.spec.disabled_rules
    ):
        _raise_opset_if_useful(
            builder, STANDARD_ATTENTION_OPSET, lambda node: get_op_name(node) == "Softmax" and _has_softcap(node)
        )


def raise_opset_for_quantization(builder: Builder) -> None:
    """Raise the opset to that of the standard Attention, whose QuantizeLinear also takes per-token scales."""
    if should_use_in_place_attention(builder):
        _raise_opset_if_useful(builder, STANDARD_ATTENTION_OPSET, lambda node: get_op_name(node) in (SDPA, MHA, GQA))


def raise_opset_for_convolutions(builder: Builder) -> None:
    if builder.spec.precision.quantizes_weights and builder.target.has_capability(Feature.INTEGER_CONVOLUTION):
        _raise_opset_if_useful(builder, frames.MIN_FRAMES_OPSET, lambda node: get_op_name(node) == "Conv")


def raise_opset_for_skip_padding(builder: Builder) -> None:
    if builder.opset < LOOP_SEQUENCE_OPSET and can_skip_padding(builder):
        _raise_opset_if_useful(builder, LOOP_SEQUENCE_OPSET, lambda node: True)


def raise_opset_for_norms(builder: Builder) -> None:
    _raise_opset_if_useful(builder, LAYER_NORM_OPSET, lambda node: get_op_name(node) == LAYER_NORM)


def _raise_opset_if_useful(builder: Builder, opset: int, benefits_node: Callable[[ir.Node], bool]) -> None:
    if (
        builder.opset < opset
        and any(map(benefits_node, list(builder.model.graph.all_nodes())))
        and can_raise_opset(builder, opset)
    ):
        raise_opset(builder, opset)


def _has_softcap(softmax: ir.Node) -> bool:
    """Return whether a Tanh lies between `softmax` and the nearest preceding MatMul nodes."""
    ancestors = find_ancestors([get_input(softmax)], lambda value: get_producer(value, "MatMul", "Shape") is not None)
    return any(get_op_name(node) == "Tanh" for node in ancestors)

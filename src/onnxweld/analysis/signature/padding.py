"""Determines how an input marks padding, by propagating a pair of its values to the node that masks a key.

Any other operand of a mask, such as a causal triangle, is assumed to mask nothing.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnxweld.analysis.inference import Inference
from onnxweld.analysis.shape_rules import BOOLEAN_OPS
from onnxweld.analysis.views import MOVEMENT_OPS
from onnxweld.graph.interpreter import ELEMENTWISE_OPS, get_fill_value
from onnxweld.graph.nodes import BOOL, Array, get_attribute, get_input, get_inputs, get_op_name, get_scalar
from onnxweld.ops import STANDARD_ATTENTION, get_operand_name

_MASKING_MARGIN = 100  # a score that is lower by this much has zero weight after Softmax
_MAX_DEPTH = 8
_COMPARISONS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_IDENTITY_ELEMENTS = {"Add": 0, "Sub": 0, "Or": 0, "Mul": 1, "Div": 1, "And": 1}
_VALUE_PRESERVING = MOVEMENT_OPS | {"CastLike", "Clip", "Concat", "GatherND", "Max", "Min", "Pad", "ScatterND", "Trilu"}


@dataclass
class PaddingEvidence:
    """The effect of a pair of input values. Each field that is set holds the index of the value that marks padding."""

    masked_index: int | None = None  # attention assigns that key zero weight
    zeroed_index: int | None = None  # a sum excludes that token
    attention: list[ir.Node] = field(default_factory=list)  # the Softmaxes and kernels that the input reaches

    @property
    def padding_index(self) -> int | None:
        return self.zeroed_index if self.masked_index is None else self.masked_index


def propagate_mask_values(source: ir.Value, pair: Sequence[float], inference: Inference) -> PaddingEvidence:
    """Propagate `pair`, the two values that `source` may hold for a token, through the graph."""
    return _propagate_pairs({source: np.array(pair, np.float64)}, inference)


def propagate_lengths(source: ir.Value, uses: Iterable[tuple[ir.Node, int]], inference: Inference) -> PaddingEvidence:
    """Propagate a pair for a lengths input: a position within the length, and the first position beyond it."""
    pairs, kernels = {}, []
    for node, index in uses:
        if get_op_name(node) in _COMPARISONS and get_uniform_value(get_input(node, 1 - index)) is None:
            operands = [np.array([0, 1]), np.array([1, 1])]
            pairs[node.outputs[0]] = ELEMENTWISE_OPS[get_op_name(node)](
                *(operands if index else operands[::-1])
            ).astype(np.float64)
        elif get_operand_name(node, index) == "key_mask":
            kernels.append(node)
    return PaddingEvidence(masked_index=1, attention=kernels) if kernels else _propagate_pairs(pairs, inference)


def get_uniform_value(value: ir.Value, depth: int = _MAX_DEPTH) -> float | None:
    """Return the scalar that fills `value`, or None. It does not require constant folding."""
    node = value.producer()
    if node is None or not depth:
        return get_scalar(value)
    if get_op_name(node) == "ConstantOfShape":
        return float(get_fill_value(node))
    if get_op_name(node) in MOVEMENT_OPS or get_op_name(node) in ("Cast", "CastLike"):
        return get_uniform_value(get_input(node), depth - 1)
    if get_op_name(node) in ELEMENTWISE_OPS:
        operand_values = [get_uniform_value(x, depth - 1) for x in get_inputs(node)]
        return (
            None
            if None in operand_values
            else float(_evaluate_elementwise(node, [np.array(operand_value) for operand_value in operand_values]))
        )
    return None


def _propagate_pairs(pairs: dict[ir.Value, Array], inference: Inference) -> PaddingEvidence:
    evidence, owners = PaddingEvidence(), inference.get_subgraph_parents()
    for node in inference.graph.all_nodes() if pairs else ():
        if pairs.keys().isdisjoint(get_inputs(node)):
            continue
        _record_evidence(node, pairs, evidence)
        pair = _evaluate_pair(node, pairs)
        if pair is not None:
            for value in node.outputs:
                pairs[value] = pair
                if value.is_graph_output() and value.graph in owners and get_op_name(owners[value.graph]) == "If":
                    pairs[owners[value.graph].outputs[value.graph.outputs.index(value)]] = pair
    return evidence


def _record_evidence(node: ir.Node, pairs: Mapping[ir.Value, Array], evidence: PaddingEvidence) -> None:
    for index, value in enumerate(node.inputs):
        if value is None or value not in pairs:
            continue
        (first, second), name = pairs[value], get_operand_name(node, index)
        is_binary = sorted((first, second)) == [0, 1]
        if get_op_name(node) == "Softmax" or name in ("attention_bias", "key_mask"):
            evidence.attention.append(node)
            takes_binary_mask = name == "key_mask" or (get_op_name(node) == STANDARD_ATTENTION and _is_boolean(value))
            if (
                (is_binary and takes_binary_mask)
                or first < second - _MASKING_MARGIN
                or second < first - _MASKING_MARGIN
            ):
                evidence.masked_index = int(second < first)
        elif get_op_name(node) == "ReduceSum" and is_binary and evidence.zeroed_index is None:
            evidence.zeroed_index = int(second < first)


def _is_boolean(value: ir.Value) -> bool:
    node = value.producer()
    if node is None or get_op_name(node) == "Cast":
        return bool((value.dtype if node is None else get_attribute(node, "to")) == BOOL)
    return _is_boolean(get_input(node)) if get_op_name(node) in MOVEMENT_OPS else get_op_name(node) in BOOLEAN_OPS


def _evaluate_pair(node: ir.Node, pairs: Mapping[ir.Value, Array]) -> Array | None:
    op_name, inputs = get_op_name(node), get_inputs(node)
    if op_name == "Cast":
        pair = pairs[inputs[0]]
        return (pair != 0).astype(np.float64) if get_attribute(node, "to") == BOOL else pair
    if op_name in _VALUE_PRESERVING:
        data = inputs if op_name in ("Concat", "Max", "Min", "ScatterND") else inputs[:1]
        return next((pairs[x] for x in reversed(data) if x in pairs), None)
    if op_name == "Where" and inputs[0] not in pairs:
        return next(pairs[x] for x in inputs if x in pairs)
    if op_name not in ELEMENTWISE_OPS:
        return None
    default = 0 if op_name == "Where" else _IDENTITY_ELEMENTS.get(op_name)
    operands = [pairs[x] if x in pairs else get_uniform_value(x) for x in inputs]
    if default is None and any(x is None for x in operands):
        return None
    return _evaluate_elementwise(node, [np.asarray(default if x is None else x, np.float64) for x in operands])


def _evaluate_elementwise(node: ir.Node, operands: Sequence[Array]) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(ELEMENTWISE_OPS[get_op_name(node)](*operands), np.float64)

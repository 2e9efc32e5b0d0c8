"""Detects activations whose range is bounded by the model's weights, independently of the scale of its inputs."""

import onnx_ir as ir

from onnxweld.analysis.views import MOVEMENT_OPS
from onnxweld.graph.nodes import get_attribute, get_constant_tensor, get_input, get_inputs, get_op_name, get_producer
from onnxweld.ops import GQA, MHA, NORM_OPS, SDPA, SKIP_NORM_OPS, STANDARD_ATTENTION, get_operand, get_operands

_MAX_SEARCH_DEPTH = 16


def is_normalized(value: ir.Value) -> bool:
    """Return whether `value` derives from a normalization through only affine maps and attention.

    Attention preserves the bound, since it computes a weighted mean of its values.
    """
    for _ in range(_MAX_SEARCH_DEPTH):
        node = value.producer()
        if node is not None and get_op_name(node) in (*NORM_OPS, *SKIP_NORM_OPS):
            parameters = (parameter for name, parameter in get_operands(node).items() if name in ("gain", "shift"))
            return not value.index() and all(map(get_constant_tensor, parameters))
        bounding_input = None if node is None else _get_bounding_input(node)
        if bounding_input is None:
            break
        value = bounding_input
    return False


def _get_bounding_input(node: ir.Node) -> ir.Value | None:
    """Return the single input whose range bounds the output of `node`, or None."""
    op_name = get_op_name(node)
    if op_name in MOVEMENT_OPS or op_name in ("GatherND", "ConcatFromSequence"):
        return get_input(node)
    if op_name in ("Add", "MatMul", "Mul"):
        dynamic_inputs = [value for value in get_inputs(node) if get_constant_tensor(value) is None]
        return dynamic_inputs[0] if len(dynamic_inputs) == 1 else None
    if op_name in (SDPA, STANDARD_ATTENTION, GQA, MHA):
        return get_operand(node, "value") or get_input(node)
    if op_name == "Loop" and len(node.outputs) == 1 and get_producer(get_operand(node, "v_initial"), "SequenceEmpty"):
        body: ir.Graph = get_attribute(node, "body")
        insertion = get_producer(body.outputs[1], "SequenceInsert")
        return get_input(insertion, 1) if insertion and get_input(insertion).is_graph_input() else None
    return None

"""Finds the nodes that must stay in full precision, since a rounding error there changes an output's size or phase."""

import onnx_ir as ir

from onnxweld.analysis.signature import Output, OutputRole, Signature
from onnxweld.graph.nodes import find_ancestors, get_op_name, get_producer

# For each operator, the index from which the values of its inputs determine the shape of its output.
_FIRST_SIZE_INPUT = {
    **dict.fromkeys(("ConstantOfShape", "Loop", "NonZero", "Range"), 0),
    **dict.fromkeys(("Compress", "Expand", "OneHot", "Pad", "Reshape", "Resize", "Slice", "Split", "Tile"), 1),
}
_PHASE_OPS = ("Add", "Cast", "Mul", "Reshape", "Resize", "Transpose")


def find_exact_nodes(model: ir.Model, signature: Signature) -> set[ir.Node]:
    """Return the nodes that compute an output's length, as a duration predictor does, or an oscillator's frequency."""
    cumulative_sums = [node.outputs[0] for node in model.graph.all_nodes() if get_op_name(node) == "CumSum"]
    return set(
        find_ancestors([*_find_output_sizes(model, signature), *filter(_is_phase, cumulative_sums)], _is_shape_query)
    )


def _is_shape_query(value: ir.Value) -> bool:
    return get_producer(value, "Shape", "Size") is not None


def _is_phase(value: ir.Value, max_depth: int = 8) -> bool:
    """Return whether `value` reaches a Sin or Cos through at most `max_depth` nodes of `_PHASE_OPS`."""
    if any(get_op_name(node) in ("Cos", "Sin") for node in value.consumers()):
        return True
    successors = (node.outputs[0] for node in value.consumers() if max_depth and get_op_name(node) in _PHASE_OPS)
    return any(_is_phase(successor, max_depth - 1) for successor in successors)


def _find_output_sizes(model: ir.Model, signature: Signature) -> list[ir.Value]:
    """Return the values that determine the shapes of the audio outputs and of other outputs of variable length."""
    outputs = ((value, signature.outputs[str(value.name)]) for value in model.graph.outputs)
    variable_outputs = [
        value for value, output in outputs if output.role is OutputRole.AUDIO or _has_variable_length(output)
    ]
    sizing_nodes = (node for node in find_ancestors(variable_outputs) if get_op_name(node) in _FIRST_SIZE_INPUT)
    return [value for node in sizing_nodes for value in node.inputs[_FIRST_SIZE_INPUT[get_op_name(node)] :] if value]


def _has_variable_length(output: Output) -> bool:
    """Return whether `output` has no token axis, but has an axis other than the batch and a static feature axis."""
    return output.token_axis is None and (output.width is None or (output.rank or 0) > 2)

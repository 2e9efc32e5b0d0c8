"""Narrows a model's interface by removing outputs (`--outputs`) and fixing axis sizes (`--dim`)."""

from collections.abc import Collection, Iterable, Mapping

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from onnxweld.errors import OnnxweldError
from onnxweld.graph.nodes import get_op_name, is_used, iter_subgraphs

_MAX_LISTED_NAMES = 8


def select_outputs(model: ir.Model, names: Collection[str]) -> None:
    """Remove the outputs that are not in `names`, with the nodes and inputs that only they depend on."""
    graph = model.graph
    output_names = [str(value.name) for value in graph.outputs]
    if unknown := [name for name in names if name not in output_names]:
        raise OnnxweldError(f"--outputs: the model has no output {unknown[0]!r}; it has {_format_names(output_names)}")
    used_inputs = list(filter(is_used, graph.inputs))
    for value in [value for value in graph.outputs if value.name not in names]:
        graph.outputs.remove(value)
    for node in reversed(list(graph)):
        if not any(map(is_used, node.outputs)):
            graph.remove(node, safe=True)
        elif get_op_name(node) == "If":
            _remove_unused_if_outputs(node)
            RemoveUnusedNodesPass()(model)
    for value in used_inputs:
        if not is_used(value):
            graph.inputs.remove(value)
    RemoveUnusedNodesPass()(model)


def _remove_unused_if_outputs(if_node: ir.Node) -> None:
    assert if_node.graph is not None
    used_indices = [index for index, value in enumerate(if_node.outputs) if is_used(value)]
    for branch in iter_subgraphs(if_node):
        branch_outputs = [branch.outputs[index] for index in used_indices]
        branch.outputs.clear()
        branch.outputs.extend(branch_outputs)
    node = ir.node("If", if_node.inputs, if_node.attributes, num_outputs=len(used_indices), name=if_node.name)
    old_outputs = [if_node.outputs[index] for index in used_indices]
    ir.convenience.replace_nodes_and_values(if_node.graph, if_node, [if_node], [node], old_outputs, node.outputs)


def get_axis_names(model: ir.Model) -> list[str]:
    """Return the names of the dynamic input axes of `model`."""
    dims = (dim for value in model.graph.inputs for dim in value.shape or ())
    return list(dict.fromkeys(str(dim.value) for dim in dims if not isinstance(dim, int) and dim.value))


def validate_axis_names(sizes: Mapping[str, int], valid_names: Collection[str]) -> None:
    """Raise `OnnxweldError` if a key of `sizes` is not in `valid_names`."""
    if unknown := [name for name in sizes if name not in valid_names]:
        hint = f"the named axes are {_format_names(valid_names)}" if valid_names else "no input axis has a name"
        raise OnnxweldError(f"--dim: no dynamic axis of an input is named {unknown[0]!r}; {hint}")


def filter_axis_sizes(model: ir.Model, sizes: Mapping[str, int]) -> dict[str, int]:
    """Return the entries of `sizes` that name an input axis of `model`, one of several components."""
    return {name: size for name, size in sizes.items() if name in get_axis_names(model)}


def set_axis_sizes(model: ir.Model, sizes: Mapping[str, int]) -> None:
    """Set the named input axes to `sizes`. Output axes are unchanged, since their declared names may be wrong."""
    validate_axis_names(sizes, get_axis_names(model))
    for value in model.graph.inputs:
        if value.shape is not None:
            value.shape = ir.Shape([x if isinstance(x, int) else sizes.get(str(x.value), x) for x in value.shape])


def _format_names(names: Iterable[str]) -> str:
    quoted = [repr(name) for name in names]
    omitted_count = len(quoted) - _MAX_LISTED_NAMES
    return ", ".join(quoted[:_MAX_LISTED_NAMES]) + (f" and {omitted_count} more" if omitted_count > 0 else "")

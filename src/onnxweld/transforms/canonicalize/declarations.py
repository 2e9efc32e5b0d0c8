"""The type and shape annotations of intermediate values in the output model."""

from collections.abc import Iterator

import onnx_ir as ir
from onnx_ir.passes import common

from onnxweld.algebra.dims import Dim
from onnxweld.graph.interpreter import ELEMENTWISE_OPS
from onnxweld.graph.nodes import get_attribute, get_inputs, get_op_name
from onnxweld.ops import GQA, STANDARD_ATTENTION, get_definition, get_operand, get_results
from onnxweld.rewrite.editor import Editor

_Declaration = tuple[ir.Value, ir.DataType, ir.Shape]


def drop_stale_annotations(editor: Editor) -> None:
    """Remove annotations that the runtime infers itself, since they may hold the sizes of a traced sample."""
    model, declarations = (
        editor.model,
        [*_declare_value_widths(editor), *_declare_present_lengths(editor), *_declare_distinct_axis_names(editor)],
    )
    for node in model.graph.all_nodes():
        for value in node.outputs:
            # The type of a ConcatFromSequence output cannot be recovered without its annotation.
            if not node.domain and not value.is_graph_output() and node.op_type != "ConcatFromSequence":
                value.shape = value.type = None
    for value, dtype, shape in declarations:
        value.type, value.shape = ir.TensorType(dtype), shape
    common.RemoveUnusedOpsetsPass()(model)


def _declare_distinct_axis_names(editor: Editor) -> Iterator[_Declaration]:
    """Yield distinct axis names for tensors whose size comes from a later input that reuses an axis name.

    The runtime's memory planner assumes that axes with the same name are equal, and fails if one is broadcast.
    """
    symbols, first_atom_by_label = editor.model_inference.shape_env.symbols, dict[str, str]()
    duplicate_atoms = {
        name
        for name, symbol in symbols.items()
        if symbol.is_input_axis and symbol.label and first_atom_by_label.setdefault(symbol.label, name) != name
    }
    names: dict[Dim, str] = {}
    for node in editor.model.graph.all_nodes() if duplicate_atoms else ():
        assert node.graph is not None
        inference = editor.model_inference.get_scope(node.graph)
        value, info = node.outputs[0], inference.get_value_info(node.outputs[0])
        if value.is_graph_output() or info.dtype is None or info.shape is None:
            continue
        shape = inference.get_shape(value)
        introduces_size = any(source.is_graph_input() for source in get_inputs(node)) or get_op_name(node) in (
            *ELEMENTWISE_OPS,
            "Sum",
            "Expand",
        )
        is_affected = any(inference.shape_env.get_root_atoms(size) & duplicate_atoms for size in shape)
        if introduces_size and is_affected and all(map(inference.shape_env.is_determined_by_inputs, shape)):
            named_shape = [
                dim if isinstance(dim, int) else names.setdefault(dim, f"size {len(names)}") for dim in shape
            ]
            yield value, info.dtype, ir.Shape(named_shape)


def _declare_present_lengths(editor: Editor) -> Iterator[_Declaration]:
    """Yield a distinct length for each GroupQueryAttention present.

    From 1.25, the runtime otherwise assumes the length of the past, and may reuse the buffer of an earlier present.
    """
    for node in editor.model.graph.all_nodes():
        if get_op_name(node) != GQA or node.graph is None:
            continue
        for past_name, present_name in get_definition(node).state.items():
            past, present = get_operand(node, past_name), get_results(node).get(present_name)
            dtype = past and editor.model_inference.get_scope(node.graph).get_value_info(past).dtype
            if isinstance(dtype, ir.DataType) and present and present.name and not present.is_graph_output():
                yield present, dtype, ir.Shape([None, None, f"{present.name}_length", None])


def _declare_value_widths(editor: Editor) -> Iterator[_Declaration]:
    """Yield the width of each Attention `value` operand. Without it, ONNX infers an output width of 0."""
    for node in editor.model.graph.all_nodes():
        value = (
            get_operand(node, "value")
            if get_op_name(node) == STANDARD_ATTENTION and get_attribute(node, "kv_num_heads")
            else None
        )
        if value is not None and value.producer() and value.graph and not value.is_graph_output():
            inference = editor.model_inference.get_scope(value.graph)
            shapes = (inference.get_value_info(value).shape and inference.get_shape(value), value.shape)
            width = next(
                (shape[2] for shape in shapes if shape and len(shape) == 3 and isinstance(shape[2], int)), None
            )
            if isinstance(width, int) and (dtype := inference.get_value_info(value).dtype):
                yield value, dtype, ir.Shape([None, None, width])

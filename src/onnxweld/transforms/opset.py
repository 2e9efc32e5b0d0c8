"""Converts a model's opset in place.

ONNX's version converter needs the entire model in memory and rejects contrib operators. Since opset 11, few operators
have changed their signature; the others only gained types and options.
"""

from collections.abc import Callable

import numpy as np
import onnx
import onnx_ir as ir

from onnxweld.errors import OnnxweldError
from onnxweld.graph.nodes import describe_node, get_attribute, get_constant, get_input, get_op_name
from onnxweld.ops import LAYER_NORM, get_operand, set_operand
from onnxweld.rewrite.builder import SLICE_END, Builder
from onnxweld.targets import get_first_unsupported_opset

_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod SumSquare"
_ATTRIBUTES_MOVED_TO_INPUTS = {  # operator -> (opset, attribute that becomes an input of the same name)
    "Dropout": (12, "ratio"),
    **dict.fromkeys(("ReduceSum", "Squeeze", "Unsqueeze"), (13, "axes")),
    "Split": (13, "split"),
    **{f"Reduce{name}": (18, "axes") for name in _REDUCTIONS.split()},
    "DFT": (20, "axis"),
}
# operator -> (opset that changed the default, attribute, previous default)
_OLD_DEFAULTS: dict[str, tuple[int, str, int | str]] = {
    "RoiAlign": (16, "coordinate_transformation_mode", "output_half_pixel"),
    "DFT": (20, "axis", 1),
    **dict.fromkeys(("Hardmax", "LogSoftmax", "Softmax"), (13, "axis", 1)),
}
_SEMANTIC_CHANGES = {"DFT": 20, "GridSample": 20, "GroupNormalization": 21, "RoiAlign": 16}
_OPSET_INDEPENDENT_OPS = (LAYER_NORM,)  # the runtime implements these in every opset
_IR_VERSIONS = {13: 7, 15: 8, 19: 9, 21: 10, 23: 11, 24: 12, 25: 13}  # opset -> minimum IR version


def can_raise_opset(builder: Builder, opset: int) -> bool:
    return opset in builder.target.opsets and not _find_upgrade_error(builder, opset)


def raise_opset(builder: Builder, opset: int) -> None:
    """Upgrade the model to `opset`, unless its opset is already at least that."""
    current_opset = builder.opset
    if current_opset < opset:
        if error := _find_upgrade_error(builder, opset):
            raise OnnxweldError(error)
        _convert_model(builder, opset, lambda node: _upgrade_node(node, range(current_opset + 1, opset + 1), builder))


def lower_opset(builder: Builder, opset: int) -> None:
    """Downgrade the model to `opset`, or raise `OnnxweldError` if a node cannot be expressed in it.

    Constants must have been folded, so that constant inputs can become attributes.
    """
    current_opset = builder.opset
    if current_opset > opset:
        _convert_model(builder, opset, lambda node: _downgrade_node(node, range(opset + 1, current_opset + 1), builder))


def _find_upgrade_error(builder: Builder, opset: int) -> str | None:
    crossed_opsets = range(builder.opset + 1, opset + 1)
    for node in builder.model.graph.all_nodes():
        if (
            get_op_name(node) == "GroupNormalization"
            and (since := _SEMANTIC_CHANGES[get_op_name(node)]) in crossed_opsets
        ):
            return f"{describe_node(node)} cannot be converted, since its semantics change in opset {since}"
        if (since := get_first_unsupported_opset(get_op_name(node), builder.target.runtime_version)) in crossed_opsets:
            return (
                f"ONNX Runtime has no kernel for {describe_node(node)} from opset {since} on; pass --opset {since - 1}"
            )
    return None


def _convert_model(builder: Builder, opset: int, convert: Callable[[ir.Node], None]) -> None:
    model, nodes = builder.model, builder.snapshot_nodes()
    builder.opset = model.opset_imports[""] = opset
    model.ir_version = max(model.ir_version, *(version for since, version in _IR_VERSIONS.items() if since <= opset), 7)
    for graph in model.graphs():
        builder.model_inference.get_scope(graph).opset = opset
    with builder.preserve_insertion_point():
        for node in nodes:
            builder.set_insertion_point(node)
            convert(node)


def _upgrade_node(node: ir.Node, crossed_opsets: range, builder: Builder) -> None:
    name = get_op_name(node)
    since, attribute, default = _OLD_DEFAULTS.get(name, (0, "", 0))
    if since in crossed_opsets and attribute not in node.attributes:
        _set_attribute(node, attribute, default)
    since, attribute = _ATTRIBUTES_MOVED_TO_INPUTS.get(name, (0, ""))
    if since in crossed_opsets and attribute in node.attributes:
        value = node.attributes.pop(attribute).value
        set_operand(node, attribute, builder.emit_constant(np.float32(value) if isinstance(value, float) else value))
    match name:
        case "Split" if 18 in crossed_opsets and get_operand(node, "split") is None:
            _set_attribute(node, "num_outputs", len(node.outputs))
        case "GridSample" if 20 in crossed_opsets:
            _set_attribute(node, "mode", get_attribute(node, "mode", "bilinear").removeprefix("bi"))
        case "Hardmax" | "LogSoftmax" | "Softmax" if 13 in crossed_opsets:
            _flatten_axes(node, builder)


def _downgrade_node(node: ir.Node, crossed_opsets: range, builder: Builder) -> None:
    name, opset = get_op_name(node), builder.opset
    if node.domain or name in _OPSET_INDEPENDENT_OPS or not onnx.defs.has(name):
        return
    since, attribute = _ATTRIBUTES_MOVED_TO_INPUTS.get(name, (0, ""))
    if since in crossed_opsets and (value := get_constant(get_operand(node, attribute))) is not None:
        if value.size:
            _set_attribute(node, attribute, value.tolist())
        set_operand(node, attribute, None)
    if name == "Split" and 18 in crossed_opsets and "num_outputs" in node.attributes:
        del node.attributes["num_outputs"]
        _add_split_sizes(node, builder)
    if name == "Shape" and 15 in crossed_opsets and node.attributes:
        bounds = [get_attribute(node, "start", 0)], [get_attribute(node, "end", SLICE_END)]
        builder.replace_value(node.outputs[0], builder.op("Slice", builder.op("Shape", get_input(node)), *bounds))
        builder.remove_unused_nodes([node])
    elif reason := _downgrade_schema(node, crossed_opsets):
        raise OnnxweldError(f"{describe_node(node)} cannot be written in opset {opset}, {reason}")


def _add_split_sizes(node: ir.Node, builder: Builder) -> None:
    """Add explicit sizes to an uneven Split, since only `num_outputs` allows a smaller last output."""
    size, output_count = builder.inference.get_shape(get_input(node))[get_attribute(node, "axis", 0)], len(node.outputs)
    if isinstance(size, int) and size % output_count:
        chunk_size = -(-size // output_count)
        set_operand(
            node,
            "split",
            builder.emit_constant([chunk_size] * (output_count - 1) + [size - chunk_size * (output_count - 1)]),
        )


def _downgrade_schema(node: ir.Node, crossed_opsets: range) -> str | None:
    """Remove the default-valued attributes that the older schema lacks. Return the reason if `node` is incompatible."""
    name, opset = node.op_type, crossed_opsets.start - 1
    if not onnx.defs.has(name, opset):
        return "which has no such operator"
    if _SEMANTIC_CHANGES.get(name, 0) in crossed_opsets:
        return "where its semantics differ"
    old_schema, new_schema = (onnx.defs.get_schema(name, version) for version in (opset, crossed_opsets[-1]))
    for attribute in node.attributes.keys() - old_schema.attributes.keys():
        default = new_schema.attributes[attribute].default_value
        value = get_attribute(node, attribute)
        if not default.type or onnx.helper.get_attribute_value(default) != (
            value.encode() if isinstance(value, str) else value
        ):
            return f"where it has no attribute {attribute!r}"
        del node.attributes[attribute]
    if any(node.inputs[old_schema.max_input :]):
        return f"where it takes no input {new_schema.inputs[old_schema.max_input].name!r}"
    node.resize_inputs(min(len(node.inputs), old_schema.max_input))
    return None


def _set_attribute(node: ir.Node, name: str, value: int | str | list[int]) -> None:
    node.attributes[name] = ir.convenience.convert_attribute(name, value)


def _flatten_axes(node: ir.Node, builder: Builder) -> None:
    """Preserve the behavior before opset 13, which flattens `axis` and all later axes into one."""
    x, axis = get_input(node), get_attribute(node, "axis")
    shape = builder.inference.get_value_info(x).shape
    if axis != -1 and (shape is None or axis != len(shape) - 1):
        flat = builder.op(get_op_name(node), builder.op("Flatten", x, axis=axis), axis=-1)
        builder.replace_value(node.outputs[0], builder.op("Reshape", flat, builder.op("Shape", x)))
        builder.remove_unused_nodes([node])

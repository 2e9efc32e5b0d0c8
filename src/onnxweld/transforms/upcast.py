"""Upcasts an fp16 model to fp32 behind an unchanged interface, since the fast integer kernels require fp32."""

from functools import partial

import numpy as np
import onnx_ir as ir

from onnxweld.graph.nodes import F16, F32, get_constant_tensor, get_op_name, iter_subgraphs
from onnxweld.ops import get_definition
from onnxweld.rewrite.builder import Builder

_DTYPE_ATTRIBUTES = frozenset(
    {"dtype", "output_datatype", "output_dtype", "softmax_dtype", "softmax_precision", "stash_type", "to"}
)


def has_fp16_weights(model: ir.Model) -> bool:
    return any(value.dtype == F16 for value in model.graph.initializers.values())


def upcast_model(builder: Builder) -> None:
    """Upcast the model of `builder` in place, before or after recognition. `builder` is stale afterwards.

    Tensors, attributes and types are replaced rather than mutated, because clones of the model share them.
    """
    graph = builder.model.graph
    if not _can_upcast(builder):
        return
    half_outputs = [
        value for value in dict.fromkeys(graph.outputs) if value.dtype == F16 and not value.is_graph_input()
    ]
    for value in graph.initializers.values():
        if (weight := get_constant_tensor(value)) is not None and weight.dtype == F16:
            shape = ir.Shape(weight.shape.numpy())
            value.const_value = ir.LazyTensor(partial(_upcast_tensor, weight), F32, shape, name=value.name)
            value.type = ir.TensorType(F32)
    for node in graph:
        _upcast_attributes(node)
        for value in node.outputs:
            if value.dtype == F16:
                value.type = _upcast_type(value.type)
    for value in graph.inputs:
        if value.dtype == F16 and (uses := list(value.uses())):
            graph.insert_before(graph[0], cast := _make_cast(value, F32, builder))
            for consumer, index in uses:
                consumer.replace_input_with(index, cast.outputs[0])
    for value in half_outputs:
        _cast_output_to_half(value, builder)


def _can_upcast(builder: Builder) -> bool:
    graph = builder.model.graph
    for node in graph:
        if get_definition(node).quantizes_activations or any(iter_subgraphs(node)) or get_op_name(node) == "BitCast":
            return False
    half_interface = [value for value in (*graph.inputs, *graph.outputs) if value.dtype == F16]
    # Cast takes no sequence, and an overridable initializer must keep the type of its input.
    if not all(isinstance(value.type, ir.TensorType) for value in half_interface):
        return False
    if any(value.is_graph_input() and value.const_value is not None for value in half_interface):
        return False
    return not builder.signature.carried  # a decoder's cache would be converted in every step


def _upcast_attributes(node: ir.Node) -> None:
    for name, attribute in list(node.attributes.items()):
        if attribute.type == ir.AttributeType.INT and name in _DTYPE_ATTRIBUTES and attribute.value == F16:
            node.attributes[name] = ir.AttrInt64(name, int(F32))
        elif attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype == F16:
            node.attributes[name] = ir.AttrTensor(name, _upcast_tensor(attribute.value))


def _upcast_tensor(half_tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.tensor(half_tensor.numpy().astype(np.float32))


def _upcast_type(half_type: object) -> ir.TypeProtocol:
    if isinstance(half_type, ir.SequenceType | ir.OptionalType):
        return type(half_type)(_upcast_type(half_type.elem_type))
    return ir.TensorType(F32)


def _cast_output_to_half(value: ir.Value, builder: Builder) -> None:
    """Replace the graph output `value`, which is now fp32, by a Cast to fp16 that has its name and annotations."""
    graph = builder.model.graph
    graph.append(cast := _make_cast(value, F16, builder))
    output = cast.outputs[0]
    for index, existing in enumerate(graph.outputs):
        if existing is value:
            graph.outputs[index] = output
    value.name, output.name = output.name, value.name
    output.shape, output.doc_string = value.shape, value.doc_string
    output.metadata_props.update(value.metadata_props)


def _make_cast(value: ir.Value, dtype: ir.DataType, builder: Builder) -> ir.Node:
    name = builder.make_unique_name("Cast")
    return ir.node("Cast", [value], {"to": int(dtype)}, outputs=[ir.val(name, dtype)], name=name)

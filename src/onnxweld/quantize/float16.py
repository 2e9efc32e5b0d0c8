"""Converts a model to fp16, except for the nodes whose values would overflow or lose too much precision."""

from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from onnxweld.analysis.signature import Features, PaddingMask, Positions, Signature
from onnxweld.analysis.views import MOVEMENT_OPS
from onnxweld.graph.nodes import (
    F16,
    F32,
    Array,
    Feed,
    find_ancestors,
    get_attributes,
    get_constant_tensor,
    get_input,
    get_inputs,
    get_op_name,
    is_used,
    iter_subgraphs,
)
from onnxweld.ops import get_operand, get_operand_name
from onnxweld.progress import Stage, report_stage
from onnxweld.quantize.context import QuantContext
from onnxweld.quantize.observe import observe_values
from onnxweld.quantize.observers import Observer, emit_abs_max
from onnxweld.quantize.schemes import FP16_MAX
from onnxweld.rewrite.builder import Builder

_MAX_SAFE_MAGNITUDE = FP16_MAX / 2  # headroom for inputs that exceed the calibration samples
_MASK_FILL_VALUE = -30_000.0  # masks a key, with headroom for adding a score or a second mask
_SMALLEST_NORMAL = 2.0**-14
_CHUNK_SIZE = 1 << 24

_MASK_OPS = MOVEMENT_OPS | {"Add", "Cast", "Concat", "Max", "Min", "Mul", "Neg", "Sub", "Trilu", "Where"}
# Standard operators whose floating-point inputs and outputs all have one type, which may be fp16.
_CONVERTIBLE_OPS = (_MASK_OPS - {"Cast"}).union(
    ("Abs", "Clip", "Div", "Erf", "Gelu", "LeakyRelu", "Relu", "Sigmoid", "Softmax", "Tanh"),
    ("Attention", "Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul", "RotaryEmbedding"),
    ("AveragePool", "GlobalAveragePool", "LayerNormalization", "MaxPool", "RMSNormalization", "ReduceMax"),
    ("GatherElements", "GatherND", "Pad", "ScatterND", "Shape"),
)


def find_out_of_range_values(context: QuantContext, feeds: Sequence[Feed]) -> set[str]:
    """Return the names of the values that fp16 cannot represent.

    Ranges are measured on `feeds` in fp32, since the CPU provider computes fp16 nodes in fp32 and hides overflows.
    """
    builder = context.create_builder()
    nodes = list(builder.model.graph.all_nodes())
    fp32_values = {
        value
        for node in nodes
        for value in (*get_inputs(node), *node.outputs)
        if builder.inference.get_value_info(value).dtype == F32
    }
    constant_maxima = {
        value: _compute_abs_max(constant_tensor)
        for value in fp32_values
        if (constant_tensor := get_constant_tensor(value))
    }
    # An epsilon, for example, is subnormal in fp16.
    subnormals = {value for value, abs_max in constant_maxima.items() if 0 < abs_max < _SMALLEST_NORMAL}
    # A mask contains its fill value only at masked positions, and the feeds may have none.
    masks = {
        value
        for value in fp32_values
        if value.is_graph_input()
        and isinstance(context.signature.inputs.get(str(value.name), Features()), PaddingMask | None)
    }
    masks |= {value for value, abs_max in constant_maxima.items() if abs_max > _MAX_SAFE_MAGNITUDE}
    for node in nodes:
        if get_op_name(node) in _MASK_OPS and not masks.isdisjoint(get_inputs(node)):
            masks |= fp32_values.intersection(node.outputs)
    excluded_names = {str(value.name) for value in subnormals | masks | _find_angle_values(nodes)}
    computed_names = {
        str(value.name) for value in fp32_values if not get_constant_tensor(value) and is_used(value)
    } - excluded_names
    observed_names, overflowing_names = set(), set()
    feed_maxima = observe_values(context, [Observer(name, emit_abs_max) for name in sorted(computed_names)], feeds)
    for feed_count, maxima in enumerate(feed_maxima if feeds else (), 1):
        observed_names |= {observer.value_name for observer, abs_max in maxima.items() if abs_max.size}
        overflowing_names |= {
            observer.value_name for observer, abs_max in maxima.items() if abs_max.max(initial=0) > _MAX_SAFE_MAGNITUDE
        }
        report_stage(Stage.MEASURE_RANGES, feed_count, len(feeds))
    # A branch that no feed executes probably duplicates an observed one, including its overflows.
    return excluded_names | overflowing_names | (computed_names - observed_names if overflowing_names else set())


def find_convertible_nodes(builder: Builder, fp32_value_names: Collection[str]) -> set[str]:
    """Return the first output name of each node that can run in fp16 and uses none of `fp32_value_names`."""
    return {
        str(node.outputs[0].name)
        for node in _find_activation_nodes(builder)
        if _can_convert(node, builder, fp32_value_names)
    }


def convert_to_fp16(builder: Builder, output_names: Collection[str]) -> ir.Model:
    """Convert the nodes whose first output is in `output_names`. Graph and subgraph interfaces keep their types."""
    fp16_values: dict[ir.Value, ir.Value] = {}
    for node in [node for node in builder.snapshot_nodes() if node.outputs[0].name in output_names]:
        builder.set_insertion_point(node)
        inputs = [
            _emit_fp16_value(value, builder, fp16_values, clamp=get_operand_name(node, index) == "attention_bias")
            if value is not None and builder.inference.get_value_info(value).dtype == F32
            else value
            for index, value in enumerate(node.inputs)
        ]
        attributes = get_attributes(node)
        if "mask_filter_value" in attributes:
            attributes["mask_filter_value"] = max(attributes["mask_filter_value"], _MASK_FILL_VALUE)
        outputs = builder.emit_multi_output(get_op_name(node), len(node.outputs), *inputs, **attributes)
        for old_output, new_output in zip(node.outputs, outputs, strict=True):
            if not old_output.name:
                new_output.name = ""
            elif is_used(old_output) and builder.inference.get_dtype(old_output) == F32:
                fp16_values[upcast := builder.op("Cast", new_output, to=int(F32))] = new_output
                builder.replace_value(old_output, upcast)
            else:
                builder.replace_value(old_output, new_output)
        builder.remove_unused_nodes([node])
    for upcast, fp16_value in fp16_values.items():
        if not is_used(upcast):
            fp16_value.name = upcast.name  # so that values can be matched by name with the fp32 model
    builder.sort_and_remove_dead_values()
    return builder.model


def convert_io_to_fp16(builder: Builder, signature: Signature) -> ir.Model:
    """Convert the model's fp32 inputs and outputs to fp16, except for positions and timesteps."""
    graph = builder.model.graph
    builder.snapshot_nodes()
    for value in [
        value
        for value in graph.inputs
        if value.dtype == F32
        and value.name in signature.inputs
        and value.name not in signature.get_inputs_by_role(Positions)
    ]:
        uses, value.type = value.uses(), ir.TensorType(F16)
        builder.set_insertion_point(graph[0])
        upcast = builder.op("Cast", value, to=int(F32))
        for consumer, index in uses:
            if (
                get_op_name(consumer) == "Cast"
                and get_attributes(consumer)["to"] == F16
                and not consumer.outputs[0].is_graph_output()
            ):
                builder.replace_value(consumer.outputs[0], value)
            consumer.replace_input_with(index, upcast)
        builder.remove_unused_nodes(consumer for consumer, _ in uses)
    builder.set_insertion_point(None)
    for value in [value for value in graph.outputs if value.dtype == F32]:
        node = value.producer()
        is_upcast = (
            node is not None
            and get_op_name(node) == "Cast"
            and builder.inference.get_value_info(get_inputs(node)[0]).dtype == F16
        )
        fp16_output = get_inputs(node)[0] if node and is_upcast else builder.op("Cast", value, to=int(F16))
        uses = value.uses()
        value.type = ir.TensorType(F16)  # `replace_value` copies this type to the new value
        builder.replace_value(value, fp16_output)
        value.type = ir.TensorType(F32)
        for consumer, index in uses:
            consumer.replace_input_with(index, value)
        builder.remove_unused_nodes([node])
    builder.sort_and_remove_dead_values()
    return builder.model


def _find_angle_values(nodes: Iterable[ir.Node]) -> set[ir.Value]:
    """Return the values that compute the argument of a Sin or Cos. At position 3,000, fp16 has an error of 1 radian."""

    def is_projection(value: ir.Value) -> bool:
        node = value.producer()
        weights = get_constant_tensor(get_operand(node, "weights")) if node else None
        return weights is not None and min(weights.shape.numpy(), default=1) > 1

    angles = [get_input(node) for node in nodes if get_op_name(node) in ("Cos", "Sin")]
    ancestors = find_ancestors(angles, lambda value: is_projection(value) or _is_non_arithmetic(value))
    return {*angles, *(value for node in ancestors for value in node.outputs)}


def _is_non_arithmetic(value: ir.Value) -> bool:
    """Return whether the producer of `value` is an operator other than basic arithmetic or data movement."""
    node = value.producer()
    return node is not None and get_op_name(node) not in {*_MASK_OPS, "Div", "Einsum", "MatMul"}


def _compute_abs_max(constant_tensor: ir.TensorProtocol) -> float:
    return max((max(float(chunk.max()), -float(chunk.min())) for _, chunk in _iter_chunks(constant_tensor)), default=0)


def _iter_chunks(constant_tensor: ir.TensorProtocol) -> Iterator[tuple[slice, Array]]:
    """Yield copies of consecutive flat chunks of `constant_tensor`, with their slices.

    Each chunk uses a new array over the tensor, since a memory-mapped tensor is released together with its array.
    """
    for start in range(0, constant_tensor.size, _CHUNK_SIZE):
        yield slice(start, start + _CHUNK_SIZE), constant_tensor.numpy().reshape(-1)[start : start + _CHUNK_SIZE].copy()


def _find_activation_nodes(builder: Builder) -> set[ir.Node]:
    """Return the nodes that compute on activations. Positions and sizes are excluded: fp16 cannot represent 2049."""
    activation_nodes: set[ir.Node] = set()

    def is_activation(value: ir.Value, consumer: ir.Node) -> bool:
        if builder.inference.get_value_info(value).dtype != F32:
            return False
        if (constant_tensor := get_constant_tensor(value)) is not None:
            return (
                len(constant_tensor.shape) == 2
                and min(constant_tensor.shape.numpy()) > 1
                and get_op_name(consumer) in ("Gather", "Transpose")
            )
        return value.is_graph_input() or value.producer() in activation_nodes

    for node in builder.model.graph.all_nodes():
        if any(iter_subgraphs(node)) or node.domain or any(is_activation(value, node) for value in get_inputs(node)):
            activation_nodes.add(node)
    return activation_nodes


def _can_convert(node: ir.Node, builder: Builder, fp32_value_names: Collection[str]) -> bool:
    if get_op_name(node) not in _CONVERTIBLE_OPS and not builder.target.supports_kernel(get_op_name(node), F16):
        return False
    values = [value for value in get_inputs(node) if value is not get_operand(node, "attention_bias")]
    values += filter(is_used, node.outputs)
    dtypes = {builder.inference.get_value_info(value).dtype for value in values}
    return F32 in dtypes and None not in dtypes and not any(value.name in fp32_value_names for value in values)


def _emit_fp16_value(
    value: ir.Value, builder: Builder, fp16_values: dict[ir.Value, ir.Value], *, clamp: bool
) -> ir.Value:
    """Return `value` as fp16. With `clamp`, elements below `_MASK_FILL_VALUE` are raised to it first."""
    if value in fp16_values:
        return fp16_values[value]
    if (constant_tensor := get_constant_tensor(value)) is None:
        return builder.op(
            "Cast", builder.op("Max", value, np.float32(_MASK_FILL_VALUE)) if clamp else value, to=int(F16)
        )

    def convert_constant() -> Array:
        converted = np.empty(constant_tensor.size, np.float16)
        for chunk_slice, chunk in _iter_chunks(constant_tensor):
            converted[chunk_slice] = np.maximum(chunk, _MASK_FILL_VALUE) if clamp else chunk
        return converted.reshape(constant_tensor.shape.numpy())

    return builder.emit_lazy_weight(
        (value, clamp), str(value.name), F16, constant_tensor.shape.numpy(), convert_constant
    )

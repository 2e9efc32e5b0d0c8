"""Rejects a model that is malformed or exceeds a size limit, before it is deserialized."""

import graphlib
import math
from collections import ChainMap
from collections.abc import Iterable, Iterator

import onnx
import onnx_ir as ir

from onnxweld.errors import OnnxweldError

MAX_NODES = 1_000_000
MAX_NESTING = 24  # protobuf parsers stop at 100 messages, and each sub-graph takes three
MAX_CALL_DEPTH = 64

_ELEMENT_TYPES = set(ir.DataType) - {ir.DataType.UNDEFINED}
_Scope = ChainMap[str, None]
_FunctionId = tuple[str, str, str]


def check_model(model: onnx.ModelProto) -> None:
    """Validate `model`, except for the order of its nodes and the contents of its weights files."""
    if not model.HasField("graph") or not model.graph.output:
        raise OnnxweldError("not an ONNX model: it contains no graph with outputs")
    if not model.opset_import:
        raise OnnxweldError("the model imports no opset, so it is truncated or older than ONNX 1.0")
    _check_graph(model.graph, ChainMap(), depth=0)
    for function in model.functions:
        _check_body(function.node, function.input, function.output, ChainMap(), depth=0)
    _check_calls(model)
    for tensor in iter_tensors(model):
        _check_tensor(tensor)


def iter_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Yield the initializers and tensor attributes of every graph and function in `model`."""
    yield from model.graph.initializer
    for body in (model.graph.node, *(function.node for function in model.functions)):
        for node in _iter_nested_nodes(body):
            for attribute in node.attribute:
                if attribute.type == onnx.AttributeProto.TENSOR and not attribute.ref_attr_name:
                    yield attribute.t
                yield from attribute.tensors
            yield from (tensor for subgraph in _iter_subgraphs(node) for tensor in subgraph.initializer)


def check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise OnnxweldError(f"sub-graphs are nested more than {MAX_NESTING} deep")


def _check_graph(graph: onnx.GraphProto, outer_scope: _Scope, depth: int) -> None:
    check_nesting(depth)
    if graph.sparse_initializer:
        name = graph.sparse_initializer[0].values.name
        raise OnnxweldError(f"initializer {name!r} is sparse, which is not supported")
    input_names = [value.name for value in graph.input] + [tensor.name for tensor in graph.initializer]
    _check_body(graph.node, input_names, [value.name for value in graph.output], outer_scope, depth)


def _check_body(
    nodes: Iterable[onnx.NodeProto], input_names: Iterable[str], outputs: Iterable[str], outer_scope: _Scope, depth: int
) -> None:
    local_names = dict.fromkeys(input_names)
    for node_count, node in enumerate(nodes, start=1):
        _check_node_count(node_count)
        for name in filter(None, node.output):
            if name in local_names:
                raise OnnxweldError(f"value {name!r} is defined twice")
            local_names[name] = None
    scope = outer_scope.new_child(local_names)
    for node in nodes:
        label = node.name or node.op_type
        for name in node.input:
            if name and name not in local_names and name not in outer_scope:
                raise OnnxweldError(f"node {label!r} reads {name!r}, which nothing defines")
        if any(tensor.external_data for attribute in node.attribute for tensor in attribute.tensors):
            raise OnnxweldError(f"node {label!r} has external data in a list of tensors, which is not supported")
        for subgraph in _iter_subgraphs(node):
            _check_graph(subgraph, scope, depth + 1)
    for name in outputs:
        if name not in local_names:
            raise OnnxweldError(f"nothing in its graph defines output {name!r}")


def _check_node_count(node_count: int) -> None:
    if node_count > MAX_NODES:
        raise OnnxweldError(f"the model has more than {MAX_NODES:,} nodes, counting the functions that it calls")


def _check_tensor(tensor: onnx.TensorProto) -> None:
    if tensor.data_type not in _ELEMENT_TYPES:
        raise OnnxweldError(f"tensor {tensor.name!r} has the unknown element type {tensor.data_type}")
    if any(dim < 0 for dim in tensor.dims):
        raise OnnxweldError(f"tensor {tensor.name!r} has a negative dimension")
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        if not all(
            isinstance(entry.value, str) for entry in tensor.external_data
        ):  # protobuf returns bytes for invalid UTF-8
            raise OnnxweldError(f"tensor {tensor.name!r} has an external-data location that is not UTF-8")
        return
    dtype, element_count = ir.DataType(tensor.data_type), math.prod(tensor.dims)
    if dtype == ir.DataType.STRING:
        actual_length, expected_length = len(tensor.string_data), element_count
    elif tensor.HasField("raw_data"):
        actual_length, expected_length = len(tensor.raw_data), (element_count * dtype.bitwidth + 7) // 8
    else:
        # Typed fields have two entries per complex number, and one per packed byte of 2-bit or 4-bit values.
        actual_length = len(getattr(tensor, onnx.helper.tensor_dtype_to_field(dtype)))
        expected_length = (
            2 * element_count if dtype in (ir.DataType.COMPLEX64, ir.DataType.COMPLEX128) else element_count
        )
        if dtype.bitwidth in (2, 4):
            expected_length = (element_count * dtype.bitwidth + 7) // 8
    if actual_length != expected_length:
        raise OnnxweldError(f"the data of tensor {tensor.name!r} does not fit its shape {list(tensor.dims)}")


def _check_calls(model: onnx.ModelProto) -> None:
    """Reject functions that cannot be inlined: recursive, nested too deeply, or expanding to too many nodes."""
    bodies = {(function.domain, function.name, function.overload): function.node for function in model.functions}
    calls = {function_id: _list_operator_ids(nodes) for function_id, nodes in bodies.items()}
    node_counts: dict[_FunctionId, int] = {}
    depths: dict[_FunctionId, int] = {}
    try:
        callees_first = list(graphlib.TopologicalSorter(calls).static_order())
    except graphlib.CycleError as error:
        raise OnnxweldError(f"function {error.args[1][0][1]!r} is recursive") from None
    for function_id in filter(calls.__contains__, callees_first):
        node_counts[function_id] = 1 + sum(node_counts.get(callee, 1) for callee in calls[function_id])
        depths[function_id] = 1 + max((depths.get(callee, 0) for callee in calls[function_id]), default=0)
        if depths[function_id] > MAX_CALL_DEPTH:
            raise OnnxweldError(f"functions call each other more than {MAX_CALL_DEPTH} deep")
    _check_node_count(sum(node_counts.get(operator, 1) for operator in _list_operator_ids(model.graph.node)))


def _list_operator_ids(nodes: Iterable[onnx.NodeProto]) -> list[_FunctionId]:
    return [(node.domain, node.op_type, node.overload) for node in _iter_nested_nodes(nodes)]


def _iter_nested_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for subgraph in _iter_subgraphs(node):
            yield from _iter_nested_nodes(subgraph.node)


def _iter_subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs

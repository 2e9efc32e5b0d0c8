"""Accessors and predicates for nodes and values."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

Array = NDArray[Any]
Feed = dict[str, Array]
CONTRIB_DOMAIN = "com.microsoft"
CONTRIB_PREFIX = "ms."
BOOL, INT32, INT64 = ir.DataType.BOOL, ir.DataType.INT32, ir.DataType.INT64
F16, F32 = ir.DataType.FLOAT16, ir.DataType.FLOAT
FLOAT_DTYPES = frozenset({ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE})
GUARD_PREFIX = "this model needs "  # name prefix of a node that deliberately fails on unsupported inputs
RANDOM_OPS = frozenset(
    {"Bernoulli", "Dropout", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)


def get_dtype_min(dtype: ir.DataType) -> float:
    return float(dtype.min)


def get_op_name(node: ir.Node) -> str:
    """Return the qualified operator name: "Add", "ms.FastGelu" for a contrib operator, or "domain::Op"."""
    domain = node.domain
    if not domain:
        return node.op_type
    return CONTRIB_PREFIX + node.op_type if domain == CONTRIB_DOMAIN else f"{domain}::{node.op_type}"


def split_op_name(name: str) -> tuple[str, str]:
    """Split the qualified operator `name` into its domain and operator type."""
    if name.startswith(CONTRIB_PREFIX):
        return CONTRIB_DOMAIN, name.removeprefix(CONTRIB_PREFIX)
    domain, _, op_type = name.rpartition("::")
    return domain, op_type


def describe_node(node: ir.Node) -> str:
    """Return the operator type and name that identify `node` in messages."""
    return f"{node.op_type} '{node.name or node.outputs[0].name}'"


def get_input(node: ir.Node, index: int = 0) -> ir.Value:
    """Return the input of `node` at `index`. Raise ValueError if it is absent."""
    value = node.inputs[index] if index < len(node.inputs) else None
    if value is None:
        raise ValueError(f"{describe_node(node)} has no input at index {index}")
    return value


def get_inputs(node: ir.Node) -> list[ir.Value]:
    """Return the inputs of `node`, without absent optional inputs."""
    return [value for value in node.inputs if value is not None]


def get_input_permutations(node: ir.Node) -> tuple[tuple[ir.Value, ir.Value], ...]:
    """Return the two inputs of `node` in both orders, for matching a commutative operator."""
    a, b = get_input(node, 0), get_input(node, 1)
    return (a, b), (b, a)


def get_attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    attribute = node.attributes.get(name)
    return default if attribute is None else attribute.value


def get_attributes(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def iter_subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield attribute.value
        elif attribute.type == ir.AttributeType.GRAPHS:
            yield from attribute.value


def get_all_inputs(node: ir.Node) -> list[ir.Value]:
    """Return the inputs of `node` and of every node in its subgraphs."""
    return get_inputs(node) + [
        value
        for subgraph in iter_subgraphs(node)
        for inner_node in subgraph.all_nodes()
        for value in get_inputs(inner_node)
    ]


def get_producer(value: ir.Value | None, *op_names: str) -> ir.Node | None:
    """Return the producer of `value` if its operator is one of `op_names`, otherwise None."""
    node = None if value is None else value.producer()
    return node if node is not None and get_op_name(node) in op_names else None


def find_guard_nodes(nodes: Sequence[ir.Node]) -> set[ir.Node]:
    """Return the nodes that only compute guards. `nodes` must be in topological order."""
    guards: set[ir.Node] = set()
    if any((node.name or "").startswith(GUARD_PREFIX) for node in nodes):
        for node in reversed(nodes):
            consumers = node.successors()
            is_guard_input = consumers and guards.issuperset(consumers) and not any(map(is_guard, consumers))
            if is_guard_input or is_guard(node) or (node.name or "").startswith(GUARD_PREFIX):
                guards.add(node)
    return guards


def is_guard(node: ir.Node) -> bool:
    """Return whether `node` multiplies its first input by a 1 whose computation fails unless a condition holds."""
    check = get_producer(get_input(node, 1), "Reshape") if get_op_name(node) == "Mul" else None
    return check is not None and str(check.name).startswith(GUARD_PREFIX)


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def get_sole_consumer(value: ir.Value, *op_names: str) -> ir.Node | None:
    """Return the only consumer of `value`, if it is in the same graph and matches `op_names` (any, if empty)."""
    consumers = value.consumers()
    if len(consumers) != 1 or value.is_graph_output() or consumers[0].graph is not value.graph:
        return None
    return consumers[0] if not op_names or get_op_name(consumers[0]) in op_names else None


def get_constant_tensor(value: ir.Value | None) -> ir.TensorProtocol | None:
    """Return the constant tensor of `value` without loading its data.

    An initializer that is also a graph input is not a constant, since the caller may override it.
    """
    return None if value is None or value.is_graph_input() else value.const_value


def get_constant(value: ir.Value | None, max_size: int | None = None) -> Array | None:
    """Return the data of `value`, or None if it is not a constant or has more than `max_size` elements."""
    constant_tensor = get_constant_tensor(value)
    if constant_tensor is None or (max_size is not None and constant_tensor.size > max_size):
        return None
    return np.asarray(constant_tensor.numpy())


def get_scalar(value: ir.Value | None) -> float | None:
    """Return the value of a real-valued constant with one element, otherwise None."""
    array = get_constant(value, max_size=1)
    return float(array.item()) if array is not None and array.size == 1 and array.dtype.kind not in "OSUc" else None


def find_ancestors(roots: Iterable[ir.Value], stop: Callable[[ir.Value], bool] = lambda value: False) -> list[ir.Node]:
    """Return the nodes that `roots` depend on, in topological order, ending at values for which `stop` is true."""
    ancestors: list[ir.Node] = []
    visited: set[ir.Node] = set()
    stack: list[ir.Value | ir.Node] = [*reversed(list(roots))]
    while stack:
        item = stack.pop()
        if isinstance(item, ir.Node):
            ancestors.append(item)
        elif not stop(item) and (node := item.producer()) is not None and node not in visited:
            visited.add(node)
            stack += [node, *reversed(get_all_inputs(node))]
    return ancestors

"""Adds, replaces and removes nodes, keeping the inferred types and shapes valid."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxweld.analysis.inference import Inference
from onnxweld.graph.nodes import (
    Array,
    get_all_inputs,
    get_constant_tensor,
    get_op_name,
    is_used,
    iter_subgraphs,
    split_op_name,
)
from onnxweld.ops import get_definition_by_name

# Python integers denote int64 constants, the type of axes and shapes.
type Operand = ir.Value | Array | np.generic | int | Sequence[int] | None
MAX_SHARED_BY_CONTENT = 4096  # elements


class Editor:
    """Edits a model and deduplicates equal nodes and small constants, so that layers share them automatically."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.opset = model.opset_imports.get("", 0)
        self.model_inference = self.inference = Inference.from_model(model)
        self.graph = model.graph
        self._insertion_point: ir.Node | None = None
        self._positions: dict[ir.Node, int] = {}
        self._nodes: dict[Hashable, ir.Node] = {}
        self._constants: dict[Hashable, ir.Value] = {}
        self._drafts: list[ir.Node] = []
        self._name_counter = count()
        self._names = {node.name for node in model.graph.all_nodes()}
        for graph in model.graphs():
            self._names.update(graph.initializers, (value.name for value in graph.inputs))
            self._names.update(value.name for node in graph for value in node.outputs)

    def snapshot_nodes(self) -> list[ir.Node]:
        """Return all nodes in topological order, as a list that later edits do not change."""
        nodes = list(self.model.graph.all_nodes())
        self._positions = {node: position for position, node in enumerate(nodes)}
        for graph in self.model.graphs():
            self.model_inference.get_scope(graph).clear_cache()
        return nodes

    def set_insertion_point(self, anchor: ir.Node | None) -> None:
        """Insert new nodes before `anchor`, or at the end of the main graph if it is None."""
        graph = self.model.graph if anchor is None else anchor.graph
        assert graph is not None
        self._insertion_point, self.graph, self.inference = anchor, graph, self.model_inference.get_scope(graph)

    @contextmanager
    def preserve_insertion_point(self) -> Iterator[None]:
        """Restore the current insertion point when the context exits."""
        anchor = self._insertion_point
        try:
            yield
        finally:
            self.set_insertion_point(anchor)

    def is_available(self, value: ir.Value) -> bool:
        """Return whether `value` is in scope and computed before the insertion point."""
        scope: Inference | None = self.inference
        node = value.producer()
        while scope is not None and scope.graph is not (value.graph if node is None else node.graph):
            scope = scope.outer
        return scope is not None and (
            node is None or self.get_position(node) < self.get_position(self._insertion_point)
        )

    def depends_on(self, values: Iterable[ir.Value], node: ir.Node) -> bool:
        """Return whether any of `values` is computed from `node`. The search stops at the position of `node`."""
        pending, visited = list(values), set()
        while pending:
            source_node = pending.pop().producer()
            if (
                source_node is not None
                and source_node not in visited
                and self.get_position(source_node) >= self.get_position(node)
            ):
                visited.add(source_node)
                pending += get_all_inputs(source_node)
        return node in visited

    def op(self, kind: str, *operands: Operand, **attributes: Any) -> ir.Value:
        """Emit a node of operator `kind` with one output, and return that output."""
        return self.emit_multi_output(kind, 1, *operands, **attributes)[0]

    def emit_multi_output(
        self, kind: str, output_count: int, *operands: Operand, **attributes: Any
    ) -> Sequence[ir.Value]:
        """Emit a node with `output_count` outputs, or reuse an equal one. Attributes that are None are omitted."""
        inputs = [x if x is None or isinstance(x, ir.Value) else self.emit_constant(x) for x in operands]
        while inputs and inputs[-1] is None:
            inputs.pop()
        domain, op_type = split_op_name(kind)
        node_attributes = [_make_attribute(name, value) for name, value in attributes.items() if value is not None]
        node = ir.Node(domain, op_type, inputs, node_attributes, num_outputs=output_count)
        if (equivalent := self.find_equivalent_node(node)) is not node:
            _detach_node(node)
            return equivalent.outputs
        node.name = self.make_unique_name(op_type)
        for index, value in enumerate(node.outputs):
            value.name = self.make_unique_name(f"{node.name}_out") if index else node.name
        if domain:
            self.model.opset_imports.setdefault(domain, 1)
        self.insert_node(node)
        return node.outputs

    def emit_kernel(
        self, kind: str, named_operands: Mapping[str, Operand], output_count: int = 1, /, **attributes: Any
    ) -> Sequence[ir.Value]:
        """Emit a node whose `named_operands` are keyed by the operand names in the definition of `kind`."""
        names = get_definition_by_name(kind).operands
        if unknown := [name for name in named_operands if name not in names and named_operands[name] is not None]:
            raise TypeError(f"{kind} has no operand {unknown[0]!r}")
        return self.emit_multi_output(kind, output_count, *map(named_operands.get, names), **attributes)

    def is_draft(self, node: ir.Node | None) -> bool:
        return node in self._drafts

    def insert_node(self, node: ir.Node) -> None:
        """Insert a `node` that belongs to no graph. It is a draft until an applied patch uses it."""
        if self._insertion_point is None:
            self.graph.append(node)
        else:
            self.graph.insert_before(self._insertion_point, node)
        self._positions[node] = self.get_position(self._insertion_point)
        self._drafts.append(node)
        self.inference.infer_node(node)

    def find_equivalent_node(self, node: ir.Node) -> ir.Node:
        """Return the first live node of the current graph that is equivalent to `node`, which may be `node`."""
        key = self._make_node_key(node)
        equivalent = self._nodes.get(key)
        if (
            equivalent is None
            or equivalent.graph is not self.graph
            or (equivalent is not node and self._make_node_key(equivalent) != key)
        ):
            equivalent = self._nodes[key] = node
        return equivalent

    def emit_constant(self, data: Array | np.generic | int | Sequence[int], name: str = "constant") -> ir.Value:
        array = np.asarray(data, None if isinstance(data, np.ndarray | np.generic) else np.int64)
        if array.size > MAX_SHARED_BY_CONTENT:
            return self._get_initializer(object(), name, lambda: ir.tensor(array))
        return self._get_initializer(make_content_key(array), name, lambda: ir.tensor(array.copy()))

    def emit_lazy_weight(
        self, key: Hashable, name: str, dtype: ir.DataType, shape: Sequence[int], compute: Callable[[], Array]
    ) -> ir.Value:
        """Return an initializer that calls `compute` on each read and caches nothing. Equal keys share one."""
        return self._get_initializer(
            key, name, lambda: ir.LazyTensor(lambda: ir.tensor(compute(), dtype), dtype, ir.Shape(shape))
        )

    def register_constant(self, value: ir.Value, array: Array) -> None:
        """Register the existing initializer `value` for reuse whenever a constant equal to `array` is emitted."""
        self._constants[make_content_key(array)] = value

    def replace_value(self, old: ir.Value, new: ir.Value) -> None:
        """Redirect the consumers of `old` to `new`. A graph output keeps its name and declared type."""
        self.inference.transfer_info(old, new)
        for consumer, index in tuple(old.uses()):
            consumer.replace_input_with(index, new)
        if not old.is_graph_output():
            if new.producer() in self._drafts and old.producer() is not None:
                old.name, new.name = new.name, old.name  # so that both models can be compared tensor by tensor
            return
        if not self.can_be_output(new):
            node = ir.node("Identity", [new], name=self.make_unique_name("Identity"))
            node.outputs[0].name = node.name
            self.insert_node(node)
            new = node.outputs[0]
        old.name, new.name = new.name, old.name
        new.type, new.shape, new.doc_string = old.type, old.shape, old.doc_string
        new.metadata_props.update(old.metadata_props)
        for index, output in enumerate(self.graph.outputs):
            if output is old:
                self.graph.outputs[index] = new

    def can_be_output(self, value: ir.Value) -> bool:
        node = value.producer()
        return node is not None and node.graph is self.graph and not value.is_graph_output()

    def remove_unused_nodes(self, nodes: Iterable[ir.Node | None] = ()) -> None:
        """Remove the drafts and `nodes` that have no consumer, and then the producers that become unused."""
        pending, self._drafts = [*self._drafts, *nodes], []
        while pending:
            node = pending.pop()
            if node is not None and node.graph is not None and not any(map(is_used, node.outputs)):
                pending += [value.producer() for value in get_all_inputs(node)]
                _detach_node(node)
                node.graph.remove(node)

    def sort_and_remove_dead_values(self) -> None:
        """Restore topological order, and remove unused drafts and constants."""
        self.set_insertion_point(None)
        self.remove_unused_nodes()
        self.model.graph.sort()
        for graph in self.model.graphs():
            for name, value in list(graph.initializers.items()):
                if get_constant_tensor(value) is not None and not is_used(value):
                    del graph.initializers[name]

    def make_unique_name(self, prefix: str) -> str:
        name = next(name for suffix in self._name_counter if (name := f"{prefix}_{suffix}") not in self._names)
        self._names.add(name)
        return name

    def _get_initializer(self, key: Hashable, prefix: str, make_tensor: Callable[[], ir.TensorProtocol]) -> ir.Value:
        value = self._constants.get(key)
        if value is None or not value.is_initializer():
            new_tensor = make_tensor()
            new_tensor.name = self.make_unique_name(prefix)
            value = self._constants[key] = ir.val(
                new_tensor.name, new_tensor.dtype, new_tensor.shape.numpy(), const_value=new_tensor
            )
            self.model.graph.register_initializer(value)
        return value

    def get_position(self, node: ir.Node | None) -> int:
        """Return the index of `node` in the last snapshot. A newer node has the index of its insertion point."""
        return len(self._positions) if node is None else self._positions.get(node, len(self._positions))

    def _make_node_key(self, node: ir.Node) -> Hashable:
        return self.graph, get_op_name(node), node.inputs, len(node.outputs), make_attributes_key(node)


def make_attributes_key(node: ir.Node) -> Hashable:
    return frozenset((name, _make_attribute_key(attribute)) for name, attribute in node.attributes.items())


def make_content_key(array: Array) -> Hashable:
    return array.dtype, array.shape, array.tobytes()


def _make_attribute_key(attribute: ir.Attr) -> Hashable:
    value = attribute.value
    if attribute.type == ir.AttributeType.TENSOR and value.size == 1:
        return make_content_key(value.numpy())
    if attribute.type in (ir.AttributeType.INTS, ir.AttributeType.FLOATS, ir.AttributeType.STRINGS):
        return tuple(value)
    return value if isinstance(value, int | float | str | bytes) else id(value)


def _make_attribute(name: str, value: Any) -> ir.Attr:
    """Build an attribute. Passing the common types skips the protocol checks of onnx_ir, 10% of the run time."""
    attribute_type = {int: ir.AttributeType.INT, float: ir.AttributeType.FLOAT}.get(type(value))
    return ir.Attr(name, attribute_type, value) if attribute_type else ir.convenience.convert_attribute(name, value)


def _detach_node(node: ir.Node) -> None:
    for inner in (node, *(inner for body in iter_subgraphs(node) for inner in body.all_nodes())):
        for index in range(len(inner.inputs)):
            inner.replace_input_with(index, None)
        if inner is not node and inner.graph is not None:
            inner.graph.remove(inner)

"""Inference of types, symbolic shapes and shape arithmetic for a model, updated incrementally during rewriting."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxweld.algebra.dims import Dim, get_atoms, get_sole_atom, is_within_limits
from onnxweld.algebra.shape_env import ShapeEnv, SizeAssumption
from onnxweld.analysis import arithmetic
from onnxweld.analysis.shape_rules import SHAPE_RULES
from onnxweld.graph.nodes import (
    FLOAT_DTYPES,
    get_constant_tensor,
    get_input,
    get_inputs,
    get_op_name,
    is_guard,
    iter_subgraphs,
)
from onnxweld.graph.refusal import RefusalError
from onnxweld.ops import get_definition
from onnxweld.ops.value_info import MAX_TRACKED_ELEMENTS, ShapeContext, ValueInfo

# The errors of a rule on a node that it cannot analyze. The runtime decides whether such a node is valid.
_RULE_ERRORS = (RefusalError, ArithmeticError, IndexError, ValueError, TypeError)
_ONNX_ERRORS = (onnx.defs.SchemaError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError)
MAX_RANK = 32


class Inference(ShapeContext):
    """The inference results of one graph. Each subgraph has an instance (`get_scope`), with extra constraints."""

    def __init__(self, graph: ir.Graph, opset: int, outer: Inference | None = None) -> None:
        self.graph, self.opset, self.outer = graph, opset, outer
        self.shape_env = ShapeEnv() if outer is None else outer.shape_env.copy_for_subgraph()
        self.origins: dict[str, tuple[ir.Value, int]] = {} if outer is None else outer.origins  # atom -> (value, axis)
        self._value_infos: dict[ir.Value, ValueInfo] = {} if outer is None else outer._value_infos
        self._scopes: dict[ir.Graph, Inference] = {} if outer is None else outer._scopes
        self._unknown_dims: dict[tuple[ir.Value, int], Dim] = {}
        self._last_input_infos: dict[ir.Node, list[ValueInfo]] = {}
        self._analysis_cache: dict[Hashable, Any] = {}
        self._overwritten: dict[ir.Value, ValueInfo] | None = None  # None outside a transaction
        self._scopes[graph] = self
        for value in graph.inputs:
            self._value_infos[value] = (
                self._declare_input(value)
                if outer is None
                else self._fill_unknown_dims(value, _get_declared_info(value))
            )
        for node in graph:
            self.infer_node(node)

    @staticmethod
    def from_model(model: ir.Model) -> Inference:
        return Inference(model.graph, model.opset_imports.get("", 0))

    def get_scope(self, graph: ir.Graph) -> Inference:
        return self._scopes[graph]

    def get_subgraph_parents(self) -> dict[ir.Graph, ir.Node]:
        """Return the parent node of each subgraph."""
        return self.memoize(
            "owners", lambda: {body: node for node in self.graph.all_nodes() for body in iter_subgraphs(node)}
        )

    def begin(self) -> None:
        """Open a transaction. Its results are discarded unless it is committed."""
        self._overwritten = {}
        self.shape_env.begin()

    def commit(self) -> list[SizeAssumption]:
        self._overwritten = None
        return self.shape_env.commit()

    def roll_back(self) -> None:
        overwritten, self._overwritten = self._overwritten or {}, None
        if self.shape_env.roll_back():
            self._value_infos.update(overwritten)
            for node in filter(None, (value.producer() for value in overwritten)):
                self._last_input_infos.pop(node, None)
            self.clear_cache()

    def get_value_info(self, value: ir.Value) -> ValueInfo:
        if value not in self._value_infos:
            constant_tensor = get_constant_tensor(value)
            if constant_tensor is None:
                return ValueInfo()
            info = ValueInfo(constant_tensor.dtype, tuple(constant_tensor.shape.numpy()))
            if arithmetic.is_tracked(info):
                info = replace(info, content=np.asarray(constant_tensor.numpy()).astype(np.int64).astype(object))
            self._value_infos[value] = info
        return self._value_infos[value]

    def infer_node(self, node: ir.Node) -> None:
        """Infer the outputs of `node` from its inputs, replacing earlier results."""
        for body in iter_subgraphs(node):
            if body not in self._scopes:
                Inference(body, self.opset, self)
        rule_outputs = self._apply_rule(node)
        rule_outputs += [ValueInfo()] * (len(node.outputs) - len(rule_outputs))
        outputs = [
            self._fill_unknown_dims(value, info) for value, info in zip(node.outputs, rule_outputs, strict=False)
        ]
        if all(map(arithmetic.is_tracked, outputs)):
            with suppress(*_RULE_ERRORS):
                if contents := arithmetic.infer_contents(node, self, outputs):
                    outputs = [replace(info, content=content) for info, content in zip(outputs, contents, strict=True)]
        for value, info in zip(node.outputs, outputs, strict=True):
            if not _is_same_info(self._value_infos.get(value), info):
                if self._overwritten is not None and value in self._value_infos:
                    self._overwritten.setdefault(value, self._value_infos[value])
                self._value_infos[value] = info
        self._last_input_infos[node] = [self.get_value_info(value) for value in get_inputs(node)]

    def refresh_node(self, node: ir.Node) -> None:
        """Infer `node` again if the information about an input has changed or an output is incomplete."""
        previous, current = self._last_input_infos.get(node), [self.get_value_info(value) for value in get_inputs(node)]
        has_changed = (
            previous is None
            or len(previous) != len(current)
            or not all(map(_is_same_info, previous, current, strict=True))
        )
        if has_changed or not all(self.is_complete(self.get_value_info(value)) for value in node.outputs):
            self.infer_node(node)

    def transfer_info(self, old: ir.Value, new: ir.Value) -> None:
        """Transfer the information about `old` to its replacement `new`."""
        old_info, new_info = self.get_value_info(old), self.get_value_info(new)
        if new_info.shape is None:
            self._value_infos[new] = old_info
        for axis, dim in enumerate(old_info.shape or ()):
            if dim is not None and (name := get_sole_atom(dim)) and self.origins.get(name, (None,))[0] is old:
                self.origins[name] = (new, axis)

    def memoize[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Cache the result of `compute` under `key` until `clear_cache`, so that all layers reuse one analysis."""
        if key not in self._analysis_cache:
            self._analysis_cache[key] = compute()
        result: T = self._analysis_cache[key]
        return result

    def clear_cache(self) -> None:
        self._analysis_cache.clear()

    def is_complete(self, info: ValueInfo) -> bool:
        """Return whether `info` is fully expressed in the dimensions of the model's inputs."""
        if info.shape is None or (info.content is None and arithmetic.is_tracked(info)):
            return False
        return all(
            self.shape_env.symbols[name].is_input_axis_or_broadcast
            for dim in info.shape
            if dim is not None
            for name in get_atoms(dim)
        )

    def _declare_input(self, value: ir.Value) -> ValueInfo:
        if value.shape is None or not isinstance(value.type, ir.TensorType):
            return _get_declared_info(value)
        rank = len(value.shape)
        is_token_input = rank == 2 and value.dtype not in FLOAT_DTYPES
        shape: list[Dim] = []
        for axis, dim in enumerate(value.shape):
            if isinstance(dim, int) and dim >= 0:
                shape.append(dim)
                continue
            # Batch and token axes are assumed to be nonempty. Other axes, such as a cache length, may be empty.
            name = "" if isinstance(dim, int) or dim.value in (None, "?") else str(dim.value)
            shape.append(
                self.shape_env.create_symbol(
                    name,
                    is_input_axis=True,
                    is_positive=is_token_input or (axis == 0 and rank > 2),
                    axis_and_rank=(axis, rank),
                )
            )
            self.origins[str(get_sole_atom(shape[-1]))] = (value, axis)
        return ValueInfo(value.dtype, tuple(shape))

    def _fill_unknown_dims(self, value: ir.Value, info: ValueInfo) -> ValueInfo:
        """Assign an atom to each unknown dimension in `info`. The atom is stable across inferences of `value`."""
        if info.shape is None:
            declared = _get_declared_info(value)
            info = ValueInfo(info.dtype or declared.dtype, declared.shape)
        if info.shape is None or len(info.shape) > MAX_RANK:
            return ValueInfo(info.dtype)
        shape = []
        for axis, dim in enumerate(info.shape):
            if (dim is None or not is_within_limits(dim)) and (dim := self._unknown_dims.get((value, axis))) is None:
                dim = self._unknown_dims[value, axis] = self.shape_env.create_symbol()
                self.origins[str(get_sole_atom(dim))] = (value, axis)
            shape.append(self.shape_env.resolve(dim))
        return ValueInfo(info.dtype, tuple(shape))

    def _apply_rule(self, node: ir.Node) -> list[ValueInfo]:
        if get_op_name(node) == "If":
            return self._merge_branches(node)
        if is_guard(node):
            return [self.get_value_info(get_input(node))]
        if rule := get_definition(node).infer or SHAPE_RULES.get(get_op_name(node)):
            with suppress(*_RULE_ERRORS):
                outputs = rule(node, self)
                return outputs if isinstance(outputs, list) else [outputs]
        if not node.domain and not any(iter_subgraphs(node)):
            with suppress(*_RULE_ERRORS, *_ONNX_ERRORS):
                return self._infer_with_onnx(node)
        return []

    def _merge_branches(self, node: ir.Node) -> list[ValueInfo]:
        merged = []
        for outputs in zip(*(body.outputs for body in iter_subgraphs(node)), strict=False):
            first, second = (self.get_value_info(value) for value in outputs)
            if first.shape is None or second.shape is None or len(first.shape) != len(second.shape):
                merged.append(ValueInfo(first.dtype))
            else:
                merged.append(
                    ValueInfo(
                        first.dtype, [x if x == y else None for x, y in zip(first.shape, second.shape, strict=True)]
                    )
                )
        return merged

    def _infer_with_onnx(self, node: ir.Node) -> list[ValueInfo]:
        """Infer `node` with ONNX's inference, for operators whose dimension arithmetic no rewrite needs."""
        dims: dict[str, Dim] = {}
        types, data = {}, {}
        for value in get_inputs(node):
            info, name = self.get_value_info(value), str(value.name)
            if info.dtype is None:
                return []
            shape = None if info.shape is None else self.get_shape(value)
            dims.update((repr(dim), dim) for dim in shape or ())
            onnx_shape = None if shape is None else [dim if isinstance(dim, int) else repr(dim) for dim in shape]
            types[name] = onnx.helper.make_tensor_type_proto(info.dtype, onnx_shape)
            if (
                constant_tensor := get_constant_tensor(value)
            ) is not None and constant_tensor.size <= MAX_TRACKED_ELEMENTS:
                data[name] = onnx.numpy_helper.from_array(np.asarray(constant_tensor.numpy()), name)
        schema = onnx.defs.get_schema(node.op_type, self.opset)
        opsets = [onnx.helper.make_opsetid("", self.opset)]
        inferred = onnx.shape_inference.infer_node_outputs(schema, ir.to_proto(node), types, data, None, opsets)
        return [_parse_type_proto(inferred.get(str(value.name)), dims) for value in node.outputs]


def _is_same_info(left: ValueInfo | None, right: ValueInfo) -> bool:
    if left is right or left is None:
        return left is right
    left_content, right_content = (None if info.content is None else info.content.tolist() for info in (left, right))
    return (left.dtype, left.shape, left_content) == (right.dtype, right.shape, right_content)


def _parse_type_proto(proto: onnx.TypeProto | None, dims: dict[str, Dim]) -> ValueInfo:
    if proto is None or not proto.tensor_type.elem_type:
        return ValueInfo()
    shape = [
        dim.dim_value if dim.HasField("dim_value") else dims.get(dim.dim_param) for dim in proto.tensor_type.shape.dim
    ]
    return ValueInfo(ir.DataType(proto.tensor_type.elem_type), shape if proto.tensor_type.HasField("shape") else None)


def _get_declared_info(value: ir.Value) -> ValueInfo:
    """Return the declared type and rank of `value`. Declared sizes are ignored, since tracing records its sample's."""
    if not isinstance(value.type, ir.TensorType):
        return ValueInfo()
    return ValueInfo(value.dtype, None if value.shape is None else [None] * len(value.shape))

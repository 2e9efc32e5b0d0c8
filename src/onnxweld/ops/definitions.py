"""Operator definitions, and access to a node's operands and results by name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import onnx
import onnx_ir as ir

from onnxweld.graph.nodes import describe_node, get_attribute, get_constant, get_op_name
from onnxweld.ops.features import Feature
from onnxweld.ops.value_info import ShapeContext, ValueInfo

ShapeRule = Callable[[ir.Node, ShapeContext], "ValueInfo | list[ValueInfo]"]


@dataclass(frozen=True)
class OpDefinition:
    """An operator's interface and traits. Operands with the same role have the same name in every kernel."""

    operands: tuple[str, ...]
    results: tuple[str, ...] = ("output",)
    infer: ShapeRule | None = None
    state: Mapping[str, str] = field(default_factory=dict)  # past operand -> present result
    lookups: Mapping[str, str] = field(default_factory=dict)  # index operand -> table operand
    weights: str | None = None  # the matrix that the first operand is multiplied by
    channel_factors: tuple[str, ...] = ()  # scaling these along their first axis scales the output's last axis
    quantizes_activations: bool = False  # quantizes its activations to 8 bits
    features: Callable[[ir.Node], Mapping[Feature, object]] = lambda node: {}  # truthy for each feature in use


_DEFINITIONS: dict[str, OpDefinition] = {}


def define_op(name: str, operands: str, results: str = "output", **traits: Any) -> str:
    """Register the operator `name` with space-separated `operands` and `results`, and return `name`."""
    _DEFINITIONS[name] = OpDefinition(tuple(operands.split()), tuple(results.split()), **traits)
    return name


@cache
def get_definition_by_name(name: str) -> OpDefinition:
    """Return the definition of the operator `name`. An unregistered standard operator uses its schema's names."""
    if name in _DEFINITIONS:
        return _DEFINITIONS[name]
    if not onnx.defs.has(name):
        return OpDefinition(())
    schema = onnx.defs.get_schema(name)
    return OpDefinition(tuple(x.name for x in schema.inputs), tuple(x.name for x in schema.outputs))


def get_definition(node: ir.Node) -> OpDefinition:
    return get_definition_by_name(get_op_name(node))


def get_operands(node: ir.Node) -> dict[str, ir.Value]:
    """Return the operands of `node` by name, without absent ones."""
    return {
        name: value
        for name, value in zip(get_definition(node).operands, node.inputs, strict=False)
        if value is not None
    }


def get_operand(node: ir.Node, name: str) -> ir.Value | None:
    """Return the operand `name` of `node`, or None if it is absent or the operator does not define it."""
    return get_operands(node).get(name)


def require_operand(node: ir.Node, name: str) -> ir.Value:
    """Return the operand `name` of `node`. Raise ValueError if it is absent."""
    value = get_operand(node, name)
    if value is None:
        raise ValueError(f"{describe_node(node)} has no operand {name!r}")
    return value


def get_results(node: ir.Node) -> dict[str, ir.Value]:
    return dict(zip(get_definition(node).results, node.outputs, strict=False))


def get_operand_name(node: ir.Node, index: int) -> str | None:
    names = get_definition(node).operands
    return names[index] if index < len(names) else None


def set_operand(node: ir.Node, name: str, value: ir.Value | None) -> None:
    index = get_definition(node).operands.index(name)
    node.resize_inputs(max(len(node.inputs), index + 1))
    node.replace_input_with(index, value)
    while node.inputs and node.inputs[-1] is None:
        node.resize_inputs(len(node.inputs) - 1)


def get_integers(node: ir.Node, name: str) -> list[int] | None:
    """Return the integer list `name`, which is an attribute or an input depending on the opset.

    Return an empty list if it is absent, and None if it is not constant.
    """
    if name in node.attributes:
        return list(get_attribute(node, name))
    if (value := get_operand(node, name)) is None:
        return []
    array = get_constant(value)
    return None if array is None else [int(item) for item in array.ravel()]


def get_used_features(node: ir.Node) -> list[Feature]:
    return [feature for feature, is_present in get_definition(node).features(node).items() if is_present]

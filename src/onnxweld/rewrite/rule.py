"""A rule inspects one node and returns a patch or None, or raises `RefusalError`."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxweld.graph.nodes import get_attributes, get_op_name
from onnxweld.ops import get_operands
from onnxweld.rewrite.builder import Builder
from onnxweld.rewrite.events import Event


@dataclass(frozen=True)
class Region:
    """How to verify a patch in isolation: run the old and the new subgraph on the same `operands`."""

    operands: Sequence[ir.Value]
    queries: ir.Value | None = None  # setting this operand to zero exposes which keys each query attends to
    logits: ir.Value | None = None  # results may differ in rows where these are fully masked
    operand_std: float = 1.0  # the standard deviation of the operands at which the check is most sensitive
    row_axis: int = -2  # the axis of the first replaced value that indexes the rows of `logits`
    boundary_lengths: Sequence[int] = ()  # key counts at which the behaviour changes
    zeroes_masked_rows: bool = False  # rows of logits that are all -inf must produce zero
    router: ir.Node | None = None  # the TopK that selects experts; the check sets its scores to cover every expert
    emit_lowered: Callable[[], Sequence[ir.Value]] | None = None  # emits executable equivalents of neutral operators


@dataclass(frozen=True)
class Patch:
    """The values that a rule replaces, the region that verifies the replacement, and the events to report."""

    replacements: Mapping[ir.Value, ir.Value]
    region: Region | None = None
    events: Sequence[Event] = ()


Rewrite = Callable[[ir.Node, Builder], Patch | ir.Value | None]  # a value replaces the node's first output


@dataclass(frozen=True)
class Rule:
    """A named rewrite function and the operators that it is tried on."""

    name: str  # the argument of `--disable`; several rules may have the same name
    roots: Collection[str] | None  # the operator names at which matching starts; None matches every node
    rewrite: Rewrite
    is_required: bool = False  # the model is invalid without it, so it is never disabled or bisected


def rule(name: str, roots: Collection[str] | None, *, is_required: bool = False) -> Callable[[Rewrite], Rule]:
    """Return a decorator that makes a `Rule`. `roots` may be one string of space-separated operator names."""
    return lambda rewrite: Rule(name, roots.split() if isinstance(roots, str) else roots, rewrite, is_required)


def rebuild_node(node: ir.Node, builder: Builder, **new_operands: ir.Value | None) -> Patch:
    """Return a patch that replaces `node` with a copy that has the operands in `new_operands`."""
    outputs = builder.emit_kernel(
        get_op_name(node), get_operands(node) | new_operands, len(node.outputs), **get_attributes(node)
    )
    return Patch(dict(zip(node.outputs, outputs, strict=True)))

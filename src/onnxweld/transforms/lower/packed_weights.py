"""Concatenates the weights of several projections of one input into one matrix."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxweld.graph.nodes import Array, get_constant
from onnxweld.rewrite.builder import Builder
from onnxweld.transforms.recognize.linear import Projection


@dataclass(frozen=True)
class PackedProjection:
    """Several projections as `source @ weight + bias`."""

    source: ir.Value
    weight: ir.Value
    bias: ir.Value
    has_bias: bool
    widths: Sequence[int]

    @staticmethod
    def from_projections(projections: Sequence[Projection], builder: Builder) -> PackedProjection:
        biases = [_select_columns(p.bias, p.columns) if p.bias else np.zeros(len(p.columns)) for p in projections]
        return PackedProjection(
            builder.emit_view(projections[0].x),
            _pack_weights(projections, builder),
            builder.emit_typed_constant(np.hstack(biases), builder.inference.get_dtype(projections[0].weight)),
            any(projection.bias for projection in projections),
            [len(projection.columns) for projection in projections],
        )

    def emit_outputs(self, builder: Builder) -> Sequence[ir.Value]:
        """Emit the MatMul and the bias, and return the output of each projection."""
        projected = builder.op("MatMul", self.source, self.weight)
        projected = builder.op("Add", projected, self.bias) if self.has_bias else projected
        return (
            [projected]
            if len(self.widths) == 1
            else builder.split(projected, builder.inference.get_rank(projected) - 1, self.widths)
        )


def can_pack(projections: Sequence[Projection]) -> bool:
    has_one_input = len({(projection.x.source, projection.x.layout) for projection in projections}) == 1
    return has_one_input and (covers_entire_weight(projections) or has_exclusive_weights(projections))


def has_exclusive_weights(projections: Sequence[Projection]) -> bool:
    """Return whether no other node consumes the weights, which rearranging would then duplicate.

    The other branch of a merged decoder does not count, since it rearranges them in the same way.
    """
    consumer_graphs = ([use.node.graph for use in projection.weight.uses()] for projection in projections)
    return all(len(graphs) == 1 or _are_branches(graphs) for graphs in consumer_graphs)


def _are_branches(graphs: Sequence[ir.Graph | None]) -> bool:
    return (
        len(graphs) == 2 and graphs[0] is not graphs[1] and not any(graph is None or graph.inputs for graph in graphs)
    )


def covers_entire_weight(projections: Sequence[Projection]) -> bool:
    """Return whether `projections` cover all columns of one weight matrix, in order."""
    weight = projections[0].weight
    columns = np.concatenate([projection.columns for projection in projections])
    assert weight.const_value is not None
    covers_all_columns = np.array_equal(columns, np.arange(weight.const_value.shape.numpy()[1]))
    return covers_all_columns and all(projection.weight is weight for projection in projections)


def _pack_weights(projections: Sequence[Projection], builder: Builder) -> ir.Value:
    weight = projections[0].weight
    if covers_entire_weight(projections):
        return weight
    parts = [(projection.weight, projection.columns) for projection in projections]
    shape = [builder.inference.get_static_size(weight, 0), sum(len(columns) for _, columns in parts)]
    return builder.emit_lazy_weight(
        tuple((part, columns.tobytes()) for part, columns in parts),
        "packed",
        builder.inference.get_dtype(weight),
        shape,
        lambda: np.hstack([_select_columns(*part) for part in parts]),
    )


def _select_columns(value: ir.Value, columns: Array) -> Array:
    array = get_constant(value)
    assert array is not None
    is_contiguous = (np.diff(columns) == 1).all()
    return array[..., columns[0] : columns[-1] + 1] if is_contiguous else array.take(columns, axis=-1)

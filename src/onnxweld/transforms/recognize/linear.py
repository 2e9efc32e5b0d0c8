"""Recognizes projections: products with constant weights, and column selections of them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxweld.algebra.dims import divide_exactly
from onnxweld.algebra.layout import Factor, Layout
from onnxweld.analysis.inference import Inference
from onnxweld.analysis.views import View, trace_view
from onnxweld.graph.nodes import (
    Array,
    get_constant_tensor,
    get_input,
    get_input_permutations,
    get_producer,
    get_sole_consumer,
)


@dataclass(frozen=True)
class Projection:
    """`x @ weight[:, columns] + bias[columns]`"""

    x: View
    weight: ir.Value
    bias: ir.Value | None
    columns: Array
    chain: tuple[ir.Value, ...]  # the values from the MatMul output to the recognized value


def recognize_projection(value: ir.Value, inference: Inference) -> Projection | None:
    view = trace_view(value, inference)
    product, bias = view.source, None
    if add := get_producer(product, "Add"):
        vectors = (
            (x, b)
            for x, b in get_input_permutations(add)
            if get_constant_tensor(b) and inference.get_shape(b) == inference.get_shape(x)[-1:]
        )
        product, bias = next(vectors, (product, None))
    matmul = get_producer(product, "MatMul")
    if matmul is None or get_constant_tensor(weight := get_input(matmul, 1)) is None or inference.get_rank(weight) != 2:
        return None
    in_features, out_features = inference.get_static_size(weight, 0), inference.get_static_size(weight, 1)
    *row_axes, column_axis = view.layout.axes
    columns = np.asarray(view.layout.offset)
    for size, stride in column_axis:
        if not isinstance(size, int) or not isinstance(stride, int):
            return None
        columns = columns[..., None] + np.arange(size) * stride
    # A permutation of entire rows of the product commutes with the MatMul, so apply it to `x`.
    rows = [[(size, divide_exactly(stride, out_features)) for size, stride in axis] for axis in row_axes]
    if (
        columns.dtype == object
        or columns.max() >= out_features
        or any(step is None for axis in rows for _, step in axis)
    ):
        return None
    axes = (
        *(tuple(Factor(size, (step or 0) * in_features) for size, step in axis) for axis in rows),
        *Layout.from_shape([in_features]).axes,
    )
    chain = tuple(dict.fromkeys((product, view.source, *view.chain)))
    return Projection(View(get_input(matmul), Layout(axes)), weight, bias, columns.ravel(), chain)


def find_private_projections(
    values: Sequence[ir.Value],
    inference: Inference,
    *,
    intermediate_ops: Collection[str] = (),
    allow_shared_outputs: bool = False,
) -> list[Projection]:
    """Return the projection behind each of `values`, or an empty list. Skip operators in `intermediate_ops`."""
    projections = []
    for start in values:
        value: ir.Value | None = start
        while value is not None:
            projection = recognize_projection(value, inference) if inference.get_rank(value) == 3 else None
            producer = get_producer(value, *intermediate_ops) if not projection and get_sole_consumer(value) else None
            projections += [projection] if projection else []
            value = get_input(producer) if producer else None
    has_private_outputs = allow_shared_outputs or all(
        len(projection.chain[-1].uses()) == 1 for projection in projections
    )
    return (
        projections
        if len(projections) == len(values) and has_private_outputs and are_projections_private(projections)
        else []
    )


def are_projections_private(projections: Sequence[Projection]) -> bool:
    """Return whether `projections` have no other consumers, so that recomputing them makes their nodes dead."""
    intermediates = {value for projection in projections for value in projection.chain[:-1]}
    producers = {value.producer() for projection in projections for value in projection.chain}
    outputs = [projection.chain[-1] for projection in projections]
    siblings = {value for node in producers if node is not None for value in node.outputs}
    return not any(value.is_graph_output() for value in siblings) and all(
        set(value.consumers()) <= producers for value in intermediates | (siblings - set(outputs))
    )

"""Canonicalizes row statistics to PyTorch's form: a ReduceMean with keepdims=1 and implicit broadcasting."""

import math
from functools import cache

import onnx_ir as ir

from onnxweld.analysis.formulas import ARITHMETIC_OPS, MAX_DEPTH
from onnxweld.analysis.shape_rules import is_last_axis_reduction
from onnxweld.analysis.views import match_scaling
from onnxweld.graph.nodes import (
    FLOAT_DTYPES,
    get_input,
    get_input_permutations,
    get_inputs,
    get_op_name,
    get_producer,
    get_scalar,
    get_sole_consumer,
)
from onnxweld.graph.refusal import RefusalError
from onnxweld.rewrite.builder import Builder
from onnxweld.rewrite.rule import rule


@rule("reductions", "Div GlobalAveragePool Mul")
def convert_to_reduce_mean(node: ir.Node, builder: Builder) -> ir.Value | None:
    """Convert a row sum divided by the row length, or tf2onnx's GlobalAveragePool in a norm, to ReduceMean."""
    inference, result = builder.inference, node.outputs[0]
    if get_op_name(node) == "GlobalAveragePool":
        is_in_norm = get_producer(get_input(node), "Sub") or any(
            get_op_name(consumer) in ("Add", "Sub") for consumer in result.consumers()
        )
        return (
            builder.reduce("ReduceMean", get_input(node), -1, keepdims=True)
            if is_in_norm and inference.get_rank(result) == 3
            else None
        )
    has_sum_input = any(get_producer(x, "ReduceSum", "ReduceSumSquare") for x in get_inputs(node))
    scaled = match_scaling(node) if has_sum_input and inference.get_dtype(result) in FLOAT_DTYPES else None
    reduction = None if scaled is None else scaled[0].producer()
    if scaled is None or reduction is None or inference.get_shape(scaled[0]) != inference.get_shape(result):
        return None
    x = get_input(reduction)
    if not is_last_axis_reduction(reduction, inference.get_rank(x)) or not math.isclose(
        scaled[1] * inference.get_static_size(x, -1), 1, rel_tol=1e-6
    ):
        return None
    return builder.reduce(
        "ReduceMean", x if get_op_name(reduction) == "ReduceSum" else builder.op("Mul", x, x), -1, keepdims=True
    )


@rule("reductions", "Reshape Unsqueeze")
def keep_reduced_axis(node: ir.Node, builder: Builder) -> ir.Value | None:
    """Rebuild arithmetic on row statistics with keepdims=1, if the reduced axis is restored afterwards."""
    inference = builder.inference
    reduced_shape = inference.get_shape(get_input(node))

    @cache
    def rebuild_with_keepdims(value: ir.Value, depth: int) -> ir.Value:
        if get_scalar(value) is not None and inference.get_rank(value) <= len(reduced_shape):
            return value
        source_node = value.producer()
        if source_node is not None and depth and inference.get_shape(value) == reduced_shape:
            if get_op_name(source_node) in (*ARITHMETIC_OPS, "Max", "Relu"):
                return builder.op(
                    get_op_name(source_node), *(rebuild_with_keepdims(x, depth - 1) for x in get_inputs(source_node))
                )
            is_statistic = get_op_name(source_node) in ("ReduceMax", "ReduceMean", "ReduceSum", "ReduceSumSquare")
            if is_statistic and is_last_axis_reduction(source_node, len(reduced_shape) + 1, keepdims=False):
                return builder.reduce(get_op_name(source_node), get_input(source_node), -1, keepdims=True)
        raise RefusalError(value, "arithmetic on row statistics", "another operator")

    if (
        inference.get_shape(node.outputs[0]) != (*reduced_shape, 1)
        or inference.get_dtype(get_input(node)) not in FLOAT_DTYPES
        or not get_input(node).producer()
    ):
        return None
    result = rebuild_with_keepdims(get_input(node), MAX_DEPTH)
    return result if inference.get_shape(result) == (*reduced_shape, 1) else None


@rule("reductions", "Add Div Mul Sub")
def drop_broadcast(node: ir.Node, builder: Builder) -> ir.Value | None:
    """Remove an Expand that the implicit broadcasting of `node` makes redundant."""
    inference = builder.inference
    for expanded, other in get_input_permutations(node):
        expand = get_producer(expanded, "Expand")
        if expand is None or expanded is other or not get_sole_consumer(expanded):
            continue
        if inference.shape_env.broadcast_shapes(
            map(inference.get_shape, (get_input(expand), other))
        ) == inference.get_shape(node.outputs[0]):
            return builder.op(get_op_name(node), *(get_input(expand) if x is expanded else x for x in get_inputs(node)))
    return None

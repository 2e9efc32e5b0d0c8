"""Recognizes an expert's MLP, whose weights are separate, gathered by index, or stacked for all experts.

A reshape preserves the order of elements, so each activation is treated as rows of features regardless of its shape.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal

import onnx_ir as ir

from onnxweld.algebra.dims import Shape, multiply_dims
from onnxweld.analysis.inference import Inference
from onnxweld.analysis.shape_rules import get_slice_ranges
from onnxweld.analysis.views import (
    View,
    get_static_view_shape,
    is_contiguous_view,
    match_selection,
    strip_reshapes,
    trace_view,
)
from onnxweld.graph.nodes import (
    get_attribute,
    get_constant_tensor,
    get_input,
    get_input_permutations,
    get_inputs,
    get_op_name,
    get_producer,
    get_scalar,
)
from onnxweld.graph.refusal import RefusalError
from onnxweld.ops import FAST_GELU, QUICK_GELU, get_operand, require_operand


@dataclass(frozen=True)
class Linear:
    """The slice `features` of `rows @ weights.T + bias`."""

    rows: View
    weights: View  # [experts, features, in_features]
    bias: View | None  # [experts, features]
    expert_indices: ir.Value | None  # the expert of each row
    features: range

    @property
    def expert_count(self) -> int:
        return get_static_view_shape(self.weights)[0]

    @property
    def in_features(self) -> int:
        return get_static_view_shape(self.weights)[2]


@dataclass(frozen=True)
class Nonlinearity:
    """An activation. "swiglu" is `gate * sigmoid(alpha * gate) * (up + beta)`, with both clamped to `limit`."""

    name: Literal["swiglu", "silu", "gelu", "relu"]
    alpha: float = 1.0
    beta: float = 0.0
    limit: float | None = None


@dataclass(frozen=True)
class FeedForward:
    input_projections: tuple[Linear, ...]  # the gate and up projections, or the up projection alone
    nonlinearity: Nonlinearity
    down_projection: Linear

    @property
    def rows(self) -> View:
        return self.input_projections[0].rows


def read_feed_forward(down_projection: Linear, inference: Inference) -> FeedForward:
    hidden = down_projection.rows.source
    if not is_contiguous_view(down_projection.rows, inference):
        raise RefusalError(hidden, "an expert's activations in their original layout", "a permuted layout")
    nonlinearity, operands = _read_nonlinearity(hidden, inference)
    input_projections = tuple(linear for x in operands if (linear := read_linear(x, inference)))
    if len(input_projections) != len(operands) or any(
        len(linear.features) != down_projection.in_features for linear in input_projections
    ):
        raise RefusalError(hidden, "an expert's first projection", "another operator")
    rows = {(linear.rows.source, linear.rows.layout.factors, linear.rows.layout.offset) for linear in input_projections}
    if (
        len(rows) > 1
        or len({(linear.expert_indices, linear.expert_count) for linear in (*input_projections, down_projection)}) > 1
    ):
        raise RefusalError(hidden, "projections of the same tokens by the same expert", "different tokens or experts")
    if len(down_projection.features) != input_projections[0].in_features:
        raise RefusalError(hidden, "an expert with equal input and output widths", "another width")
    return FeedForward(input_projections, nonlinearity, down_projection)


def read_linear(value: ir.Value, inference: Inference) -> Linear | None:
    value = strip_reshapes(value)
    node = value.producer()
    if node is None:
        return None
    if get_op_name(node) in ("Slice", "Split", "Gather"):
        full_linear, selected_range = read_linear(get_input(node), inference), _find_selected_features(value, inference)
        if (
            full_linear is None
            or selected_range is None
            or inference.get_shape(get_input(node))[-1] != len(full_linear.features)
        ):
            return None
        return replace(full_linear, features=full_linear.features[selected_range])
    if get_op_name(node) == "Add":
        biased = (_read_biased_linear(x, bias, inference) for x, bias in get_input_permutations(node))
        return next(filter(None, biased), None)
    if get_op_name(node) == "Gemm":
        return _read_gemm(node, inference)
    return _read_product(node, inference) if get_op_name(node) == "MatMul" else None


def _read_nonlinearity(hidden: ir.Value, inference: Inference) -> tuple[Nonlinearity, list[ir.Value]]:
    node = hidden.producer()
    name = "an input" if node is None else get_op_name(node)
    if node is not None and len(get_inputs(node)) == 1:
        if name == "Relu":
            return Nonlinearity("relu"), get_inputs(node)
        if name == FAST_GELU or (name == "Gelu" and get_attribute(node, "approximate") == "tanh"):
            return Nonlinearity("gelu"), get_inputs(node)
        if name == QUICK_GELU and get_attribute(node, "alpha") == 1:
            return Nonlinearity("silu"), get_inputs(node)
    for gated, up in get_input_permutations(node) if node is not None and name == "Mul" else ():
        swish = get_producer(strip_reshapes(gated), QUICK_GELU)
        if swish is None or inference.get_shape(gated) != inference.get_shape(up):
            continue
        beta = 0.0
        for x, shift in get_input_permutations(add) if (add := get_producer(up, "Add")) else ():
            if (shift_value := get_scalar(shift)) is not None:
                up, beta = x, shift_value
        (gate, gate_limits), (up, (low, limit)) = _split_clamp(get_input(swish)), _split_clamp(up)
        if gate_limits != (-math.inf, limit) or low != -limit:
            raise RefusalError(
                swish, "a gate that is clamped from above, to the limit of its other half", "other clamps"
            )
        alpha = get_attribute(swish, "alpha", 1.702)
        return Nonlinearity("swiglu", alpha, beta, limit if math.isfinite(limit) else None), [gate, up]
    raise RefusalError(
        hidden, "experts with a SiLU gate, or with ReLU, SiLU or tanh GELU and no gate", "another activation"
    )


def _split_clamp(value: ir.Value) -> tuple[ir.Value, tuple[float, float]]:
    clip = get_producer(strip_reshapes(value), "Clip")
    if clip is None:
        return value, (-math.inf, math.inf)
    low, high = (
        get_scalar(x) if (x := get_operand(clip, name)) else default
        for name, default in (("min", -math.inf), ("max", math.inf))
    )
    if low is None or high is None:
        raise RefusalError(clip, "constant limits", "computed limits")
    return get_input(clip), (low, high)


def _find_selected_features(value: ir.Value, inference: Inference) -> slice | None:
    node = value.producer()
    assert node is not None
    last_axis = inference.get_rank(get_input(node)) - 1
    if get_op_name(node) != "Slice":
        selected_range = match_selection(value, inference)
        return slice(*selected_range[1:]) if selected_range and selected_range[0] == last_axis else None
    match list(get_slice_ranges(node, inference).items()):
        case [(axis, (int(start), int(count), step))] if axis == last_axis and step > 0:
            return slice(start, start + count * step, step)
    return None


def _read_gemm(node: ir.Node, inference: Inference) -> Linear | None:
    weights, bias = trace_view(require_operand(node, "weights"), inference), get_operand(node, "bias")
    if (
        get_attribute(node, "transA")
        or (get_attribute(node, "alpha", 1), get_attribute(node, "beta", 1)) != (1, 1)
        or not get_constant_tensor(weights.source)
    ):
        return None
    weights = weights if get_attribute(node, "transB") else weights.swap_last_axes()
    linear = _make_linear(trace_view(get_input(node), inference), weights, None)
    return linear if bias is None else _attach_bias(linear, bias, inference.get_shape(node.outputs[0]), inference)


def _read_product(node: ir.Node, inference: Inference) -> Linear | None:
    leading_shape = inference.get_shape(node.outputs[0])[:-2]
    for weight_index in (1, 0):
        x, weights = (
            trace_view(get_input(node, 1 - weight_index), inference),
            trace_view(get_input(node, weight_index), inference),
        )
        if min(len(x.shape), len(weights.shape)) < 2:
            return None
        x, weights = (x, weights.swap_last_axes()) if weight_index else (x.swap_last_axes(), weights)
        is_one_row = x.shape[-2] == 1
        if (
            get_constant_tensor(weights.source)
            and weight_index
            and (len(weights.shape) == 2 or len(leading_shape) == 1)
        ):
            return _make_linear(x.expand([*leading_shape, *x.shape[-2:]]), weights, None)
        if (
            is_one_row
            and weights.shape[:-2] == leading_shape
            and (gathered := _read_gathered_table(weights, 2, inference))
        ):
            return _make_linear(x.expand([*leading_shape, *x.shape[-2:]]), *gathered)
    return None


def _make_linear(rows: View, weights: View, expert_indices: ir.Value | None) -> Linear:
    *experts, features, in_features = get_static_view_shape(weights)
    return Linear(
        rows, weights.reshape([math.prod(experts), features, in_features]), None, expert_indices, range(features)
    )


def _read_gathered_table(view: View, rank: int, inference: Inference) -> tuple[View, ir.Value] | None:
    """Return the constant table and the indices, if the last `rank` axes of `view` are one table entry per index."""
    lookup = get_producer(view.source, "Gather", "GatherND")
    if lookup is None or get_attribute(lookup, "axis", 0) or get_attribute(lookup, "batch_dims", 0):
        return None
    table = trace_view(get_input(lookup), inference)
    if not get_constant_tensor(table.source) or len(table.shape) != rank + 1:
        return None
    if get_op_name(lookup) == "GatherND" and inference.get_shape(get_input(lookup, 1))[-1] != 1:
        return None
    for is_transposed in (False, True)[:rank]:
        entries = view.swap_last_axes() if is_transposed else view
        if is_contiguous_view(entries, inference) and entries.shape[-rank:] == table.shape[1:]:
            return table.swap_last_axes() if is_transposed else table, strip_reshapes(get_input(lookup, 1))
    return None


def _read_biased_linear(x: ir.Value, bias: ir.Value, inference: Inference) -> Linear | None:
    linear = read_linear(x, inference) if get_producer(strip_reshapes(x), "MatMul") else None
    return linear and _attach_bias(linear, bias, inference.get_shape(x), inference)


def _attach_bias(linear: Linear, bias: ir.Value, shape: Shape, inference: Inference) -> Linear | None:
    view, (experts, features, _) = trace_view(bias, inference), get_static_view_shape(linear.weights)
    if shape[-1] != features:
        return None
    if linear.expert_indices:
        gathered = _read_gathered_table(view, 1, inference) if view.shape == shape else None
        is_match = (
            gathered is not None and gathered[1] is linear.expert_indices and gathered[0].shape == (experts, features)
        )
        return replace(linear, bias=gathered[0]) if gathered and is_match else None
    is_per_expert = view.shape == (experts, 1, features) and shape[:-2] == (experts,)
    is_vector = experts == 1 and view.shape[-1:] == (features,) and multiply_dims(view.shape) == features
    is_match = get_constant_tensor(view.source) is not None and (is_per_expert or is_vector)
    return replace(linear, bias=view.reshape([experts, features])) if is_match else None

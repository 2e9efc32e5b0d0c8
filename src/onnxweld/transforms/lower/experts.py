"""Lowers a mixture of experts to the MoE kernel.

The kernel applies a softmax and top-k to its router logits. If these are the logarithms of the model's routing
weights at the selected experts, it agrees with any router, ties included.
"""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxweld.algebra.dims import multiply_dims
from onnxweld.analysis.inference import Inference
from onnxweld.analysis.views import View, apply_view
from onnxweld.graph.nodes import FLOAT_DTYPES, Array, get_constant, get_inputs, get_op_name
from onnxweld.graph.refusal import RefusalError
from onnxweld.ops import MOE
from onnxweld.rewrite.builder import Builder
from onnxweld.rewrite.rule import Patch, Region, rule
from onnxweld.transforms.recognize.experts import Mixture, recognize_mixture
from onnxweld.transforms.recognize.feed_forward import Linear, Nonlinearity
from onnxweld.transforms.recognize.routing import is_never_negative

EXPERTS_RULE = "experts"
_UNSELECTED_LOGIT = -1e9
_MIN_ROUTING_WEIGHT = 1e-30  # log(0) for all of a token's experts would produce NaN


@rule(EXPERTS_RULE, "Add ReduceSum ScatterElements ScatterND")
def fuse_experts(node: ir.Node, builder: Builder) -> Patch | None:
    inference = builder.inference
    has_router = inference.memoize("routes", lambda: any(get_op_name(x) == "TopK" for x in builder.graph))
    mixture = _recognize_typed_mixture(node, inference) if has_router else None
    if mixture is None:
        return None
    dtype, routing = inference.get_dtype(mixture.result), mixture.routing
    if not builder.target.supports_kernel(MOE, dtype):
        raise RefusalError(node, f"a kernel for experts in {dtype.name}", f"none on {builder.target}")
    if not is_never_negative(routing.weights):
        raise RefusalError(routing.weights, "a router's weights that cannot be negative", "others")
    op, tokens, top_k = builder.op, mixture.tokens.shape[0], inference.get_static_size(routing.selected_experts, -1)
    if multiply_dims(inference.get_shape(routing.selected_experts)) != tokens * top_k:
        raise RefusalError(
            routing.selected_experts,
            "one choice of experts for each token",
            inference.describe_shape(routing.selected_experts),
        )
    expert_indices, weights = (builder.reshape(x, [tokens, top_k]) for x in (routing.selected_experts, routing.weights))
    weights = builder.cast(weights, dtype)
    logits = op(
        "ScatterElements",
        builder.expand(builder.emit_typed_constant(_UNSELECTED_LOGIT, dtype), [tokens, mixture.expert_count]),
        expert_indices,
        op("Log", op("Max", weights, builder.emit_typed_constant(_MIN_ROUTING_WEIGHT, dtype))),
        axis=1,
    )
    kernel_operands = {
        "x": builder.emit_view(mixture.tokens),
        "router_logits": logits,
        **_stack_weights(mixture, builder),
    }
    [mixed] = builder.emit_kernel(
        MOE,
        kernel_operands,
        k=top_k,
        normalize_routing_weights=1,
        **_get_activation_attributes(mixture.experts[0].nonlinearity),
    )
    mixed = op("Mul", mixed, builder.reduce("ReduceSum", weights, 1, keepdims=True))
    result = reduce(
        partial(op, "Add"), mixture.other_addends, builder.reshape(mixed, inference.get_shape(mixture.result))
    )
    region = Region([mixture.tokens.source, *mixture.other_addends], router=routing.selected_experts.producer())
    return Patch({mixture.result: result}, region)


def _recognize_typed_mixture(node: ir.Node, inference: Inference) -> Mixture | None:
    """Recognize a mixture at `node`. Return None, without a refusal to report, if its shapes are unknown."""
    is_known = all(inference.get_value_info(x).shape is not None for x in (*get_inputs(node), *node.outputs))
    return (
        recognize_mixture(node, inference)
        if is_known and inference.get_dtype(node.outputs[0]) in FLOAT_DTYPES
        else None
    )


def _get_activation_attributes(nonlinearity: Nonlinearity) -> dict[str, Any]:
    if nonlinearity.name != "swiglu":
        return {"activation_type": nonlinearity.name}
    return {
        "activation_type": "swiglu",
        "swiglu_fusion": 1,
        "activation_alpha": float(nonlinearity.alpha),
        "activation_beta": nonlinearity.beta,
        "swiglu_limit": nonlinearity.limit,
    }


def _stack_weights(mixture: Mixture, builder: Builder) -> dict[str, ir.Value]:
    dtype, kernel_operands = builder.inference.get_dtype(mixture.result), {}
    for stage in ("first", "last"):
        linears = [
            expert.input_projections if stage == "first" else (expert.down_projection,) for expert in mixture.experts
        ]
        first_linear = linears[0][0]
        shape = [mixture.expert_count, len(linears[0]) * len(first_linear.features), first_linear.in_features]
        name, key = f"{first_linear.weights.source.name}_experts", tuple(map(tuple, linears))
        compute = partial(_interleave_weights, [[(x.weights, x) for x in halves] for halves in linears], shape, dtype)
        kernel_operands[f"{stage}_weights"] = builder.emit_lazy_weight(key, name, dtype, shape, compute)
        if any(linear.bias for halves in linears for linear in halves):
            biases = [[(x.bias, x) for x in halves] for halves in linears]
            kernel_operands[f"{stage}_bias"] = builder.emit_constant(_interleave_weights(biases, shape[:2], dtype))
    return kernel_operands


def _interleave_weights(
    parts: Sequence[Sequence[tuple[View | None, Linear]]], shape: Sequence[int], dtype: ir.DataType
) -> Array:
    """Stack the experts' weights, with the features in the order gate 0, up 0, gate 1, up 1 and so on."""
    stacked = np.zeros(shape, dtype.numpy())
    for experts, halves in zip(np.split(stacked, len(parts)), parts, strict=True):
        arrays = {source: get_constant(source) for source in {view.source for view, _ in halves if view}}
        for half_index, (view, linear) in enumerate(halves):
            if view is not None and (array := arrays[view.source]) is not None:
                features = linear.features
                experts[:, half_index :: len(halves)] = apply_view(array, view)[
                    :, features.start : features.stop : features.step
                ]
    return stacked

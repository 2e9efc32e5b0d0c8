"""Quantizes a mixture of experts to QMoE.

The first projections of all experts consume the same tokens and form the layer. The kernel has a single bit width and
block size, so the last projections use the same scheme.
"""

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxweld.graph.arrays import copy_contiguous
from onnxweld.graph.nodes import (
    F32,
    Array,
    get_attribute,
    get_attributes,
    get_constant,
    get_constant_tensor,
    get_op_name,
)
from onnxweld.ops import MOE, get_definition, get_operand, get_operands, require_operand
from onnxweld.ops.experts import QMOE
from onnxweld.quantize.candidate import QuantizationCandidate
from onnxweld.quantize.gptq import HessianFactor, QuantizedWeight, quantize_matrix
from onnxweld.quantize.layers import ExpertWeights, WeightMatrix
from onnxweld.quantize.observers import Observer, pass_through
from onnxweld.quantize.schemes import PER_BLOCK, UNCHANGED, Fallbacks, Scheme
from onnxweld.quantize.weighted.matmul import INT8_ACCURACY_LEVEL, emit_preconditioner
from onnxweld.quantize.weighted.storage import WeightStorage
from onnxweld.targets import Target

_MIN_BLOCK_SIZE = 16


class ExpertsOperator:
    """The `WeightedOperator` for an MoE node with constant weights."""

    def match_layer(self, node: ir.Node) -> WeightMatrix | None:
        is_constant = get_op_name(node) == MOE and all(
            get_constant_tensor(get_operand(node, name)) for name in ("first_weights", "last_weights")
        )
        is_quantizable = is_constant and len(node.inputs) <= len(get_definition(node).operands)
        return _get_projection(node, "first_weights", "last_weights") if is_quantizable else None

    def get_activation(self, node: ir.Node) -> ir.Value:
        return require_operand(node, "x")

    def create_observer(self, node: ir.Node) -> Observer:
        return Observer(str(self.get_activation(node).name), pass_through)

    def adapt_schemes(self, fallbacks: Fallbacks, layer: WeightMatrix, target: Target) -> Fallbacks:
        """Reduce each block size to divide both projections' `in_features`, with an even block count at 4 bits."""
        assert isinstance(layer, ExpertWeights)
        common_divisor, schemes = math.gcd(layer.in_features, layer.other_in_features), []
        for scheme in fallbacks if target.supports_kernel(QMOE, layer.weight_tensor.dtype) else ():
            block_size = math.gcd(scheme.block_size or 1, common_divisor // (8 // min(scheme.bits, 8)))
            if block_size >= _MIN_BLOCK_SIZE:
                schemes.append(replace(scheme, block_size=block_size))
        # An outlier feature degrades only its own block, and the next fallback, fp32, needs four times the memory.
        if schemes and schemes[-1].block_size != _MIN_BLOCK_SIZE:
            schemes.append(replace(PER_BLOCK, block_size=_MIN_BLOCK_SIZE))
        return (*dict.fromkeys(schemes), UNCHANGED)

    def supports_scheme(self, scheme: Scheme, layer: WeightMatrix, target: Target) -> bool:
        return True

    def emit_quantized(
        self, node: ir.Node, layer: WeightMatrix, candidate: QuantizationCandidate, storage: WeightStorage
    ) -> ir.Value:
        scheme, gptq_weights = candidate.scheme, candidate.gptq_weights
        last_layer = _get_projection(node, "last_weights", "first_weights")
        if scheme.bits == 4 and candidate.statistics and layer in gptq_weights and last_layer not in gptq_weights:
            gptq_weights[last_layer] = _quantize_last_projection(node, layer, last_layer, candidate)
        last_candidate = QuantizationCandidate((last_layer,), scheme, gptq_weights=gptq_weights)
        inputs = get_operands(node) | {"x": emit_preconditioner(self.get_activation(node), layer, candidate, storage)}
        for prefix, projection, projection_candidate in (
            ("first", layer, candidate),
            ("last", last_layer, last_candidate),
        ):
            leading_shape = projection.weight_tensor.shape.numpy()[:2]
            initializers = storage.create_blockwise_initializers(
                projection, projection_candidate, F32, has_default_zero_point=True, leading_shape=leading_shape
            )
            inputs |= zip(
                (f"{prefix}_weights", f"{prefix}_scales", f"{prefix}_zero_points"), initializers, strict=False
            )
        attributes = {
            "expert_weight_bits": scheme.bits,
            "block_size": scheme.block_size,
            "accuracy_level": INT8_ACCURACY_LEVEL,
        }
        return storage.builder.emit_kernel(QMOE, inputs, **get_attributes(node), **attributes)[0]


def _get_projection(node: ir.Node, operand_name: str, other_operand_name: str) -> ExpertWeights:
    weights, other_weights = require_operand(node, operand_name), require_operand(node, other_operand_name)
    assert weights.const_value is not None and other_weights.const_value is not None
    expert_count, _, other_in_features = other_weights.const_value.shape.numpy()
    active_fraction = get_attribute(node, "k", 1) / expert_count
    return ExpertWeights(str(weights.name), False, weights.const_value, other_in_features, active_fraction)


def _quantize_last_projection(
    node: ir.Node, first_layer: WeightMatrix, last_layer: WeightMatrix, candidate: QuantizationCandidate
) -> QuantizedWeight:
    """Quantize `last_layer` with GPTQ. The kernel does not expose its input, so each expert is evaluated in NumPy."""
    statistics = candidate.statistics
    assert statistics is not None
    tokens, biases = statistics.tokens * statistics.token_norms, get_constant(get_operand(node, "first_bias"))
    expert_weights = zip(first_layer.weight_tensor.numpy(), last_layer.weight_tensor.numpy(), strict=True)
    quantized_experts = []
    for index, (first_weights, last_weights) in enumerate(expert_weights):
        hidden = _approximate_activation(
            first_weights @ tokens + (0 if biases is None else biases[index, :, None]), node
        )
        hidden /= np.maximum(np.linalg.norm(hidden, axis=0), np.finfo(np.float32).tiny)
        hessian_factor = HessianFactor.from_hessian(hidden @ hidden.T, hidden.shape[1])
        quantized_experts.append(quantize_matrix(copy_contiguous(last_weights.T), candidate.scheme, hessian_factor))
    return QuantizedWeight(
        np.concatenate([expert.codes for expert in quantized_experts]),
        np.concatenate([expert.scales for expert in quantized_experts]),
        np.concatenate([expert.zero_points for expert in quantized_experts]),
    )


def _approximate_activation(features: Array, node: ir.Node) -> Array:
    """Approximate the activation function of `node`, which suffices since the result only weights the channels."""
    if get_attribute(node, "activation_type") != "swiglu":
        return np.asarray(np.maximum(features, 0))
    gate, up = features[0::2], features[1::2] + get_attribute(node, "activation_beta", 0.0)
    return np.asarray(gate * (1 + np.tanh(gate * get_attribute(node, "activation_alpha", 1.0) / 2)) * up)

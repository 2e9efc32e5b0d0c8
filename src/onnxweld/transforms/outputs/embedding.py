"""Emits the steps that follow pooling: dense layers, normalization and truncation."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from onnxweld.config.embedding import (
    MIN_NORM,
    DenseActivation,
    DenseStep,
    EmbeddingStep,
    LayerNormStep,
    NormalizeStep,
    TruncateStep,
)
from onnxweld.errors import OnnxweldError
from onnxweld.graph.nodes import F32
from onnxweld.rewrite.builder import Builder


def emit_embedding_steps(embedding: ir.Value, steps: Sequence[EmbeddingStep], builder: Builder) -> ir.Value:
    """Apply `steps` in float32 to `embedding`, of shape [batch, width], and cast the result back to its type."""
    if not steps:
        return embedding
    result = builder.cast(embedding, F32)
    for step in steps:
        match step:
            case DenseStep():
                result = _emit_dense(result, step, builder)
            case LayerNormStep():
                result = _emit_layer_norm(result, step, builder)
            case TruncateStep():
                result = builder.slice(result, 1, 0, step.width)
            case NormalizeStep():
                norm = builder.reduce("ReduceL2", result, 1, keepdims=True)
                result = builder.op("Div", result, builder.op("Max", norm, builder.emit_typed_constant(MIN_NORM, F32)))
    return builder.cast(result, builder.inference.get_dtype(embedding))


def _emit_dense(embedding: ir.Value, step: DenseStep, builder: Builder) -> ir.Value:
    _check_width(embedding, step.weight.shape[1], "Dense", builder)
    result = builder.op("MatMul", embedding, builder.emit_constant(step.weight.T.copy(), "dense_weight"))
    if step.bias is not None:
        result = builder.op("Add", result, builder.emit_constant(step.bias, "dense_bias"))
    result = _emit_activation(result, step.activation, builder)
    if step.residual_weight is None:
        return result
    residual_weight = builder.emit_constant(step.residual_weight.T.copy(), "residual_weight")
    return builder.op("Add", result, builder.op("MatMul", embedding, residual_weight))


def _emit_activation(value: ir.Value, activation: DenseActivation, builder: Builder) -> ir.Value:
    match activation:
        case "Identity":
            return value
        case "SiLU":
            return builder.op("Mul", value, builder.op("Sigmoid", value))
        case "GELU":
            erf = builder.op("Erf", builder.op("Div", value, builder.emit_typed_constant(math.sqrt(2), F32)))
            product = builder.op("Mul", value, builder.op("Add", erf, builder.emit_typed_constant(1, F32)))
            return builder.op("Mul", product, builder.emit_typed_constant(0.5, F32))
        case "Tanh" | "ReLU" | "Sigmoid":
            return builder.op(activation.capitalize(), value)


def _emit_layer_norm(embedding: ir.Value, step: LayerNormStep, builder: Builder) -> ir.Value:
    """Emit the decomposed form, which every opset supports."""
    _check_width(embedding, step.scale.size, "LayerNorm", builder)
    centered = builder.op("Sub", embedding, builder.reduce("ReduceMean", embedding, 1, keepdims=True))
    variance = builder.reduce("ReduceMean", builder.op("Mul", centered, centered), 1, keepdims=True)
    deviation = builder.op("Sqrt", builder.op("Add", variance, builder.emit_typed_constant(step.epsilon, F32)))
    scaled = builder.op("Mul", builder.op("Div", centered, deviation), builder.emit_constant(step.scale, "norm_scale"))
    return builder.op("Add", scaled, builder.emit_constant(step.bias, "norm_bias"))


def _check_width(embedding: ir.Value, expected_width: int, class_name: str, builder: Builder) -> None:
    width = builder.inference.get_shape(embedding)[-1]
    if isinstance(width, int) and width != expected_width:
        raise OnnxweldError(
            f"the model's {class_name} module takes {expected_width} features, and --pool "
            f"{builder.spec.interface.pool} produces {width}"
        )

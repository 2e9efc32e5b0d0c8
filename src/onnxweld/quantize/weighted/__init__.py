"""The operators that consume weights. To quantize another, implement `WeightedOperator` and add it to `_OPERATORS`."""

from dataclasses import dataclass

import onnx_ir as ir

from onnxweld.quantize.layers import WeightMatrix
from onnxweld.quantize.weighted.embedding import EmbeddingOperator
from onnxweld.quantize.weighted.experts import ExpertsOperator
from onnxweld.quantize.weighted.image_convolution import ImageConvolutionOperator
from onnxweld.quantize.weighted.matmul import MatMulOperator
from onnxweld.quantize.weighted.operator import WeightedOperator
from onnxweld.quantize.weighted.sequence_convolution import SequenceConvolutionOperator

# The two products of attention stay in floating point: int8 is faster, but 8-bit probabilities are too inexact.
_OPERATORS: tuple[WeightedOperator, ...] = (
    MatMulOperator(),
    EmbeddingOperator(),
    SequenceConvolutionOperator(),
    ImageConvolutionOperator(),
    ExpertsOperator(),
)


@dataclass(frozen=True)
class WeightConsumer:
    """A node that consumes a layer's weights."""

    node: ir.Node
    operator: WeightedOperator
    layer: WeightMatrix

    @property
    def activation(self) -> ir.Value | None:
        return self.operator.get_activation(self.node)


def find_weight_consumers(model: ir.Model) -> list[WeightConsumer]:
    pairs = ((node, operator) for node in model.graph.all_nodes() for operator in _OPERATORS)
    return [WeightConsumer(node, operator, layer) for node, operator in pairs if (layer := operator.match_layer(node))]


def find_layers(model: ir.Model) -> dict[WeightMatrix, list[WeightConsumer]]:
    """Return the quantizable layers of `model` with their consumers, in order of first use.

    An embedding table is included if it is the largest or is tied to a MatMul. The others are position embeddings.
    """
    layers: dict[WeightMatrix, list[WeightConsumer]] = {}
    for consumer in find_weight_consumers(model):
        layers.setdefault(consumer.layer, []).append(consumer)
    tables = [layer for layer in layers if not all(consumer.activation for consumer in layers[layer])]
    token_table = max(tables, key=lambda layer: layer.weight_tensor.size, default=None)
    return {
        layer: consumers
        for layer, consumers in layers.items()
        if layer == token_table or any(consumer.activation for consumer in consumers)
    }

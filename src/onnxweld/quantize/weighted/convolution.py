"""The logic that sequence and image convolutions share."""

import math

import onnx_ir as ir

from onnxweld.analysis.convolution import ConvGeometry, get_dense_geometry
from onnxweld.graph.nodes import get_constant_tensor
from onnxweld.ops import require_operand
from onnxweld.quantize.layers import MIN_FEATURES, ConvWeight, WeightMatrix
from onnxweld.quantize.observers import Observer, SampledPatches
from onnxweld.quantize.schemes import Scheme
from onnxweld.targets import Target


class ConvolutionOperator:
    """The base class of the operators for dense convolutions with constant weights."""

    def match_conv_weight(self, node: ir.Node) -> ConvWeight | None:
        geometry, weights = get_dense_geometry(node), node.inputs[1] if len(node.inputs) > 1 else None
        if geometry is None or weights is None or (weight_tensor := get_constant_tensor(weights)) is None:
            return None
        layer = ConvWeight(str(weights.name), False, weight_tensor, math.prod(geometry.strides))
        return layer if min(layer.in_channels, layer.out_features) >= MIN_FEATURES else None

    def get_geometry(self, node: ir.Node) -> ConvGeometry:
        geometry = get_dense_geometry(node)
        assert geometry is not None
        return geometry

    def get_activation(self, node: ir.Node) -> ir.Value:
        return require_operand(node, "x")

    def create_observer(self, node: ir.Node) -> Observer:
        geometry = self.get_geometry(node)
        return Observer(str(self.get_activation(node).name), SampledPatches(geometry.kernel_shape, geometry.dilations))

    def supports_scheme(self, scheme: Scheme, layer: WeightMatrix, target: Target) -> bool:
        return True

"""The interface between quantization and an operator that consumes weights."""

from typing import Protocol

import onnx_ir as ir

from onnxweld.quantize.candidate import QuantizationCandidate
from onnxweld.quantize.layers import WeightMatrix
from onnxweld.quantize.observers import Observer
from onnxweld.quantize.schemes import Fallbacks, Scheme
from onnxweld.quantize.weighted.storage import WeightStorage
from onnxweld.targets import Target


class WeightedOperator(Protocol):
    """The matching, calibration and emission steps for one type of node."""

    def match_layer(self, node: ir.Node) -> WeightMatrix | None:
        """Return the weights of `node` as a matrix, or None if this operator does not handle `node`."""

    def get_activation(self, node: ir.Node) -> ir.Value | None:
        """Return the value that `node` multiplies by its weights, or None for a lookup."""

    def create_observer(self, node: ir.Node) -> Observer | None:
        """Return the observer that yields the activation of `node` as rows of `in_features` elements."""

    def adapt_schemes(self, fallbacks: Fallbacks, layer: WeightMatrix, target: Target) -> Fallbacks:
        """Filter or adjust `fallbacks` so that this operator can share the quantized weights of `layer`."""

    def supports_scheme(self, scheme: Scheme, layer: WeightMatrix, target: Target) -> bool:
        """Return whether `emit_quantized` accepts `scheme`. If not, the node is left unchanged."""

    def emit_quantized(
        self, node: ir.Node, layer: WeightMatrix, candidate: QuantizationCandidate, storage: WeightStorage
    ) -> ir.Value:
        """Emit the nodes that compute the output of `node` from quantized weights, and return that output."""

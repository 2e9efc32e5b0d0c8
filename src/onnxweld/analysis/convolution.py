"""The kernel size, strides, dilations and padding of a convolution."""

import math
from dataclasses import dataclass

import onnx_ir as ir

from onnxweld.graph.nodes import F32, get_attribute, get_constant_tensor, get_op_name
from onnxweld.ops import get_operand, require_operand


@dataclass(frozen=True)
class ConvGeometry:
    kernel_shape: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[int, ...]  # ONNX order: all begin values, then all end values

    @property
    def tap_count(self) -> int:
        return math.prod(self.kernel_shape)

    @property
    def kernel_span(self) -> int:
        """The distance from the first to the last kernel tap on the last axis."""
        return (self.kernel_shape[-1] - 1) * self.dilations[-1]


def get_dense_geometry(node: ir.Node, op_name: str = "Conv") -> ConvGeometry | None:
    """Return the geometry of `node` if it is an ungrouped fp32 `op_name` with constant weights and explicit padding."""
    if (
        get_op_name(node) != op_name
        or get_attribute(node, "group", 1) != 1
        or get_attribute(node, "auto_pad", "NOTSET").startswith("SAME")
    ):
        return None
    weights, bias = get_constant_tensor(require_operand(node, "weights")), get_operand(node, "bias")
    if (
        weights is None
        or weights.dtype != F32
        or len(weights.shape) < 3
        or (bias and get_constant_tensor(bias) is None)
    ):
        return None
    kernel = tuple(weights.shape.numpy()[2:])
    strides, dilations = (
        tuple(get_attribute(node, attribute, [1] * len(kernel))) for attribute in ("strides", "dilations")
    )
    return ConvGeometry(kernel, strides, dilations, tuple(get_attribute(node, "pads", [0, 0] * len(kernel))))

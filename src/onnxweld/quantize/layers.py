"""Views of the weights of MatMul, Gather, Conv and mixture-of-experts nodes as 2-D matrices."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from onnxweld.graph.arrays import copy_contiguous
from onnxweld.graph.nodes import FLOAT_DTYPES, Array, get_attribute, get_constant_tensor, get_input, get_producer
from onnxweld.quantize.schemes import Scheme
from onnxweld.targets import CostModel

MIN_FEATURES = 16  # a smaller matrix multiplication is faster than quantizing its input


@dataclass(frozen=True)
class WeightMatrix:
    """A matrix of shape [in_features, out_features]. Instances for the same weights in clones of a model are equal.

    An embedding table has `is_transposed` set: its rows are the columns of the output head that may be tied to it.
    """

    name: str
    is_transposed: bool
    weight_tensor: ir.TensorProtocol = field(compare=False, repr=False)

    @property
    def in_features(self) -> int:
        return self.weight_tensor.shape.numpy()[self.is_transposed]

    @property
    def out_features(self) -> int:
        return self.weight_tensor.shape.numpy()[not self.is_transposed]

    @property
    def in_channels(self) -> int:
        """The input's channel count. For a convolution, `in_features` is this times the number of kernel taps."""
        return self.in_features

    def estimate_latency(self, scheme: Scheme, out_features: int, cost_model: CostModel) -> float:
        """Estimate the latency per input row of a group with this layer's input and `out_features` outputs."""
        return cost_model.estimate_matmul_latency(scheme.kernel_config, self.in_features, out_features)

    def read_columns(self, columns: slice) -> Array:
        """Return a float32 copy of `columns`, [in_features, columns], that keeps no reference to the tensor's data."""
        matrix = self.weight_tensor.numpy()
        return copy_contiguous(matrix[columns].T if self.is_transposed else matrix[:, columns], np.float32)

    def materialize_weights(self) -> WeightMatrix:
        """Return this layer with a lazy tensor evaluated, which each `read_columns` call would otherwise recompute."""
        return (
            replace(self, weight_tensor=ir.tensor(self.weight_tensor.numpy()))
            if isinstance(self.weight_tensor, ir.LazyTensor)
            else self
        )


@dataclass(frozen=True)
class ConvWeight(WeightMatrix):
    """A convolution's weights as a matrix whose rows are ordered by kernel tap, and then by input channel."""

    stride: int = field(compare=False, default=1)

    @property
    def in_features(self) -> int:
        return math.prod(self.weight_tensor.shape.numpy()[1:])

    @property
    def out_features(self) -> int:
        return self.weight_tensor.shape.numpy()[0]

    @property
    def in_channels(self) -> int:
        return self.weight_tensor.shape.numpy()[1]

    def estimate_latency(self, scheme: Scheme, out_features: int, cost_model: CostModel) -> float:
        return cost_model.estimate_convolution_latency(
            scheme.kernel_config, self.in_features, out_features, self.in_channels * self.stride
        )

    def read_columns(self, columns: slice) -> Array:
        filters = np.moveaxis(self.weight_tensor.numpy()[columns], 1, -1)
        return np.array(filters.reshape(len(filters), -1).T, np.float32, order="C")


@dataclass(frozen=True)
class ExpertWeights(WeightMatrix):
    """One projection of all experts, [experts, features, in_features], as a matrix of `experts * features` columns."""

    other_in_features: int = field(compare=False, default=0)  # of the experts' other projection
    active_fraction: float = field(compare=False, default=1)  # of the experts, per token

    @property
    def in_features(self) -> int:
        return self.weight_tensor.shape.numpy()[2]

    @property
    def out_features(self) -> int:
        return math.prod(self.weight_tensor.shape.numpy()[:2])

    def estimate_latency(self, scheme: Scheme, out_features: int, cost_model: CostModel) -> float:
        return super().estimate_latency(scheme, out_features, cost_model) * self.active_fraction

    def read_columns(self, columns: slice) -> Array:
        return copy_contiguous(self.weight_tensor.numpy().reshape(-1, self.in_features)[columns].T, np.float32)


LayerGroup = tuple[WeightMatrix, ...]  # layers that consume the same activations, and therefore use the same scheme


def match_weight_matrix(weight: ir.Value, *, is_transposed: bool = False) -> WeightMatrix | None:
    """Match a 2-D float constant, or its Transpose, with at least `MIN_FEATURES` elements along each axis."""
    if (transpose := get_producer(weight, "Transpose")) and list(get_attribute(transpose, "perm", [1, 0])) == [1, 0]:
        weight, is_transposed = get_input(transpose), not is_transposed
    matrix = get_constant_tensor(weight)
    if matrix is None or matrix.dtype not in FLOAT_DTYPES or len(matrix.shape) != 2:
        return None
    return WeightMatrix(str(weight.name), is_transposed, matrix) if min(matrix.shape.numpy()) >= MIN_FEATURES else None

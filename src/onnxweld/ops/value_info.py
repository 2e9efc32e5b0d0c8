"""The inferred information about a value, and the interface through which shape rules query it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxweld.algebra.dims import Dim, Shape
from onnxweld.algebra.shape_env import ShapeEnv
from onnxweld.graph.nodes import Array, get_input
from onnxweld.graph.refusal import RefusalError

MAX_TRACKED_ELEMENTS = 64  # the largest tensor whose content is tracked


@dataclass(frozen=True, slots=True)
class ValueInfo:
    """The element type, shape and symbolic content of a value. Each is None if unknown."""

    dtype: ir.DataType | None = None
    shape: Sequence[Dim | None] | None = None  # None for a dimension that the rule cannot infer
    content: Array | None = None  # the symbolic elements of a small integer or boolean tensor


class ShapeContext(ABC):
    """The types and shapes visible from one graph. A query for unknown information raises `RefusalError`."""

    shape_env: ShapeEnv
    opset: int

    @abstractmethod
    def get_value_info(self, value: ir.Value) -> ValueInfo: ...

    def get_dtype(self, value: ir.Value) -> ir.DataType:
        dtype = self.get_value_info(value).dtype
        if dtype is None:
            raise RefusalError(value, "a known element type", "none")
        return dtype

    def get_shape(self, value: ir.Value) -> Shape:
        shape = self.get_value_info(value).shape
        if shape is None:
            raise RefusalError(value, "a known rank", "none")
        return tuple(self.shape_env.resolve(dim) for dim in shape if dim is not None)

    def get_rank(self, value: ir.Value) -> int:
        return len(self.get_shape(value))

    def get_static_size(self, value: ir.Value, axis: int) -> int:
        """Return the size of `value` on `axis`, which must be static."""
        size = self.get_shape(value)[axis]
        if not isinstance(size, int):
            raise RefusalError(value, f"a fixed size on axis {axis}", self.describe_shape(value))
        return size

    def get_static_shape(self, value: ir.Value) -> tuple[int, ...]:
        return tuple(self.get_static_size(value, axis) for axis in range(self.get_rank(value)))

    def get_content(self, value: ir.Value) -> list[Dim] | None:
        """Return the flattened symbolic elements of `value`, or None if they are not tracked."""
        content = self.get_value_info(value).content
        return None if content is None else [self.shape_env.resolve(item) for item in content.ravel()]

    def get_vector_elements(self, value: ir.Value) -> Sequence[Dim | None]:
        """Return the symbolic elements of the vector `value`, or None for each element if they are not tracked."""
        content = self.get_content(value)
        return [None] * min(self.get_static_size(value, 0), MAX_TRACKED_ELEMENTS) if content is None else content

    def describe_shape(self, value: ir.Value) -> str:
        return f"shape [{', '.join(self.shape_env.describe_dim(dim) for dim in self.get_shape(value))}]"


def make_output_info(node: ir.Node, context: ShapeContext, shape: Sequence[Dim | None]) -> ValueInfo:
    """Return a `ValueInfo` with `shape` and the element type of the first input of `node`."""
    return ValueInfo(context.get_value_info(get_input(node)).dtype, shape)


def infer_same_as_input(node: ir.Node, context: ShapeContext) -> ValueInfo:
    return make_output_info(node, context, context.get_shape(get_input(node)))

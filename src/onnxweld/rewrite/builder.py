"""Emits standard operators in the model's opset, and converts symbolic sizes and views back into nodes."""

from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from itertools import groupby

import numpy as np
import onnx_ir as ir

from onnxweld.algebra.dims import Dim, get_sole_atom, get_terms, make_atom
from onnxweld.algebra.layout import ExpandStep, MovementStep, ReshapeStep, SliceStep, TransposeStep
from onnxweld.analysis.signature import Signature, derive_signature
from onnxweld.analysis.views import View
from onnxweld.config.specs import RewriteSpec
from onnxweld.graph.nodes import Array, get_dtype_min
from onnxweld.graph.refusal import RefusalError
from onnxweld.rewrite.editor import Editor
from onnxweld.targets import Target

SLICE_END = np.iinfo(np.int64).max


class Builder(Editor):
    """An `Editor` with opset-aware helpers, the rewrite spec and the target."""

    def __init__(self, model: ir.Model, spec: RewriteSpec, target: Target) -> None:
        super().__init__(model)
        self.spec, self.target = spec, target
        self.key_count_by_mask: dict[ir.Value, Dim] = {}  # the key count of the first attention that reads each mask

    @cached_property
    def signature(self) -> Signature:
        return derive_signature(self.model_inference)

    def emit_typed_constant(self, value: float | Array, dtype: ir.DataType) -> ir.Value:
        return self.emit_constant(np.asarray(value, dtype.numpy()))

    def cast(self, tensor: ir.Value, dtype: ir.DataType) -> ir.Value:
        return tensor if self.inference.get_dtype(tensor) == dtype else self.op("Cast", tensor, to=int(dtype))

    def emit_scaled(self, tensor: ir.Value, factor: float) -> ir.Value:
        return (
            tensor
            if factor == 1
            else self.op("Mul", tensor, self.emit_typed_constant(factor, self.inference.get_dtype(tensor)))
        )

    def transpose(self, tensor: ir.Value, order: Sequence[int]) -> ir.Value:
        return tensor if list(order) == sorted(order) else self.op("Transpose", tensor, perm=list(order))

    def concat(self, parts: Sequence[ir.Value], axis: int) -> ir.Value:
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=axis)

    def slice(self, tensor: ir.Value, axis: int, start: Dim, stop: Dim = SLICE_END) -> ir.Value:
        if start == 0 and stop in (SLICE_END, self.inference.get_shape(tensor)[axis]):
            return tensor
        return self.op("Slice", tensor, self.emit_shape([start]), self.emit_shape([stop]), [axis])

    def split(self, tensor: ir.Value, axis: int, widths: Sequence[int]) -> Sequence[ir.Value]:
        if self.opset < 13:
            return self.emit_multi_output("Split", len(widths), tensor, axis=axis, split=list(widths))
        return self.emit_multi_output("Split", len(widths), tensor, widths, axis=axis)

    def squeeze(self, tensor: ir.Value, *axes: int) -> ir.Value:
        return self._emit_with_axes("Squeeze", tensor, axes)

    def unsqueeze(self, tensor: ir.Value, *axes: int) -> ir.Value:
        return self._emit_with_axes("Unsqueeze", tensor, axes)

    def reduce(self, kind: str, tensor: ir.Value, *axes: int, keepdims: bool = False) -> ir.Value:
        """Emit the reduction `kind` over `axes`, or over all axes if `axes` is empty."""
        return self._emit_with_axes(
            kind, tensor, axes, input_opset=13 if kind == "ReduceSum" else 18, keepdims=int(keepdims)
        )

    def expand(self, tensor: ir.Value, shape: Sequence[Dim]) -> ir.Value:
        old_shape = self.inference.get_shape(tensor)
        if old_shape == tuple(shape):
            return tensor
        padded = (1,) * (len(shape) - len(old_shape)) + old_shape
        return self.op(
            "Expand", tensor, self.emit_shape([1 if a == b else b for a, b in zip(padded, shape, strict=True)])
        )

    def expand_to(self, tensor: ir.Value, shape: Sequence[Dim]) -> ir.Value:
        """Expand `tensor`, each of whose sizes is known to be 1 or the size in `shape`, and record that shape."""
        expanded = self.expand(tensor, shape)
        for inferred_size, expected_size in zip(self.inference.get_shape(expanded), shape, strict=True):
            self.inference.shape_env.require_equal(inferred_size, expected_size)
        return expanded

    def reshape(self, tensor: ir.Value, shape: Sequence[Dim]) -> ir.Value:
        """Reshape `tensor`, with a constant target wherever 0 (copy) and -1 (infer) can express `shape`."""
        old_shape, sizes = self.inference.get_shape(tensor), self.inference.shape_env
        shape = tuple(map(sizes.resolve, shape))
        if old_shape == shape:
            return tensor
        if 0 in shape:
            raise RefusalError(tensor, "a tensor with elements", "an empty one")
        target = [
            0 if not isinstance(d, int) and old_shape[axis : axis + 1] == (d,) else d for axis, d in enumerate(shape)
        ]
        computed = [axis for axis, dim in enumerate(target) if not isinstance(dim, int)]
        # -1 cannot be inferred if another axis is empty, and a computed 0 would be interpreted as "copy".
        maybe_empty = [axis for axis, dim in enumerate(shape) if not sizes.is_at_most(1, dim)]
        inferred = maybe_empty or computed
        if (len(maybe_empty) == 1 or len(computed) == 1 > len(maybe_empty)) and inferred[0] in computed:
            target[inferred[0]] = -1
        literal_zero = any(not isinstance(target[axis], int) for axis in maybe_empty) and self.opset >= 14
        if literal_zero:
            return self.op("Reshape", tensor, self.emit_shape(shape), allowzero=1)
        return self.op("Reshape", tensor, self.emit_shape(target))

    def reshape_to_vector(self, tensor: ir.Value) -> ir.Value:
        """Remove the leading axes of `tensor`, which must have size 1."""
        return self.reshape(tensor, self.inference.get_shape(tensor)[-1:])

    def emit_additive_mask(self, mask: ir.Value, dtype: ir.DataType, fill: float = -np.inf) -> ir.Value:
        """Emit a bias that is 0 where `mask` is true and `fill` elsewhere, clamped to a finite value."""
        return self.op(
            "Where",
            mask,
            self.emit_typed_constant(0, dtype),
            self.emit_typed_constant(max(fill, get_dtype_min(dtype)), dtype),
        )

    def emit_loop(
        self,
        trip_count: ir.Value,
        sequence: ir.Value,
        dtype: ir.DataType,
        emit_body: Callable[[ir.Value, ir.Value], ir.Value],
    ) -> ir.Value:
        """Emit a Loop that carries a `sequence` of `dtype` tensors through `trip_count` iterations.

        `emit_body` takes the iteration index and the sequence, and returns the updated sequence.
        """
        sequence_type = ir.SequenceType(ir.TensorType(dtype))
        iteration = ir.val(self.make_unique_name("turn"), ir.DataType.INT64, [])
        condition_in, condition_out = (ir.val(self.make_unique_name("going"), ir.DataType.BOOL, []) for _ in range(2))
        sequence_in = ir.val(self.make_unique_name("results"), type=sequence_type)
        anchor = ir.node("Identity", [condition_in], outputs=[condition_out], name=self.make_unique_name("Identity"))
        body = ir.Graph(
            [iteration, condition_in, sequence_in], [condition_out], nodes=[anchor], name=self.make_unique_name("body")
        )
        name = self.make_unique_name("Loop")
        self.insert_node(
            node := ir.node("Loop", [trip_count, None, sequence], {"body": body}, outputs=[ir.val(name)], name=name)
        )
        with self.preserve_insertion_point():
            self.set_insertion_point(anchor)
            body.outputs.append(sequence_out := emit_body(iteration, sequence_in))
        sequence_out.type = sequence_type
        return node.outputs[0]

    def emit_if(
        self, condition: ir.Value, types: Sequence[ir.DataType], *branches: Callable[[], Sequence[ir.Value]]
    ) -> Sequence[ir.Value]:
        """Emit an If whose outputs have `types`. `branches` emit the then-branch and the else-branch."""
        graphs = []
        for _ in branches:
            anchor = ir.node(
                "Identity",
                [condition],
                outputs=[ir.val(self.make_unique_name("anchor"))],
                name=self.make_unique_name("Identity"),
            )
            graphs.append(ir.Graph([], [], nodes=[anchor], name=self.make_unique_name("branch")))
        results = [ir.val(self.make_unique_name("chosen"), dtype) for dtype in types]
        node = ir.node(
            "If",
            [condition],
            dict(zip(("then_branch", "else_branch"), graphs, strict=True)),
            outputs=results,
            name=self.make_unique_name("If"),
        )
        self.insert_node(node)
        for graph, build in zip(graphs, branches, strict=True):
            with self.preserve_insertion_point():
                self.set_insertion_point(anchor := graph[0])
                for value, dtype in zip(build(), types, strict=True):
                    value = value if self.can_be_output(value) else self.op("Identity", value)
                    value.type = ir.TensorType(dtype)
                    graph.outputs.append(value)
            graph.remove(anchor, safe=True)
        self.inference.infer_node(node)
        return results

    def declare_type(self, value: ir.Value, dtype: ir.DataType, shape: Sequence[Dim]) -> None:
        """Declare the `dtype` and `shape` of a `value` for which they cannot be inferred."""
        node = value.producer()
        assert node is not None
        value.type, value.shape = ir.TensorType(dtype), ir.Shape([None] * len(shape))
        self.inference.infer_node(node)
        for inferred_size, expected_size in zip(self.inference.get_shape(value), shape, strict=True):
            self.inference.shape_env.require_equal(inferred_size, expected_size)

    def plan_view_steps(self, view: View) -> list[MovementStep]:
        """Return the movement steps that produce `view`. Raise `RefusalError` if there are none."""
        steps = view.layout.plan_steps(self.inference.get_shape(view.source))
        if steps is None:
            raise RefusalError(view.source, "a layout that movement operators can produce", "an irregular one")
        return steps

    def emit_view(self, view: View) -> ir.Value:
        """Emit the elements of `view`, without applying its scale."""
        tensor = view.source
        for step in self.plan_view_steps(view):
            match step:
                case ReshapeStep(shape):
                    tensor = self.reshape(tensor, shape)
                case TransposeStep(order):
                    tensor = self.transpose(tensor, order)
                case ExpandStep(shape):
                    tensor = self.expand(tensor, shape)
                case SliceStep(axis, start, stop):
                    tensor = self.slice(tensor, axis, start, stop)
        return tensor

    def emit_shape(self, dims: Sequence[Dim]) -> ir.Value:
        """Emit `dims` as an int64 vector, reading each size from the earliest tensor that has it."""
        dims = [self.inference.shape_env.resolve(dim) for dim in dims]
        origin = self.inference.origins.get(get_sole_atom(dims[0]) or "") if dims else None
        if origin is not None and self.is_available(origin[0]) and list(self.inference.get_shape(origin[0])) == dims:
            return self.op("Shape", origin[0])
        parts: list[ir.Value] = []
        for is_static, group in groupby(dims, lambda dim: isinstance(dim, int)):
            group_dims = list(group)
            parts += (
                [self.emit_constant(np.array(group_dims, np.int64))]
                if is_static
                else map(self._emit_polynomial, group_dims)
            )
        return self.concat(parts or [self.emit_constant([])], 0)

    def emit_size(self, dim: Dim) -> ir.Value:
        """Emit `dim` as an int64 scalar."""
        dim = self.inference.shape_env.resolve(dim)
        return self.emit_constant(dim) if isinstance(dim, int) else self.squeeze(self.emit_shape([dim]))

    def emit_dim_size(self, tensor: ir.Value, axis: int) -> ir.Value:
        """Emit the size of `axis` of `tensor` as an int64 vector of length 1."""
        if self.opset < 15:
            return self.op("Gather", self.op("Shape", tensor), [axis])
        return self.op("Shape", tensor, start=axis, end=axis + 1)

    def _emit_polynomial(self, dim: Dim) -> ir.Value:
        addends = []
        for monomial, coefficient in sorted(get_terms(dim).items()):
            factors = [self._emit_atom(name) for name in monomial]
            if coefficient != 1 or not factors:
                factors.append(self.emit_constant([coefficient]))
            addends.append(reduce(lambda left, right: self.op("Mul", left, right), factors))
        return reduce(lambda left, right: self.op("Add", left, right), addends)

    def _emit_atom(self, name: str) -> ir.Value:
        origin = self.inference.origins.get(name)
        if origin is not None and self.is_available(origin[0]):
            return self.emit_dim_size(*origin)
        match self.inference.shape_env.symbols[name].definition:
            case ("floor" | "quotient", left, right):
                return self.op("Div", self.emit_shape([left]), self.emit_shape([right]))
            case ("min" | "max" as function, left, right) if self.opset >= 12:
                return self.op(function.capitalize(), self.emit_shape([left]), self.emit_shape([right]))
            case ("broadcast", left, right) if self.opset >= 12 and self.inference.shape_env.is_at_most(
                1, make_atom(name)
            ):
                return self.op("Max", self.emit_shape([left]), self.emit_shape([right]))
            case ("broadcast", left, right):
                return self.op(
                    "Shape",
                    self.op("Expand", self.op("Expand", np.False_, self.emit_shape([left])), self.emit_shape([right])),
                )
        raise RefusalError(
            self._insertion_point or self.graph.outputs[0], "sizes that are known beforehand", "one that is not"
        )

    def _emit_with_axes(
        self, kind: str, tensor: ir.Value, axes: Sequence[int], input_opset: int = 13, **attributes: int
    ) -> ir.Value:
        """Emit `kind` with `axes` as an input from `input_opset` on, and as an attribute in older opsets."""
        if self.opset < input_opset:
            return self.op(kind, tensor, axes=list(axes) or None, **attributes)
        return self.op(kind, tensor, list(axes) or None, **attributes)

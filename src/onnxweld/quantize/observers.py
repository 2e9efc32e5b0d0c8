"""Calibration observers. They reduce large tensors inside the graph, so those never leave the worker process."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxweld.rewrite.builder import Builder

_PATCHES_PER_BATCH_ROW = 1024


@dataclass(frozen=True)
class Observer:
    """A request for the run-time contents of the value `value_name`, reduced by the nodes that `reducer` emits."""

    value_name: str
    reducer: Callable[[ir.Value, Builder], ir.Value] | None = None


def emit_abs_max(value: ir.Value, builder: Builder) -> ir.Value:
    return builder.reduce("ReduceMax", builder.op("Abs", value))


def pass_through(value: ir.Value, builder: Builder) -> ir.Value:
    """Return `value` unchanged. As a `reducer`, this separates a layer's group from the value's other consumers."""
    return value


def emit_element_count(value: ir.Value, builder: Builder) -> ir.Value:
    return builder.op("Size", value)


def emit_channel_min_max(value: ir.Value, builder: Builder) -> ir.Value:
    """Emit the per-channel minima of `value`, [batch, channels, ...], followed by its per-channel maxima."""
    flattened = builder.op("Reshape", value, [0, 0, -1])
    return builder.concat([builder.reduce(op_type, flattened, 0, 2) for op_type in ("ReduceMin", "ReduceMax")], 0)


@dataclass(frozen=True)
class SampledPatches:
    """A reducer that gathers a convolution's input patches at evenly spaced positions, wrapping around at edges."""

    kernel: tuple[int, ...]
    dilations: tuple[int, ...]

    def __call__(self, value: ir.Value, builder: Builder) -> ir.Value:
        op, flattened = builder.op, builder.op("Reshape", value, [0, 0, -1])
        position_count, shape = op("Gather", op("Shape", flattened), 2), op("Shape", value)
        taps = np.array(list(itertools.product(*map(range, self.kernel)))) * self.dilations
        offsets = builder.emit_constant(taps[:, 0])
        for axis in range(1, len(self.kernel)):
            offsets = op("Add", op("Mul", offsets, op("Gather", shape, 2 + axis)), taps[:, axis])
        # The stride is odd, so that it covers every phase of the convolution's stride.
        stride = op("Add", op("Mul", op("Div", position_count, 2 * _PATCHES_PER_BATCH_ROW), 2), 1)
        starts = builder.unsqueeze(op("Range", 0, position_count, stride), 1)
        indices = op("Mod", op("Add", starts, offsets), position_count)
        return builder.transpose(op("Gather", flattened, indices, axis=2), [0, 2, 3, 1])

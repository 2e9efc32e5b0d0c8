"""Fuses a per-channel norm over a dynamic frame axis, with a gain and shift that may be computed, as in AdaIN.

Between int8 convolutions, the runtime moves the unfused operators to channels-last layout, where ReduceMean is slow.
"""

import onnx_ir as ir

from onnxweld.graph.nodes import F32, get_input_permutations, get_sole_consumer
from onnxweld.ops import Feature
from onnxweld.rewrite.builder import Builder
from onnxweld.rewrite.rule import Patch, Region, rule
from onnxweld.transforms.recognize.norm import recognize_norm

# With a smaller epsilon, the kernel amplifies the centering error of a constant channel until it absorbs the shift.
_MIN_EPSILON = 1e-6


@rule("instance-norm", "ReduceMean")
def fuse_instance_norm(node: ir.Node, builder: Builder) -> Patch | None:
    inference = builder.inference
    norm = recognize_norm(node, inference) if builder.target.has_capability(Feature.INSTANCE_NORM) else None
    if norm is None or not norm.is_centered or norm.epsilon < _MIN_EPSILON or inference.get_dtype(norm.x) != F32:
        return None
    if inference.get_rank(norm.x) != 3:
        return None
    batch, channels, frames = inference.get_shape(norm.x)
    if isinstance(frames, int) or not isinstance(channels, int):  # excludes a per-frame constant gain or shift
        return None
    scaled, gain = _match_per_channel_op(norm.result, "Mul", builder)
    result, shift = _match_per_channel_op(scaled, "Add", builder)
    builder.set_insertion_point(result.producer())

    def emit_channel_vector(parameter: ir.Value | None, default: float) -> ir.Value:
        values = builder.emit_typed_constant(default, F32) if parameter is None else parameter
        return builder.op("Reshape", builder.expand(values, [batch, channels, 1]), [-1])

    # The kernel computes x * scale + (shift - mean * scale), which cancels catastrophically if the mean is large
    # relative to the standard deviation. It is accurate on centered input, and normalization is shift-invariant.
    centered = builder.op("Sub", norm.x, builder.reduce("ReduceMean", norm.x, -1, keepdims=True))
    # The kernel has one gain per channel, so the batch axis is merged into the channel axis.
    flat = builder.reshape(centered, [1, batch * channels, frames])
    fused = builder.op(
        "InstanceNormalization", flat, emit_channel_vector(gain, 1), emit_channel_vector(shift, 0), epsilon=norm.epsilon
    )
    dynamic_parameters = [x for x in (gain, shift) if x is not None and x.const_value is None]
    return Patch({result: builder.reshape(fused, [batch, channels, frames])}, Region([norm.x, *dynamic_parameters]))


def _match_per_channel_op(value: ir.Value, op_name: str, builder: Builder) -> tuple[ir.Value, ir.Value | None]:
    """Return the output and other operand of the `op_name` consumer of `value`, if that operand has no frame axis.

    Otherwise return (value, None).
    """
    inference, node = builder.inference, get_sole_consumer(value, op_name)
    if (
        node is None
        or node.graph is not builder.graph
        or inference.get_shape(node.outputs[0]) != inference.get_shape(value)
    ):
        return value, None
    others = (
        other
        for x, other in get_input_permutations(node)
        if x is value and inference.get_shape(other)[-1:] in ((), (1,))
    )
    return next(((node.outputs[0], other) for other in others), (value, None))

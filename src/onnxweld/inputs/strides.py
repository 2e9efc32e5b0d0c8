"""The input sizes that the skip connections of a convolutional encoder-decoder require."""

import onnx_ir as ir

from onnxweld.graph.nodes import get_attribute, get_constant_tensor, get_inputs, get_op_name
from onnxweld.ops import get_operand

_DOWNSAMPLING_OPS = ("Conv", "MaxPool", "AveragePool", "SpaceToDepth")
_MAX_MULTIPLE = 256


def get_spatial_multiple(graph: ir.Graph) -> int:
    """Return the largest cumulative stride at which `graph` upsamples by a fixed factor, or 1 if it never does.

    An upsampled tensor matches its skip connection only if the input's spatial sizes are multiples of that stride.
    Shape inference cannot derive the constraint, since it does not follow a Resize by `scales`.
    """
    strides: dict[ir.Value, int] = {}
    multiple = 1
    for node in graph.all_nodes():
        stride = max((strides.get(value, 1) for value in get_inputs(node)), default=1)
        if get_op_name(node) in _DOWNSAMPLING_OPS:
            stride *= _get_stride(node)
        elif (factor := _get_upsampling_factor(node)) > 1:
            multiple, stride = max(multiple, stride), max(stride // factor, 1)
        strides.update(dict.fromkeys(node.outputs, stride))
    return min(multiple, _MAX_MULTIPLE)


def _get_stride(node: ir.Node) -> int:
    return int(max(get_attribute(node, "strides", [get_attribute(node, "blocksize", 1)])))


def _get_upsampling_factor(node: ir.Node) -> int:
    if get_op_name(node) in ("ConvTranspose", "DepthToSpace"):
        return _get_stride(node)
    scales = get_constant_tensor(get_operand(node, "scales")) if get_op_name(node) == "Resize" else None
    return 1 if scales is None else int(scales.numpy().max(initial=1))

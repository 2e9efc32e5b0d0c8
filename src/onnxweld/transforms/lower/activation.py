"""Fused activations."""

import onnx_ir as ir

from onnxweld.graph.nodes import get_attribute, get_input, get_op_name
from onnxweld.ops import BIAS_GELU, FAST_GELU, GELU, QUICK_GELU, get_operand
from onnxweld.rewrite.builder import Builder
from onnxweld.rewrite.rule import Patch, Region, rule
from onnxweld.transforms.recognize.activation import Activation, recognize_activation
from onnxweld.transforms.recognize.norm import split_private_bias

_KERNELS = {"erf": GELU, "tanh": FAST_GELU, "sigmoid": QUICK_GELU}


@rule("activation", "Erf Tanh Sigmoid")
def fuse_activation(node: ir.Node, builder: Builder) -> Patch | None:
    activation = recognize_activation(node, builder.inference)
    fused = activation and lower_activation(activation, builder)
    return Patch({activation.result: fused}, Region([activation.x])) if activation and fused else None


def lower_activation(activation: Activation, builder: Builder) -> ir.Value | None:
    """Emit `activation` as one kernel, or return None if the target has none."""
    dtype = builder.inference.get_dtype(activation.x)
    if builder.target.supports_kernel(_KERNELS[activation.form], dtype):
        return builder.op(
            _KERNELS[activation.form], activation.x, alpha=activation.alpha if activation.form == "sigmoid" else None
        )
    if activation.form != "sigmoid" and builder.target.supports_kernel("Gelu", dtype):
        return builder.op("Gelu", activation.x, approximate="tanh" if activation.form == "tanh" else None)
    return None


@rule("activation-bias", ["Gelu", GELU, FAST_GELU])
def fuse_activation_bias(node: ir.Node, builder: Builder) -> Patch | None:
    """Fuse the bias Add in front of a GELU into BiasGelu or FastGelu."""
    unbiased, bias = split_private_bias(get_input(node), builder.inference)
    kernel = FAST_GELU if get_op_name(node) == FAST_GELU or get_attribute(node, "approximate") == "tanh" else BIAS_GELU
    if (
        bias is None
        or get_operand(node, "bias") is not None
        or not builder.target.supports_kernel(kernel, builder.inference.get_dtype(unbiased))
    ):
        return None
    return Patch({node.outputs[0]: builder.op(kernel, unbiased, builder.reshape_to_vector(bias))}, Region([unbiased]))

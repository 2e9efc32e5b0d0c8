"""Quantization schemes, and the order in which each precision falls back through them."""

from dataclasses import dataclass, replace
from typing import Literal

import onnx_ir as ir

from onnxweld.config.specs import PrecisionSpec
from onnxweld.ops import DYNAMIC_MATMUL, INTEGER_CONV, MATMUL_INTEGER_TO_FLOAT, MATMUL_NBITS, Feature
from onnxweld.targets import FLOAT_MATMUL, KernelConfig, Target

FP16_MAX = 65504.0
_DEFAULT_BLOCK_SIZE = 64
_MIN_FAST_BLOCK_SIZE = 32  # the kernels are slower with smaller blocks
_DECODE_BLOCK_SIZE = 128
_TUNED_BLOCK_SIZES = (32, 64, 128)

# The activations that share one scale. A segment is a short run of consecutive frames of a 1-D convolution.
ActivationGranularity = Literal["tensor", "segment", "token", "block"]


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """The number format of a layer's weights and activations."""

    bits: int  # per weight; 16 and 32 are floating point
    block_size: int | None = None  # weights that share one scale; None for one scale per output channel
    is_symmetric: bool = True  # otherwise each block of weights has a zero point
    activation_granularity: ActivationGranularity | None = None  # None if the activations are not quantized
    is_static: bool = False  # the activation scale comes from calibration and is not computed at run time
    quantizes_output: bool = False  # the output is uint8 too, in a calibrated range
    is_rotated: bool = False  # the activations and the weights are multiplied by a Hadamard matrix first

    @property
    def name(self) -> str:
        """The name that reports show."""
        if not self.is_integer:
            return "fp16" if self.is_fp16 else "unquantized"
        if self.is_static:
            name = f"int{self.bits} {'in a fixed range' if self.quantizes_output else 'after a norm'}"
        else:
            name = "int4" if self.bits == 4 else f"int{self.bits} per {self.activation_granularity}"
        if self.block_size not in (None, _DEFAULT_BLOCK_SIZE):
            name += f", blocks of {self.block_size}"
        return f"{name}, rotated" if self.is_rotated else name

    @property
    def is_quantized(self) -> bool:
        """Whether the layer is converted at all, to integers or to fp16."""
        return self.bits < 32

    @property
    def is_integer(self) -> bool:
        return self.bits <= 8

    @property
    def is_fp16(self) -> bool:
        return self.bits == 16

    @property
    def is_blockwise(self) -> bool:
        return self.block_size is not None

    @property
    def is_per_tensor(self) -> bool:
        return self.activation_granularity == "tensor"

    @property
    def is_per_segment(self) -> bool:
        return self.activation_granularity == "segment"

    @property
    def has_row_scales(self) -> bool:
        """Whether nodes around the kernel compute and apply an activation scale per token or per segment."""
        return self.activation_granularity in ("token", "segment")

    @property
    def requires_convolution(self) -> bool:
        return self.quantizes_output or self.is_per_segment

    @property
    def kernel(self) -> str:
        """The name of the operator that multiplies by the weights."""
        if not self.is_integer:
            return FLOAT_MATMUL
        if self.is_blockwise:
            return MATMUL_NBITS
        if self.quantizes_output:
            return INTEGER_CONV
        return MATMUL_INTEGER_TO_FLOAT if self.is_static or self.has_row_scales else DYNAMIC_MATMUL

    @property
    def kernel_config(self) -> KernelConfig:
        """The description of the emitted nodes that a `CostModel` takes."""
        scaling_passes = 2 * self.has_row_scales
        static_passes = int(self.is_static and not self.quantizes_output)
        input_passes = scaling_passes + static_passes + 2 * self.is_rotated
        return KernelConfig(self.kernel, self.bits, self.block_size, input_passes, scaling_passes, self.is_per_segment)

    def get_block_size(self, in_features: int) -> int:
        """Return the number of weights per scale: a smaller block if `block_size` does not divide `in_features`."""
        if self.block_size is None:
            return in_features
        return self.block_size if in_features % self.block_size == 0 else _MIN_FAST_BLOCK_SIZE

    def count_blocks(self, in_features: int) -> int:
        return -(-in_features // self.get_block_size(in_features))


INT4 = Scheme(bits=4, block_size=_DEFAULT_BLOCK_SIZE, is_symmetric=False, activation_granularity="block")
PER_BLOCK = Scheme(bits=8, block_size=_DEFAULT_BLOCK_SIZE, activation_granularity="block")
PER_TENSOR = Scheme(bits=8, activation_granularity="tensor")
PER_SEGMENT = Scheme(bits=8, activation_granularity="segment")
PER_TOKEN = Scheme(bits=8, activation_granularity="token")
PER_SEGMENT_ROTATED = replace(PER_SEGMENT, is_rotated=True)
PER_TOKEN_ROTATED = replace(PER_TOKEN, is_rotated=True)
STATIC_INPUT = replace(PER_TENSOR, is_static=True)
STATIC_INPUT_OUTPUT = replace(STATIC_INPUT, quantizes_output=True)
FP16 = Scheme(bits=16)
UNCHANGED = Scheme(bits=32)

Fallbacks = tuple[Scheme, ...]  # from the preferred scheme to the lossless one


def build_fallback_chains(precision: PrecisionSpec, *, tune: bool) -> list[Fallbacks]:
    """Return one chain for an explicit precision, or several to benchmark for `auto` and with `tune`."""
    if precision.weights == "fp16":
        return [(FP16, UNCHANGED)]
    convolution_schemes = (STATIC_INPUT_OUTPUT, PER_SEGMENT, PER_SEGMENT_ROTATED)
    opt_in_schemes = {"norm": (STATIC_INPUT,), "token": (), "tensor": (PER_TENSOR,)}[precision.activations]
    int8_chains: list[Fallbacks] = [
        (*convolution_schemes, *opt_in_schemes, PER_TOKEN, PER_TOKEN_ROTATED, PER_BLOCK, UNCHANGED)
    ]
    int4_chains: list[Fallbacks] = [(INT4, PER_BLOCK, UNCHANGED)]
    for block_size in _TUNED_BLOCK_SIZES if tune else ():
        int8_chains.append((replace(PER_BLOCK, block_size=block_size), UNCHANGED))
        if block_size != _DEFAULT_BLOCK_SIZE:
            int4_chains.append((replace(INT4, block_size=block_size), PER_BLOCK, UNCHANGED))
    return {"int8": int8_chains, "int4": int4_chains, "auto": int8_chains + int4_chains}[precision.weights]


def select_decode_schemes(fallbacks: Fallbacks, in_features: int) -> Fallbacks:
    """Replace the per-token schemes of `fallbacks` with block-wise ones, for single-token decoding.

    Memory bandwidth and per-node overhead dominate there, and a block-wise product is a single node. Block size 128
    comes first if it divides `in_features`.
    """
    blockwise_schemes = [scheme for scheme in fallbacks if scheme.is_blockwise]
    if not blockwise_schemes or not any(scheme.has_row_scales for scheme in fallbacks):
        return fallbacks
    if in_features % _DECODE_BLOCK_SIZE == 0:
        blockwise_schemes.insert(0, replace(blockwise_schemes[0], block_size=_DECODE_BLOCK_SIZE))
    return (*blockwise_schemes, UNCHANGED)


def align_zero_point_packing(fallbacks: Fallbacks, in_features: int) -> Fallbacks:
    """Return the schemes whose zero points fill complete bytes per output channel, with smaller blocks if needed."""

    def is_aligned(scheme: Scheme) -> bool:
        return scheme.is_symmetric or scheme.count_blocks(in_features) * scheme.bits % 8 == 0

    resized = (
        scheme if is_aligned(scheme) else replace(scheme, block_size=_MIN_FAST_BLOCK_SIZE) for scheme in fallbacks
    )
    return tuple(filter(is_aligned, resized))


def is_scheme_supported(scheme: Scheme, dtype: ir.DataType, target: Target) -> bool:
    """Return whether `target` can run `scheme` for a layer whose weights have type `dtype`."""
    if not scheme.is_quantized:
        return True
    if scheme.is_fp16:
        return dtype == ir.DataType.FLOAT
    if scheme.requires_convolution:
        return target.supports_kernel(Feature.INTEGER_CONVOLUTION, dtype)
    # Activation scales are computed in fp32 only.
    return (scheme.is_blockwise or dtype == ir.DataType.FLOAT) and target.supports_kernel(scheme.kernel, dtype)

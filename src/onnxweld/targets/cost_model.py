"""Latency estimates for the kernels that multiply activations by weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from onnxweld.ops import DYNAMIC_MATMUL, INTEGER_CONV, MATMUL_INTEGER_TO_FLOAT, MATMUL_NBITS

FLOAT_MATMUL = "MatMul"
_SCALE_BYTES = 4
_LAYOUT_CONVERSION_PASSES = 4


@dataclass(frozen=True)
class KernelConfig:
    """A kernel, its weight format, and the elementwise passes that other nodes make over its input and output."""

    op_name: str
    weight_bits: int
    block_size: int | None = None
    input_passes: int = 0
    output_passes: int = 0
    is_segmented: bool = False  # a convolution's frames are quantized before its patches are gathered


@dataclass(frozen=True, kw_only=True)
class CostModel:
    """The latency constants of a target. The unit is the time of one int8 multiply-accumulate."""

    # Per weight, by operator name and weight bits.
    weight_costs: Mapping[tuple[str, int], float] = field(hash=False)
    # Entries that replace those of `weight_costs` for one block size.
    block_size_costs: Mapping[tuple[str, int, int | None], float] = field(hash=False)
    pass_cost: float  # per channel, for one elementwise pass
    byte_cost: float  # per weight byte that a decode step reads from memory
    node_cost: float  # per node that a decode step launches
    blockwise_byte_factor: float  # multiplies `byte_cost` for block-wise weights

    def get_weight_cost(self, kernel: KernelConfig) -> float:
        key = (kernel.op_name, kernel.weight_bits)
        return self.block_size_costs.get((*key, kernel.block_size), self.weight_costs[key])

    def estimate_matmul_latency(self, kernel: KernelConfig, in_features: int, out_features: int) -> float:
        """Estimate the latency per input row of a compute-bound matrix multiplication."""
        pass_channels = in_features * kernel.input_passes + out_features * kernel.output_passes
        return in_features * out_features * self.get_weight_cost(kernel) + self.pass_cost * pass_channels

    def estimate_decode_latency(self, kernel: KernelConfig, weight_count: int) -> float:
        """Estimate the latency of a single-token step, which memory bandwidth and node launches dominate."""
        bytes_per_weight = kernel.weight_bits / 8
        if kernel.block_size:
            bytes_per_weight = (bytes_per_weight + _SCALE_BYTES / kernel.block_size) * self.blockwise_byte_factor
        node_count = 1 + kernel.input_passes + kernel.output_passes
        return weight_count * bytes_per_weight * self.byte_cost + self.node_cost * node_count

    def estimate_convolution_latency(
        self, kernel: KernelConfig, in_features: int, out_features: int, inputs_per_position: int
    ) -> float:
        """Estimate the latency per output position of a convolution with patches of `in_features` elements.

        `inputs_per_position` is the input channel count times the stride. A convolution that is lowered to a matrix
        multiplication also pays for the transposition, the padding, the patch gathering and the bias.
        """
        # Fewer bits speed up single rows only. Without VNNI, fp32 is as fast as block-wise int8, and the quantized
        # model must not be slower on such a CPU.
        costs_as_blockwise_int8 = kernel.block_size or kernel.weight_bits == 32
        weight_cost = self.weight_costs[MATMUL_NBITS, 8] if costs_as_blockwise_int8 else self.get_weight_cost(kernel)
        product_latency = in_features * out_features * weight_cost
        if kernel.op_name in (FLOAT_MATMUL, INTEGER_CONV):  # the node remains a convolution
            return product_latency
        if kernel.is_segmented:
            input_channels = inputs_per_position * (kernel.input_passes + 2) + in_features / 4
        else:
            input_channels = in_features * (kernel.input_passes + 1)
        output_channels = out_features * (kernel.output_passes + 1)
        return product_latency + self.pass_cost * (inputs_per_position + input_channels + output_channels)

    def estimate_layout_conversion_latency(self, channel_count: int) -> float:
        """Estimate the latency per position of converting between channels-first floats and channels-last uint8."""
        return _LAYOUT_CONVERSION_PASSES * self.pass_cost * channel_count


# Approximate values for an x86 CPU with VNNI. No other target has been measured, so all use these.
CPU_COST_MODEL = CostModel(
    weight_costs={
        (MATMUL_NBITS, 4): 0.6,
        (DYNAMIC_MATMUL, 8): 0.9,
        (MATMUL_INTEGER_TO_FLOAT, 8): 1.0,
        (INTEGER_CONV, 8): 1.0,
        (MATMUL_NBITS, 8): 2.6,
        (FLOAT_MATMUL, 16): 2.0,
        (FLOAT_MATMUL, 32): 3.7,
    },
    block_size_costs={(MATMUL_NBITS, 8, 128): 2.5},
    pass_cost=80,
    byte_cost=14,
    node_cost=840_000,
    blockwise_byte_factor=1.13,
)

"""Token packing for CUDA's PackedMultiHeadAttention, which takes rows of any lengths in one call."""

from collections.abc import Callable

import onnx_ir as ir

from onnxweld.graph.nodes import INT32
from onnxweld.ops import PACKED_MHA
from onnxweld.rewrite.events import KernelSelected
from onnxweld.transforms.lower.operands import extract_qkv_biases
from onnxweld.transforms.prune.packing import PackedAttentionResult, Packing, uses_relative_positions
from onnxweld.transforms.recognize.mask import Band
from onnxweld.transforms.sdpa import Sdpa


class RaggedPacking(Packing):
    """A packing that keeps the order of the rows, and emits one kernel call instead of a loop."""

    def supports_attention(self, sdpa: Sdpa) -> bool:
        """Return whether `sdpa` needs no mask. The kernel has no causal mask and cannot mask retained padding."""
        is_plain = sdpa.band == Band() and not (sdpa.softcap or sdpa.head_sink) and sdpa.kv_heads == sdpa.heads
        return (
            is_plain
            and not (self.retains_padding or uses_relative_positions(sdpa))
            and super().supports_attention(sdpa)
        )

    def emit_attention(self, node: ir.Node, get_packed: Callable[[ir.Value], ir.Value]) -> PackedAttentionResult:
        builder = self.builder
        sdpa, bias = extract_qkv_biases(Sdpa.from_node(node, builder.inference), builder)
        query, key, value = (builder.squeeze(get_packed(x), 1) for x in sdpa.qkv)
        kernel_operands = {"query": query, "key": key, "value": value, "bias": bias}
        layout = {"token_offset": self.token_offset, "row_starts": self.starts}
        [context] = builder.emit_kernel(PACKED_MHA, kernel_operands | layout, num_heads=sdpa.heads, scale=sdpa.scale)
        builder.declare_type(context, sdpa.dtype, [self.count, sdpa.heads * sdpa.value_size])
        return PackedAttentionResult(builder.unsqueeze(context, 1), [KernelSelected(sdpa.origin, PACKED_MHA)])

    def _compute_packed_indices(self, retained: ir.Value, lengths: ir.Value, columns: ir.Value) -> ir.Value:
        """Return the packed indices, and describe a right-padded batch to the kernel.

        That is equivalent for any padding, since the kernel depends only on the order of the tokens.
        """
        builder, op, (batch, tokens) = self.builder, self.builder.op, self.grid
        flat_indices = op("Range", 0, builder.emit_size(batch * tokens), 1)
        is_occupied = builder.reshape(op("Less", columns, builder.unsqueeze(lengths, 1)), [batch * tokens])
        offsets = builder.concat(
            [op("Compress", flat_indices, condition) for condition in (is_occupied, op("Not", is_occupied))], 0
        )
        self.token_offset = builder.cast(op("Reshape", offsets, builder.emit_shape([batch, tokens])), INT32)
        self.starts = builder.cast(builder.concat([builder.emit_constant([0]), op("CumSum", lengths, 0)], 0), INT32)
        return op("Compress", flat_indices, builder.reshape(retained, [batch * tokens]))

"""Packs a padded batch into a list of its unpadded tokens.

The rows are sorted by length, so that the rows of each length form a batch with no padding. Attention runs once
for each distinct length: a batch without padding takes one iteration.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnxweld.graph.nodes import BOOL, INT32, INT64, get_op_name
from onnxweld.ops import SDPA
from onnxweld.rewrite.builder import Builder
from onnxweld.rewrite.events import Event
from onnxweld.transforms.lower.kernel_inputs import predict_kernel_inputs
from onnxweld.transforms.prune.liveness import LiveTokens
from onnxweld.transforms.recognize.mask import Band
from onnxweld.transforms.sdpa import CAUSAL, Sdpa


@dataclass(frozen=True)
class PackedAttentionResult:
    """The packed output of an attention, and the events to report for it."""

    context: ir.Value
    events: Sequence[Event] = ()


def uses_relative_positions(sdpa: Sdpa) -> bool:
    """Return whether `sdpa` depends on token distances, and not only on their order, which packing preserves."""
    return sdpa.attention_bias is not None or sdpa.band not in (Band(), CAUSAL)


class Packing:
    """Moves tensors between the padded [batch, tokens] grid and a packed list of tokens."""

    def __init__(
        self, live: LiveTokens, token_mask: ir.Value, builder: Builder, *, preserve_positions: bool = False
    ) -> None:
        """`token_mask` is boolean [batch, tokens]. With `preserve_positions`, only trailing padding is removed."""
        self.token_mask, self.builder, self.grid, op = token_mask, builder, live.grid, builder.op
        tokens = self.grid[1]
        columns, flags = op("Range", 0, builder.emit_size(tokens), 1), builder.cast(token_mask, INT32)
        self.retains_padding = live.position is not None or live.includes_empty_rows
        if self.retains_padding:
            self.retained = op(
                "Or", token_mask, op("Equal", builder.reduce("ReduceMax", flags, 1, keepdims=True), np.int32(0))
            )
        else:  # a fully padded row retains one token, so that no row is empty
            self.retained = op("Or", token_mask, op("Equal", columns, op("ArgMax", flags, axis=1)))
        if live.position is not None:  # the selected token may be padding
            position = live.position if isinstance(live.position, int) else builder.squeeze(live.position, 2)
            self.retained = op(
                "Or", self.retained, op("Equal", columns, op("Mod", position, builder.emit_size(tokens)))
            )
        self.preserve_positions = preserve_positions
        if preserve_positions:
            self.retained = builder.cast(op("CumSum", builder.cast(self.retained, INT32), 1, reverse=1), BOOL)
        lengths = builder.reduce("ReduceSum", builder.cast(self.retained, INT64), 1)
        self.indices = self._compute_packed_indices(self.retained, lengths, columns)
        self.count = builder.inference.get_shape(self.indices)[0]
        # Predicted first, since re-emitting a projection adds a second consumer to its weights.
        attentions = (node for node in list(builder.graph) if get_op_name(node) == SDPA)
        self._kernel_inputs = {
            node: predict_kernel_inputs(Sdpa.from_node(node, builder.inference), builder) for node in attentions
        }

    def supports_attention(self, sdpa: Sdpa) -> bool:
        return sdpa.one_key_per_query and (self.preserve_positions or not uses_relative_positions(sdpa))

    def pack(self, tensor: ir.Value) -> ir.Value:
        builder, (batch, tokens), (rows, _, *inner) = self.builder, self.grid, self.builder.inference.get_shape(tensor)
        is_shared = rows == 1 != batch
        tensor = builder.expand_to(tensor, [1 if is_shared else batch, tokens, *inner])
        indices = builder.op("Mod", self.indices, builder.emit_size(tokens)) if is_shared else self.indices
        return builder.op(
            "Gather", builder.reshape(tensor, [tokens if is_shared else batch * tokens, 1, *inner]), indices
        )

    def unpack(self, tensor: ir.Value) -> ir.Value:
        """Restore the grid. Padding gets a copy of a token of the same row, so that a NaN reaches no other row."""
        builder, op, (batch, tokens) = self.builder, self.builder.op, self.grid
        zeros = op("Expand", 0, builder.emit_shape([batch * tokens]))
        packed_indices = op("ScatterElements", zeros, self.indices, op("Range", 0, builder.emit_size(self.count), 1))
        packed_indices = builder.reshape(packed_indices, [batch, tokens])
        packed_indices = op(
            "Where", self.retained, packed_indices, builder.reduce("ReduceMax", packed_indices, 1, keepdims=True)
        )
        return builder.reshape(
            op("Gather", tensor, packed_indices), [batch, tokens, *builder.inference.get_shape(tensor)[2:]]
        )

    def emit_attention(self, node: ir.Node, get_packed: Callable[[ir.Value], ir.Value]) -> PackedAttentionResult:
        """Emit the SDPA `node` in a loop over distinct row lengths. `get_packed` packs each of its inputs."""
        builder, op, kernel_inputs = self.builder, self.builder.op, self._kernel_inputs[node]
        sdpa = Sdpa.from_node(node, builder.inference)
        width = sdpa.heads * sdpa.value_size
        # The projection or the biases that the kernel absorbs move into the loop with it.
        packed_inputs = [get_packed(tensor) for tensor in kernel_inputs.tensors]
        flags = (
            self.pack(builder.unsqueeze(self.token_mask, 2))
            if self.retains_padding or self.preserve_positions
            else None
        )

        def emit_body(iteration: ir.Value, results: ir.Value) -> ir.Value:
            start, end, shape = (op("Gather", table, iteration) for table in (self.starts, self.ends, self.shapes))

            def slice_rows(tensor: ir.Value) -> ir.Value:
                return op("Reshape", op("Slice", tensor, start, end), shape)

            query, key, value = kernel_inputs.emit_qkv([slice_rows(tensor) for tensor in packed_inputs], builder)
            key_mask = flags and builder.squeeze(slice_rows(flags), 2)
            context = replace(
                sdpa,
                query=query,
                key=key,
                value=value,
                key_mask=key_mask,
                attention_bias=sdpa.attention_bias and self._slice_bias(sdpa.attention_bias, iteration),
                right_padded_mask=None,
                zeroes_masked_rows=sdpa.zeroes_masked_rows and flags is not None,
                has_short_rows=True,
            ).emit(builder)[0]
            return op("SequenceInsert", results, op("Reshape", context, [-1, 1, width]))

        results = builder.emit_loop(self.trip_count, op("SequenceEmpty", dtype=int(sdpa.dtype)), sdpa.dtype, emit_body)
        concatenated = op("ConcatFromSequence", results, axis=0)
        builder.declare_type(concatenated, sdpa.dtype, [self.count, 1, width])
        # The Reshape lets a later shape inference recover the shape, which it cannot track through a sequence.
        return PackedAttentionResult(op("Reshape", concatenated, builder.emit_shape([self.count, 1, width])))

    def _slice_bias(self, bias: ir.Value, iteration: ir.Value) -> ir.Value:
        """Emit the part of `bias` that applies to the rows of one loop `iteration`."""
        builder, op = self.builder, self.builder.op
        row_count, length = (op("Slice", op("Gather", self.shapes, iteration), [axis], [axis + 1]) for axis in range(2))
        if builder.inference.get_shape(bias)[0] != 1:
            stop = op("Gather", self.row_ends, iteration)
            row_indices = op(
                "Mod", op("Slice", self.row_order, op("Sub", stop, row_count), stop), builder.emit_dim_size(bias, 0)
            )
            bias = op("Gather", bias, row_indices)
        return op("Slice", bias, [0, 0], builder.concat([length, length], 0), [2, 3])

    def _compute_packed_indices(self, retained: ir.Value, lengths: ir.Value, columns: ir.Value) -> ir.Value:
        """Emit the loop tables that `attend` needs, and return the flat grid indices in packed order."""
        builder, op, (batch, tokens) = self.builder, self.builder.op, self.grid
        _, row_order = builder.emit_multi_output("TopK", 2, lengths, builder.emit_shape([batch]), largest=0)
        flat_indices = op("Add", builder.unsqueeze(op("Mul", row_order, builder.emit_size(tokens)), 1), columns)
        indices = op("Compress", flat_indices, builder.reshape(op("Gather", retained, row_order), [batch * tokens]))

        distinct_lengths, first, inverse, row_counts = builder.emit_multi_output("Unique", 4, lengths)
        first.name = inverse.name = ""
        token_counts = op("Mul", distinct_lengths, row_counts)
        self.trip_count, self.row_order, self.row_ends = (
            op("Size", distinct_lengths),
            row_order,
            builder.unsqueeze(op("CumSum", row_counts, 0), 1),
        )
        ends = op("CumSum", token_counts, 0)
        self.starts, self.ends = (builder.unsqueeze(x, 1) for x in (op("Sub", ends, token_counts), ends))
        grids = builder.concat([builder.unsqueeze(x, 1) for x in (row_counts, distinct_lengths)], 1)
        self.shapes = op("Pad", grids, [0, 0, 0, 1], -1)
        return indices

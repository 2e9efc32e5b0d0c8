"""Predicts which nodes in front of an SDPA its kernel will absorb, so that earlier passes keep them adjacent to it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxweld.ops import MHA
from onnxweld.rewrite.builder import Builder
from onnxweld.transforms.lower.attention import find_kernel
from onnxweld.transforms.lower.multi_head import find_fusable_projection
from onnxweld.transforms.lower.packed_weights import PackedProjection
from onnxweld.transforms.lower.standard import should_use_in_place_attention
from onnxweld.transforms.recognize.norm import split_private_bias
from onnxweld.transforms.sdpa import Sdpa


@dataclass(frozen=True)
class KernelInputs:
    """The per-token tensors that an attention kernel will read, and the projection or biases that it will absorb."""

    tensors: Sequence[ir.Value]  # the input of `projection`, or else query, key and value without `biases`
    biases: Sequence[ir.Value | None] = (None, None, None)
    projection: PackedProjection | None = None

    def emit_qkv(self, tensors: Sequence[ir.Value], builder: Builder) -> Sequence[ir.Value]:
        """Emit query, key and value from `tensors`, which replace `self.tensors`."""
        if self.projection:
            return replace(self.projection, source=tensors[0]).emit_outputs(builder)
        return [x if bias is None else builder.op("Add", x, bias) for x, bias in zip(tensors, self.biases, strict=True)]


def predict_kernel_inputs(sdpa: Sdpa, builder: Builder) -> KernelInputs:
    """Return the inputs of the kernel that lowering will select for `sdpa`."""
    if find_kernel(sdpa, builder) != MHA:
        return KernelInputs(sdpa.qkv)
    if projection := find_fusable_projection(sdpa, builder):
        return KernelInputs([projection.source], projection=projection)
    if should_use_in_place_attention(builder):
        return KernelInputs(sdpa.qkv)
    tensors, biases = zip(*(split_private_bias(x, builder.inference) for x in sdpa.qkv), strict=True)
    return KernelInputs(tensors, biases)

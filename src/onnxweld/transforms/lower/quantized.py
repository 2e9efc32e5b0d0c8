"""Lowers attention and its dynamically quantized projections to QAttention."""

import numpy as np

from onnxweld.graph.nodes import F32, INT32, Array, get_dtype_min
from onnxweld.ops import QATTENTION, Feature
from onnxweld.rewrite.builder import Builder
from onnxweld.transforms.lower.grouped import can_use_row_lengths
from onnxweld.transforms.lower.operands import LoweredAttention, emit_stacked_past
from onnxweld.transforms.recognize.integer_linear import recognize_integer_projection
from onnxweld.transforms.recognize.mask import Band
from onnxweld.transforms.sdpa import CAUSAL, Sdpa


def lower_to_qattention(sdpa: Sdpa, builder: Builder) -> LoweredAttention | None:
    if not _supports_qattention(sdpa, builder):
        return None
    parts = list(
        filter(
            None,
            (recognize_integer_projection(quantized_input, builder.inference) for quantized_input in sdpa.qkv),
        )
    )
    if len(parts) < 3 or len({(part.x, part.weight.dtype, len(part.columns)) for part in parts}) != 1:
        return None

    def concatenate_field(name: str) -> Array:
        return np.concatenate([getattr(part, name)[part.columns] for part in parts])

    def concatenate_weights() -> Array:
        return np.hstack([part.weight.numpy()[:, part.columns] for part in parts])

    first, zero_points, key_mask = (
        parts[0],
        concatenate_field("zero_points"),
        sdpa.key_mask and builder.cast(sdpa.key_mask, INT32),
    )
    if key_mask is None and sdpa.band == CAUSAL:  # DirectML's causal mask is wrong; with a mask it falls back
        key_mask = builder.expand(builder.emit_constant(np.int32(1)), [sdpa.grid[0], sdpa.grid[3]])
    quantized_input, scale, zero_point = builder.emit_multi_output(
        "DynamicQuantizeLinear",
        3,
        builder.expand_to(first.x, [sdpa.grid[0], *builder.inference.get_shape(first.x)[1:]]),
    )
    key = tuple((id(part.weight), part.columns.tobytes()) for part in parts)
    context, *stacked_presents = builder.emit_kernel(
        QATTENTION,
        {
            "x": quantized_input,
            "weights": builder.emit_lazy_weight(
                key,
                "qkv_weight",
                first.weight.dtype,
                [first.weight.shape.numpy()[0], len(zero_points)],
                concatenate_weights,
            ),
            "bias": concatenate_field("bias"),
            "x_scale": scale,
            "weight_scales": concatenate_field("scales"),
            "key_mask": key_mask,
            "x_zero_point": zero_point,
            "weight_zero_points": zero_points[0] if (zero_points == zero_points[0]).all() else zero_points,
            "past": emit_stacked_past(sdpa, builder),
        },
        2 if sdpa.has_cache else 1,
        num_heads=sdpa.heads,
        scale=sdpa.scale,
        unidirectional=1 if sdpa.band == CAUSAL else None,
        mask_filter_value=max(sdpa.fill, get_dtype_min(F32)),
    )
    presents = [builder.op("Gather", present, index) for present in stacked_presents for index in range(2)]
    return LoweredAttention([context, *presents], QATTENTION)


def _supports_qattention(sdpa: Sdpa, builder: Builder) -> bool:
    target = builder.target
    if (
        not target.supports_kernel(QATTENTION, sdpa.dtype)
        or sdpa.attention_bias
        or sdpa.softcap
        or sdpa.kv_heads < sdpa.heads
    ):
        return False
    if sdpa.head_sink:
        return False
    if sdpa.has_cache and (can_use_row_lengths(sdpa) or not target.has_capability(Feature.QATTENTION_PAST)):
        return False  # with right padding, past and present must be able to share a buffer
    return sdpa.band == Band() or (sdpa.band == CAUSAL and target.has_capability(Feature.CAUSAL))

"""The normalization, activation and rotary embedding kernels."""

import onnx_ir as ir

from onnxweld.ops.definitions import define_op, require_operand
from onnxweld.ops.features import Feature
from onnxweld.ops.value_info import ShapeContext, ValueInfo, infer_same_as_input


def _infer_skip_norm(node: ir.Node, context: ShapeContext) -> list[ValueInfo]:
    input_info = infer_same_as_input(node, context)
    return [input_info, ValueInfo(), ValueInfo(), input_info]


def _infer_embed_norm(node: ir.Node, context: ShapeContext) -> list[ValueInfo]:
    ids_shape, table = context.get_shape(require_operand(node, "ids")), require_operand(node, "word_table")
    hidden_info = ValueInfo(context.get_dtype(table), [*ids_shape, context.get_shape(table)[1]])
    return [hidden_info, ValueInfo(ir.DataType.INT32, ids_shape[:1]), hidden_info]


def _get_fused_norm_features(node: ir.Node) -> dict[Feature, object]:
    return {Feature.FP16_FUSED_NORM: require_operand(node, "gain").dtype == ir.DataType.FLOAT16}


LAYER_NORM = define_op(
    "LayerNormalization", "x gain shift", infer=infer_same_as_input, channel_factors=("gain", "shift")
)
RMS_NORM = define_op("RMSNormalization", "x gain", infer=infer_same_as_input, channel_factors=("gain",))
SIMPLIFIED_NORM = define_op(
    "SimplifiedLayerNormalization", "x gain", infer=infer_same_as_input, channel_factors=("gain",)
)
SKIP_LAYER_NORM = define_op(
    "ms.SkipLayerNormalization",
    "x skip gain shift bias",
    "output mean inverse_deviation sum",
    infer=_infer_skip_norm,
    features=_get_fused_norm_features,
    channel_factors=("gain", "shift"),
)
SKIP_RMS_NORM = define_op(
    "ms.SkipSimplifiedLayerNormalization",
    "x skip gain bias",
    "output mean inverse_deviation sum",
    infer=_infer_skip_norm,
    features=_get_fused_norm_features,
    channel_factors=("gain",),
)
EMBED_NORM = define_op(
    "ms.EmbedLayerNormalization",
    "ids segments word_table position_table segment_table gain shift mask positions",
    "output lengths sum",
    infer=_infer_embed_norm,
    features=_get_fused_norm_features,
    lookups={"ids": "word_table", "segments": "segment_table", "positions": "position_table"},
)
HEAD_NORM = define_op("ms.BranchwiseRMSNorm", "x gain", infer=infer_same_as_input)
NORM_OPS = (LAYER_NORM, SIMPLIFIED_NORM, RMS_NORM)
SKIP_NORM_OPS = (SKIP_LAYER_NORM, SKIP_RMS_NORM)

GELU = define_op("ms.Gelu", "x", infer=infer_same_as_input)
BIAS_GELU = define_op("ms.BiasGelu", "x bias", infer=infer_same_as_input)
FAST_GELU = define_op("ms.FastGelu", "x bias", infer=infer_same_as_input)
QUICK_GELU = define_op("ms.QuickGelu", "x", infer=infer_same_as_input)
ACTIVATION_OPS = (GELU, BIAS_GELU, FAST_GELU, QUICK_GELU)

ROTARY = define_op("ms.RotaryEmbedding", "x positions cos sin", infer=infer_same_as_input, lookups={"positions": "cos"})
STANDARD_ROTARY = define_op(
    "RotaryEmbedding", "x cos sin positions", infer=infer_same_as_input, lookups={"positions": "cos"}
)

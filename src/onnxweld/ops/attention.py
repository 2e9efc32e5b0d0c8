"""The attention kernels, and the neutral SDPA operator that represents attention until a kernel is selected."""

import onnx_ir as ir

from onnxweld.graph.nodes import get_attribute
from onnxweld.ops.definitions import define_op, get_operand, get_operands, require_operand
from onnxweld.ops.features import Feature
from onnxweld.ops.value_info import ShapeContext, ValueInfo, make_output_info

DEFAULT_MASK_FILL = -10000.0  # the default of mask_filter_value, which is added to masked logits
STANDARD_ATTENTION_OPSET = 23  # also introduces RotaryEmbedding and RMSNormalization
_CACHE_STATE = {"past_key": "present_key", "past_value": "present_value"}


def _infer_sdpa(node: ir.Node, context: ShapeContext) -> list[ValueInfo]:
    """Infer the outputs of SDPA. Its operands do not broadcast, so their dimensions must be equal."""
    sizes, inputs = context.shape_env, get_operands(node)
    batch, query_count, _ = context.get_shape(inputs["query"])
    key_count = context.get_shape(inputs["key"])[1]
    sizes.require_equal(context.get_shape(inputs["value"])[1], key_count)
    if get_attribute(node, "one_key_per_query"):
        sizes.require_equal(key_count, query_count)
    if "past_key" in inputs:
        key_count += context.get_shape(inputs["past_key"])[2]
    for name in ("key", "value", "key_mask", *_CACHE_STATE):
        if name in inputs:
            sizes.require_equal(context.get_shape(inputs[name])[0], batch)
    if "key_mask" in inputs:
        sizes.require_equal(context.get_shape(inputs["key_mask"])[1], key_count)
    if get_attribute(node, "bias_spans_keys"):
        sizes.require_equal(context.get_shape(inputs["attention_bias"])[3], key_count)
    heads, kv_heads, head_size, value_size = (
        get_attribute(node, x) for x in ("heads", "kv_heads", "head_size", "value_size")
    )
    for name, width in (("query", heads * head_size), ("key", kv_heads * head_size), ("value", kv_heads * value_size)):
        sizes.require_equal(context.get_shape(inputs[name])[2], width)
    presents = [make_output_info(node, context, [batch, kv_heads, key_count, size]) for size in (head_size, value_size)]
    return [make_output_info(node, context, [batch, query_count, heads * value_size]), *presents]


def _infer_standard_attention(node: ir.Node, context: ShapeContext) -> list[ValueInfo]:
    query, key, value = (context.get_shape(require_operand(node, name)) for name in ("query", "key", "value"))
    heads, kv_heads = (
        (get_attribute(node, "q_num_heads"), get_attribute(node, "kv_num_heads")) if len(key) == 3 else (1, key[1])
    )
    head_sizes = [
        context.shape_env.divide_exactly(shape[-1], kv_heads if len(key) == 3 else 1) for shape in (key, value)
    ]
    past = get_operand(node, "past_key")
    key_count = key[-2] + (0 if past is None else context.get_shape(past)[2])
    presents = [make_output_info(node, context, [query[0], kv_heads, key_count, size]) for size in head_sizes]
    return [make_output_info(node, context, [*query[:-1], heads * head_sizes[1]]), *presents]


def _infer_projecting_attention(node: ir.Node, context: ShapeContext) -> ValueInfo:
    width = get_attribute(
        node, "qkv_hidden_sizes", [context.get_static_size(require_operand(node, "weights"), 1) // 3]
    )[-1]
    dtype = context.get_dtype(get_operand(node, "weight_scales") or require_operand(node, "x"))
    return ValueInfo(dtype, [*context.get_shape(require_operand(node, "x"))[:2], width])


def _infer_multi_head_attention(node: ir.Node, context: ShapeContext) -> list[ValueInfo]:
    batch, length, width = context.get_shape(require_operand(node, "query"))[:3]
    heads = get_attribute(node, "num_heads")
    kv_heads, value = get_attribute(node, "kv_num_heads", heads), get_operand(node, "value")
    if value is None:
        value_size = context.shape_env.divide_exactly(width, heads + 2 * kv_heads)
    else:
        value_size = context.shape_env.divide_exactly(
            context.get_shape(value)[-1], kv_heads if context.get_rank(value) == 3 else 1
        )
    key_size = value_size if value is None else context.shape_env.divide_exactly(width, heads)
    dtype = context.get_value_info(get_operand(node, "past_key") or require_operand(node, "query")).dtype
    presents = [ValueInfo(dtype, [batch, kv_heads, None, size]) for size in (key_size, value_size)]
    return [make_output_info(node, context, [batch, length, heads * value_size]), *presents]


def _get_mask_features(node: ir.Node) -> dict[Feature, object]:
    mask, past = get_operand(node, "key_mask"), get_operand(node, "past") or get_operand(node, "past_key")
    return {
        Feature.KEY_MASK: mask,
        Feature.KEY_MASK_WITH_PAST: mask and past,
        Feature.CAUSAL: get_attribute(node, "unidirectional"),
    }


def _get_gqa_features(node: ir.Node) -> dict[Feature, object]:
    return {
        Feature.GQA_BIAS: get_operand(node, "attention_bias"),
        Feature.GQA_WINDOW: get_attribute(node, "local_window_size", -1) >= 0,
        Feature.GQA_SOFTCAP: get_attribute(node, "softcap"),
        Feature.GQA_SINK: get_operand(node, "head_sink"),
        Feature.INT8_CACHE: get_attribute(node, "kv_cache_bit_width"),
        Feature.WINDOWED_CACHE: get_attribute(node, "sliding_window_cache"),
        Feature.GQA_CHUNKS: get_operand(node, "query_seqlens"),
        Feature.GQA_CAUSAL_ATTRIBUTE: "causal" in node.attributes,
        Feature.GQA_NOT_CAUSAL: get_attribute(node, "causal") == 0,
        Feature.GQA_NO_CACHE: len(node.outputs) == 1,
    }


# Scaled dot-product attention, which no runtime implements. transforms/sdpa.py documents its operands and attributes.
SDPA = define_op(
    "onnxweld::SDPA",
    "query key value key_mask attention_bias past_key past_value right_padded_mask head_sink source_bias source_gate",
    "output present_key present_value",
    infer=_infer_sdpa,
    state=_CACHE_STATE,
)
STANDARD_ATTENTION = define_op(
    "Attention",
    "query key value attention_bias past_key past_value nonpad_kv_seqlen",
    "output present_key present_value scores",
    infer=_infer_standard_attention,
    state=_CACHE_STATE,
    features=lambda node: {
        Feature.STANDARD_SOFTCAP: get_attribute(node, "softcap"),
        Feature.STANDARD_PAST: get_operand(node, "past_key"),
    },
)
MHA = define_op(
    "ms.MultiHeadAttention",
    "query key value bias key_mask attention_bias past_key past_value past_sequence_length cache_indirection",
    "output present_key present_value scores",
    infer=_infer_multi_head_attention,
    state=_CACHE_STATE,
    features=_get_mask_features,
)
GQA = define_op(
    "ms.GroupQueryAttention",
    """query key value past_key past_value seqlens_k total_sequence_length cos sin positions attention_bias head_sink
    k_scale v_scale q_norm_weight k_norm_weight query_seqlens""",
    "output present_key present_value scores",
    infer=_infer_multi_head_attention,
    state=_CACHE_STATE,
    lookups={"positions": "cos"},
    features=_get_gqa_features,
)
PROJECTING_ATTENTION = define_op(
    "ms.Attention",
    "x weights bias key_mask past attention_bias past_sequence_length",
    "output present",
    infer=_infer_projecting_attention,
    state={"past": "present"},
    weights="weights",
    features=_get_mask_features,
)
QATTENTION = define_op(
    "ms.QAttention",
    "x weights bias x_scale weight_scales key_mask x_zero_point weight_zero_points past",
    "output present",
    infer=_infer_projecting_attention,
    state={"past": "present"},
    weights="weights",
    quantizes_activations=True,
    features=lambda node: _get_mask_features(node) | {Feature.QATTENTION_PAST: get_operand(node, "past")},
)
PACKED_MHA = define_op(
    "ms.PackedMultiHeadAttention",
    "query key value bias token_offset row_starts attention_bias",
    infer=lambda node, context: make_output_info(
        node, context, context.get_shape(get_operand(node, "value") or require_operand(node, "query"))
    ),
)

ATTENTION_KERNELS = frozenset({STANDARD_ATTENTION, MHA, GQA, PROJECTING_ATTENTION, QATTENTION})

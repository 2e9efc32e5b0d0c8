"""Operators with weights: matrix products, convolutions and table lookups, in floating point and quantized."""

import onnx_ir as ir

from onnxweld.algebra.dims import Dim
from onnxweld.graph.nodes import get_attribute, get_op_name
from onnxweld.ops.definitions import define_op, get_operand, require_operand
from onnxweld.ops.features import Feature
from onnxweld.ops.value_info import ShapeContext, ValueInfo, infer_same_as_input, make_output_info


def _infer_integer_matmul(node: ir.Node, context: ShapeContext) -> ValueInfo:
    dtype = ir.DataType.INT32 if get_op_name(node) == MATMUL_INTEGER else ir.DataType.FLOAT
    return ValueInfo(dtype, _infer_matmul_shape(node, context))


def _infer_matmul_shape(node: ir.Node, context: ShapeContext) -> list[Dim]:
    a, b = context.get_shape(require_operand(node, "x")), context.get_shape(require_operand(node, "weights"))
    context.shape_env.require_equal(a[-1], b[-2:][0])
    return [*context.shape_env.broadcast_shapes([a[:-2], b[:-2]]), *a[-2:-1], *b[1:][-1:]]


def _infer_gather(node: ir.Node, context: ShapeContext) -> ValueInfo:
    table, scales = require_operand(node, "table"), get_operand(node, "scales")
    shape = list(context.get_shape(table))
    axis = get_attribute(node, "axis", get_attribute(node, "gather_axis", 0)) % len(shape)
    if scales is not None and context.get_dtype(table) == ir.DataType.UINT8:
        shape[-1] *= 8 // get_attribute(node, "bits", 4)
    indices = context.get_shape(require_operand(node, "indices"))
    return ValueInfo(context.get_dtype(scales or table), [*shape[:axis], *indices, *shape[axis + 1 :]])


def _get_gather_features(node: ir.Node) -> dict[Feature, object]:
    table, scales = require_operand(node, "table"), require_operand(node, "scales")
    block_count = scales.shape[-1] if scales.shape else None
    is_packed = get_attribute(node, "bits", 4) == 4 and table.dtype in (None, ir.DataType.UINT8)
    return {
        Feature.GATHER_ODD_BLOCK_COUNT: get_operand(node, "zero_points")
        and is_packed
        and isinstance(block_count, int)
        and block_count % 2
    }


define_op(
    "MatMul",
    "x weights",
    infer=lambda node, context: make_output_info(node, context, _infer_matmul_shape(node, context)),
    weights="weights",
)
define_op("Gemm", "x weights bias", weights="weights")
define_op("Conv", "x weights bias", weights="weights")
define_op("ConvTranspose", "x weights bias")
define_op("Gather", "table indices", infer=_infer_gather, lookups={"indices": "table"})
define_op("GatherND", "table indices", lookups={"indices": "table"})
define_op("QuantizeLinear", "x scale zero_point", quantizes_activations=True)
define_op("DynamicQuantizeLinear", "x", "output scale zero_point", quantizes_activations=True)

INTEGER_CONV = define_op(
    "QLinearConv",
    "x x_scale x_zero_point weights weight_scales weight_zero_points scale zero_point bias",
    weights="weights",
    quantizes_activations=True,
)
INTEGER_ADD = define_op(
    "ms.QLinearAdd",
    "x x_scale x_zero_point other other_scale other_zero_point scale zero_point",
    infer=infer_same_as_input,
    quantizes_activations=True,
)
MATMUL_INTEGER = define_op(
    "MatMulInteger", "x weights x_zero_point weight_zero_points", infer=_infer_integer_matmul, weights="weights"
)
MATMUL_INTEGER_TO_FLOAT = define_op(
    "ms.MatMulIntegerToFloat",
    "x weights x_scale weight_scales x_zero_point weight_zero_points bias",
    infer=_infer_integer_matmul,
    weights="weights",
    channel_factors=("weight_scales", "bias"),
)
DYNAMIC_MATMUL = define_op(
    "ms.DynamicQuantizeMatMul",
    "x weights weight_scales weight_zero_points bias",
    infer=_infer_integer_matmul,
    weights="weights",
    channel_factors=("weight_scales", "bias"),
    quantizes_activations=True,
)
MATMUL_NBITS = define_op(
    "ms.MatMulNBits",
    "x weights weight_scales weight_zero_points group_indices bias",
    infer=lambda node, context: make_output_info(
        node, context, [*context.get_shape(require_operand(node, "x"))[:-1], get_attribute(node, "N")]
    ),
    weights="weights",
    channel_factors=("weight_scales", "bias"),
    quantizes_activations=True,
    features=lambda node: {
        Feature.NBITS_8: get_attribute(node, "bits") == 8,
        Feature.DEFAULT_ZERO_POINT: get_attribute(node, "bits") == 8 and not get_operand(node, "weight_zero_points"),
    },
)
QUANTIZED_GATHER = define_op(
    "ms.GatherBlockQuantized",
    "table indices scales zero_points",
    infer=_infer_gather,
    lookups={"indices": "table"},
    features=_get_gather_features,
)

"""The mixture-of-experts kernels. Weights have shape [experts, out_features, in_features]."""

from onnxweld.ops.definitions import define_op
from onnxweld.ops.value_info import infer_same_as_input

MOE = define_op("ms.MoE", "x router_logits first_weights first_bias last_weights last_bias", infer=infer_same_as_input)
QMOE = define_op(
    "ms.QMoE",
    """x router_logits first_weights first_scales first_bias last_weights last_scales last_bias third_weights
    third_scales third_bias first_zero_points last_zero_points""",
    infer=infer_same_as_input,
    quantizes_activations=True,
)

"""The capabilities and the cost model of each target."""

from onnxweld.config.specs import RewriteSpec
from onnxweld.targets.cost_model import FLOAT_MATMUL, CostModel, KernelConfig
from onnxweld.targets.resolve import resolve_target
from onnxweld.targets.tables import CAPTURABLE_OPS, FORMAT_LIMITS
from onnxweld.targets.target import Target, get_first_unsupported_opset, get_format_limits, get_min_runtime_version

CPU = resolve_target(RewriteSpec(), max(FORMAT_LIMITS))  # the default target, in the newest known release

__all__ = [
    "CAPTURABLE_OPS",
    "CPU",
    "FLOAT_MATMUL",
    "CostModel",
    "KernelConfig",
    "Target",
    "get_first_unsupported_opset",
    "get_format_limits",
    "get_min_runtime_version",
    "resolve_target",
]

"""A capability table, restricted to one ONNX Runtime release and a range of opsets."""

from dataclasses import dataclass

import onnx_ir as ir

from onnxweld.graph.nodes import CONTRIB_DOMAIN, F16, F32, get_op_name
from onnxweld.ops import EMBED_NORM, SKIP_NORM_OPS, Feature, get_used_features
from onnxweld.targets.cost_model import CPU_COST_MODEL, CostModel
from onnxweld.targets.tables import (
    CAPABILITY_TABLES,
    FORMAT_LIMITS,
    KERNEL_GAPS,
    MIN_RUNTIME_VERSION,
    Capabilities,
    Version,
)

NO_OPSET_LIMIT = 1000


@dataclass(frozen=True)
class Target:
    """The kernels, opsets, costs and lowering preferences of the runtime that a model is optimized for."""

    name: str
    capabilities: Capabilities
    runtime_version: Version
    opsets: range  # a model with another opset is converted to the nearest of these
    converts_to_fp16: bool = False  # the model is converted to fp16 after fusion
    skips_padding: bool = False
    cost_model: CostModel = CPU_COST_MODEL
    # Preferences that `--tune` varies. They affect latency only, never correctness.
    has_slow_skip_norm: bool = False
    flash_attention_threshold: int = (
        256  # unmasked attention over more tokens, or a dynamic count, uses the flash attention kernel
    )
    prefers_projecting_attention: bool = False  # use the Attention operator even where flash attention applies
    prefers_gqa: bool = False  # use GroupQueryAttention wherever it is valid

    @property
    def provider(self) -> str:
        return "cpu" if self.name == "onnx" else self.name

    @property
    def is_portable(self) -> bool:
        """Whether the model may run on any provider, like an export. On each it must be correct or raise an error."""
        return self.name == "cpu"

    def __str__(self) -> str:
        return f"{self.name} in ONNX Runtime {format_version(self.runtime_version)}"

    def supports_kernel(self, kernel: str, dtype: ir.DataType) -> bool:
        """Return whether `kernel` accepts `dtype`, either directly or after the model's conversion to fp16."""
        support = self.capabilities.get(kernel)
        if support is None or (
            dtype == F16 and kernel in (*SKIP_NORM_OPS, EMBED_NORM) and not self.has_capability(Feature.FP16_FUSED_NORM)
        ):
            return False
        return dtype in support.dtypes or (self.converts_to_fp16 and dtype == F32 and F16 in support.dtypes)

    def has_capability(self, feature: str) -> bool:
        return feature in self.capabilities

    def is_fast(self, feature: str) -> bool:
        """Return whether `feature` is supported without disabling its kernel's fast paths."""
        return self.has_capability(feature) and not self.capabilities[feature].is_slow

    def get_missing_features(self, node: ir.Node) -> list[str]:
        """Return the fused kernel and the kernel features that `node` uses and this target does not support."""
        return [name for name in _get_required_capabilities(node) if not self.has_capability(name)]


def _get_required_capabilities(node: ir.Node) -> list[str]:
    """Return the operator name and the features of `node`, or an empty list if no table lists the operator."""
    is_listed = any(get_op_name(node) in table for table in CAPABILITY_TABLES.values())
    return [get_op_name(node), *get_used_features(node)] if is_listed else []


def get_format_limits(runtime_version: Version) -> tuple[int, int]:
    """Return the highest opset and the highest IR version that `runtime_version` loads."""
    return FORMAT_LIMITS[max(version for version in FORMAT_LIMITS if version <= runtime_version)]


def get_first_unsupported_opset(op_type: str, runtime_version: Version) -> int:
    """Return the first opset in which `runtime_version` has no kernel for `op_type`, or `NO_OPSET_LIMIT`."""
    opsets = (opset for name, opset, fixed_in in KERNEL_GAPS if name == op_type and runtime_version < fixed_in)
    return min(opsets, default=NO_OPSET_LIMIT)


def get_min_runtime_version(model: ir.Model, target: Target, *, quantized: bool) -> str:
    """Return the oldest ONNX Runtime version that loads `model` and computes all its fused operators correctly."""
    table, opset = CAPABILITY_TABLES[target.name], model.opset_imports.get("", 0)
    loading_versions = (
        version
        for version, (max_opset, max_ir_version) in FORMAT_LIMITS.items()
        if opset <= max_opset and model.ir_version <= max_ir_version
    )
    versions = [
        next(loading_versions, target.runtime_version),
        min((support.min_runtime_version for support in table.values()), default=MIN_RUNTIME_VERSION),
    ]
    if quantized:  # earlier releases have MatMulNBits, but it may return NaN in fp16
        versions.append(table[Feature.NBITS_8].min_runtime_version)
    op_types = {node.op_type for node in model.graph.all_nodes() if not node.domain}
    versions += [
        min(fixed_in, target.runtime_version)
        for op_type, gap_opset, fixed_in in KERNEL_GAPS
        if op_type in op_types and gap_opset <= opset
    ]
    # A kernel that the target does not support falls back to the CPU.
    tables = (table, CAPABILITY_TABLES["cpu"], CAPABILITY_TABLES["onnx"])
    for node in model.graph.all_nodes():
        required_capabilities = _get_required_capabilities(node)
        for name in required_capabilities:
            versions += [capabilities[name].min_runtime_version for capabilities in tables if name in capabilities][:1]
        if node.domain == CONTRIB_DOMAIN and not required_capabilities:
            # The node comes from the input model, and its support in earlier releases is unknown.
            versions.append(target.runtime_version)
    return format_version(max(versions))


def format_version(version: Version) -> str:
    return f"{version[0]}.{version[1]}"

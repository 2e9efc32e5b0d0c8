"""Builds a `Target` from a `RewriteSpec`, and rejects unsupported combinations of settings."""

import re

from onnxweld.config.specs import RewriteSpec
from onnxweld.errors import OnnxweldError
from onnxweld.ops import DYNAMIC_MATMUL, GQA, STANDARD_ATTENTION_OPSET, Feature
from onnxweld.targets.tables import CAPABILITY_TABLES, FORMAT_LIMITS, MAX_OPSETS, MAX_RUNTIME_VERSIONS, Version
from onnxweld.targets.target import (
    NO_OPSET_LIMIT,
    Target,
    format_version,
    get_first_unsupported_opset,
    get_format_limits,
)

_MIN_OUTPUT_OPSET = 13


def resolve_target(spec: RewriteSpec, installed_version: Version) -> Target:
    """Return the target for `spec`, and raise `OnnxweldError` if it cannot support the other settings."""
    name, runtime_version = spec.target.name, _resolve_runtime_version(spec, installed_version)
    opsets = _resolve_opsets(spec, runtime_version)
    capabilities = {
        capability: support
        for capability, support in CAPABILITY_TABLES[name].items()
        if support.min_runtime_version <= runtime_version and support.min_opset <= opsets.start
    }
    target = Target(
        name,
        capabilities,
        runtime_version,
        opsets,
        converts_to_fp16=spec.precision.converts_to_fp16,
        # On a GPU, packing copies the count of unpadded tokens to the host, so it is opt-in.
        skips_padding=name == "cpu" or (name == "cuda" and spec.interface.skip_padding),
        # On 256 tokens of width 384, SkipLayerNormalization takes four times as long as Add and LayerNormalization.
        has_slow_skip_norm=name == "cpu",
        prefers_projecting_attention=name == "cuda",
    )
    if reason := _find_conflict(spec, target):
        raise OnnxweldError(reason)
    return target


def _resolve_runtime_version(spec: RewriteSpec, installed_version: Version) -> Version:
    """Return the requested version, capped at `installed_version`, which must be able to verify the result."""
    runtime_version = min(installed_version, MAX_RUNTIME_VERSIONS.get(spec.target.name, installed_version))
    if spec.target.runtime_version is not None:
        match = re.fullmatch(r"([0-9]{1,3})\.([0-9]{1,3})(\.[0-9]+)?", str(spec.target.runtime_version))
        if match is None or not isinstance(spec.target.runtime_version, str):
            raise OnnxweldError(f"--runtime-version must look like '1.23', not {spec.target.runtime_version!r}")
        runtime_version = min(runtime_version, (int(match[1]), int(match[2])))
    min_version = min(support.min_runtime_version for support in CAPABILITY_TABLES[spec.target.name].values())
    if runtime_version < min_version:
        raise OnnxweldError(
            f"--target {spec.target.name} needs ONNX Runtime {format_version(min_version)} or later, "
            f"not {format_version(runtime_version)}"
        )
    return runtime_version


def _resolve_opsets(spec: RewriteSpec, runtime_version: Version) -> range:
    """Return the opsets that the optimized model may use."""
    max_opset, limiting_setting = (
        get_format_limits(runtime_version)[0],
        f"ONNX Runtime {format_version(runtime_version)}",
    )
    if spec.target.name in MAX_OPSETS:
        max_opset, limiting_setting = MAX_OPSETS[spec.target.name], f"--target {spec.target.name}"
    unsupported_opset = (
        get_first_unsupported_opset("QuantizeLinear", runtime_version)
        if spec.precision.quantizes_weights
        else NO_OPSET_LIMIT
    )
    if unsupported_opset <= max_opset:
        max_opset, limiting_setting = (
            unsupported_opset - 1,
            f"--precision {spec.precision.weights} on {limiting_setting}",
        )
    if spec.target.opset is not None:
        if not _MIN_OUTPUT_OPSET <= spec.target.opset <= max_opset:
            raise OnnxweldError(
                f"--opset must be {_MIN_OUTPUT_OPSET} to {max_opset} for {limiting_setting}, not {spec.target.opset}"
            )
        return range(spec.target.opset, spec.target.opset + 1)
    min_opset = min(STANDARD_ATTENTION_OPSET, max_opset) if spec.target.name == "onnx" else 1
    is_unknown_release = runtime_version > max(FORMAT_LIMITS) and spec.target.name not in MAX_OPSETS
    return range(min_opset, unsupported_opset if is_unknown_release else max_opset + 1)


def _find_conflict(spec: RewriteSpec, target: Target) -> str | None:
    """Return an error message for the first setting of `spec` that `target` does not support, or None."""
    name = target.name
    if spec.precision.weights in ("int8", "int4", "auto") and not target.has_capability(Feature.NBITS_8):
        support = CAPABILITY_TABLES[name].get(Feature.NBITS_8)
        if support is None:
            return (
                f"--precision {spec.precision.weights} needs ONNX Runtime's own operators, "
                f"which --target {name} excludes"
            )
        return (
            f"--precision {spec.precision.weights} needs ONNX Runtime "
            f"{format_version(support.min_runtime_version)} or later"
        )
    if spec.precision.activations == "tensor" and not target.has_capability(DYNAMIC_MATMUL):
        return f"--activations tensor needs integer kernels, and --target {name} quantizes only the weights"
    if spec.interface.skip_padding and not target.skips_padding:
        return f"--skip-padding needs attention over packed tokens, which cpu and cuda have and {name} does not"
    if spec.target.genai and not target.has_capability(GQA):
        return f"--genai needs GroupQueryAttention, which --target {name} does not use"
    if spec.precision.cache == "int8" and not target.has_capability(Feature.INT8_CACHE):
        return f"--cache int8 needs --target cpu and ONNX Runtime 1.32 or later, not {target}"
    if spec.interface.speculate and spec.target.graph_capture:
        return "--speculate varies the token count per step, which --graph-capture requires to be static"
    if spec.target.graph_capture and name != "webgpu":
        return "--graph-capture needs --target webgpu"
    if spec.target.graph_capture and spec.interface.padding != "right":
        return "--graph-capture needs --padding right, since it computes sequence lengths from a fixed-width mask"
    return None

"""The variants that `--fast` tries, fastest first."""

from collections.abc import Collection
from dataclasses import replace

from onnxweld.analysis.signature import Memory, State
from onnxweld.config.specs import PrecisionSpec, RewriteSpec
from onnxweld.errors import OnnxweldError
from onnxweld.evaluate.bench.workload import parse_shape
from onnxweld.execute.partitions import exceeds_host_memory
from onnxweld.io.save import compute_model_size
from onnxweld.ops import Feature
from onnxweld.pipeline.component import PreparedComponent
from onnxweld.pipeline.specs import VariantSpec
from onnxweld.runtime.installation import get_runtime_version
from onnxweld.targets import resolve_target

# Hidden states are not pooled and padding stays free, since sentence-transformers and Optimum need that.
AUTOMATIC_SETTINGS = frozenset({"skip_padding", "last_logits", "dims"})
_LONG_CONTEXT_TOKENS = 1500  # from here, an int8 cache gains more in steps than it costs a prompt
_MAX_SMALL_MODEL_BYTES = 2e9  # in a larger model the cache matters less, and measuring it step by step takes long
_MAX_CACHE_ERROR = 1 / 3  # of the budget


def select_fast_precision(spec: RewriteSpec) -> PrecisionSpec:
    """Return the fastest precision that the target of `spec` supports."""
    precision = replace(spec.precision, weights="int8" if spec.target.name == "cpu" else "fp16")
    try:
        resolve_target(replace(spec, precision=precision), get_runtime_version())
    except OnnxweldError:  # an older runtime
        return spec.precision
    return spec.precision if spec.target.name == "onnx" else precision


def list_fast_variants(
    component: PreparedComponent, requested: VariantSpec, user_options: Collection[str], shapes: Collection[str]
) -> list[VariantSpec]:
    """Return the variants of `component` that end in `requested`, and leave the options `user_options` as they are."""
    requested = replace(requested, measures_pooled_output=True)
    variants, precision = [requested], component.rewriter.spec.precision
    if precision != requested.precision:
        variants.insert(0, replace(requested, precision=precision, is_optional=True))
    if "cache" not in user_options and _gains_from_int8_cache(component, shapes):
        cached = replace(variants[0], precision=replace(precision, cache="int8"), max_cache_error=_MAX_CACHE_ERROR)
        variants.insert(0, cached)
    return variants


def _gains_from_int8_cache(component: PreparedComponent, shapes: Collection[str]) -> bool:
    """Return whether to try an int8 cache, which ties on a short context and wins on a long one."""
    spec, model, signature = component.rewriter.spec, component.reference.entry, component.reference.signature
    lengths = [case.past + case.tokens for case in map(parse_shape, shapes)]
    return (
        (max(lengths) >= _LONG_CONTEXT_TOKENS if lengths else compute_model_size(model) <= _MAX_SMALL_MODEL_BYTES)
        and spec.target.genai
        and spec.precision.weights == "int8"
        and bool(signature.carried)
        and not any(isinstance(role, State | Memory) for role in signature.inputs.values())
        and not (spec.interface.speculate or exceeds_host_memory(model))
        and component.rewriter.target.has_capability(Feature.INT8_CACHE)
    )

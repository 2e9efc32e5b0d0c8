"""The specs of the pipeline's two steps."""

from collections.abc import Collection
from dataclasses import dataclass, field

from onnxweld.config.options import Options
from onnxweld.config.specs import PrecisionSpec, RewriteSpec, SampleSpec
from onnxweld.errors import OnnxweldError
from onnxweld.evaluate.bench.workload import parse_shape
from onnxweld.runtime.installation import get_runtime_version
from onnxweld.targets import resolve_target
from onnxweld.transforms.schedule.phases import list_rule_names


@dataclass(frozen=True, kw_only=True)
class PrepareSpec:
    """The settings that all variants of a model share.

    A recognized graph has no kernels, so it is verified through its floating-point lowering for `rewrite.precision`.
    That precision affects nothing else, and a variant of it is built without another check.
    """

    rewrite: RewriteSpec = field(default_factory=RewriteSpec)
    samples: SampleSpec = field(default_factory=SampleSpec)
    shapes: tuple[str, ...] = ()
    verify: bool = True
    tune: bool = False
    profile: bool = False
    reads_every_sample: bool = False  # otherwise a very large set is subsampled
    automatic_settings: Collection[str] = ()  # the fields of `InterfaceSpec` to set where the declared task allows it


@dataclass(frozen=True, kw_only=True)
class VariantSpec:
    """A precision and its budget, and the conditions under which `--fast` accepts it."""

    precision: PrecisionSpec = field(default_factory=PrecisionSpec)
    max_error: float | None = None
    max_changed: float | None = None
    measures_pooled_output: bool = False  # hidden states are measured after the pooling that the model declares
    is_optional: bool = False  # it is rejected unless real samples measure it and it is faster than fp32
    max_cache_error: float | None = None  # the fraction of the budget that the int8 cache may use by itself


def make_prepare_spec(options: Options) -> PrepareSpec:
    """Return the spec of `options`, and raise for those that cannot work on any model."""
    if unknown := sorted(set(options.disable) - set(list_rule_names())):
        raise OnnxweldError(f"there is no rule {unknown[0]!r}; the rules are {', '.join(list_rule_names())}")
    for shape in options.shapes:
        parse_shape(shape)
    resolve_target(options.rewrite_spec, get_runtime_version())
    return PrepareSpec(
        rewrite=options.rewrite_spec,
        samples=options.sample_spec,
        shapes=tuple(options.shapes),
        verify=options.verify,
        tune=options.tune,
        reads_every_sample=options.max_changed is not None,
    )

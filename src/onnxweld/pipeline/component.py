"""Narrows, recognizes and verifies one component."""

from dataclasses import dataclass, field, replace
from functools import partial

from onnxweld.config.specs import PrecisionSpec, RewriteSpec
from onnxweld.errors import OnnxweldError
from onnxweld.evaluate.bench.workload import make_workloads
from onnxweld.evaluate.verify.regions import RegionChecker
from onnxweld.evaluate.verify.verifier import Verification, Verifier
from onnxweld.graph.nodes import F32
from onnxweld.inputs.samples import Samples
from onnxweld.io.metadata import is_right_padded
from onnxweld.ops import GQA
from onnxweld.pipeline.narrowing import check_narrowed_values, narrow_values, require_skipped_padding
from onnxweld.pipeline.specs import PrepareSpec
from onnxweld.pipeline.tuning import tune_rewriter
from onnxweld.progress import Stage, report_stage
from onnxweld.report.records import Trial
from onnxweld.runtime.installation import get_provider_error
from onnxweld.tasks.single_model import SingleModelTask
from onnxweld.tasks.task import Task
from onnxweld.transforms.schedule.rewriter import Rewriter, RewriteResult, Snapshot


@dataclass(frozen=True)
class Lowering:
    """The floating-point model from which the variants of one precision are built, and its verification."""

    result: RewriteResult
    verification: Verification


@dataclass(frozen=True)
class PreparedComponent:
    reference: Task  # of this component alone: the original with its narrowed interface
    samples: Samples | None  # the user's, as this component receives them
    rewriter: Rewriter
    verifier: Verifier | None
    provider: str  # the target's, or else the CPU
    tuning: tuple[Trial, ...] = ()
    hints: tuple[str, ...] = ()
    idle_options: tuple[str, ...] = ()
    _lowerings: dict[PrecisionSpec, Lowering] = field(default_factory=dict)

    @property
    def recognized(self) -> Snapshot | None:
        """The graph that all variants start from, with each attention as an SDPA node."""
        return next((lowering.result.recognized for lowering in self._lowerings.values()), None)

    def resolve_precision(self, precision: PrecisionSpec) -> PrecisionSpec:
        """Return `precision`, in fp16 where GenAI needs GroupQueryAttention and the target has that in fp16 alone."""
        has_fp32_inputs = any(value.dtype == F32 for value in self.reference.entry.graph.inputs)
        if (
            not self.rewriter.spec.target.genai
            or F32 in self.rewriter.target.capabilities[GQA].dtypes
            or not has_fp32_inputs
        ):
            return precision
        return replace(precision, weights=precision.weights if precision.quantizes_weights else "fp16", fp16_io=True)

    def get_lowering(self, precision: PrecisionSpec) -> Lowering:
        """Return the lowering for `precision`. A new one is checked against the outputs recorded for the first."""
        # The rules are the same for every integer format.
        key = replace(precision, weights="int8", cache="float") if precision.quantizes_weights else precision
        if key not in self._lowerings:
            self._lowerings[key] = self._lower(self.rewriter.with_precision(precision))
        return self._lowerings[key]

    def _lower(self, rewriter: Rewriter) -> Lowering:
        report_stage(Stage.REWRITE)
        original, recognized, precision = self.reference.entry, self.recognized, rewriter.spec.precision
        lowers = bool(self.verifier) or precision.converts_to_fp16 or not precision.quantizes_weights
        result = rewriter.resume(recognized, lowers=lowers) if recognized else rewriter.rewrite(original, lowers=lowers)
        if self.verifier is None:
            return Lowering(result, Verification("skipped"))
        report_stage(Stage.VERIFY)
        result, verification = self.verifier.verify(result, partial(rewriter.rewrite, original))
        notes = list(verification.notes)
        if verification.status != "passed":
            report_stage(Stage.VERIFY_REGIONS)
            checker = RegionChecker(self.provider, self.verifier.right_padding, checks_all=True)
            result = replace(rewriter, check_patch=checker, only_checked=True).rewrite(original)
            if result.unchecked_sites:
                notes.append(f"{len(result.unchecked_sites)} rewrites that could not be run in isolation were left out")
        if self.provider != rewriter.target.provider:
            notes.append(
                f"not run on the target, so the CPU ran the same graph: {get_provider_error(rewriter.target.provider)}"
            )
        return Lowering(result, replace(verification, notes=tuple(notes), rewrites_checked=result.verified_patch_count))


def prepare_component(
    original: Task, rewrite_spec: RewriteSpec, samples: Samples | None, spec: PrepareSpec
) -> PreparedComponent:
    """Prepare the one model of `original`. Raise `NarrowingError` or `NoPaddingToSkipError` if narrowing fails."""
    report_stage(Stage.REWRITE)
    rewriter, reference = Rewriter(rewrite_spec), original
    if (narrowed := narrow_values(original.entry, rewrite_spec, rewriter.target)) is not original.entry:
        reference = SingleModelTask(original.entry_name, narrowed, original.assets)
    provider_error = get_provider_error(rewriter.target.provider) if spec.verify else None
    provider = rewriter.target.provider if spec.verify and not provider_error else "cpu"
    trials, verifier = tuple[Trial, ...](), None
    if spec.tune:
        if provider_error:
            raise OnnxweldError(f"--tune times the model on the target, and {provider_error}")
        workloads = make_workloads(reference.synthesizer, spec.shapes, samples)
        rewriter, trials = tune_rewriter(rewriter, narrowed, workloads, provider)
    if spec.verify:
        right_padding = rewrite_spec.interface.padding == "right" or is_right_padded(narrowed)
        rewriter = replace(rewriter, check_patch=RegionChecker(provider, right_padding))
        verifier = Verifier(narrowed, reference.synthesizer, samples, provider, right_padding)
    component = PreparedComponent(reference, samples, rewriter, verifier, provider, trials)
    lowering = component.get_lowering(component.resolve_precision(rewrite_spec.precision))
    require_skipped_padding(lowering.result)
    if lowering.verification.status == "passed":
        check_narrowed_values(original, rewrite_spec.interface, lowering.result.builder.model, provider)
    return component

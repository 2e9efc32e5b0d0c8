"""The second step of the pipeline: from a prepared model to the finished models of one variant."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxweld.analysis.signature import Features, Memory
from onnxweld.config.specs import BudgetSpec, PrecisionSpec
from onnxweld.errors import OnnxweldError
from onnxweld.evaluate.budget import Budget
from onnxweld.evaluate.verify.equality import find_structural_error
from onnxweld.execute.partitions import exceeds_host_memory
from onnxweld.inputs.samples import Samples
from onnxweld.io.metadata import record_budget
from onnxweld.io.save import compute_model_size
from onnxweld.pipeline.component import PreparedComponent
from onnxweld.pipeline.finish import BuiltComponent, check_end_to_end, finish_component
from onnxweld.pipeline.prepare import PreparedModel, PreparedTask
from onnxweld.pipeline.specs import VariantSpec
from onnxweld.progress import Stage, report_stage
from onnxweld.quantize.context import QuantContext
from onnxweld.quantize.fastest import select_fastest_model
from onnxweld.quantize.quantizer import Quantizer
from onnxweld.report.records import Report
from onnxweld.runtime.session import fits_in_memory

type VariantLister = Callable[[PreparedComponent], Sequence[VariantSpec]]


@dataclass(frozen=True)
class BuildResult:
    """The finished model and the report of each component, by name."""

    models: Mapping[str, ir.Model]
    reports: Mapping[str, Report]


def build_variant(prepared: PreparedModel, spec: VariantSpec) -> BuildResult:
    """Build every component of `prepared` in the precision of `spec`. Raise if one misses its budget."""
    return select_variants(prepared, lambda component: [spec])


def select_variants(prepared: PreparedModel, list_variants: VariantLister) -> BuildResult:
    """Build each component as the first of its `list_variants` that is accepted. Raise if none is."""
    models, reports = dict[str, ir.Model](), dict[str, Report]()
    for task in prepared.tasks:
        finished: dict[str, ir.Model] = {}
        for name, component in task.components.items():
            built = _ComponentBuilder(prepared, task, name, finished).select(list_variants(component))
            finished[name], report = finish_component(prepared, name, component, built)
            reports[name] = check_end_to_end(task, name, finished, report)
        models |= finished
    return BuildResult(models, reports)


@dataclass(frozen=True)
class _ComponentBuilder:
    """Builds the component `name`, measured together with those that are `finished`."""

    prepared: PreparedModel
    task: PreparedTask
    name: str
    finished: Mapping[str, ir.Model]

    @property
    def component(self) -> PreparedComponent:
        return self.task.components[self.name]

    def select(self, specs: Sequence[VariantSpec]) -> BuiltComponent:
        hints, rejection = list[str](), ""
        for spec, fallback in zip(specs, [*specs[1:], None], strict=True):
            if not isinstance(result := self._build(spec), str):
                return replace(result, hints=tuple(hints))
            rejection = result
            if fallback:
                flags = sorted({*spec.precision.get_flags()} - {*fallback.precision.get_flags()})
                hints.append(f"--fast did without {' '.join(flags)}: {rejection}")
        raise OnnxweldError(rejection)

    def _build(self, spec: VariantSpec) -> BuiltComponent | str:
        """Return the component in the precision of `spec`, or the reason why that is rejected."""
        precision = self.component.resolve_precision(spec.precision)
        if not precision.is_lossy:
            lowering = self.component.get_lowering(precision)
            return BuiltComponent(precision, lowering.result, lowering.verification)
        samples = self.task.samples if self.prepared.spec.verify else self.task.user_samples
        if rejection := samples and self._reject_random_samples(samples, spec, precision):
            return rejection
        lowering = self.component.get_lowering(precision)
        report_stage(Stage.QUANTIZE)
        budget = self._make_budget(spec, precision, samples)
        quantizer = Quantizer(
            self._make_context(precision, samples), samples, budget, checks_all_samples=bool(self.task.user_samples)
        )
        # Promoting layers cannot reduce the error of the cache, and would only add latency.
        if spec.max_cache_error and (cache_error := quantizer.measure_cache_error()) > spec.max_cache_error:
            return f"the cache alone uses {cache_error:.0%} of the budget"
        quantized = quantizer.quantize()
        model = quantized.driver.builder.model
        rejection = quantized.budget_violation or self._reject_structural_error(model, precision)
        if rejection or (spec.is_optional and (rejection := self._reject_slower_variant(quantizer, model, precision))):
            return rejection
        record_budget(model, budget.spec, budget.output_kinds)
        has_text = bool(samples and samples.is_text)
        return BuiltComponent(precision, quantized.driver, lowering.verification, quantized.summary, has_text)

    def _make_budget(self, spec: VariantSpec, precision: PrecisionSpec, samples: Samples | None) -> Budget:
        declaration, interface = self.task.declaration, self.component.rewriter.spec.interface
        pool = declaration.pool if spec.measures_pooled_output and not interface.pool else None
        return Budget(
            BudgetSpec(level=precision.budget_level, max_error=spec.max_error, max_changed=spec.max_changed, pool=pool),
            declaration.classify_outputs(),
            skips_zero_logits=interface.speculate,
            counts_answers=not (samples and samples.is_synthetic),
        )

    def _make_context(self, precision: PrecisionSpec, samples: Samples | None) -> QuantContext:
        component, lowering = self.component, self.component.get_lowering(precision)
        reference = self.task.declaration.task.with_samples(samples).with_component_under_test(self.name)
        # The verified model gives the original's outputs, and skips the work that narrowing makes unnecessary.
        if len(reference.models) == 1 and lowering.verification.status == "passed":
            reference = reference.with_candidate(lowering.result.builder.model)
        is_lowered = precision.converts_to_fp16 or not precision.quantizes_weights
        return QuantContext(
            lowering.result.get_lowered_snapshot() if is_lowered else lowering.result.get_specialized_snapshot(),
            component.reference.signature,
            reference,
            reference.with_models(self.finished),
            precision,
            tune=self.prepared.spec.tune,
            provider=component.provider,
            takes_batches=bool(component.verifier and component.verifier.ran_batches),
        )

    def _reject_random_samples(self, samples: Samples, spec: VariantSpec, precision: PrecisionSpec) -> str | None:
        """Reject noise for an optional variant, and for float inputs, whose real range it does not have."""
        if not samples.is_random:
            return None
        signature = self.task.declaration.task.signature
        if float_inputs := [*signature.get_inputs_by_role(Features), *signature.get_inputs_by_role(Memory)]:
            return (
                f"{' '.join(precision.get_flags())} cannot be measured on {samples.origin}, since the range of input "
                f"{float_inputs[0]!r} is unknown: give --samples, or --no-verify to measure nothing"
            )
        if spec.is_optional:
            return "the model has no tokenizer or processor to make samples with; give --samples"
        return None

    def _reject_structural_error(self, model: ir.Model, precision: PrecisionSpec) -> str | None:
        """Run the check that `compare` makes beside the budget, if the user gave samples for both."""
        verifier = self.component.verifier
        if not (verifier and verifier.reference and self.task.user_samples) or len(self.task.components) > 1:
            return None
        is_runnable = not precision.fp16_io and not exceeds_host_memory(verifier.original)
        if not is_runnable or not (error := find_structural_error(verifier.reference, model)):
            return None
        return (
            f"{' '.join(precision.get_flags())} changes output {error.output!r} by {error.error:.1e} on "
            f"{error.inputs}, which is far more than on a single row"
        )

    def _reject_slower_variant(self, quantizer: Quantizer, model: ir.Model, precision: PrecisionSpec) -> str | None:
        context, baseline = quantizer.context, self.component.get_lowering(precision).result.builder.model
        can_time = context.provider == context.target.provider and not precision.fp16_io
        if not can_time or not fits_in_memory(compute_model_size(baseline) + compute_model_size(model)):
            return None
        is_faster = select_fastest_model(context, [baseline, model], quantizer.timing_feeds) == 1
        return None if is_faster else f"within the budget, it is no faster than fp32 on {context.provider}"

"""Converts a floating-point graph to the requested precision."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from onnxweld.config.specs import PrecisionSpec
from onnxweld.errors import OnnxweldError
from onnxweld.evaluate.budget import Answers, Budget, BudgetCheck
from onnxweld.graph.nodes import F16, F32, Feed
from onnxweld.inputs.samples import Samples
from onnxweld.quantize import float16
from onnxweld.quantize.cache import Scales, calibrate_cache, quantize_cache
from onnxweld.quantize.calibration import Candidates, calibrate_layers
from onnxweld.quantize.context import QuantContext
from onnxweld.quantize.fastest import select_fastest_model
from onnxweld.quantize.labels import build_layer_labels
from onnxweld.quantize.mixed_precision import get_initial_plan
from onnxweld.quantize.plan import Plan, apply_plan
from onnxweld.quantize.records import Quantization, summarize_outcome
from onnxweld.quantize.sample_split import SampleSplit, split_samples, truncate_feed
from onnxweld.quantize.schemes import PER_BLOCK, PER_TOKEN, UNCHANGED, build_fallback_chains
from onnxweld.quantize.validation import Outcome, Validator
from onnxweld.rewrite.driver import Driver


@dataclass(frozen=True)
class QuantizedModel:
    driver: Driver  # it holds the finished model
    summary: Quantization
    budget_violation: str | None  # why the model is outside its budget


@dataclass
class Quantizer:
    """Quantizes the graph of `context` within `budget`. Without `samples`, it runs nothing."""

    context: QuantContext
    samples: Samples | None
    budget: Budget
    checks_all_samples: bool = False
    _cache_scales: Scales = field(default_factory=dict)

    def __post_init__(self) -> None:
        context, precision = self.context, self.context.precision
        if precision.quantizes_weights and not any(
            context.target.supports_kernel(scheme.kernel, dtype)
            for scheme in (PER_TOKEN, PER_BLOCK)
            for dtype in (F32, F16)
        ):
            raise OnnxweldError(f"the {context.target.name} target has no kernels for --precision {precision.weights}")
        self._split = split_samples(self.samples, context) if self.samples else SampleSplit()
        if precision.cache == "int8":
            self._cache_scales = calibrate_cache(context, self._split.calibration)
            self.context = replace(
                context, task=context.task.with_int8_cache(), reference=context.reference.with_int8_cache()
            )
        self._validator = self.samples and Validator(
            self.context, self.samples, self._split, self.budget, checks_all_samples=self.checks_all_samples
        )

    @property
    def timing_feeds(self) -> list[Feed]:
        return [truncate_feed(sample.feed, self.context) for sample in (*self._split.search, *self._split.test)]

    def measure_cache_error(self) -> float:
        """Return the fraction of the budget that the int8 cache uses with unquantized weights."""
        assert self._validator
        driver = self._finish(self.context, self.context.model.clone())
        return self._validator.measure(self.context, driver).worst.budget_used

    def quantize(self) -> QuantizedModel:
        context, precision = self.context, self.context.precision
        if precision.converts_to_fp16:
            outcome = self._convert_to_fp16(context)
            if precision.quantizes_weights:
                context = replace(context, snapshot=replace(context.snapshot, model=outcome.driver.builder.model))
        if precision.quantizes_weights:
            outcome = self._quantize_weights(context)
        elif not precision.converts_to_fp16:
            outcome = self._select_plan(context, {}, {}, lambda plan: context.model.clone())
        driver, name = outcome.driver, "int8 cache" if precision.weights == "fp32" else precision.weights
        if precision.fp16_io:
            driver = context.snapshot.finish(float16.convert_io_to_fp16(driver.builder, context.signature))
        origin = self.samples.origin if self.samples else ""
        summary = summarize_outcome(name, outcome, origin, len(self._split.test), build_layer_labels(context))
        summary = replace(summary, is_held_out=bool(self._split.search))
        return QuantizedModel(
            driver, summary, self._describe_violation(name, outcome.violation) if outcome.violation else None
        )

    def _quantize_weights(self, context: QuantContext) -> Outcome:
        def select_plan(candidates: Candidates, initial_plan: Plan) -> Outcome:
            return self._select_plan(
                context, candidates, initial_plan, lambda plan: apply_plan(context.create_builder(), candidates, plan)
            )

        chains = build_fallback_chains(context.precision, tune=context.tune)
        candidates_by_chain = calibrate_layers(
            context, chains if self._validator else chains[:1], self._split.calibration
        )
        outcomes = [select_plan(candidates, get_initial_plan(candidates)) for candidates in candidates_by_chain]
        if len(outcomes) == 1:
            return outcomes[0]
        if context.precision.weights == "auto":
            outcomes.append(select_plan(candidates_by_chain[0], dict.fromkeys(context.groups, UNCHANGED)))
        accepted = [outcome for outcome in outcomes if not outcome.violation] or outcomes[-1:]
        return accepted[select_fastest_model(context, [x.driver.builder.model for x in accepted], self.timing_feeds)]

    def _convert_to_fp16(self, context: QuantContext) -> Outcome:
        feeds: Sequence[Feed] = [*self._split.calibration, *self.timing_feeds]
        convertible = float16.find_convertible_nodes(
            context.create_builder(), float16.find_out_of_range_values(context, feeds)
        )
        convertible -= {str(node.outputs[0].name) for node in context.exact_nodes}
        nodes_by_group = {
            group: {str(reader.node.outputs[0].name) for layer in group for reader in context.layers[layer]}
            for group in context.groups
        }

        def build_model(plan: Plan) -> ir.Model:
            unchanged = (nodes_by_group[group] for group, scheme in plan.items() if not scheme.is_quantized)
            return float16.convert_to_fp16(context.create_builder(), convertible.difference(*unchanged))

        [candidates] = calibrate_layers(context, build_fallback_chains(PrecisionSpec(weights="fp16"), tune=False), [])
        overflowing = {group: UNCHANGED for group, nodes in nodes_by_group.items() if not nodes <= convertible}
        return self._select_plan(context, candidates, get_initial_plan(candidates) | overflowing, build_model)

    def _select_plan(
        self, context: QuantContext, candidates: Candidates, plan: Plan, build_model: Callable[[Plan], ir.Model]
    ) -> Outcome:
        if not self._validator:
            return Outcome(self._finish(context, build_model(plan)), candidates, plan)
        return self._validator.search(context, candidates, plan, lambda x: self._finish(context, build_model(x)))

    def _finish(self, context: QuantContext, model: ir.Model) -> Driver:
        driver = context.snapshot.finish(model)
        if self._cache_scales:
            quantize_cache(driver.builder, self._cache_scales)
        return driver

    def _describe_violation(self, name: str, violation: BudgetCheck | Answers) -> str:
        assert self.samples
        origin = self.samples.origin
        if isinstance(violation, Answers):
            return (
                f"{name} cannot meet the budget of {violation.budget:.1%} changed answers: {violation.changed} of "
                f"{violation.total} change on {origin}; raise --max-changed, or choose a higher precision"
            )
        inputs = f"{violation.kind} from {origin}" if violation.kind else origin
        return (
            f"{name} cannot meet the budget of {violation.budget:g} for {violation.metric} on output "
            f"{violation.output!r}: the least reached on {inputs} is {violation.error:.3g}; "
            "raise --max-error, or choose a higher precision"
        )

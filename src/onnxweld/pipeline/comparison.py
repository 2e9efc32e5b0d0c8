"""Compares two bundles, of which the second may have been narrowed or quantized on purpose."""

from dataclasses import dataclass, replace

from onnxweld.assets.model_assets import ModelAssets
from onnxweld.assets.pooling import resolve_pooling
from onnxweld.config.specs import RewriteSpec, SampleSpec
from onnxweld.errors import OnnxweldError
from onnxweld.evaluate.budget import Budget
from onnxweld.evaluate.results.records import TaskResults
from onnxweld.evaluate.results.task_results import compare_results
from onnxweld.evaluate.verify.equality import Divergence, ModelPair, OutputError, measure_task_errors
from onnxweld.inputs.builtin import load_builtin_samples
from onnxweld.inputs.sample_files import load_samples
from onnxweld.inputs.samples import Samples
from onnxweld.inputs.synthetic import make_synthetic_samples
from onnxweld.io.metadata import StoredSettings, get_narrowing_flags, is_right_padded, read_settings
from onnxweld.ops import get_definition
from onnxweld.pipeline.narrowing import narrow_signature, narrow_values
from onnxweld.targets import CPU
from onnxweld.tasks.declaration import Declaration, OutputKind, get_task_name
from onnxweld.tasks.single_model import SingleModelTask
from onnxweld.tasks.task import Task


@dataclass(frozen=True)
class Comparison:
    equal: bool
    tolerance: float  # of the output that comes nearest to its own
    outputs: tuple[OutputError, ...]
    parting: Divergence | None
    samples: int  # how many samples both were run on or, without any, how many synthetic inputs
    results: TaskResults | None = None  # in the terms of the task, on samples
    is_lossy: bool = False  # the second model is held to a budget, and not to the tolerance
    narrowing: tuple[str, ...] = ()  # the flags of the second model that were applied to the first
    structural_error: OutputError | None = None  # of a lossy model, on batches, padding, long inputs or decode steps

    @property
    def passed(self) -> bool:
        if self.results is None:
            return self.equal
        return self.results.within_budget and (self.equal or (self.is_lossy and not self.structural_error))


@dataclass(frozen=True, kw_only=True)
class CompareSpec:
    samples: SampleSpec
    tolerance: float | None = None
    max_error: float | None = None
    max_changed: float | None = None


def compare_tasks(original: Task, candidate: Task, spec: CompareSpec) -> Comparison:
    settings = _read_task_settings(candidate)
    reference, narrowing = _narrow_like(original, candidate)
    is_quantized = settings.precision.is_lossy or any(
        get_definition(node).quantizes_activations
        for model in candidate.models.values()
        for node in model.graph.all_nodes()
    )
    has_limits = spec.max_error is not None or spec.max_changed is not None
    is_lossy = spec.tolerance is None and (has_limits or is_quantized)
    samples = _load_samples(reference, spec, has_limits=has_limits, has_budget=is_lossy and bool(settings.output_kinds))
    if settings.precision.cache == "int8":
        reference = reference.with_int8_cache()
    reference = reference.with_samples(samples, to_completion=True)
    candidate = candidate.align_with(reference)
    structural_error = divergence = None
    if reference.is_autoregressive:
        inputs = samples or make_synthetic_samples(reference.synthesizer)
        errors, count = measure_task_errors(reference, candidate, inputs, spec.tolerance), len(inputs.feeds)
    else:
        pair = ModelPair(reference, candidate.entry, samples, spec.tolerance)
        if samples and is_lossy:
            errors, structural_error = pair.measure_lossy_errors(is_quantized=is_quantized)
        else:
            errors = pair.measure_errors(samples)
            divergence = pair.find_divergence()
        count = len(samples.feeds) if samples else pair.scenario_count
    results = (
        compare_results(reference, candidate, samples, _make_budget(reference, settings, spec, samples))
        if samples
        else None
    )
    worst = max(errors, key=lambda error: error.tolerance_used)
    is_equal = worst.tolerance_used <= 1
    return Comparison(
        is_equal, worst.tolerance, tuple(errors), divergence, count, results, is_lossy, narrowing, structural_error
    )


def select_assets(first: ModelAssets, *others: ModelAssets) -> ModelAssets:
    """Return the first assets that have a config.json, with which the samples of all models are prepared."""
    return next((assets for assets in (first, *others) if assets.has_file("config.json")), first)


def _read_task_settings(task: Task) -> StoredSettings:
    """Return the settings of the last lossy component, since each is measured together with those before it."""
    settings = [read_settings(model) for model in task.models.values()]
    return next((x for x in reversed(settings) if x.precision.is_lossy), settings[0])


def _narrow_like(original: Task, candidate: Task) -> tuple[Task, tuple[str, ...]]:
    """Return `original` with the interface that `candidate` was narrowed to, and the flags which that took."""
    if len(original.models) > 1 or len(candidate.models) > 1:
        return original, ()
    interface = read_settings(candidate.entry, ignored_flags=get_narrowing_flags(original.entry)).interface
    interface = replace(interface, padding="right" if is_right_padded(candidate.entry) else "any")
    if not interface.get_flags():
        return original, ()
    spec = RewriteSpec(interface=resolve_pooling(interface, original.assets))
    model = narrow_values(narrow_signature(original.entry, interface), spec, CPU)
    return SingleModelTask(original.entry_name, model, original.assets), tuple(interface.get_flags())


def _load_samples(task: Task, spec: CompareSpec, *, has_limits: bool, has_budget: bool) -> Samples | None:
    """Return the user's samples or, for a model that stores its budget, the built-in ones that it was measured on."""
    if spec.samples.path:
        return load_samples(spec.samples, task.entry, task.synthesizer.signature, task.assets, load_all=True)
    if has_limits:
        raise OnnxweldError("--max-error and --max-changed need --samples, on which the results are compared")
    return load_builtin_samples(task.entry, task.synthesizer, task.assets) if has_budget else None


def _make_budget(reference: Task, settings: StoredSettings, spec: CompareSpec, samples: Samples) -> Budget:
    """Return the budget that is stored in `settings`, with the limits of `spec` in place of its own."""
    kinds = Declaration(reference, get_task_name(None, reference.assets)).classify_outputs()
    kinds |= {name: OutputKind(x) for name, x in settings.output_kinds.items() if name in kinds and x in OutputKind}
    budget = replace(
        settings.budget,
        max_error=spec.max_error or settings.budget.max_error,
        max_changed=settings.budget.max_changed if spec.max_changed is None else spec.max_changed,
    )
    return Budget(budget, kinds, settings.interface.speculate, counts_answers=not samples.is_synthetic)

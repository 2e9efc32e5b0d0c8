"""Records a built component's metadata, runs its last checks and its timing, and writes its report."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxweld.analysis.assumptions import NotEmpty
from onnxweld.assets.model_assets import get_context_length
from onnxweld.config.specs import PrecisionSpec
from onnxweld.errors import OnnxweldError
from onnxweld.evaluate.bench.speed import Speed, time_before_and_after
from onnxweld.evaluate.bench.workload import Workload, make_workloads
from onnxweld.evaluate.verify.equality import get_task_tolerance, measure_task_errors
from onnxweld.evaluate.verify.verifier import Verification
from onnxweld.evaluate.verify.windowed_cache import verify_windowed_cache
from onnxweld.execute.partitions import exceeds_host_memory
from onnxweld.io import metadata
from onnxweld.io.save import compute_model_size
from onnxweld.ops import Feature
from onnxweld.pipeline.component import PreparedComponent
from onnxweld.pipeline.prepare import PreparedModel, PreparedTask
from onnxweld.progress import Stage, report_stage
from onnxweld.quantize.records import Quantization
from onnxweld.report.findings import collect_findings
from onnxweld.report.hints import find_idle_options, suggest_options
from onnxweld.report.records import EndToEnd, Report
from onnxweld.rewrite.driver import Driver
from onnxweld.rewrite.events import AssumptionMade, KernelSelected, RuleApplied, filter_events
from onnxweld.runtime.session import fits_in_memory
from onnxweld.runtime.timing import measure_interleaved
from onnxweld.sources.bundle import Component
from onnxweld.sources.export.check import find_first_mismatch
from onnxweld.targets import get_min_runtime_version
from onnxweld.transforms.lower.windows import WINDOWS_RULE, limit_cache_to_window

_END_TO_END_SAMPLE_COUNT = 2
_END_TO_END_SECONDS = 0.5


@dataclass(frozen=True)
class BuiltComponent:
    precision: PrecisionSpec
    driver: Driver  # its model may belong to the prepared model, and must not be modified
    verification: Verification  # of the floating-point model
    quantization: Quantization | None = None
    has_text_samples: bool = False
    hints: tuple[str, ...] = ()


def finish_component(
    prepared: PreparedModel, name: str, component: PreparedComponent, built: BuiltComponent
) -> tuple[ir.Model, Report]:
    source, driver, verification = prepared.bundle.components[name], built.driver, built.verification
    model, events, target = driver.builder.model.clone(), list(driver.events), driver.builder.target
    spec = replace(component.rewriter.spec, precision=built.precision)
    has_dynamic_axes = any(not isinstance(dim, int) for value in model.graph.inputs for dim in value.shape or ())
    if filter_events(events, RuleApplied) and has_dynamic_axes:
        events.append(AssumptionMade(NotEmpty()))
    needs_right_padding = any(event.needs_right_padding for event in filter_events(events, KernelSelected))
    flags = [*[metadata.RIGHT_PADDING] * needs_right_padding, *spec.interface.get_flags(), *spec.precision.get_flags()]
    runtime = get_min_runtime_version(model, target, quantized=spec.precision.quantizes_weights)
    metadata.record_narrowing(model, flags, runtime)
    speed = None
    if verification.status == "passed":
        verification = _check_against_pytorch(model, source, verification, is_narrowed=bool(flags))
        speed = _time_component(model, component, prepared)
    has_windows = spec.target.genai and not spec.interface.speculate and WINDOWS_RULE not in spec.disabled_rules
    if has_windows and target.has_capability(Feature.WINDOWED_CACHE):
        model = _limit_caches_to_windows(model, component, verification)
    is_part = len(prepared.bundle.component_names) > 1
    hints = (*component.hints, *built.hints)
    has_text = built.has_text_samples or bool(component.samples and component.samples.is_text)
    return model, Report(
        **vars(collect_findings(source.model, model, events, driver)),
        nodes_before=_count_nodes(source.model),
        nodes_after=_count_nodes(model),
        bytes_before=compute_model_size(source.model),
        bytes_after=compute_model_size(model),
        target=target.name,
        runtime=runtime,
        narrowing=tuple(metadata.get_narrowing_flags(model)),
        verification=replace(verification, notes=(*verification.notes, *source.notes)),
        quantization=built.quantization,
        tuning=component.tuning,
        speed=speed,
        hints=hints
        or suggest_options(
            model, events, spec, prepared.bundle.assets, is_part=is_part, has_samples=bool(prepared.spec.samples.path)
        ),
        idle_options=(
            *find_idle_options(spec, events, built.quantization, prepared.bundle.assets, has_text=has_text),
            *component.idle_options,
        ),
    )


def check_end_to_end(task: PreparedTask, name: str, finished: Mapping[str, ir.Model], report: Report) -> Report:
    """If the component `name` completes a task of several, check and time the `finished` ones together."""
    samples = task.samples if report.quantization and task.check_samples else task.check_samples
    if samples is None or report.verification.status != "passed":
        return report
    original = task.declaration.task.with_samples(samples).with_component_under_test(name)
    if not original.is_final_component:
        return report
    report_stage(Stage.VERIFY_TASK)
    optimized, provider = original.with_models(finished), task.components[name].provider
    samples = replace(samples, feeds=samples.feeds[:: -(-len(samples.feeds) // _END_TO_END_SAMPLE_COUNT)], kinds=())
    error = None
    # A lossy component was measured end to end already.
    if not any(metadata.read_settings(model).precision.is_lossy for model in finished.values()):
        tolerance = max(get_task_tolerance(original), report.verification.tolerance or 0)
        [worst] = measure_task_errors(original, optimized, samples, tolerance, provider)
        if (error := worst.error) > tolerance:
            raise OnnxweldError(
                f"the optimized encoder and decoder together are off by {error:.1e} on {worst.inputs}, "
                "so they were not written"
            )
    with original.open(provider, for_benchmark=True) as before, optimized.open(provider, for_benchmark=True) as after:
        token_count = len(list(next(before.run(samples.feeds[:1], ()))))
        timings = measure_interleaved([before, after], samples.feeds[0], seconds=_END_TO_END_SECONDS)
    return replace(
        report, end_to_end=EndToEnd(samples.origin, token_count, timings[0].median_ms, timings[1].median_ms, error)
    )


def _check_against_pytorch(
    model: ir.Model, source: Component, verification: Verification, *, is_narrowed: bool
) -> Verification:
    """Check `model` against PyTorch. A narrowed one has other outputs, and was checked against the export instead."""
    if not source.pytorch_runs:
        return verification
    if not is_narrowed and (mismatch := find_first_mismatch(model, list(source.pytorch_runs))):
        raise OnnxweldError(f"the optimized model differs from PyTorch's, so it was not written: {mismatch}")
    note = f"the {'export' if is_narrowed else 'result'} agrees with PyTorch on {len(source.pytorch_runs)} inputs"
    return replace(verification, notes=(*verification.notes, note))


def _time_component(model: ir.Model, component: PreparedComponent, prepared: PreparedModel) -> Speed | None:
    assert component.verifier and component.verifier.reference
    original = component.reference.entry
    if component.provider != component.rewriter.target.provider or not fits_in_memory(compute_model_size(original)):
        return None
    report_stage(Stage.TIME)
    fallback, _ = component.verifier.reference.runs[0]
    workloads = [
        make_workloads(component.reference.synthesizer, prepared.spec.shapes, component.samples)[-1],
        Workload(fallback.description, fallback.feeds[0]),
    ]
    return time_before_and_after(original, model, workloads, component.provider, profile=prepared.spec.profile)


def _limit_caches_to_windows(model: ir.Model, component: PreparedComponent, verification: Verification) -> ir.Model:
    """Apply `keep_windows` last, since its result runs only on buffers, and every other check needs a growing cache."""
    windowed = limit_cache_to_window(model, get_context_length(component.reference.assets.generation_config))
    if windowed is not model and verification.status == "passed" and not exceeds_host_memory(model):
        report_stage(Stage.VERIFY_WINDOWS)
        verify_windowed_cache(model, windowed, component.reference.synthesizer)
    return windowed


def _count_nodes(model: ir.Model) -> int:
    graphs = [model.graph, *(function.graph for function in model.functions.values())]
    return sum(len(list(graph.all_nodes())) for graph in graphs)

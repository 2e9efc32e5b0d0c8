"""The public functions."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, overload

import onnx
import onnx_ir as ir

from onnxweld.clients.genai_graph import remove_genai_adaptations
from onnxweld.config.options import Location, check_budget_limits
from onnxweld.config.specs import Provider, SampleSpec, SourceSpec
from onnxweld.errors import OnnxweldError
from onnxweld.evaluate.bench.benchmark import Candidate, Measurement, benchmark_tasks
from onnxweld.evaluate.bench.workload import make_workloads
from onnxweld.inputs.builtin import load_builtin_samples
from onnxweld.inputs.sample_files import load_samples
from onnxweld.io.load import load_model
from onnxweld.io.save import save_model
from onnxweld.pipeline.comparison import CompareSpec, Comparison, compare_tasks, select_assets
from onnxweld.pipeline.files import check_page_path, optimize_into
from onnxweld.pipeline.job import Job
from onnxweld.pipeline.progress_tracker import ProgressTracker
from onnxweld.progress import Progress, ignore_progress, track_progress
from onnxweld.report.records import Findings, Report
from onnxweld.runtime.installation import get_provider_error
from onnxweld.runtime.workers import use_interpreter
from onnxweld.sources.bundle import ModelBundle, ModelLike, open_bundle
from onnxweld.tasks.discovery import find_tasks
from onnxweld.tasks.task import Task


@dataclass(frozen=True)
class Result[M: (ir.Model, onnx.ModelProto)]:
    model: M
    report: Report = field(repr=False)

    def save(self, path: Location, *, external: bool = False) -> None:
        """Write the model atomically, with its weights in a file beside it if `external` or over 2 GB."""
        model = self.model if isinstance(self.model, ir.Model) else load_model(self.model)
        save_model(model, Path(path), external=external)


@overload
def optimize(
    model: onnx.ModelProto,
    *,
    task: str | None = ...,
    revision: str | None = ...,
    progress: Progress = ...,
    **options: Any,
) -> Result[onnx.ModelProto]: ...
@overload
def optimize(
    model: Location | ir.Model,
    *,
    task: str | None = ...,
    revision: str | None = ...,
    progress: Progress = ...,
    **options: Any,
) -> Result[ir.Model]: ...
def optimize(
    model: ModelLike,
    *,
    task: str | None = None,
    revision: str | None = None,
    progress: Progress = ignore_progress,
    **options: Any,
) -> Result[Any]:
    """Optimize one `model` without modifying it. The keywords `options` are the fields of `Options`.

    A ModelProto is returned as a ModelProto, and anything else as an `onnx_ir.Model`.
    """
    with use_interpreter(options.get("python")), track_progress(ProgressTracker(progress)):
        job = Job.from_keywords(options)
        with _open_single_model(
            model, SourceSpec(revision=revision, task=task, tokenizer=job.options.tokenizer)
        ) as bundle:
            result = job.optimize(bundle)
    [optimized], [report] = result.models.values(), result.reports.values()
    return Result(ir.to_proto(optimized), report) if isinstance(model, onnx.ModelProto) else Result(optimized, report)


def optimize_files(
    model: Location,
    output: Location,
    *,
    report: Location | None = None,
    task: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    progress: Progress = ignore_progress,
    **options: Any,
) -> dict[Path, Report]:
    """Do what `onnxweld optimize` does, and return the report of each model file. If it raises, no file has changed."""
    with use_interpreter(options.get("python")), track_progress(ProgressTracker(progress)) as tracker:
        job, page_path = (
            Job.from_keywords(options, profile=report is not None),
            None if report is None else Path(report),
        )
        if page_path:
            check_page_path(page_path)
        spec = SourceSpec(
            revision=revision,
            task=task,
            tokenizer=job.options.tokenizer,
            trust_remote_code=trust_remote_code,
            for_genai=job.options.genai,
        )
        with open_bundle(os.fspath(model), spec) as bundle:
            tracker.set_plan(
                exports=bundle.export_task is not None,
                component_count=len(bundle.component_names),
                verifies=job.options.verify,
                quantizes=job.prepare_spec.rewrite.precision.is_lossy,
            )
            return optimize_into(job, bundle, Path(output), page_path)


def inspect(model: ModelLike, **options: Any) -> Findings:
    """Return what `optimize` would fuse in `model`, and why it would leave each other Softmax. Run nothing."""
    with use_interpreter(options.get("python")):
        job = Job.from_keywords(options)
        with _open_single_model(model, SourceSpec()) as bundle:
            return job.inspect(bundle)


def compare(
    a: ModelLike,
    b: ModelLike,
    *,
    samples: Location | None = None,
    text_columns: Collection[str] = (),
    tokenizer: str | None = None,
    tolerance: float | None = None,
    max_error: float | None = None,
    max_changed: float | None = None,
    python: Location | None = None,
) -> Comparison:
    """Run `a` and `b` on the same inputs. The default `tolerance` of an output fits the coarsest type behind it."""
    if tolerance is not None and not tolerance >= 0:
        raise OnnxweldError(f"the tolerance must be 0 or more, not {tolerance}")
    check_budget_limits(max_error, max_changed)
    sample_spec = _make_sample_spec(samples, text_columns)
    spec = CompareSpec(samples=sample_spec, tolerance=tolerance, max_error=max_error, max_changed=max_changed)
    with use_interpreter(python), _open_tasks([a, b], tokenizer) as (original, candidate):
        return compare_tasks(original, candidate, spec)


def benchmark(
    *models: ModelLike,
    shapes: Collection[str] = (),
    samples: Location | None = None,
    text_columns: Collection[str] = (),
    tokenizer: str | None = None,
    seconds: float = 3.0,
    threads: int | None = None,
    profile: bool = False,
    target: Provider = "cpu",
    python: Location | None = None,
) -> tuple[Measurement, ...]:
    """Time `models` on the provider `target` in interleaved rounds, for `seconds` on each workload."""
    if not models:
        raise OnnxweldError("models must not be empty")
    if not seconds > 0:
        raise OnnxweldError(f"seconds must be positive, got {seconds}")
    if threads is not None and threads < 1:
        raise OnnxweldError(f"threads must be at least 1, got {threads}")
    sample_spec, candidates = _make_sample_spec(samples, text_columns), list[Candidate]()
    with use_interpreter(python), _open_tasks(models, tokenizer) as tasks:
        if provider_error := get_provider_error(target):
            raise OnnxweldError(f"nothing can be timed on {target}: {provider_error}")
        for index, (model, task) in enumerate(zip(models, tasks, strict=True), 1):
            feeds = None
            if sample_spec.path:
                feeds = load_samples(sample_spec, task.entry, task.synthesizer.signature, task.assets)
            elif task.is_autoregressive and not shapes:  # the generated length depends on the input
                feeds = load_builtin_samples(task.entry, task.synthesizer, task.assets)
            task = task.with_samples(feeds, to_completion=samples is not None)
            if candidates and task.is_autoregressive:  # all of them decode the same tokens
                task = task.align_with(candidates[0].task)
            name = os.fspath(model) if isinstance(model, str | os.PathLike) else f"model {index}"
            candidates.append(Candidate(name, task, make_workloads(task.synthesizer, shapes, feeds)))
        return benchmark_tasks(candidates, target, seconds=seconds, threads=threads, profile=profile)


def _make_sample_spec(path: Location | None, text_columns: Collection[str]) -> SampleSpec:
    columns = (text_columns,) if isinstance(text_columns, str) else tuple(text_columns)
    return SampleSpec(path=None if path is None else Path(path), text_columns=columns)


@contextmanager
def _open_single_model(model: ModelLike, spec: SourceSpec) -> Iterator[ModelBundle]:
    with open_bundle(model, spec) as bundle:
        if bundle.export_task or len(bundle.component_names) > 1:
            raise _make_single_model_error(bundle)
        yield bundle


@contextmanager
def _open_tasks(models: Sequence[ModelLike], tokenizer: str | None) -> Iterator[list[Task]]:
    """Open the one task of each of `models`. All of them get the same assets, so that they take the same samples."""
    with ExitStack() as stack:
        bundles = [stack.enter_context(open_bundle(model, SourceSpec(tokenizer=tokenizer))) for model in models]
        assets, tasks = select_assets(*(bundle.assets for bundle in bundles)), []
        for bundle in bundles:
            for model in bundle.models.values():
                remove_genai_adaptations(model)
            if len(bundle_tasks := find_tasks(bundle.models, assets)) > 1:
                raise _make_single_model_error(bundle)
            tasks += bundle_tasks
        if len({task.is_autoregressive for task in tasks}) > 1:
            raise OnnxweldError("an encoder-decoder cannot be compared with a single model")
        yield tasks


def _make_single_model_error(bundle: ModelBundle) -> OnnxweldError:
    assert bundle.source is not None
    names = ", ".join(Path(name).name for name in bundle.component_names)
    content = "a checkpoint and no ONNX model" if bundle.export_task else f"several models ({names}); name one"
    return OnnxweldError(f"{bundle.source.name} holds {content}, or use `onnxweld optimize` or `optimize_files`")

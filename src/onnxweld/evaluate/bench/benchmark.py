"""Times several tasks in interleaved rounds."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from onnxweld.errors import OnnxweldError
from onnxweld.evaluate.bench.workload import Workload, time_sessions
from onnxweld.runtime.workers import RuntimeFailure
from onnxweld.tasks.task import Task


@dataclass(frozen=True)
class Candidate:
    name: str
    task: Task
    workloads: Sequence[Workload]


@dataclass(frozen=True)
class Measurement:
    model: str
    inputs: str
    median_ms: float
    spread_ms: float  # the interquartile range
    speedup: float  # over the first model
    peak_bytes: int | None  # of the process that ran the model, over all workloads
    operators: Mapping[str, float] | None  # seconds


def benchmark_tasks(
    candidates: Sequence[Candidate], provider: str, *, seconds: float, threads: int | None, profile: bool
) -> tuple[Measurement, ...]:
    """Return a measurement for each workload and, within it, for each of `candidates` in order."""
    workloads = [candidate.workloads for candidate in candidates]
    if len(set(map(len, workloads))) > 1:
        raise OnnxweldError("only some of the models have a cache; say what to time them on with --shape")
    with ExitStack() as stack:
        runners = [stack.enter_context(x.task.open(provider, threads=threads, for_benchmark=True)) for x in candidates]
        for candidate, runner in zip(candidates, runners, strict=True):
            try:
                runner.peak_memory()  # loads a single model, so that a failure can name it
            except RuntimeFailure as failure:
                raise RuntimeFailure(f"{candidate.name}: {failure}") from None
        timings = time_sessions(runners, workloads, seconds)
        peaks = [runner.peak_memory() for runner in runners]
        return tuple(
            Measurement(
                model=candidate.name,
                inputs=candidate.workloads[index].name,
                median_ms=timing[index].median_ms,
                spread_ms=timing[index].spread_ms,
                speedup=timings[0][index].median_ms / timing[index].median_ms,
                peak_bytes=peak,
                operators=runner.profile(candidate.workloads[index].feed) if profile else None,
            )
            for index in range(len(workloads[0]))
            for candidate, runner, timing, peak in zip(candidates, runners, timings, peaks, strict=True)
        )

"""Benchmark inputs, and functions that time sessions and models on them."""

import re
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import onnx_ir as ir

from onnxweld.errors import OnnxweldError
from onnxweld.graph.nodes import Feed
from onnxweld.inputs.samples import Samples
from onnxweld.inputs.synthetic import Case, Synthesizer
from onnxweld.runtime.session import Session
from onnxweld.runtime.timing import SupportsTiming, Timing, measure_interleaved

DEFAULT_TOKEN_COUNT = 128
MAX_SAMPLES = 3
_EXTRA_ENCODER_TOKENS = 64  # added to the length of the sequences that a decoder cross-attends to


@dataclass(frozen=True)
class Workload:
    name: str
    feed: Feed

    def cast_inputs_for(self, model: ir.Model) -> Workload:
        """Return this workload cast to the input dtypes of `model`, which `--fp16-io` may have changed."""
        dtypes = {value.name: value.dtype.numpy() for value in model.graph.inputs if value.dtype}
        return Workload(self.name, {name: x.astype(dtypes[name], copy=False) for name, x in self.feed.items()})


def parse_shape(text: str) -> Case:
    match = re.fullmatch(r"([1-9]\d*)[x\u00d7]([1-9]\d*)(?:\+(\d+))?", text.strip().lower())
    if match is None:
        raise OnnxweldError(f"a shape is BATCHxTOKENS or BATCHxTOKENS+CACHED, such as 8x128 or 1x1+512, not {text!r}")
    batch, tokens, past = (int(digits or 0) for digits in match.groups())
    return Case(batch, tokens, past=past, skew=_EXTRA_ENCODER_TOKENS if past else 0)


def make_workloads(synthesizer: Synthesizer, shapes: Collection[str], samples: Samples | None) -> list[Workload]:
    """Return workloads for `shapes` and `samples`. The default is one sequence, plus one decode step for a decoder."""
    cases = [parse_shape(shape) for shape in shapes]
    if not shapes and not samples:
        cases = [synthesizer.use_default_image_size(Case(1, DEFAULT_TOKEN_COUNT, skew=0))]
        cases += [parse_shape(f"1x1+{DEFAULT_TOKEN_COUNT}")] if synthesizer.pasts else []
    scenarios = [synthesizer.make_scenario(case) for case in cases]
    workloads = [Workload(scenario.description, scenario.feeds[0]) for scenario in scenarios]
    if samples:
        feeds = samples.feeds[:: -(-len(samples.feeds) // MAX_SAMPLES)]
        workloads += [Workload(f"{samples.origin}, {synthesizer.describe_inputs(feed)}", feed) for feed in feeds]
    return workloads


def time_sessions(
    sessions: Sequence[SupportsTiming], workloads: Sequence[Sequence[Workload]], seconds: float
) -> list[list[Timing]]:
    """Return the timing of each session on its row of `workloads`, spending `seconds` on each column."""
    rounds = [
        measure_interleaved(sessions, [workload.feed for workload in session_workloads], seconds=seconds)
        for session_workloads in zip(*workloads, strict=True)
    ]
    return [list(timings) for timings in zip(*rounds, strict=True)]


def time_models(
    models: Sequence[ir.Model], workloads: Sequence[Workload], seconds: float, *, provider: str
) -> list[list[Timing]]:
    with ExitStack() as stack:
        sessions = [stack.enter_context(Session(model, provider=provider)) for model in models]
        cast_workloads = [[workload.cast_inputs_for(model) for workload in workloads] for model in models]
        return time_sessions(sessions, cast_workloads, seconds)

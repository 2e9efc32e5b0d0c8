"""Tries the exporters, fastest first, until one produces a graph that agrees with PyTorch."""

from typing import Protocol

import torch

from onnxweld.errors import OnnxweldError
from onnxweld.progress import Stage, report_stage, report_steps
from onnxweld.sources.export.check import drop_unused_inputs, find_first_mismatch
from onnxweld.sources.export.checkpoint import Part
from onnxweld.sources.export.diagnostics import format_root_cause
from onnxweld.sources.export.exporters import EXPORTERS, ExportRequest
from onnxweld.sources.export.normalize import normalize_graph
from onnxweld.sources.export.result import Arrays, ExportResult, ReferenceRun


class FeedGenerator(Protocol):
    def make_trace_feed(self) -> Arrays: ...
    def make_edge_case_feeds(self) -> list[Arrays]: ...
    def get_dynamic_axes(self, name: str) -> dict[int, str]: ...


def compute_reference_runs(part: Part, feeds: list[Arrays]) -> list[ReferenceRun]:
    """Run `part` in PyTorch on each of `feeds`."""
    runs = []
    for feed in feeds:
        runs.append(ReferenceRun(feed, part.run(feed)))
        report_steps(len(runs), len(feeds))
    return runs


def export_graph(part: Part, examples: FeedGenerator, check_runs: list[ReferenceRun]) -> ExportResult:
    """Export `part`, and check the graph on `check_runs` and on the edge cases of `examples`."""
    runs, trace_feed = (
        check_runs + compute_reference_runs(part, examples.make_edge_case_feeds()),
        examples.make_trace_feed(),
    )
    request = ExportRequest(
        part.build_positional_module(list(trace_feed)),
        {name: torch.from_numpy(array) for name, array in trace_feed.items()},
        {name: examples.get_dynamic_axes(name) for name in trace_feed},
        list(check_runs[0].outputs),
        part.loaded.weights,
    )
    failures, last_error = [], None
    for name, exporter in EXPORTERS.items():
        report_stage(Stage.EXPORT_TORCHSCRIPT if name == "TorchScript" else Stage.EXPORT_DYNAMO)
        try:
            with part.enable_tracing():
                model = exporter(request)
            normalize_graph(model, request.axes, runs)
            report_stage(Stage.CHECK_EXPORT)
            mismatch_message = find_first_mismatch(model, runs)
        except Exception as error:  # a model's code and the exporters may raise anything
            failures.append(f"{name}: {format_root_cause(error)}")
            last_error = error
            continue
        if mismatch_message is None:
            return ExportResult(model, [drop_unused_inputs(run, model) for run in check_runs])
        failures.append(f"{name}: {mismatch_message}")
    raise OnnxweldError(f"no exporter gives a graph that agrees with PyTorch ({'; '.join(failures)})") from last_error

"""Benchmarks onnxweld against every peer, and writes the tables and the chart in docs/performance.md.

    pip install torch -e '.[bench]'
    python benchmarks/export.py MODELS
    python benchmarks/export_tasks.py MODELS  # in a separate environment; see its docstring
    python benchmarks/speed.py MODELS WORK [--only NAME ...]

onnxweld optimizes MODELS/NAME/model.onnx. The peers also optimize every other .onnx file in that directory.
WORK caches the built models and the results: delete a model's directory there to rebuild it.
"""

import argparse
import json
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path

import headline
import numpy as np
import onnx_ir as ir
import tables
import task_speed
from candidates import RESULTS_FILE_NAME, Candidate, build_onnxweld_models, build_peer_models, make_record
from models import MODELS, compute_error, extract_predictions, get_past_shapes, make_evaluation_feeds, make_workloads
from task_models import TASK_MODELS

from onnxweld.io.load import load_model
from onnxweld.runtime.session import Session
from onnxweld.runtime.timing import measure_interleaved
from onnxweld.runtime.workers import RuntimeFailure

LOSSLESS_FEED_COUNT = 8  # enough to confirm that a model differs only by rounding
SECONDS_PER_CANDIDATE = 1.0  # on each workload


class OpenVinoSession:
    """An OpenVINO inference request with the methods of `Session` that this benchmark calls."""

    def __init__(self, path, precision):
        import openvino

        config = {"INFERENCE_PRECISION_HINT": precision, "PERFORMANCE_HINT": "LATENCY"}
        self.request = openvino.Core().compile_model(path, "CPU", config).create_infer_request()

    def run(self, feed):
        return dict(enumerate(self.request.infer(feed).values()))

    def time(self, feed, repeats):
        def time_inference():
            start_time = time.perf_counter()
            self.request.infer(feed, share_outputs=True)
            return time.perf_counter() - start_time

        return [time_inference() for _ in range(repeats)]

    def close(self):
        del self.request


class CandidateRunner:
    """A session for one candidate, with the types and shapes of its inputs."""

    def __init__(self, candidate: Candidate):
        self.candidate = candidate
        onnx_model = load_model(candidate.path)
        self.input_dtypes = {value.name: value.dtype.numpy() for value in onnx_model.graph.inputs if value.dtype}
        self.empty_cache = {name: np.zeros(shape) for name, shape in get_past_shapes(onnx_model, 0).items()}
        self.node_count = sum(1 for _ in onnx_model.graph.all_nodes())
        self.session: Session | OpenVinoSession
        if candidate.origin == "openvino":
            self.session = OpenVinoSession(candidate.path, "bf16" if candidate.is_lossy else "f32")
        else:
            self.session = Session(candidate.path)

    def adapt_feed(self, feed):
        """Return the candidate's inputs from `feed`, with default positions and an empty cache if it lacks them."""
        feed = self.empty_cache | feed
        if "position_ids" in self.input_dtypes and "position_ids" not in feed:
            feed["position_ids"] = np.maximum(feed["attention_mask"].cumsum(1) - 1, 0)
        return {name: feed[name].astype(dtype) for name, dtype in self.input_dtypes.items()}

    def compute_predictions(self, model, feeds):
        outputs = (next(iter(self.session.run(self.adapt_feed(feed)).values())) for feed in feeds)
        return np.concatenate([extract_predictions(model, output) for output in outputs])

    def close(self):
        self.session.close()


def time_interleaved(runners, feeds, seconds_per_runner):
    """Return each runner's median latency in milliseconds, summed over `feeds`."""
    sessions, seconds = [runner.session for runner in runners], seconds_per_runner * len(runners) / len(feeds)
    rounds = [
        measure_interleaved(sessions, [runner.adapt_feed(feed) for runner in runners], seconds=seconds)
        for feed in feeds
    ]
    return [sum(timing.median_ms for timing in timings) for timings in zip(*rounds, strict=True)]


def start_runners(candidates, workloads, stack):
    """Load and warm up `candidates`. Skip a peer's model that fails to run, and raise for an onnxweld model."""
    runners = []
    for candidate in candidates:
        try:
            runner = stack.enter_context(closing(CandidateRunner(candidate)))
            runner.session.time(runner.adapt_feed(next(iter(workloads.values()))[0]), 1)
            runners.append(runner)
        except RuntimeFailure as error:
            if candidate.origin == "onnxweld":
                raise
            print(f"skipped {candidate.path.parent.name}: {error}", file=sys.stderr)
    return runners


def select_fastest(candidates, workloads):
    """Select, among `candidates` of equal name, the fastest on one of the first two `workloads`."""
    selected = []
    for name in dict.fromkeys(candidate.name for candidate in candidates):
        variants = [candidate for candidate in candidates if candidate.name == name]
        if len(variants) > 1:
            with ExitStack() as stack:
                runners = start_runners(variants, workloads, stack)
                variants = [runner.candidate for runner in runners]
                if len(runners) > 1:
                    fastest_indices = {
                        int(np.argmin(time_interleaved(runners, feeds, SECONDS_PER_CANDIDATE / 3)))
                        for feeds in list(workloads.values())[:2]
                    }
                    variants = [variants[index] for index in sorted(fastest_indices)]
        selected += variants
    return selected


def build_candidates(model, export_path, work_directory):
    return [
        *build_peer_models(model, sorted(export_path.parent.glob("*.onnx")), work_directory),
        *build_onnxweld_models(model, export_path, work_directory),
        Candidate("OpenVINO, fp32", export_path, "openvino"),
        Candidate("OpenVINO, bf16", export_path, "openvino", is_lossy=True),
    ]


def benchmark_model(model, export_directory, work_directory):
    """Return the latency and the error of each candidate for `model`, as JSON data."""
    export_path = export_directory / "model.onnx"
    candidates = build_candidates(model, export_path, work_directory)
    workloads = make_workloads(model, export_path, work_directory)
    evaluation_feeds = make_evaluation_feeds(model, export_path, work_directory)
    with closing(CandidateRunner(Candidate("reference", export_path, "peer"))) as reference:
        expected = reference.compute_predictions(model, evaluation_feeds)
    with ExitStack() as stack:
        runners = start_runners(select_fastest(candidates, workloads), workloads, stack)
        latencies = {name: time_interleaved(runners, feeds, SECONDS_PER_CANDIDATE) for name, feeds in workloads.items()}
        records = [
            evaluate_candidate(runner, model, expected, evaluation_feeds)
            | {"ms": {name: milliseconds[index] for name, milliseconds in latencies.items()}}
            for index, runner in enumerate(runners)
        ]
    return {
        "title": model.title,
        "candidates": records,
        "unpadded_fractions": {name: compute_unpadded_fraction(feeds) for name, feeds in workloads.items()},
        "matmul_gflops": measure_matmul_gflops(),
    }


def evaluate_candidate(runner, model, expected, feeds):
    candidate, path = runner.candidate, runner.candidate.path
    actual = runner.compute_predictions(model, feeds if candidate.is_lossy else feeds[:LOSSLESS_FEED_COUNT])
    metric, error, budget = compute_error(model, expected[: len(actual)], actual)
    megabytes = sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*")) / 1e6
    return make_record(candidate, metric, error, budget, runner.node_count, megabytes)


def compute_unpadded_fraction(feeds):
    masks = [feed["attention_mask"] for feed in feeds if "attention_mask" in feed]
    return float(sum(mask.sum() for mask in masks) / sum(mask.size for mask in masks)) if masks else 1.0


def measure_matmul_gflops(size=1536):
    """Return the GFLOP/s of one large fp32 MatMul with constant weights, an upper bound for any fp32 model."""
    activation, array = ir.val("x", ir.DataType.FLOAT, [size, size]), np.ones((size, size), np.float32)
    weight = ir.val("w", const_value=ir.tensor(array, name="w"))
    node = ir.node("MatMul", [activation, weight], outputs=[ir.val("y", ir.DataType.FLOAT)])
    graph = ir.Graph(
        [activation], node.outputs, nodes=[node], initializers=[weight], opset_imports={"": 18}, name="matmul"
    )
    with Session(ir.Model(graph, ir_version=10)) as session:
        return 2 * size**3 / measure_interleaved([session], {"x": array}, seconds=2)[0].median_ms / 1e6


def main():
    all_models = MODELS | TASK_MODELS
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models_directory", metavar="MODELS", type=Path)
    parser.add_argument("work_directory", metavar="WORK", type=Path)
    parser.add_argument("--only", nargs="*", choices=all_models, default=all_models)
    arguments = parser.parse_args()
    for name in arguments.only:
        work_directory = arguments.work_directory.resolve() / name
        work_directory.mkdir(parents=True, exist_ok=True)
        export_directory = arguments.models_directory.resolve() / name
        if name in TASK_MODELS:
            results = task_speed.benchmark_model(TASK_MODELS[name], export_directory, work_directory)
        else:
            results = benchmark_model(MODELS[name], export_directory, work_directory)
        (work_directory / RESULTS_FILE_NAME).write_text(json.dumps(results, indent=1))
    for names, publish_tables in ((MODELS, tables.publish_speed), (TASK_MODELS, tables.publish_tasks)):
        if all_results := tables.load_results(arguments.work_directory, names):
            publish_tables(all_results)
    headline.publish_headline(arguments.work_directory)


if __name__ == "__main__":
    main()

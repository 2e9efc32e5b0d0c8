"""Benchmarks ModernBERT on long inputs, and all-mpnet-base-v2 on shuffled batches, against the lossless peers.

    python benchmarks/export.py MODELS modernbert mpnet
    python benchmarks/long_inputs.py MODELS WORK

Every other .onnx file in an export's directory is benchmarked too, such as the output of an earlier release.
"""

import argparse
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import tables
from candidates import PEERS_SCRIPT, Candidate, run_build, run_required_build
from models import LONG_INPUT_MODELS, make_text_feed, make_workloads
from speed import CandidateRunner, time_interleaved

from onnxweld.runtime.session import Session
from onnxweld.runtime.workers import RuntimeFailure


def build_candidates(model, export_directory, work_directory, flags):
    export_path = export_directory / "model.onnx"
    other_paths = [path for path in sorted(export_directory.glob("*.onnx")) if path != export_path]
    candidates = [
        Candidate("export", export_path, "peer"),
        *(Candidate(path.stem, path, "peer") for path in other_paths),
    ]
    peer_arguments = {
        "onnxruntime.transformers": ["transformers", "bert", model.head_count, model.hidden_size],
        "onnxscript": ["onnxscript"],
        "onnxslim": ["onnxslim"],
    }
    for name, (peer, *settings) in peer_arguments.items():
        output_path = work_directory / peer / "model.onnx"
        if run_build([PEERS_SCRIPT, peer, export_path, output_path, *settings], output_path):
            candidates.append(Candidate(name, output_path, "peer"))
    output_path = work_directory / "onnxweld/model.onnx"
    run_required_build("onnxweld", ["-m", "onnxweld", "optimize", export_path, "-o", output_path, *flags], output_path)
    return [*candidates, Candidate(" ".join(["onnxweld", *flags]), output_path, "onnxweld")]


def benchmark_long_inputs(candidates, model):
    """Time the second run of each candidate. They are loaded one at a time, since several would exceed memory."""
    rows, expected = [], None
    for candidate in candidates:
        with closing(CandidateRunner(candidate)) as runner:
            assert isinstance(runner.session, Session)
            short_feed, long_feed = (runner.adapt_feed(make_text_feed(model, length)) for length in (4096, 8192))
            [actual] = runner.session.run(short_feed).values()
            expected = actual if expected is None else expected
            relative_error = np.abs(actual - expected).max() / np.abs(expected).max()
            row = [candidate.name, f"{relative_error:.1g}", f"{runner.session.time(short_feed, 1)[0]:.2f}"]
            try:
                row += [
                    f"{runner.session.time(long_feed, 2)[1]:.2f}",
                    f"{(runner.session.get_peak_memory() or 0) / 1e9:.1f}",
                ]
            except RuntimeFailure as error:
                if candidate.origin == "onnxweld" or "memory" not in str(error):
                    raise
                row += ["out of memory", ""]
        print(row, file=sys.stderr, flush=True)
        rows.append(row)
    return tables.format_table([model.title, "error", "4,096 tokens, s", "8,192 tokens, s", "peak GB"], rows)


def benchmark_shuffled_batches(candidates, model):
    feeds = make_workloads(model, None, None)["2 x 32, shuffled"]
    with ExitStack() as stack:
        runners = [stack.enter_context(closing(CandidateRunner(candidate))) for candidate in candidates]
        latencies = time_interleaved(runners, feeds, 1)
    rows = [
        [candidate.name, tables.format_milliseconds(latency)]
        for candidate, latency in zip(candidates, latencies, strict=True)
    ]
    return tables.format_table([model.title, "2 x 32, shuffled, ms"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models_directory", metavar="MODELS", type=Path)
    parser.add_argument("work_directory", metavar="WORK", type=Path)
    arguments = parser.parse_args()
    models_directory, work_directory = arguments.models_directory.resolve(), arguments.work_directory.resolve()
    formatted_tables = []
    for name, flags, run_benchmark in (
        ("modernbert", [], benchmark_long_inputs),
        ("mpnet", ["--skip-padding"], benchmark_shuffled_batches),
    ):
        model = LONG_INPUT_MODELS[name]
        candidates = build_candidates(model, models_directory / name, work_directory / name, flags)
        formatted_tables.append(run_benchmark(candidates, model))
    tables.publish_section("long", "\n\n".join(formatted_tables))


if __name__ == "__main__":
    main()

"""Builds the candidate models to benchmark, and reuses those from earlier runs."""

import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from onnxweld.sources.locate import locate_source

FAST_NAME = "onnxweld --fast"
PEERS_SCRIPT = Path(__file__).with_name("peers.py")
RESULTS_FILE_NAME = "results.json"
# The flags of each lossless variant, by task. The published speedup is that of the last variant.
LOSSLESS_FLAGS = {
    "embed": ["", "--skip-padding"],
    "generate": ["", "--padding right --last-logits"],
}


@dataclass(frozen=True)
class Candidate:
    """A model file or directory to benchmark."""

    name: str
    path: Path
    origin: str  # peer, onnxweld or openvino
    is_lossy: bool = False
    is_headline: bool = False  # the lossless variant whose speedup is published


def run_build(arguments, output_path):
    """Run Python with `arguments` unless a log of that build exists, and return whether `output_path` exists."""
    log_path = output_path.parent / "log.txt"
    if not log_path.exists():
        print("building", output_path.parent.name, file=sys.stderr, flush=True)
        output_path.parent.mkdir(parents=True, exist_ok=True)
        start_time = time.monotonic()
        process = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
        (output_path.parent / "seconds.txt").write_text(f"{time.monotonic() - start_time:.0f}")
        log_path.write_text(process.stdout + process.stderr)
    return output_path.exists()


def run_required_build(name, arguments, output_path):
    """Call `run_build`, and exit if it fails."""
    if not run_build(arguments, output_path):
        sys.exit(f"{name} failed: see {output_path.parent / 'log.txt'}")


def build_peer_models(model, export_paths, work_directory):
    """Run each peer on each of `export_paths`, and omit those that fail. Variants of one peer share a name."""
    candidates = [Candidate("export", path, "peer") for path in export_paths]

    def add_candidate(name, peer, source, *settings, is_lossy=False):
        if isinstance(source, str):
            source_name = ""
        else:
            source_name = source.parent.name if source.is_relative_to(work_directory) else source.stem
        output_path = work_directory / "-".join(map(str, filter(None, (source_name, peer, *settings)))) / "model.onnx"
        if run_build([PEERS_SCRIPT, peer, source, output_path, *settings], output_path):
            candidates.append(Candidate(name, output_path, "peer", is_lossy))

    for path in export_paths:
        for model_type in model.peer_model_types:
            add_candidate(
                "onnxruntime.transformers", "transformers", path, model_type, model.head_count, model.hidden_size
            )
        add_candidate("onnxscript", "onnxscript", path)
        add_candidate("onnxslim", "onnxslim", path)
    fusing_peers = ("onnxruntime.transformers", "onnxscript")
    for path in [candidate.path for candidate in candidates if candidate.name in fusing_peers]:
        add_candidate("quantize_dynamic", "quantize_dynamic", path, is_lossy=True)
        add_candidate("MatMulNBits, 8 bits", "matmul_nbits", path, 8, 128, is_lossy=True)
        add_candidate("MatMulNBits, 4 bits", "matmul_nbits", path, 4, 32, is_lossy=True)
    if model.task == "generate":
        for precision in ("fp32", "int8", "int4"):
            add_candidate(f"GenAI builder, {precision}", "genai", model.hub_id, precision, is_lossy=precision != "fp32")
    return candidates


def run_onnxweld(name, source, flags, work_directory):
    """Run `onnxweld optimize` on `source` with `flags`, and return its output directory."""
    output_directory = work_directory / name.replace(" ", "") / "out"
    run_required_build(name, ["-m", "onnxweld", "optimize", source, "-o", output_directory, *flags], output_directory)
    return output_directory


def build_onnxweld_models(model, export_path, work_directory):
    """Build the lossless variants from `export_path`, as the peers do, and `--fast` from the Hub id."""

    def build_candidate(name, source, flags, **fields):
        return Candidate(
            name, locate_source(run_onnxweld(name, source, flags, work_directory)).models[0], "onnxweld", **fields
        )

    variants = LOSSLESS_FLAGS.get(model.task, [""])
    lossless_candidates = [
        build_candidate(f"onnxweld {flags}".strip(), export_path, flags.split(), is_headline=flags == variants[-1])
        for flags in variants
    ]
    task_flags = ["--task", "image-feature-extraction"] if model.task == "embed_image" else []
    return [*lossless_candidates, build_candidate(FAST_NAME, model.hub_id, ["--fast", *task_flags], is_lossy=True)]


def make_record(candidate, metric, error, budget, node_count, megabytes):
    """Return the JSON record of `candidate`, without its latency."""
    return {
        "name": candidate.name,
        "origin": candidate.origin,
        "is_lossy": candidate.is_lossy,
        "is_headline": candidate.is_headline,
        "metric": metric,
        "error": error,
        "budget": budget,
        "node_count": node_count,
        "megabytes": megabytes,
        "build_seconds": _read_build_seconds(candidate.path) if candidate.origin == "onnxweld" else None,
    }


def _read_build_seconds(output_path):
    paths = (parent / "seconds.txt" for parent in output_path.parents)
    return int(next(path for path in paths if path.exists()).read_text())

"""Verifies and benchmarks a directory of exports on the available GPU provider, and prints a table.

    python benchmarks/gpu.py ZOO [--python PATH] [--only 'bert*' ...] [--precision fp16]

ZOO has one directory per export, with model.onnx and any number of .npz feeds. Each optimized model is verified on the
provider, and then compared on every feed with the export on the CPU. A mismatch or a rejected rewrite is a failure.
"""

import argparse
import sys
from fnmatch import fnmatch
from pathlib import Path

import numpy as np
import tables

import onnxweld
from onnxweld.graph.nodes import F16
from onnxweld.io.load import load_model
from onnxweld.runtime.installation import get_available_providers, get_provider_error, get_runtime_version
from onnxweld.runtime.session import Session
from onnxweld.runtime.workers import use_interpreter

TOLERANCES = {"fp32": 1e-3, "fp16": 5e-2}  # relative to the first output's largest magnitude


def find_provider():
    provider_errors = {
        name: get_provider_error(name) for name in ("cuda", "dml", "webgpu") if name in get_available_providers()
    }
    usable_providers = [name for name, error in provider_errors.items() if error is None]
    if not usable_providers:
        sys.exit("; ".join(map(str, provider_errors.values())) or "this runtime has no GPU provider")
    return usable_providers[0]


def measure_max_error(export_path, model, provider, max_length):
    """Return the largest relative error of the first output at unpadded tokens, over the export's feeds."""
    errors = [0.0]
    with Session(export_path, optimize=False) as original, Session(model, provider=provider) as optimized:
        for feed in (dict(np.load(path)) for path in sorted(export_path.parent.glob("*.npz"))):
            if any(array.shape[1] > max_length for name, array in feed.items() if name.endswith("ids")):
                continue
            expected, actual = (next(iter(session.run(feed).values())) for session in (original, optimized))
            mask = feed.get("attention_mask")
            if mask is not None and mask.ndim == 2 and expected.ndim == 3 and "decoder_input_ids" not in feed:
                expected, actual = (output[mask[:, -output.shape[1] :] != 0] for output in (expected, actual))
            errors.append(np.abs(actual - expected).max() / np.abs(expected).max())
    return np.max(errors)


def check_export(export_path, provider, arguments):
    """Optimize `export_path` for `provider`, and return whether it passed and its table row."""
    options = {"target": provider, "python": arguments.python, "precision": arguments.precision}
    try:
        result = onnxweld.optimize(export_path, shapes=[f"1x{min(arguments.longest, 128)}"], **options)
        error, report = measure_max_error(export_path, result.model, provider, arguments.longest), result.report
    except onnxweld.OnnxweldError as failure:
        return False, [str(failure), "", "", "", ""]
    passed = report.verification.status == "passed" and not report.rejections
    status = f"rejected {report.rejections[0].rule}" if report.rejections else report.verification.status
    fused = f"{len(report.attention)}/{len(report.attention) + len(report.refusals)}"
    latencies = (
        [tables.format_milliseconds(latency) for latency in (report.speed.before_ms, report.speed.after_ms)]
        if report.speed
        else []
    )
    is_fp16 = any(weight.dtype == F16 for weight in load_model(export_path).graph.initializers.values())
    tolerance = TOLERANCES["fp16" if is_fp16 else arguments.precision]
    return passed and error <= tolerance, [status, fused, f"{error:.0e}", *(latencies or ["", ""])]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("--python", help="the interpreter whose ONNX Runtime is used")
    parser.add_argument("--only", nargs="+", default=["*"], help="patterns for the exports' names")
    parser.add_argument("--precision", choices=TOLERANCES, default="fp32")
    parser.add_argument(
        "--longest", type=int, default=sys.maxsize, help="the maximum sequence length; 31 on Mesa's software driver"
    )
    arguments = parser.parse_args()
    export_paths = sorted(arguments.zoo.glob("*/model.onnx"))
    export_paths = [
        path for path in export_paths if any(fnmatch(path.parent.name, pattern) for pattern in arguments.only)
    ]
    with use_interpreter(arguments.python):
        provider = find_provider()
        print(
            f"{provider}, ONNX Runtime {'.'.join(map(str, get_runtime_version()))}, {arguments.precision}\n", flush=True
        )
        results = {path.parent.name: check_export(path, provider, arguments) for path in export_paths}
    header = ["export", "check", "attention fused", "error", "export, ms", "onnxweld, ms"]
    print(tables.format_table(header, [[name, *row] for name, (_, row) in results.items()]))
    failed_names = [name for name, (passed, _) in results.items() if not passed]
    print(f"\n{len(results) - len(failed_names)} of {len(results)} passed")
    sys.exit(f"failed: {', '.join(failed_names)}" if failed_names else 0 if results else "no export was found")


if __name__ == "__main__":
    main()

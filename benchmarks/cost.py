"""Measures the run time and peak memory of each optimizer process, and writes them in docs/performance.md.

    python benchmarks/cost.py MODELS WORK [--only PART ...]

MODELS is as for speed.py. The `large` part temporarily needs 20 GB of disk in WORK.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
import tables
from candidates import PEERS_SCRIPT
from models import MODELS

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import graphs

# A child's peak memory starts at its parent's, so a small intermediate process launches each command.
_LAUNCHER_SCRIPT = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run([sys.executable, *sys.argv[1:]], check=True, capture_output=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e3)
"""


def measure_process(*command):
    """Run Python with the arguments `command`, and return the seconds and the peak megabytes of its largest process."""
    output = subprocess.check_output([sys.executable, "-c", _LAUNCHER_SCRIPT, *map(str, command)], text=True)
    return tuple(map(float, output.split()))


def measure_commands(commands, round_count):
    """Format the median run time and the peak memory of each of `commands`, from interleaved rounds."""
    runs = [[measure_process(*command) for command in commands] for _ in range(round_count)]
    return [
        f"{np.median(seconds):.2f} s, {megabytes.max():,.0f} MB"
        for seconds, megabytes in np.moveaxis(np.array(runs), 0, -1)
    ]


def make_optimize_command(source_path, output_path, *flags):
    return "-m", "onnxweld", "optimize", source_path, "-o", output_path, *flags


def benchmark_peers(arguments):
    models_directory, output_path = arguments.models_directory, arguments.work_directory / "out.onnx"
    columns = {}
    for name in ("gpt2_nopast", "smollm2"):
        model, source_path = MODELS[name], models_directory / name / "model.onnx"
        commands = {
            "onnxweld --no-verify": make_optimize_command(source_path, output_path, "--no-verify"),
            "onnxweld": make_optimize_command(source_path, output_path),
            "onnxscript": (PEERS_SCRIPT, "onnxscript", source_path, output_path),
            "onnxslim": (PEERS_SCRIPT, "onnxslim", source_path, output_path),
            "onnxruntime.transformers": (
                PEERS_SCRIPT,
                "transformers",
                source_path,
                output_path,
                model.peer_model_types[0],
                model.head_count,
                model.hidden_size,
            ),
        }
        columns[f"{model.title}, {source_path.stat().st_size / 1e6:.0f} MB"] = measure_commands(
            commands.values(), arguments.rounds
        )
    return tables.format_table(["optimizer", *columns], zip(commands, *columns.values(), strict=True))


def benchmark_calibration(arguments):
    source_path, output_path = arguments.models_directory / "smollm2/model.onnx", arguments.work_directory / "out.onnx"
    int8_command = make_optimize_command(
        source_path, output_path, "--precision", "int8", "--tokenizer", MODELS["smollm2"].hub_id
    )
    runs = [
        [measure_process(*command)[0] for command in (make_optimize_command(source_path, output_path), int8_command)]
        for _ in range(arguments.rounds)
    ]
    fp32_seconds, int8_seconds = np.median(runs, axis=0)
    row = ["SmolLM2", f"{fp32_seconds:.0f} s", f"{int8_seconds:.0f} s", f"{int8_seconds / fp32_seconds:.1f}x"]
    return tables.format_table(["with verification", "fp32", "calibrated int8", "ratio"], [row])


class ExternalWeightsGraph(graphs.Graph):
    """A graph builder that streams each weight matrix to `weights_file`."""

    weights_file: BinaryIO

    def weight(self, *shape):
        value = super().weight(*shape) if len(shape) < 2 else self.constant(np.zeros((), np.float32))
        if len(shape) == 2:
            data = self.rng.standard_normal(shape, np.float32) / np.float32(shape[0] ** 0.5)
            tensor = self.initializers[-1]
            tensor.dims.extend(shape)
            onnx.external_data_helper.set_external_data(tensor, "weights", self.weights_file.tell(), data.nbytes)
            tensor.ClearField("raw_data")
            self.weights_file.write(data.data)
        return value


def write_large_model(directory):
    """Write a decoder with 8 GB of external weights to `directory`."""
    with (directory / "weights").open("wb") as ExternalWeightsGraph.weights_file:
        onnx.save(
            graphs.build_decoder(
                layers=48, heads=16, kv_heads=16, size=128, width=2048, graph_class=ExternalWeightsGraph
            ),
            directory / "model.onnx",
        )


def benchmark_scaling(arguments):
    commands = {"`onnxweld --help`": ("-m", "onnxweld", "--help")}
    for layer_count in (30, 300):
        onnx.save(graphs.build_decoder(layer_count), source_path := arguments.work_directory / f"{layer_count}.onnx")
        commands[f"a narrow decoder of {layer_count} layers"] = make_optimize_command(
            source_path, arguments.work_directory / "out.onnx", "--no-verify"
        )
    return tables.format_table(
        ["without verification", "time, peak memory"],
        zip(commands, measure_commands(commands.values(), 3), strict=True),
    )


def benchmark_large_model(arguments):
    """Measure peak memory only, since disk speed dominates the run time."""
    with tempfile.TemporaryDirectory(dir=arguments.work_directory) as directory_name:
        directory = Path(directory_name)
        write_large_model(directory)
        gigabytes, rows = (directory / "weights").stat().st_size / 1e9, []
        for precision in ("fp32", "int8", "int4"):
            _, peak_megabytes = measure_process(
                *make_optimize_command(
                    directory / "model.onnx", directory / "out.onnx", "--no-verify", "--precision", precision
                )
            )
            rows.append((f"`--no-verify --precision {precision}`", f"{peak_megabytes:,.0f} MB"))
    return tables.format_table([f"a decoder with {gigabytes:.1f} GB of external weights", "peak memory"], rows)


def main():
    parts = {
        "cost": benchmark_peers,
        "calibration": benchmark_calibration,
        "scaling": benchmark_scaling,
        "large": benchmark_large_model,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models_directory", metavar="MODELS", type=Path)
    parser.add_argument("work_directory", metavar="WORK", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument(
        "--rounds", type=int, default=3, help="repetitions of the peer comparison, about 2 minutes each"
    )
    arguments = parser.parse_args()
    arguments.work_directory.mkdir(parents=True, exist_ok=True)
    for name in arguments.only:
        tables.publish_section(name, parts[name](arguments))


if __name__ == "__main__":
    main()

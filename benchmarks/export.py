"""Exports the benchmark's models with PyTorch's default exporter and settings, at opset 18.

    python benchmarks/export.py MODELS [NAME ...]

Some peers match only older exports. Put those in the directory of MODELS/NAME/model.onnx, as docs/performance.md
describes.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from models import LONG_INPUT_MODELS, MODELS

from onnxweld.assets.model_assets import ModelAssets
from onnxweld.sources.export.checkpoint import Checkpoint
from onnxweld.sources.export.example_inputs import ExampleInputs
from onnxweld.sources.export.loading import load_checkpoint
from onnxweld.sources.export.tasks import TASKS, ExportTask

EXPORT_TASKS = {
    "embed": TASKS["feature-extraction"],
    "rank": TASKS["text-classification"],
    "embed_image": TASKS["image-feature-extraction"],
    "predict": replace(TASKS["text-generation"], input_kind="text"),
    "generate": TASKS["text-generation"],
}


def export_model(checkpoint_directory: Path, task: ExportTask, output_path: Path) -> None:
    """Export the first output of the checkpoint for `task`, and the KV cache if `task` has one."""
    assets = ModelAssets(checkpoint_directory)
    checkpoint = Checkpoint(load_checkpoint(assets, task, trust_remote_code=False), task)
    checkpoint.model.set_attn_implementation("sdpa")  # the default of transformers
    checkpoint.output_names = checkpoint.output_names[:1]
    example_inputs = ExampleInputs(checkpoint, assets)
    feed = example_inputs.make_trace_feed()
    program = torch.onnx.export(
        checkpoint.build_positional_module(list(feed)),
        tuple(map(torch.from_numpy, feed.values())),
        input_names=list(feed),
        output_names=list(checkpoint.run(feed)),
        dynamic_shapes=(tuple(map(example_inputs.get_dynamic_axes, feed)),),
        opset_version=18,
    )
    output_path.parent.mkdir(parents=True, exist_ok=True)
    program.save(output_path)


def main():
    all_models = MODELS | LONG_INPUT_MODELS
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models_directory", metavar="MODELS", type=Path)
    parser.add_argument("names", nargs="*", choices=all_models)
    arguments = parser.parse_args()
    for name in arguments.names or MODELS:
        model = all_models[name]
        directory = Path(snapshot_download(model.hub_id, allow_patterns=["*config.json", "model.safetensors"]))
        export_model(directory, EXPORT_TASKS[model.task], arguments.models_directory / name / "model.onnx")


if __name__ == "__main__":
    main()

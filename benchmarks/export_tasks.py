"""Exports the speech, translation and vision models with Optimum, or downloads their published ONNX files.

    pip install torch torchvision timm sentencepiece optimum-onnx
    python benchmarks/export_tasks.py MODELS [NAME ...]

Optimum's exporter needs transformers 4 and Python 3.13, so this script needs a separate environment.
"""

import argparse
import shutil
from pathlib import Path

from huggingface_hub import snapshot_download
from task_models import TASK_MODELS

PUBLISHED_FILE_PATTERNS = ("*.json", "*medium.onnx", "onnx/model.onnx", "voices/*.bin")


def export_model(model, output_directory):
    from optimum.exporters.onnx import main_export

    main_export(model.hub_id, output_directory, task=model.optimum_task, do_validation=False)
    for path in output_directory.glob("decoder_*model.onnx"):  # the merged decoder contains both unmerged ones
        path.unlink()


def download_model(model, output_directory):
    patterns = [f"{model.subdirectory}{pattern}" for pattern in PUBLISHED_FILE_PATTERNS]
    shutil.copytree(
        Path(snapshot_download(model.hub_id, allow_patterns=patterns), model.subdirectory), output_directory
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models_directory", metavar="MODELS", type=Path)
    parser.add_argument("names", nargs="*", choices=TASK_MODELS)
    arguments = parser.parse_args()
    for name in arguments.names or TASK_MODELS:
        model = TASK_MODELS[name]
        (export_model if model.optimum_task else download_model)(model, arguments.models_directory / name)


if __name__ == "__main__":
    main()

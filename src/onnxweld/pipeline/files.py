"""Optimizes a bundle into an output file or directory."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from onnxweld.assets.model_assets import ModelAssets
from onnxweld.clients.directory import is_model_file, map_companion_files, resolve_output_paths, stage_companion_files
from onnxweld.clients.genai import check_servable, list_genai_notes, prepare_genai_files
from onnxweld.clients.genai_speech import check_speech_servable, list_speech_notes, prepare_speech_files
from onnxweld.config.specs import RewriteSpec
from onnxweld.errors import OnnxweldError
from onnxweld.io.atomic import check_writable, open_transaction
from onnxweld.io.load import list_weights_locations
from onnxweld.io.save import stage_model
from onnxweld.pipeline.build import BuildResult
from onnxweld.pipeline.job import Job
from onnxweld.progress import Stage, report_stage
from onnxweld.report.records import Report
from onnxweld.sources.bundle import ModelBundle


def check_page_path(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm") or os.path.isdir(path):  # noqa: PTH112
        raise OnnxweldError(f"--report writes an .html file, not {path}")
    check_writable(path)


def optimize_into(job: Job, bundle: ModelBundle, output: Path, page_path: Path | None) -> dict[Path, Report]:
    """Return the report of each model file. Nothing is written until all have passed, and then all files or none."""
    source = bundle.source
    assert source is not None
    source_paths = dict(zip(bundle.component_names, source.models, strict=True))
    output_paths = dict(zip(bundle.component_names, resolve_output_paths(source, output).values(), strict=True))
    if job.options.genai:
        _check_genai(bundle, job.options.rewrite_spec, output)
        output_paths = {name: output / Path(name).name for name in output_paths}
    result = job.optimize(bundle)
    if job.options.genai:
        result = _add_genai_notes(result, bundle, job.options.rewrite_spec)
    for name, report in result.reports.items():
        _check_input_survives(source_paths[name], output_paths[name], report)
    report_stage(Stage.WRITE)
    files = {output / name: content for name, content in _make_client_files(job, bundle, result, output).items()}
    if page_path is not None:
        files[page_path] = _render_page(source.name, bundle, result, output_paths)
    with open_transaction([*map_companion_files(source, output).values(), *files, *output_paths.values()]) as pending:
        stage_companion_files(source, output, pending)
        for path, content in files.items():
            with pending.open_file(path) as file:
                file.write(content)
        for name, model in result.models.items():
            has_weights_file = bundle.export_task is None and bool(list_weights_locations(source_paths[name]))
            stage_model(model, output_paths[name], pending, external=has_weights_file)
    return {output_paths[name]: report for name, report in result.reports.items()}


def _check_genai(bundle: ModelBundle, spec: RewriteSpec, output: Path) -> None:
    task = bundle.export_task
    if is_model_file(output):
        raise OnnxweldError(f"--genai writes a directory, and {output} names a file")
    if task and task.has_decoder and task.input_kind == "audio":
        check_speech_servable(bundle.assets)
    elif task and task.name != "text-generation":
        raise OnnxweldError(
            f"--genai serves causal language models and Whisper, and this checkpoint is for {task.name}"
        )
    elif len(bundle.component_names) > 1:
        raise OnnxweldError(
            "--genai serves an ONNX model of one part, and this one has several; start from its checkpoint"
        )
    check_servable(bundle.assets, spec=spec)  # before the export, which takes long
    if len(bundle.component_names) == 1:
        check_servable(bundle.assets, *bundle.models.values())


def _add_genai_notes(result: BuildResult, bundle: ModelBundle, spec: RewriteSpec) -> BuildResult:
    """Add to the decoder's report how onnxruntime-genai will generate differently from transformers."""
    list_notes = list_speech_notes if len(result.models) > 1 else list_genai_notes
    name, report = list(result.reports.items())[-1]
    report = replace(report, hints=(*report.hints, *list_notes(result.models, bundle.assets, spec)))
    return replace(result, reports={**result.reports, name: report})


def _check_input_survives(source_path: Path, output_path: Path, report: Report) -> None:
    verification = report.verification
    is_in_place = output_path.exists() and source_path.exists() and output_path.samefile(source_path)
    if is_in_place and verification.status in ("rewrites only", "not verified"):
        raise OnnxweldError(
            f"{output_path} is the input, and is not replaced by a result that could not be checked: "
            f"{verification.notes[0]}"
        )


def _make_client_files(job: Job, bundle: ModelBundle, result: BuildResult, output: Path) -> dict[str, bytes]:
    """Return the generated files of the output directory, by name."""
    assets, files = ModelAssets(bundle.assets.directory) if bundle.assets.tokenizer_name else bundle.assets, {}
    if bundle.export_task and not is_model_file(output) and not assets.has_file("tokenizer.json") and assets.tokenizer:
        files["tokenizer.json"] = assets.tokenizer.to_str().encode()
    if job.options.genai:
        models = {Path(name).name: model for name, model in result.models.items()}
        files |= (prepare_speech_files if len(models) > 1 else prepare_genai_files)(
            models, assets, job.options.rewrite_spec
        )
    return files


def _render_page(title: str, bundle: ModelBundle, result: BuildResult, output_paths: Mapping[str, Path]) -> bytes:
    from onnxweld.report import page

    parts = []
    for name, report in result.reports.items():
        speed = report.speed
        profiles = (speed.operators_before, speed.operators_after) if speed else (None, None)
        parts.append(
            page.ReportPart(output_paths[name].name, bundle.models[name], result.models[name], report, *profiles)
        )
    return page.render_page(title, parts)

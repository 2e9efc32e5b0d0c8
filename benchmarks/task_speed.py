"""Builds, times and evaluates the candidates for one speech, translation or vision model. Each is a directory."""

import shutil
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import task_inputs
from candidates import FAST_NAME, PEERS_SCRIPT, Candidate, make_record, run_build, run_onnxweld
from task_models import TaskModel

from onnxweld.config.specs import SampleSpec, SourceSpec
from onnxweld.errors import OnnxweldError
from onnxweld.graph.nodes import Feed
from onnxweld.inputs.builtin import load_builtin_samples
from onnxweld.inputs.sample_files import load_samples
from onnxweld.io.load import load_model
from onnxweld.io.save import save_model
from onnxweld.runtime.session import Session
from onnxweld.runtime.timing import measure_interleaved
from onnxweld.runtime.workers import RuntimeFailure
from onnxweld.sources.bundle import open_bundle
from onnxweld.sources.locate import locate_source
from onnxweld.tasks.discovery import find_tasks
from onnxweld.tasks.task import Task
from onnxweld.transforms.interface import select_outputs

SECONDS_PER_CANDIDATE = 2.0
LOSSLESS_FEED_COUNT, DETECTION_FEED_COUNT, STATIC_CALIBRATION_FEED_COUNT = 2, 8, 4


def load_task(directory: Path, stack: ExitStack) -> Task:
    bundle = stack.enter_context(open_bundle(directory, SourceSpec()))
    [task] = find_tasks(bundle.models, bundle.assets)
    return task


class TaskRunner:
    """The loaded components of the model in `directory`. A decoder is teacher-forced with the tokens of `reference`."""

    def __init__(self, directory: Path, reference: Task, stack: ExitStack):
        task = load_task(directory, stack)
        self.task = task.align_with(reference) if task.is_autoregressive else task
        self.node_count = sum(1 for component in task.models.values() for _ in component.graph.all_nodes())
        self.megabytes = sum(path.stat().st_size for path in locate_source(directory).models) / 1e6
        self.runner = stack.enter_context(self.task.open())

    def compute_outputs(self, feed: Feed):
        """Return each output for `feed`. The logits of all decode steps are concatenated along the token axis."""
        names = list(self.task.signature.outputs)
        [steps] = map(list, self.runner.run([self._select_inputs(feed)], names))
        return [np.hstack([step.outputs[name] for step in steps]) for name in names]

    def time(self, feed: Feed, repeats: int):
        return self.runner.time(self._select_inputs(feed), repeats)

    def _select_inputs(self, feed: Feed) -> Feed:
        return {str(value.name): feed[str(value.name)] for value in self.task.entry.graph.inputs}


class CTranslate2Runner:
    """An int8 CTranslate2 model that decodes as many steps as there are `decoder_tokens`."""

    def __init__(self, model: TaskModel, directory: Path, tokenizer_path: Path, decoder_tokens: list[int]):
        import ctranslate2
        from tokenizers import Tokenizer

        self.ctranslate2, self.decoder_tokens = ctranslate2, decoder_tokens
        self.tokenizer = Tokenizer.from_file(str(tokenizer_path))
        model_class = ctranslate2.models.Whisper if model.input_kind == "speech" else ctranslate2.Translator
        self.model = model_class(str(directory), compute_type="int8")

    def time(self, feed, repeats):
        length, durations = len(self.decoder_tokens), []
        for _ in range(repeats):
            start_time = time.perf_counter()
            if "input_ids" in feed:
                tokens = list(map(self.tokenizer.id_to_token, feed["input_ids"][0]))
                self.model.translate_batch(
                    [tokens], beam_size=1, min_decoding_length=length, max_decoding_length=length
                )
            else:
                features = self.ctranslate2.StorageView.from_array(feed["input_features"])
                self.model.generate(features, [self.decoder_tokens[:4]], beam_size=1)
            durations.append(time.perf_counter() - start_time)
        return durations


def can_load(path: Path):
    try:
        Session(load_model(path)).close()
    except OnnxweldError as error:
        print(f"skipped {path.parent.name}: {error}", file=sys.stderr)
        return False
    return True


def build_peer_models(
    model: TaskModel, export_directory: Path, calibration_feeds: Sequence[Feed], work_directory: Path
):
    """Build each peer. The quantizers, except the static one, start from onnxruntime.transformers' output if any."""
    component_paths = [path.relative_to(export_directory) for path in locate_source(export_directory).models]
    entry_path = component_paths[-1]  # an encoder's file name sorts after its decoder's
    candidates = [Candidate("export", export_directory, "peer")]
    for index, feed in enumerate(calibration_feeds[:: -(-len(calibration_feeds) // STATIC_CALIBRATION_FEED_COUNT)]):
        np.savez(work_directory / f"static-{index}.npz", allow_pickle=False, **feed)

    def add_candidate(name, source_directory, arguments, *, entry_arguments=None, is_lossy=True):
        """Run peers.py with `arguments` on each component, and return the candidate's directory, or None."""
        directory = work_directory / name.replace(" ", "").replace(",", "-")
        for path in component_paths:
            peer, *settings = entry_arguments if entry_arguments and path == entry_path else arguments
            output_path = directory.with_name(f"{directory.name}-{path.stem}") / path.name
            is_built = run_build([PEERS_SCRIPT, peer, source_directory / path, output_path, *settings], output_path)
            if not (is_built and can_load(output_path)):
                if len(component_paths) == 1:
                    return None
                output_path = (source_directory / path).resolve()  # the peer may still speed up the other component
            shutil.copytree(export_directory, directory, ignore=shutil.ignore_patterns("*.onnx"), dirs_exist_ok=True)
            (directory / path).unlink(missing_ok=True)
            (directory / path).hardlink_to(output_path)
        candidates.append(Candidate(name, directory, "peer", is_lossy))
        return directory

    fused_directory = model.peer_settings and add_candidate(
        "onnxruntime.transformers", export_directory, ["transformers", *model.peer_settings], is_lossy=False
    )
    add_candidate("quantize_dynamic", fused_directory or export_directory, ["quantize_matmuls"])
    add_candidate("MatMulNBits, 8 bits", fused_directory or export_directory, ["matmul_nbits", 8, 128])
    static_arguments = ["quantize_static", work_directory]
    add_candidate("quantize_static", export_directory, ["quantize_matmuls"], entry_arguments=static_arguments)
    return candidates


def build_onnxweld_models(
    model: TaskModel, export_directory: Path, calibration_path: Path | None, work_directory: Path
):
    """Build the lossless model from the export, and `--fast` from the Hub id unless `model.needs_export`."""
    source = export_directory if model.needs_export else f"{model.hub_id}/{model.subdirectory}".rstrip("/")
    fast_flags = ["--fast", *(["--outputs", model.output_name] if model.output_name else [])]
    flags_by_name = {FAST_NAME: fast_flags}
    if calibration_path:
        flags_by_name[f"{FAST_NAME} --samples"] = [*fast_flags, "--samples", str(calibration_path)]
    lossless_directory = run_onnxweld("onnxweld", export_directory, model.lossless_flags.split(), work_directory)
    return [Candidate("onnxweld", lossless_directory, "onnxweld")] + [
        Candidate(name, run_onnxweld(name, source, flags, work_directory), "onnxweld", is_lossy=True)
        for name, flags in flags_by_name.items()
    ]


def extract_single_output(export_directory: Path, output_name: str, output_directory: Path) -> Path:
    """Copy the export to `output_directory` with only the output `output_name`, unless that copy exists."""
    if not output_directory.exists():
        shutil.copytree(export_directory, output_directory, ignore=shutil.ignore_patterns("*.onnx"))
        select_outputs(onnx_model := load_model(export_directory / "model.onnx"), [output_name])
        save_model(onnx_model, output_directory / "model.onnx")
    return output_directory


def read_samples(task: Task, path: Path | None):
    """Return all samples at `path` for `task`, or the built-in samples if `path` is None."""
    if path is None:
        return load_builtin_samples(task.entry, task.synthesizer, task.assets)
    return load_samples(SampleSpec(path=path), task.entry, task.synthesizer.signature, task.assets, load_all=True)


def benchmark_model(model: TaskModel, export_directory: Path, work_directory: Path):
    """Return the latency and the error of each candidate for `model`, as JSON data."""
    if model.output_name:
        export_directory = extract_single_output(export_directory, model.output_name, work_directory / "export")
    calibration_path, evaluation_path = task_inputs.write_samples(model, work_directory)
    with ExitStack() as stack:
        reference = load_task(export_directory, stack)
        evaluation_samples = read_samples(reference, evaluation_path)
        reference = reference.with_samples(evaluation_samples)
        feeds = evaluation_samples.feeds[: DETECTION_FEED_COUNT if model.output_kind == "boxes" else None]
        calibration_feeds = read_samples(reference, calibration_path).feeds
        export_candidate, *other_candidates = build_peer_models(
            model, export_directory, calibration_feeds, work_directory
        )
        other_candidates += build_onnxweld_models(model, export_directory, calibration_path, work_directory)
        export_runner = TaskRunner(export_candidate.path, reference, stack)
        expected = [export_runner.compute_outputs(feed) for feed in feeds]

        def evaluate_outputs(candidate, runner, actual):
            metric, error, budget = task_inputs.compute_error(model, expected[: len(actual)], actual)
            return make_record(candidate, metric, error, budget, runner.node_count, runner.megabytes)

        runners: list[TaskRunner | CTranslate2Runner] = [export_runner]
        records = [evaluate_outputs(export_candidate, export_runner, expected)]
        for candidate in other_candidates:
            try:
                runner = TaskRunner(candidate.path, reference, stack)
                actual = list(map(runner.compute_outputs, feeds if candidate.is_lossy else feeds[:LOSSLESS_FEED_COUNT]))
            except RuntimeFailure as error:
                if candidate.origin == "onnxweld":
                    raise
                print(f"skipped {candidate.name}: {error}", file=sys.stderr)
                continue
            records.append(evaluate_outputs(candidate, runner, actual))
            runners.append(runner)
        if reference.is_autoregressive:
            decoder_tokens = export_runner.runner.generate(feeds[0])[:-1]  # the last token is not fed back
            workload, ctranslate2_directory = f"{len(decoder_tokens)} tokens", work_directory / "ct2/model"
            if run_build([PEERS_SCRIPT, "ctranslate2", model.hub_id, ctranslate2_directory], ctranslate2_directory):
                tokenizer_path = export_directory / "tokenizer.json"
                runners.append(CTranslate2Runner(model, ctranslate2_directory, tokenizer_path, decoder_tokens))
                records.append({"name": "CTranslate2, int8", "origin": "other", "is_lossy": True, "is_headline": False})
        else:
            workload = _format_workload_size(feeds[0], expected[0])
        timings = measure_interleaved(runners, feeds[0], seconds=SECONDS_PER_CANDIDATE * len(runners))
    records = [record | {"ms": timing.median_ms} for record, timing in zip(records, timings, strict=True)]
    return {"title": model.title, "workload": workload, "candidates": records}


def _format_workload_size(feed, outputs):
    """Format the size of an input image, or the length of an input or output waveform."""
    first_input = next(iter(feed.values()))
    if first_input.ndim == 4:
        return f"{first_input.shape[2]} x {first_input.shape[3]}"
    return f"{max(first_input.size, outputs[0].size):,} samples"

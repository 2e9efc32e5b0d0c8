"""Exports the graphs of a checkpoint: a single graph, or an encoder and a decoder."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onnxweld.assets.model_assets import ModelAssets
from onnxweld.config.specs import SourceSpec
from onnxweld.errors import OnnxweldError
from onnxweld.graph.tensor_names import PAST_PREFIX, rename_present_to_past
from onnxweld.progress import Stage, report_stage
from onnxweld.sources.export.adapter import Adapter
from onnxweld.sources.export.cache import UNSUPPORTED_STATE_MESSAGE
from onnxweld.sources.export.check import describe_mismatch
from onnxweld.sources.export.checkpoint import Checkpoint
from onnxweld.sources.export.decoder import Decoder, DecoderInputs, EncoderWithCache
from onnxweld.sources.export.diagnostics import suppress_logging, wrap_errors
from onnxweld.sources.export.example_inputs import ExampleInputs, InputSizes
from onnxweld.sources.export.export_graph import compute_reference_runs, export_graph
from onnxweld.sources.export.loading import LoadedModel, load_checkpoint
from onnxweld.sources.export.merged_decoder import merge_decoders
from onnxweld.sources.export.notes import (
    describe_dropped_modalities,
    describe_ignored_inputs,
    describe_missing_weights,
    format_names,
)
from onnxweld.sources.export.result import ExportResult, ReferenceRun
from onnxweld.sources.export.tasks import ExportTask


def export_parts(
    assets: ModelAssets, task: ExportTask, spec: SourceSpec, adapter: Adapter | None
) -> list[ExportResult]:
    with suppress_logging():
        with wrap_errors(f"the checkpoint does not load for {task.name}"):
            checkpoint = Checkpoint(_load_model(assets, task, spec.trust_remote_code, adapter), task)
        report_stage(Stage.RUN_PYTORCH)
        with wrap_errors(f"the checkpoint does not run for {task.name}"):
            examples = ExampleInputs(checkpoint, assets)
            encoder = EncoderWithCache(checkpoint) if task.has_decoder and spec.for_genai else checkpoint
            check_runs = compute_reference_runs(encoder, examples.make_check_feeds())
            _drop_untrained_outputs(checkpoint, check_runs)
            if task.input_kind == "cached text":
                _require_complete_cache(checkpoint, examples)
            parts = [export_graph(encoder, examples, check_runs)]
            if task.has_decoder:
                parts.append(_export_decoder(checkpoint, check_runs, spec.for_genai))
    notes = (
        *describe_dropped_modalities(adapter.base_assets if adapter else assets, task),
        *describe_missing_weights(checkpoint.loaded.missing_weights),
        *describe_ignored_inputs(checkpoint.loaded.ignored_inputs),
    )
    return [replace(parts[0], notes=notes), *parts[1:]]


def _load_model(assets: ModelAssets, task: ExportTask, trust_remote_code: bool, adapter: Adapter | None) -> LoadedModel:
    if adapter is None:
        return load_checkpoint(assets, task, trust_remote_code)
    from onnxweld.sources.export.peft_model import load_adapted_model  # PEFT is needed only for adapters

    return load_adapted_model(adapter, assets, task, trust_remote_code)


def _export_decoder(checkpoint: Checkpoint, encoder_runs: list[ReferenceRun], for_genai: bool) -> ExportResult:
    """Export the decoder. GenAI needs no first-step graph, since its encoder outputs the cross-attention cache."""
    decoder = Decoder(checkpoint, encoder_runs[0].outputs["last_hidden_state"].shape[-1])
    branches = []
    for has_past in (True,) if for_genai else (True, False):
        examples = DecoderInputs(decoder, encoder_runs, has_past=has_past)
        check_runs = compute_reference_runs(decoder, examples.make_check_feeds())
        _require_trained_outputs(checkpoint, check_runs[0], ["logits"])
        branches.append(export_graph(decoder, examples, check_runs))
    return branches[0] if for_genai else merge_decoders(*branches)


def _drop_untrained_outputs(checkpoint: Checkpoint, runs: list[ReferenceRun]) -> None:
    """Remove optional outputs that read missing weights, which are NaN. Raise if an output of the task does."""
    _require_trained_outputs(checkpoint, runs[0], checkpoint.task.output_names)
    untrained_names = [name for name, array in runs[0].outputs.items() if np.isnan(array).any()]
    checkpoint.output_names = tuple(name for name in checkpoint.output_names if name not in untrained_names)
    for run in runs:
        for name in untrained_names:
            del run.outputs[name]


def _require_trained_outputs(checkpoint: Checkpoint, run: ReferenceRun, output_names: Sequence[str]) -> None:
    if invalid_names := [name for name in output_names if name not in run.outputs or np.isnan(run.outputs[name]).any()]:
        missing_weights = checkpoint.loaded.missing_weights
        cause = (
            f"the checkpoint lacks {format_names(missing_weights)}"
            if missing_weights
            else f"the model returns no valid {invalid_names[0]}"
        )
        raise OnnxweldError(f"{cause}, which {checkpoint.task.name} needs: pass another --task")


def _require_complete_cache(checkpoint: Checkpoint, examples: ExampleInputs) -> None:
    """Refuse a model that has state outside its cache, since its graph would lose the prompt between steps."""
    prompt_feed = examples.make_feed(InputSizes(1, 6))
    token_inputs = {name: array for name, array in prompt_feed.items() if not name.startswith(PAST_PREFIX)}
    past = rename_present_to_past(
        checkpoint.run(prompt_feed | {name: array[:, :-1] for name, array in token_inputs.items()})
    )
    expected = {"logits": checkpoint.run(prompt_feed)["logits"][:, -1:]}
    step_feed = {
        name: array if name == "attention_mask" and examples.has_keys else array[:, -1:]
        for name, array in token_inputs.items()
    } | past
    if not past or describe_mismatch(ReferenceRun(step_feed, expected), checkpoint.run(step_feed)):
        raise OnnxweldError(UNSUPPORTED_STATE_MESSAGE)

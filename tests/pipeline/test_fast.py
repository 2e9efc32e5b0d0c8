"""The options that `fast` chooses, and the metadata of its result."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
from graphs import WIDTH, Graph, add_encoder_layers, build_decoder, build_encoder
from text_models import make_sentences, save_text_model

import onnxweld
from onnxweld.config.specs import SourceSpec
from onnxweld.errors import OnnxweldError
from onnxweld.pipeline import build, fast
from onnxweld.pipeline.job import Job
from onnxweld.pipeline.prepare import prepare_model
from onnxweld.pipeline.specs import VariantSpec
from onnxweld.sources.bundle import open_bundle


@pytest.fixture
def samples(tmp_path, monkeypatch):
    """A file of texts. The quantized model also wins the timing, which a model this small would not."""
    monkeypatch.setattr(build, "select_fastest_model", lambda *_: 1)
    (tmp_path / "texts.txt").write_text("\n".join(make_sentences(12)))
    return tmp_path / "texts.txt"


def get_first_cache_type(**options):
    job = Job.from_keywords({"fast": True} | options)
    with open_bundle(build_decoder(1), SourceSpec()) as bundle:
        [task] = prepare_model(bundle, replace(job.prepare_spec, verify=False)).tasks
    [component] = task.components.values()
    requested = VariantSpec(precision=job.options.rewrite_spec.precision)
    return fast.list_fast_variants(component, requested, job.user_options, job.options.shapes)[0].precision.cache


def save_declared_model(directory, model, files):
    directory.mkdir()
    onnx.save(model, directory / "model.onnx")
    for name, content in files.items():
        (directory / name).write_text(json.dumps(content))
    return directory


def build_projected_encoder():
    graph = Graph()
    return graph.model(y=graph.LpNormalization(add_encoder_layers(graph, layers=1)[0] @ graph.weight(WIDTH, 16)))


@pytest.mark.parametrize(
    ("task", "options", "expected_flags"),
    [
        ("embeddings", {}, ("--skip-padding", "--precision int8")),
        ("embeddings", {"skip_padding": False}, ("--precision int8",)),
        ("embeddings", {"precision": "fp32"}, ("--skip-padding",)),
        ("embeddings", {"max_error": 1e-12}, ("--skip-padding",)),
        ("replies", {}, ("--last-logits", "--precision int8")),
    ],
)
@pytest.mark.slow
def test_fast_lists_its_choices_and_keeps_explicit_options(tmp_path, samples, task, options, expected_flags):
    source = save_text_model(tmp_path / "in", task)
    [report] = onnxweld.optimize_files(source, tmp_path / "out", fast=True, samples=samples, **options).values()
    assert report.chosen == report.narrowing == expected_flags
    comparison = onnxweld.compare(source, tmp_path / "out", samples=samples)
    assert comparison.passed
    assert comparison.narrowing == tuple(flag for flag in expected_flags if "precision" not in flag)


BERT = {"config.json": {"architectures": ["BertModel"], "hidden_size": WIDTH}}
LATE_INTERACTION = {"modules.json": [{"type": "pylate.models.Dense.Dense", "path": "1_Dense"}]}


@pytest.mark.parametrize(
    ("build_model", "files", "task", "flag", "is_chosen"),
    [
        (lambda: build_encoder(layers=1), BERT, None, "--skip-padding", True),
        (lambda: build_encoder(layers=1), {}, None, "--skip-padding", False),
        (lambda: build_encoder(layers=1), BERT | LATE_INTERACTION, None, "--skip-padding", False),
        (build_projected_encoder, BERT, None, "--skip-padding", False),
        (
            lambda: build_decoder(1),
            {"config.json": {"architectures": ["LlamaForCausalLM"]}},
            None,
            "--last-logits",
            True,
        ),
        (lambda: build_decoder(1), {}, "text-generation", "--last-logits", True),
        (lambda: build_decoder(1), {}, None, "--last-logits", False),
        (
            lambda: build_decoder(1),
            {"config.json": {"architectures": ["StreamingForCTC"]}},
            None,
            "--last-logits",
            False,
        ),
    ],
)
def test_fast_narrows_only_on_confirmed_declaration(tmp_path, build_model, files, task, flag, is_chosen):
    source = save_declared_model(tmp_path / "in", build_model(), files)
    report = onnxweld.optimize(source, fast=True, precision="fp32", task=task).report
    assert report.chosen == ((flag,) if is_chosen else ())
    assert any(f"left out {flag}" in hint for hint in report.hints) != is_chosen


@pytest.mark.parametrize(
    ("options", "expected_cache"),
    [
        ({"genai": True}, "int8"),
        ({"genai": True, "shapes": ["1x16", "1x2000"]}, "int8"),
        ({"genai": True, "shapes": ["1x16"]}, "float"),
        ({"genai": True, "speculate": True}, "float"),
        ({"genai": True, "precision": "fp32"}, "float"),
        ({"genai": True, "target": "webgpu", "precision": "int8"}, "float"),
        ({"genai": True, "runtime_version": "1.30"}, "float"),
        ({}, "float"),
    ],
)
def test_fast_tries_int8_cache_only_for_genai(options, expected_cache):
    assert get_first_cache_type(**options) == expected_cache


def test_large_model_gets_int8_cache_only_for_long_shapes(monkeypatch):
    monkeypatch.setattr(fast, "compute_model_size", lambda _: 5e9)
    assert [get_first_cache_type(genai=True, shapes=shapes) for shapes in ([], ["1x2000"])] == ["float", "int8"]


@pytest.mark.slow
def test_fast_rejects_int8_cache_above_its_budget_fraction(tmp_path, samples):
    source, options = save_text_model(tmp_path / "in", "replies"), {"genai": True, "samples": samples}
    cache_error = onnxweld.optimize(source, cache="int8", **options).report.quantization.error
    loose, tight = (
        onnxweld.optimize(source, fast=True, max_error=factor * cache_error, **options).report for factor in (30, 1)
    )
    assert ["--cache int8" in report.chosen for report in (loose, tight)] == [True, False]
    assert "the cache alone uses" in tight.hints[0]


def test_fast_rejects_slower_variant(tmp_path, samples, monkeypatch):
    monkeypatch.setattr(build, "select_fastest_model", lambda *_: 0)
    report = onnxweld.optimize(save_text_model(tmp_path / "in", "embeddings"), fast=True, samples=samples).report
    assert report.quantization is None
    assert "no faster" in report.hints[-1]


def test_fast_skips_quantization_with_random_samples():
    report = onnxweld.optimize(build_encoder(layers=1), fast=True).report
    assert (report.chosen, "--samples" in report.hints[-1]) == ((), True)


def test_fast_raises_for_missing_samples_without_retrying(tmp_path):
    stages = []
    with pytest.raises(OnnxweldError, match="cannot read"):
        onnxweld.optimize(
            build_encoder(1), fast=True, samples=tmp_path / "no.npz", progress=lambda *x: stages.append(x[0])
        )
    assert "Rewriting" not in stages


def test_fast_keeps_image_axes_that_samples_need(tmp_path):
    graph = Graph()
    model = graph.model(y=graph.Relu(graph.input("pixel_values", ["batch", 3, "height", "width"])))
    source = save_declared_model(
        tmp_path / "in", model, {"preprocessor_config.json": {"size": {"height": 8, "width": 8}}}
    )
    for side, expected_flags in ((8, ("--dim height=8", "--dim width=8")), (6, ())):
        np.savez(tmp_path / "images.npz", pixel_values=np.ones((1, 3, side, side), np.float32))
        report = onnxweld.optimize(source, fast=True, precision="fp32", samples=tmp_path / "images.npz").report
        assert report.chosen == expected_flags


def test_fast_raises_if_explicit_precision_misses_budget(tmp_path, samples):
    source = save_text_model(tmp_path / "in", "labels")
    with pytest.raises(OnnxweldError, match="cannot meet"):
        onnxweld.optimize(source, fast=True, precision="int8", max_error=1e-14, samples=samples)


def test_result_records_origin_layer_labels_and_progress(tmp_path, samples):
    source, updates = save_text_model(tmp_path / "mine", "embeddings"), []
    [(path, report)] = onnxweld.optimize_files(
        source, tmp_path / "out", precision="int8", samples=samples, progress=lambda *update: updates.append(update)
    ).items()
    metadata = {entry.key: entry.value for entry in onnx.load(path).metadata_props}
    assert (metadata["onnxweld.source"], metadata["onnxweld.options"]) == (
        "mine",
        "--samples texts.txt --precision int8",
    )
    assert metadata["onnxweld.version"] and str(tmp_path) not in json.dumps(metadata)
    roles = ["attention query", "attention key", "attention value", "attention output", "MLP up", "MLP down"]
    assert [x.label for x in report.quantization.layers] == ["embeddings", *(f"layer 1, {role}" for role in roles)]
    assert (updates[1][0], updates[-1][0]) == ("2/6 Rewriting", "6/6 Writing")
    assert [completed for _, completed, _ in updates] == sorted(completed for _, completed, _ in updates)


def test_revision_is_rejected_for_local_path(tmp_path):
    with pytest.raises(OnnxweldError, match="--revision"):
        onnxweld.optimize(save_text_model(tmp_path / "in", "labels"), revision="main")

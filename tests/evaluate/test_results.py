"""Tests the task-level results of `compare` on samples."""

import json

import numpy as np
import onnx
import pytest
from graphs import Graph, run_model
from quantize.models import make_normal
from text_models import make_sentences, save_text_model

import onnxweld
from onnxweld.errors import OnnxweldError
from onnxweld.evaluate.results.records import count_word_errors


def get_figures(comparison):
    return {x.name: x.value if x.total is None else (x.value, x.total) for x in comparison.results.figures}


def write_json(path, items):
    path.write_text(json.dumps(items))
    return path


def predict_labels(directory, texts):
    model, ids = onnx.load(directory / "model.onnx"), (np.array([[int(w[1:]) for w in x.split()]]) for x in texts)
    return np.array([run_model(model, {"input_ids": x, "attention_mask": np.ones_like(x)})[0].argmax() for x in ids])


def test_changed_labels_and_accuracy_are_counted(tmp_path):
    names, texts = ("bad", "fair", "good"), make_sentences(60)
    first_directory, second_directory = (
        save_text_model(tmp_path / name, "labels", noise, names) for name, noise in (("a", 0), ("b", 0.5))
    )
    first, second = predict_labels(first_directory, texts), predict_labels(second_directory, texts)
    changed = int((first != second).sum())
    rows = [
        {"text": x, "label": names[n].upper() if i % 2 else int(n)}
        for i, (x, n) in enumerate(zip(texts, first, strict=True))
    ]
    samples = write_json(tmp_path / "rows.json", rows)

    comparison = onnxweld.compare(first_directory, second_directory, samples=samples, max_error=10.0)

    assert 0 < changed < 60
    assert get_figures(comparison)["changed labels"] == (changed, 60)
    assert [get_figures(comparison)[f"right in the {side} model"] for side in ("first", "second")] == [
        (60, 60),
        (60 - changed, 60),
    ]
    example = comparison.results.examples[0]
    assert (example.first, example.second) == tuple(names[x[texts.index(example.sample)]] for x in (first, second))
    assert comparison.passed
    for max_changed_count, passes in ((changed, True), (changed - 1, False)):
        assert (
            onnxweld.compare(
                first_directory, second_directory, samples=samples, max_error=10.0, max_changed=max_changed_count / 60
            ).passed
            == passes
        )
    with pytest.raises(OnnxweldError, match=r"'awful'.*bad, fair, good"):
        onnxweld.compare(
            first_directory, second_directory, samples=write_json(samples, [{"text": "w3", "label": "awful"}])
        )


@pytest.mark.parametrize(
    ("task", "figure"),
    [
        ("embeddings", "changed nearest neighbours"),
        ("ranks", "changed best results"),
        ("entities", "entities lost"),
        ("spans", "changed spans"),
        ("replies", "changed greedy replies"),
    ],
)
def test_each_task_reports_task_specific_figure(tmp_path, task, figure):
    texts = make_sentences(4 if task == "replies" else 24)
    pairs = [[texts[index // 3], text] for index, text in enumerate(texts)]
    samples = write_json(tmp_path / "texts.json", pairs if task in ("ranks", "spans") else texts)
    first_directory, second_directory = (
        save_text_model(tmp_path / "a", task),
        save_text_model(tmp_path / "b", task, noise=1.0),
    )

    self_comparison, noisy_comparison = (
        onnxweld.compare(first_directory, x, samples=samples) for x in (first_directory, second_directory)
    )

    assert (self_comparison.passed, get_figures(self_comparison)[figure][0], self_comparison.results.examples) == (
        True,
        0,
        (),
    )
    assert not noisy_comparison.passed and get_figures(noisy_comparison)[figure][0] > 0
    assert all(x.sample.startswith("w") and x.first != x.second for x in noisy_comparison.results.examples)


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("embeddings", {"pool": "mean", "normalize": True, "precision": "int8"}),
        ("spans", {"outputs": ["end"]}),
        ("replies", {"last_logits": True, "padding": "right"}),
    ],
)
def test_narrowed_model_is_compared_with_narrowed_reference(tmp_path, task, options):
    source, samples = save_text_model(tmp_path / "a", task), write_json(tmp_path / "texts.json", make_sentences(4))
    onnxweld.optimize_files(source, tmp_path / "b", verify=False, **options)
    assert onnxweld.compare(source, tmp_path / "b", samples=samples).passed
    assert not onnxweld.compare(save_text_model(tmp_path / "c", task, 0.5), tmp_path / "b", samples=samples).passed


def test_count_word_errors_returns_edit_distances():
    assert count_word_errors(["a b c", "a b", "", "a b c d"], ["a x c", "b a b", "a", "b c"]) == [1, 1, 1, 2]


def test_max_changed_applies_to_all_samples_and_is_saved_in_metadata(tmp_path):
    source, samples = save_text_model(tmp_path / "a", "spans"), write_json(tmp_path / "texts.json", make_sentences(150))
    options = {"precision": "int4", "samples": samples, "max_error": 1.0}
    [loose], [strict] = (
        onnxweld.optimize_files(source, tmp_path / name, max_changed=limit, **options).values()
        for name, limit in (("loose", None), ("strict", 0.01))
    )
    assert loose.quantization.answers.total == strict.quantization.answers.total == 150
    assert loose.quantization.answers.changed > 1 >= strict.quantization.answers.changed
    assert strict.quantization.kept_higher
    assert onnxweld.compare(source, tmp_path / "loose", samples=samples).passed
    assert not onnxweld.compare(source, tmp_path / "loose", samples=samples, max_changed=0.01).passed
    comparison = onnxweld.compare(source, tmp_path / "strict", samples=samples)
    assert comparison.passed and {x.name: x.budget for x in comparison.results.figures}["changed answers"] == 0.01


def test_default_budget_limits_changed_labels(tmp_path):
    def build_classifier(seed):
        """Return a classifier whose logits are near ties, so that a tiny change flips many labels."""
        graph = Graph()
        x = graph.input("x", ["batch", 16])
        return graph.model(
            logits=graph.Softmax((x @ graph.weight(16, 4) + x @ make_normal(seed, 16, 4) * 0.1) * 0.01, axis=-1)
        )

    np.savez(tmp_path / "rows.npz", x=make_normal(0, 200, 16))
    second = build_classifier(2)
    onnx.helper.set_model_props(second, {"onnxweld.narrowing": "--precision int8"})
    comparison = onnxweld.compare(build_classifier(1), second, samples=tmp_path / "rows.npz")
    changed, total = get_figures(comparison)["changed answers"]
    assert get_figures(comparison)["KL"] < 0.02 < changed / total and not comparison.passed

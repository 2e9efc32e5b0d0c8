"""`compare` detects a difference wherever it is."""

import numpy as np
import onnx
import pytest
from graphs import VOCABULARY_SIZE, Graph, build_decoder, make_token_feed
from tokenizers import Tokenizer, models, pre_tokenizers

import onnxweld


def test_suppressed_logit_does_not_set_error_scale():
    def build_classifier(seed):
        g = Graph(seed=seed)
        return g.model(y=g.input("x", ["batch", 8]) @ g.weight(8, 4) + np.array([0, -1e9, 0, 0], np.float32))

    assert onnxweld.compare(build_classifier(0), build_classifier(0)).equal
    assert not onnxweld.compare(build_classifier(0), build_classifier(1)).equal


def test_fp16_output_does_not_loosen_other_tolerances():
    def build_model(gain):
        g = Graph()
        x = g.input("x", ["batch", 8])
        return g.model(coarse=x.cast(np.float16), fine=x * gain)

    comparison = onnxweld.compare(build_model(1.0), build_model(1.002))
    assert (comparison.equal, [output.tolerance for output in comparison.outputs]) == (False, [1e-2, 1e-4])


def test_every_sample_is_compared(tmp_path):
    for name, gain in (("a", 1), ("b", 2)):
        g, table = Graph(), np.ones((VOCABULARY_SIZE, 4), np.float32)
        table[2] *= gain
        onnx.save(g.model(y=g.Gather(table, g.input("ids", ["batch", "tokens"], np.int64))), tmp_path / f"{name}.onnx")
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "common": 1, "rare": 2}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "lines.txt").write_text("common\n" * 57 + "rare\n" + "common\n" * 2)

    comparison = onnxweld.compare(tmp_path / "a.onnx", tmp_path / "b.onnx", samples=tmp_path / "lines.txt")

    assert (comparison.equal, comparison.samples, comparison.outputs[0].inputs) == (False, 60, "sample 58 of lines.txt")


@pytest.mark.parametrize("window", [40, 700])
@pytest.mark.parametrize("max_error", [None, 0.01])
def test_different_windows_are_detected_beyond_sample_lengths(tmp_path, window, max_error):
    original = build_decoder(1, window=window)
    np.savez(tmp_path / "short.npz", **make_token_feed(original, 3, 6, padding="none"))
    options = {"samples": tmp_path / "short.npz", "max_error": max_error}
    assert onnxweld.compare(original, original, **options).passed
    assert not onnxweld.compare(original, build_decoder(1, window=window - 8), **options).passed


def test_budget_does_not_hide_mixed_batch_rows(tmp_path):
    def build_model(mixes_rows):
        g = Graph()
        y = g.input("x", ["batch", 8]) @ g.weight(8, 4)
        return g.model(y=y * 0.5 + y.mean(0) * 0.5 if mixes_rows else y)

    np.savez(tmp_path / "rows.npz", x=np.random.default_rng(0).standard_normal((20, 8), np.float32))
    comparison = onnxweld.compare(build_model(False), build_model(True), samples=tmp_path / "rows.npz", max_error=0.01)
    assert (comparison.results.within_budget, comparison.passed) == (True, False)
    assert comparison.structural_error.output == "y"


def test_budget_does_not_hide_swapped_cache_outputs(tmp_path):
    original, swapped = build_decoder(1), build_decoder(1)
    key, value = (output.name for output in swapped.graph.output[1:])
    for node in swapped.graph.node:
        for names in (node.input, node.output):
            names[:] = [{key: value, value: key}.get(name, name) for name in names]
    np.savez(tmp_path / "texts.npz", **make_token_feed(original, 4, 8, padding="none"))
    assert not onnxweld.compare(original, swapped, samples=tmp_path / "texts.npz", max_error=0.001).passed


def test_integer_input_is_varied():
    def build_model(modulus):
        g = Graph()
        return g.model(y=g.Mod(g.input("category", ["batch"], np.int64), np.int64(modulus)).cast(np.float32))

    assert not onnxweld.compare(build_model(5), build_model(6)).equal


def test_all_nan_reference_output_is_an_error():
    def build_model(gain):
        g = Graph()
        x = g.input("x", ["batch", 8])
        return g.model(finite=x * 2.0, undefined=g.Sqrt(g.Abs(x) * gain + gain))

    with pytest.raises(onnxweld.OnnxweldError, match="'undefined' is NaN"):
        onnxweld.compare(build_model(-1.0), build_model(1.0))

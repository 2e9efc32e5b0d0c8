import dataclasses
import json

import graphs
import numpy as np
import pytest
from graphs import build_decoder, make_token_feed
from quantize.models import (
    build_linear,
    compute_norm_error,
    get_layer_schemes,
    make_context,
    make_normal,
    make_samples,
    parse_model,
    quantize_model,
    run_ir_model,
)
from scipy.special import rel_entr, softmax

import onnxweld
from onnxweld.errors import OnnxweldError
from onnxweld.evaluate.budget import compute_margin
from onnxweld.inputs.builtin import LONG_TEXT_KIND
from onnxweld.inputs.samples import Samples
from onnxweld.quantize import fastest, quantizer
from onnxweld.quantize.calibration import calibrate_layers
from onnxweld.quantize.sample_split import split_samples
from onnxweld.runtime.session import Session
from onnxweld.runtime.timing import Timing
from onnxweld.tasks import single_model

X = make_normal(9, 3, 100, 64)


def get_test_rows(model, x):
    """Return the rows of `x` on which the error of `model` is reported."""
    return np.concatenate([sample.feed["x"] for sample in split_samples(make_samples(x=x), make_context(model)).test])


def build_parallel_layers(weight_scale, output_op="LpNormalization"):
    """Return four parallel layers, of which the third has its weights multiplied by `weight_scale`."""
    lines = " ".join(f"x{i} = Add(x, b{i})  p{i} = MatMul(x{i}, w{i})" for i in range(4))
    text = f"g (float[b, s, 64] x) => (float[b, s, 64] y) {{ {lines}  t = Sum(p0, p1, p2, p3)  y = {output_op}(t) }}"
    weights = {f"w{i}": make_normal(i, 64, 64, scale=0.1 * (weight_scale if i == 2 else 1)) for i in range(4)}
    return parse_model(text, **weights, **{f"b{i}": make_normal(10 + i, 64) for i in range(4)})


def test_layer_exceeding_budget_is_promoted():
    original = build_parallel_layers(10)
    model, report = quantize_model(original, make_samples(x=X), precision="int4", max_error=0.0005)
    assert get_layer_schemes(report) == {"w0": "int4", "w1": "int4", "w2": "int8 per block", "w3": "int4"}
    assert report.kept_higher == ("w2",)
    expected_output, actual_output = (
        run_ir_model(candidate, x=get_test_rows(original, X))[0].astype(np.float64) for candidate in (original, model)
    )
    cosines = (
        (expected_output * actual_output).sum(-1)
        / np.linalg.norm(expected_output, axis=-1)
        / np.linalg.norm(actual_output, axis=-1)
    )
    assert (report.metric, report.error) == ("1 - cosine", pytest.approx(1 - cosines.mean(), rel=1e-3))
    assert report.error <= report.budget == 0.0005
    assert json.loads(json.dumps(dataclasses.asdict(report)))["measured_on"] == "a test batch"


def test_logits_use_kl_divergence_and_top_token_agreement():
    original = build_parallel_layers(1, "LogSoftmax")
    model, report = quantize_model(original, make_samples(x=X), precision="int4")
    expected_probs, actual_probs = (
        softmax(run_ir_model(candidate, x=get_test_rows(original, X))[0].astype(np.float64), axis=-1)
        for candidate in (original, model)
    )
    assert (report.metric, report.budget) == ("KL", 0.15)
    assert report.error == pytest.approx(rel_entr(expected_probs, actual_probs).sum(-1).mean(), rel=1e-3)
    assert report.top_token_agreement == (expected_probs.argmax(-1) == actual_probs.argmax(-1)).mean() < 1


def test_scalar_score_error_is_relative_to_variance():
    text = "g (float[b, 64] x) => (float[b, 1] logits) { h = MatMul(x, w)  s = MatMul(h, v)  logits = Add(s, offset) }"
    original = parse_model(text, w=make_normal(0, 64, 64), v=make_normal(1, 64, 1), offset=np.float32(-1e4))
    model, report = quantize_model(original, make_samples(x=X[0]), precision="int4")
    split = split_samples(make_samples(x=X[0]), make_context(original))
    held_out = np.concatenate([sample.feed["x"] for sample in (*split.search, *split.test)])
    expected_output, actual_output = (
        run_ir_model(candidate, x=get_test_rows(original, X[0]))[:, 0].astype(np.float64)
        for candidate in (original, model)
    )
    expected = np.square(expected_output - actual_output).mean() / (
        2 * run_ir_model(original, x=held_out).astype(np.float64).var()
    )
    assert (report.metric, report.error) == ("1 - correlation", pytest.approx(expected, rel=1e-3))


def test_error_excludes_padding():
    text = "g (float[b, s, 64] x, int64[b, s] attention_mask) => (float[b, s, 64] y) { y = MatMul(x, w) }"
    model, mask = parse_model(text, w=make_normal(0, 64, 64)), np.tile(np.arange(100) < 10, (1, 1)).astype(np.int64)
    padded = quantize_model(model, make_samples(x=X[:1] * mask[..., None].astype(np.float32), attention_mask=mask))[1]
    assert padded.error == quantize_model(model, make_samples(x=X[:1, :10], attention_mask=mask[:, :10]))[1].error > 0


def test_unreachable_budget_raises_with_measured_error():
    with pytest.raises(OnnxweldError, match=r"int8 cannot meet the budget of 1e-09 .* a test batch is \d\.\d+e-05"):
        quantize_model(build_parallel_layers(1), make_samples(x=X), max_error=1e-9)


def test_split_is_disjoint_seeded_and_not_periodic():
    context, rows = (
        make_context(build_linear(make_normal(0, 64, 64))),
        np.arange(60, dtype=np.float32)[:, None, None] * np.ones(64, "f"),
    )

    def split_indices():
        split = split_samples(make_samples(x=rows), context)
        parts = (split.calibration, *([sample.feed for sample in part] for part in (split.search, split.test)))
        return [[int(feed["x"][0, 0, 0]) for feed in feeds] for feeds in parts]

    calibration, search, test = split_indices()
    assert [calibration, search, test] == split_indices()
    assert (sorted(calibration + search + test), len(search), len(test)) == (list(range(60)), 12, 12)
    assert all(len({index % period for index in test}) > 1 for period in (2, 3, 4))
    assert not split_samples(make_samples(x=X[:1]), context).calibration
    assert not split_samples(Samples([{"x": X}] * 4, "noise", is_synthetic=True), context).calibration


def test_margin_grows_with_fewer_and_more_varied_samples():
    few, many, varied = (compute_margin(np.array(x), 0.5) for x in ([1.0] * 2, [1.0] * 50, [0.1, 1.9] * 25))
    assert few > 1.5 and varied > many > 1


def test_lossy_precision_on_float_noise_needs_samples_or_no_verify():
    model = build_linear(make_normal(0, 64, 64))
    with pytest.raises(OnnxweldError, match=r"range of input 'x' is unknown: give --samples"):
        onnxweld.optimize(model, precision="int8")
    assert onnxweld.optimize(model, precision="int8", verify=False).report.quantization.error is None


def test_last_logits_model_is_evaluated_on_text_prefixes():
    model = parse_model(
        "g (int64[b, s] ids) => (float[b, s, 16] y) { y = Gather(table, ids) }", table=make_normal(0, 300, 16)
    )
    texts = np.arange(3)[:, None] * 100 + np.arange(50)
    split = split_samples(make_samples(ids=texts), make_context(model, last_logits=True))
    assert {sample.feed["ids"][0, -1] % 100 for sample in split.test} == {*range(1, 32), 49}
    test_texts = {sample.feed["ids"][0, 0] for sample in split.test}
    assert test_texts.isdisjoint(feed["ids"][0, 0] for feed in split.calibration)


@pytest.mark.parametrize(
    ("max_error", "expected_scheme"), [(0.1, "int4"), (0.001, "int8 per token"), (1e-9, "unquantized")]
)
def test_auto_selects_fastest_scheme_within_budget(max_error, expected_scheme, monkeypatch):
    class FakeTimedSession(Session):
        """A session whose latency is proportional to its weight bytes, and doubled for blockwise int8."""

        def __init__(self, model, **settings):
            super().__init__(model)
            is_blockwise_int8 = any(node.attributes.get_int("bits") == 8 for node in model.graph)
            self.seconds = sum(value.const_value.nbytes for value in model.graph.initializers.values()) * (
                1 + is_blockwise_int8
            )

        def time(self, feed, repeats):
            return [self.seconds * 1e-9]

    monkeypatch.setattr(single_model, "Session", FakeTimedSession)
    _, report = quantize_model(build_parallel_layers(1), make_samples(x=X), precision="auto", max_error=max_error)
    assert set(get_layer_schemes(report).values()) == {expected_scheme}
    assert report.error <= max_error


@pytest.mark.parametrize(("retimed_ratio", "expected_index"), [(0.95, 1), (0.99, 0), (1.05, 0)])
def test_select_fastest_retimes_within_noise_margin(retimed_ratio, expected_index, monkeypatch):
    def fake_measure_interleaved(sessions, feed, seconds):
        ratio = retimed_ratio if seconds > 1 else 1.04
        return [Timing(1000, 0, 3), Timing(1000 * ratio, 0, 3)]

    monkeypatch.setattr(fastest, "measure_interleaved", fake_measure_interleaved)
    context = make_context(build_parallel_layers(1))
    assert fastest.select_fastest_model(context, [context.model] * 2, [{"x": X}]) == expected_index


@pytest.mark.parametrize(
    ("precision", "expected_scheme"), [("int8", "int8 per block, blocks of 32"), ("int4", "int4, blocks of 32")]
)
def test_tuning_selects_fastest_block_size(precision, expected_scheme, monkeypatch):
    class FakeTimedSession(Session):
        def __init__(self, model, **settings):
            super().__init__(model)
            self.is_fast = any(node.attributes.get_int("block_size") == 32 for node in model.graph)

        def time(self, feed, repeats):
            return [0.001 if self.is_fast else 0.002]

    monkeypatch.setattr(single_model, "Session", FakeTimedSession)
    _, report = quantize_model(build_parallel_layers(1), make_samples(x=X), precision=precision, tune=True)
    assert set(get_layer_schemes(report).values()) == {expected_scheme}
    assert report.error <= report.budget


def test_each_input_kind_is_evaluated_separately():
    """Large inputs are rare, so the mean over all samples would hide their error."""
    text = "g (float[b, s, 64] x) => (float[b, s, 64] y) { h = MatMul(x, w)  y = LogSoftmax(h) }"
    model = parse_model(text, w=make_normal(0, 64, 64))
    feeds = [{"x": make_normal(n, 1, 100, 64, scale=0.01)} for n in range(30)] + [{"x": make_normal(0, 1, 4, 64)}]
    _, report = quantize_model(
        model, Samples(feeds, "a mix", ["small"] * 30 + ["large"]), precision="int4", max_error=10
    )
    _, small_input_report = quantize_model(model, Samples(feeds[:30], "small inputs"), precision="int4", max_error=10)
    assert report.worst_kind == "large"
    assert report.error > 100 * small_input_report.error


def test_default_activations_are_not_clipped():
    text = "g (float[b, s, 64] x) => (float[b, s, 64] y) { n = LayerNormalization(x, gain)  y = MatMul(n, w) }"
    original = parse_model(text, gain=np.ones(64, np.float32), w=make_normal(0, 64, 64))
    spikes = np.eye(64, dtype=np.float32)[None]  # after the norm, larger than any sample
    samples = make_samples(x=np.sign(make_normal(0, 6, 600, 64)))
    models = [quantize_model(original, samples, **options)[0] for options in ({}, {"activations": "norm"})]
    default, fixed = (
        compute_norm_error(run_ir_model(model, x=spikes), run_ir_model(original, x=spikes)) for model in models
    )
    assert default < 0.05 < 0.3 < fixed


def test_sampled_prefixes_extend_beyond_common_prefix(tmp_path, monkeypatch):
    feed = make_token_feed(build_decoder(), 9, 60, padding="none")
    feed["input_ids"][:, :20] = 7
    np.savez(tmp_path / "chats.npz", **feed)
    test_samples = []
    monkeypatch.setattr(
        quantizer, "split_samples", lambda *x: test_samples.extend((split := split_samples(*x)).test) or split
    )
    onnxweld.optimize(
        build_decoder(), precision="int8", last_logits=True, samples=tmp_path / "chats.npz", max_error=1.0
    )
    assert min(sample.feed["input_ids"].size for sample in test_samples) == 22


def test_single_long_text_exceeding_budget_promotes_layers():
    model = parse_model(
        "g (float[b, s, 64] x) => (float[b, s, 64] y) { h = MatMul(x, w)  y = LogSoftmax(h) }", w=make_normal(0, 64, 64)
    )
    feeds = [{"x": make_normal(n, 1, 100, 64, scale=0.01)} for n in range(6)] + [{"x": make_normal(0, 1, 200, 64)}]
    _, report = quantize_model(
        model, Samples(feeds, "a mix", ["small"] * 6 + [LONG_TEXT_KIND]), precision="int4", max_error=0.02
    )
    assert (report.worst_kind, get_layer_schemes(report)) == (LONG_TEXT_KIND, {"w": "int8 per block"})


@pytest.mark.slow
def test_short_texts_are_batched_only_if_batching_was_verified(tmp_path, monkeypatch):
    np.savez(tmp_path / "texts.npz", **make_token_feed(build_decoder(), 9, 12, padding="none"))
    batch_sizes = []

    def record_batch_sizes(context, chains, feeds):
        batch_sizes.append([len(feed["input_ids"]) for feed in feeds])
        return calibrate_layers(context, chains, feeds)

    monkeypatch.setattr(quantizer, "calibrate_layers", record_batch_sizes)
    for options in ({}, {"verify": False}, {"activations": "tensor"}):
        onnxweld.optimize(build_decoder(), precision="int8", samples=tmp_path / "texts.npz", max_error=1.0, **options)
    assert batch_sizes == [[5], [1] * 5, [1] * 5]


@pytest.mark.parametrize("batch, tokens, past", [(1, 1, 9), (3, 1, 9), (3, 7, 0)])
def test_decoder_applies_row_scales_inside_matmul_kernel(batch, tokens, past):
    model = onnxweld.optimize(build_decoder(), precision="int8", verify=False).model
    node_outputs = {name for node in model.graph.node for name in node.output}
    assert {node.input[2] in node_outputs for node in model.graph.node if node.op_type == "MatMulIntegerToFloat"} == {
        True
    }
    feed = make_token_feed(build_decoder(), batch, tokens, past=past, padding="none")
    assert 0 < compute_norm_error(*(graphs.run_model(x, feed)[0] for x in (model, build_decoder()))) < 0.05

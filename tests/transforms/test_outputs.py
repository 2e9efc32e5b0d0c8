"""Tests the options that change outputs against the same steps in NumPy."""

import json

import numpy as np
import onnx
import pytest
from graphs import (
    EXPORTS,
    Graph,
    add_encoder_layers,
    assert_close,
    build_decoder,
    build_encoder,
    create_session,
    make_token_feed,
    make_token_feeds,
    run_model,
)

import onnxweld
from onnxweld.transforms import outputs


def select_last_token(states, mask):
    mask = mask[:, -states.shape[1] :]
    return states[np.arange(len(mask)), mask.shape[1] - 1 - mask[:, ::-1].argmax(1)]


def pool_mean(states, mask):
    return ((states * mask[..., None]).sum(1) / mask.sum(1, keepdims=True)).astype(np.float32)


def normalize_rows(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def assert_outputs(model, result, expected, feeds=None):
    assert not result.report.rejections
    optimized = create_session(result.model, optimize=True)
    for feed in feeds or make_token_feeds(model):
        assert_close(expected(run_model(model, feed)[0], feed["attention_mask"]), optimized.run(None, feed)[0])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"pool": "mean"}, pool_mean),
        ({"pool": "cls"}, lambda states, mask: states[np.arange(len(mask)), mask.argmax(1)]),
        ({"pool": "last"}, select_last_token),
        ({"pool": "mean", "normalize": True}, lambda states, mask: normalize_rows(pool_mean(states, mask))),
        ({"skip_padding": True}, lambda states, mask: states * mask[..., None].astype(np.float32)),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
@pytest.mark.parametrize("opset", [11, 18])
def test_encoder_output_transforms_match_numpy(options, expected, opset):
    model = build_encoder(opset=opset)
    result = onnxweld.optimize(model, verify=False, **options)

    assert_outputs(model, result, expected)
    assert result.report.rewrites["skip-padding"] == 1
    assert len(result.report.narrowing) == len(options)
    assert result.model.graph.output[0].name == ("sentence_embedding" if "pool" in options else "last_hidden_state")


@pytest.mark.parametrize("name", ["t5_encoder", "gpt2_nopast", "bert"])
def test_real_exports_skip_padding(name):
    model = onnx.load(EXPORTS / f"{name}.onnx")
    result = onnxweld.optimize(model, skip_padding=True)

    assert_outputs(model, result, lambda states, mask: states * mask[..., None].astype(np.float32))
    assert (result.report.rewrites["skip-padding"], result.report.verification.status) == (1, "passed")


def test_last_logits_selects_last_real_token():
    model = build_decoder()
    result = onnxweld.optimize(model, last_logits=True)
    feeds = [
        feed
        for feed in make_token_feeds(model)
        if feed["attention_mask"][:, -feed["input_ids"].shape[1] :].any(1).all()
    ]

    assert_outputs(model, result, lambda logits, mask: select_last_token(logits, mask)[:, None], feeds)
    assert result.report.rewrites["unread-positions"] == 1
    assert result.model.graph.output[0].type.tensor_type.shape.dim[1].dim_value == 1


@pytest.mark.parametrize("build", [build_decoder, lambda: onnx.load(EXPORTS / "llama.onnx")], ids=["built", "exported"])
def test_last_logits_with_right_padding(build):
    model = build()
    result = onnxweld.optimize(model, last_logits=True, padding="right")
    assert result.report.rewrites["unread-positions"] == 1
    feeds = [make_token_feed(model, 3, 9), make_token_feed(model, 1, 4, 5), make_token_feed(model, 2, 1, 5, "none")]

    assert_outputs(model, result, lambda logits, mask: select_last_token(logits, mask)[:, None], feeds)


@pytest.mark.parametrize("precision", ["int8", "int4", "fp16"])
@pytest.mark.slow
def test_pruning_composes_with_precision(precision):
    model = build_encoder()
    result = onnxweld.optimize(model, pool="mean", precision=precision, max_error=0.05)
    feed = make_token_feed(model, 4, 12, padding="holes")

    actual, expected = run_model(result.model, feed)[0], pool_mean(run_model(model, feed)[0], feed["attention_mask"])

    assert result.report.rewrites["skip-padding"] == 1
    assert not np.array_equal(actual, expected)
    assert not [
        tensor.name
        for tensor in result.model.graph.initializer
        if tensor.data_type == tensor.FLOAT and list(tensor.dims) == [32, 64]
    ]
    assert (normalize_rows(actual) * normalize_rows(expected)).sum(1).min() > 0.95


def write_sentence_transformer(directory, modules, pooling):
    (directory / "1_Pooling").mkdir()
    onnx.save(build_encoder(), directory / "model.onnx")
    entries = [{"type": f"sentence_transformers.models.{name}", "path": f"1_{name}"} for name in modules]
    (directory / "modules.json").write_text(json.dumps(entries))
    (directory / "1_Pooling" / "config.json").write_text(json.dumps(pooling))
    return directory


@pytest.mark.parametrize(
    "pooling", [{"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, {"pooling_mode": "cls"}]
)
def test_declared_pooling_is_applied(tmp_path, pooling):
    directory = write_sentence_transformer(tmp_path, ["Transformer", "Pooling", "Normalize"], pooling)

    assert onnxweld.optimize(directory, pool="auto", verify=False).report.narrowing == ("--pool cls", "--normalize")
    assert "pools by cls, not mean" in onnxweld.optimize(directory, pool="mean", verify=False).report.hints[0]
    assert "--skip-padding" in onnxweld.optimize(directory, verify=False).report.hints[0]


def test_unsupported_module_is_refused(tmp_path):
    directory = write_sentence_transformer(tmp_path, ["Transformer", "CNN", "Pooling"], {"pooling_mode": "mean"})
    with pytest.raises(onnxweld.OnnxweldError, match="uses CNN"):
        onnxweld.optimize(directory, pool="auto")


def test_pooling_without_prompt_is_refused(tmp_path):
    directory = write_sentence_transformer(
        tmp_path, ["Transformer", "Pooling"], {"pooling_mode": "mean", "include_prompt": False}
    )
    with pytest.raises(onnxweld.OnnxweldError, match="include_prompt"):
        onnxweld.optimize(directory, pool="auto")


@pytest.mark.parametrize("modules_json", ["[{", "{}x", '[{"path": "a"}]', "[3]"])
def test_malformed_modules_file_is_reported(tmp_path, modules_json):
    (write_sentence_transformer(tmp_path, [], {}) / "modules.json").write_text(modules_json)
    with pytest.raises(onnxweld.OnnxweldError, match=r"modules\.json is malformed"):
        onnxweld.optimize(tmp_path, pool="auto")


def build_unmasked_mean_model():
    graph = Graph()
    states, _ = add_encoder_layers(graph)
    return graph.model(y=states + states.mean(1))


def test_oracle_rejects_unmasked_mean(monkeypatch):
    monkeypatch.setattr(outputs, "_emit_token_mask", lambda *_: None)  # so that the mean includes padding
    with pytest.raises(onnxweld.OnnxweldError, match="than the original gives for that row alone"):
        onnxweld.optimize(build_encoder(1), pool="mean")


def test_oracle_rejects_cls_pooling_of_left_padding(monkeypatch):
    monkeypatch.setattr(outputs, "_emit_token_mask", lambda *_: None)  # so that index 0 is pooled
    with pytest.raises(onnxweld.OnnxweldError, match="left padding"):
        onnxweld.optimize(build_encoder(1), pool="cls")


def test_cls_pooling_prunes_unread_positions():
    assert onnxweld.optimize(build_encoder(), pool="cls", verify=False).report.rewrites["unread-positions"] == 1


def test_skip_padding_reports_inapplicable_component(tmp_path):
    for name, model in (("encoder_model", build_encoder(1)), ("decoder_model", build_decoder(1))):
        onnx.save(model, tmp_path / f"{name}.onnx")

    reports = onnxweld.optimize_files(tmp_path, tmp_path / "out", skip_padding=True, verify=False)

    decoder_report, encoder_report = (
        reports[tmp_path / "out" / f"{name}_model.onnx"] for name in ("decoder", "encoder")
    )
    assert (encoder_report.narrowing, decoder_report.narrowing) == (("--skip-padding",), ())
    assert "cache" in decoder_report.idle_options[0]


def build_tabular_model():
    graph = Graph()
    return graph.model(y=graph.Relu(graph.input("x", ["batch", 4])))


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (build_decoder, {"skip_padding": True}, "without a cache"),
        (build_tabular_model, {"skip_padding": True}, "padding mask"),
        (build_unmasked_mean_model, {"skip_padding": True}, "can skip nothing .* ReduceMean"),
        (build_unmasked_mean_model, {"pool": "mean"}, "differs between a padded row and that row alone"),
        (build_tabular_model, {"pool": "mean"}, r"\[batch, tokens, width\]"),
        (build_encoder, {"normalize": True}, "--pool"),
        (build_encoder, {"pool": "auto"}, r"modules\.json"),
    ],
)
def test_inapplicable_option_is_refused(build, options, message):
    with pytest.raises(onnxweld.OnnxweldError, match=message):
        onnxweld.optimize(build(), **options)


@pytest.mark.slow
def test_layer_pruned_to_last_token_is_calibrated(tmp_path):
    model = build_decoder(layers=1)
    np.savez(tmp_path / "many.npz", **make_token_feed(model, batch=450, tokens=3, padding="none"))

    report = onnxweld.optimize(model, last_logits=True, precision="int8", samples=tmp_path / "many.npz").report

    assert report.rewrites["unread-positions"] == 1
    assert report.quantization.calibrated
    assert 0 < report.quantization.error <= 0.02

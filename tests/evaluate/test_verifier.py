"""Injects faults into rewrites, and checks that the verifier detects them."""

from dataclasses import replace

import numpy as np
import pytest
from graphs import (
    WIDTH,
    Graph,
    add_causal_bias,
    add_layer_norm,
    add_self_attention,
    assert_equivalent,
    build_decoder,
    build_encoder,
    count_ops,
    make_token_feed,
    make_token_feeds,
    select_unpadded_tokens,
)

import onnxweld
from onnxweld.evaluate.verify.regions import RegionChecker
from onnxweld.execute import partitions
from onnxweld.graph.nodes import get_input
from onnxweld.io.save import compute_model_size
from onnxweld.rewrite.driver import PatchCheck
from onnxweld.rewrite.rule import rule
from onnxweld.runtime.session import Session
from onnxweld.runtime.workers import RuntimeFailure
from onnxweld.transforms.lift import attention as lifting
from onnxweld.transforms.schedule import phases as schedule
from onnxweld.transforms.schedule.phase import make_step_phase, make_sweep_phase


def swap_heads(attention):
    batch, heads, tokens, size = attention.query.shape
    query = attention.query.reshape([batch, 2, heads // 2, tokens, size]).transpose(0, 2, 1, 3, 4)
    return replace(attention, query=query.reshape(attention.query.shape))


def make_window_fault(delta):
    def apply_fault(attention):
        band = attention.mask.band
        return replace(attention, mask=replace(attention.mask, band=replace(band, before=band.before + delta)))

    return apply_fault


def build_long_window_model():
    graph = Graph()
    x, mask = (
        graph.input("x", ["batch", "sequence", WIDTH]),
        graph.input("attention_mask", ["batch", "sequence"], np.int64),
    )
    return graph.model(y=add_self_attention(graph, x, add_causal_bias(graph, mask, x.size(1), window=700)))


FAULTS = {
    "scale off by 1%": (build_encoder, lambda attention: replace(attention, scale=attention.scale * 1.01)),
    "swapped heads": (build_encoder, swap_heads),
    "dropped padding": (
        build_encoder,
        lambda attention: replace(attention, mask=replace(attention.mask, padding=None)),
    ),
    "dropped padding with a cache": (
        build_decoder,
        lambda attention: replace(attention, mask=replace(attention.mask, padding=None)),
    ),
    "window one too long": (lambda: build_decoder(window=4096), make_window_fault(1)),
    "window one too short": (lambda: build_decoder(window=4096), make_window_fault(-1)),
    "window one too long, without a cache": (build_long_window_model, make_window_fault(1)),
}


@pytest.mark.parametrize("name", FAULTS)
def test_faulty_attention_fusion_is_rejected(name, monkeypatch):
    build_model, apply_fault = FAULTS[name]
    model = build_model()
    softmax_count = count_ops(model)["Softmax"]
    assert not onnxweld.optimize(model).report.refusals
    recognize = lifting.recognize_attention
    monkeypatch.setattr(lifting, "recognize_attention", lambda *arguments: apply_fault(recognize(*arguments)))

    result = onnxweld.optimize(model)

    assert count_ops(result.model)["Softmax"] == softmax_count
    assert [rejection.rule for rejection in result.report.rejections] == ["attention"] * softmax_count
    assert all("is off by" in refusal.found for refusal in result.report.refusals)
    assert result.report.verification.status == "passed"


def inject_rule(monkeypatch, faulty_rule):
    phases = list(schedule.RECOGNITION)
    phases.insert(
        [phase.name for phase in phases].index("fuse rotary embedding"), make_sweep_phase("injected", faulty_rule)
    )
    monkeypatch.setattr(schedule, "RECOGNITION", phases)


def test_bisection_rejects_only_faulty_rewrite_without_region(monkeypatch):
    model = build_encoder(layers=3)
    target_name = [node.name for node in model.graph.node if node.op_type == "MatMul"][-1]

    @rule("injected", "MatMul")
    def scale_target_matmul(node, builder):
        return (
            builder.op("MatMul", builder.emit_scaled(get_input(node), 1.01), get_input(node, 1))
            if node.name == target_name
            else None
        )

    inject_rule(monkeypatch, scale_target_matmul)
    result = onnxweld.optimize(model)

    [rejection] = result.report.rejections
    assert (rejection.rule, target_name in rejection.node, "is off by" in rejection.reason) == ("injected", True, True)
    assert len(result.report.attention) == 3
    assert_equivalent(model, result.model, make_token_feeds(model))


@pytest.mark.slow
def test_repeatedly_failing_rule_is_disabled(monkeypatch):
    inject_rule(monkeypatch, rule("injected", "Softmax")(lambda node, builder: builder.op("Sigmoid", get_input(node))))
    model = build_decoder(layers=3)

    result = onnxweld.optimize(model)

    assert len(result.report.attention) == 3
    assert_equivalent(model, result.model, make_token_feeds(model), select_unpadded_tokens)


def test_rewrite_with_runtime_failure_is_rejected(monkeypatch):
    inject_rule(
        monkeypatch, rule("injected", "Softmax")(lambda node, builder: builder.op("Softmax", get_input(node), axis=9))
    )

    report = onnxweld.optimize(build_encoder(layers=1)).report

    assert [(x.rule, "ONNX Runtime failed" in x.reason) for x in report.rejections] == [("injected", True)]
    assert len(report.attention) == 1


def test_rule_exception_is_reported(monkeypatch):
    inject_rule(monkeypatch, rule("injected", "Softmax")(lambda node, builder: 1 // 0))

    report = onnxweld.optimize(build_encoder(layers=1)).report

    assert "ZeroDivisionError" in report.rejections[0].reason
    assert len(report.attention) == 1


def test_model_failing_verification_is_not_written(monkeypatch, tmp_path):
    def corrupt_weight(editor):
        weight = max(editor.model.graph.initializers.values(), key=lambda value: value.const_value.size)
        editor.replace_value(weight, editor.emit_constant(weight.const_value.numpy() * 2))

    monkeypatch.setattr(
        schedule, "RECOGNITION", (make_step_phase("corrupt weight", corrupt_weight), *schedule.RECOGNITION)
    )
    (tmp_path / "in.onnx").write_bytes(build_encoder().SerializeToString())

    with pytest.raises(onnxweld.OnnxweldError, match="fails its check"):
        onnxweld.optimize_files(tmp_path / "in.onnx", tmp_path / "out.onnx")
    assert not (tmp_path / "out.onnx").exists()


def test_runtime_crash_is_reported_in_verification_notes(monkeypatch):
    def raise_crash(self, feed):
        raise RuntimeFailure("ONNX Runtime crashed with SIGSEGV while running the model")

    monkeypatch.setattr(Session, "run", raise_crash)

    verification = onnxweld.optimize(build_encoder()).report.verification

    assert verification.status == "not verified"
    assert "crashed with SIGSEGV" in verification.notes[0]


@pytest.mark.parametrize("model", [build_encoder(), build_decoder()], ids=["encoder", "decoder"])
def test_model_exceeding_memory_is_verified_in_partitions(monkeypatch, model):
    monkeypatch.setattr(partitions, "fits_in_memory", lambda size: False)
    monkeypatch.setattr(partitions, "MAX_PARTITION_BYTES", 40_000)
    loaded = []
    monkeypatch.setattr(
        partitions,
        "Session",
        lambda partition, **settings: loaded.append(compute_model_size(partition)) or Session(partition, **settings),
    )

    report = onnxweld.optimize(model).report

    assert (report.verification.status, len(report.attention)) == ("passed", 2)
    assert max(loaded) < 0.7 * model.ByteSize()


def test_large_model_is_evaluated_in_partitions_even_if_quantized_copy_fits(monkeypatch, tmp_path):
    model, loaded, original_init = build_encoder(), [], Session.__init__
    for module in ("onnxweld.execute.partitions", "onnxweld.pipeline.finish"):
        monkeypatch.setattr(f"{module}.fits_in_memory", lambda size: size < 0.8 * model.ByteSize())
    monkeypatch.setattr(partitions, "MAX_PARTITION_BYTES", 8_000)
    monkeypatch.setattr(
        Session, "__init__", lambda *args, **kwargs: loaded.append(args[1]) or original_init(*args, **kwargs)
    )
    np.savez(tmp_path / "texts.npz", **make_token_feed(model, 9, 12, padding="none"))

    result = onnxweld.optimize(model, precision="int8", samples=tmp_path / "texts.npz", max_error=0.1)

    assert 0 < result.report.quantization.error < 0.1
    matmul_counts = [sum(node.op_type == "MatMulIntegerToFloat" for node in x.graph) for x in loaded]
    assert 0 < max(matmul_counts) < count_ops(result.model)["MatMulIntegerToFloat"]


def test_partitioned_verification_detects_fault(monkeypatch):
    monkeypatch.setattr(partitions, "fits_in_memory", lambda size: False)
    monkeypatch.setattr(partitions, "MAX_PARTITION_BYTES", 40_000)
    monkeypatch.setattr(RegionChecker, "__call__", lambda *_: PatchCheck(was_run=False))
    recognize = lifting.recognize_attention
    monkeypatch.setattr(lifting, "recognize_attention", lambda *arguments: swap_heads(recognize(*arguments)))

    report = onnxweld.optimize(build_encoder(layers=1)).report

    assert (report.verification.status, [x.rule for x in report.rejections]) == ("passed", ["attention"])


def test_ill_conditioned_model_is_verified_per_rewrite():
    graph = Graph()
    x = add_layer_norm(graph, graph.input("x", ["batch", 9, 32])) @ graph.weight(32, 32)
    verification = (report := onnxweld.optimize(graph.model(graph.Sin(x * 1e6))).report).verification
    assert (verification.status, report.rewrites["norm"], report.rejections) == ("rewrites only", 1, ())
    assert "magnifies rounding" in verification.notes[0] and verification.rewrites_checked

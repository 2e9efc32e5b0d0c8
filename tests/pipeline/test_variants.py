"""Several variants from one prepared model."""

import numpy as np
import onnx_ir as ir
import pytest
from encoder_decoders import save_encoder_decoder
from graphs import Graph, build_decoder, build_encoder, count_ops, make_token_feed, run_model

import onnxweld
from onnxweld.config.specs import PrecisionSpec, RewriteSpec, SampleSpec, SourceSpec
from onnxweld.evaluate.verify.reference import Reference
from onnxweld.ops import ACTIVATION_OPS, MATMUL_INTEGER_TO_FLOAT
from onnxweld.pipeline.build import build_variant
from onnxweld.pipeline.prepare import prepare_model
from onnxweld.pipeline.specs import PrepareSpec, VariantSpec
from onnxweld.rewrite.rule import rule
from onnxweld.sources.bundle import open_bundle
from onnxweld.transforms.schedule import phases
from onnxweld.transforms.schedule.phase import make_sweep_phase


def serialize_model(model):
    return ir.to_proto(model).SerializeToString()


def get_recognized_model(prepared):
    [task] = prepared.tasks
    [component] = task.components.values()
    return component.recognized.model


def test_three_precisions_share_one_verification(tmp_path, monkeypatch):
    original, references, initialize = build_decoder(1, width=64), [], Reference.__init__
    monkeypatch.setattr(Reference, "__init__", lambda *x, **y: references.append(x[0]) or initialize(*x, **y))
    np.savez(tmp_path / "texts.npz", **make_token_feed(original, 12, 12, padding="none"))
    with open_bundle(original, SourceSpec()) as bundle:
        prepared = prepare_model(bundle, PrepareSpec(samples=SampleSpec(path=tmp_path / "texts.npz")))
        shared_models = (get_recognized_model(prepared), *bundle.models.values())
        snapshots = list(map(serialize_model, shared_models))
        results = [
            build_variant(prepared, VariantSpec(precision=PrecisionSpec(weights=weights), max_error=1.0))
            for weights in ("fp32", "int8", "int4", "fp32")
        ]

    assert len(references) == 1
    assert list(map(serialize_model, shared_models)) == snapshots
    assert [result.reports["model.onnx"].verification.status for result in results] == ["passed"] * 4
    fp32, int8, int4, fp32_again = (ir.to_proto(result.models["model.onnx"]) for result in results)
    assert fp32 == fp32_again
    assert "MatMulIntegerToFloat" in count_ops(int8) and "MatMulNBits" in count_ops(int4)
    feed = make_token_feed(original, 2, 9, padding="none", seed=5)
    expected = run_model(original, feed)[0]
    errors = [np.linalg.norm(run_model(x, feed)[0] - expected) / np.linalg.norm(expected) for x in (fp32, int8, int4)]
    assert errors[0] < 1e-5 < errors[1] < errors[2] < 0.5


def test_recognized_graph_is_independent_of_precision():
    def recognize_for(weights):
        spec = PrepareSpec(rewrite=RewriteSpec(precision=PrecisionSpec(weights=weights)), verify=False)
        with open_bundle(build_encoder(layers=1), SourceSpec()) as bundle:
            return serialize_model(get_recognized_model(prepare_model(bundle, spec)))

    assert recognize_for("fp32") == recognize_for("int8") == recognize_for("fp16")


@pytest.mark.slow
def test_task_of_three_components_is_built_and_checked_end_to_end(tmp_path):
    source = save_encoder_decoder(tmp_path / "in", ["first", "later"])
    with open_bundle(source, SourceSpec()) as bundle:
        prepared = prepare_model(bundle, PrepareSpec(samples=SampleSpec(path=source / "texts.txt")))
        exact = build_variant(prepared, VariantSpec())
        quantized = build_variant(prepared, VariantSpec(precision=PrecisionSpec(weights="int8")))

    [task] = prepared.tasks
    assert list(task.components) == ["encoder_model.onnx", "decoder_model.onnx", "decoder_with_past_model.onnx"]
    assert exact.reports["decoder_with_past_model.onnx"].end_to_end.error < 1e-5
    assert all(0 < report.quantization.error < 0.02 for report in quantized.reports.values())


def test_wrong_rewrite_in_later_variant_is_excluded(monkeypatch):
    @rule("planted", ACTIVATION_OPS)
    def replace_by_relu(node, builder):
        return builder.op("Relu", node.inputs[0]) if builder.spec.precision.quantizes_weights else None

    monkeypatch.setattr(
        phases, "SPECIALIZATION", (make_sweep_phase("planted", replace_by_relu), *phases.SPECIALIZATION)
    )
    with open_bundle(build_encoder(layers=1), SourceSpec()) as bundle:
        prepared = prepare_model(bundle, PrepareSpec())
        result = build_variant(prepared, VariantSpec(precision=PrecisionSpec(weights="int8"), max_error=0.1))
    assert [rejection.rule for rejection in result.reports["model.onnx"].rejections] == ["planted"]


def test_rejection_while_lowering_quantized_model_is_reported(monkeypatch):
    planted = rule("planted", [MATMUL_INTEGER_TO_FLOAT])(lambda node, builder: 1 // 0)
    monkeypatch.setattr(phases, "LOWERING", (make_sweep_phase("planted", planted), *phases.LOWERING))
    report = onnxweld.optimize(build_encoder(layers=1), precision="int8", verify=False).report
    assert {rejection.rule for rejection in report.rejections} == {"planted"}


def test_strict_fails_unless_verification_passed(tmp_path):
    graph = Graph()
    undefined = graph.model(y=graph.Sqrt(graph.Neg(graph.Abs(graph.input("x", ["batch", 8])) + 1.0)))
    (tmp_path / "in.onnx").write_bytes(undefined.SerializeToString())
    assert onnxweld.optimize(undefined).report.verification.status == "not verified"
    with pytest.raises(onnxweld.OnnxweldError, match=r"--strict.*not verified"):
        onnxweld.optimize_files(tmp_path / "in.onnx", tmp_path / "out.onnx", strict=True)
    assert not (tmp_path / "out.onnx").exists()
    assert onnxweld.optimize(build_encoder(layers=1), strict=True).report.verification.status == "passed"

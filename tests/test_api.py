from importlib.metadata import version

import onnx
import onnx_ir as ir
import pytest
from graphs import Graph, assert_equivalent, build_encoder, count_ops, make_token_feed, make_token_feeds, run_model

import onnxweld
from onnxweld.pipeline import tuning
from onnxweld.runtime.session import Session
from onnxweld.runtime.timing import Timing


@pytest.mark.parametrize("verify", [True, False])
def test_optimize_does_not_mutate_input_model(verify):
    proto, graph = build_encoder(), ir.from_proto(build_encoder())

    from_proto, from_graph = (onnxweld.optimize(model, verify=verify, pool="cls") for model in (proto, graph))

    assert proto == build_encoder()
    assert ir.to_proto(graph) == ir.to_proto(ir.from_proto(build_encoder()))
    assert (type(from_proto.model), type(from_graph.model)) == (onnx.ModelProto, ir.Model)
    assert from_proto.model == ir.to_proto(from_graph.model)


def test_result_saves_after_input_files_are_deleted(tmp_path):
    model = build_encoder()
    onnx.save(build_encoder(), tmp_path / "in.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    result = onnxweld.optimize(tmp_path / "in.onnx")
    for path in tmp_path.iterdir():
        path.unlink()

    result.save(tmp_path / "result_save.onnx")
    ir.save(result.model, tmp_path / "ir_save.onnx")

    for name in ("result_save.onnx", "ir_save.onnx"):
        assert_equivalent(model, onnx.load(tmp_path / name), make_token_feeds(model))


def test_metadata_is_preserved():
    model = build_encoder()
    model.doc_string, model.producer_name = "about", "maker"
    onnx.helper.set_model_props(model, {"licence": "MIT"})

    result = onnxweld.optimize(model, verify=False)

    assert (result.model.doc_string, result.model.producer_name) == ("about", "maker")
    properties = {entry.key: entry.value for entry in result.model.metadata_props}
    assert properties == {
        "licence": "MIT",
        "onnxweld.runtime": result.report.runtime,
        "onnxweld.options": "--no-verify",
        "onnxweld.version": version("onnxweld"),
    }


def test_no_verify_creates_no_session(monkeypatch):
    monkeypatch.setattr(Session, "__init__", None)

    report = onnxweld.optimize(build_encoder(), verify=False, precision="int8").report

    assert (report.verification.status, report.speed, len(report.attention)) == ("skipped", None, 2)


def test_disabled_rule_is_reported_for_each_softmax():
    result = onnxweld.optimize(build_encoder(), verify=False, disable=["attention"])

    assert count_ops(result.model)["Softmax"] == 2
    assert [refusal.found for refusal in result.report.refusals] == ["--disable attention"] * 2


def test_old_opset_model_is_unchanged_with_hint():
    graph = Graph(opset=9)
    model = graph.model(y=graph.Relu(graph.input("x", [3]) * 1.0))

    result = onnxweld.optimize(model)

    assert count_ops(result.model) == count_ops(model)
    assert "opset 9" in result.report.hints[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"disable": ["atention"]}, "no rule 'atention'; the rules are .*attention"),
        ({"precision": "int3"}, "precision must be one of"),
        ({"max_error": 0.1}, "--precision"),
        ({"precision": "int8", "max_error": -1}, "above 0"),
        ({"tune": True, "verify": False}, "--no-verify"),
        ({"shapes": ["8 by 128"]}, "BATCHxTOKENS"),
        ({"pool": "mean", "last_logits": True}, "cannot be combined"),
    ],
)
def test_invalid_options_raise_before_model_is_loaded(options, message):
    with pytest.raises(onnxweld.OnnxweldError, match=message):
        onnxweld.optimize("no such file.onnx", **options)


def test_tuning_selects_fastest_kernel(monkeypatch):
    def fake_time_models(models, workloads, seconds, provider):
        assert [workload.feed["input_ids"].shape for workload in workloads] == [(2, 9)]
        uses_gqa = [any(node.op_type == "GroupQueryAttention" for node in model.graph) for model in models]
        return [[Timing(1.0 if is_fast else 2.0, 0.0, 1)] for is_fast in uses_gqa]

    monkeypatch.setattr(tuning, "time_models", fake_time_models)
    model = build_encoder()

    result = onnxweld.optimize(model, tune=True, shapes=["2x9"])

    assert [trial.alternative for trial in result.report.tuning if trial.kept] == ["GroupQueryAttention"]
    assert count_ops(result.model)["GroupQueryAttention"] == 2
    assert_equivalent(model, result.model, make_token_feeds(model))


def test_compare_reports_first_diverging_tensor():
    model, modified = build_encoder(), build_encoder()
    modified_node = [node for node in modified.graph.node if node.op_type == "Erf"][1]
    modified_node.op_type = "Tanh"

    comparison = onnxweld.compare(model, modified)

    assert not comparison.equal
    assert comparison.parting.tensor == modified_node.output[0]
    feed = make_token_feed(model)
    assert abs(run_model(model, feed)[0] - run_model(modified, feed)[0]).max() > 1e-3
    assert onnxweld.compare(model, modified, tolerance=0.5).equal


def test_compare_locates_divergence_in_optimized_model():
    model, modified = build_encoder(), onnxweld.optimize(build_encoder(), verify=False).model
    modified_node = [node for node in modified.graph.node if node.op_type == "Attention"][1]
    next(attribute for attribute in modified_node.attribute if attribute.name == "scale").f *= 2

    divergence = onnxweld.compare(model, modified).parting

    order = [node.output[0] for node in modified.graph.node]
    assert order.index(divergence.tensor) - order.index(modified_node.output[0]) in (0, 1)

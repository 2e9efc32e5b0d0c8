"""Lowering raises instead of writing a model that still contains a neutral operator."""

from dataclasses import replace

import numpy as np
import pytest
from graphs import WIDTH, Graph, add_self_attention, count_ops, optimize_and_compare
from pipeline_stages import lower_without_quantizing

import onnxweld
from onnxweld import OnnxweldError
from onnxweld.graph.refusal import RefusalError
from onnxweld.transforms.lower import attention, multi_head
from onnxweld.transforms.lower.operands import LoweredAttention

# Disabling the optional lowerings leaves every SDPA node to the required rule.
OPTIONAL_RULES = ["attention-projection", "attention-bias", "attention-in-place"]


def build_attention_model(in_subgraph=False):
    graph = Graph()
    hidden = graph.input("hidden", [2, 5, WIDTH])
    if not in_subgraph:
        return graph.model(add_self_attention(graph, hidden))
    branches = {
        "then_branch": graph.body(lambda: add_self_attention(graph, hidden)),
        "else_branch": graph.body(lambda: -hidden),
    }
    return graph.model(graph.If(graph.input("condition", [], np.bool_), **branches))


def make_failing_lowering(error):
    def lower(sdpa, builder):
        raise error

    return lower


def refuse_lowering(sdpa, builder):
    raise RefusalError(sdpa.query, "a supported layout", "an injected refusal")


@pytest.mark.parametrize("in_subgraph", [False, True])
def test_required_rule_lowers_attention(in_subgraph):
    result = optimize_and_compare(
        build_attention_model(in_subgraph), options={"disable": OPTIONAL_RULES}, condition=True
    )
    assert (result.ops["MultiHeadAttention"], result.ops["SDPA"]) == (1, 0)


@pytest.mark.parametrize("verify", [False, True])
@pytest.mark.parametrize("in_subgraph", [False, True])
@pytest.mark.parametrize("error", [ValueError("injected"), AssertionError("injected")], ids=repr)
def test_exception_in_required_rule_raises_with_cause(monkeypatch, error, in_subgraph, verify):
    monkeypatch.setattr(attention, "lower", make_failing_lowering(error))
    with pytest.raises(OnnxweldError, match=r"required rule 'lower-attention' failed on SDPA .*injected") as raised:
        onnxweld.optimize(build_attention_model(in_subgraph), verify=verify, disable=OPTIONAL_RULES)
    assert raised.value.__cause__ is error


@pytest.mark.parametrize("verify", [False, True])
@pytest.mark.parametrize("in_subgraph", [False, True])
def test_refusal_in_required_rule_raises_with_reason(monkeypatch, in_subgraph, verify):
    monkeypatch.setattr(attention, "lower", refuse_lowering)
    with pytest.raises(OnnxweldError, match=r"cannot lower SDPA .*a supported layout.*an injected refusal"):
        onnxweld.optimize(build_attention_model(in_subgraph), verify=verify, disable=OPTIONAL_RULES)


def test_lowering_for_quantization_raises_on_refusal(monkeypatch):
    monkeypatch.setattr(attention, "lower", refuse_lowering)
    with pytest.raises(OnnxweldError, match="an injected refusal"):
        lower_without_quantizing(build_attention_model(), disable=OPTIONAL_RULES)


def test_neutral_operator_emitted_by_lowering_raises(monkeypatch):
    def emit_sdpa(sdpa, builder):
        return LoweredAttention(replace(sdpa, scale=1.0).emit(builder), None)

    monkeypatch.setattr(attention, "lower", emit_sdpa)
    with pytest.raises(OnnxweldError, match="cannot lower SDPA"):
        onnxweld.optimize(build_attention_model(), verify=False, disable=OPTIONAL_RULES)


def test_exception_in_optional_rule_is_reported_and_skipped(monkeypatch):
    monkeypatch.setattr(multi_head, "find_fusable_projection", make_failing_lowering(ValueError("injected")))
    result = onnxweld.optimize(build_attention_model(), verify=False)
    [rejection] = result.report.rejections
    assert (rejection.rule, rejection.reason) == ("attention-projection", "the rule raised ValueError('injected')")
    assert count_ops(result.model)["MultiHeadAttention"] == 1

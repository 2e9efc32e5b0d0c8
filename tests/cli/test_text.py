from dataclasses import replace
from functools import cache

import pytest
from graphs import EXPORTS, build_encoder

import onnxweld
from onnxweld.analysis.assumptions import InputAxis, SizeCondition, SizeFormula, describe_assumptions
from onnxweld.cli.results import print_comparison
from onnxweld.evaluate.budget import Answers
from onnxweld.evaluate.results.records import Figure, TaskResults
from onnxweld.evaluate.verify.equality import OutputError
from onnxweld.evaluate.verify.verifier import Verification
from onnxweld.pipeline.comparison import Comparison
from onnxweld.quantize.records import Quantization, QuantizedLayer
from onnxweld.report.summary import summarize_report

IDS, MASK, TYPES = (InputAxis(name, 0, "batch size", index) for index, name in enumerate(["ids", "mask", "types"]))
TOKENS, WIDTH, PAST = (InputAxis(name, 1, "length", index) for index, name in enumerate(["ids", "mask", "past"]))
TOTAL = SizeFormula("+", PAST, TOKENS)
ERROR = OutputError("logits", 0.5, "a padded batch", 0.1)


@pytest.mark.parametrize(
    ("relations", "expected"),
    [
        (
            [(SizeFormula("min", SizeFormula("broadcast", IDS, TYPES), MASK), "==", IDS), (MASK, "==", TYPES)],
            "ids, mask and types have the same batch size",
        ),
        (
            [(SizeFormula("broadcast", TOTAL, SizeFormula("+", WIDTH, PAST)), "==", TOTAL)],
            "ids and mask have the same length",
        ),
        ([(SizeFormula("min", TOKENS, 512), "==", TOKENS)], "the length of ids is at most 512"),
        ([(SizeFormula("max", TOKENS, WIDTH), "==", TOKENS)], "the length of mask is at most the length of ids"),
        (
            [(SizeFormula("broadcast", TOKENS, SizeFormula("min", TOKENS, WIDTH)), "==", TOKENS)],
            "the length of ids is at most the length of mask",
        ),
        ([(IDS, "==", InputAxis("x", 0, "", 1))], "ids and x have the same batch size"),
        ([(TOTAL, "<=", WIDTH)], "the length of past plus the length of ids is at most the length of mask"),
        ([(IDS, "==", InputAxis("x", 2, "", 1))], "the batch size of ids and the size of axis 2 of x are equal"),
    ],
)
def test_size_conditions_are_merged_into_one_sentence(relations, expected):
    assert describe_assumptions([SizeCondition(*relation, "main", False) for relation in relations]) == (expected,)


def test_exported_decoder_assumptions_name_axes_by_role():
    assumptions = onnxweld.inspect(EXPORTS / "gpt2.onnx").assumptions
    assert "input_ids and attention_mask have the same batch size" in assumptions
    assert "input_ids and position_ids have the same length" in assumptions


@cache
def build_verified_report():
    report = onnxweld.optimize(build_encoder(), verify=False).report
    return replace(report, verification=Verification("passed", error=1e-6, tolerance=1e-4, output="y", inputs="ids"))


def summarize_quantization(**fields):
    layers = tuple(QuantizedLayer("w", f"int8 per {unit}", 64, 0.01) for unit in ("block", "token", "token"))
    quantization = Quantization("int8", layers, (), True, metric="KL", budget=0.1, error=0.05, samples=40, **fields)
    return dict(summarize_report(replace(build_verified_report(), quantization=quantization)))


def test_summary_describes_quantization():
    lines = summarize_quantization(measured_on="texts.txt", is_held_out=True, answers=Answers(1, 400, False, 0.005))
    assert lines["checked"].startswith("before quantization, largest error")
    assert lines["int8"].startswith("2 layers in int8 with inputs scaled for each token; 1 layer in int8")
    assert lines["error"].endswith("40 held-out samples of texts.txt")
    assert lines["changed"] == "1 of 400 answers (0.2%, budget 0.5%)"


def test_summary_omits_qualifiers_that_do_not_apply():
    lines = summarize_quantization(measured_on="texts.txt", answers=Answers(1, 4, False))
    assert "held-out" not in lines["error"] and "budget" not in lines["changed"]
    assert dict(summarize_report(build_verified_report()))["checked"].startswith("largest error")


@pytest.mark.parametrize(
    ("value", "structural_error", "verdict"),
    [
        (0.05, None, "Within the budget, on 8 samples."),
        (0.2, None, "Past the budget, on 8 samples."),
        (0.05, ERROR, "Within the budget, on 8 samples, but the structural check failed."),
        (0.2, ERROR, "Past the budget, on 8 samples, and the structural check failed."),
    ],
)
def test_comparison_verdict_names_failure_cause(capsys, value, structural_error, verdict):
    results = TaskResults((Figure("KL", value, budget=0.1, worst_kind="long texts"),))
    print_comparison(Comparison(False, 0.1, (ERROR,), None, 8, results, True, structural_error=structural_error))
    stdout = capsys.readouterr().out
    assert stdout.splitlines()[-1] == verdict
    assert "long texts" in stdout and "narrowed" not in stdout
    assert ("logits differs by 5.0e-01 (limit 0.1) on a padded batch" in stdout) == bool(structural_error)


@pytest.mark.parametrize("results", [None, TaskResults((Figure("KL", 0.0, budget=0.1),))])
def test_comparison_reports_narrowing_of_first_model(capsys, results):
    print_comparison(Comparison(True, 0.1, (), None, 8, results, bool(results), ("--pool mean",)))
    assert "The first model was narrowed like the second, by --pool mean." in capsys.readouterr().out

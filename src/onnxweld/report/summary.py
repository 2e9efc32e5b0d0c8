"""Formats a report as labelled lines of text."""

from collections import Counter
from collections.abc import Iterator

from onnxweld.report.records import Findings, Report

_FUSION_RULES = ("experts", "rope", "norm", "embed-norm", "activation", "split")
_SKIPPED_BY_RULE = {"skip-padding": "padding", "unread-positions": "positions that no output reads"}
_SCHEME_DESCRIPTIONS = {  # by the comma-separated parts of `Scheme.name`
    "int8 per token": "in int8 with inputs scaled for each token",
    "int8 per block": "in int8 with a scale for each block of weights",
    "int8 per tensor": "in int8 with one scale for the entire input",
    "int8 per segment": "in int8 with inputs scaled for each run of frames",
    "int8 after a norm": "in int8 with a calibrated input range",
    "int8 in a fixed range": "in int8 with calibrated input and output ranges",
    "int4": "in int4",
    "fp16": "in fp16",
    "unquantized": "not quantized",
    "rotated": "rotated to reduce outliers",
}
_MAX_LISTED_ITEMS = 3


def summarize_report(report: Report) -> Iterator[tuple[str, str]]:
    """Yield the label and the text of each summary line. An uppercase label marks a warning."""
    if report.chosen is not None:
        yield "--fast chose", " ".join(report.chosen) or "no other option"
    yield "fused", describe_fusions(report)
    refusals = (*report.refusals, *report.unfused_experts)
    for refusal in refusals[:_MAX_LISTED_ITEMS]:
        yield "not fused", f"{refusal.node}: expected {refusal.expected}, found {refusal.found}"
    if len(refusals) > _MAX_LISTED_ITEMS:
        yield "not fused", f"{len(refusals) - _MAX_LISTED_ITEMS} more, which `onnxweld inspect` lists"
    for rejection in report.rejections[:_MAX_LISTED_ITEMS]:
        yield "LEFT OUT", f"{rejection.rule} at {rejection.node}: {rejection.reason}"
    if len(report.rejections) > _MAX_LISTED_ITEMS:
        yield "LEFT OUT", f"{len(report.rejections) - _MAX_LISTED_ITEMS} more, which --json lists"
    yield "nodes", f"{report.nodes_before:,} -> {report.nodes_after:,}"
    yield "size", f"{_format_byte_count(report.bytes_before)} -> {_format_byte_count(report.bytes_after)}"
    if pruned := [text for rule, text in _SKIPPED_BY_RULE.items() if rule in report.rewrites]:
        yield "skips", " and ".join(pruned)
    if report.narrowing and not set(report.narrowing) <= set(report.chosen or ()):
        yield "narrowed by", ", ".join(report.narrowing)
    yield from (("assumes", text) for text in report.assumptions)
    yield from (("NO EFFECT", text) for text in report.idle_options)
    yield from _summarize_checks(report)
    if report.tuning:
        selected = [f"{trial.alternative} ({trial.speedup:.2f}x)" for trial in report.tuning if trial.kept]
        yield "tuned", ", ".join(selected) or f"the defaults won against {len(report.tuning)} alternatives"
    if speed := report.speed:
        yield "time", f"{_format_speedup(speed.before_ms, speed.after_ms)} on {speed.inputs}"
    if end_to_end := report.end_to_end:
        times = _format_speedup(end_to_end.before_ms, end_to_end.after_ms)
        error = "" if end_to_end.error is None else f", largest error {end_to_end.error:.1e}"
        yield "end to end", f"{times} for {end_to_end.tokens} tokens{error}, on {end_to_end.inputs}"
    yield "runs on", f"{report.target}, ONNX Runtime {report.runtime} or later"
    for hint in report.hints:
        yield "hint", hint


def describe_fusions(findings: Findings) -> str:
    fused_count = len(findings.attention) + findings.already_fused
    counts = [f"{rule} {findings.rewrites[rule]}" for rule in _FUSION_RULES if rule in findings.rewrites]
    already_fused_note = f" ({findings.already_fused} already)" if findings.already_fused else ""
    return ", ".join([f"attention {fused_count}/{fused_count + len(findings.refusals)}{already_fused_note}", *counts])


def _summarize_checks(report: Report) -> Iterator[tuple[str, str]]:
    verification = report.verification
    if verification.status == "passed":
        limit = f"largest error {verification.error:.1e} (limit {verification.tolerance:.0e})"
        stage = "before quantization, " if report.quantization else ""
        yield "checked", f"{stage}{limit} in {verification.output}, on {verification.inputs}"
        yield from (("note", note) for note in verification.notes)
    else:
        isolated_note = (
            f" ({verification.rewrites_checked} rewrites passed by themselves)" if verification.rewrites_checked else ""
        )
        yield "NOT VERIFIED", ("; ".join(verification.notes) or "--no-verify") + isolated_note
    if quantization := report.quantization:
        layer_counts = Counter(layer.form for layer in quantization.layers)
        schemes = "; ".join(_describe_layers(scheme_name, count) for scheme_name, count in layer_counts.most_common())
        if quantization.precision != "int8 cache":
            yield quantization.precision, schemes or "no layers"
        if promoted := [x.label or x.name for x in quantization.layers if x.name in quantization.kept_higher]:
            omitted_count = len(promoted) - _MAX_LISTED_ITEMS
            yield (
                "kept higher",
                "; ".join(promoted[:_MAX_LISTED_ITEMS]) + (f" and {omitted_count} more" if omitted_count > 0 else ""),
            )
        if quantization.error is not None:
            error = f"{quantization.metric} {quantization.error:.2g} (budget {quantization.budget:.2g})"
            worst_kind_note = f", at its worst on {quantization.worst_kind}" if quantization.worst_kind else ""
            noun = "held-out samples" if quantization.is_held_out else "samples (which also guided the search)"
            yield "error", f"{error}, on {quantization.samples:,} {noun} of {quantization.measured_on}{worst_kind_note}"
        if answers := quantization.answers:
            noun = "top tokens" if answers.are_tokens else "answers"
            budget = "" if answers.budget is None else f", budget {answers.budget * 100:g}%"
            fraction = f"{answers.changed / answers.total:.1%}"
            yield "changed", f"{answers.changed:,} of {answers.total:,} {noun} ({fraction}{budget})"


def _describe_layers(scheme_name: str, count: int) -> str:
    description = ", ".join(_SCHEME_DESCRIPTIONS.get(part, part) for part in scheme_name.split(", "))
    return f"{count} {'layer' if count == 1 else 'layers'} {description}"


def _format_speedup(before_ms: float, after_ms: float) -> str:
    return f"{before_ms:,.2f} ms -> {after_ms:,.2f} ms ({before_ms / after_ms:.2f}x)"


def _format_byte_count(byte_count: int) -> str:
    return f"{byte_count / 1e6:,.1f} MB" if byte_count >= 1e5 else f"{byte_count / 1e3:.1f} kB"

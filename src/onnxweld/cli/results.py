"""Prints the result of each command."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from textwrap import shorten
from typing import Any

from onnxweld.cli import terminal
from onnxweld.evaluate.bench.benchmark import Measurement
from onnxweld.evaluate.results.records import Figure, TaskResults
from onnxweld.pipeline.comparison import Comparison
from onnxweld.report.records import Findings, Report
from onnxweld.report.summary import describe_fusions, summarize_report
from onnxweld.rewrite.events import FusedAttention

MAX_OPERATORS = 10
MAX_EXAMPLE_LENGTH = 160  # characters of an example


def print_parts(key: str, parts: Mapping[Any, Findings]) -> None:
    """Print `parts` as JSON, with the name of each part under `key`."""
    records = [{key: name, **vars(findings)} for name, findings in parts.items()]
    terminal.print_json(records[0] if len(records) == 1 else {"parts": records})


def print_report(path: Path, report: Report) -> None:
    terminal.print_line(f"Wrote {path}", "bold")
    terminal.print_fields(summarize_report(report))


def print_findings(name: str, findings: Findings) -> None:
    terminal.print_line(name, "bold")
    terminal.print_fields([("fuses", describe_fusions(findings))])
    if groups := Counter(replace(layer, node="") for layer in findings.attention):
        terminal.print_table(
            ("layers", "heads", "kv heads", "head size", "scale", "softcap", "mask", "cache", "kernel"),
            ((count, *_format_attention_row(attention)) for attention, count in groups.items()),
        )
    for refusal in (*findings.refusals, *findings.unfused_experts):
        terminal.print_line(f"  {refusal.node} is not fused")
        terminal.print_fields([("  at", refusal.at), ("  expected", refusal.expected), ("  found", refusal.found)])
    terminal.print_fields(("assumes", text) for text in findings.assumptions)


def _format_attention_row(attention: FusedAttention) -> tuple[object, ...]:
    softcap, cache = f"{attention.softcap:g}" if attention.softcap else "no", "yes" if attention.cache else "no"
    return (
        attention.heads,
        attention.kv_heads,
        attention.head_size,
        f"{attention.scale:.4g}",
        softcap,
        attention.mask,
        cache,
        attention.kernel,
    )


def print_comparison(comparison: Comparison) -> None:
    sample_count = f"{comparison.samples:,} sample" if comparison.samples == 1 else f"{comparison.samples:,} samples"
    if comparison.narrowing:
        terminal.print_line(f"The first model was narrowed like the second, by {', '.join(comparison.narrowing)}.")
    if results := comparison.results:
        _print_results(results)
    if mismatch := comparison.structural_error:
        error = f"{mismatch.output} differs by {mismatch.error:.1e} (limit {mismatch.tolerance:g})"
        terminal.print_line(f"Structural error: {error} on {mismatch.inputs}, which rounding does not explain.", "red")
    if results and (comparison.is_lossy or (comparison.equal and not comparison.passed)):
        verdict = f"{'Within' if results.within_budget else 'Past'} the budget, on {sample_count}"
        if mismatch and not comparison.passed:
            verdict += f", {'but' if results.within_budget else 'and'} the structural check failed"
        terminal.print_line(f"{verdict}.", "green" if comparison.passed else "red")
        return
    terminal.print_table(
        ("output", "error", "limit", "on"),
        ((x.output, f"{x.error:.1e}", f"{x.tolerance:g}", x.inputs) for x in comparison.outputs),
    )
    if comparison.equal:
        terminal.print_line(f"Equal within {comparison.tolerance:g}, on {sample_count}.", "green")
        return
    terminal.print_line(f"Different, on {sample_count}: the limit is {comparison.tolerance:g}.", "red")
    if divergence := comparison.parting:
        terminal.print_line(
            f"They first diverge at {divergence.tensor!r}, from {divergence.node}, by {divergence.error:.1e}."
        )


def _print_results(results: TaskResults) -> None:
    header = ["result", "value", "budget"] + ["worst on"] * any(x.worst_kind for x in results.figures)
    rows = ((x.name, _format_value(x), _format_budget(x), x.worst_kind or "")[: len(header)] for x in results.figures)
    terminal.print_table(header, rows)
    for example in results.examples:
        texts = (shorten(text, MAX_EXAMPLE_LENGTH, placeholder=" ...") for text in vars(example).values())
        terminal.print_fields(zip(("sample", "  first", "  second"), texts, strict=True))


def _format_value(figure: Figure) -> str:
    if figure.total is None:
        return f"{figure.value:.5g}"
    return f"{figure.value:,} of {figure.total:,} ({figure.value / figure.total:.1%})"


def _format_budget(figure: Figure) -> str:
    return "" if figure.budget is None else f"{figure.budget:g}" if figure.total is None else f"{figure.budget:.1%}"


def print_measurements(measurements: Sequence[Measurement]) -> None:
    terminal.print_table(
        ("inputs", "model", "median ms", "spread ms", "speedup", "peak MB"),
        (
            (
                row.inputs,
                row.model,
                f"{row.median_ms:.2f}",
                f"{row.spread_ms:.2f}",
                f"{row.speedup:.2f}x",
                _format_peak_memory(row.peak_bytes),
            )
            for row in measurements
        ),
    )
    for measurement in measurements:
        if operators := measurement.operators:
            terminal.print_line(f"{measurement.model} on {measurement.inputs}", "bold")
            total, slowest = sum(operators.values()), islice(operators.items(), MAX_OPERATORS)
            terminal.print_table(
                ("operator", "ms", "fraction"),
                ((op, f"{seconds * 1e3:.2f}", f"{seconds / total:.0%}") for op, seconds in slowest),
            )


def _format_peak_memory(byte_count: int | None) -> str:
    return "unknown" if byte_count is None else f"{byte_count / 1e6:,.0f}"

"""Renders the page template. Autoescaping applies to all text, so names from a model cannot inject markup."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jinja2
import onnx_ir as ir

from onnxweld.report.page.drawing import draw_excerpt, get_node_category
from onnxweld.report.page.excerpt import choose_excerpt
from onnxweld.report.page.layout import BOX_HEIGHT
from onnxweld.report.records import Report
from onnxweld.report.summary import summarize_report
from onnxweld.rewrite.events import FusedAttention


@dataclass(frozen=True)
class ReportPart:
    """One model file of the report. The profiles map operator types to seconds, and are None if it was not run."""

    name: str
    before: ir.Model
    after: ir.Model
    report: Report
    profile_before: Mapping[str, float] | None
    profile_after: Mapping[str, float] | None


def render_page(title: str, parts: Sequence[ReportPart]) -> bytes:
    """Return the UTF-8 HTML page for `parts`."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = templates.get_template("page.html").render(
        title=title, parts=list(map(_build_template_context, parts)), box_height=BOX_HEIGHT
    )
    return page.encode(errors="replace")


def _build_template_context(part: ReportPart) -> dict[str, Any]:
    excerpt = choose_excerpt(part.before, part.after)
    return {
        "name": part.name,
        "report": part.report,
        "summary": [line for line in summarize_report(part.report) if line[0] != "assumes"],  # in a separate section
        "caption": excerpt.caption,
        "drawings": draw_excerpt(excerpt),
        "attention": _group_equal_fusions(part.report.attention),
        "kernels": Counter(node.op_type for node in part.after.graph.all_nodes() if _is_kernel(node)).most_common(),
        "operators": _build_operator_rows(part.profile_before or {}, part.profile_after or {}),
    }


def _is_kernel(node: ir.Node) -> bool:
    return bool(node.domain) or get_node_category(node) is not None


def _group_equal_fusions(fusions: Sequence[FusedAttention]) -> list[tuple[FusedAttention, list[str]]]:
    """Return each distinct configuration in `fusions`, with the names of the nodes that have it."""
    nodes = defaultdict(list)
    for fusion in fusions:
        nodes[replace(fusion, node="")].append(fusion.node)
    return list(nodes.items())


def _build_operator_rows(before: Mapping[str, float], after: Mapping[str, float]) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = [
        {"name": name, "ms": (1e3 * before.get(name, 0), 1e3 * after.get(name, 0))} for name in {**before, **after}
    ]
    return sorted(rows, key=lambda row: -max(row["ms"]))

"""Renders the report as one self-contained HTML page."""

from onnxweld.report.page.write import ReportPart, render_page

__all__ = ["ReportPart", "render_page"]

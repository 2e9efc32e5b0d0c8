import html
import re
from dataclasses import replace

import pytest
from report.page.parts import MARKUP, load_export, make_complete_part, optimize_to_part, parse_model_text

from onnxweld.report.page import render_page


@pytest.fixture
def page(tmp_path):
    def render_to_text(*parts):
        (tmp_path / "report.html").write_bytes(render_page("model", parts))
        return (tmp_path / "report.html").read_text(encoding="utf-8")

    return render_to_text


def get_section_text(page, name):
    """Return the text of the section `name` in the HTML `page`, without tags."""
    section_html = re.search(f'<section class="{name}">(.*?)</section>', page, re.DOTALL)[1]
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", section_html)).split())


def test_sections_show_report_values(page):
    part = make_complete_part()
    text = page(part)
    assert f"{part.report.nodes_before} -> {part.report.nodes_after}" in get_section_text(text, "summary")
    assert all(fused.node in get_section_text(text, "fusions") for fused in part.report.attention)
    assert "block block a product block" in get_section_text(text, "refusals")
    assert "norm block block" in get_section_text(text, "rejections")
    assert get_section_text(text, "assumptions") == "Assumptions block"
    assert "block int8 2.00% second layer int4 1.00%" in get_section_text(text, "quantization")
    assert "All 5.00 2.00 MatMul 4.00 2.00 block 1.00" in get_section_text(text, "operators")


def test_every_refusal_is_listed_with_its_reason(page):
    part = optimize_to_part(load_export("bert"), disable="attention")
    refusals_text = get_section_text(page(part), "refusals")
    assert len(part.report.refusals) == refusals_text.count("--disable attention") == 2


def test_markup_in_names_is_escaped(page):
    text = page(make_complete_part(MARKUP))
    assert "<script" not in text and "<img" not in text
    assert get_section_text(text, "assumptions") == f"Assumptions {MARKUP}"


def test_missing_measurements_are_labeled(page):
    part = make_complete_part()
    unmeasured = tuple(replace(layer, error=None) for layer in part.report.quantization.layers)
    report = replace(part.report, quantization=replace(part.report.quantization, layers=unmeasured))
    text = page(replace(part, report=report, profile_before=None, profile_after=None))
    assert "Not verified" in text
    assert "not measured" in get_section_text(text, "quantization")
    assert "not run" in get_section_text(text, "operators")


def test_empty_graph_renders(page):
    assert "Before 0 nodes" in get_section_text(
        page(optimize_to_part(parse_model_text("g (float[4] x) => (float[4] x) {}"))), "layer"
    )


def test_rendering_is_deterministic(page):
    assert page(make_complete_part()) == page(make_complete_part())

import os
import shutil

import pytest
from report.page.parts import MARKUP, make_complete_part

from onnxweld.report.page import render_page

pytestmark = pytest.mark.real

CHROMIUM_FLAGS = "headless disable-gpu disable-quic disable-background-networking disable-component-update disable-sync"


@pytest.fixture(scope="module")
def browser():
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs chromium and chromedriver on PATH")
    webdriver = pytest.importorskip("selenium.webdriver")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in CHROMIUM_FLAGS.split() + (["no-sandbox"] if is_root else []):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as session:
        yield session


@pytest.fixture
def open_page(browser, tmp_path):
    def render_and_open(*parts, width=1280, title="model"):
        (tmp_path / "report.html").write_bytes(render_page(title, parts))
        screen = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        browser.get((tmp_path / "report.html").as_uri())

    return render_and_open


def query_elements(browser, selector, expression):
    """Evaluate the JavaScript `expression` for each element `e` that matches `selector`."""
    return browser.execute_script(
        f"return [...document.querySelectorAll(arguments[0])].map(e => {expression})", selector
    )


def test_markup_in_names_is_displayed_without_executing(browser, open_page):
    open_page(make_complete_part(MARKUP), make_complete_part(), title=MARKUP)
    assert browser.title == f"{MARKUP} · onnxweld"
    assert query_elements(browser, "script, img", "e.tagName") == []
    assert query_elements(browser, "h1", "e.textContent")[0] == f"{MARKUP}: {MARKUP}"
    for selector in ("nav a", ".refusals code", ".rejections code", ".assumptions li", ".quantization td"):
        assert query_elements(browser, selector, "e.textContent")[0] == MARKUP
    assert all(
        MARKUP in title for title in query_elements(browser, "#part-1 figure:first-child .norm title", "e.textContent")
    )
    assert browser.get_log("browser") == []  # a blocked request would be logged


@pytest.mark.parametrize("width", [400, 1280])
def test_labels_and_page_do_not_overflow(browser, open_page, width):
    open_page(make_complete_part("a/very/long/name" * 20), width=width)
    label_margins = query_elements(
        browser, ".box", "e.querySelector('rect').getBBox().width - e.querySelector('text').getBBox().width"
    )
    assert len(label_margins) > 80 and min(label_margins) > 0
    assert query_elements(browser, "html", "e.scrollWidth - e.clientWidth") == [0]


def test_hovering_over_kernel_highlights_replaced_nodes(browser, open_page):
    from selenium.webdriver import ActionChains
    from selenium.webdriver.support.wait import WebDriverWait

    def get_highlighted_labels():
        labels = query_elements(
            browser, "figure:first-child .box", "getComputedStyle(e).opacity > .5 && e.lastElementChild.textContent"
        )
        return set(labels) & {"Softmax", "Sigmoid"}

    open_page(make_complete_part())
    assert get_highlighted_labels() == {"Softmax", "Sigmoid"}
    ActionChains(browser).move_to_element(browser.find_element("css selector", ".kernel.attention")).perform()
    WebDriverWait(browser, 10).until(lambda _: get_highlighted_labels() == {"Softmax"})


def test_bar_widths_are_proportional_to_values(browser, open_page):
    open_page(make_complete_part())
    for selector in (".operators .bar", ".quantization .bar"):
        longest, half, *_ = query_elements(browser, selector, "e.getBoundingClientRect().width")
        assert longest > 100 and half == pytest.approx(longest / 2, abs=1)


def test_page_follows_preferred_color_scheme(browser, open_page):
    open_page(make_complete_part())
    brightness = {}
    for scheme in ("dark", "light"):
        browser.execute_cdp_cmd(
            "Emulation.setEmulatedMedia", {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
        )
        (brightness[scheme],) = query_elements(browser, "body", r"+getComputedStyle(e).backgroundColor.match(/\d+/)[0]")
    assert brightness["dark"] < 50 and brightness["light"] > 200

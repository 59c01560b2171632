"""The HTML page, in Chromium."""

import shutil

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect, sync_playwright

from envbuild.certification.reports.formats import render_report
from tests.support.cells import cell_with_text, one_of_each
from tests.support.daemons import need

# Looked up before each test's PATH is emptied.
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
CELLS = one_of_each()
FAILED = CELLS[4]
BASELINE = [*CELLS[:4], replace(CELLS[1], id=FAILED.id), *CELLS[5:]]
DESKTOP = {"width": 1000, "height": 700}
GREYS = r"""tiles => tiles.map(tile => {
    const [r, g, b] = getComputedStyle(tile).backgroundColor.match(/\d+/g);
    return 0.21 * r + 0.72 * g + 0.07 * b;
})"""


@pytest.fixture(scope="module")
def browser():
    need(CHROMIUM, "chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)


@pytest.fixture(scope="module")
def tab(browser):
    return browser.new_page(permissions=["clipboard-read", "clipboard-write"])


@pytest.fixture
def show(tab, tmp_path):
    """Opens a report. Any error, or any request but for the page itself, fails the test."""
    file = tmp_path / "report.html"
    seen = []
    listeners = {
        "request": lambda request: seen.append(request.url),
        "console": lambda message: seen.append(message.text),
        "pageerror": lambda error: seen.append(error.message),
    }

    def open_report(cells=CELLS, fragment="", size=DESKTOP, page=tab):
        file.write_text(render_report("html", cells, BASELINE), encoding="utf-8")
        page.set_viewport_size(size)
        page.goto(file.as_uri() + fragment)
        return page

    for event, listener in listeners.items():
        tab.on(event, listener)
    yield open_report
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert set(seen) <= {file.as_uri()}


def shown(page):
    return [word[1:] for word in page.locator(".tile:visible b").all_text_contents()]


def test_outcomes_differ_in_shape_word_and_shade(show):
    page = show()
    badges = page.locator(".tile b").all_text_contents()
    assert badges == page.locator(".legend b").all_text_contents()
    assert len({badge[0] for badge in badges}) == len({badge[1:] for badge in badges}) == 8
    assert "on Tesla T4" in page.locator(".tile").first.inner_text()
    assert "1 of 8 cells was not run" in page.locator("main header").inner_text()
    for scheme in ("dark", "light"):
        page.emulate_media(color_scheme=scheme)
        greys = page.locator(".tile").evaluate_all(GREYS)
        gpu, cpu, audited, built, failed = (abs(grey - greys[3]) for grey in greys[:5])
        assert built + 10 < audited < cpu - 10 < gpu - 20 < failed - 90


def test_the_filters_narrow_the_grid_together(show):
    page = show()
    page.get_by_label("newly broken").check()
    assert shown(page) == ["failed"]
    page.get_by_role("button", name="Clear").click()
    expect(page.locator("output")).to_have_text("8 of 8 cells")
    for text, found in [("NumPy-abi unit", ["failed"]), ("torch 2.8", ["audited", "built"])]:
        page.get_by_label("Search").fill(text)
        assert shown(page) == found
    page.get_by_label("Search").fill("3.2 (")
    expect(page.get_by_text("No cell matches")).to_be_visible()
    page.get_by_label("Search").fill("")
    for word in ("gpu", "cpu", "error"):
        page.locator(f"input[value={word}]").press("Space")
    assert shown(page) == ["gpu", "cpu", "error"]
    page.get_by_label("Target", exact=True).select_option("A100 (sm_80), driver 535")
    assert shown(page) == ["cpu", "error"]
    assert page.locator("thead th:visible").count() == 2


def test_a_cell_opens_to_its_checks_cause_log_and_commands(show):
    page = show()
    assert page.locator("section:visible").count() == 0
    page.locator(".tile[data-outcome=failed]").click()
    text = page.locator("section:visible").inner_text()
    for said in ("unit tests", "ImportError", "numpy-abi", "Building", "was cpu", "Not tested"):
        assert said in text
    for index, command in enumerate((FAILED.command, FAILED.rebuild)):
        button = page.locator("section:visible button").nth(index)
        button.click()
        expect(button).to_have_text("Copied")
        assert page.evaluate("navigator.clipboard.readText()") == command


def test_the_keyboard_moves_opens_and_comes_back(show):
    page = show()
    page.locator(".tile").nth(1).focus()
    for key in ("ArrowDown", "ArrowDown", "ArrowLeft", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(f"[id='{FAILED.id}']")).to_be_focused()
    expect(page.locator(".tile[aria-current]")).to_have_attribute("href", f"#{FAILED.id}")
    page.keyboard.press("Escape")
    expect(page.locator(".tile[data-outcome=failed]")).to_be_focused()
    assert page.locator("section:visible").count() == 0


def test_on_a_phone_a_link_opens_its_cell_and_nothing_overflows(show):
    page = show(fragment=f"#{FAILED.id}", size={"width": 360, "height": 700})
    assert page.locator("section:visible").evaluate("panel => panel.scrollWidth") == 360
    page.get_by_role("link", name="Close").click()
    expect(page.locator(".tile[data-outcome=failed]")).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_a_cell_opens_where_scripts_are_blocked(show, browser):
    page = show(fragment=f"#{FAILED.id}", page=browser.new_page(java_script_enabled=False))
    assert FAILED.rebuild in page.locator("section:visible").inner_text()
    assert page.locator("input:visible").count() == 0


def test_text_stays_text(show):
    markup = "\"'></pre></script><img src=x><script>console.log(1)</script>&lt;{{ 1 }}"
    page = show([cell_with_text(markup + "\x1b[31m\0\u202e\ud800")], "#odd")
    spelled = markup + r"\x1b[31m\x00\u202e\ud800"
    for place in (".log", ".reason", ".command >> nth=0", "#_grid tbody th > span"):
        assert page.locator(place).text_content() == spelled
    assert spelled in page.locator("section th").text_content()
    assert page.locator("img, script").count() == 1
    assert "\u202e" not in page.content()

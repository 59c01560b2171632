import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from msgspec.structs import replace

from envbuild.certification.reports import markdown_escape
from envbuild.certification.reports.formats import render_report
from envbuild.certification.reports.safe_text import escape_to_one_line
from envbuild.model.target import Machine
from tests.support.cells import cell, cell_with_text, one_of_each

PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def tokens(markdown):
    return [token for block in PARSER.parse(markdown) for token in block.children or [block]]


def structure(markdown):
    return [token.type for token in tokens(markdown) if token.type not in ("text", "code_inline")]


def test_failures_come_first_and_the_newly_broken_lead_them():
    cells = one_of_each()
    text = render_report(
        "markdown", cells, [*cells[:5], replace(cells[1], id=cells[5].id), *cells[6:]]
    )
    assert text.startswith("## envbuild: failed\n")
    order = ["**▲ error**, **newly broken (was cpu)**", "**✘ failed**", "### Not run", "★ gpu (on"]
    assert sorted(order, key=text.index) == order
    for said in ("ImportError", "No space left", cells[4].rebuild, "| Not tested | Running on a"):
        assert said in text


def test_a_run_with_a_lost_shard_is_not_called_passed():
    text = render_report("markdown", [cell(), cell("planned", "jax")])
    assert text.startswith("## envbuild: incomplete\n\n1 passed (1 cpu), 1 not run.")


@pytest.mark.parametrize(
    "text",
    [
        "a | b \\| c \\\\| d\\",
        "`a` ``` b\n```\n# c\n~~~\n\n- d",
        "<img src=x> </table> <!-- &amp;",
        "[a](b) ![c](d) **e** _f_ ~~g~~ $h$",
        "\x1b[31m\0\r\u202e\ud800",
    ],
)
def test_text_adds_no_structure(text):
    markdown = render_report("markdown", [cell_with_text(text)])
    assert structure(markdown) == structure(render_report("markdown", [cell_with_text("word")]))
    assert escape_to_one_line(text) in [token.content for token in tokens(markdown)]
    assert markdown.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    "text",
    ["@name", "#12", "GH-12", ":tada:", "a@b.test", "www.1.test", "http://b.test", "32a5d77"],
)
def test_what_github_would_link_is_code(text):
    assert markdown_escape.escape_inline(f"see {text} here") == f"`see {text} here`"


@settings(max_examples=100, deadline=None, database=None)
@given(st.text("a1 `|\\*_.:<>&[]()-#\n", min_size=1).filter(str.strip))
def test_any_text_comes_back_from_a_table(text):
    row = markdown_escape.table_row([markdown_escape.escape_inline(text)])
    table = f"{markdown_escape.table_head('A')}\n{row}"
    found = [token.content for token in tokens(table) if token.content]
    assert found == ["A", escape_to_one_line(text)]


def test_no_fence_is_longer_than_github_counts():
    markdown = render_report("markdown", [cell_with_text("`" * 300)])
    assert max(map(len, re.findall("`+", markdown))) == 3
    assert "(300 backticks)" in markdown


def test_a_long_log_keeps_its_end():
    text = render_report("markdown", [cell("error", log="x" * 2**21 + "the cause")])
    assert len(text) < 10_000
    assert "characters left out) …xxx" in text
    assert "the cause" in text


def test_every_section_full_stays_under_the_limit_of_a_job_summary():
    long = "\U0001f600" * 130
    cells = []
    for index in range(600):
        outcome = ("failed", "planned", "failed", "incompatible", "failed", "cpu")[index % 6]
        target = Machine(long, "7.5", str(index % 2))
        one = cell(outcome, f"{index} {long}", target, id=f"c{index}", reason=long)
        if outcome == "cpu":
            one = replace(one, certificate=replace(one.certificate, warnings=(one.row,)))
        cells.append(one)
    text = render_report("markdown", cells, [cell()])
    assert text.count("Left out for size") == text.count("\n### ") == 7
    assert len(text.encode()) < 2**20
    assert "300 failed" in text

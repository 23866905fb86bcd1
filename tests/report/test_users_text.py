"""A name stays a name in every format."""

import csv
import io
import re

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from fedaudit.report.escaping import markdown_text, printable, spreadsheet_text
from fedaudit.report.spreadsheet import findings_csv
from tests.report.results import HOSTILE, Page, fifty_arms, hostile, printed

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])
SOURCES = pytest.mark.parametrize("source", ["simulation", "recording"])


@SOURCES
def test_in_html(source):
    html = hostile(source).to_html()
    page = Page(html)
    assert not {"script", "img"} & {tag for tag, _ in page.elements}
    assert printable(HOSTILE) in page.text
    assert not re.search("[\x1b\u202e]", html)


@SOURCES
def test_in_markdown(source):
    page = Page(MARKDOWN.render(hostile(source).to_markdown()))
    tags = [tag for tag, _ in page.elements]
    assert not {"script", "img", "a", "em"} & set(tags)
    # The grid, the officer's table and the two arms, with no cell split or lost.
    assert tags.count("td") == 3 * 4 + 6 * 3 + 2 * (tags.count("th") - 4 - 3)
    assert printable(HOSTILE) in page.text.replace("\u2060", "")
    assert "@all" not in page.text


@given(st.text("ab1 _*`[]()<>&#!|~\\-+=.:/@$;", min_size=1).map(str.strip).filter(bool))
@example("1. one")
@example("- - -")
@example("--")
@example("noise_multiplier _a_ __b__ &amp;")
def test_markdown_shows_any_text_as_it_is(text):
    page = Page(MARKDOWN.render(f"- {markdown_text(text)}"))
    assert [tag for tag, _ in page.elements] == ["ul", "li"]
    assert page.text.replace("\u2060", "") == " ".join(text.split())


@SOURCES
def test_in_the_terminal(source):
    text = printed(hostile(source), width=400)
    assert printable(HOSTILE) in text
    assert not re.search("[\x1b\u202e]", text)


def test_in_the_csv():
    cells = [cell for row in csv.reader(io.StringIO(findings_csv(hostile()))) for cell in row]
    assert f"'{printable(HOSTILE)}" in cells
    assert not [cell for cell in cells if cell.startswith("=")]


@pytest.mark.parametrize("text", ["=A1", "+1", "-1+1", "@SUM(1)", "\t=A1", "  =A1", "a;=A1"])
def test_no_formula_survives(text):
    assert all(
        not cell.strip().startswith(tuple("=+-@")) for cell in spreadsheet_text(text).split(";")
    )


def test_ordinary_names_are_left_alone():
    for name in ("central-dp", "Hôpital Saint-Éloi", "東京", "می\u200cخواهم", "noise_multiplier"):
        assert printable(name) == spreadsheet_text(name) == markdown_text(name) == name


def test_a_narrow_ascii_terminal_loses_no_figure():
    text = printed(fifty_arms(), encoding="ascii")
    assert max(map(len, text.splitlines())) <= 80
    assert text.count("90.0%") >= 5
    assert "epsilon = 3 at delta = 1e-05" in " ".join(text.split())
    assert "Verdict: FAIL" in text

"""`python -m papers`, on a paper made for the purpose."""

import ast
import sys
from importlib import import_module
from types import SimpleNamespace

import pytest

from fedaudit.support.errors import InputError
from fedaudit.support.exhibits import Series
from papers import __main__ as driver
from papers.figures import plot
from papers.markdown import find_arm, table
from tests.helpers import tiny_spec, write_spec

ROOT = driver.HERE.parent
PAGE = "Before.\n<!-- table accuracy -->\nstale\n<!-- /table -->\nAfter.\n"


@pytest.fixture
def page(tmp_path, monkeypatch):
    makers = {
        "accuracy": lambda reports: table(["Accuracy"], [[find_arm(reports["tiny"]).accuracy]])
    }

    (tmp_path / "my_paper" / "small").mkdir(parents=True)
    write_spec(tmp_path / "my_paper" / "small" / "tiny.toml", tiny_spec())
    (tmp_path / "my-paper.md").write_text(PAGE)
    for name, folder in (("HERE", tmp_path), ("PAGES", tmp_path), ("REPORTS", tmp_path / "out")):
        monkeypatch.setattr(driver, name, folder)
    monkeypatch.setitem(sys.modules, "papers.my_paper.tables", SimpleNamespace(TABLES=makers))
    return tmp_path / "my-paper.md"


def test_a_pages_table_comes_from_its_report(page):
    driver.run(["my_paper"], workers=1)
    driver.tables()
    once = page.read_text()
    accuracy = driver.Report.read(driver.REPORTS / "my_paper" / "tiny").arms[0].accuracy
    assert f"| {accuracy.value:.2f} ({accuracy.low:.2f} to {accuracy.high:.2f}) |" in once
    assert (once[:7], once[-7:], "stale" in once) == ("Before.", "After.\n", False)
    driver.tables()
    assert page.read_text() == once


def test_a_missing_report_leaves_its_table_and_says_what_to_run(page):
    curve = Series(name="flat", x=[1, 2], y=[0.5, 0.5], low=[0.4, 0.4], high=[0.6, 0.6])
    makers = sys.modules["papers.my_paper.tables"].TABLES
    makers["curve.svg"] = lambda _: plot({"One panel": [curve]}, "Round", "Accuracy")
    with pytest.raises(InputError, match="python -m papers run my_paper/tiny"):
        driver.tables()
    assert page.read_text() == PAGE
    assert ">One panel</text>" in (driver.HERE / "my_paper" / "curve.svg").read_text()


@pytest.mark.usefixtures("page")
def test_an_unknown_name_gets_the_nearest():
    with pytest.raises(InputError, match="Use 'my_paper'"):
        driver.run(["my-paper"])


@pytest.mark.parametrize(
    "path",
    [p for folder in ("papers", "benchmarks") for p in sorted((ROOT / folder).rglob("[a-z]*.py"))],
    ids=lambda path: path.relative_to(ROOT).as_posix(),
)
def test_the_scripts_still_find_the_names_that_they_import(path):
    nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
    imports = (n for n in nodes if isinstance(n, ast.ImportFrom) and "fedaudit" in n.module)
    wanted = [(import_module(node.module), own.name) for node in imports for own in node.names]
    assert [name for module, name in wanted if not hasattr(module, name)] == []

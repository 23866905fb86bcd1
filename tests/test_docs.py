"""The manual's code and commands run, its specs load, and its links lead somewhere."""

import json
import re
import shlex
import shutil
import tomllib
from pathlib import Path

import pytest
import typer.main

import fedaudit
from fedaudit.cli.app import app
from tests.helpers import command

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)
COMMANDS = typer.main.get_command(app).commands
FINISHED = (0, 3, 4)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def blocks(page, *languages):
    found = BLOCK.findall(page.read_text(encoding="utf-8"))
    return [(language, code) for language, code in found if language in languages]


def calls(code):
    lines = (shlex.split(line.removeprefix("$ "), comments=True) for line in code.splitlines())
    return [words[1:] for words in lines if words[:1] == ["fedaudit"]]


def anchors(page):
    titles = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text(encoding="utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python", "sh")], ids=lambda page: page.name
)
@pytest.mark.slow
def test_the_code_and_the_commands_run(page, capsys, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    for language, code in blocks(page, "python", "sh"):
        if language == "python":
            exec(compile(code, str(page), "exec"), {"__name__": __name__})
        for arguments in calls(code) if language == "sh" else ():
            workers = ["--workers", 1] if arguments[0] in ("run", "check") else []
            status, _, errors = command(capsys, *arguments, *workers)
            assert status in FINISHED, errors


@pytest.mark.slow
def test_the_notebook_goes_from_a_data_frame_to_a_recommendation():
    notebook = ROOT / "examples" / "from_frame_to_recommendation.ipynb"
    names = {"__name__": "__main__"}
    for cell in json.loads(notebook.read_text(encoding="utf-8"))["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
    assert names["report"].verdict != "pass"
    assert (names["advice"].verdict, names["advice"].recommendation.is_found) == ("pass", True)


def test_commands_that_need_the_readers_files_are_well_formed():
    shown = [code for page in PAGES for _, code in blocks(page, "console", "text")]
    named = [
        COMMANDS[name].make_context(name, arguments).info_name
        for code in shown
        for name, *arguments in calls(code)
    ]
    assert {"recommend", "model", "run", "share", "site", "merge"} <= set(named)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "toml")], ids=lambda page: page.name
)
def test_the_specs_load(page):
    for _, code in blocks(page, "toml"):
        tables = tomllib.loads(code)
        asked = {"membership": {}} if tables.keys() == {"policy"} else {}
        spec = fedaudit.load_spec({"data": {"source": "digits"}} | asked | tables)
        assert tables.keys() <= spec.model_fields_set


@each_page
def test_the_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https:)([^)]+)\)", page.read_text(encoding="utf-8")):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_reference_names_every_command_and_option():
    text = (ROOT / "docs" / "commands.md").read_text(encoding="utf-8")
    for name, each in COMMANDS.items():
        assert f"`fedaudit {name}" in text
        assert [o for own in each.params for o in own.opts if o[0] == "-" and o not in text] == []


def test_the_manual_names_every_key_of_the_spec():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    keys = re.findall(r'"(\w+)": \{\n', (ROOT / "schemas" / "spec.schema.json").read_text())
    of_the_schema = {"properties", "items", "additionalProperties", "if", "then", "propertyNames"}
    words = set(re.findall(r"\w+", text)) | of_the_schema
    assert [key for key in keys if key.islower() and key not in words] == []

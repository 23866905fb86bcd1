"""Writing a report, and reading it back."""

import csv
import errno
import json
import subprocess
import sys
from pathlib import Path

import pytest

from fedaudit.report import folder as folder_module
from fedaudit.report import report as report_module
from fedaudit.report.folder import FILE_NAMES, check_report_folder
from fedaudit.report.report import Report
from fedaudit.support.errors import InputError
from fedaudit.support.exhibits import Picture
from tests.report.results import Page, arm, full_arm, membership, report

STORED = Path(__file__).with_name("report-v1.json")
RESULT = report(full_arm("none", 0.8, 0.9), full_arm("central-dp", 0.52, 0.8, decides=True))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_report_comes_back_as_it_was_written(tmp_path):
    RESULT.write(tmp_path / "new" / "folder")
    assert set(contents(tmp_path / "new" / "folder")) == set(FILE_NAMES)
    assert Report.read(tmp_path / "new" / "folder") == RESULT


def test_a_stored_report_of_version_1_is_still_read_and_shown():
    stored = Report.read(STORED)
    assert (stored.verdict, stored.arms[1].guarantee.epsilon) == ("pass", 3.0)
    assert stored.arms[0].findings[0].metrics["auc"].high == 0.82
    assert "central-dp meets the policy" in Page(stored.to_html()).text


def test_a_failure_while_drawing_leaves_the_earlier_report(tmp_path, monkeypatch):
    RESULT.write(tmp_path)
    before = contents(tmp_path)

    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(report_module, "summary_markdown", interrupt)
    with pytest.raises(KeyboardInterrupt):
        report(arm()).write(tmp_path)
    assert contents(tmp_path) == before


def test_a_disk_that_fills_at_the_last_file_leaves_the_earlier_report(tmp_path, monkeypatch):
    RESULT.write(tmp_path)
    before, replacing = contents(tmp_path), folder_module.replacing

    def filling(path):
        if path.name == FILE_NAMES[-1]:
            raise OSError(errno.ENOSPC, "No space left on device")
        return replacing(path)

    monkeypatch.setattr(folder_module, "replacing", filling)
    with pytest.raises(InputError, match="No space left"):
        report(arm()).write(tmp_path)
    assert contents(tmp_path) == before


def test_a_folder_that_cannot_take_a_report_is_refused_beforehand(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "taken" / "report.html").mkdir(parents=True)
    for name in ("file", "file/below", "taken", "x" * 300):
        with pytest.raises(InputError, match="path"):
            check_report_folder(tmp_path / name)
    check_report_folder(tmp_path / "yet" / "to" / "come")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["file", "taken"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_that_windows_saved_again_is_read(tmp_path, encoding):
    (tmp_path / "r.json").write_text(RESULT.to_json(), encoding=encoding, newline="\r\n")
    assert Report.read(tmp_path / "r.json") == RESULT


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda text: text[:200], "cut short"),
        (lambda text: "<!doctype html>", "not JSON"),
        (lambda text: "[]", "no schema_version"),
        (lambda text: "[" * 100_000, "not strict JSON"),
        (lambda text: text.replace('"schema_version": 1', '"schema_version": 2'), "Upgrade"),
        (lambda text: text.replace('"value": 0.9,', '"value": NaN,'), "NaN"),
        (lambda text: text.replace('"value": 0.9,', '"value": 1e999,'), r"arms\.0\.accuracy"),
        (lambda text: text.replace('"outsider"', '"nobody"'), r"arms\.0\.cells\.0\.observer"),
    ],
)
def test_what_is_no_report_is_refused_with_the_cause(tmp_path, spoil, cause):
    (tmp_path / "report.json").write_text(spoil(RESULT.to_json()), encoding="utf-8")
    with pytest.raises(InputError, match=cause):
        Report.read(tmp_path)


def test_a_picture_of_records_is_in_the_page_alone():
    result = report(arm(exhibits=[Picture(id="p", title="Before", png_base64="UkVDT1JE")]))
    assert "UkVDT1JE" in result.to_html()
    assert json.loads(result.to_json())["arms"][0]["exhibits"] == []


def test_the_csv_and_the_frame_hold_every_figure(tmp_path):
    result = report(full_arm("a", 0.8, 0.9, strength=0.5), arm(findings=[membership(rate=None)]))
    result.write(tmp_path)
    with (tmp_path / "findings.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    frame = result.to_frame()
    assert list(frame.columns) == list(rows[0])
    skipped = 1
    assert (
        len(rows) == len(frame) == result.to_json().count('"needs"') - 1 + skipped
    )  # Not exhibits.
    (site,) = frame.query("scope == 'client' and part == 'south' and metric == 'auc'").to_dict(
        "records"
    )
    assert (site["attack"], site["value"], site["defenses.noise_multiplier"]) == ("lira", 0.8, 0.5)
    assert (rows[-1]["value"], rows[-1]["needs"]) == ("", "100")
    assert any(row["low"].startswith("-0.08") for row in rows)  # A number needs no apostrophe.


def test_a_notebook_gets_the_page_in_a_frame_of_its_own():
    ((tag, attributes),) = Page(RESULT._repr_html_()).elements
    assert (tag, attributes["srcdoc"]) == ("iframe", RESULT.to_html())
    assert len(repr(RESULT)) < 80


def test_only_the_page_loads_matplotlib_and_nothing_loads_a_heavier_library():
    code = (
        "import sys, fedaudit.cli.compare; from fedaudit.report.report import Report;"
        f"stored = Report.read({str(STORED)!r}); stored.to_markdown();"
        "heavy = {'torch', 'pandas', 'matplotlib', 'scipy', 'sklearn'};"
        "print(heavy & set(sys.modules)); stored.to_html(); print(heavy & set(sys.modules))"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert loaded == ["set()", "{'matplotlib'}"]

"""The table of checks against sources: each fault is planted in each source that it applies to."""

import re
from pathlib import Path

import pytest

import fedaudit
from fedaudit.checks.registry import CHECKS
from fedaudit.sources.settings import SOURCE_NAMES
from tests.checks import manual
from tests.checks.case import Case
from tests.checks.plants import PLANTS

PAIRS = [
    (name, source)
    for source in SOURCE_NAMES
    for name, check in CHECKS.items()
    if source not in check.not_for
]


def test_each_check_has_a_plant_and_says_why_wherever_it_does_not_apply():
    assert PLANTS.keys() == CHECKS.keys()
    for check in CHECKS.values():
        assert len(check.not_for) < len(SOURCE_NAMES)
        assert all(reason.endswith(".") for reason in check.not_for.values())


def test_every_flag_in_the_source_names_a_check():
    code = "".join(path.read_text() for path in Path(fedaudit.__file__).parent.rglob("*.py"))
    named = set(re.findall(r'\bFlag\(\s*"([^"]+)"', code))
    assert len(named) > 10
    assert named <= CHECKS.keys()


@pytest.mark.slow
@pytest.mark.parametrize("source", SOURCE_NAMES)
def test_with_nothing_planted_the_case_passes(source, tmp_path):
    arm = Case(source, tmp_path / "case").audit()
    assert arm.verdict == "pass", arm.reasons
    assert {result.id for result in arm.checks} == CHECKS.keys()
    for result in arm.checks:
        if reason := CHECKS[result.id].not_for.get(source):
            assert (result.outcome, result.message) == ("not-applicable", reason)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "source"), PAIRS)
def test_a_planted_fault_is_flagged_and_only_a_note_leaves_a_pass(
    name, source, tmp_path, monkeypatch
):
    case = Case(source, tmp_path / "case")
    PLANTS[name](case, monkeypatch)
    arm = case.audit()
    failures = [one for one in arm.checks if one.id == name and one.outcome == "failed"]
    assert failures, arm.reasons
    if CHECKS[name].kind == "note":
        assert failures[0].message in arm.warnings
        assert failures[0].message not in arm.reasons
        return
    barred = [c for c in arm.cells if any(one.bars(c.question, c.observer) for one in failures)]
    assert barred
    assert {cell.verdict for cell in barred} <= {"inconclusive", "fail"}
    assert arm.verdict != "pass"


def test_the_manual_lists_the_checks_as_they_are():
    assert manual.PAGE.read_text("utf-8").endswith(manual.table()), "Run tests/checks/manual.py"


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "verdict"), [(0.98, "pass"), (0.02, "inconclusive")])
def test_a_limit_on_the_site_gain_that_nothing_measures_is_not_met(limit, verdict, tmp_path):
    case = Case("model", tmp_path)
    case.tables["policy"]["max_site_gain"] = limit
    assert case.audit().verdict == verdict


def test_an_extracted_secret_bars_every_question_about_records():
    flag = fedaudit.Flag("secrets-kept", "It was extracted.")
    assert CHECKS["secrets-kept"].affects(flag, "reconstruction", "outsider")

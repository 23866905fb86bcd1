"""A report knows a question from its descriptor alone."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

import fedaudit.report
from fedaudit.questions.question import Limit, Metric, Phrases, Question
from fedaudit.questions.registry import QUESTIONS
from fedaudit.questions.results import Finding, Part
from fedaudit.report.comparison import compare
from fedaudit.report.content import arms
from fedaudit.report.formatting import Style
from fedaudit.report.report import Report
from fedaudit.report.spreadsheet import findings_csv
from fedaudit.support.settings import Settings
from tests.report.results import (
    HOSTILE,
    POLICY,
    Page,
    about,
    arm,
    full_arm,
    membership,
    part,
    printed,
    report,
)

HITS = Metric(
    "hits",
    "Hit rate",
    chance=0.25,
    limit=Limit("most_hits", "For blood types."),
    phrases=Phrases(statement="Of 100 {units}, {who} names the blood type of {count}."),
)
BLOOD = Question("blood", "What is this {unit}'s type?", Settings, ("server",), (HITS,), game="")


def blood_report(hits, verdict=None, name="blood"):
    def findings(value):
        north = Part(name="north", metrics={"hits": about(value)})
        about_it = {"question": name, "observer": "server", "attack": "peek", "clients": [north]}
        return [Finding(**about_it, metrics={"hits": about(value)})]

    return report(
        arm("none", findings(hits), verdict=verdict, decides=bool(verdict)),
        arm("noise", findings(0.26), 0.8),
        policy={"most_hits": 0.4} if verdict else None,
    )


def prose(result):
    """The three formats that are for people."""
    texts = (printed(result, width=200), result.to_markdown(), Page(result.to_html()).text)
    return [" ".join(text.split()) for text in texts]


def test_the_report_package_names_no_question_and_no_metric():
    names = {
        *QUESTIONS,
        *(metric.id for question in QUESTIONS.values() for metric in question.metrics),
        *("tpr_", "forgot", "cloak", "augmix"),
    }
    files = Path(fedaudit.report.__file__).parent.rglob("*")
    sources = [path for path in files if path.suffix in (".py", ".jinja", ".css")]
    # The two files that show records each belong to one question, and are no part of a report.
    sources = [path for path in sources if not path.name.startswith(("pictures", "exposed"))]
    assert len(sources) > 10
    pattern = re.compile(rf"(?<![a-z0-9])({'|'.join(map(re.escape, names))})", re.IGNORECASE)
    assert [
        (path.name, *found)
        for path in sources
        if (found := pattern.findall(path.read_text("utf-8")))
    ] == []


def test_a_question_from_outside_appears_in_every_format(monkeypatch):
    monkeypatch.setitem(QUESTIONS, "blood", BLOOD)
    result = blood_report(0.7, "fail")
    for text in prose(result):
        assert "What is this record's type?" in text
        assert "leak found" in text
        assert "Of 100 records, the server names the blood type of 70 (68 to 72)." in text
        assert "the policy lets the server score 0.4 by Hit rate" in text
        assert "Blood Hit rate" in text
    assert "Blood, against the server" in text
    assert "This is the blood Hit rate of the strongest attack" in text
    assert ",blood,server,peek,,client,north,hits,0.7," in findings_csv(result)
    assert json.loads(result.to_json())["arms"][0]["findings"][0]["question"] == "blood"


def test_the_sites_of_two_questions_are_told_apart(monkeypatch):
    monkeypatch.setitem(QUESTIONS, "blood", BLOOD)
    findings = [*blood_report(0.7).arms[0].findings, membership(clients=[part("north", 0.6)])]
    text = Page(report(arm(findings=findings)).to_html()).text
    for name in ("membership", "blood"):
        assert f"Each site ({name})" in text
        assert f"Who is worst off ({name})" in text


def test_its_own_chance_level_decides_what_is_a_leak(monkeypatch):
    monkeypatch.setitem(QUESTIONS, "blood", BLOOD)
    assert "These attacks found no leak." in blood_report(0.26).to_markdown()
    assert "A leak was found." in blood_report(0.3).to_markdown()


@pytest.mark.parametrize(
    ("verdict", "headline"),
    [("fail", "It leaks more than the policy allows."), (None, "none was ruled out")],
)
def test_a_stored_report_of_an_unknown_question_is_shown_and_clears_nothing(
    tmp_path, verdict, headline
):
    (tmp_path / "report.json").write_text(blood_report(0.7, verdict).to_json(), encoding="utf-8")
    for text in prose(Report.read(tmp_path)):
        assert headline in text
        assert "By hits, the server scores 0.70 (0.68 to 0.72)" in text
        assert "no leak found" not in text


def test_growth_in_an_unknown_question_is_found():
    assert compare(blood_report(0.3), blood_report(0.7)).grown
    assert not compare(blood_report(0.7), blood_report(0.7)).grown


def test_the_name_of_an_unknown_question_stays_text():
    html = blood_report(0.7, "fail", name=HOSTILE + "{0}").to_html()
    assert not {"script", "img"} & {tag for tag, _ in Page(html).elements}


def test_a_further_metric_with_a_limit_reaches_the_first_screen(monkeypatch):
    known = QUESTIONS["membership"]
    monkeypatch.setitem(QUESTIONS, "membership", replace(known, metrics=(*known.metrics, HITS)))

    def result(hits):
        finding = membership(metrics=membership().metrics | {"hits": about(hits)})
        judged = arm(findings=[finding], verdict="fail", decides=True)
        return report(judged, policy=POLICY | {"most_hits": 0.4})

    for text in prose(result(0.9)):
        assert re.search("leak found.{0,30}Of 100 records, an outsider names the blood type", text)
    assert compare(result(0.5), result(0.9)).grown


def test_one_function_chooses_the_utility_for_every_format(monkeypatch):
    def dice(one):
        return arms.Utility("dice", "Dice", one.accuracy, 0.1, Style(3))

    for module in ("content.arms", "spreadsheet"):
        monkeypatch.setattr(f"fedaudit.report.{module}.utility_of", dice)
    result = report(full_arm("none", 0.8, 0.9), full_arm("dp", 0.52, 0.8), full_arm("x", 0.5, 0.2))
    for text in (*prose(result), findings_csv(result)):
        assert "dice" in text.lower()
        assert "accuracy" not in text.lower()
    assert "Dice falls from 0.900 to 0.200" in result.to_markdown()

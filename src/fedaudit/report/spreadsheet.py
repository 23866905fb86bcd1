"""Every figure of a report as one long table: `findings.csv`, and the data frame."""

import csv
import io
from collections.abc import Iterator
from functools import cache

from fedaudit.audit.measurements import scopes
from fedaudit.questions.results import ArmResult, AuditResult, Finding
from fedaudit.report.content.arms import utility_of
from fedaudit.report.escaping import spreadsheet_text
from fedaudit.report.formatting import setting
from fedaudit.support.estimate import Estimate

Row = dict[str, str | float | None]
_COLUMNS = (
    *("verdict", "question", "observer", "attack", "target", "scope", "part"),
    *("metric", "value", "low", "high", "needs"),
    *("unit", "members", "non_members", "is_baseline", "skipped"),
)


def columns_of(result: AuditResult) -> list[str]:
    swept = dict.fromkeys(key for arm in result.arms for key in arm.settings)
    return ["defense", *swept, *_COLUMNS]


def rows_of(result: AuditResult) -> Iterator[Row]:
    for arm in result.arms:
        about, utility = _about_arm(arm), utility_of(arm)
        figures = {utility.id: utility.estimate} | {f.name: f.estimate for f in arm.other_utilities}
        yield from (about | {"scope": "all"} | _figure(*figure) for figure in figures.items())
        for finding in arm.findings:
            yield from (about | row for row in _finding_rows(finding))


def findings_csv(result: AuditResult) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    columns = columns_of(result)
    guarded = cache(spreadsheet_text)  # The same few names fill most cells.
    writer.writerow(map(guarded, columns))
    for row in rows_of(result):
        cells = map(row.get, columns)
        writer.writerow([guarded(cell) if isinstance(cell, str) else cell for cell in cells])
    return text.getvalue()


def _about_arm(arm: ArmResult) -> Row:
    swept: Row = {
        key: value if isinstance(value, int | float) else setting(value)
        for key, value in arm.settings.items()
    }
    return swept | {"defense": arm.defense, "verdict": arm.verdict}


def _finding_rows(finding: Finding) -> Iterator[Row]:
    about: Row = {
        "question": finding.question,
        "observer": finding.observer,
        "attack": finding.attack,
        "target": finding.target,
        "unit": finding.unit,
        "is_baseline": finding.is_baseline,
        "skipped": finding.skipped,
    }
    if not finding.metrics:
        yield about | {"scope": "all"}
    for scope, part in scopes(finding):
        counted = part or finding
        whose: Row = {
            "scope": scope,
            "part": part.label if part else None,
            "members": counted.members,
            "non_members": counted.non_members,
        }
        yield from (about | whose | _figure(*figure) for figure in counted.metrics.items())


def _figure(metric: str, estimate: Estimate) -> Row:
    return {"metric": metric, **vars(estimate)}

"""What the papers' tables are made with."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from fedaudit.questions.results import ArmResult, AuditResult, Finding
from fedaudit.report import markdown
from fedaudit.report.formatting import MISSING, PERCENT, Style, number
from fedaudit.support.estimate import Estimate
from fedaudit.support.exhibits import Exhibit

Cell = str | int | float | Estimate | None
Reports = Mapping[str, AuditResult]
Makers = Mapping[str, Callable[[Reports], str]]
"""For each table's id, or each plot's file name, the function that makes its text."""
_PLACE = re.compile(r"(<!-- table (\S+) -->).*?(<!-- /table -->)", re.DOTALL)


def table(columns: Sequence[str], rows: Iterable[Sequence[Cell]]) -> str:
    """Return a Markdown table. Text in a cell is taken to be Markdown already."""
    return markdown.table(columns, ([_cell(value) for value in row] for row in rows))


def interval(estimate: Estimate | None, decimals: int = 2) -> str:
    """Write an estimate as in `0.65 (0.62 to 0.68)`."""
    return MISSING if estimate is None else Style(decimals).whole(estimate)


def percent(estimate: Estimate | None) -> str:
    """Write a share as in `84.0% (82.1 to 85.9)`."""
    return MISSING if estimate is None else PERCENT.whole(estimate)


def find_arm(
    report: AuditResult, defense: str = "none", settings: Mapping[str, object] | None = None
) -> ArmResult:
    """Return the one arm of this defence whose swept keys include these."""
    (arm,) = (
        arm
        for arm in report.arms
        if arm.defense == defense and (settings or {}).items() <= arm.settings.items()
    )
    return arm


def find_finding(arm: ArmResult, attack: str, observer: str | None = None) -> Finding:
    """Return the one finding of this attack."""
    (finding,) = (
        finding
        for finding in arm.findings
        if finding.attack == attack and observer in (None, finding.observer)
    )
    return finding


def best_finding(findings: Iterable[Finding]) -> Finding:
    """Return the finding with the highest AUC."""
    judged = (finding for finding in findings if "auc" in finding.metrics)
    return max(judged, key=lambda finding: finding.metrics["auc"].value)


def named_auc(finding: Finding) -> str:
    """Write an attack's AUC with its interval, and then the attack's name."""
    return f"{interval(finding.metrics['auc'])} `{finding.attack}`"


def find_exhibit(arm: ArmResult, name: str) -> Exhibit:
    (exhibit,) = (each for each in arm.exhibits if each.id == name)
    return exhibit


def table_ids(page: str) -> list[str]:
    return [found[2] for found in _PLACE.finditer(page)]


def with_tables(page: str, tables: Mapping[str, str]) -> str:
    """Put each of these tables between its `<!-- table ID -->` and `<!-- /table -->`."""

    def filled(at: re.Match[str]) -> str:
        return f"{at[1]}\n\n{tables[at[2]].strip()}\n\n{at[3]}" if at[2] in tables else at[0]

    return _PLACE.sub(filled, page)


def _cell(value: Cell) -> str:
    if isinstance(value, str):
        return value
    return number(value) if isinstance(value, int | float) else interval(value)

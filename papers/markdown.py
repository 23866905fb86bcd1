"""What the papers' tables are made with."""

import re
from collections.abc import Iterable, Mapping, Sequence

from fedaudit.questions.results import ArmResult, AuditResult, Finding
from fedaudit.report import markdown
from fedaudit.report.formatting import MISSING, PERCENT, Style, number
from fedaudit.support.estimate import Estimate
from fedaudit.support.exhibits import Exhibit

Cell = str | int | float | Estimate | None
_PLACE = re.compile(r"(<!-- table (\S+) -->).*?(<!-- /table -->)", re.DOTALL)


def table(columns: Sequence[str], rows: Iterable[Sequence[Cell]]) -> str:
    """Text is taken to be Markdown already."""
    return markdown.table(columns, ([_cell(value) for value in row] for row in rows))


def interval(estimate: Estimate | None, decimals: int = 2) -> str:
    """As in `0.65 (0.62 to 0.68)`."""
    return MISSING if estimate is None else Style(decimals).whole(estimate)


def percent(estimate: Estimate | None) -> str:
    """As in `84.0% (82.1 to 85.9)`."""
    return MISSING if estimate is None else PERCENT.whole(estimate)


def find_arm(
    report: AuditResult, defense: str = "none", settings: Mapping[str, object] | None = None
) -> ArmResult:
    """The one arm of this defence whose swept keys include these."""
    (arm,) = (
        arm
        for arm in report.arms
        if arm.defense == defense and (settings or {}).items() <= arm.settings.items()
    )
    return arm


def find_finding(arm: ArmResult, attack: str, observer: str | None = None) -> Finding:
    """The one finding of this attack."""
    (finding,) = (
        finding
        for finding in arm.findings
        if finding.attack == attack and observer in (None, finding.observer)
    )
    return finding


def find_exhibit(arm: ArmResult, name: str) -> Exhibit:
    (exhibit,) = (each for each in arm.exhibits if each.id == name)
    return exhibit


def table_ids(page: str) -> list[str]:
    return [found[2] for found in _PLACE.finditer(page)]


def with_tables(page: str, tables: Mapping[str, str]) -> str:
    """The page with each table between its `<!-- table ID -->` and `<!-- /table -->`."""
    return _PLACE.sub(lambda at: f"{at[1]}\n\n{tables[at[2]].strip()}\n\n{at[3]}", page)


def _cell(value: Cell) -> str:
    if isinstance(value, str):
        return value
    return number(value) if isinstance(value, int | float) else interval(value)

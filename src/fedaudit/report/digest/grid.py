"""A table that is ready to print, in any format."""

from collections.abc import Sequence
from dataclasses import dataclass

from fedaudit.questions.results import Verdict
from fedaudit.report.figures import MISSING, Style, fitting_style, number
from fedaudit.support.estimate import Estimate
from fedaudit.support.exhibits import Table


@dataclass(frozen=True)
class Entry:
    text: str = ""
    interval: str = ""
    note: str = ""
    """Small print, such as the attack that reached the figure."""
    verdict: Verdict | None = None
    alarm: str = ""
    """What the reader must not miss."""
    arm: int | None = None
    """The number of the arm to link to."""


@dataclass(frozen=True)
class Grid:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Entry]]
    caption: str = ""


def figure_entry(estimate: Estimate | None, style: Style, note: str = "") -> Entry:
    if estimate is None:
        return Entry(MISSING, note=note)
    return Entry(style.point(estimate), style.interval(estimate), note)


def exhibit_grid(table: Table) -> Grid:
    rows = [[_entry(value) for value in row] for row in table.rows]
    return Grid(table.title, table.columns, rows, table.caption)


def _entry(value: str | float | Estimate | None) -> Entry:
    if isinstance(value, str):
        return Entry(value)
    if isinstance(value, Estimate):
        return figure_entry(value, fitting_style(value))
    return Entry(MISSING if value is None else number(value))

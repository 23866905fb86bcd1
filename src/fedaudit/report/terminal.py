"""A summary for the terminal. Everything goes out as `Text`, which Rich does not read as markup."""

from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fedaudit.audit.results import AuditResult, Verdict
from fedaudit.report.comparison import Comparison
from fedaudit.report.digest.arm_tables import arms_table
from fedaudit.report.digest.grid import Entry, Grid
from fedaudit.report.digest.leaks import Level
from fedaudit.report.digest.overview import PASS_MEANS, Statement, first_few, overview_of
from fedaudit.report.digest.standing import standings_of
from fedaudit.report.text import printable

_COLOURS: dict[Verdict | None, str] = {
    "pass": "bold green",
    "fail": "bold red",
    "inconclusive": "bold yellow",
    None: "bold",
}
_ELSEWHERE = "in report.html"
_LINES_SHOWN = 4
_SPELLED_OUT = str.maketrans({"ε": "epsilon", "δ": "delta", "σ": "sigma", "−": "-", "–": "-"})


def print_summary(report: AuditResult, console: Console) -> None:
    """The verdict comes last, where the eye rests when the command ends."""
    standings = standings_of(report)
    overview = overview_of(report, standings)
    screen = _Screen(console)
    screen.grid(arms_table(report, standings))
    if overview.topics:
        screen.line(f"{overview.subject}.", before=True)
    for topic in overview.topics:
        screen.line(topic.asks, "bold", before=True)
        screen.items(_statement(screen, statement) for statement in topic.statements)
    if overview.advice:
        screen.line("Which defence", "bold", before=True)
        screen.items(map(screen.text, overview.advice))
    if overview.cautions:
        screen.line("Read with care", "bold", before=True)
        screen.items(map(screen.text, first_few(overview.cautions, _LINES_SHOWN, _ELSEWHERE)))
    verdict = f"Verdict: {overview.verdict.upper()}" if overview.verdict else "No verdict"
    screen.line(f"{verdict}. {overview.headline}", _COLOURS[overview.verdict], before=True)
    screen.items(map(screen.text, first_few(overview.reasons, _LINES_SHOWN, _ELSEWHERE)))
    screen.line(f"{overview.scope} {PASS_MEANS}" if overview.verdict == "pass" else overview.scope)


def print_comparison(comparison: Comparison, console: Console) -> None:
    screen = _Screen(console)
    for grid in reversed(comparison.grids()):
        screen.line(grid.title, "bold")
        screen.grid(grid)
        console.print()
    verdict: Verdict = "inconclusive" if comparison.is_inconclusive else "pass"
    screen.line(comparison.headline, _COLOURS["fail" if comparison.grown else verdict])
    screen.items(map(screen.text, comparison.lines))


class _Screen:
    """Prints any text as it is, in whatever encoding the console has."""

    def __init__(self, console: Console) -> None:
        self._console = console

    def text(self, text: str, style: str = "") -> Text:
        encoding = self._console.encoding
        line = printable(text if encoding.startswith("utf") else text.translate(_SPELLED_OUT))
        return Text(line.encode(encoding, "replace").decode(encoding), style)

    def line(self, text: str, style: str = "", *, before: bool = False) -> None:
        """`before` leaves an empty line above it."""
        if before:
            self._console.print()
        if text:
            self._console.print(self.text(text, style))

    def items(self, items: Iterable[Text]) -> None:
        for item in items:
            lines = item.wrap(self._console, max(self._console.width - 4, 20))
            for position, line in enumerate(lines):
                line.rstrip()
                self._console.print(Text("    " if position else "  - ") + line)

    def grid(self, grid: Grid) -> None:
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
        for column in grid.columns:
            table.add_column(self.text(column), overflow="fold")
        for row in grid.rows:
            table.add_row(*map(self._cell, row))
        self._console.print(table)
        self.line(grid.caption, "dim")

    def _cell(self, entry: Entry) -> Text:
        parts = [
            (entry.verdict or "", _COLOURS[entry.verdict]),
            (entry.text, ""),
            (entry.interval.replace(" to ", "..") if entry.interval else "", "dim"),
            (entry.alarm, "bold red"),
            (entry.note, "dim"),
        ]
        return Text("\n").join(self.text(text, style) for text, style in parts if text)


def _statement(screen: _Screen, statement: Statement) -> Text:
    leak = statement.leak
    notes = ", ".join(filter(None, (leak.verdict, statement.where)))
    style = "bold red" if leak.level is Level.FOUND else "bold"
    return Text().join(
        [
            screen.text(f"{statement.who}: {leak.level.words.lower()}", style),
            screen.text(f" ({notes}). " if notes else ". "),
            screen.text(" ".join(statement.sentences)),
        ]
    )

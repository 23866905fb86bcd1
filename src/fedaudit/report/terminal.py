"""A summary for the terminal. Everything goes out as `Text`, which Rich does not read as markup."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fedaudit.data.naming import plural
from fedaudit.questions.results import AuditResult, Verdict
from fedaudit.report.comparison import Comparison
from fedaudit.report.content.arms import (
    Arms,
    defense_label,
    has_defenses,
    questions_asked,
    summarise_arms,
)
from fedaudit.report.content.attack_tables import attacks_by_arm
from fedaudit.report.content.first_screen import first_screen_of
from fedaudit.report.content.overview import Overview, overview_of
from fedaudit.report.content.proofs import Proven, in_own_words
from fedaudit.report.content.statements import Statement
from fedaudit.report.content.tables import Entry, TextTable, arms_table, exhibit_table
from fedaudit.report.escaping import printable
from fedaudit.report.formatting import MISSING, first_few, sentence, setting

_COLOURS: dict[Verdict | None, str] = {
    "pass": "bold green",
    "fail": "bold red",
    "inconclusive": "bold yellow",
    None: "bold",
}
_ARMS_SIDE_BY_SIDE = 4
_WORST_SHOWN = 2
_LONGEST_WORD = 20
_GUTTER = 2
_SPELLED_OUT = str.maketrans({"ε": "epsilon", "δ": "delta", "σ": "sigma", "−": "-", "–": "-"})


def print_summary(report: AuditResult, console: Console, *, details: bool = False) -> None:
    """Print one screen, unless `details` are wanted, with the verdict last."""
    arms = summarise_arms(report)
    overview = overview_of(report, arms)
    first, screen = first_screen_of(report, arms, overview), _Screen(console)
    if details:
        _print_details(screen, report, arms, overview)
    screen.line(first.audited, before=details)
    screen.grid(first.table)
    screen.items(map(screen.text, _proof_lines(first.proven)))
    screen.items(map(screen.text, first.worst if details else first.worst[:_WORST_SHOWN]))
    verdict = f"Verdict: {overview.verdict.upper()}" if overview.verdict else "No verdict"
    screen.line(f"{verdict}. {overview.headline}", _COLOURS[overview.verdict], before=True)
    screen.items(screen.text(alarm, "bold") for alarm in overview.alarms)
    screen.items(map(screen.text, first_few(overview.reasons) if details else overview.reasons[:1]))
    worth = [overview.worth] if overview.verdict == "pass" else []
    screen.line(" ".join([*first.next_steps, *worth]))
    if not details:
        cautions = f"{plural(len(overview.cautions), 'caution')} and " if overview.cautions else ""
        screen.line(f"For {cautions}every figure, add --details.")


def _proof_lines(proven: Proven) -> list[str]:
    rows = proven.table.rows if proven.table else ()
    lines = [
        f"{name.text}: {held.text or held.alarm}. {sentence(bound.text)}"
        for name, held, bound, *_ in rows
        if name.text
    ]
    return [*first_few(lines, 3), *filter(None, [proven.unbounded if lines else ""])]


def _print_details(screen: "_Screen", report: AuditResult, arms: Arms, overview: Overview) -> None:
    _print_figures(screen, report, arms)
    if report.recommendation:
        screen.table(exhibit_table(report.recommendation.trade_off))
    for topic in overview.topics:
        screen.line(topic.asks, "bold", before=True)
        screen.items(_statement(screen, statement) for statement in topic.statements)
    if overview.cautions:
        screen.line("Read with care", "bold", before=True)
        screen.items(map(screen.text, first_few(overview.cautions, 20)))
    screen.line(overview.scope, before=True)


def print_comparison(comparison: Comparison, console: Console) -> None:
    screen = _Screen(console)
    if comparison.grown:
        screen.table(comparison.table)
        console.print()
    verdict: Verdict = "inconclusive" if comparison.is_inconclusive else "pass"
    screen.line(comparison.headline, _COLOURS["fail" if comparison.has_failed else verdict])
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
        """Print a line, with an empty one above it if `before`."""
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

    def table(self, content: TextTable) -> None:
        """Print a table without its small print, and on a narrow console without intervals."""
        room = self._console.width - _GUTTER * len(content.columns)
        for has_intervals in (True, False):
            cells = [[self._cell(entry, has_intervals) for entry in row] for row in content.rows]
            headings = list(map(self.text, content.columns))
            widths = _widths(headings, cells, room)
            if sum(widths) <= room:
                break
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
        for heading, width in zip(headings, widths, strict=True):
            table.add_column(heading, overflow="fold", max_width=width)
        for row in cells:
            table.add_row(*row)
        self._console.print(table)
        self.line("" if has_intervals else "The intervals are in report.html.", "dim")

    def grid(self, content: TextTable) -> None:
        """Print a table of short phrases, whose columns wrap alike."""
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
        for heading in content.columns:
            table.add_column(self.text(heading), overflow="fold")
        for row in content.rows:
            table.add_row(*(self.text(entry.text) for entry in row))
        if content.rows:
            self._console.print(table)
        self.line(content.caption)

    def _cell(self, entry: Entry, has_interval: bool) -> Text:
        interval = entry.interval.replace(" to ", "..") if has_interval else ""
        parts = [
            (entry.verdict or "", _COLOURS[entry.verdict]),
            (entry.text, ""),
            (f"({interval})" if interval else "", "dim"),
            (entry.alarm, "bold red"),
        ]
        return Text(" ").join(self.text(text, style) for text, style in parts if text)


def _widths(headings: Sequence[Text], rows: Sequence[Sequence[Text]], room: int) -> list[int]:
    """Return widths that split no word and, as far as there is room, keep cells on one line."""
    columns = [[cell.plain for cell in column] for column in zip(headings, *rows, strict=True)]
    longest = (max(map(cell_len, " ".join(column).split()), default=1) for column in columns)
    widths = [min(length, _LONGEST_WORD) for length in longest]
    for first_row in (1, 0):
        # The first column comes first, since it names the row; then whichever lacks least.
        wanted = [max(map(cell_len, column[first_row:]), default=0) for column in columns]
        for index in sorted(range(len(columns)), key=lambda at: at and wanted[at] - widths[at]):
            widths[index] += max(min(wanted[index] - widths[index], room - sum(widths)), 0)
    return widths


def _statement(screen: _Screen, statement: Statement) -> Text:
    style = "bold red" if statement.leak.level == "leak-found" else "bold"
    return screen.text(statement.heading, style) + screen.text(f" {statement.text}")


def _print_figures(screen: _Screen, report: AuditResult, arms: Arms) -> None:
    if len(arms) <= _ARMS_SIDE_BY_SIDE:
        for question in questions_asked(arms):
            screen.table(attacks_by_arm(arms, question))
            screen.line("", before=True)
    screen.table(_narrowed(arms_table(report, arms), report))
    if any(one.arm.verdict and not leak.verdict for one in arms for leak in one.leaks):
        screen.line("Observers whom the policy does not judge may learn more than this table says.")
    claims = [
        f"{one.label}: {'refuted: ' if one.arm.refutations else ''}"
        + in_own_words(held.caveat or f"{held}.", report.group_name)
        for one in arms
        if (held := one.arm.guarantee)
    ]
    if claims:
        screen.line("Guarantees", "bold", before=True)
        screen.items(map(screen.text, first_few(claims, 2)))


def _narrowed(arms: TextTable, report: AuditResult) -> TextTable:
    """Return the table with the swept keys named once, and without its column of guarantees."""
    swept = dict.fromkeys(key for arm in report.arms for key in arm.settings)
    rows = [list(row[:-1]) for row in arms.rows]
    if report.source == "recording" or not swept or not has_defenses(report):
        return replace(arms, columns=arms.columns[:-1], rows=rows)
    for row, arm in zip(rows, report.arms, strict=True):
        values = ", ".join(setting(arm.settings.get(key, MISSING)) for key in swept)
        row[0] = Entry(f"{defense_label(arm)} ({values})" if arm.settings else defense_label(arm))
    heading = f"{arms.columns[0]} ({', '.join(key.rpartition('.')[2] for key in swept)})"
    return replace(arms, columns=[heading, *arms.columns[1:-1]], rows=rows)

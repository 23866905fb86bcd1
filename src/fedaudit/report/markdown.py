"""A summary in Markdown, short enough for a pull request."""

from collections.abc import Iterable, Sequence

from fedaudit.questions.results import AuditResult
from fedaudit.report.comparison import Comparison
from fedaudit.report.digest.arm_tables import arms_table
from fedaudit.report.digest.grid import Entry, Grid
from fedaudit.report.digest.overview import PASS_MEANS, Statement, first_few, overview_of
from fedaudit.report.digest.standing import standings_of
from fedaudit.report.text import markdown_text

_ELSEWHERE = "in report.html"
_LINES_SHOWN = 4
_ROWS_UNFOLDED = 12
_ROWS_SHOWN = 100  # GitHub refuses a comment of more than 65,536 characters.


def summary_markdown(result: AuditResult) -> str:
    standings = standings_of(result)
    overview = overview_of(result, standings)
    blocks = [
        f"## fedaudit: {overview.title.lower()}",
        f"**{markdown_text(overview.headline)}** {markdown_text(overview.scope)}".rstrip(),
        bullets([*overview.alarms, *first_few(overview.reasons, _LINES_SHOWN, _ELSEWHERE)]),
    ]
    if overview.topics:
        blocks += ["### What leaks, and to whom", markdown_text(f"{overview.subject}.")]
    for topic in overview.topics:
        blocks += [f"**{markdown_text(topic.asks)}**", "\n".join(map(_statement, topic.statements))]
    if overview.advice:
        blocks += ["### Which defence", markdown_text(" ".join(overview.advice))]
    if overview.cautions:
        cautions = first_few(overview.cautions, _LINES_SHOWN, _ELSEWHERE)
        blocks += ["### Read with care", bullets(cautions)]
    blocks += [grid_markdown(arms_table(result, standings)), PASS_MEANS if result.policy else ""]
    return "\n\n".join(filter(None, blocks)) + "\n"


def comparison_markdown(comparison: Comparison) -> str:
    blocks = [
        "## fedaudit compare",
        f"**{comparison.headline}**",
        bullets(comparison.lines),
        grid_markdown(comparison.grid) if comparison.grown else "",
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {markdown_text(line)}" for line in lines)


def table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """From cells that are Markdown already."""
    return "\n".join(f"| {' | '.join(row)} |" for row in (columns, ["---"] * len(columns), *rows))


def grid_markdown(grid: Grid) -> str:
    rows = [[_cell(entry) for entry in row] for row in grid.rows[:_ROWS_SHOWN]]
    blocks = [table([markdown_text(column) for column in grid.columns], rows)]
    if left_out := len(grid.rows) - len(rows):
        blocks.append(f"And {left_out:,} more rows.")
    if grid.caption:
        blocks.append(markdown_text(grid.caption))
    if len(rows) > _ROWS_UNFOLDED:
        opening = f"<details><summary>{len(grid.rows):,} rows</summary>"
        blocks = [opening, *blocks, "</details>"]
    return "\n\n".join([f"### {markdown_text(grid.title)}", *blocks])


def _statement(statement: Statement) -> str:
    return f"- **{statement.heading}** {markdown_text(statement.text)}"


def _cell(entry: Entry) -> str:
    parts = [
        f"**{entry.verdict}**" if entry.verdict else "",
        markdown_text(entry.text),
        f"({entry.interval})" if entry.interval else "",
        f"**{entry.alarm}**" if entry.alarm else "",
    ]
    shown = " ".join(filter(None, parts))
    return "; ".join(filter(None, (shown, markdown_text(entry.note))))

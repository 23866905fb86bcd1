"""A summary in Markdown, short enough for a pull request."""

from collections.abc import Iterable, Sequence

from fedaudit.questions.results import AuditResult
from fedaudit.report.comparison import Comparison
from fedaudit.report.content.arms import deciding_arms, summarise_arms
from fedaudit.report.content.first_screen import first_screen_of
from fedaudit.report.content.officer import officer_table
from fedaudit.report.content.overview import overview_of
from fedaudit.report.content.statements import Statement
from fedaudit.report.content.tables import Entry, TextTable, arms_table
from fedaudit.report.escaping import markdown_text
from fedaudit.report.formatting import first_few

_ROWS_UNFOLDED = 12
_ROWS_SHOWN = 100  # GitHub refuses a comment of more than 65,536 characters.


def summary_markdown(result: AuditResult) -> str:
    """Return the text of `summary.md`."""
    arms = summarise_arms(result)
    overview = overview_of(result, arms)
    first = first_screen_of(result, arms, overview)
    blocks = [
        f"## fedaudit: {overview.title.lower()}",
        f"**{markdown_text(overview.headline)}** {markdown_text(overview.scope)}".rstrip(),
        _bullets([*overview.alarms, *first_few(overview.reasons)]),
        markdown_text(first.audited),
        _titled_table(first.table),
        markdown_text(first.proven.unbounded),
    ]
    if first.proven.table:
        blocks += [_titled_table(first.proven.table), _bullets(first.proven.assumptions)]
    if overview.topics:
        blocks += ["### What leaks, and to whom"]
    for topic in overview.topics:
        blocks += [f"**{markdown_text(topic.asks)}**", "\n".join(map(_statement, topic.statements))]
    blocks += ["### What to do next", markdown_text(" ".join(first.next_steps))]
    if overview.cautions:
        blocks += ["### Read with care", _bullets(first_few(overview.cautions))]
    blocks += [
        _titled_table(arms_table(result, arms)),
        _titled_table(officer_table(result, deciding_arms(arms))),
    ]
    blocks += [overview.worth if result.policy else ""]
    return "\n\n".join(filter(None, blocks)) + "\n"


def comparison_markdown(comparison: Comparison) -> str:
    blocks = [
        "## fedaudit compare",
        f"**{comparison.headline}**",
        _bullets(comparison.lines),
        _titled_table(comparison.table) if comparison.grown else "",
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {markdown_text(line)}" for line in lines)


def table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a table of cells that are Markdown already."""
    return "\n".join(f"| {' | '.join(row)} |" for row in (columns, ["---"] * len(columns), *rows))


def _titled_table(content: TextTable) -> str:
    rows = [[_cell(entry) for entry in row] for row in content.rows[:_ROWS_SHOWN]]
    blocks = [table([markdown_text(column) for column in content.columns], rows)]
    if left_out := len(content.rows) - len(rows):
        blocks.append(f"And {left_out:,} more rows.")
    if content.caption:
        blocks.append(markdown_text(content.caption))
    if len(rows) > _ROWS_UNFOLDED:
        opening = f"<details><summary>{len(content.rows):,} rows</summary>"
        blocks = [opening, *blocks, "</details>"]
    return "\n\n".join([f"### {markdown_text(content.title)}", *blocks])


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

"""Puts the sentences, tables and charts of a report into the page's templates."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache

import tomli_w
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from fedaudit.questions.question import Metric, Question
from fedaudit.questions.registry import NEVER_TESTED
from fedaudit.questions.results import AuditResult
from fedaudit.report import formatting
from fedaudit.report.content import attack_tables, tables
from fedaudit.report.content.arms import (
    ArmSummary,
    deciding_arms,
    questions_asked,
    summarise_arms,
)
from fedaudit.report.content.caveats import guarantees, untested
from fedaudit.report.content.first_screen import first_screen_of
from fedaudit.report.content.officer import officer_table
from fedaudit.report.content.overview import overview_of
from fedaudit.report.content.tables import TextTable
from fedaudit.report.content.tradeoff import at_equal_utility, tradeoffs, varied_keys
from fedaudit.report.escaping import printable
from fedaudit.support.exhibits import Picture, Table

_ARMS_UNFOLDED = 3


def report_html(result: AuditResult) -> str:
    """Return the report as one HTML page."""
    # Imported here, since Matplotlib takes most of a second to load.
    from fedaudit.report.page.canvas import drawing
    from fedaudit.report.page.charts import arm_charts, plot_chart, tradeoff_chart

    arms = summarise_arms(result)
    focus, questions, panels = deciding_arms(arms), questions_asked(arms), tradeoffs(result, arms)
    overview = overview_of(result, arms)
    with_broken = [one for one in arms if not all(each.held for each in one.arm.controls)]
    unfolded = focus if len(focus) <= _ARMS_UNFOLDED else focus[:1]
    breakdowns = {one.title: attack_tables.breakdown_table(result, arms, one) for one in questions}
    worst_off = _titled({one: [tables.worst_parts_table(result, arms, one)] for one in questions})
    by_epsilon = result.recommendation and result.recommendation.utility_by_epsilon
    with drawing() as canvas:
        search_chart = by_epsilon and plot_chart(canvas, by_epsilon)
        details = [_detail(result, one) | {"charts": arm_charts(canvas, one)} for one in arms]
        tradeoff_charts = {
            context: [(tradeoff_chart(canvas, panel, result.policy), panel) for panel in found]
            for context, found in panels.items()
        }
    return render(
        "report.html.jinja",
        result=result,
        overview=overview,
        first=first_screen_of(result, arms, overview),
        searched=result.recommendation and tables.exhibit_table(result.recommendation.trade_off),
        search_chart=search_chart,
        observers_table=tables.observers_table(result, focus),
        main_definitions=_definitions(question.main_metric for question in questions),
        other_definitions=_definitions(one for asked in questions for one in asked.metrics[1:]),
        arms_table=tables.arms_table(result, arms),
        tradeoffs=tradeoff_charts,
        at_equal_utility=at_equal_utility,
        varied_keys=varied_keys(panel for found in panels.values() for panel in found),
        sections=[(name, table) for name, table in breakdowns.items() if table]
        + [(table.title, table) for table in worst_off],
        guarantees=guarantees(arms, result.group_name),
        officer_table=officer_table(result, focus),
        checks_table=tables.checks_table(focus),
        checks_held={c.id for one in focus for c in one.arm.checks if c.outcome == "held"},
        controls=[control for one in arms for control in one.arm.controls],
        controls_table=tables.controls_table(result, [*dict.fromkeys([*unfolded, *with_broken])]),
        untested=untested(result, arms),
        details=details,
        open_arms=arms if len(arms) <= _ARMS_UNFOLDED else unfolded,
        spec_lines=tomli_w.dumps(formatting.without_nulls(result.provenance.spec)).split("\n"),
    )


def render(template: str, **values: object) -> str:
    return _environment().get_template(template).render(**values)


def _detail(result: AuditResult, one: ArmSummary) -> dict[str, object]:
    """Return the tables and pictures of one arm."""
    arm, questions = one.arm, questions_asked([one])
    wide = [attack_tables.attacks_table(result, arm, question) for question in questions]
    if len(result.arms) > 1:
        wide.insert(0, replace(tables.observers_table(result, [one]), title=""))
        wide.append(tables.controls_table(result, [one]))
    small = _titled({asked: attack_tables.parts_tables(arm, asked) for asked in questions})
    small += [tables.exhibit_table(each) for each in arm.exhibits if isinstance(each, Table)]
    return {
        "summary": one,
        "tables": [table for table in wide if table.rows],
        "small_tables": small,
        "pictures": [each for each in arm.exhibits if isinstance(each, Picture)],
    }


def _titled(found: Mapping[Question, Iterable[TextTable | None]]) -> list[TextTable]:
    """Return the tables, with the question in each title if they are of more than one."""
    pairs = [(question.name, table) for question, own in found.items() for table in own if table]
    if len({name for name, _ in pairs}) < 2:
        return [table for _, table in pairs]
    return [replace(table, title=f"{table.title} ({name})") for name, table in pairs]


def _definitions(metrics: Iterable[Metric]) -> str:
    return " ".join(filter(None, dict.fromkeys(metric.phrases.definition for metric in metrics)))


@cache
def _environment() -> Environment:
    def finalised(value: object) -> object:
        is_text = isinstance(value, str) and not isinstance(value, Markup)
        return printable(str(value)) if is_text else value

    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=finalised,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(NEVER_TESTED=NEVER_TESTED, words=formatting)
    environment.filters["sentence"] = formatting.sentence
    return environment

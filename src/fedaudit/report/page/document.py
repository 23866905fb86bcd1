"""Puts the digest and the charts into the page's templates."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from fedaudit.questions.results import AuditResult, Question
from fedaudit.report import words
from fedaudit.report.digest.arm_tables import (
    arms_table,
    observer_grid,
    questions_asked,
    worst_parts,
)
from fedaudit.report.digest.attack_tables import (
    attacks_table,
    controls_table,
    parts_table,
    repeats_table,
    unlearning_table,
)
from fedaudit.report.digest.grid import Grid, exhibit_grid
from fedaudit.report.digest.guarantees import promises
from fedaudit.report.digest.leaks import limit_of
from fedaudit.report.digest.overview import PASS_MEANS, overview_of
from fedaudit.report.digest.standing import Standing, in_focus, standings_of
from fedaudit.report.digest.tradeoff import Panel, at_equal_accuracy, tradeoffs, varied_keys
from fedaudit.report.digest.untested import NEVER_TESTED, untested
from fedaudit.report.figures import PERCENT, setting
from fedaudit.report.page.chart import WIDTH, Chart
from fedaudit.report.page.leak_charts import roc_chart, tradeoff_chart
from fedaudit.report.page.plots import plot_chart
from fedaudit.report.page.spec_text import spec_lines
from fedaudit.report.text import printable
from fedaudit.support.exhibits import Exhibit, Picture, Plot, Table

_ARMS_UNFOLDED = 3


@dataclass(frozen=True)
class _Detail:
    """All that is shown of one arm."""

    standing: Standing
    is_open: bool
    grids: list[Grid]
    charts: list[Chart]
    small_grids: list[Grid]
    pictures: list[Picture]


def report_html(result: AuditResult) -> str:
    standings = standings_of(result)
    focus = in_focus(standings)
    panels = tradeoffs(result, standings)
    with_broken = [one for one in standings if not all(each.held for each in one.arm.controls)]
    unfolded = focus if len(focus) <= _ARMS_UNFOLDED else focus[:1]
    is_brief = len(standings) <= _ARMS_UNFOLDED
    return (
        _environment()
        .get_template("report.html.jinja")
        .render(
            result=result,
            standings=standings,
            overview=overview_of(result, standings),
            observer_grid=observer_grid(result, focus),
            arms_table=arms_table(result, standings),
            tradeoffs={
                context: [_tradeoff(result, panel) for panel in found]
                for context, found in panels.items()
            },
            varied_keys=varied_keys(panel for found in panels.values() for panel in found),
            unlearning_table=unlearning_table(result, standings),
            worst_parts=worst_parts(result, standings),
            promises=promises(standings),
            controls=[control for one in standings for control in one.arm.controls],
            controls_table=controls_table(result, list(dict.fromkeys([*unfolded, *with_broken]))),
            untested=untested(result, standings),
            details=[
                _detail(result, one, is_open=is_brief or one in unfolded) for one in standings
            ],
            spec_lines=spec_lines(result.provenance.spec),
        )
    )


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_finalised,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        CHART_WIDTH=WIDTH,
        NEVER_TESTED=NEVER_TESTED,
        PASS_MEANS=PASS_MEANS,
        PERCENT=PERCENT,
        setting=setting,
        words=words,
    )
    environment.filters["sentence"] = words.sentence
    return environment


def _finalised(value: object) -> object:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _tradeoff(result: AuditResult, panel: Panel) -> tuple[Chart, Grid | None]:
    leaks = (
        point.standing.leak(panel.question, who)
        for point in panel.points
        for who in panel.observers
    )
    is_judged = any(leak and leak.verdict for leak in leaks)
    limit = limit_of(result.policy, words.MAIN_METRIC[panel.question]) if is_judged else None
    return tradeoff_chart(panel, limit), at_equal_accuracy(panel)


def _detail(result: AuditResult, one: Standing, *, is_open: bool) -> _Detail:
    arm, questions = one.arm, questions_asked([one])
    grids = [attacks_table(result, arm, question) for question in questions]
    if len(result.arms) > 1:
        grids = [replace(observer_grid(result, [one]), title=""), *grids]
        grids.append(controls_table(result, [one]))
    parts = [parts_table(arm, "client"), parts_table(arm, "class"), repeats_table(arm)]
    tables = [exhibit_grid(each) for each in arm.exhibits if isinstance(each, Table)]
    return _Detail(
        one,
        is_open,
        [grid for grid in grids if grid.rows],
        list(_charts(one, questions, arm.exhibits)),
        [*filter(None, parts), *tables],
        [each for each in arm.exhibits if isinstance(each, Picture)],
    )


def _charts(
    one: Standing, questions: Sequence[Question], exhibits: Sequence[Exhibit]
) -> Iterator[Chart]:
    yield from filter(None, (roc_chart(one.arm, question) for question in questions))
    yield from (plot_chart(each) for each in exhibits if isinstance(each, Plot))

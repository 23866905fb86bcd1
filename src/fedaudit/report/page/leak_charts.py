"""Charts of the attacks themselves: ROC curves, and accuracy against leakage."""

import numpy as np

from fedaudit.questions.question import Question
from fedaudit.questions.results import ArmResult, Finding, RocCurve
from fedaudit.report.content.leaks import Limits, attacks_of, limit_of, measure
from fedaudit.report.content.tradeoff import Panel, Point
from fedaudit.report.formatting import capitalised, style_of
from fedaudit.report.page.axes import linear_axis, log_axis, percent_text
from fedaudit.report.page.chart import Chart

_CURVES_SHOWN = 6
_CURVE_POINTS = 72
_LOWEST_RATE = 1e-4


def roc_chart(arm: ArmResult, question: Question) -> Chart | None:
    """On logarithmic axes, since the harm is done at low false positive rates."""

    def _strength(finding: Finding) -> float:
        found = measure(finding, None, question.main_metric)
        return found.value if found else 0

    drawn = [
        (finding, finding.roc)
        for finding in sorted(attacks_of(arm, question), key=_strength, reverse=True)
        if finding.roc and 1 < len(finding.roc.fpr) == len(finding.roc.tpr)
    ]
    if not drawn:
        return None
    leaders = {id(next(f for f, _ in drawn if f.observer == one.observer)) for one, _ in drawn}
    shown = sorted(drawn, key=lambda pair: id(pair[0]) not in leaders)[:_CURVES_SHOWN]
    best = max(attacks_of(arm, question), key=_strength)
    ends = [min(_resolution(*pair) for pair in shown), 1]
    chart = Chart(
        f"{question.title}: ROC curves",
        log_axis("Wrongly named (false positive rate)", ends, percent_text),
        log_axis("Identified (true positive rate)", ends, percent_text),
        "The further above the diagonal, which is guessing, the larger the leak."
        + (
            f" The strongest {len(shown)} of {len(drawn)} attacks."
            if len(shown) < len(drawn)
            else ""
        )
        + f" The strongest of all, {best.attack}, has no curve." * (best.roc is None),
        height=330,
    )
    chart.rule("chance", (chart.x.low, chart.y.low), (1, 1))
    has_targets = len({finding.target for finding, _ in drawn}) > 1
    for series, (finding, roc) in enumerate(shown):
        # A straight stretch of the curve bends on these axes, so it is sampled and not joined up.
        rates = np.geomspace(_resolution(finding, roc), 1, _CURVE_POINTS)
        found = np.interp(rates, roc.fpr, roc.tpr)
        points = list(zip(rates.tolist(), found.tolist(), strict=True))
        chart.line(series, points)
        for point in points[2 + 4 * series : -8 : 4 * _CURVES_SHOWN]:
            chart.marker(series, point)
        target = f", target {finding.target}" * has_targets
        chart.key(series, f"{finding.attack} ({finding.observer}{target})")
    return chart


def tradeoff_chart(panel: Panel, policy: Limits) -> Chart:
    metric, points = panel.question.main_metric, panel.points
    cells = (one.summary.leak(panel.question, who) for one in points for who in panel.observers)
    limit = limit_of(policy, metric) if any(leak and leak.verdict for leak in cells) else None
    chance = metric.chance or 0
    accuracies = [bound for point in points for bound in _accuracy_bounds(point)]
    leaks = [bound for point in points for bound in (point.leak.low, point.leak.high)]
    chart = Chart(
        panel.title,
        linear_axis(
            f"{capitalised(panel.utility.name)} (higher is better)", accuracies, percent_text
        ),
        linear_axis(
            f"Strongest attack, {metric.title}", [*leaks, chance, chance + 0.1, limit or chance]
        ),
    )
    floor = panel.wrecked_below
    is_shaded = floor is not None and any(point.utility < floor for point in points)
    if floor is not None and is_shaded:
        chart.box("wrecked", (chart.x.low, chart.y.low), (floor, chart.y.high))
    for series, curve in enumerate(panel.curves):
        is_line = panel.is_joined and len(curve.points) > 1
        if is_line:
            chart.line(series, [(point.utility, point.leak.value) for point in curve.points])
        for point in curve.points:
            _draw(chart, series, point)
        chart.key(series, curve.name, has_line=is_line)
    if is_shaded:
        for height in (1, 0.8, 0.6, 0.4):
            level = chart.y.low + height * (chart.y.high - chart.y.low)
            if chart.note((chart.x.low, level), "model wrecked", "warning"):
                break
    chart.rule("chance", (chart.x.low, chance), (chart.x.high, chance), "guessing")
    if limit is not None:
        chart.rule("limit", (chart.x.low, limit), (chart.x.high, limit), "limit")
    for point in points:
        chart.note((point.utility, point.leak.value), point.tag)
    return chart


def _draw(chart: Chart, series: int, point: Point) -> None:
    leak, (least, most) = point.leak, _accuracy_bounds(point)
    chart.whisker(series, (point.utility, leak.low), (point.utility, leak.high))
    chart.whisker(series, (least, leak.value), (most, leak.value))
    tip = (
        f"{point.summary.label}: {point.summary.utility.name} "
        f"{point.summary.utility.style.value(point.utility)}, "
        f"{leak.finding.attack} {style_of(leak.metric).whole(leak.estimate)}"
    )
    chart.marker(series, (point.utility, leak.value), tip, is_hollow=bool(point.summary.damage))


def _accuracy_bounds(point: Point) -> tuple[float, float]:
    low, high = point.summary.utility.estimate.low, point.summary.utility.estimate.high
    return (point.utility, point.utility) if low is None or high is None else (low, high)


def _resolution(finding: Finding, roc: RocCurve) -> float:
    """The lowest false positive rate that the sample can show."""
    finest = min((rate for rate in roc.fpr if rate > 0), default=1)
    return min(max(min(finest, 1 / (finding.non_members or 1)), _LOWEST_RATE), 0.1)

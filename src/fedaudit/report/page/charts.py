"""The page's charts: ROC curves, utility against leakage, and the plots among the exhibits."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedaudit.audit.measurements import Limits, attack_findings, limit_of, measure
from fedaudit.questions.question import Question
from fedaudit.questions.results import ArmResult, Finding, RocCurve
from fedaudit.report.content.arms import ArmSummary, questions_asked
from fedaudit.report.content.tradeoff import Panel, Point
from fedaudit.report.formatting import capitalised, number, observer_name, style_of
from fedaudit.report.page.canvas import (
    INK,
    RED,
    Axis,
    Canvas,
    Chart,
    colour,
    number_axis,
    shortened,
)
from fedaudit.support.arrays import Floats
from fedaudit.support.exhibits import Plot

_CURVES_SHOWN, _CURVE_POINTS, _LOWEST_RATE = 6, 72, 1e-4
_MARKERS_ON_A_LINE, _MOST_BARS, _BAR_HEIGHT = 8, 30, 17
_LARGEST = 1e100  # A diverged loss may be so large that differences of it overflow.
_STAR = "★"


def arm_charts(canvas: Canvas, one: ArmSummary) -> list[Chart]:
    curves = (roc_chart(canvas, one.arm, question) for question in questions_asked([one]))
    plots = (plot_chart(canvas, each) for each in one.arm.exhibits if isinstance(each, Plot))
    return [*filter(None, curves), *plots]


def roc_chart(canvas: Canvas, arm: ArmResult, question: Question) -> Chart | None:
    """Draw the ROC curves on logarithmic axes, as the harm is done at low false positive rates."""

    def strength(finding: Finding) -> float:
        return found.value if (found := measure(finding, None, question.main_metric)) else 0

    attacks = sorted(attack_findings(arm, question), key=strength, reverse=True)
    curves = [
        (one, roc) for one in attacks if (roc := one.roc) and 1 < len(roc.fpr) == len(roc.tpr)
    ]
    if not curves:
        return None
    best_of = {finding.observer: finding for finding, _ in reversed(curves)}
    shown = sorted(curves, key=lambda pair: best_of[pair[0].observer] is not pair[0])[
        :_CURVES_SHOWN
    ]
    ends = [min(_resolution(*pair) for pair in shown), 1]
    x, y = (
        number_axis(label, ends, is_log=True, is_percentage=True)
        for label in ("Wrongly named (false positive rate)", "Identified (true positive rate)")
    )
    canvas.start(x, y, height=330)
    canvas.rule([x.low, 1], [y.low, 1], "", is_limit=False)
    has_targets = len({finding.target for finding, _ in curves}) > 1
    for series, (finding, roc) in enumerate(shown):
        # A straight stretch of the curve bends on these axes, so it is sampled and not joined up.
        fpr = np.geomspace(_resolution(finding, roc), 1, _CURVE_POINTS)
        tpr = np.interp(fpr, roc.fpr, roc.tpr).clip(y.low, 1)
        marked = slice(2 + 4 * series, -8, 4 * _CURVES_SHOWN)
        canvas.line(series, fpr, tpr)
        canvas.markers(series, fpr[marked], tpr[marked])
        target = f", target {finding.target}" if has_targets else ""
        canvas.legend(series, f"{finding.attack} ({finding.observer}{target})")
    caption = "The further above the diagonal, which is guessing, the larger the leak."
    if len(shown) < len(curves):
        caption += f" The strongest {len(shown)} of {len(curves)} attacks."
    if not attacks[0].roc:
        caption += f" The strongest of all, {attacks[0].attack}, has no curve."
    bounded = [c for c in arm.cells if c.question == question.name and c.bounded_by is not None]
    if bounded and (proven := arm.guarantees[bounded[-1].bounded_by or 0].roc_at_most):
        rates = np.geomspace(x.low, 1, _CURVE_POINTS)
        highest = np.interp(rates, *np.transpose(proven)).clip(y.low, 1)
        canvas.rule(rates.tolist(), highest.tolist(), "proven bound", is_limit=True)
        whom = observer_name(bounded[-1].observer)
        caption += f" No attack by {whom} can pass the red line, but for the luck of a sample."
    return canvas.finish(f"{question.title}: ROC curves", caption)


def _resolution(finding: Finding, roc: RocCurve) -> float:
    """Return the lowest false positive rate that the sample can show."""
    finest = min((rate for rate in roc.fpr if rate > 0), default=1)
    return min(max(min(finest, 1 / (finding.non_members or 1)), _LOWEST_RATE), 0.1)


def tradeoff_chart(canvas: Canvas, panel: Panel, policy: Limits) -> Chart:
    metric, points, utility = panel.question.main_metric, panel.points, panel.utility
    leaks = (one.summary.leak(panel.question, who) for one in points for who in panel.observers)
    limit = limit_of(policy, metric) if any(leak and leak.verdict for leak in leaks) else None
    levels = {"guessing": metric.chance, "limit": limit}
    heights = [bound for point in points for bound in (point.leak.low, point.leak.high)]
    heights += [(metric.chance or 0) + 0.1, *(at for at in levels.values() if at is not None)]
    x = number_axis(
        f"{capitalised(utility.name)} (higher is better)",
        (bound for point in points for bound in _utility_bounds(point)),
        is_percentage=utility.style.suffix == "%",
    )
    y = number_axis(
        f"Strongest attack, {metric.title}", heights, is_percentage=metric.is_percentage
    )
    canvas.start(x, y)
    for series, curve in enumerate(panel.curves):
        _curve(canvas, series, curve.points, is_line := panel.is_joined and len(curve.points) > 1)
        canvas.legend(series, curve.name, has_line=is_line)
    floor = panel.wrecked_below
    if floor is not None and any(point.utility < floor for point in points):
        canvas.axes.axvspan(x.low, min(floor, x.high), color=RED, alpha=0.08, linewidth=0)
        canvas.note(((x.low, at) for at in np.linspace(y.high, y.low, 6)), "model wrecked", RED)
    for text, level in levels.items():
        if level is not None:
            canvas.rule([x.low, x.high], [level, level], text, is_limit=text == "limit")
    for point in points:
        canvas.note([(point.utility, point.leak.value)], point.tag)
    return canvas.finish(panel.title)


def _curve(canvas: Canvas, series: int, points: Sequence[Point], is_line: bool) -> None:
    xs, ys = np.array([(one.utility, one.leak.value) for one in points]).T
    lows, highs = np.array([(one.leak.low, one.leak.high) for one in points]).T
    lefts, rights = np.array([_utility_bounds(one) for one in points]).T
    canvas.axes.vlines(xs, lows, highs, colour(series), alpha=0.55, linewidth=1)
    canvas.axes.hlines(ys, lefts, rights, colour(series), alpha=0.55, linewidth=1)
    if is_line:
        canvas.line(series, xs, ys)
    for one in points:
        utility, leak = one.summary.utility, one.leak
        tip = (
            f"{one.summary.label}: {utility.name} {utility.style.value(one.utility)}, "
            f"{leak.finding.attack} {style_of(leak.metric).whole(leak.estimate)}"
        )
        canvas.markers(series, one.utility, leak.value, [tip], is_hollow=bool(one.summary.damage))


def _utility_bounds(point: Point) -> tuple[float, float]:
    low, high = point.summary.utility.estimate.low, point.summary.utility.estimate.high
    return (point.utility, point.utility) if low is None or high is None else (low, high)


def plot_chart(canvas: Canvas, plot: Plot) -> Chart:
    # For each series, a row each of values, lower bounds and upper bounds.
    values = [
        np.array([_floats(row, len(one.x), plot.log_y) for row in (one.y, one.low, one.high)])
        for one in plot.series
    ]
    shown = [value for rows in values for value in rows[np.isfinite(rows)]]
    if plot.kind == "bars" and not plot.log_y:
        shown.append(0)
    axis = number_axis(plot.y_label, shown, is_log=plot.log_y)
    notes = (_bars if plot.kind == "bars" else _lines)(canvas, plot, values, axis)
    for series, one in enumerate(plot.series if len(plot.series) > 1 else ()):
        canvas.legend(series, one.name, has_line=plot.kind == "lines")
    return canvas.finish(plot.title, " ".join([plot.caption, *notes]).strip())


def _floats(values: Sequence[float | None] | None, length: int, is_log: bool) -> Floats:
    """Return the values as an array, with NaN wherever there is nothing to draw."""
    padded = np.array([*(values or ()), *[None] * length][:length], dtype=float)
    if is_log:
        return np.where(padded > 0, padded, np.nan).clip(1 / _LARGEST, _LARGEST)
    return padded.clip(-_LARGEST, _LARGEST)


def _name(place: float | str) -> str:
    return place if isinstance(place, str) else f"{place:,g}"


def _lines(canvas: Canvas, plot: Plot, values: Sequence[Floats], y: Axis) -> list[str]:
    places: list[float | str] = list(dict.fromkeys(at for one in plot.series for at in one.x))
    numbers = [place for place in places if not isinstance(place, str)]
    if len(numbers) == len(places):
        spots = _floats(numbers, len(numbers), plot.log_x)
        x = number_axis(plot.x_label, spots[np.isfinite(spots)], is_log=plot.log_x)
    else:
        spots = np.arange(len(places), dtype=float)
        named = range(0, len(places), -(-len(places) // 6))
        ticks: dict[float, str] = {at: shortened(_name(places[at]), 9) for at in named}
        x = Axis(plot.x_label, ticks, -0.5, len(places) - 0.5)
    canvas.start(x, y)
    spot_of = dict(zip(places, spots, strict=True))
    for series, (one, (ys, lows, highs)) in enumerate(zip(plot.series, values, strict=True)):
        xs, indices = np.array([spot_of[place] for place in one.x]), np.arange(len(one.x))
        is_shown = np.isfinite(xs + ys)
        padded = np.pad(is_shown, 1)
        is_alone, is_starred = ~padded[:-2] & ~padded[2:], np.isin(indices, one.marked)
        if one.low and one.high:
            canvas.axes.fill_between(xs, lows, highs, color=colour(series), alpha=0.13, linewidth=0)
            canvas.axes.vlines(xs[is_alone], lows[is_alone], highs[is_alone], colour(series), lw=1)
        canvas.line(series, xs, ys)
        every = len(xs) // (_MARKERS_ON_A_LINE + 1) + 1
        marked = indices[is_shown & (is_alone | is_starred | (indices % every == series % every))]
        tips = [f"{_name(one.x[at])}: {number(ys[at])}" for at in marked]
        canvas.markers(series, xs[marked], ys[marked], tips)
        for at in indices[is_shown & is_starred]:
            canvas.note([(xs[at], ys[at])], _STAR)
    return []


def _bars(canvas: Canvas, plot: Plot, values: Sequence[Floats], x: Axis) -> list[str]:
    """Draw horizontal bars, which leave room for names, and return notes for the caption."""
    bars: list[tuple[Any, bool, float]] = [
        (place, at in one.marked, np.nan_to_num(rows[0, at]))
        for one, rows in zip(plot.series, values, strict=True)
        for at, place in enumerate(one.x)
    ]
    every = list(dict.fromkeys(place for place, _, _ in bars))
    ranked = dict.fromkeys(bar[0] for bar in sorted(bars, key=lambda bar: (not bar[1], -bar[2])))
    kept, starred = set(list(ranked)[:_MOST_BARS]), {place for place, star, _ in bars if star}
    row_of = {place: row for row, place in enumerate(at for at in reversed(every) if at in kept)}
    names: dict[float, str] = {
        row: (f"{_STAR} " if place in starred else "") + shortened(_name(place), 20)
        for place, row in row_of.items()
    }
    count, row_height = len(values), _BAR_HEIGHT * max(1, 0.6 * len(values))
    y = Axis(plot.x_label, names, -0.5, max(len(names), 1) - 0.5)
    canvas.start(x, y, height=60 + max(len(names), 3) * row_height)
    for series, (one, rows) in enumerate(zip(plot.series, values, strict=True)):
        if shown := [i for i, at in enumerate(one.x) if at in kept and np.isfinite(rows[0, i])]:
            ends, lows, highs = rows[:, shown]
            ys = np.array([row_of[one.x[at]] + 0.4 - 0.8 * (series + 0.5) / count for at in shown])
            tips = [f"{_name(one.x[at])}: {number(rows[0, at])}" for at in shown]
            opacity = [1 if at in one.marked else 0.3 for at in shown]
            # Thick lines, since they are one artist and `barh` makes one for each bar.
            drawn = canvas.axes.hlines(ys, max(x.low, 0), ends, colour(series), alpha=opacity)
            drawn.set_linewidth(0.72 * row_height / count)
            canvas.tag(drawn, "bars", tips)
            canvas.axes.hlines(ys, lows, highs, INK, linewidth=1)
            if count > 1:
                canvas.markers(series, ends, ys, tips)
    notes = [f"The mark is {_STAR}."] if starred else []
    if len(kept) < len(every):
        notes.append(f"The highest {len(kept)} of {len(every):,} are shown.")
    return notes

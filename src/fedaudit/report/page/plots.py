"""Charts of the plots that arrive as exhibits, such as learning curves."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from fedaudit.report.formatting import number, setting
from fedaudit.report.page.axes import Axis, linear_axis, log_axis, named_axis, tick_text
from fedaudit.report.page.chart import Chart, shortened
from fedaudit.support.exhibits import Plot, Series

_MARKERS_ON_A_LINE = 8
_MOST_POINTS = 400
_MOST_BARS = 30
_BAR_HEIGHT = 17
_STAR = "★"


@dataclass(frozen=True)
class _Datum:
    x: float | str
    y: float | None
    low: float | None
    high: float | None
    is_marked: bool


def plot_chart(plot: Plot) -> Chart:
    data = [_data(series) for series in plot.series]
    return _bars(plot, data) if plot.kind == "bars" else _lines(plot, data)


def _data(series: Series) -> list[_Datum]:
    def at(values: Sequence[float | None] | None, position: int) -> float | None:
        return values[position] if values and position < len(values) else None

    xs: Sequence[float | str] = series.x
    return [
        _Datum(x, at(series.y, i), at(series.low, i), at(series.high, i), i in series.marked)
        for i, x in enumerate(xs)
    ]


def _value_axis(plot: Plot, data: Sequence[Sequence[_Datum]], *also: float) -> Axis:
    figures = (figure for each in data for one in each for figure in (one.y, one.low, one.high))
    values = [*also, *(figure for figure in figures if figure is not None)]
    return (log_axis if plot.log_y else linear_axis)(plot.y_label, values)


def _lines(plot: Plot, data: Sequence[Sequence[_Datum]]) -> Chart:
    places = list(dict.fromkeys(one.x for each in data for one in each))
    if any(isinstance(place, str) for place in places):
        across = named_axis(plot.x_label, [shortened(setting(x), 9) for x in places], 6)
        position = {place: float(index) for index, place in enumerate(places)}
    else:
        position = {place: float(place) for place in places}
        across = (log_axis if plot.log_x else linear_axis)(plot.x_label, position.values())
    chart = Chart(plot.title, across, _value_axis(plot, data), plot.caption)
    for series, each in enumerate(data):
        kept = [*each[: -1 : len(each) // _MOST_POINTS + 1], *each[-1:]]
        runs = groupby(
            kept, lambda one: across.can_show(position[one.x]) and chart.y.can_show(one.y)
        )
        for is_shown, run in runs:
            if is_shown:
                _run(chart, series, [(position[one.x], one) for one in run])
        if len(data) > 1:
            chart.key(series, plot.series[series].name)
    return chart


def _run(chart: Chart, series: int, run: Sequence[tuple[float, _Datum]]) -> None:
    """An unbroken stretch of a line."""
    lower = [(x, one.low) for x, one in run if one.low is not None and one.high is not None]
    upper = [(x, one.high) for x, one in run if one.low is not None and one.high is not None]
    if len(lower) == 1:
        chart.whisker(series, lower[0], upper[0])
    chart.band(series, lower, upper)
    chart.line(series, [(x, one.y or 0) for x, one in run])
    every = len(run) // (_MARKERS_ON_A_LINE + 1) + 1
    for index, (x, one) in enumerate(run):
        if one.is_marked or index % every == series % every:
            chart.marker(series, (x, one.y or 0), f"{_name(one.x)}: {number(one.y or 0)}")
        if one.is_marked:
            chart.note((x, one.y or 0), _STAR)


def _bars(plot: Plot, data: Sequence[Sequence[_Datum]]) -> Chart:
    """On their sides, since that leaves room for names."""
    ranked = sorted(
        (one for each in data for one in each), key=lambda one: (not one.is_marked, -(one.y or 0))
    )
    every = list(dict.fromkeys(one.x for each in data for one in each))
    kept = set(list(dict.fromkeys(one.x for one in ranked))[:_MOST_BARS])
    marked = {one.x for one in ranked if one.is_marked}
    places = [place for place in reversed(every) if place in kept]
    names = [f"{_STAR} " * (place in marked) + shortened(_name(place), 20) for place in places]
    caption = [plot.caption, f"The mark is {_STAR}." * bool(marked)]
    caption += [f"The highest {len(kept)} of {len(every):,} are shown."] * (len(kept) < len(every))
    chart = Chart(
        plot.title,
        _value_axis(plot, data, 0),
        named_axis(plot.x_label, names, _MOST_BARS),
        " ".join(filter(None, caption)),
        height=60 + max(len(places), 3) * _BAR_HEIGHT * max(1, 0.6 * len(data)),
        left=34 + 7 * max(map(len, names), default=1),
    )
    for series, each in enumerate(data):
        offset = 0.4 - 0.8 * (series + 0.5) / len(data)
        for one in each:
            if one.x in kept and chart.x.can_show(one.y):
                _bar(chart, series, len(data), places.index(one.x) + offset, one)
        if len(data) > 1:
            chart.key(series, plot.series[series].name, has_line=False)
    return chart


def _bar(chart: Chart, series: int, siblings: int, middle: float, one: _Datum) -> None:
    value, half = one.y or 0, 0.36 / siblings
    tip = f"{_name(one.x)}: {number(value)}"
    chart.bar(series, (0, middle - half), (value, middle + half), tip, is_marked=one.is_marked)
    if one.low is not None and one.high is not None:
        chart.rule("error", (one.low, middle), (one.high, middle))
    if siblings > 1:
        chart.marker(series, (value, middle), tip)


def _name(place: float | str) -> str:
    return place if isinstance(place, str) else tick_text(place)

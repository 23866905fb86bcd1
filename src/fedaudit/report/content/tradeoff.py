"""Utility against the strongest attack: a curve for each defence, compared at equal utility."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from pydantic import JsonValue

from fedaudit.audit.measurements import Measurement
from fedaudit.federation.guarantee import OBSERVERS, Observer
from fedaudit.questions.question import Question
from fedaudit.questions.results import ArmResult, AuditResult
from fedaudit.report.content.arms import (
    UNDEFENDED,
    Arms,
    ArmSummary,
    Utility,
    context_of,
    defense_label,
    questions_asked,
    settings_label,
)
from fedaudit.report.content.tables import Entry, TextTable, estimate_entry
from fedaudit.report.formatting import joined, observer_name, setting, style_of
from fedaudit.support.estimate import Estimate


@dataclass(frozen=True)
class Point:
    summary: ArmSummary
    utility: float
    leak: Measurement
    tag: str
    """The figures that set it apart on its curve, such as the noise."""


@dataclass(frozen=True)
class Curve:
    name: str
    points: list[Point]


@dataclass(frozen=True)
class Panel:
    question: Question
    observers: tuple[Observer, ...]
    curves: list[Curve]
    is_joined: bool
    """Whether the points of a curve differ only in the defence's strength."""

    @property
    def title(self) -> str:
        return f"{self.question.title}, against {joined(map(observer_name, self.observers))}"

    @property
    def utility(self) -> Utility:
        return self.curves[0].points[0].summary.utility

    @property
    def points(self) -> list[Point]:
        return [point for curve in self.curves for point in curve.points]

    @property
    def wrecked_below(self) -> float | None:
        """The utility beyond which every defence here counts as wrecking the model."""
        floors = (point.summary.wrecked_below for point in self.points)
        worst = min if self.utility.sign > 0 else max
        return worst((floor for floor in floors if floor is not None), default=None)


def tradeoffs(result: AuditResult, arms: Arms) -> dict[str, list[Panel]]:
    """Return the panels for each setting of the federation, or for all if there are no curves."""
    if result.source == "recording" or all(one.arm.defense == UNDEFENDED for one in arms):
        return {}
    contexts = _grouped(arms, lambda one: settings_label(context_of(one.arm)))
    is_joined = any(len(_families(alike)) < len(alike) for alike in contexts.values())
    groups = contexts if is_joined else {"": list(arms)}
    panels = {context: _panels(alike, is_joined) for context, alike in groups.items()}
    return {context: found for context, found in panels.items() if found}


def at_equal_utility(panel: Panel) -> TextTable | None:
    """Read each curve off at utilities that two or more of them reach with a usable model."""
    curves = [curve for curve in panel.curves if len(curve.points) > 1]
    if not panel.is_joined or len(curves) < 2:
        return None
    sign, floor = panel.utility.sign, panel.wrecked_below
    spans = [[sign * point.utility for point in curve.points] for curve in curves]
    low = max(sorted(map(min, spans))[1], -math.inf if floor is None else sign * floor)
    high = sorted(map(max, spans))[-2]
    levels = dict.fromkeys(sign * round(low + at * (high - low), 3) for at in (0.97, 0.85, 0.6))
    usable = [
        level
        for level in levels
        if low <= high and sum(leak_at(curve, level) is not None for curve in curves) > 1
    ]
    if not usable:
        return None
    metric = panel.question.main_metric
    rows = [
        [
            Entry(curve.name),
            *(estimate_entry(leak_at(curve, at), style_of(metric)) for at in usable),
        ]
        for curve in curves
    ]
    return TextTable(
        f"{metric.title} at equal {panel.utility.name}",
        ["Defence", *(f"At {panel.utility.style.value(level)}" for level in usable)],
        rows,
        "Read off the lines between the points, and so not measured.",
    )


def leak_at(curve: Curve, utility: float) -> Estimate | None:
    """Return a curve's leak at this utility: the largest, if it passes there more than once."""
    crossings = [
        _between(one.leak, other.leak, (utility - one.utility) / (other.utility - one.utility))
        for one, other in pairwise(curve.points)
        if one.utility != other.utility
        and min(one.utility, other.utility) <= utility <= max(one.utility, other.utility)
    ]
    return max(crossings, key=lambda crossing: crossing.value or 0, default=None)


def _between(one: Measurement, other: Measurement, share: float) -> Estimate:
    pairs = ((one.value, other.value), (one.low, other.low), (one.high, other.high))
    value, low, high = (start + share * (end - start) for start, end in pairs)
    return Estimate(value, low, high)


def _panels(arms: Arms, is_joined: bool) -> list[Panel]:
    families = _families(arms)
    panels: list[Panel] = []
    for question in questions_asked(arms):
        for observer in OBSERVERS:
            curves = [
                Curve(_name(family, families), points)
                for family in families
                if (points := _points(family, question, observer, is_joined))
            ]
            if panels and panels[-1].curves == curves:
                panels[-1] = replace(panels[-1], observers=(*panels[-1].observers, observer))
            elif curves:
                panels.append(Panel(question, (observer,), curves, is_joined))
    return panels


def _points(family: Arms, question: Question, observer: Observer, is_joined: bool) -> list[Point]:
    numbers = {one: _keys(one.arm, numeric=True) for one in family}
    varied = _varied(list(numbers.values()))
    points = []
    for one in sorted(family, key=lambda one: [_rank(numbers[one].get(key)) for key in varied]):
        leak, utility = one.leak(question, observer), one.utility.estimate.value
        if leak and leak.main and utility is not None:
            tag = ", ".join(setting(numbers[one][key]) for key in varied if key in numbers[one])
            points.append(Point(one, utility, leak.main, tag if is_joined else ""))
    return points


def varied_keys(panels: Iterable[Panel]) -> list[str]:
    """Return the keys whose values label the points."""
    curves = (curve for panel in panels if panel.is_joined for curve in panel.curves)
    varied = (
        key.rpartition(".")[2]
        for curve in curves
        for key in _varied([_keys(point.summary.arm, numeric=True) for point in curve.points])
    )
    return list(dict.fromkeys(varied))


def _families(arms: Arms) -> list[list[ArmSummary]]:
    """Group the arms whose defences differ in numbers alone, and so lie on one curve."""
    return list(_grouped(arms, lambda one: setting(_keys(one.arm, numeric=False))).values())


def _name(family: Arms, families: Sequence[Arms]) -> str:
    def plain_name(arms: Arms) -> str:
        labels = {defense_label(one.arm) for one in arms}
        names = (setting(layer.get("name")) for layer in arms[0].arm.defense_settings)
        return labels.pop() if len(labels) == 1 else "+".join(names)

    name = plain_name(family)
    same_name = [_keys(arms[0].arm, numeric=False) for arms in families if plain_name(arms) == name]
    own = _keys(family[0].arm, numeric=False)
    apart = settings_label({key: own[key] for key in _varied(same_name) if key in own})
    return f"{name} ({apart})" if apart else name


def _keys(arm: ArmResult, *, numeric: bool) -> dict[str, JsonValue]:
    layers = arm.defense_settings or [{"name": arm.defense}]
    return {
        f"{position}.{key}": value
        for position, layer in enumerate(layers)
        for key, value in layer.items()
        if value is not None and key != "label" and (type(value) in (int, float)) == numeric
    }


def _varied(tables: Sequence[dict[str, JsonValue]]) -> list[str]:
    keys = dict.fromkeys(key for table in tables for key in table)
    return [key for key in keys if any(table.get(key) != tables[0].get(key) for table in tables)]


def _rank(value: JsonValue) -> float:
    return value if isinstance(value, int | float) else 0


def _grouped(arms: Arms, key: Callable[[ArmSummary], str]) -> dict[str, list[ArmSummary]]:
    groups: dict[str, list[ArmSummary]] = {}
    for one in arms:
        groups.setdefault(key(one), []).append(one)
    return groups

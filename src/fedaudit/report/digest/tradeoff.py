"""Accuracy against the strongest attack: a curve for each defence, compared at equal accuracy."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TypeVar

from pydantic import JsonValue

from fedaudit.federation.guarantee import Observer
from fedaudit.questions.results import ArmResult, AuditResult, Question
from fedaudit.report.digest.arm_tables import observers_of, questions_asked
from fedaudit.report.digest.grid import Entry, Grid, figure_entry
from fedaudit.report.digest.leaks import Reading
from fedaudit.report.digest.standing import (
    UNDEFENDED,
    Standing,
    context_of,
    defense_label,
    settings_label,
)
from fedaudit.report.figures import PERCENT, setting
from fedaudit.report.words import MAIN_METRIC, METRICS, OBSERVER_NAMES, joined
from fedaudit.support.estimate import Estimate

Item = TypeVar("Item")


@dataclass(frozen=True)
class Point:
    standing: Standing
    accuracy: float
    leak: Reading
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
        who = joined(OBSERVER_NAMES[observer] for observer in self.observers)
        return f"{self.question.capitalize()}, against {who}"

    @property
    def points(self) -> list[Point]:
        return [point for curve in self.curves for point in curve.points]

    @property
    def wrecked_below(self) -> float | None:
        """The accuracy under which every defence here counts as wrecking the model."""
        floors = (point.standing.wrecked_below for point in self.points)
        return min((floor for floor in floors if floor is not None), default=None)


def tradeoffs(result: AuditResult, standings: Sequence[Standing]) -> dict[str, list[Panel]]:
    """The panels for each setting of the federation, or for all at once if there are no curves."""
    if result.source == "recording" or all(one.arm.defense == UNDEFENDED for one in standings):
        return {}
    contexts = _grouped(standings, lambda one: settings_label(context_of(one.arm)))
    is_joined = any(len(_families(arms)) < len(arms) for arms in contexts)
    panels = {
        settings_label(context_of(arms[0].arm)) if is_joined else "": _panels(arms, is_joined)
        for arms in (contexts if is_joined else [list(standings)])
    }
    return {context: found for context, found in panels.items() if found}


def at_equal_accuracy(panel: Panel) -> Grid | None:
    """Each curve read off at accuracies that at least two of them reach with a usable model."""
    curves = [curve for curve in panel.curves if len(curve.points) > 1]
    if not panel.is_joined or len(curves) < 2:
        return None
    spans = [[point.accuracy for point in curve.points] for curve in curves]
    low = max(sorted(map(min, spans))[1], panel.wrecked_below or 0)
    high = sorted(map(max, spans))[-2]
    levels = dict.fromkeys(round(low + share * (high - low), 3) for share in (0.97, 0.85, 0.6))
    usable = [
        level
        for level in levels
        if low <= high and sum(leak_at(curve, level) is not None for curve in curves) > 1
    ]
    if not usable:
        return None
    metric = METRICS[MAIN_METRIC[panel.question]]
    rows = [
        [Entry(curve.name), *(figure_entry(leak_at(curve, at), metric.style) for at in usable)]
        for curve in curves
    ]
    return Grid(
        f"{metric.title} at equal accuracy",
        ["Defence", *(f"At {PERCENT.value(level)}" for level in usable)],
        rows,
        "Read off the lines between the points, and so not measured.",
    )


def leak_at(curve: Curve, accuracy: float) -> Estimate | None:
    """Where a curve passes this accuracy more than once, the largest of its leaks there."""
    crossings = [
        _between(one.leak, other.leak, (accuracy - one.accuracy) / (other.accuracy - one.accuracy))
        for one, other in pairwise(curve.points)
        if one.accuracy != other.accuracy
        and min(one.accuracy, other.accuracy) <= accuracy <= max(one.accuracy, other.accuracy)
    ]
    return max(crossings, key=lambda crossing: crossing.value or 0, default=None)


def _between(one: Reading, other: Reading, share: float) -> Estimate:
    def blend(start: float, end: float) -> float:
        return start + share * (end - start)

    return Estimate(
        blend(one.value, other.value), blend(one.low, other.low), blend(one.high, other.high)
    )


def _panels(standings: Sequence[Standing], is_joined: bool) -> list[Panel]:
    families = _families(standings)
    panels: list[Panel] = []
    for question in questions_asked(standings):
        for observer in observers_of(standings, question):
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


def _points(
    family: Sequence[Standing], question: Question, observer: Observer, is_joined: bool
) -> list[Point]:
    numbers = {one: _keys(one.arm, numeric=True) for one in family}
    varied = _varied(list(numbers.values()))
    points = []
    for one in sorted(family, key=lambda one: [_rank(numbers[one].get(key)) for key in varied]):
        leak, accuracy = one.leak(question, observer), one.arm.accuracy.value
        if leak and leak.main and accuracy is not None:
            tag = ", ".join(setting(numbers[one][key]) for key in varied if key in numbers[one])
            points.append(Point(one, accuracy, leak.main, tag if is_joined else ""))
    return points


def varied_keys(panels: Iterable[Panel]) -> list[str]:
    """The keys whose values label the points."""
    curves = (curve for panel in panels if panel.is_joined for curve in panel.curves)
    varied = (
        key.rpartition(".")[2]
        for curve in curves
        for key in _varied([_keys(point.standing.arm, numeric=True) for point in curve.points])
    )
    return list(dict.fromkeys(varied))


def _families(standings: Iterable[Standing]) -> list[list[Standing]]:
    """Arms are on one curve if their defences differ in numbers alone."""
    return _grouped(standings, lambda one: setting(_keys(one.arm, numeric=False)))


def _name(family: Sequence[Standing], families: Sequence[Sequence[Standing]]) -> str:
    def plain_name(arms: Sequence[Standing]) -> str:
        labels = {defense_label(one.arm) for one in arms}
        stack = (setting(layer.get("name")) for layer in arms[0].arm.defense_settings)
        return labels.pop() if len(labels) == 1 else "+".join(stack)

    name = plain_name(family)
    namesakes = [_keys(arms[0].arm, numeric=False) for arms in families if plain_name(arms) == name]
    own = _keys(family[0].arm, numeric=False)
    apart = settings_label({key: own[key] for key in _varied(namesakes) if key in own})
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


def _grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups: dict[Hashable, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())

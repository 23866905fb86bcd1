"""Pass, fail or inconclusive. A pass means only that these attacks failed."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from fedaudit.federation.guarantee import OBSERVERS, Observer
from fedaudit.questions.game import GatedMetric, Judgement
from fedaudit.questions.policy import Policy
from fedaudit.questions.question import Metric
from fedaudit.questions.registry import QUESTIONS
from fedaudit.questions.results import Cell, Verdict
from fedaudit.support.estimate import Estimate, corrected, growth_to_settle

CONFIDENCE = 0.95
_MOST_REASONS = 4
_HOPELESS_GROWTH = 1000


@dataclass(frozen=True)
class Decision:
    verdict: Verdict | None
    reasons: list[str]
    cells: list[Cell]


def worst(verdicts: Iterable[Verdict | None]) -> Verdict | None:
    order: list[Verdict | None] = [None, "pass", "inconclusive", "fail"]
    return max(verdicts, key=order.index, default=None)


def decide(
    judgement: Judgement,
    policy: Policy | None,
    asked: Sequence[tuple[str, Observer]],
    siblings: int = 1,
) -> Decision:
    """The verdict on one arm. `siblings` counts the arms of which any one can fail the audit."""
    judged = [cell for cell in asked if policy and policy.judges(*cell)]
    limits = {question: policy.limits(question) for question, _ in judged if policy}
    gated = [
        figure
        for figure in judgement.gated
        if any(_counts_for(figure.question, figure.observer, cell) for cell in judged)
        and figure.metric in limits[figure.question]
    ]
    strict = corrected(CONFIDENCE, len(gated) * siblings)
    readings = [
        _Reading(figure, limits[figure.question][figure.metric], strict) for figure in gated
    ]
    verdicts, obstacles = {}, []
    for cell in judged:
        own = [r for r in readings if _counts_for(r.figure.question, r.figure.observer, cell)]
        own_obstacles = _obstacles(judgement, cell, has_figures=bool(own))
        verdicts[cell] = worst(
            [*(r.verdict for r in own), "inconclusive" if own_obstacles else None]
        )
        obstacles += own_obstacles
    cells = [Cell(question=q, observer=o, verdict=verdicts.get((q, o))) for q, o in asked]
    verdict = "fail" if judgement.refutations else worst(verdicts.values())
    if verdict == "fail":
        return Decision(verdict, [*judgement.refutations, *_told(readings, "fail")], cells)
    return Decision(verdict, [*dict.fromkeys(obstacles), *_told(readings, "inconclusive")], cells)


def _counts_for(question: str, observer: Observer, cell: tuple[str, Observer]) -> bool:
    return question == cell[0] and OBSERVERS.index(observer) <= OBSERVERS.index(cell[1])


def _obstacles(judgement: Judgement, cell: tuple[str, Observer], has_figures: bool) -> list[str]:
    question, observer = cell
    obstacles = [
        gap.reason for gap in judgement.gaps if _counts_for(gap.question, gap.observer, cell)
    ]
    obstacles += [
        f"The {control.kind} control for {question} did not hold. {control.detail}"
        for control in judgement.controls
        if control.question == question and not control.held
    ]
    if not has_figures and not obstacles:
        obstacles.append(f"No attack on {question} finished for the {observer}.")
    return obstacles


def _told(readings: Sequence["_Reading"], verdict: Verdict) -> list[str]:
    """The weightiest readings, and of each kind one before a second of any."""
    chosen = sorted((r for r in readings if r.verdict == verdict), key=lambda r: -r.weight)
    first: dict[tuple[str, ...], _Reading] = {}
    for reading in chosen:
        figure = reading.figure
        first.setdefault((figure.question, figure.observer, figure.metric), reading)
    shown = list(first.values())[:_MOST_REASONS]
    lines = list(dict.fromkeys(map(str, shown)))
    if rest := len(chosen) - len(shown):
        state = "beyond their limits" if verdict == "fail" else "not settled"
        lines.append(f"{rest:,} more of the {len(readings):,} gated figures are {state}.")
    return lines


@dataclass(frozen=True)
class _Reading:
    """One gated figure against its limit."""

    figure: GatedMetric
    limit: float
    strict: float
    """The confidence that a failure takes, once corrected for the comparisons."""

    @cached_property
    def estimate(self) -> Estimate:
        return self.figure.interval(CONFIDENCE)

    @cached_property
    def verdict(self) -> Verdict:
        low, high = self._span(self.estimate)
        if high <= self.limit:
            return "pass"
        if low > self.limit and self._span(self.figure.interval(self.strict))[0] > self.limit:
            return "fail"
        return "inconclusive"

    @property
    def weight(self) -> float:
        low, high = self._span(self.estimate)
        return (low if self.verdict == "fail" else min(high, 2.0)) - self.limit

    def __str__(self) -> str:
        figure, estimate = self.figure, self.estimate
        scope = f" ({figure.scope})" if figure.scope else ""
        subject = (
            f"{figure.question.capitalize()}: the {self._metric.title} of the "
            f"{figure.observer}'s {figure.attack} attack{scope}"
        )
        if estimate.value is None or estimate.low is None or estimate.high is None:
            needs = f"at least {2 * estimate.needs:,}" if estimate.needs else "more"
            return f"{subject} cannot be resolved. It takes {needs} {figure.unit}."
        stated = f"{subject} is {estimate.value:.3f} ({estimate.low:.3f} to {estimate.high:.3f})"
        limit = f"{self._near_limit:g}"
        if self.verdict == "fail":
            turned = ", which is a leak with the sign turned" if self._is_turned else ""
            return f"{stated}, beyond the limit of {limit}{turned}."
        return f"{stated}, which is not clear of the limit of {limit}. {self._remedy()}"

    def _span(self, estimate: Estimate) -> tuple[float, float]:
        """The least and the most leakage that an interval allows. An AUC leaks either way."""
        low, high = estimate.low, estimate.high
        if low is None or high is None:
            return -math.inf, math.inf
        if self._metric.is_two_sided:
            return max(low, self._mirrored(high)), max(high, self._mirrored(low))
        return low, high

    @cached_property
    def _metric(self) -> Metric:
        return QUESTIONS[self.figure.question].metric(self.figure.metric)

    def _mirrored(self, value: float) -> float:
        return 2 * (self._metric.chance or 0) - value

    @property
    def _is_turned(self) -> bool:
        value = self.estimate.value
        return self._metric.is_two_sided and value is not None and value < self._mirrored(value)

    @property
    def _near_limit(self) -> float:
        return round(self._mirrored(self.limit), 10) if self._is_turned else self.limit

    def _remedy(self) -> str:
        value = self.estimate.value or 0.0
        is_beyond = (self._mirrored(value) if self._is_turned else value) > self.limit
        estimate = self.figure.interval(self.strict) if is_beyond else self.estimate
        growth = growth_to_settle(estimate, self._near_limit)
        if growth is None or growth > _HOPELESS_GROWTH:
            return "It lies so near the limit that no practical sample would settle it."
        more = max(math.ceil(self.figure.sample * (growth - 1)), self.figure.sample // 10, 1)
        return f"About {float(f'{more:.2g}'):,.0f} more {self.figure.unit} would settle it."

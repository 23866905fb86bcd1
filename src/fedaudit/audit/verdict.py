"""Pass, fail or inconclusive. A pass means only that these attacks failed."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from fedaudit.federation.guarantee import OBSERVERS, Observer
from fedaudit.questions.game import GatedMetric, Judgement
from fedaudit.questions.policy import Policy
from fedaudit.questions.results import Cell, Question, Verdict
from fedaudit.support.estimate import Estimate, corrected, growth_to_settle

CONFIDENCE = 0.95
_MOST_REASONS = 4
_HOPELESS_GROWTH = 1000
_METRIC_NAMES = {
    "auc": "AUC",
    "tpr_at_1pct_fpr": "TPR at 1% FPR",
    "asr_over_prior": "ASR over the prior",
}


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
    asked: Sequence[tuple[Question, Observer]],
    siblings: int = 1,
) -> Decision:
    """The verdict on one arm. `siblings` counts the arms of which any one can fail the audit."""
    judged = [cell for cell in asked if policy and policy.judges(*cell)]
    limits = {question: policy.limits(question) for question, _ in judged if policy}
    gated = [
        gauge
        for gauge in judgement.gauges
        if any(_counts_for(gauge.question, gauge.observer, cell) for cell in judged)
        and gauge.metric in limits[gauge.question]
    ]
    strict = corrected(CONFIDENCE, len(gated) * siblings)
    readings = [_Reading(gauge, limits[gauge.question][gauge.metric], strict) for gauge in gated]
    verdicts, obstacles = {}, []
    for cell in judged:
        own = [r for r in readings if _counts_for(r.gauge.question, r.gauge.observer, cell)]
        own_obstacles = _obstacles(judgement, cell, has_gauges=bool(own))
        verdicts[cell] = worst(
            [*(r.verdict for r in own), "inconclusive" if own_obstacles else None]
        )
        obstacles += own_obstacles
    cells = [Cell(question=q, observer=o, verdict=verdicts.get((q, o))) for q, o in asked]
    verdict = "fail" if judgement.refutations else worst(verdicts.values())
    if verdict == "fail":
        return Decision(verdict, [*judgement.refutations, *_told(readings, "fail")], cells)
    return Decision(verdict, [*dict.fromkeys(obstacles), *_told(readings, "inconclusive")], cells)


def _counts_for(question: Question, observer: Observer, cell: tuple[Question, Observer]) -> bool:
    return question == cell[0] and OBSERVERS.index(observer) <= OBSERVERS.index(cell[1])


def _obstacles(
    judgement: Judgement, cell: tuple[Question, Observer], has_gauges: bool
) -> list[str]:
    question, observer = cell
    obstacles = [
        gap.reason for gap in judgement.gaps if _counts_for(gap.question, gap.observer, cell)
    ]
    obstacles += [
        f"The {control.kind} control for {question} did not hold. {control.detail}"
        for control in judgement.controls
        if control.question == question and not control.held
    ]
    if not has_gauges and not obstacles:
        obstacles.append(f"No attack on {question} finished for the {observer}.")
    return obstacles


def _told(readings: Sequence["_Reading"], verdict: Verdict) -> list[str]:
    """The weightiest readings, and of each kind one before a second of any."""
    chosen = sorted((r for r in readings if r.verdict == verdict), key=lambda r: -r.weight)
    first: dict[tuple[str, ...], _Reading] = {}
    for reading in chosen:
        gauge = reading.gauge
        first.setdefault((gauge.question, gauge.observer, gauge.metric), reading)
    shown = list(first.values())[:_MOST_REASONS]
    lines = list(dict.fromkeys(map(str, shown)))
    if rest := len(chosen) - len(shown):
        state = "beyond their limits" if verdict == "fail" else "not settled"
        lines.append(f"{rest:,} more of the {len(readings):,} gated figures are {state}.")
    return lines


@dataclass(frozen=True)
class _Reading:
    """One gauge against its limit."""

    gauge: GatedMetric
    limit: float
    strict: float
    """The confidence that a failure takes, once corrected for the comparisons."""

    @cached_property
    def estimate(self) -> Estimate:
        return self.gauge.interval(CONFIDENCE)

    @cached_property
    def verdict(self) -> Verdict:
        low, high = self._span(self.estimate)
        if high <= self.limit:
            return "pass"
        if low > self.limit and self._span(self.gauge.interval(self.strict))[0] > self.limit:
            return "fail"
        return "inconclusive"

    @property
    def weight(self) -> float:
        low, high = self._span(self.estimate)
        return (low if self.verdict == "fail" else min(high, 2.0)) - self.limit

    def __str__(self) -> str:
        gauge, estimate = self.gauge, self.estimate
        scope = f" ({gauge.scope})" if gauge.scope else ""
        subject = (
            f"{gauge.question.capitalize()}: the {_METRIC_NAMES[gauge.metric]} of the "
            f"{gauge.observer}'s {gauge.attack} attack{scope}"
        )
        if estimate.value is None or estimate.low is None or estimate.high is None:
            needs = f"at least {2 * estimate.needs:,}" if estimate.needs else "more"
            return f"{subject} cannot be resolved. It takes {needs} {gauge.unit}."
        figure = f"{subject} is {estimate.value:.3f} ({estimate.low:.3f} to {estimate.high:.3f})"
        limit = f"{self._near_limit:g}"
        if self.verdict == "fail":
            turned = ", which is a leak with the sign turned" if self._is_turned else ""
            return f"{figure}, beyond the limit of {limit}{turned}."
        return f"{figure}, which is not clear of the limit of {limit}. {self._remedy()}"

    def _span(self, estimate: Estimate) -> tuple[float, float]:
        """The least and the most leakage that an interval allows. An AUC leaks either way."""
        low, high = estimate.low, estimate.high
        if low is None or high is None:
            return -math.inf, math.inf
        return (
            (max(low, 1 - high), max(high, 1 - low)) if self.gauge.metric == "auc" else (low, high)
        )

    @property
    def _is_turned(self) -> bool:
        value = self.estimate.value
        return self.gauge.metric == "auc" and value is not None and value < 0.5

    @property
    def _near_limit(self) -> float:
        return round(1 - self.limit, 10) if self._is_turned else self.limit

    def _remedy(self) -> str:
        value = self.estimate.value or 0.0
        is_beyond = (1 - value if self._is_turned else value) > self.limit
        estimate = self.gauge.interval(self.strict) if is_beyond else self.estimate
        growth = growth_to_settle(estimate, self._near_limit)
        if growth is None or growth > _HOPELESS_GROWTH:
            return "It lies so near the limit that no practical sample would settle it."
        more = max(math.ceil(self.gauge.sample * (growth - 1)), self.gauge.sample // 10, 1)
        return f"About {float(f'{more:.2g}'):,.0f} more {self.gauge.unit} would settle it."

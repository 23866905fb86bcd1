"""Pass, fail or inconclusive. A pass means only that these attacks failed."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from fedaudit.audit.proofs import NO_PROOFS, Proofs
from fedaudit.data.naming import listing
from fedaudit.federation.guarantee import OBSERVERS, Guarantee, Observer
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
    warnings: list[str] = field(default_factory=list)


def worst(verdicts: Iterable[Verdict | None]) -> Verdict | None:
    order: list[Verdict | None] = [None, "pass", "inconclusive", "fail"]
    return max(verdicts, key=order.index, default=None)


def decide(
    judgement: Judgement,
    policy: Policy | None,
    asked: Sequence[tuple[str, Observer]],
    siblings: int = 1,
    proofs: Proofs = NO_PROOFS,
) -> Decision:
    """The verdict on one arm. `siblings` counts the arms of which any one can fail the audit."""
    judged = [cell for cell in asked if policy and policy.judges(*cell)]
    limits = {question: policy.limits(question) for question, _ in judged if policy}
    readings = _readings(judgement, judged, limits, siblings)
    verdicts: dict[tuple[str, Observer], Verdict | None] = {}
    proved: dict[tuple[str, Observer], Guarantee] = {}
    obstacles, doubts = [], []
    for cell in judged:
        own = [r for r in readings if _counts_for(r.figure.question, r.figure.observer, cell)]
        own = [r for r in own if r.counts]
        unmeasured = _unmeasured(cell, limits[cell[0]], own)
        own_obstacles = _obstacles(judgement, cell, has_figures=bool(own)) + unmeasured
        verdict = worst([*(r.verdict for r in own), "inconclusive" if own_obstacles else None])
        games = [fitting for question, fitting in judgement.relations if question == cell[0]]
        proof = proofs.of(*cell, policy, games) if verdict == "inconclusive" else None
        if proof and _yields_to_proof(judgement, cell, readings):
            verdict, proved[cell] = "pass", proof
        else:
            obstacles += own_obstacles
            doubts += own
        verdicts[cell] = verdict
    cells = [
        Cell(question=q, observer=o, verdict=verdicts.get((q, o)), rests_on_proof=(q, o) in proved)
        for q, o in asked
    ]
    verdict = "fail" if judgement.refutations else worst(verdicts.values())
    if verdict == "fail":
        reasons = [*judgement.refutations, *_told(readings, "fail", len(readings))]
        return Decision(verdict, reasons, cells, _on_proof(proved))
    reasons = [*dict.fromkeys(obstacles), *_told(doubts, "inconclusive", len(readings))]
    return Decision(verdict, reasons, cells, [*_on_proof(proved), *_too_small(readings)])


def _readings(
    judgement: Judgement,
    judged: Sequence[tuple[str, Observer]],
    limits: Mapping[str, Mapping[str, float]],
    siblings: int,
) -> list["_Reading"]:
    gated = [
        figure
        for figure in judgement.gated
        if any(_counts_for(figure.question, figure.observer, cell) for cell in judged)
        and figure.metric in limits[figure.question]
    ]
    # Classes are corrected among themselves, or their number would blunt every other figure.
    counts = Counter(figure.only_fails for figure in gated)
    return [
        _Reading(
            figure,
            limits[figure.question][figure.metric],
            corrected(CONFIDENCE, counts[figure.only_fails] * siblings),
        )
        for figure in gated
    ]


def _unmeasured(
    cell: tuple[str, Observer], limits: Mapping[str, float], readings: Sequence["_Reading"]
) -> list[str]:
    """A limit on the worst off that no attack has a figure for is not met by that."""
    measured = {reading.figure.metric for reading in readings}
    return [
        f"No attack gave the {metric.title}, which takes two reference models or more."
        for metric in map(QUESTIONS[cell[0]].metric, limits)
        if metric.is_of_the_worst_off and measured and metric.id not in measured
    ]


def _yields_to_proof(
    judgement: Judgement, cell: tuple[str, Observer], readings: Sequence["_Reading"]
) -> bool:
    """A proof settles doubt. It outweighs neither a leak nor a fault in the audit itself."""
    gaps = [gap for gap in judgement.gaps if not gap.yields_to_proof]
    own = [r for r in readings if _counts_for(r.figure.question, r.figure.observer, cell)]
    return not (
        judgement.refutations
        or _obstacles(replace(judgement, gaps=gaps), cell, has_figures=bool(own))
        or any(reading.is_beyond for reading in own if reading.counts)
    )


def _on_proof(proved: Mapping[tuple[str, Observer], Guarantee]) -> list[str]:
    cells: dict[tuple[str, Guarantee], list[str]] = {}
    for (question, observer), proof in proved.items():
        cells.setdefault((question, proof), []).append(f"the {observer}")
    return [
        f"The pass on {question} for {listing(observers)} rests on proof, since the sample is too "
        f"small to show it: {proof}."
        for (question, proof), observers in cells.items()
    ]


def _too_small(readings: Sequence["_Reading"]) -> list[str]:
    unclear = (r for r in readings if r.figure.only_fails and r.verdict == "inconclusive")
    unclear = (r for r in unclear if r.figure.scope.startswith("class") or r.seems_beyond)
    scopes = list(dict.fromkeys(r.figure.scope for r in sorted(unclear, key=lambda r: -r.weight)))
    ending = "A leak beyond the limit is not ruled out there."
    return [f"The sample is too small to tell for {listing(scopes)}. {ending}"] * bool(scopes)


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


def _told(readings: Sequence["_Reading"], verdict: Verdict, total: int) -> list[str]:
    """The weightiest readings, and of each kind one before a second of any."""
    distinct = {id(reading): reading for reading in readings}.values()
    chosen = sorted((r for r in distinct if r.verdict == verdict), key=lambda r: -r.weight)
    first: dict[tuple[str, ...], _Reading] = {}
    for reading in chosen:
        figure = reading.figure
        first.setdefault((figure.question, figure.observer, figure.metric), reading)
    shown = list(first.values())[:_MOST_REASONS]
    lines = list(dict.fromkeys(map(str, shown)))
    if rest := len(chosen) - len(shown):
        state = "beyond their limits" if verdict == "fail" else "not settled"
        lines.append(f"{rest:,} more of the {total:,} gated figures are {state}.")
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

    @cached_property
    def counts(self) -> bool:
        """A small part holds back a pass only if it surely leaks, and seems over the limit."""
        if not self.figure.only_fails:
            return True
        if not self.seems_beyond:
            return False
        chance = self._metric.chance or 0.0
        # An AUC strays from chance by luck. Where nothing leaks, nothing at all is rebuilt.
        confidence = self.strict if self._metric.is_two_sided else CONFIDENCE
        return self._span(self.figure.interval(confidence))[0] > chance

    @property
    def seems_beyond(self) -> bool:
        value = self.estimate.value
        return (
            value is not None and (self._mirrored(value) if self._is_turned else value) > self.limit
        )

    @property
    def is_beyond(self) -> bool:
        """Whether the whole interval is, before any correction."""
        return self._span(self.estimate)[0] > self.limit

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
        if self.seems_beyond:
            return "The figure lies beyond it, so more data would most likely show a fail."
        growth = growth_to_settle(self.estimate, self._near_limit)
        if growth is None or growth > _HOPELESS_GROWTH:
            return "It lies so near the limit that no practical sample would settle it."
        more = max(math.ceil(self.figure.sample * (growth - 1)), self.figure.sample // 10, 1)
        return f"About {float(f'{more:.2g}'):,.0f} more {self.figure.unit} would settle it."

"""The one verdict: pass, fail or inconclusive. docs/verdicts.md says the same in words.

A cell is one question for one observer. It counts the attacks of every weaker observer too.

- It fails if a figure's interval lies wholly beyond its limit, corrected for the comparisons.
- Or it passes by proof, if a guarantee covers it and may waive each check that failed. If that
  guarantee's bounds exceed the limits, no figure's 95% interval may lie beyond them either.
- Or it passes by measurement, if it has figures, each interval lies within its limit, and no check
  failed but notes.
- Or else it is inconclusive.

An arm has the verdict of its worst cell, and fails if an attack refutes one of its guarantees.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from fedaudit.audit.proofs import NO_PROOFS, Proof, Proofs
from fedaudit.checks.registry import CHECKS
from fedaudit.federation.guarantee import OBSERVERS, Guarantee, Observer
from fedaudit.privacy.bounds import bound_on
from fedaudit.questions.game import Flag, GatedMetric, Judgement
from fedaudit.questions.policy import Policy
from fedaudit.questions.question import Metric
from fedaudit.questions.registry import QUESTIONS
from fedaudit.questions.results import Cell, Verdict
from fedaudit.support.estimate import Estimate, corrected

CONFIDENCE = 0.95
_SURE_OF_A_REFUTATION = 0.999


@dataclass(frozen=True)
class Reading:
    """One figure against its limit."""

    figure: GatedMetric
    limit: float
    strict: float
    """The confidence that a failure takes, once corrected for the comparisons."""

    @cached_property
    def metric(self) -> Metric:
        return QUESTIONS[self.figure.question].metric(self.figure.metric)

    @cached_property
    def estimate(self) -> Estimate:
        return self.figure.interval(CONFIDENCE)

    @cached_property
    def verdict(self) -> Verdict:
        if self.metric.span(self.estimate)[1] <= self.limit:
            return "pass"
        if self.is_beyond and self._least_leak(self.strict) > self.limit:
            return "fail"
        return "inconclusive"

    @property
    def seems_beyond(self) -> bool:
        """Whether the figure itself is beyond the limit."""
        value = self.estimate.value
        return value is not None and self.metric.leak_of(value) > self.limit

    @property
    def is_beyond(self) -> bool:
        """Whether the whole interval is beyond the limit, before any correction."""
        return self.metric.span(self.estimate)[0] > self.limit

    @cached_property
    def counts(self) -> bool:
        """Whether it bears on the verdict. A small part must surely leak, and seem too high."""
        if not self.figure.only_fails:
            return True
        # An AUC strays from chance by luck. Where nothing leaks, nothing at all is rebuilt.
        confidence = self.strict if self.metric.is_two_sided else CONFIDENCE
        return self.seems_beyond and self._least_leak(confidence) > (self.metric.chance or 0.0)

    def _least_leak(self, confidence: float) -> float:
        return self.metric.span(self.figure.interval(confidence))[0]


@dataclass(frozen=True)
class Ruling:
    """The verdict on one cell, with what it rests on."""

    question: str
    observer: Observer
    verdict: Verdict | None = None
    readings: Sequence[Reading] = ()
    flags: Sequence[Flag] = ()
    """The failed checks that affect it, but for notes."""
    proof: Proof | None = None

    @property
    def cell(self) -> Cell:
        return Cell(
            question=self.question,
            observer=self.observer,
            verdict=self.verdict,
            rests_on_proof=self.proof is not None,
            is_bounded=self.proof is not None and self.proof.is_bounded,
        )


@dataclass(frozen=True)
class Decision:
    """The verdict on one arm."""

    verdict: Verdict | None
    rulings: Sequence[Ruling]
    readings: Sequence[Reading]
    """Every figure that was held against a limit."""
    exceeded: Sequence[tuple[Reading, Guarantee]] = field(default=())
    """The figures that are surely beyond what a guarantee allows, which refute it."""

    @property
    def cells(self) -> list[Cell]:
        return [ruling.cell for ruling in self.rulings]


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
    """Decide on one arm.

    Args:
        judgement: What its games and checks found.
        policy: The limits. Without one, only a refuted guarantee gives a verdict.
        asked: Its cells, each as a question and an observer.
        siblings: The number of arms or sites of which any one can fail the audit.
        proofs: Its guarantees.
    """
    judged = [cell for cell in asked if policy and policy.judges(*cell)]
    limits = {question: policy.limits(question) for question, _ in judged if policy}
    readings = _readings(judgement.gated, judged, limits, siblings)
    exceeded = list(_exceeded(judgement, proofs, siblings))
    is_refuted = bool(judgement.refutations or exceeded)
    rulings = []
    for question, observer in asked:
        if policy is None or (question, observer) not in judged:
            rulings.append(Ruling(question, observer))
            continue
        proof = None if is_refuted else proofs.of(question, observer, policy, judgement.relations)
        rulings.append(_rule(question, observer, readings, judgement.all_flags(), proof))
    verdict = "fail" if is_refuted else worst(ruling.verdict for ruling in rulings)
    return Decision(verdict, rulings, readings, exceeded)


def _rule(
    question: str,
    observer: Observer,
    all_readings: Sequence[Reading],
    all_flags: Sequence[Flag],
    proof: Proof | None,
) -> Ruling:
    readings = [r for r in all_readings if _counts_for(r.figure, question, observer) and r.counts]
    flags = [
        flag
        for flag in all_flags
        if (check := CHECKS[flag.check]).kind != "note" and check.affects(flag, question, observer)
    ]
    if not readings and not flags:
        message = f"No attack on {question} finished for the {observer}."
        flags.append(Flag("attacks-finished", message, question, observer))
    measured = worst([*(r.verdict for r in readings), "inconclusive" if flags else None])
    if proof and _settles(proof, measured, readings) and all(_waives(proof, f) for f in flags):
        return Ruling(question, observer, "pass", readings, flags, proof)
    return Ruling(question, observer, measured, readings, flags)


def _settles(proof: Proof, measured: Verdict | None, readings: Sequence[Reading]) -> bool:
    if proof.is_bounded:
        return measured != "fail"
    # An ε that is merely accepted says less than attacks that stayed within the limits.
    return measured == "inconclusive" and not any(reading.is_beyond for reading in readings)


def _waives(proof: Proof, flag: Flag) -> bool:
    waiver = CHECKS[flag.check].waiver
    return waiver == "proof" or (waiver == "ledger" and proof.is_verified)


def _readings(
    figures: Sequence[GatedMetric],
    judged: Sequence[tuple[str, Observer]],
    limits: Mapping[str, Mapping[str, float]],
    siblings: int,
) -> list[Reading]:
    gated = [
        figure
        for figure in figures
        if any(_counts_for(figure, *cell) for cell in judged)
        and figure.metric in limits[figure.question]
    ]
    # Classes are corrected among themselves, or their number would blunt every other figure.
    counts = Counter(figure.only_fails for figure in gated)
    return [
        Reading(
            figure,
            limits[figure.question][figure.metric],
            corrected(CONFIDENCE, counts[figure.only_fails] * siblings),
        )
        for figure in gated
    ]


def _exceeded(
    judgement: Judgement, proofs: Proofs, siblings: int
) -> Iterator[tuple[Reading, Guarantee]]:
    strict = corrected(_SURE_OF_A_REFUTATION, len(judgement.gated) * siblings)
    for figure in judgement.gated:
        for claim in proofs.covering(figure.question, figure.observer, judgement.relations):
            bound = bound_on(claim, figure.metric)
            if bound is not None and (own := Reading(figure, bound, strict)).verdict == "fail":
                yield own, claim


def _counts_for(figure: GatedMetric, question: str, observer: Observer) -> bool:
    is_as_strong = OBSERVERS.index(observer) >= OBSERVERS.index(figure.observer)
    return figure.question == question and is_as_strong

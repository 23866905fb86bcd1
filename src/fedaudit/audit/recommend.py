"""The search for a change that meets the policy: by proof first, and else against the attacks."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean
from typing import Any

from fedaudit.audit.plan import make_plan
from fedaudit.audit.proof_search import (
    TUNING_SEEDS,
    OutOfTimeError,
    ProofOutcome,
    ProofSearch,
    Tuned,
)
from fedaudit.audit.remedies import (
    SECURE_AGGREGATION,
    UNCHANGED,
    Remedy,
    SpecChange,
    can_use_secure_aggregation,
    remedies,
    repeats_for,
)
from fedaudit.audit.run import run_audit
from fedaudit.audit.spec import Spec
from fedaudit.jobs.runner import Runner
from fedaudit.questions.membership.settings import MembershipSettings
from fedaudit.questions.registry import QUESTIONS
from fedaudit.questions.results import ArmResult, AuditResult, Cell, UtilityFigure
from fedaudit.support.documents import validated
from fedaudit.support.errors import InputError

SCREENING_SEEDS = 2
SCREENING_REFERENCES = 2
MARGIN = 0.2
"""A costly change is screened against limits that are this much of the way nearer to guessing."""
TUNING_SHARE = 0.6
"""The most of the budget that goes to tuning the private training."""


@dataclass(frozen=True)
class Trial:
    change: SpecChange
    seed: int
    result: AuditResult
    seconds: float
    is_full: bool
    """Whether it confirms a choice, on a seed that the search had not used."""

    @property
    def arm(self) -> ArmResult:
        return self.result.arms[0]

    @property
    def utility(self) -> UtilityFigure:
        assert self.arm.utility
        return self.arm.utility

    @property
    def unmet(self) -> list[Cell]:
        return [cell for cell in self.arm.cells if cell.verdict not in (None, "pass")]


@dataclass(frozen=True)
class Outcome:
    tuning: ProofOutcome
    proof_audit: Trial | None
    """The audit of the best training that has a proof."""
    trials: Sequence[Trial]
    """The audits of changes without a proof, in order. The first is of the federation as it is."""
    unbroken: SpecChange | None
    """The best of those changes that no attack broke."""
    confirmed: Trial | None
    """The audit of the choice."""
    refusals: Sequence[str]
    """The changes that this federation does not allow, with the reason."""
    untried: Sequence[str]
    """What there was no time to try."""

    @property
    def is_proven(self) -> bool:
        return self.confirmed is not None and self.confirmed is self.proof_audit


def is_of_use(utility: UtilityFigure, unchanged: UtilityFigure) -> bool:
    """Tell whether a model beats guessing, by at least half of the unchanged model's lead."""
    if utility.chance is None or unchanged.value is None:
        return utility.value is not None
    return utility.beats_chance and utility.reaches((unchanged.value + utility.chance) / 2)


class Search:
    """Tunes a training that has a proof, and then looks for the best that no attack breaks.

    The proven one is the choice if it passes its audit with a model that is of use. Otherwise
    the best of the others is, once it has passed on several seeds and then on a new one.

    Args:
        budget: Seconds. No screening starts once only the time to confirm is left.
        tell: Is given each training and each audit as it ends.
    """

    def __init__(
        self,
        spec: Spec,
        runner: Runner,
        store: Path,
        device: str,
        budget: float,
        tell: Callable[[Trial | Tuned], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        _require_one_judged_federation(spec)
        self._spec, self._runner, self._store, self._device = spec, runner, store, device
        self._tell, self._clock, self._deadline = tell, clock, clock() + budget
        self._tuning_deadline = clock() + TUNING_SHARE * budget
        self._trials: list[Trial] = []
        self._of: dict[SpecChange, list[Trial]] = defaultdict(list)
        self._merits: dict[SpecChange, float] = {}
        self._refusals: dict[str, str] = {}
        self._untried: list[str] = []
        self._proven: Trial | None = None

    def run(self) -> Outcome:
        tuning = self._tune()
        audit = self._audit_proof(tuning.best.change) if tuning.best and tuning.is_of_use else None
        if audit and audit.result.verdict == "pass":
            self._proven = audit
        # A quick audit trains about twice as many federations as that of a proof.
        if self._proven and self._clock() + 2 * self._proven.seconds > self._deadline:
            self._untried = ["any change without a proof"]
        else:
            self._try(UNCHANGED, self._spec.seed)
            self._search(tuning.looser)
        confirmed = self._proven or self._confirmed(tuning.looser)
        refusals, untried = list(self._refusals.values()), [*tuning.untried, *self._untried]
        return Outcome(tuning, audit, self._trials, self._best(), confirmed, refusals, untried)

    def _tune(self) -> ProofOutcome:
        given = self._spec, self._runner, self._store, self._tuning_deadline
        return ProofSearch(*given, self._tell, self._clock).run()

    def _audit_proof(self, change: SpecChange) -> Trial:
        """Audit on a new seed. The attacks only put the proof to the test, so few references do."""
        tables = change.applied_to(self._spec, self._spec.seed + TUNING_SEEDS)
        return self._timed(change, self._with_few_references(tables), is_full=True)

    def _confirmed(self, private: Sequence[SpecChange]) -> Trial | None:
        """Return the full audit of the best change that passes one, going on after a failure."""
        while (best := self._best()) is not None:
            used = sum(trial.is_full for trial in self._trials)
            if used and self._clock() + self._time_to_confirm(best) > self._deadline:
                self._untried.append(f"a full audit of {best}")
                return None
            trial = self._try(best, self._spec.seed + SCREENING_SEEDS + used, is_full=True)
            if self._is_good(trial):
                return trial
            self._search(private)
        return None

    def _search(self, private: Sequence[SpecChange]) -> None:
        """Screen the remedies until the time is up. Trials are remembered from call to call."""
        base, self._untried = UNCHANGED, ["any change without a proof"]
        with suppress(OutOfTimeError):
            if self._passes(UNCHANGED):
                self._untried = []
                return
            unmet = self._unmet(UNCHANGED)
            if can_use_secure_aggregation(self._spec, unmet):
                with suppress(InputError):
                    if self._passes(SECURE_AGGREGATION):  # It costs no utility.
                        self._untried = []
                        return
                    base, unmet = SECURE_AGGREGATION, self._unmet(SECURE_AGGREGATION)
            waiting = list(remedies(self._spec, unmet, private))
            self._untried = [remedy.name for remedy in waiting]
            for remedy in waiting:
                try:
                    self._mildest(self._steps(remedy), base)
                except InputError as error:
                    name = remedy.steps[0].arm
                    self._refusals[name] = f"{name} could not be tried: {error.faults[0]}"
                self._untried.remove(remedy.name)
            if (best := self._best()) and best.words[-1:] == base.words != best.words:
                keys = {k: v for k, v in best.federation.items() if k not in base.federation}
                self._passes(replace(best, words=best.words[:-1], federation=keys))

    def _mildest(self, steps: Sequence[SpecChange], base: SpecChange) -> None:
        """Bisect a remedy's steps for the mildest that passes.

        A step that is no better than the best so far rules out all stronger ones.
        """
        low, high = 0, len(steps)
        while low < high:
            middle = (low + high) // 2
            change = steps[middle] + base
            if not self._could_win(self._screened(change, 0)) or self._passes(change):
                high = middle
            else:
                low = middle + 1

    def _steps(self, remedy: Remedy) -> Sequence[SpecChange]:
        """Return the alternative that is best for utility at its middle step."""
        if not remedy.alternatives:
            return remedy.steps
        choices = [remedy.steps, *remedy.alternatives]
        return max(choices, key=lambda steps: self._merit_alone(steps[len(steps) // 2]))

    def _merit_alone(self, change: SpecChange) -> float:
        if change not in self._merits:
            self._require_time()
            tables = change.applied_to(self._spec, self._spec.seed)
            asked = {*QUESTIONS, "policy", "epsilon_audit", "repeats"}
            result = self._audit({name: own for name, own in tables.items() if name not in asked})
            self._merits[change] = _merit(result.arms[0].utility)
        return self._merits[change]

    def _could_win(self, trial: Trial) -> bool:
        best = self._best()
        rival = self._of[best] if best and best != trial.change else []
        is_better = len(rival) < SCREENING_SEEDS or _merit(trial.utility) > _merit(rival[0].utility)
        return is_better and is_of_use(trial.utility, self._trials[0].utility)

    def _passes(self, change: SpecChange) -> bool:
        seeds = (self._screened(change, number) for number in range(SCREENING_SEEDS))
        return all(map(self._is_good, seeds)) and all(map(self._is_good, self._of[change]))

    def _is_good(self, trial: Trial) -> bool:
        is_useful = is_of_use(trial.utility, self._trials[0].utility)
        return trial.result.verdict == "pass" and is_useful

    def _unmet(self, change: SpecChange) -> list[Cell]:
        return [cell for trial in self._of[change] for cell in trial.unmet]

    def _best(self) -> SpecChange | None:
        """Return the best change that never failed. One that missed a seed is a last resort."""
        good = {c: own for c, own in self._of.items() if own and all(map(self._is_good, own))}

        def rank(change: SpecChange) -> tuple[bool, float, int]:
            own = good[change]
            merit = mean(_merit(trial.utility) for trial in own[:SCREENING_SEEDS])
            return len(own) >= SCREENING_SEEDS, merit, -len(change.words)

        return max(good, key=rank, default=None)

    def _screened(self, change: SpecChange, number: int) -> Trial:
        seed = self._spec.seed + number
        if known := next((trial for trial in self._of[change] if trial.seed == seed), None):
            return known
        self._require_time(change)
        return self._try(change, seed)

    def _require_time(self, change: SpecChange | None = None) -> None:
        candidates = (c for c in (change, self._best()) if c is not None and self._of[c])
        reserve = max(map(self._time_to_confirm, candidates), default=0)
        needed = self._trials[-1].seconds + (0 if self._proven else reserve)
        if self._clock() + needed > self._deadline:
            raise OutOfTimeError

    def _time_to_confirm(self, change: SpecChange) -> float:
        """Estimate a full audit, which trains the targets and a decoy besides its references."""
        membership = self._spec.table(MembershipSettings)
        references = max(membership.reference_models if membership else 0, SCREENING_REFERENCES)
        slowest = max(trial.seconds for trial in self._of[change] if not trial.is_full)
        others = repeats_for(self._spec) + 1
        return slowest * (references + others) / (SCREENING_REFERENCES + others)

    def _try(self, change: SpecChange, seed: int, *, is_full: bool = False) -> Trial:
        tables = change.applied_to(self._spec, seed)
        tables["repeats"] = repeats_for(self._spec)
        if not is_full:
            tables.pop("epsilon_audit", None)
            if change not in (UNCHANGED, SECURE_AGGREGATION):
                tables["policy"] |= _stricter_limits(self._spec)
            tables = self._with_few_references(tables)
        trial = self._timed(change, tables, is_full)
        self._trials.append(trial)
        self._of[change].append(trial)
        return trial

    def _with_few_references(self, tables: dict[str, Any]) -> dict[str, Any]:
        if not (membership := self._spec.table(MembershipSettings)):
            return tables
        references = min(membership.reference_models, SCREENING_REFERENCES)
        return tables | {"membership": tables["membership"] | {"reference_models": references}}

    def _timed(self, change: SpecChange, tables: dict[str, Any], is_full: bool) -> Trial:
        start, result = self._clock(), self._audit(tables)
        trial = Trial(change, tables["seed"], result, self._clock() - start, is_full)
        self._tell(trial)
        return trial

    def _audit(self, tables: dict[str, Any]) -> AuditResult:
        """Audit the last arm alone, since an undefended one beside it would double the cost."""
        spec = validated(type(self._spec), tables).relative_to(self._spec.base)
        plan = make_plan(spec, self._store)
        return run_audit(replace(plan, arms=plan.arms[-1:]), self._runner, self._device)


def _stricter_limits(spec: Spec) -> dict[str, float]:
    """Return lower limits, since a narrow pass is lost in the full audit or on another seed."""
    return {
        metric.limit.key: limit - MARGIN * (limit - (metric.chance or 0))
        for name, question in QUESTIONS.items()
        if spec.policy and getattr(spec, name) is not None
        for metric in question.metrics
        if metric.limit and (limit := spec.policy.limits(name).get(metric.id)) is not None
    }


def _merit(utility: UtilityFigure | None) -> float:
    if utility is None or utility.value is None:
        return float("-inf")
    return utility.value if utility.higher_is_better else -utility.value


def _require_one_judged_federation(spec: Spec) -> None:
    if spec.policy is None:
        remedy = "Add one, such as [policy] with max_auc = 0.6"
        raise InputError.at("policy", "there is none for a recommendation to meet", remedy)
    if spec.sweep:
        cause = "a recommendation starts from one federation, and does its own sweeping"
        raise InputError.at("sweep", cause, "Remove it, and give each swept key one value")

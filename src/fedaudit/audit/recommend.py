"""The search for the change that meets the policy at the least loss of utility."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean
from typing import Any

from fedaudit.audit.plan import make_plan
from fedaudit.audit.remedies import (
    SECURE_AGGREGATION,
    Change,
    Remedy,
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
"""Of the way from a limit to guessing. A costly change is screened against limits so much lower."""
_UNCHANGED = Change()


@dataclass(frozen=True)
class Trial:
    change: Change
    seed: int
    result: AuditResult
    seconds: float
    is_full: bool
    """Whether it had all the spec's references, and a seed that the search had not used."""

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
    trials: Sequence[Trial]
    """In order. The first is of the federation as it is."""
    confirmed: Trial | None
    refusals: Sequence[str]
    """The changes that this federation does not allow, with the reason."""
    ran_out: bool


class _OutOfTimeError(Exception):
    pass


def is_of_use(utility: UtilityFigure, unchanged: UtilityFigure) -> bool:
    """Better than guessing, and at least halfway from guessing to the unchanged model."""
    if utility.chance is None or unchanged.value is None:
        return utility.value is not None
    return utility.beats_chance and utility.reaches((unchanged.value + utility.chance) / 2)


class Search:
    """Screens changes on several seeds, and confirms the best on a new one.

    Args:
        budget: Seconds. No screening starts once only the time to confirm is left.
        tell: Is given each trial as it ends.
    """

    def __init__(
        self,
        spec: Spec,
        runner: Runner,
        store: Path,
        device: str,
        budget: float,
        tell: Callable[[Trial], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        _require_one_judged_federation(spec)
        self._spec, self._runner, self._store, self._device = spec, runner, store, device
        self._tell, self._clock, self._deadline = tell, clock, clock() + budget
        self._trials: list[Trial] = []
        self._of: dict[Change, list[Trial]] = defaultdict(list)
        self._merits: dict[Change, float] = {}
        self._refusals: dict[str, str] = {}
        self._ran_out = False

    def run(self) -> Outcome:
        self._try(_UNCHANGED, self._spec.seed)
        confirmed = None
        while not confirmed and (best := self._best_after_search()) is not None:
            used = sum(trial.is_full for trial in self._trials)
            if used and self._clock() + self._time_to_confirm(best) > self._deadline:
                self._ran_out = True
                break
            trial = self._try(best, self._spec.seed + SCREENING_SEEDS + used, is_full=True)
            confirmed = trial if self._is_good(trial) else None
        return Outcome(self._trials, confirmed, list(self._refusals.values()), self._ran_out)

    def _best_after_search(self) -> Change | None:
        """Trials are remembered, so a second search only goes on from a failed confirmation."""
        try:
            self._search()
        except _OutOfTimeError:
            self._ran_out = True
        return self._best()

    def _search(self) -> None:
        if self._passes(_UNCHANGED):
            return
        base, unmet = _UNCHANGED, self._unmet(_UNCHANGED)
        if can_use_secure_aggregation(self._spec, unmet):
            with suppress(InputError):
                if self._passes(SECURE_AGGREGATION):
                    return  # It costs no utility.
                base, unmet = SECURE_AGGREGATION, self._unmet(SECURE_AGGREGATION)
        for remedy in remedies(self._spec, unmet):
            try:
                self._mildest(self._steps(remedy), base)
            except InputError as error:
                name = remedy.steps[0].arm
                self._refusals[name] = f"{name} could not be tried: {error.faults[0]}"
        if base is SECURE_AGGREGATION and (best := self._best()):
            keys = {k: v for k, v in best.federation.items() if k not in base.federation}
            self._passes(replace(best, words=best.words[: -len(base.words)], federation=keys))

    def _mildest(self, steps: Sequence[Change], base: Change) -> None:
        """Bisect. A step that is no better than the best so far rules out all stronger ones."""
        low, high = 0, len(steps)
        while low < high:
            middle = (low + high) // 2
            change = steps[middle] + base
            if not self._could_win(self._screened(change, 0)) or self._passes(change):
                high = middle
            else:
                low = middle + 1

    def _steps(self, remedy: Remedy) -> Sequence[Change]:
        """The alternative that is best for utility at the middle step, which takes no attack."""
        if not remedy.alternatives:
            return remedy.steps
        choices = [remedy.steps, *remedy.alternatives]
        return max(choices, key=lambda steps: self._merit_alone(steps[len(steps) // 2]))

    def _merit_alone(self, change: Change) -> float:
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

    def _passes(self, change: Change) -> bool:
        seeds = (self._screened(change, number) for number in range(SCREENING_SEEDS))
        return all(map(self._is_good, seeds)) and all(map(self._is_good, self._of[change]))

    def _is_good(self, trial: Trial) -> bool:
        is_useful = is_of_use(trial.utility, self._trials[0].utility)
        return trial.result.verdict == "pass" and is_useful

    def _unmet(self, change: Change) -> list[Cell]:
        return [cell for trial in self._of[change] for cell in trial.unmet]

    def _best(self) -> Change | None:
        """Of those that never failed. One that was not screened on every seed is a last resort."""
        good = {c: own for c, own in self._of.items() if own and all(map(self._is_good, own))}

        def rank(change: Change) -> tuple[bool, float, int]:
            own = good[change]
            merit = mean(_merit(trial.utility) for trial in own[:SCREENING_SEEDS])
            return len(own) >= SCREENING_SEEDS, merit, -len(change.words)

        return max(good, key=rank, default=None)

    def _screened(self, change: Change, number: int) -> Trial:
        seed = self._spec.seed + number
        if known := next((trial for trial in self._of[change] if trial.seed == seed), None):
            return known
        self._require_time(change)
        return self._try(change, seed)

    def _require_time(self, change: Change | None = None) -> None:
        candidates = (c for c in (change, self._best()) if c is not None and self._of[c])
        reserve = max(map(self._time_to_confirm, candidates), default=0)
        if self._clock() + self._trials[-1].seconds + reserve > self._deadline:
            raise _OutOfTimeError

    def _time_to_confirm(self, change: Change) -> float:
        """Besides its references, an audit trains the targets and a decoy."""
        membership = self._spec.table(MembershipSettings)
        references = max(membership.reference_models if membership else 0, SCREENING_REFERENCES)
        slowest = max(trial.seconds for trial in self._of[change] if not trial.is_full)
        others = repeats_for(self._spec) + 1
        return slowest * (references + others) / (SCREENING_REFERENCES + others)

    def _try(self, change: Change, seed: int, *, is_full: bool = False) -> Trial:
        tables, start = change.applied_to(self._spec, seed), self._clock()
        if not is_full:
            tables.pop("epsilon_audit", None)
            if change not in (_UNCHANGED, SECURE_AGGREGATION):
                tables["policy"] |= _stricter_limits(self._spec)
            if membership := self._spec.table(MembershipSettings):
                references = min(membership.reference_models, SCREENING_REFERENCES)
                tables["membership"] |= {"reference_models": references}
        result = self._audit(tables)
        trial = Trial(change, seed, result, self._clock() - start, is_full)
        self._trials.append(trial)
        self._of[change].append(trial)
        self._tell(trial)
        return trial

    def _audit(self, tables: dict[str, Any]) -> AuditResult:
        """Of the last arm alone, since an undefended one beside it would double the cost."""
        spec = validated(type(self._spec), tables).relative_to(self._spec.base)
        plan = make_plan(spec, self._store)
        return run_audit(replace(plan, arms=plan.arms[-1:]), self._runner, self._device)


def _stricter_limits(spec: Spec) -> dict[str, float]:
    """The full audit is a little stronger, and a narrow pass is lost on every other seed."""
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

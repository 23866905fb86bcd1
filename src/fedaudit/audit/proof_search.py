"""The search for the most useful private training that meets the policy by proof.

The noise follows from the policy's limits, so no attack has to run.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fedaudit.audit.plan import make_arm
from fedaudit.audit.private_tuning import AVERAGED_SHARES, Knobs, TuningSpace, UtilityTrial
from fedaudit.audit.proofs import Proofs
from fedaudit.audit.remedies import UNCHANGED, SpecChange
from fedaudit.audit.resources import Resources
from fedaudit.audit.spec import Spec
from fedaudit.audit.sweep import arm_specs
from fedaudit.federation.guarantee import NoGuarantee
from fedaudit.jobs.runner import Runner
from fedaudit.questions.arm import Arm
from fedaudit.questions.federations import federations_of
from fedaudit.questions.guarantees import arm_guarantees
from fedaudit.support.documents import validated
from fedaudit.support.errors import InputError
from fedaudit.support.seeding import derive_seed
from fedaudit.tasks.task import Utility

TUNING_SEEDS = 3
_WORTHWHILE = 0.003
"""The share of the unchanged model's utility that a move has to gain."""
_WORTH_THE_WORK = 0.012
"""The same for a move that changes the model or the optimiser, or brings in secure aggregation."""
_EPSILONS = sorted({float(f"{e:.3g}") for e in np.geomspace(0.02, 20, 1000)})
_SLACK = 1.01
"""A site's ledger may round its ε up a little further than the simulation does."""
_CURVE = (2, 0.5, 4, 8)
"""The other ε that are plotted, as multiples of the proven one."""
_LOOSER = (16, 8, 4, 3, 2, 1.5)
"""The multiples of ε that are audited in the search for a pass with no proof."""
_MOST_MOVES = 5


@dataclass(frozen=True)
class Tuned:
    """One way to train, with its mean utility over the tuning seeds."""

    change: SpecChange
    value: float
    utility: Utility
    epsilon: float = math.inf
    knobs: Knobs = field(default_factory=Knobs)

    @property
    def merit(self) -> float:
        """The utility, signed so that more is better."""
        signed = self.value if self.utility.higher_is_better else -self.value
        return -math.inf if math.isnan(signed) else signed


@dataclass
class ProofOutcome:
    unchanged: Tuned | None = None
    best: Tuned | None = None
    is_of_use: bool = False
    with_own_noise: Tuned | None = None
    """Where the best shares its noise, the best that needs no secure aggregation."""
    curve: list[Tuned] = field(default_factory=list)
    """The best way at several ε, in rising order."""
    looser: list[SpecChange] = field(default_factory=list)
    """The best way at each larger ε that an attack may still fail against, the largest first."""
    trainings: int = 0
    untried: list[str] = field(default_factory=list)
    obstacle: str | None = None
    """Why there is no proof."""


class OutOfTimeError(Exception):
    """The next trial would not end within the budget."""


class ProofSearch:
    """Climbs along one setting at a time, the most promising first.

    Args:
        deadline: The reading of `clock` after which only the first trainings may still end.
        tell: Is given each way of training once its utility is known.
    """

    def __init__(
        self,
        spec: Spec,
        runner: Runner,
        store: Path,
        deadline: float,
        tell: Callable[[Tuned], None],
        clock: Callable[[], float],
    ) -> None:
        self._spec, self._runner, self._resources = spec, runner, Resources(store)
        self._deadline, self._tell, self._clock = deadline, tell, clock
        self._tried: dict[SpecChange, Tuned] = {}
        self._epsilons: dict[bool, float | None] = {}
        self._seconds, self._chance = 0.0, math.nan

    def run(self) -> ProofOutcome:
        try:
            if obstacle := self._obstacle():
                return ProofOutcome(obstacle=obstacle)
            best = self._at_needed_noise(self._start)
        except InputError as error:
            return ProofOutcome(obstacle=f"{error.faults[0].cause}. {error.faults[0].remedy}.")
        untried = []
        for name, stage in self._stages():
            try:
                best = stage(best)
            except OutOfTimeError:
                untried.append(name)
                alike = (own for own in self._tried.values() if _is_alike(own, best))
                best = max(alike, key=lambda own: own.merit)
            except InputError:  # This federation does not allow the move.
                continue
        own_noise = [own for own in self._tried.values() if own.change.defense]
        own_noise = [own for own in own_noise if not own.knobs.is_shared]
        alone = max(own_noise, key=lambda own: own.merit) if best.knobs.is_shared else None
        best = self._on_all_records(self._proven(best))
        curve = [best]
        try:
            for factor in _CURVE:
                self._require_time()
                curve.append(self._on_all_records(self._at_epsilon(best, best.epsilon * factor)))
        except (OutOfTimeError, InputError):
            untried.append("more values of ε for the plot")
        return ProofOutcome(
            unchanged=self._unchanged,
            best=best,
            is_of_use=self._is_of_use(best),
            with_own_noise=alone and self._on_all_records(self._proven(alone)),
            curve=sorted(curve, key=lambda own: own.epsilon),
            looser=[self._at_epsilon(best, best.epsilon * factor).change for factor in _LOOSER],
            trainings=TUNING_SEEDS * len(self._tried),
            untried=list(dict.fromkeys(untried)),
        )

    @cached_property
    def _space(self) -> TuningSpace:
        return TuningSpace.of(self._arm(UNCHANGED))

    @cached_property
    def _start(self) -> Knobs:
        """A model that its owner trains briefly may be slow, so it starts with fewer epochs."""
        epochs = self._spec.federation.rounds * self._spec.federation.local_epochs
        return Knobs(epochs=min(Knobs.epochs, 2 * epochs))

    @cached_property
    def _unchanged(self) -> Tuned:
        arm = self._arm(UNCHANGED)
        utility = arm.model.task.utilities[arm.model.task.utility]
        return Tuned(UNCHANGED, self._utilities(UNCHANGED, is_whole=True)[0], utility)

    @property
    def _scale(self) -> float:
        """The size of a typical utility. The unchanged training may have diverged."""
        return abs(self._unchanged.value) if math.isfinite(self._unchanged.value) else 0.0

    def _stages(self) -> Iterator[tuple[str, Callable[[Tuned], Tuned]]]:
        space, federation = self._space, self._spec.federation
        yield "the learning rate", lambda best: self._climb(best, "reach", 2.5)
        if space.centred:
            yield "centred inputs", lambda best: self._switch(best, _WORTHWHILE, is_centred=True)
        if space.fewer_weights:
            fewer = {"has_fewer_weights": True}
            yield "fewer weights", lambda best: self._switch(best, _WORTH_THE_WORK, **fewer)
        if federation.has_server and len(self._arm(UNCHANGED).partition.records) > 2:
            gain = _WORTHWHILE if federation.secure_aggregation else _WORTH_THE_WORK
            yield "shared noise", lambda best: self._switch(best, gain, is_shared=True)
        yield "the batch size", lambda best: self._climb(best, "batches", 2)
        yield "the number of steps", lambda best: self._climb(best, "epochs", 2)
        yield "the clip norm", lambda best: self._climb(best, "clip_norm", 3)
        if (own := federation.optimizer) != "sgd":
            yield own, lambda best: self._switch(best, _WORTH_THE_WORK, optimizer=own)
        yield "a finer learning rate", lambda best: self._climb(best, "reach", 1.4)

    def _climb(self, best: Tuned, knob: str, factor: float) -> Tuned:
        """Multiply a knob by the factor while that gains, or else divide it."""
        start = best
        for step in (factor, 1 / factor):
            value = getattr(start.knobs, knob)
            for _ in range(_MOST_MOVES):
                value = max(1, round(value * step)) if isinstance(value, int) else value * step
                value = value if isinstance(value, int) else float(f"{value:.2g}")
                moved: dict[str, Any] = {knob: value}
                tried = self._at_needed_noise(replace(start.knobs, **moved))
                is_shorter = _rounds(tried) < _rounds(best)  # It is then quicker to deploy.
                if tried.merit > best.merit + (0 if is_shorter else _WORTHWHILE * self._scale):
                    best = tried
                # Far too large a rate looks the same at several sizes, so that search goes on.
                elif knob != "reach" or step > 1 or self._is_of_use(best):
                    break
            if best is not start:
                break
        return best

    def _switch(self, best: Tuned, gain: float, **knobs: Any) -> Tuned:
        """Take these knobs if they gain enough, at the learning rate that suits them."""
        tried = self._at_needed_noise(replace(best.knobs, **knobs))
        with suppress(OutOfTimeError):
            tried = self._climb(tried, "reach", 1.6)
        return tried if tried.merit > best.merit + gain * self._scale else best

    def _at_needed_noise(self, knobs: Knobs) -> Tuned:
        if (epsilon := self._needed_epsilon(knobs.is_shared)) is None:
            raise InputError.at("policy", "no ε proves its limits", "Loosen them")
        return self._measured(knobs, epsilon)

    def _measured(self, knobs: Knobs, epsilon: float) -> Tuned:
        """Return the utility of these knobs, with the averaging that is best for them."""
        knobs = replace(knobs, averaged_share=0.0)
        if (change := self._space.change(knobs, epsilon)) not in self._tried:
            utility, start = self._unchanged.utility, self._clock()
            if self._tried:
                self._require_time()
            ways, values = [], self._utilities(change, is_whole=False)
            for share, value in zip(AVERAGED_SHARES, values, strict=True):
                own = replace(knobs, averaged_share=share)
                ways.append(Tuned(self._space.change(own, epsilon), value, utility, epsilon, own))
            best = max(ways, key=lambda way: way.merit)
            is_worthwhile = best.merit > ways[0].merit + _WORTHWHILE * self._scale
            self._tried[change] = best if is_worthwhile else ways[0]
            self._seconds = self._clock() - start
            self._tell(self._tried[change])
        return self._tried[change]

    def _require_time(self) -> None:
        if self._clock() + self._seconds > self._deadline:
            raise OutOfTimeError

    def _on_all_records(self, tuned: Tuned) -> Tuned:
        """Return a way of training with the utility that it has when it is deployed."""
        change = self._space.change(replace(tuned.knobs, averaged_share=0.0), tuned.epsilon)
        values = self._utilities(change, is_whole=True)
        return replace(tuned, value=values[AVERAGED_SHARES.index(tuned.knobs.averaged_share)])

    def _utilities(self, change: SpecChange, *, is_whole: bool) -> Sequence[float]:
        """Return the mean utility for each of `AVERAGED_SHARES`.

        Unless `is_whole`, it trains only on the records that an audit would. That is quicker, and
        keeps the search from settings that fail when a site has fewer records than it planned.
        """
        jobs = []
        for arm in (self._arm(change, number) for number in range(TUNING_SEEDS)):
            audited = tuple(own.rows for own in federations_of(arm).targets[0].clients)
            shares = arm.partition.records if is_whole else audited
            jobs.append(UtilityTrial(arm.recipe, shares, derive_seed(arm.spec.seed, "tuning")))
        outputs = self._runner.run(jobs)
        self._chance = float(np.mean([outputs[job]["chance"] for job in jobs]))
        return list(np.mean([outputs[job]["utility"] for job in jobs], axis=0).tolist())

    def _is_of_use(self, tuned: Tuned) -> bool:
        """Tell whether a training keeps half of the unchanged model's lead over guessing."""
        halfway = replace(tuned, value=(self._unchanged.value + self._chance) / 2)
        return tuned.merit > -math.inf and tuned.merit >= halfway.merit

    def _obstacle(self) -> str | None:
        if not any(self._aim):
            claims = arm_guarantees(self._arm(self._unsampled(False, _EPSILONS[0])))
            if isinstance(claims, NoGuarantee):
                return claims.reason
            return "No ε for a patient or a record proves the limits of this policy."
        return None

    @cached_property
    def _aim(self) -> list[int]:
        """What a great deal of noise proves, which any smaller amount has to match."""
        return self._standing(self._unsampled(False, _EPSILONS[0]))

    def _standing(self, change: SpecChange) -> list[int]:
        """Return for each judged cell 2 if a bound proves it, 1 if `max_epsilon` does, or 0."""
        arm = self._arm(change)
        policy, proofs = arm.spec.policy, Proofs.of_arm(arm)
        assert policy
        found = (proofs.of(*cell, policy) for cell in arm.cells if policy.judges(*cell))
        return [0 if proof is None else 1 + proof.is_bounded for proof in found]

    def _needed_epsilon(self, is_shared: bool) -> float | None:
        """Return the largest ε that proves the policy's limits."""

        def proves(epsilon: float) -> bool:
            return self._standing(self._unsampled(is_shared, epsilon)) == self._aim

        if is_shared not in self._epsilons:
            most = self._spec.policy and self._spec.policy.max_epsilon
            if most and proves(most):
                self._epsilons[is_shared] = most
            else:
                enough = bisect_left(_EPSILONS, True, key=lambda e: not proves(e * _SLACK))
                self._epsilons[is_shared] = _EPSILONS[enough - 1] if enough else None
        return self._epsilons[is_shared]

    def _unsampled(self, is_shared: bool, epsilon: float) -> SpecChange:
        """Return a training on full batches, whose guarantee has a closed form."""
        return self._space.change(Knobs(batches=1, is_shared=is_shared), epsilon)

    def _proven(self, tuned: Tuned) -> Tuned:
        """Add a little noise to a training whose sampling leaves a bound just over a limit."""
        epsilon = tuned.epsilon
        while self._standing(change := self._space.change(tuned.knobs, epsilon)) != self._aim:
            if (epsilon := float(f"{0.97 * epsilon:.3g}")) < tuned.epsilon / 2:
                return tuned
        return replace(tuned, change=change, epsilon=epsilon)

    def _at_epsilon(self, best: Tuned, epsilon: float) -> Tuned:
        """Return the best way at another ε, not yet measured. Less noise allows longer steps."""
        reach = best.knobs.reach * min(3, math.sqrt(epsilon / best.epsilon))
        knobs, epsilon = replace(best.knobs, reach=reach), float(f"{epsilon:.2g}")
        return Tuned(self._space.change(knobs, epsilon), math.nan, best.utility, epsilon, knobs)

    def _arm(self, change: SpecChange, seed_number: int = 0) -> Arm:
        tables = change.applied_to(self._spec, self._spec.seed + seed_number)
        spec = validated(type(self._spec), tables).relative_to(self._spec.base)
        return make_arm(arm_specs(spec)[-1], self._resources)


def _rounds(tuned: Tuned) -> int:
    return int(tuned.change.federation["rounds"])


def _is_alike(tuned: Tuned, best: Tuned) -> bool:
    """Tell whether two ways differ in no knob that has to gain more than a little to be taken."""
    first, second = ((own.is_shared, own.has_fewer_weights) for own in (tuned.knobs, best.knobs))
    return first == second

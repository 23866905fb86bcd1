"""The reconstruction game, whatever the source of its rounds."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedaudit.attacks.attack import fitting
from fedaudit.attacks.reconstruction.gradient_matching import (
    GradientMatching,
    is_twice_differentiable,
)
from fedaudit.attacks.reconstruction.label_counts import LabelCounts
from fedaudit.attacks.reconstruction.registry import ATTACKS
from fedaudit.attacks.reconstruction.view import ReconstructionAttack
from fedaudit.data.naming import listing, plural
from fedaudit.federation.guarantee import Observer
from fedaudit.federation.simulator import drawn_clients
from fedaudit.jobs.job import Job, Outputs
from fedaudit.questions.arm import Arm
from fedaudit.questions.game import Flag, Game, Judgement
from fedaudit.questions.own_attacks import with_own_attacks
from fedaudit.questions.reconstruction.findings import Attacked, judge_counts, judge_guesses
from fedaudit.questions.reconstruction.jobs import AttackJob, RehearsalJob
from fedaudit.questions.reconstruction.question import ReconstructionSettings
from fedaudit.questions.reconstruction.updates import (
    PEERS,
    Attacker,
    DecoyUpdate,
    ExtractedUpdate,
    Rehearsal,
    RehearsalKind,
    SentUpdates,
)
from fedaudit.questions.results import Control
from fedaudit.sources.jobs import FederationJob, SimulatedJob
from fedaudit.sources.recipe import Recipe
from fedaudit.sources.recorded.run import RecordedRun
from fedaudit.support.arrays import Ints
from fedaudit.support.errors import InputError
from fedaudit.support.estimate import corrected
from fedaudit.support.seeding import derive_seed

QUESTION = "reconstruction"
_MOST_OWN, _MOST_REHEARSED, _FEWEST_OWN = 1000, 256, 8
_MOST_OWN_VALUES = 2**26
_FALSE_ALARM = 0.01
_CLEARLY = 0.85
"""A control takes this much nearer a guess, since a mean record is sometimes nearer too."""
_CONTROLS: tuple[RehearsalKind, ...] = ("plain", "few")
_SINGLED_OUT = "singled-out-"
_CLEARLY_SMALLER = 0.7
_SMALLEST_MISSED = (
    "The smallest client, whose records are the easiest to rebuild, trains in none of the rounds "
    "that are attacked. Remove reconstruction.rounds to include it."
)
_ADAPTIVE = (
    "Unless the clients train by SGD, an update is no gradient. Where these attacks then fail to "
    "rebuild a record, a better one may well succeed."
)


@dataclass(frozen=True, eq=False)
class Attempt:
    """One attack by one observer, on all the updates that it gets."""

    attack: ReconstructionAttack
    observer: Observer
    name: str
    jobs: tuple[AttackJob, ...]


class ReconstructionGame(Game):
    def __init__(self, arm: Arm, settings: ReconstructionSettings) -> None:
        source, recipe, base = arm.source, arm.recipe, arm.spec.base
        if settings.malicious and not recipe.federation.has_server:
            cause = f"'{recipe.federation.topology}' has no server"
            raise InputError.at("reconstruction.malicious", cause, "Remove it")
        targets, own_rows = source.with_attacker_records()
        rounds = _rounds(settings, recipe.federation.rounds)
        missed = _round_of_the_smallest(targets[0], rounds)
        self._misses_the_smallest = bool(missed and settings.rounds)
        if missed and not settings.rounds:
            settings = settings.model_copy(update={"rounds": [*rounds, missed]})
        if arm.real_run:
            settings = settings.model_copy(update={"updates": 1})
        self._settings, self._protocol = settings, targets[0].protocol()
        self._names = arm.client_names
        self.rounds = _rounds(settings, recipe.federation.rounds)
        self.attacker = _attacker(recipe, own_rows, settings, targets[0].seed)
        self._sent = {
            target: SentUpdates(target, self.rounds, settings.updates) for target in targets
        }
        kinds, model = [ReconstructionAttack], recipe.model
        offered = with_own_attacks(QUESTION, ATTACKS, settings.extra_attacks, base, kinds)
        wanted = [a for a in offered if a.suits(model.task) and self._is_asked_for(a)]
        self._unfit = [
            f"{a.name} does not apply: {why}." for a in wanted if (why := a.why_unfit(model))
        ]
        attacks, self._skipped = fitting(wanted, model), dict[str, str]()
        if any(isinstance(a, GradientMatching) for a in attacks) and not is_twice_differentiable(
            model
        ):
            self._skipped[GradientMatching.name] = "the model cannot be differentiated twice"
        self._attacks = [attack for attack in attacks if attack.name not in self._skipped]
        self.attempts = [attempt for attack in self._attacks for attempt in self._attempts(attack)]
        if isinstance(source, RecordedRun) and source.hides_updates:
            # The site's own recording holds an update that nobody else saw.
            self.attempts = [attempt for attempt in self.attempts if attempt.observer != "server"]
        guessing = [attack for attack in self._attacks if not isinstance(attack, LabelCounts)]
        self._controls = {
            a: {kind: self._rehearsals(a, kind) for kind in _CONTROLS} for a in guessing
        }
        first, sent = self.rounds[0], self._sent[targets[0]]
        decoy = DecoyUpdate(self.attacker, sent, first)
        self._decoys = {
            attack: AttackJob(
                self.attacker, targets[0], decoy, "0", attack, self._tuning(attack, first)
            )
            for attack in guessing
            if attack.observer != "malicious-server"
        }

    def jobs(self) -> Sequence[Job]:
        controls = (job for own in self._controls.values() for jobs in own.values() for job in jobs)
        attacks = (job for attempt in self.attempts for job in attempt.jobs)
        return [*attacks, *controls, *self._decoys.values()]

    def summary(self) -> Sequence[str]:
        noun = "rounds" if len(self.rounds) > 1 else "round"
        rounds = f"{noun} {listing(list(map(str, self.rounds)))}"
        names = listing(list(dict.fromkeys(attempt.name for attempt in self.attempts)), 8)
        return [
            f"Reconstruction: {names or 'no attack'} in {rounds}, by an attacker with "
            f"{plural(len(self.attacker.own_rows), 'record')} of its own.",
            *self._unfit,
        ]

    def flags(self) -> Sequence[Flag]:
        recipe, flags = self.attacker.recipe, []
        if recipe.federation.optimizer != "sgd" or recipe.own_loop:
            flags.append(Flag("reconstruction-works", _ADAPTIVE, QUESTION, "participant"))
        if self._misses_the_smallest:
            flags.append(Flag("every-client-judged", _SMALLEST_MISSED, QUESTION, "participant"))
        return flags

    def warnings(self) -> Sequence[str]:
        warnings = []
        clients = len(np.unique(next(iter(self._sent)).candidate_set.holders))
        if clients > (most := self._settings.updates) and not self._protocol.shows_sums_only:
            warnings.append(
                f"Reconstruction attacks the {most:,} smallest of {clients:,} clients. Raise "
                "reconstruction.updates for more."
            )
        return warnings

    def judge(self, outputs: Outputs) -> Judgement:
        judgement = Judgement(unfit=list(self._unfit))
        works = {
            kind: [
                attack for attack, own in self._controls.items() if _rebuilds(own[kind], outputs)
            ]
            for kind in _CONTROLS
        }
        for attempt in self.attempts:
            judgement.extend(self._judge_attempt(attempt, outputs))
        for name, reason in self._skipped.items():
            judgement.extend(Judgement.skipped(QUESTION, "participant", name, reason))
        judgement.controls += [self._negative_control(outputs), _positive_control(works["plain"])]
        judgement.flags += self._weak_spots(works["plain"], works["few"], outputs)
        return judgement

    def _is_asked_for(self, attack: ReconstructionAttack) -> bool:
        return attack.observer != "malicious-server" or self._settings.malicious

    def _attempts(self, attack: ReconstructionAttack) -> Iterator[Attempt]:
        protocol, count = self._protocol, min(self._settings.updates, self._protocol.clients)
        if attack.observer != "malicious-server":
            receiver = protocol.credited(protocol.recipient("updates"))
            slots = list(map(str, range(1 if protocol.shows_sums_only else count)))
            # Behind secure aggregation, a participant's mean of the others shows more than the sum.
            if receiver == "server" or (protocol.has_server and protocol.shows_sums_only):
                yield Attempt(attack, "participant", attack.name, self._on_sent(attack, [PEERS]))
                receiver = "server"
            yield Attempt(attack, receiver, attack.name, self._on_sent(attack, slots))
        is_singled_out = self._settings.malicious and protocol.shows_sums_only
        if attack.observer == "malicious-server" or is_singled_out:
            is_trap = attack.observer == "malicious-server"
            name = attack.name if is_trap else _SINGLED_OUT + attack.name
            yield Attempt(attack, "malicious-server", name, self._on_extracted(attack, count))

    def _on_sent(self, attack: ReconstructionAttack, slots: Sequence[str]) -> tuple[AttackJob, ...]:
        return tuple(
            AttackJob(self.attacker, target, sent, f"{n}/{slot}", attack, self._tuning(attack, n))
            for target, sent in self._sent.items()
            for n in self.rounds
            for slot in slots
        )

    def _on_extracted(self, attack: ReconstructionAttack, count: int) -> tuple[AttackJob, ...]:
        """It needs only one round. Other attacks than its own leave the target's model as it is."""
        number, tuning = self.rounds[0], self._tuning(attack, self.rounds[0])
        return tuple(
            AttackJob(self.attacker, target, update, "0", attack, tuning)
            for target, sent in self._sent.items()
            for slot in range(count)
            for update in [ExtractedUpdate(self.attacker, sent, number, slot, attack, tuning)]
        )

    def _tuning(self, attack: ReconstructionAttack, number: int) -> tuple[Job, ...]:
        jobs = self._rehearsals(attack, "like", number)
        return jobs if len(jobs) > 1 else ()

    def _rehearsals(
        self, attack: ReconstructionAttack, kind: RehearsalKind, number: int | None = None
    ) -> tuple[RehearsalJob, ...]:
        """One for each of the attack's choices."""
        given = self.attacker, next(iter(self._sent.values())), number or self.rounds[0], kind
        update, jobs = Rehearsal(*given), []
        for options in attack.choices(self.attacker.recipe.model, update.training):
            sends = attack.observer == "malicious-server"
            own = replace(update, attack=attack, options=options) if sends else update
            jobs.append(RehearsalJob(own, attack, options))
        return tuple(jobs)

    def _judge_attempt(self, attempt: Attempt, outputs: Outputs) -> Judgement:
        results = [(job.target, outputs[job]) for job in attempt.jobs if outputs[job]]
        if isinstance(attempt.attack, LabelCounts):
            counted = [output for _, output in results]
            return judge_counts(attempt.name, attempt.observer, counted) if counted else Judgement()
        if (attacked := Attacked.of(results)) is None:
            reason = f"there is no update to attack in round {listing(list(map(str, self.rounds)))}"
            return Judgement.skipped(QUESTION, attempt.observer, attempt.name, reason)
        return judge_guesses(attempt.name, attempt.observer, attacked, self._names)

    def _negative_control(self, outputs: Outputs) -> Control:
        confidence = corrected(1 - _FALSE_ALARM, len(self._decoys))
        found = {a.name: Attacked.of([(j.target, outputs[j])]) for a, j in self._decoys.items()}
        alarms = [
            name
            for name, attacked in found.items()
            if attacked and (attacked.share("rebuilt", confidence).low or 0) > 0
        ]
        who = listing(alarms) or "No attack"
        detail = f"{who} rebuilt the members from an update that was trained on other coins."
        return Control(question=QUESTION, kind="negative", held=not alarms, detail=detail)

    def _weak_spots(
        self,
        on_plain: Sequence[ReconstructionAttack],
        on_real: Sequence[ReconstructionAttack],
        outputs: Outputs,
    ) -> Iterator[Flag]:
        """That an attack finds nothing counts only if it works on this model and this training."""
        honest = [attack for attack in on_real if attack.observer != "malicious-server"]
        if on_plain and not honest:
            reason = (
                "Reconstruction is not tested: no attack rebuilds even one of two records through "
                "this training, with no defence."
            )
            yield Flag("reconstruction-works", reason, QUESTION, "participant")
        if self._settings.malicious and len(honest) == len(on_real):
            reason = "A server that alters the model is not tested: no trap works on this model."
            yield Flag("reconstruction-works", reason, QUESTION, "malicious-server")
        jobs = [job for attempt in self.attempts for job in attempt.jobs if "/" in job.slot]
        attacked = {int(job.slot.partition("/")[0]) for job in jobs if outputs[job]}
        if lacking := [str(number) for number in self.rounds if jobs and number not in attacked]:
            reason = f"Round {listing(lacking)} holds no update that could be attacked."
            yield Flag("attacks-finished", reason, QUESTION, "participant")


def _round_of_the_smallest(target: FederationJob, attacked: Sequence[int]) -> int | None:
    """One in which a client trains that is clearly smaller than any of the attacked rounds."""
    federation = target.recipe.federation
    if not isinstance(target, SimulatedJob) or federation.client_fraction == 1:
        return None
    sizes = [len(own) for own in target.clients]
    seed = target.seed if target.sampling_seed is None else target.sampling_seed

    def smallest(number: int) -> float:
        drawn = drawn_clients(federation, len(sizes), seed, number)
        return min((sizes[client] for client in drawn if sizes[client]), default=math.inf)

    best = min(range(1, federation.rounds + 1), key=smallest)
    return best if smallest(best) < _CLEARLY_SMALLER * min(map(smallest, attacked)) else None


def _rounds(settings: ReconstructionSettings, last: int) -> tuple[int, ...]:
    if beyond := [number for number in settings.rounds or () if number > last]:
        cause = f"round {beyond[0]:,} is not trained, since there are {last:,}"
        raise InputError.at("reconstruction.rounds", cause, f"Name rounds from 1 to {last:,}")
    return tuple(sorted(set(settings.rounds or (1, last))))


def _attacker(recipe: Recipe, rows: Ints, settings: ReconstructionSettings, seed: int) -> Attacker:
    if len(rows) < _FEWEST_OWN:
        cause = f"the attacker would have only {plural(len(rows), 'record')} of its own"
        raise InputError.at(QUESTION, cause, "Hold out more test records")
    room = max(_FEWEST_OWN, _MOST_OWN_VALUES // recipe.dataset.features[0].size)
    rows = rows[: min(_MOST_OWN, room)]
    rehearsed = min(len(rows) // 3, _MOST_REHEARSED)
    return Attacker(recipe, rows, rehearsed, settings, derive_seed(seed, QUESTION))


def _rebuilds(jobs: Sequence[Job], outputs: Outputs) -> bool:
    return any((outputs[job]["ratios"] < _CLEARLY).any() for job in jobs)


def _positive_control(working: Sequence[ReconstructionAttack]) -> Control:
    who = listing([attack.name for attack in working]) or "No attack"
    detail = f"{who} rebuilt one record from one step of SGD on this model."
    return Control(question=QUESTION, kind="positive", held=bool(working), detail=detail)

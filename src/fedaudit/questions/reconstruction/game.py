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
from fedaudit.questions.reconstruction.controls import Controls, tuning_of
from fedaudit.questions.reconstruction.findings import Attacked, judge_counts, judge_guesses
from fedaudit.questions.reconstruction.jobs import AttackJob
from fedaudit.questions.reconstruction.made_updates import ExtractedUpdate
from fedaudit.questions.reconstruction.noise import NoiseJob, noise_table
from fedaudit.questions.reconstruction.question import ReconstructionSettings
from fedaudit.questions.reconstruction.regurgitation import Regurgitation
from fedaudit.questions.reconstruction.updates import (
    PEERS,
    RELEASED,
    Attacker,
    SentUpdates,
)
from fedaudit.sources.jobs import FederationJob, SimulatedJob
from fedaudit.sources.recipe import Recipe
from fedaudit.sources.recorded.run import RecordedRun
from fedaudit.support.arrays import Ints
from fedaudit.support.errors import InputError
from fedaudit.support.seeding import derive_seed

QUESTION = "reconstruction"
_MOST_OWN, _MOST_REHEARSED, _FEWEST_OWN = 1000, 256, 8
_MOST_OWN_VALUES = 2**26
_SINGLED_OUT = "singled-out-"
_CLEARLY_SMALLER = 0.7
_SMALLEST_MISSED = (
    "The smallest client, whose records are the easiest to rebuild, trains in none of the rounds "
    "that are attacked. Remove reconstruction.rounds to include it."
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
        source, recipe = arm.source, arm.recipe
        if settings.malicious and not recipe.federation.has_server:
            cause = f"'{recipe.federation.topology}' has no server"
            raise InputError.at("reconstruction.malicious", cause, "Remove it")
        targets, own_rows = source.with_attacker_records()
        self._has_rounds = "participant" in source.observers
        self.rounds = _rounds(settings, recipe.federation.rounds) if self._has_rounds else (1,)
        missed = _round_of_the_smallest(targets[0], self.rounds)
        self._misses_the_smallest = bool(missed and settings.rounds)
        if missed and not settings.rounds:
            self.rounds = tuple(sorted((*self.rounds, missed)))
        if arm.real_run:
            cheats = settings.malicious and self._has_rounds
            settings = settings.model_copy(update={"updates": 1, "malicious": cheats})
        self._settings, self._protocol = settings, targets[0].protocol()
        self._names = arm.client_names
        self.attacker = _attacker(recipe, own_rows, settings, targets[0].seed)
        self._sent = [
            SentUpdates(target, self.rounds, settings.updates, knows_start=self._has_rounds)
            for target in targets
        ]
        attacks = self._choose_attacks(arm)
        self.attempts = [attempt for attack in attacks for attempt in self._attempts(attack)]
        if isinstance(source, RecordedRun) and source.hides_updates:
            # The site's own recording holds an update that nobody else saw.
            self.attempts = [attempt for attempt in self.attempts if attempt.observer != "server"]
        self._recital = None
        if recipe.model.task.reads == "tokens":
            self._recital = Regurgitation(self.attacker, self._sent, arm.query_defenses)
        guessing = [attack for attack in attacks if not isinstance(attack, LabelCounts)]
        self._controls = Controls(self.attacker, self._sent[0], guessing, self._has_rounds)
        self._noise = [
            NoiseJob(self.attacker, self._sent[0], number)
            for number in self.rounds
            if recipe.defenses and self._has_rounds
        ]

    def jobs(self) -> Sequence[Job]:
        attacks = (job for attempt in self.attempts for job in attempt.jobs)
        recital = self._recital.jobs() if self._recital else ()
        return [*attacks, *recital, *self._controls.jobs(), *self._noise]

    def summary(self) -> Sequence[str]:
        noun = "rounds" if len(self.rounds) > 1 else "round"
        where = "on the released model"
        if self._has_rounds:
            where = f"in {noun} {listing(list(map(str, self.rounds)))} and {where}"
        names = list(dict.fromkeys(attempt.name for attempt in self.attempts))
        names += [Regurgitation.name] if self._recital else []
        return [
            f"Reconstruction: {listing(names, 8) or 'no attack'} {where}, by an attacker with "
            f"{plural(len(self.attacker.own_rows), 'record')} of its own.",
            *self._unfit,
        ]

    def flags(self) -> Sequence[Flag]:
        flags = self._controls.flags_before()
        if self._misses_the_smallest:
            flags.append(Flag("every-client-judged", _SMALLEST_MISSED, QUESTION, "participant"))
        return flags

    def warnings(self) -> Sequence[str]:
        clients = len(np.unique(self._sent[0].source.candidate_set.holders))
        if clients <= (most := self._settings.updates) or self._protocol.shows_sums_only:
            return []
        return [
            f"Reconstruction attacks the {most:,} smallest of {clients:,} clients. Raise "
            "reconstruction.updates for more."
        ]

    def judge(self, outputs: Outputs) -> Judgement:
        judgement = Judgement(unfit=list(self._unfit))
        for attempt in self.attempts:
            judgement.extend(self._judge_attempt(attempt, outputs))
        for name, reason in self._skipped.items():
            judgement.extend(Judgement.skipped(QUESTION, "outsider", name, reason))
        if self._recital:
            judgement.extend(self._recital.judge(outputs))
        judgement.extend(self._controls.judge(outputs))
        judgement.exhibits += noise_table(self._noise, outputs)
        jobs = [job for attempt in self.attempts for job in attempt.jobs if "/" in job.slot]
        attacked = {int(job.slot.partition("/")[0]) for job in jobs if outputs[job]}
        if lacking := [str(number) for number in self.rounds if jobs and number not in attacked]:
            reason = f"Round {listing(lacking)} holds no update that could be attacked."
            judgement.flags.append(Flag("attacks-finished", reason, QUESTION, "participant"))
        return judgement

    def _choose_attacks(self, arm: Arm) -> list[ReconstructionAttack]:
        """Return the attacks that will run, and note why each other one will not."""
        model, own = arm.recipe.model, self._settings.extra_attacks
        wanted = [
            attack
            for attack in with_own_attacks(
                QUESTION, ATTACKS, own, arm.spec.base, [ReconstructionAttack]
            )
            if attack.suits(model.task) and (self._has_rounds or attack.reads_released)
            if attack.observer != "malicious-server" or self._settings.malicious
        ]
        self._unfit = [
            f"{a.name} does not apply: {why}." for a in wanted if (why := a.why_unfit(model))
        ]
        self._skipped = {
            attack.name: "the model cannot be differentiated twice"
            for attack in fitting(wanted, model)
            if isinstance(attack, GradientMatching) and not is_twice_differentiable(model)
        }
        return [attack for attack in fitting(wanted, model) if attack.name not in self._skipped]

    def _attempts(self, attack: ReconstructionAttack) -> Iterator[Attempt]:
        protocol, count = self._protocol, min(self._settings.updates, self._protocol.clients)
        is_trap = attack.observer == "malicious-server"
        if attack.reads_released:
            tuning = self._tuning(attack, None)
            jobs = (
                AttackJob(self.attacker, s.source, s, RELEASED, attack, tuning) for s in self._sent
            )
            yield Attempt(attack, "outsider", attack.name, tuple(jobs))
        if self._has_rounds and not is_trap:
            receiver = protocol.credited(protocol.recipient("updates"))
            sums = min(count, protocol.settings.colluders + 1)
            slots = list(map(str, range(sums if protocol.shows_sums_only else count)))
            # Behind secure aggregation, a participant's mean of the others shows more than the sum.
            if receiver == "server" or (protocol.has_server and protocol.shows_sums_only):
                yield Attempt(attack, "participant", attack.name, self._on_sent(attack, [PEERS]))
                receiver = "server"
            yield Attempt(attack, receiver, attack.name, self._on_sent(attack, slots))
        if is_trap or (self._settings.malicious and protocol.shows_sums_only):
            name = attack.name if is_trap else _SINGLED_OUT + attack.name
            yield Attempt(attack, "malicious-server", name, self._on_extracted(attack, count))

    def _on_sent(self, attack: ReconstructionAttack, slots: Sequence[str]) -> tuple[AttackJob, ...]:
        return tuple(
            AttackJob(
                self.attacker, sent.source, sent, f"{n}/{slot}", attack, self._tuning(attack, n)
            )
            for sent in self._sent
            for n in self.rounds
            for slot in slots
        )

    def _on_extracted(self, attack: ReconstructionAttack, count: int) -> tuple[AttackJob, ...]:
        """Return a cheating server's jobs, which need only the first of the rounds."""
        number, tuning = self.rounds[0], self._tuning(attack, self.rounds[0])
        return tuple(
            AttackJob(self.attacker, sent.source, update, "0", attack, tuning)
            for sent in self._sent
            for slot in range(count)
            for update in [ExtractedUpdate(self.attacker, sent, number, slot, attack, tuning)]
        )

    def _tuning(self, attack: ReconstructionAttack, number: int | None) -> tuple[Job, ...]:
        return tuning_of(self.attacker, self._sent[0], attack, number)

    def _judge_attempt(self, attempt: Attempt, outputs: Outputs) -> Judgement:
        results = [(job.target, outputs[job]) for job in attempt.jobs if outputs[job]]
        if isinstance(attempt.attack, LabelCounts):
            counted = [output for _, output in results]
            return judge_counts(attempt.name, attempt.observer, counted) if counted else Judgement()
        if (attacked := Attacked.of(results)) is None:
            reason = f"there is no update to attack in round {listing(list(map(str, self.rounds)))}"
            return Judgement.skipped(QUESTION, attempt.observer, attempt.name, reason)
        if attempt.observer == "outsider":
            # All clients' records share the one released model.
            attacked = replace(attacked, clusters=attacked.clusters // (attacked.holders.max() + 1))
        return judge_guesses(attempt.name, attempt.observer, attacked, self._names)


def _round_of_the_smallest(target: FederationJob, attacked: Sequence[int]) -> int | None:
    """Return a round with a client that is clearly smaller than any in the attacked rounds."""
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

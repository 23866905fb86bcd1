"""Reference models that one site can train: on its records alone, and inside the recorded run."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Self

import numpy as np

from fedaudit.attacks.membership.attack import MembershipAttack, QueryAttack, RoundAttack, Signals
from fedaudit.data.partition import PartitionSettings, partition
from fedaudit.federation.recording.reader import Recording
from fedaudit.jobs.job import Job, Output, Outputs
from fedaudit.questions.membership.candidates import CandidateSet
from fedaudit.questions.membership.federations import Federations
from fedaudit.questions.membership.positions import AttackAssignment, AttackerPosition
from fedaudit.questions.membership.query_job import QueryJob
from fedaudit.questions.membership.training_job import TrainingJob
from fedaudit.questions.membership.watching import Watcher
from fedaudit.questions.recipe import Recipe
from fedaudit.site.model import FittedModel
from fedaudit.site.site import Site
from fedaudit.support.arrays import Bools, Ints
from fedaudit.support.seeding import stream

_MOST_LOCAL_CLIENTS = 4


def draw_candidates(site: Site) -> CandidateSet:
    """The site's members and non-members as candidates, shared among a few local clients."""
    dataset, seed = site.dataset, site.spec.seed
    clients = PartitionSettings(clients=min(site.recording.site_count, _MOST_LOCAL_CLIENTS))
    pool = np.concatenate([dataset.train, dataset.test])
    shares = partition(dataset, clients, stream(seed, "local clients"), pool)
    candidate_set = CandidateSet.draw(
        dataset, shares, site.spec.attacking.candidates, stream(seed, "candidates")
    )
    always = tuple(rows[np.isin(rows, dataset.train)] for rows in candidate_set.always)
    return replace(candidate_set, always=always)


def watches_on(attacks: Sequence[MembershipAttack], holders: Ints) -> tuple[AttackAssignment, ...]:
    """Each attack from one vantage on all candidates, so that all models' signals line up."""
    vantage = AttackerPosition(None, tuple(map(int, np.unique(holders))))
    return tuple(AttackAssignment(attack, attack.observer, (vantage,)) for attack in attacks)


@dataclass(frozen=True, eq=False)
class ReplayJob(TrainingJob):
    """The recorded run again, with the site's updates swapped for ones on other coins.

    The other sites' steps stand in for their data, which the site does not have. It takes the
    site's updates to part those steps from the whole, so this is an attack of the server's.
    """

    recording: Recording = field(kw_only=True)
    site: int = field(kw_only=True)
    model: FittedModel = field(kw_only=True)

    def run(self, inputs: Sequence[Output], device: str) -> Output:
        simulator = self.simulator(device)
        candidates, holders = (
            self.candidate_set.candidates(self.recipe.dataset),
            self.candidate_set.holders,
        )
        watcher = Watcher(simulator.network, candidates, holders, self.watches, simulator.settings)
        for number, real in enumerate(self.recording.rounds(self.model.pack, self.site), 1):
            before, sent = simulator.models, real.sent.to(device)
            step = (real.after - real.before).to(device)
            if real.senders:
                recorded = sent - real.before.to(device)
                sent = simulator.train(number, [0]) if len(self.clients[0]) else before
                step += real.counts[0] / real.total_count * (sent - before - recorded)
            simulator.models = self.model.layout.made_valid((before + step)[0])[None]
            watcher.observe(
                replace(
                    real,
                    number=number,
                    before=before,
                    after=simulator.models,
                    senders=(0,) * len(sent),
                    sent=sent,
                )
            )
        return {
            "models": simulator.models.cpu().numpy(),
            "heard": np.ones(1),
            "left_out": np.zeros(1),
            **watcher.signals(),
        }


@dataclass(frozen=True, eq=False)
class References:
    """Trainings on coins of the attacker's own, each with the queries to its final model."""

    trainings: tuple[TrainingJob, ...]
    attacks: tuple[MembershipAttack, ...]

    @classmethod
    def local(
        cls, site: Site, candidate_set: CandidateSet, attacks: Sequence[MembershipAttack]
    ) -> tuple[Self, Self]:
        """Small federations of the site's records alone: the references, and a decoy."""
        federations = _federations(site, candidate_set)
        calibrated = [attack for attack in attacks if attack.min_references]
        decoys = federations.decoys if federations.references else ()
        return cls._watched(federations.references, calibrated), cls._watched(decoys, attacks)

    @classmethod
    def replayed(
        cls, site: Site, candidate_set: CandidateSet, attacks: Sequence[MembershipAttack]
    ) -> Self:
        whole = replace(
            candidate_set,
            holders=np.zeros_like(candidate_set.holders),
            always=(np.concatenate(candidate_set.always),),
        )
        replays = [
            ReplayJob(
                **{own.name: getattr(job, own.name) for own in fields(job)},
                recording=site.recording,
                site=site.index,
                model=site.model,
            )
            for job in _federations(site, whole).references
        ]
        return cls._watched(replays, attacks)

    @classmethod
    def _watched(cls, jobs: Sequence[TrainingJob], attacks: Sequence[MembershipAttack]) -> Self:
        in_rounds = [attack for attack in attacks if isinstance(attack, RoundAttack)]
        watched = (
            replace(job, watches=watches_on(in_rounds, job.candidate_set.holders)) for job in jobs
        )
        return cls(tuple(watched), tuple(attacks))

    @property
    def coins(self) -> Bools:
        return np.array([job.coins for job in self.trainings])

    def jobs(self) -> list[Job]:
        return [*self.trainings, *(query_job(job, self.attacks) for job in self.trainings)]

    def signals(self, outputs: Outputs) -> list[Signals]:
        return [{**outputs[job], **outputs[query_job(job, self.attacks)]} for job in self.trainings]


def query_job(training: TrainingJob, attacks: Sequence[MembershipAttack]) -> QueryJob:
    asking = [attack for attack in attacks if isinstance(attack, QueryAttack)]
    return QueryJob(training, (), watches_on(asking, training.candidate_set.holders))


def local_recipe(site: Site, candidate_set: CandidateSet) -> Recipe:
    as_recorded = {"rounds": site.rounds, "topology": "server", "client_fraction": 1.0}
    federation = site.spec.federation.model_copy(update=as_recorded)
    candidates = np.bincount(candidate_set.holders, minlength=len(candidate_set.always))
    sizes = tuple(
        int(n) + len(rows) for n, rows in zip(candidates, candidate_set.always, strict=True)
    )
    return Recipe(site.dataset, site.model.factory, federation, sizes)


def _federations(site: Site, candidate_set: CandidateSet) -> Federations:
    count = site.spec.attacking.reference_models
    return Federations(
        local_recipe(site, candidate_set), candidate_set, site.spec.seed, 0, count, has_decoy=True
    )

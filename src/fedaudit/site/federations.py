"""The three sources of rounds at a site: the recording, local federations, and replays."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
from torch import Tensor

from fedaudit.attacks.attack import Attack, QueryAttack, RoundAttack
from fedaudit.attacks.membership.trajectory import PeerTrajectory
from fedaudit.data.dataset import Dataset
from fedaudit.data.partition import PartitionSettings, partition
from fedaudit.data.store import digest_of
from fedaudit.federation.defense import Defense
from fedaudit.federation.guarantee import Observer
from fedaudit.federation.network import Network
from fedaudit.federation.recording.format import RoundEntry
from fedaudit.federation.recording.inference import is_mean
from fedaudit.federation.recording.reader import Recording
from fedaudit.federation.round import Round
from fedaudit.federation.view import FederationProtocol
from fedaudit.site.site import Site
from fedaudit.sources.candidates import CandidateSet
from fedaudit.sources.federations import Federations, Role
from fedaudit.sources.jobs import FederationJob, SimulatedJob
from fedaudit.sources.positions import AttackAssignment, AttackerPosition
from fedaudit.sources.recipe import Recipe
from fedaudit.sources.recorded.model import FittedModel
from fedaudit.support.arrays import Bools, Ints
from fedaudit.support.seeding import stream

_MOST_LOCAL_CLIENTS = 4


@dataclass(frozen=True, eq=False)
class RecordedRun:
    """A recording, read with one site's network."""

    recording: Recording
    site: int
    model: FittedModel
    sees_others: bool

    @classmethod
    def of(cls, site: Site) -> Self:
        return cls(site.recording, site.index, site.model, site.sees_others)

    @property
    def fingerprint(self) -> str:
        """The manifest names every round's file by its checksum, and those name the models."""
        manifest = self.recording.manifest.model_dump_json()
        return digest_of(manifest, self.site, self.model.fingerprint)

    def read(self, network: Network, show: Callable[[RoundEntry, Round], None]) -> Tensor:
        """Show the rounds before any divergence, and give the last model that holds numbers."""
        recording, final = self.recording, network.initial
        rounds = recording.rounds(lambda arrays: self.model.pack(arrays).to(network.device))
        for entry in recording.entries:
            played = next(rounds)
            if not (played.before.isfinite().all() and played.after.isfinite().all()):
                break
            show(entry, played)
            final = played.after[0]
            del played  # Or two rounds would be in memory at once.
        latest = self.latest(network)
        return latest if latest.isfinite().all() else final

    def latest(self, network: Network) -> Tensor:
        return self.model.pack(self.recording.latest_model()).to(network.device)

    def was_mean(self, entry: RoundEntry, played: Round) -> bool:
        """Whether the round released the plain mean of its updates."""
        end = self.model.layout.parameters
        return is_mean(played, end) if self.sees_others else bool(entry.is_mean)

    def as_simulated(self, entry: RoundEntry, played: Round) -> Round:
        """Numbered from 1, with the published clip norm, and with counts that attacks can trust."""
        if self.site in played.senders:
            if not self.sees_others and not self._shows_the_others(entry, played):
                # The step would give a false mean of the others: take the update alone.
                played = replace(played, total_count=played.counts[0])
            if not all(played.counts):
                senders = len(played.counts)
                played = replace(played, counts=(1,) * senders, total_count=senders)
        claim = self.recording.manifest.claim
        notes = {"clip_norm": claim.clip_norm} if claim and claim.clip_norm else {}
        number = played.number - self.recording.initial.round
        return replace(played, number=number, notes={**notes, **played.notes}, left_out=())

    def _shows_the_others(self, entry: RoundEntry, played: Round) -> bool:
        """A site alone cannot check the mean, but sees whether the step went its own way."""
        if self.recording.manifest.recorded_by == "server":
            return self.was_mean(entry, played)
        return bool((played.sent - played.after).norm() < (played.sent - played.before).norm())


@dataclass(frozen=True, eq=False, kw_only=True)
class RecordedJob(FederationJob):
    """The real run. Its mask is the site's own split into trained and held-out records."""

    source: RecordedRun
    rules: FederationProtocol

    def play(self, network: Network, show: Callable[[Round], None]) -> Tensor:
        source = self.source
        return source.read(network, lambda *kept: show(source.as_simulated(*kept)))[None]

    @property
    def trained_share(self) -> float:
        return 0.0

    def protocol(self, query_defenses: tuple[Defense, ...] = ()) -> FederationProtocol:
        return self.rules

    def judged(self, heard: Ints) -> Bools:
        return np.ones(len(self.mask), dtype=np.bool_)


@dataclass(frozen=True, eq=False, kw_only=True)
class ReplayJob(SimulatedJob):
    """The recorded run again, with the site's updates swapped for ones on another mask.

    The other sites' steps stand in for their data, which the site does not have. Only the server
    can tell those steps from the site's, so attacks that rest on replays are the server's.
    """

    source: RecordedRun

    def play(self, network: Network, show: Callable[[Round], None]) -> Tensor:
        simulator, device, source = self.simulator(network), network.device, self.source
        for number, real in enumerate(source.recording.rounds(source.model.pack, source.site), 1):
            before, sent = simulator.models, real.sent.to(device)
            step = (real.after - real.before).to(device)
            if real.senders:
                recorded = sent - real.before.to(device)
                sent = simulator.train(number, [0]) if len(self.clients[0]) else before
                step += real.counts[0] / real.total_count * (sent - before - recorded)
            after = simulator.models = network.layout.made_valid((before + step)[0])[None]
            own = replace(real, senders=(0,) * len(sent), sent=sent)
            show(replace(own, number=number, before=before, after=after))
        return simulator.models


@dataclass(frozen=True, eq=False)
class LocalFederations(Federations):
    """Small federations of the site's records alone, which stand in for the real one."""

    calibration_count: ClassVar[int] = 0
    """An attack that needs no references gets none, so that no approximation touches it."""

    @cached_property
    def assignments(self) -> tuple[AttackAssignment, ...]:
        """Each from one position on all the candidates, so that all sources' signals line up."""
        holders = tuple(map(int, np.unique(self.candidate_set.holders)))
        return tuple(
            AttackAssignment(attack, observer, (AttackerPosition(self.node(observer), holders),))
            for attack in self.attacks
            if (observer := attack.observer_in(self.protocol))
        )

    def node(self, observer: Observer) -> int | None:
        return None

    def asked_with(self, assignment: AttackAssignment) -> tuple[AttackAssignment, ...]:
        return tuple(own for own in self.assignments if isinstance(own.attack, QueryAttack))


@dataclass(frozen=True, eq=False)
class ReplayedFederations(LocalFederations):
    source: RecordedRun = field(kw_only=True)

    def job(self, role: Role, index: int) -> FederationJob:
        plain = super().job(role, index)
        same = {own.name: getattr(plain, own.name) for own in fields(plain)}
        return ReplayJob(**same, source=self.source)


@dataclass(frozen=True, eq=False)
class RecordedFederations(LocalFederations):
    """The one target, and no other."""

    site: Site = field(kw_only=True)
    is_exact: bool = field(kw_only=True)

    @cached_property
    def protocol(self) -> FederationProtocol:
        settings, sites = self.recipe.federation, self.site.recording.site_count
        is_alone = _sends_alone(self.site)
        return FederationProtocol(
            settings, sites, is_exact=self.is_exact, has_lone_senders=is_alone
        )

    def node(self, observer: Observer) -> int | None:
        """The participant who attacks is the largest, who can take the most out of the mean."""
        site = self.site
        others = sorted(site.counts.keys() - {site.index})
        if observer != "participant" or not site.sees_others or not others:
            return None
        return max(others, key=site.counts.__getitem__)

    def job(self, role: Role, index: int) -> FederationJob:
        return RecordedJob(
            self.recipe,
            self.candidate_set,
            np.isin(self.candidate_set.rows, self.recipe.dataset.train),
            self.seed,
            tuple(own for own in self.assignments if isinstance(own.attack, RoundAttack)),
            source=RecordedRun.of(self.site),
            rules=self.protocol,
        )


def local_candidates(dataset: Dataset, clients: int, count: int | None, seed: int) -> CandidateSet:
    """Members and non-members together, shared out among the clients of local federations."""
    settings = PartitionSettings(clients=min(clients, _MOST_LOCAL_CLIENTS))
    pool = np.concatenate([dataset.train, dataset.test])
    shares = partition(dataset, settings, stream(seed, "local clients"), pool)
    drawn = CandidateSet.draw(dataset, shares, count, stream(seed, "candidates"))
    return replace(drawn, always=tuple(rows[np.isin(rows, dataset.train)] for rows in drawn.always))


def site_federations(
    site: Site, attacks: tuple[Attack, ...], defenses: tuple[Defense, ...], *, is_exact: bool
) -> tuple[RecordedFederations, LocalFederations, ReplayedFederations]:
    """All on the same candidates. `defenses` are those that the site trained under."""
    seed, settings = site.spec.seed, site.spec.attacking
    shared = local_candidates(site.dataset, site.recording.site_count, settings.candidates, seed)
    real, replayed = held_by(shared, site.index), held_by(shared, 0)
    count, recipe = settings.reference_models, site_recipe(site, defenses)
    calibrated = tuple(a for a in attacks if a.min_references and a.name != PeerTrajectory.name)
    plain, source = sized_for(replace(recipe, defenses=()), real), RecordedRun.of(site)
    return (
        RecordedFederations(plain, real, seed, 1, 0, attacks, site=site, is_exact=is_exact),
        LocalFederations(sized_for(recipe, shared), shared, seed, 0, count, attacks, (), count > 0),
        ReplayedFederations(
            sized_for(recipe, replayed), replayed, seed, 0, count, calibrated, source=source
        ),
    )


def held_by(candidates: CandidateSet, client: int) -> CandidateSet:
    always = np.concatenate(candidates.always)
    holders = np.full_like(candidates.holders, client)
    return replace(candidates, holders=holders, always=(*[always[:0]] * client, always))


def site_recipe(site: Site, defenses: tuple[Defense, ...]) -> Recipe:
    """The site alone, training as its spec says. The recording has the say on all else."""
    as_recorded = {"rounds": site.rounds, "topology": "server", "client_fraction": 1.0}
    as_recorded |= {"secure_aggregation": False, "local_layers": []}
    federation = site.spec.federation.model_copy(update=as_recorded)
    sizes = (site.reported_records or len(site.dataset.train),)
    return Recipe(site.dataset, site.model.factory, federation, sizes, defenses, site.own_loop)


def sized_for(recipe: Recipe, candidates: CandidateSet) -> Recipe:
    drawn = np.bincount(candidates.holders, minlength=len(candidates.always))
    sizes = tuple(int(n) + len(rows) for n, rows in zip(drawn, candidates.always, strict=True))
    return replace(recipe, client_sizes=sizes)


def _sends_alone(site: Site) -> bool:
    """Whether it was the only sender in at least half of its rounds."""
    alone = [
        len(entry.updates) == 1 and update.count == entry.total_count
        for entry in site.recording.entries
        for update in entry.updates
        if update.site == site.index
    ]
    return bool(alone) and 2 * sum(alone) >= len(alone)

"""A recording's rounds as the attacks meet them: as they were, and replayed on other members."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from torch import Tensor

from fedaudit.data.store import digest_of
from fedaudit.federation.defense import Defense
from fedaudit.federation.network import Network
from fedaudit.federation.recording.format import RoundEntry
from fedaudit.federation.recording.inference import is_mean
from fedaudit.federation.recording.reader import Recording
from fedaudit.federation.round import Round
from fedaudit.federation.view import FederationProtocol
from fedaudit.sources.jobs import FederationJob, SimulatedJob, resumable
from fedaudit.sources.recorded.model import FittedModel
from fedaudit.sources.recorded.site import Site
from fedaudit.support.arrays import Bools, Ints


@dataclass(frozen=True, eq=False)
class SiteRounds:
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
        """A digest of all the rounds, since the manifest names each file by its checksum."""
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
        """Tell whether the round released the plain mean of its updates."""
        end = self.model.layout.parameters
        return is_mean(played, end) if self.sees_others else bool(entry.is_mean)

    def as_simulated(self, entry: RoundEntry, played: Round) -> Round:
        """Return the round numbered from 1, with the published clip norm and trusted counts."""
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
        """Tell whether the step is a mean. A site alone sees only whether it went its way."""
        if self.recording.manifest.recorded_by == "server":
            return self.was_mean(entry, played)
        return bool((played.sent - played.after).norm() < (played.sent - played.before).norm())


@dataclass(frozen=True, eq=False, kw_only=True)
class RecordedJob(FederationJob):
    """The real run. Its mask is the site's own split into trained and held-out records."""

    source: SiteRounds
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

    source: SiteRounds

    def play(self, network: Network, show: Callable[[Round], None]) -> Tensor:
        simulator, device, source = self.simulator(network), network.device, self.source
        rounds = enumerate(source.recording.rounds(source.model.pack, source.site), 1)
        for number, real in resumable(rounds, simulator, show):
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

"""What a recording says of its run: the server's claim, faults, and the models' answers."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedaudit.federation.network import Network
from fedaudit.federation.recording.format import RoundEntry
from fedaudit.federation.records import Records
from fedaudit.federation.round import Round
from fedaudit.sources.recorded.claims import ClaimCheck
from fedaudit.sources.recorded.rounds import SiteRounds
from fedaudit.sources.recorded.site import Site
from fedaudit.sources.recorded.tampering import signs_of_tampering


@dataclass
class Inspection:
    """What a recording shows. All of it is read at once, so a fault shows before any training."""

    site: Site
    device: str = "cpu"
    all_means: bool = True
    """Whether every round released the plain mean of the updates."""
    lost_updates: int = 0
    sends_differences: bool = False
    diverged_in: int | None = None
    last_sent: Tensor | None = None
    """The last model that the site sent."""
    tampering: str | None = None
    """The first sign of it, as a sentence."""

    def __post_init__(self) -> None:
        site, recording = self.site, self.site.recording
        self.network = Network(site.model.factory, 0, self.device)
        self.claim = ClaimCheck(recording, site.model.layout, sees_all=site.sees_others)
        self._run, self._rounds = SiteRounds.of(site), 0
        self.final = self._run.read(self.network, self._note)
        if self._rounds < len(recording.entries):
            self.diverged_in = recording.entries[self._rounds].number
        elif not self._run.latest(self.network).isfinite().all():
            self.diverged_in = recording.latest.round

    def _note(self, entry: RoundEntry, played: Round) -> None:
        site, end = self.site, self.network.layout.parameters
        self._rounds += 1
        self.all_means &= self._run.was_mean(entry, played)
        self.lost_updates += site.index in played.left_out
        self.claim.observe(played)
        if (own := played.sent_by(site.index)) is not None:
            distance = torch.dist(own[:end], played.before[0, :end])
            self.sends_differences |= bool(2 * own[:end].norm() < distance)
            self.last_sent = own.clone()
        records = Records.of(site.dataset, site.dataset.train)
        signs = (
            () if self.tampering else signs_of_tampering(self.network, played.before[0], records)
        )
        for sign in signs:
            self.tampering = f"The model that the site received in round {entry.number} {sign}."

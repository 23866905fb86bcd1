"""All that one site has at hand: its records, its model, and a recording."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fedaudit.data.dataset import Dataset
from fedaudit.federation.defense import Defense
from fedaudit.federation.recording.format import UpdateEntry
from fedaudit.federation.recording.reader import Recording
from fedaudit.federation.settings import FederationSettings
from fedaudit.sources.recipe import Recipe
from fedaudit.sources.recorded.model import FittedModel
from fedaudit.sources.settings import SiteSettings
from fedaudit.support.usercode import UserCode


@dataclass(frozen=True, eq=False)
class Site:
    recording: Recording
    index: int
    """Its place among the recording's sites."""
    dataset: Dataset
    """`train` holds the members and `test` the non-members."""
    model: FittedModel
    settings: SiteSettings
    training: FederationSettings | None
    """The spec's `[federation]` table, if it has one."""
    defense_stacks: tuple[tuple[Defense, ...], ...]
    """The stacks of defences under which the site may have trained, the empty one first."""
    seed: int
    base: Path
    """The folder that the paths of `settings` are relative to."""
    own_loop: UserCode | None = None

    @property
    def name(self) -> str:
        return self.recording.manifest.sites[self.index]

    @property
    def updates(self) -> list[UpdateEntry]:
        """The site's own updates, round by round."""
        entries = self.recording.entries
        return [
            update for entry in entries for update in entry.updates if update.site == self.index
        ]

    @property
    def rounds(self) -> int:
        """The number of rounds from the first recorded model to the last, kept or not."""
        return self.recording.latest.round - self.recording.initial.round

    @property
    def sees_others(self) -> bool:
        """Whether the recording holds the other sites' updates."""
        manifest = self.recording.manifest
        return manifest.share_of is None and not manifest.global_only

    @property
    def holds_every_round(self) -> bool:
        return len(self.recording.entries) == self.recording.manifest.rounds_run

    @property
    def asked_to_forget(self) -> bool:
        """Whether a round is marked as carrying out this site's request to forget."""
        return any(entry.unlearning == self.index for entry in self.recording.entries)

    @property
    def sends_alone(self) -> bool:
        """Whether the site was the only sender in at least half of its rounds."""
        alone = [
            len(entry.updates) == 1 and update.count == entry.total_count
            for entry in self.recording.entries
            for update in entry.updates
            if update.site == self.index
        ]
        return bool(alone) and 2 * sum(alone) >= len(alone)

    @cached_property
    def counts(self) -> dict[int, float]:
        """The largest weight that each listed site reported."""
        counts: dict[int, float] = {}
        for entry in self.recording.entries:
            for update in entry.updates:
                counts[update.site] = max(update.count, counts.get(update.site, 0))
        return counts

    @property
    def reported_records(self) -> int:
        """The most records that the site said it trained on, or 0 if its weight is no count."""
        is_count = self.settings.counts_records and self.recording.counts_records
        return int(self.counts.get(self.index, 0)) if is_count else 0

    def recipe(self, defenses: tuple[Defense, ...] = ()) -> Recipe:
        """Return the training of this site alone. The recording decides all but the local loop."""
        as_recorded = {"rounds": self.rounds, "topology": "server", "client_fraction": 1.0}
        as_recorded |= {"secure_aggregation": False, "local_layers": []}
        federation = (self.training or FederationSettings()).model_copy(update=as_recorded)
        sizes = (self.reported_records or len(self.dataset.train),)
        return Recipe(self.dataset, self.model.factory, federation, sizes, defenses, self.own_loop)

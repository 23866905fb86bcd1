"""Reading a recording back as the rounds that the simulator yields."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from fedaudit.federation.aggregation import finite_rows
from fedaudit.federation.recording.folder import COPY_AGAIN, Folder
from fedaudit.federation.recording.format import MANIFEST, Manifest, Release, RoundEntry
from fedaudit.federation.round import Round
from fedaudit.federation.topology import Topology
from fedaudit.support.errors import InputError, suggest

Pack = Callable[[Mapping[str, Tensor]], Tensor]
"""From a model's recorded arrays to its flat vector, as `Layout.pack`."""

_TOLERANCE = 0.01
_ROUNDING = 1e-6


@dataclass(frozen=True, eq=False)
class Recording:
    """An open recording. It holds no model: each is read, and checked, when its round comes."""

    folder: Folder
    manifest: Manifest
    entries: tuple[RoundEntry, ...]
    initial: Release
    latest: Release

    @classmethod
    def open(cls, path: Path) -> Self:
        folder = Folder(path.parent if path.name == MANIFEST else path)
        manifest = folder.read_manifest()
        if manifest.initial is None or manifest.latest is None:
            raise InputError.at(path, "it holds no finished round", "Record at least one round")
        entries = tuple(map(folder.read_round, manifest.rounds))
        recording = cls(folder, manifest, entries, manifest.initial, manifest.latest)
        recording._require_consistent()
        return recording

    @property
    def site_count(self) -> int:
        return len(self.manifest.sites) + self.manifest.unnamed_sites

    @property
    def fingerprint(self) -> str:
        """A digest of the released models, which is the same in every site's share."""
        steps = [(entry.number, entry.before.sha256, entry.after.sha256) for entry in self.entries]
        ends = [self.initial.model.sha256, self.latest.model.sha256, self.manifest.rounds_run]
        return hashlib.sha256(json.dumps([steps, ends]).encode()).hexdigest()

    def site_index(self, name: str, place: str) -> int:
        """The position of a site whose updates this recording can hold."""
        sites, owner = self.manifest.sites, self.manifest.share_of
        if owner is not None and name != sites[owner]:
            cause = f"the recording is the share of '{sites[owner]}', not of '{name}'"
            raise InputError.at(place, cause, "Ask the server for this site's own share")
        if name not in sites:
            remedy = suggest(name, sites) if sites else "Record the sites' updates"
            raise InputError.at(place, f"the recording has no site '{name}'", remedy)
        return sites.index(name)

    def rounds(self, pack: Pack, only: int | None = None) -> Iterator[Round]:
        """The rounds that were kept, one in memory at a time. `only` reads one site's updates."""
        after, held = torch.empty(0), None
        for entry in self.entries:
            before = after if entry.before == held else pack(self.folder.read_model(entry.before))
            after, held = pack(self.folder.read_model(entry.after)), entry.after
            yield self._round(entry, before, after, pack, only)

    def _round(
        self, entry: RoundEntry, before: Tensor, after: Tensor, pack: Pack, only: int | None
    ) -> Round:
        kept = () if self.manifest.global_only else entry.updates
        updates = [update for update in kept if only in (None, update.site)]
        sent = before.new_empty((len(updates), len(before)))
        senders: list[int] = []
        counts, left_out, total = [], [], entry.total_count
        for update in updates:
            row = sent[len(senders)]
            if update.model is not None:
                row.copy_(pack(self.folder.read_model(update.model)))
                if finite_rows(row[None])[0]:
                    senders.append(update.site)
                    counts.append(update.count)
                    continue
            left_out.append(update.site)
        if updates and only is None and self.manifest.share_of is None:
            total = sum(counts)
        return Round(
            number=entry.number,
            topology=Topology("server", self.site_count),
            before=before[None],
            after=after[None],
            senders=tuple(senders),
            sent=sent[: len(senders)],
            counts=tuple(counts),
            total_count=total,
            left_out=tuple(left_out),
            notes=entry.notes,
        )

    def _require_consistent(self) -> None:
        numbers = [self.initial.round, *(entry.number for entry in self.entries)]
        is_ordered = all(one < other for one, other in pairwise(numbers))
        if not (is_ordered and numbers[-1] <= self.latest.round <= self.manifest.rounds_run):
            raise InputError.at(self.folder.root, "its rounds are out of order", COPY_AGAIN)
        models = {self.initial.model, self.latest.model}
        for entry in self.entries:
            sites = [update.site for update in entry.updates]
            is_known = max([*sites, entry.unlearning or -1]) < len(self.manifest.sites)
            if not is_known or len(set(sites)) < len(sites):
                cause = f"round {entry.number} names a site twice, or one that is not listed"
                raise InputError.at(self.folder.root, cause, COPY_AGAIN)
            models |= {entry.before, entry.after, *(u.model for u in entry.updates if u.model)}
        for model in sorted(models, key=lambda file: file.sha256):
            self.folder.require_whole("models", model)


def is_mean(played: Round, parameters: int) -> bool:
    """Whether the released parameters are the mean by counts of all the models in the round."""
    before, after = played.before[0, :parameters], played.after[0, :parameters]
    shares = before.new_tensor(played.counts) / max(played.total_count, 1)
    mean = shares @ played.sent[:, :parameters] + (1 - shares.sum()) * before
    allowed = _TOLERANCE * torch.dist(mean, before) + _ROUNDING * before.norm()
    return not played.left_out and bool(torch.dist(after, mean) <= allowed)

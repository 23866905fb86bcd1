"""Reading a recording back as the rounds that the simulator yields."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, pairwise
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from fedaudit.data.naming import listing, plural
from fedaudit.federation.aggregation import finite_rows
from fedaudit.federation.recording.comparing import holds
from fedaudit.federation.recording.extras import Extras
from fedaudit.federation.recording.folder import COPY_AGAIN, Folder
from fedaudit.federation.recording.format import (
    MANIFEST,
    Form,
    Manifest,
    PassedModel,
    Release,
    RoundEntry,
    UpdateEntry,
)
from fedaudit.federation.recording.inference import FormEvidence, as_model, as_sent
from fedaudit.federation.recording.restart import require_newest
from fedaudit.federation.round import Round
from fedaudit.federation.topology import Topology
from fedaudit.support.errors import InputError, suggest

Pack = Callable[[Mapping[str, Tensor]], Tensor]
"""Turns a model's recorded arrays into its flat vector, as `Layout.pack` does."""

_ROUNDS_FOR_FORM = 3
_UPDATES_FOR_FORM = 4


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
        """Open a recording's folder, its manifest, or a folder that holds just one recording."""
        folder = Folder(_root(path))
        manifest = folder.read_manifest()
        if manifest.initial is None or manifest.latest is None:
            raise InputError.at(path, "it holds no finished round", "Record at least one round")
        if path == folder.root and manifest.share_of is None:
            require_newest(folder.root, manifest)
        entries = tuple(map(folder.read_round, manifest.rounds))
        recording = cls(folder, manifest, entries, manifest.initial, manifest.latest)
        recording._require_consistent()
        return recording

    @property
    def site_count(self) -> int:
        return len(self.manifest.sites) + self.manifest.unnamed_sites

    @property
    def fingerprint(self) -> str:
        """A digest of the released models, which is the same in every site's share.

        A site's own recording has no server's behind it, so its digest covers the updates too.
        """
        steps = [(entry.number, entry.before.sha256, entry.after.sha256) for entry in self.entries]
        ends = [self.initial.model.sha256, self.latest.model.sha256, self.manifest.rounds_run]
        if self.manifest.recorded_by == "site":
            ends += [file.sha256 for file in self.manifest.rounds]
        return hashlib.sha256(json.dumps([steps, ends]).encode()).hexdigest()

    @property
    def run_digest(self) -> str:
        """What the results of all sites must agree on. Sites see different rounds of one run."""
        if self.manifest.recorded_by == "site":
            return hashlib.sha256(self.manifest.run.encode()).hexdigest()
        return self.fingerprint

    @property
    def counts_records(self) -> bool:
        """False if the weights cannot be numbers of records, being fractions or steps."""
        weights = (update.count for entry in self.entries for update in entry.updates)
        return self.manifest.counts_records and all(weight % 1 == 0 for weight in weights)

    @cached_property
    def shared_arrays(self) -> frozenset[str]:
        """The names of the arrays that sites send and the server releases.

        A network's other arrays are frozen, or stay at each site.
        """
        released = self.folder.read_shapes(self.latest.model, *{e.after for e in self.entries})
        sent = {u.model for entry in self.entries for u in entry.updates if u.model}
        return frozenset(released.keys() & (self.folder.read_shapes(*sent) or released).keys())

    @property
    def follows_on(self) -> bool:
        """Whether each round starts from the model before it, or a restart from an earlier one."""
        return all(
            one.after == other.before
            or one.number + 1 < other.number
            or other.number in self.manifest.restarts
            for one, other in pairwise(self.entries)
        )

    def extras(self, site: int | None) -> Extras:
        """Return all that a site sent beside its updates. With None, what the server sent out.

        What came from a node that never trained counts for every site, since it may be any one's.
        """
        manifest = self.manifest
        if manifest.extras is None:
            return Extras(is_known=manifest.source == "simulation")
        if site is None:
            return Extras(tuple(extra for extra in manifest.extras if extra.sender is None))
        others = {None, *manifest.sites} - {manifest.sites[site]}
        return Extras(tuple(extra for extra in manifest.extras if extra.sender not in others))

    def passed_models(self, site: int) -> tuple[PassedModel, ...]:
        """Return the site's models that it sent outside a round, or that other sites were sent."""
        name = self.manifest.sites[site]
        return tuple(passed for passed in self.manifest.passed_models if passed.site == name)

    def repeats_a_round(self, passed: PassedModel) -> bool:
        """Return whether a passed model is one that its site sent in a round, or a result."""
        if passed.model is None or not passed.round:
            return False
        read, site = self.folder.read_model, self.manifest.sites.index(passed.site)
        model = read(passed.model)
        for entry in reversed(self.entries):
            if entry.after_seen and holds(read(entry.after), model):
                return True
            for update in entry.updates:
                if update.site == site and update.model:
                    sent = as_sent(model, self.form_of(update), read(entry.before))
                    if holds(read(update.model), sent):
                        return True
        return False

    def latest_model(self) -> dict[str, Tensor]:
        """Return the newest global model. An array that it omits is as it was last released."""
        arrays: dict[str, Tensor] = {}
        earlier = (entry.after for entry in reversed(self.entries))
        for file in (self.latest.model, *earlier, self.initial.model):
            if self.folder.read_shapes(file).keys() - arrays.keys():
                arrays = self.folder.read_model(file) | arrays
        return arrays

    def form_of(self, update: UpdateEntry) -> Form:
        """Return whether an update is stored as a model or a difference. `rounds` yields models."""
        return update.form or self._inferred_form

    def require_sites(self) -> None:
        """Refuse a recording in which no site ever answered."""
        if not self.manifest.sites:
            failed = plural(sum(entry.failed for entry in self.entries), "request")
            cause = f"no site sent an update in any round, and {failed} to train failed"
            remedy = "Look for the clients' errors in the run's log, and record the run again"
            raise InputError.at(self.folder.root, cause, remedy)

    def site_index(self, name: str, place: str) -> int:
        """Return the position of a site whose updates this recording can hold."""
        self.require_sites()
        sites, owner = self.manifest.sites, self.manifest.share_of
        if owner is not None and name != sites[owner]:
            cause = f"the recording is the share of '{sites[owner]}', not of '{name}'"
            raise InputError.at(place, cause, "Give this site's own share or recording")
        if name not in sites:
            raise InputError.at(place, f"the recording has no site '{name}'", suggest(name, sites))
        return sites.index(name)

    def rounds(self, pack: Pack, only: int | None = None) -> Iterator[Round]:
        """Yield the rounds that were kept, one in memory at a time.

        Args:
            pack: It gets whole models: a difference is added to the model that the site
                received, and an array that a message omits counts as unchanged.
            only: The one site whose updates are read.
        """
        received, held = self.folder.read_model(self.initial.model), self.initial.model
        before = pack(received)
        for entry in self.entries:
            if entry.before != held:
                received = received | self.folder.read_model(entry.before)
                before = pack(received)
            released = received | self.folder.read_model(entry.after)
            after = pack(released)
            yield self._round(entry, received, before, after, pack, only)
            received, held, before = released, entry.after, after

    def _round(
        self,
        entry: RoundEntry,
        received: dict[str, Tensor],
        before: Tensor,
        after: Tensor,
        pack: Pack,
        only: int | None,
    ) -> Round:
        kept = () if self.manifest.global_only else entry.updates
        updates = [update for update in kept if only in (None, update.site)]
        sent = before.new_empty((len(updates), len(before)))
        senders: list[int] = []
        counts, left_out, total = [], [], entry.total_count
        for update in updates:
            row = sent[len(senders)]
            if update.model is not None:
                model = as_model(
                    self.folder.read_model(update.model), self.form_of(update), received
                )
                row.copy_(pack(received | model))
                if finite_rows(row[None])[0]:
                    senders.append(update.site)
                    counts.append(update.count)
                    continue
            left_out.append(update.site)
        if total is None:  # A site knows only its own weight, and takes the others' to be alike.
            total = sum(counts) * self.site_count
        elif updates and only is None and self.manifest.share_of is None:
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

    @cached_property
    def _inferred_form(self) -> Form:
        """The form in the first, a middle and the last round. An app sends one form throughout."""
        entries = [entry for entry in self.entries if any(u.model for u in entry.updates)]
        places = torch.unique(torch.linspace(0, len(entries) - 1, _ROUNDS_FOR_FORM).round().long())
        evidence, read = FormEvidence(), self.folder.read_model
        for entry in (entries[place] for place in places.tolist()):
            sent = (read(u.model) for u in entry.updates if u.model and u.form is None)
            evidence.add(read(entry.before), read(entry.after), islice(sent, _UPDATES_FOR_FORM))
        return evidence.form

    def _require_consistent(self) -> None:
        numbers = [self.initial.round, *(entry.number for entry in self.entries)]
        is_ordered = all(one < other for one, other in pairwise(numbers))
        released = max([numbers[0], *(e.number - (not e.after_seen) for e in self.entries)])
        is_within = max(numbers[-1], self.latest.round) <= self.manifest.rounds_run
        if not (is_ordered and is_within and released <= self.latest.round):
            raise InputError.at(self.folder.root, "its rounds are out of order", COPY_AGAIN)
        models = {self.initial.model, self.latest.model}
        models |= {passed.model for passed in self.manifest.passed_models if passed.model}
        for entry in self.entries:
            sites = [update.site for update in entry.updates]
            is_known = max([*sites, entry.unlearning or -1]) < len(self.manifest.sites)
            if not is_known or len(set(sites)) < len(sites):
                cause = f"round {entry.number} names a site twice, or one that is not listed"
                raise InputError.at(self.folder.root, cause, COPY_AGAIN)
            models |= {entry.before, entry.after, *(u.model for u in entry.updates if u.model)}
        for model in sorted(models, key=lambda file: file.sha256):
            self.folder.require_whole("models", model)


def _root(path: Path) -> Path:
    """Return the recording's folder. A site's recorder makes one for each run inside its own."""
    if path.name == MANIFEST:
        return path.parent
    inside = [] if (path / MANIFEST).exists() else sorted(path.glob(f"*/{MANIFEST}"))
    if len(inside) > 1:
        remedy = f"Name one of them: {listing([found.parent.name for found in inside])}"
        raise InputError.at(path, "it holds several recordings", remedy)
    return inside[0].parent if inside else path

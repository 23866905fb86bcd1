"""Writing what one site receives and sends, with no help from the server."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from fedaudit.federation.recording.extras import ExtrasTally
from fedaudit.federation.recording.folder import Arrays, Folder
from fedaudit.federation.recording.format import (
    MANIFEST,
    File,
    Manifest,
    PassedModel,
    Release,
    RoundEntry,
    Source,
    UpdateEntry,
    tidy_name,
)
from fedaudit.federation.recording.inference import is_released
from fedaudit.federation.recording.reader import Recording
from fedaudit.federation.recording.updates import TRAIN, Update, write_update

_LONGEST_LABEL = 40


def site_folder(directory: Path, site: str, run: str) -> Path:
    """Return the folder, inside a site recorder's own, for one site's recording of one run."""
    site, run = (re.sub(r"\W+", "-", name)[:_LONGEST_LABEL] for name in (site, run))
    return directory / f"{site}-run-{run}"


@dataclass(frozen=True)
class Masking:
    """What secure aggregation does to a site's update."""

    fewest_sites: int
    """The site helps to open no sum of fewer."""
    limit: float
    """Larger weights of the model are cut to this size."""
    step: float
    """Each weight is rounded to a multiple of this."""


class SiteWriter:
    """Adds one message to a site's own recording, which reads like a share of the server's.

    All its state is on the disk, since a client may be a new process for each message. A round is
    written as soon as the site has trained, and gets its result when the next global model comes.

    Args:
        directory: The recording's folder, which is made if it is missing.
        run: The framework's id of the run, which is the same at every site.
        site: This site's name.
        sites: How many sites the federation has.
        rounds: How many rounds are planned. The recording is finished once their result is in.
    """

    def __init__(
        self, directory: Path, source: Source, run: str, site: str, sites: int, rounds: int | None
    ) -> None:
        self._folder, self._planned = Folder(directory), rounds
        if (directory / MANIFEST).exists():
            self._manifest = self._folder.read_manifest()
            if self._manifest.sites != (tidy_name(site),):
                raise ValueError(f"{directory} holds the recording of another site")
        else:
            self._manifest = Manifest(
                run=hashlib.sha256(f"{source} {run}".encode()).hexdigest()[:32],
                source=source,
                recorded_by="site",
                counts_records=source != "nvflare",
                every=1,
                global_only=False,
                sites=(tidy_name(site),),
                unnamed_sites=sites - 1,
                share_of=0,
                extras=(),
            )
        self._extras = ExtrasTally(self._manifest.extras or ())

    @classmethod
    def of(cls, recording: Recording, rounds: int) -> Self:
        """Return a writer that adds to a site's own recording of a run of so many rounds."""
        manifest, root = recording.manifest, recording.folder.root
        return cls(root, manifest.source, manifest.run, manifest.sites[0], 2, rounds)

    @property
    def rounds_run(self) -> int:
        """The last round that the site knows of."""
        return self._manifest.rounds_run

    def add_global_model(self, number: int, arrays: Arrays) -> None:
        """Add the result of round `number`, as it came for evaluation or for the next round."""
        self._folder.create()
        self._released(number, self._folder.write_model(arrays))
        self._commit()

    def add_extras(self, task: str, values: Mapping[str, object], *, from_server: bool) -> None:
        """Add the names and sizes of what one message held beside the model."""
        self._extras.add(None if from_server else self._manifest.sites[0], task, values)
        if values:
            self._commit()

    def add_own_model(self, task: str, arrays: Arrays, *, to_sites: bool = False) -> None:
        """Add a model that the site sent outside a round, and that other sites may have got."""
        self._folder.create()
        (site,), model = self._manifest.sites, self._folder.write_model(arrays)
        passed = PassedModel(
            site=site, task=task, round=self.rounds_run, model=model, to_sites=to_sites
        )
        self._change(passed_models=(*self._manifest.passed_models, passed))
        self._commit()

    def count_lost(self, messages: int) -> None:
        """Say how many messages of the run could not be written so far."""
        if messages > self._manifest.lost_messages:
            self._change(lost_messages=messages)
            self._commit()

    def add_training(
        self, number: int, received: Arrays, update: Update | None, masking: Masking | None = None
    ) -> list[str]:
        """Add a round that the site was asked to train in.

        Args:
            update: None if the site failed.
            masking: The secure aggregation that the update went into, if any.

        Returns:
            A sentence for each thing that could not be kept.
        """
        self._folder.create()
        start = self._folder.write_model(received)
        self._released(number - 1, start)
        initial = self._manifest.initial
        updates: tuple[UpdateEntry, ...] = ()
        losses: list[str] = []
        if update is not None and initial is not None:
            shapes = self._folder.read_shapes(initial.model, start)
            stored, losses = write_update(self._folder, 0, update, shapes)
            self._extras.add(self._manifest.sites[0], TRAIN, update.sent_beside(shapes))
            updates = (stored,)
            was_masked = self._manifest.secure_aggregation or not self._has_sent()
            self._change(secure_aggregation=masking is not None and was_masked)
        entry = RoundEntry(
            number=number,
            before=start,
            after=start,
            after_seen=False,
            updates=updates,
            total_count=None,
            failed=int(update is None),
            notes={"mask_limit": masking.limit, "mask_step": masking.step} if masking else {},
            summed_sites=masking.fewest_sites if masking else None,
        )
        rounds = (*self._manifest.rounds, self._folder.write_round(entry))
        self._change(rounds=rounds, rounds_run=number)
        self._commit()
        return losses

    def _released(self, number: int, model: File) -> None:
        manifest, release = self._manifest, Release(round=number, model=model)
        if manifest.latest is None:
            self._change(initial=release, latest=release, rounds_run=number)
        elif number > manifest.latest.round:
            last = self._folder.read_round(manifest.rounds[-1]) if manifest.rounds else None
            if last is not None and last.number == number:
                closed = self._closed(last, model)
                self._change(rounds=(*manifest.rounds[:-1], self._folder.write_round(closed)))
            self._change(latest=release, rounds_run=max(number, manifest.rounds_run))

    def _closed(self, entry: RoundEntry, result: File) -> RoundEntry:
        """Give a round its result. A site that gets its own model back was the only sender."""
        changes: dict[str, object] = {"after": result, "after_seen": True}
        read = self._folder.read_model
        for update in entry.updates:
            if update.model and is_released(read(update.model), read(entry.before), read(result)):
                changes |= {"total_count": update.count, "is_mean": True}
        return entry.model_copy(update=changes)

    def _has_sent(self) -> bool:
        return any(self._folder.read_round(file).updates for file in self._manifest.rounds)

    def _change(self, **changes: object) -> None:
        self._manifest = self._manifest.model_copy(update=changes)

    def _commit(self) -> None:
        latest = self._manifest.latest
        is_last = latest is not None and latest.round == self._planned == self.rounds_run
        is_known = self._manifest.extras is not None
        self._change(finished=is_last, rounds_planned=self._planned)
        self._change(extras=self._extras.items if is_known else None)
        self._folder.create()
        self._folder.write_manifest(self._manifest)

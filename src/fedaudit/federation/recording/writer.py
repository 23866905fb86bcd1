"""Writing a recording from any training loop."""

import errno
import logging
import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from math import isfinite
from pathlib import Path
from types import TracebackType
from typing import Self

import numpy as np

from fedaudit.federation.recording.comparing import find_model, is_same
from fedaudit.federation.recording.extras import ExtrasTally, Size
from fedaudit.federation.recording.folder import Arrays, Folder
from fedaudit.federation.recording.format import (
    Claim,
    File,
    Manifest,
    PassedModel,
    Release,
    RoundEntry,
    Source,
    UpdateEntry,
    distinct_names,
    tidy_name,
)
from fedaudit.federation.recording.inference import why_no_network
from fedaudit.federation.recording.restart import Attempts, usable_folder
from fedaudit.federation.recording.updates import TRAIN, Shapes, Update, model_arrays, write_update
from fedaudit.support.errors import InputError

__all__ = ["RecordingWriter", "Update"]

_FULL_DISK = (errno.ENOSPC, errno.EDQUOT)
_THREADS = 4
_LOG = logging.getLogger("fedaudit")


class RecordingWriter:
    """Writes a recording that is complete after each round, and readable by its owner only.

    A round that cannot be written, as on a full disk, raises nothing: it is logged as an error,
    listed in `lost`, and keeps an audit of the recording from passing. So does an update that
    does not fit the global model, except that the rest of its round is kept.

    Args:
        directory: A new or empty folder, or that of an unfinished recording. That one goes on if
            the first round starts from a model that it released. Any other run is recorded in
            `directory-2`, and so on.
        every: Keep every nth round. The first and the newest global model are always kept.
        global_only: Keep no site's update.
        claim: The clipping and noise that the server applies, for the sites to check.
        sites: The sites that are known beforehand. Others are added as they first send.
        counts_records: Whether an update's weight can be its number of records.
        source: The framework that trains.
        alarm: Called with a message whenever something cannot be recorded.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        every: int = 1,
        global_only: bool = False,
        claim: Claim | None = None,
        sites: Sequence[str] = (),
        counts_records: bool = True,
        source: Source = "other",
        alarm: Callable[[str], None] = _LOG.error,
    ) -> None:
        if not isinstance(every, int | np.integer) or every < 1:
            raise InputError.at("every", f"it is {every!r}", "Give a whole number from 1 up")
        self.claim = claim
        self.lost: list[int] = []
        """The rounds that could not be written."""
        self._folder = Folder(Path(directory).expanduser().absolute())
        self.earlier = Attempts.find(self._folder.root, source)
        """What a server that was stopped ran before."""
        self._alarm = alarm
        self._sites = {name: at for at, name in enumerate(distinct_names(sites))}
        self._rounds_run = self._lost_messages = 0
        self._shift = 0
        """What is added to a round's number, since a restarted server may count from 1 again."""
        self._entries: list[RoundEntry] = []
        self._extras, self._passed = ExtrasTally(), list[PassedModel]()
        self._is_stale = False
        self._reported: set[str] = set()
        self._masked: list[bool] = []
        self._manifest = Manifest(
            run=secrets.token_hex(16),
            source=source,
            counts_records=counts_records,
            every=int(every),
            global_only=global_only,
            extras=(),
            earlier_rounds=self.earlier.rounds,
        )
        self._sent_early: tuple[str, Arrays] | None = None
        """What went out before the first round, which shows whether it was the global model."""
        self._interrupted = bool(self.earlier.interrupted)
        """While this holds nothing is written: the first round shows which recording goes on."""
        self._checkpoint: File | None = None
        try:
            if not self._interrupted:
                self._folder.require_unused()
                self._commit()
        except OSError as error:
            if error.errno not in _FULL_DISK:
                cause = f"cannot write there: {error.strerror}"
                raise InputError.at(directory, cause, "Name another folder") from None
            self._raise_alarm("the start of the run", error)

    @property
    def counts_every_round(self) -> bool:
        """Whether the disk says how many rounds were run, even if it lacks some of them."""
        return self._manifest.rounds_run == self._rounds_run

    def start_from(self, model: Arrays) -> None:
        """Continue an interrupted recording that released this model, as the first round does."""
        if not self._interrupted:
            return
        self._interrupted = False
        if (found := self.earlier.releasing(model)) is None:
            used, self._folder = self._folder.root, Folder(usable_folder(self._folder.root))
            self._alarm(f"{used} holds another run, so this is recorded in {self._folder.root}.")
            return
        earlier, self._checkpoint = found
        self._folder, manifest = earlier.folder, earlier.manifest
        names = dict.fromkeys([*manifest.sites, *self._sites])
        self._sites = {name: at for at, name in enumerate(names)}
        self._entries, self._passed = list(earlier.entries), list(manifest.passed_models)
        self._extras.merge(manifest.extras or ())
        self._lost_messages += manifest.lost_messages
        self._masked, self._rounds_run = [manifest.secure_aggregation], manifest.rounds_run
        global_only = manifest.global_only or self._manifest.global_only
        others = self.earlier.rounds - manifest.rounds_run
        changes = {"global_only": global_only, "earlier_rounds": others}
        self._manifest = manifest.model_copy(update=changes)

    def add_round(
        self,
        number: int,
        before: Arrays,
        after: Arrays | None,
        updates: Sequence[Update] = (),
        *,
        failed: int = 0,
        notes: Mapping[str, float] | None = None,
        unlearning: str | None = None,
        secure_aggregation: bool = False,
    ) -> None:
        """Add a finished round, counted from 1.

        Args:
            before: The global model that the sites received. A `state_dict` shares its module's
                memory, so copy it before the module changes.
            after: The global model that the server released, with any noise. None if it is
                not known.
            updates: What the sites sent, before any clipping at the server.
            failed: How many sites were asked to train and sent nothing.
            notes: Figures of the round, such as `sigma` and `clip_norm` where they vary.
            unlearning: The site whose request to forget was carried out in this round.
            secure_aggregation: Whether the server saw only the sum of the updates.
        """
        self.start_from(before)
        start, self._checkpoint = self._checkpoint, None
        if start is not None:
            self._shift = max(0, self._rounds_run + 1 - number)
            restarts = (*self._manifest.restarts, number + self._shift)
            self._manifest = self._manifest.model_copy(update={"restarts": restarts})
        number += self._shift
        if number <= self._rounds_run:
            cause = f"round {number} does not come after round {self._rounds_run}"
            raise InputError.at("number", cause, "Count from 1, and start a recording for each run")
        names = distinct_names([update.site for update in updates])
        sites = list(map(self._index, names))
        self._rounds_run = number
        self._masked += [secure_aggregation] if updates else []
        if reason := why_no_network(before, after or {}):
            self._lose(number, ValueError(reason))
            return
        try:
            self._folder.create()
            is_kept = number % self._manifest.every == 0 or unlearning is not None
            first = self._manifest.initial
            if start is None or not find_model(self._folder, before, [start]):
                start = self._folder.write_model(before) if is_kept or not first else first.model
            end = self._folder.write_model(before if after is None else after)
            initial = first or Release(round=number - 1, model=start)
            shapes = self._folder.read_shapes(initial.model, start, end)
            for name, update in zip(names, updates, strict=True):
                self._extras.add(name, TRAIN, update.sent_beside(shapes))
            rounds, kept = self._manifest.rounds, []
            if is_kept:
                entries = self._write_updates(sites, updates, shapes)
                sent = zip(entries, updates, strict=True)
                entry = RoundEntry(
                    number=number,
                    before=start,
                    after=end,
                    after_seen=after is not None,
                    updates=entries,
                    total_count=sum(own.count for own, u in sent if u.arrays is not None),
                    failed=failed,
                    notes={key: value for key, value in (notes or {}).items() if isfinite(value)},
                    unlearning=None if unlearning is None else self._index(tidy_name(unlearning)),
                    summed_sites=len(updates) if secure_aggregation else None,
                )
                rounds, kept = (*rounds, self._folder.write_round(entry)), [entry]
            latest = Release(round=number - (after is None), model=end)
            self._commit(initial=initial, latest=latest, rounds=rounds, finished=False)
            self._entries += kept
            if early := self._sent_early:
                self._sent_early = None
                self.add_sent_out(*early, recipients=())
                self.save()
        except (OSError, InputError) as error:  # The second is a file that is gone.
            self._lose(number, error)
        finally:
            self._remove_unlisted_models()

    def add_extras(self, site: str | None, task: str, values: Mapping[str, object]) -> None:
        """Add a message that holds no update. The next round, `save` or `close` writes it.

        Args:
            site: The site that sent it, or None for the server.
            task: What the message was for, such as "evaluate".
            values: What it held, by name. Only names and sizes are kept.
        """
        has_grown = self._extras.add(None if site is None else tidy_name(site), task, values)
        self._is_stale |= has_grown or bool(values and self._manifest.finished)

    def rename_sender(self, old: str, new: str) -> None:
        """Credit a site with what its node sent before it gave its name."""
        self._is_stale |= self._extras.rename(old, new)
        self._passed = [
            passed.model_copy(update={"site": new}) if passed.site == old else passed
            for passed in self._passed
        ]

    def add_site_model(self, site: str, task: str, arrays: Arrays) -> None:
        """Add a model that a site sent outside a round, such as its best one."""
        update, first = Update(tidy_name(site), arrays, 0), self._manifest.initial
        try:
            if self._interrupted:
                raise ValueError("the recording's folder is not known yet")
            shapes = self._folder.read_shapes(first.model) if first else None
            own = arrays if shapes is None else model_arrays(arrays, shapes)
            model = None if self._manifest.global_only else self._folder.write_model(own)
        except (TypeError, ValueError, EOFError):
            self.add_extras(site, task, {"model": Size.of(update.sent_beside({}))})
        except OSError as error:
            self.lose_message(error)
        else:
            self.add_extras(site, task, {} if shapes is None else update.sent_beside(shapes))
            self._pass(update.site, task, model, to_sites=False)

    def add_sent_out(self, task: str, arrays: Arrays, recipients: Sequence[str]) -> None:
        """Add a model that the server sent to sites and that may not be the global one."""
        if not self._manifest.latest:
            # One is held back at most: of two models, one is not the global model in any case.
            self._sent_early = self._sent_early or (task, arrays)
            if not is_same(self._sent_early[1], arrays):
                self.add_extras(None, task, {"model": Size.of(arrays)})
            return
        released = [self._manifest.latest.model, *self._global_models()[::-1]]
        owners = {passed.model: passed.site for passed in self._passed[::-1] if passed.model}
        names = list(self._sites)
        for entry in self._entries[-1:]:
            owners |= {update.model: names[update.site] for update in entry.updates if update.model}
        found = find_model(self._folder, arrays, [released[0], *owners, *released])
        if found is None:
            self.add_extras(None, task, {"model": Size.of(arrays)})
        elif found not in released and {owners[found]} != set(map(tidy_name, recipients)):
            self._pass(owners[found], task, found, to_sites=True)

    def keep_no_updates(self) -> None:
        """Keep only weights and global models, as a server must behind secure aggregation."""
        self._manifest = self._manifest.model_copy(update={"global_only": True})

    def lose_round(self, number: int, error: Exception) -> None:
        """Say that a round took place and could not be recorded."""
        if self._checkpoint is not None:  # No round has been added since the restart.
            self._shift = max(0, self._rounds_run + 1 - number)
        self._lose(number + self._shift, error)

    def lose_message(self, error: Exception) -> None:
        """Say that a message outside the rounds could not be recorded."""
        self._lost_messages += 1
        self._is_stale = True
        self._raise_alarm("a message", error)

    def save(self) -> None:
        """Write what the messages since the last round have added, if anything."""
        try:
            if self._is_stale:
                self._commit()
        except OSError as error:
            self._raise_alarm("a message", error)

    def close(self) -> None:
        """Mark the run as finished. Without that, no audit of it can pass."""
        try:
            self._commit(finished=True)
        except OSError as error:
            self._raise_alarm("the end of the run", error)
        if self.lost:
            rounds = ", ".join(map(str, self.lost))
            self._alarm(f"THE RECORDING IN {self._folder.root} LACKS THESE ROUNDS: {rounds}.")

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        if kind is None:
            self.close()

    def _index(self, name: str) -> int:
        return self._sites.setdefault(name, len(self._sites))

    def _pass(self, site: str, task: str, model: File | None, *, to_sites: bool) -> None:
        for place, known in enumerate(self._passed):
            if (known.site, known.model) == (site, model):
                self._passed[place] = known.model_copy(
                    update={"to_sites": known.to_sites or to_sites}
                )
                break
        else:
            number = self._rounds_run
            self._passed.append(
                PassedModel(site=site, task=task, round=number, model=model, to_sites=to_sites)
            )
        self._is_stale = True

    def _write_updates(
        self, sites: Sequence[int], updates: Sequence[Update], shapes: Shapes
    ) -> tuple[UpdateEntry, ...]:
        def write(site: int, update: Update) -> tuple[UpdateEntry, list[str]]:
            return write_update(
                self._folder, site, update, None if self._manifest.global_only else shapes
            )

        with ThreadPoolExecutor(_THREADS) as pool:
            written = list(pool.map(write, sites, updates))
        for loss in (loss for _, losses in written for loss in losses):
            if loss not in self._reported:
                self._reported.add(loss)
                self._alarm(f"RECORDING INCOMPLETE from round {self._rounds_run}: {loss}")
        return tuple(entry for entry, _ in written)

    def _commit(self, **changes: object) -> None:
        if self._interrupted:
            return
        state = {
            "sites": tuple(self._sites),
            "rounds_run": self._rounds_run,
            "claim": self.claim,
            "secure_aggregation": bool(self._masked) and all(self._masked),
            "extras": None if self._manifest.extras is None else self._extras.items,
            "passed_models": tuple(self._passed),
            "lost_messages": self._lost_messages,
        }
        manifest = self._manifest.model_copy(update=state | changes)
        self._folder.create()
        self._folder.write_manifest(manifest)
        self._manifest, self._is_stale = manifest, False

    def _global_models(self) -> list[File]:
        ends = [end.model for end in (self._manifest.initial, self._manifest.latest) if end]
        return [*ends, *(model for e in self._entries for model in (e.before, e.after))]

    def _remove_unlisted_models(self) -> None:
        """Free what a skipped or lost round left behind."""
        sent = (update.model for entry in self._entries for update in entry.updates)
        models = (*self._global_models(), *sent, *(passed.model for passed in self._passed))
        listed = {model.sha256 for model in models if model}
        with suppress(OSError):
            for path in self._folder.stored_models():
                if path.stem not in listed:
                    path.unlink()

    def _lose(self, number: int, error: Exception) -> None:
        self._rounds_run = max(self._rounds_run, number)
        self._lost_messages += 1
        self._is_stale = True
        self.lost.append(number)
        self._raise_alarm(f"round {number}", error)

    def _raise_alarm(self, what: str, error: Exception) -> None:
        self._alarm(
            f"RECORDING FAILED: {what} was not written to {self._folder.root}: {error}. Training "
            "goes on, and the rounds written so far stay readable."
        )

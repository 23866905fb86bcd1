"""Writing a recording from any training loop."""

import errno
import logging
import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from math import isfinite
from pathlib import Path
from types import TracebackType
from typing import Self, get_args

import numpy as np

from fedaudit.data.naming import listing
from fedaudit.federation.recording.folder import Arrays, Folder, as_tensors
from fedaudit.federation.recording.format import (
    Claim,
    File,
    Form,
    Manifest,
    Release,
    RoundEntry,
    Source,
    UpdateEntry,
    tidy_name,
)
from fedaudit.support.errors import InputError, suggest
from fedaudit.support.files import is_stored

_FULL_DISK = (errno.ENOSPC, errno.EDQUOT)
_THREADS = 4
_LARGEST_WEIGHT = 2**40
_NAMES_SHOWN = 3
_LOG = logging.getLogger("fedaudit")


@dataclass(frozen=True, eq=False)
class Update:
    """What a site sent after local training, and its weight in the mean."""

    site: str
    arrays: Arrays | None
    """The model or a part of it, in any type. None for a reply that held no usable model."""
    count: float
    """Its number of records, or any other weight, such as 0.2."""
    form: Form | None = field(default=None, kw_only=True)
    """Whether the arrays are a model or a difference. By default the reader infers it."""
    further_arrays: int = field(default=0, kw_only=True)
    """How many more arrays the site sent, such as control variates, which `arrays` omits."""

    def __post_init__(self) -> None:
        if self.form not in (None, *get_args(Form)):
            remedy = suggest(str(self.form), get_args(Form))
            raise InputError.at("form", f"it is {self.form!r}", remedy)


def write_update(
    folder: Folder, site: int, update: Update, shapes: Mapping[str, tuple[int, ...]] | None
) -> tuple[UpdateEntry, list[str]]:
    """Store the arrays that belong to the model. One malformed reply must not cost the round.

    Args:
        site: The sender's position among the recording's sites.
        shapes: Those of the global model's arrays. With None, only the weight is kept.

    Returns:
        The update's entry, and a sentence for each thing that could not be kept.
    """
    model, further, losses = None, update.further_arrays, []
    if update.arrays is not None and shapes is not None:
        try:
            arrays = _of_the_model(update.arrays, shapes)
        except (TypeError, ValueError, EOFError) as error:
            losses.append(f"The update of '{tidy_name(update.site)}' is not recorded: {error}.")
        else:
            model, further = folder.write_model(arrays), further + len(update.arrays) - len(arrays)
    if further:
        losses.append(
            f"'{tidy_name(update.site)}' sends arrays beside the model's. They are not recorded, "
            "so no audit can say what they show to the server."
        )
    weight = float(update.count)
    if not 0 <= weight < _LARGEST_WEIGHT:
        losses.append(f"The weight {weight} of '{tidy_name(update.site)}' is recorded as 0.")
        weight = 0.0
    count = int(weight) if weight.is_integer() else weight
    entry = UpdateEntry(
        site=site, count=count, model=model, form=update.form, further_arrays=further
    )
    return entry, losses


def _of_the_model(arrays: Arrays, shapes: Mapping[str, tuple[int, ...]]) -> Arrays:
    if not arrays:
        raise ValueError("it holds no arrays")
    tensors = as_tensors({name: arrays[name] for name in arrays if name in shapes})
    if not tensors:
        names = listing([tidy_name(name) for name in arrays], _NAMES_SHOWN)
        raise ValueError(f"the global model has none of its arrays, {names}")
    if wrong := [name for name, tensor in tensors.items() if tensor.shape != shapes[name]]:
        raise ValueError(f"the global model has other shapes for {listing(wrong, _NAMES_SHOWN)}")
    return tensors


class RecordingWriter:
    """Writes a recording that is complete after each round, and readable by its owner only.

    A round that cannot be written, as on a full disk, raises nothing: it is logged as an error,
    listed in `lost`, and keeps an audit of the recording from passing. So does an update that
    does not fit the global model, except that the rest of its round is kept.

    Args:
        directory: A new or empty folder.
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
        self._alarm = alarm
        self._sites = {name: at for at, name in enumerate(_distinct(sites))}
        self._rounds_run = 0
        self._models: set[File] = set()
        self._reported: set[str] = set()
        self._masked: list[bool] = []
        self._manifest = Manifest(
            run=secrets.token_hex(16),
            source=source,
            counts_records=counts_records,
            every=int(every),
            global_only=global_only,
        )
        try:
            self._folder.require_unused()
            self._commit()
        except OSError as error:
            if error.errno not in _FULL_DISK:
                cause = f"cannot write there: {error.strerror}"
                raise InputError.at(directory, cause, "Name another folder") from None
            self._raise_alarm("the start of the run", error)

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
        if number <= self._rounds_run:
            cause = f"round {number} does not come after round {self._rounds_run}"
            raise InputError.at("number", cause, "Count from 1, and start a recording for each run")
        sites = [self._index(name) for name in _distinct([update.site for update in updates])]
        self._rounds_run = number
        self._masked += [secure_aggregation] if updates else []
        if not before:
            self.lose_round(number, ValueError("the server sent out no model"))
            return
        try:
            self._folder.create()
            is_kept = number % self._manifest.every == 0 or unlearning is not None
            first = self._manifest.initial
            start = self._folder.write_model(before) if is_kept or first is None else first.model
            end = self._folder.write_model(before if after is None else after)
            initial = first or Release(round=number - 1, model=start)
            rounds, models = self._manifest.rounds, {initial.model}
            if is_kept:
                entries = self._write_updates(sites, updates, (initial.model, start, end))
                sent = zip(entries, updates, strict=True)
                entry = RoundEntry(
                    number=number,
                    before=start,
                    after=end,
                    after_seen=after is not None,
                    updates=entries,
                    total_count=sum(kept.count for kept, u in sent if u.arrays is not None),
                    failed=failed,
                    notes={key: value for key, value in (notes or {}).items() if isfinite(value)},
                    unlearning=None if unlearning is None else self._index(tidy_name(unlearning)),
                )
                rounds += (self._folder.write_round(entry),)
                models |= {start, end, *(entry.model for entry in entries if entry.model)}
            latest = Release(round=number - (after is None), model=end)
            self._commit(initial=initial, latest=latest, rounds=rounds)
            self._models |= models
        except OSError as error:
            self.lose_round(number, error)
        finally:
            self._remove_unlisted_models()

    def keep_no_updates(self) -> None:
        """Keep only weights and global models, as a server must behind secure aggregation."""
        self._manifest = self._manifest.model_copy(update={"global_only": True})

    def lose_round(self, number: int, error: Exception) -> None:
        """Say that a round took place and could not be recorded."""
        self._rounds_run = max(self._rounds_run, number)
        self.lost.append(number)
        self._raise_alarm(f"round {number}", error)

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

    def _write_updates(
        self, sites: Sequence[int], updates: Sequence[Update], global_models: Sequence[File]
    ) -> tuple[UpdateEntry, ...]:
        shapes = None if self._manifest.global_only else self._folder.read_shapes(*global_models)

        def write(site: int, update: Update) -> tuple[UpdateEntry, list[str]]:
            return write_update(self._folder, site, update, shapes)

        with ThreadPoolExecutor(_THREADS) as pool:
            written = list(pool.map(write, sites, updates))
        for loss in (loss for _, losses in written for loss in losses):
            if loss not in self._reported:
                self._reported.add(loss)
                self._alarm(f"RECORDING INCOMPLETE from round {self._rounds_run}: {loss}")
        return tuple(entry for entry, _ in written)

    def _commit(self, **changes: object) -> None:
        state = {
            "sites": tuple(self._sites),
            "rounds_run": self._rounds_run,
            "claim": self.claim,
            "secure_aggregation": bool(self._masked) and all(self._masked),
            "finished": False,
        }
        manifest = self._manifest.model_copy(update=state | changes)
        self._folder.create()
        self._folder.write_manifest(manifest)
        self._manifest = manifest

    def _remove_unlisted_models(self) -> None:
        """Free what a skipped or lost round left behind."""
        latest = self._manifest.latest
        listed = {file.sha256 for file in (*self._models, *([latest.model] if latest else []))}
        with suppress(OSError):
            for path in (self._folder.root / "models").iterdir():
                if is_stored(path) and path.stem not in listed:
                    path.unlink()

    def _raise_alarm(self, what: str, error: Exception) -> None:
        self._alarm(
            f"RECORDING FAILED: {what} was not written to {self._folder.root}: {error}. Training "
            "goes on, and the rounds written so far stay readable."
        )


def _distinct(names: Sequence[str]) -> list[str]:
    tidy = [tidy_name(name) for name in names]
    if len(set(tidy)) < len(tidy):
        raise InputError.at("sites", "two sites have one name", "Give each a name of its own")
    return tidy

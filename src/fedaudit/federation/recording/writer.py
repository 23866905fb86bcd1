"""Writing a recording from any training loop."""

import errno
import logging
import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from math import isfinite
from pathlib import Path
from types import TracebackType
from typing import Literal, Self

import numpy as np
import torch
from torch import Tensor

from fedaudit.federation.recording.folder import Folder, safetensors_pieces
from fedaudit.federation.recording.format import (
    Claim,
    File,
    Manifest,
    Release,
    RoundEntry,
    UpdateEntry,
    tidy_name,
)
from fedaudit.support.arrays import Array
from fedaudit.support.errors import InputError

Arrays = Mapping[str, Tensor | Array]
"""A model's arrays by name, such as a `state_dict`."""

_FULL_DISK = (errno.ENOSPC, errno.EDQUOT)
_THREADS = 4
_LOG = logging.getLogger("fedaudit")


@dataclass(frozen=True, eq=False)
class Update:
    """What a site sent: its whole model after local training, and its number of records."""

    site: str
    arrays: Arrays | None
    """None for a reply that held no usable model."""
    count: int


class RecordingWriter:
    """Writes a recording that is complete after each round, and readable by its owner only.

    A round that cannot be written, as on a full disk, raises nothing: it is logged as an error,
    listed in `lost`, and keeps an audit of the recording from passing.

    Args:
        directory: A new or empty folder.
        every: Keep every nth round. The first and the newest global model are always kept.
        global_only: Keep no site's update.
        claim: The clipping and noise that the server applies, for the sites to check.
        sites: The sites that are known beforehand. Others are added as they first send.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        every: int = 1,
        global_only: bool = False,
        claim: Claim | None = None,
        sites: Sequence[str] = (),
        source: Literal["flower", "simulation", "other"] = "other",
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
        self._manifest = Manifest(
            run=secrets.token_hex(16), source=source, every=int(every), global_only=global_only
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
        after: Arrays,
        updates: Sequence[Update] = (),
        *,
        failed: int = 0,
        notes: Mapping[str, float] | None = None,
        unlearning: str | None = None,
    ) -> None:
        """Add a finished round, counted from 1.

        Args:
            before: The global model that the sites received. A `state_dict` shares its module's
                memory, so copy it before the module changes.
            after: The global model that the server released, with any noise.
            updates: What the sites sent, before any clipping at the server.
            failed: How many sites were asked to train and sent nothing.
            notes: Figures of the round, such as `sigma` and `clip_norm` where they vary.
            unlearning: The site whose request to forget was carried out in this round.
        """
        if number <= self._rounds_run:
            cause = f"round {number} does not come after round {self._rounds_run}"
            raise InputError.at("number", cause, "Count from 1, and start a recording for each run")
        sites = [self._index(name) for name in _distinct([update.site for update in updates])]
        self._rounds_run = number
        try:
            self._folder.create()
            is_kept = number % self._manifest.every == 0 or unlearning is not None
            first = self._manifest.initial
            start = self._write_model(before) if is_kept or first is None else first.model
            end = self._write_model(after)
            rounds, models = self._manifest.rounds, set() if first else {start}
            if is_kept:
                entries = self._write_updates(sites, updates, before)
                entry = RoundEntry(
                    number=number,
                    before=start,
                    after=end,
                    updates=entries,
                    total_count=sum(u.count for u in updates if u.arrays is not None),
                    failed=failed,
                    notes={key: value for key, value in (notes or {}).items() if isfinite(value)},
                    unlearning=None if unlearning is None else self._index(tidy_name(unlearning)),
                )
                rounds += (self._folder.write_round(entry),)
                models |= {start, end, *(entry.model for entry in entries if entry.model)}
            self._commit(
                initial=first or Release(round=number - 1, model=start),
                latest=Release(round=number, model=end),
                rounds=rounds,
            )
            self._models |= models
        except OSError as error:
            self.lose_round(number, error)
        finally:
            self._remove_unlisted_models()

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
        self, sites: Sequence[int], updates: Sequence[Update], before: Arrays
    ) -> tuple[UpdateEntry, ...]:
        shapes = {name: tuple(array.shape) for name, array in before.items()}

        def write(site: int, update: Update) -> UpdateEntry:
            model = None
            if update.arrays is not None and not self._manifest.global_only:
                model = self._write_if_usable(update.arrays, shapes)
            return UpdateEntry(site=site, count=update.count, model=model)

        with ThreadPoolExecutor(_THREADS) as pool:
            return tuple(pool.map(write, sites, updates))

    def _write_if_usable(self, arrays: Arrays, shapes: Mapping[str, object]) -> File | None:
        """One client's malformed reply must not cost the round."""
        try:
            tensors = _tensors(arrays)
        except (TypeError, ValueError, EOFError):
            return None
        fits = all(shapes.get(name) == tuple(tensor.shape) for name, tensor in tensors.items())
        return self._write_model(tensors) if tensors and fits else None

    def _write_model(self, arrays: Arrays) -> File:
        return self._folder.write("models", *safetensors_pieces(_tensors(arrays)))

    def _commit(self, **changes: object) -> None:
        state = {
            "sites": tuple(self._sites),
            "rounds_run": self._rounds_run,
            "claim": self.claim,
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
                if path.stem not in listed:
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


def _tensors(arrays: Arrays) -> dict[str, Tensor]:
    """Dense tensors on the CPU that share no memory, which safetensors refuses in tied weights."""
    tensors, storages = {}, set()
    for name, array in arrays.items():
        if not isinstance(array, Tensor):
            array = torch.from_numpy(np.require(array, requirements=["C", "W"]))
        tensor = array.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        tensors[name] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    return tensors

"""Saving a long job's progress now and then, so that a killed run loses little of it."""

import logging
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import islice
from types import SimpleNamespace
from typing import TypeVar

from fedaudit.jobs.cache import OutputStore
from fedaudit.jobs.state import ObjectState, UnsavableError
from fedaudit.support.errors import RunError

_Step = TypeVar("_Step")

LEAST_SECONDS_APART = 2.0
WORK_TO_SAVING = 50
_LOG = logging.getLogger("fedaudit")
_place: ContextVar[tuple[OutputStore, str] | None] = ContextVar("checkpoint", default=None)


@contextmanager
def keeping_progress(store: OutputStore, key: str) -> Iterator[None]:
    """Let the job in this block save its progress through `resumed`, until it has finished."""
    token = _place.set((store, f"{key}.progress"))
    try:
        yield
    finally:
        _place.reset(token)
    store.discard(f"{key}.progress")


def resumed(
    steps: Iterable[_Step],
    roots: Sequence[object],
    constants: tuple[type, ...],
    known: Sequence[object] = (),
) -> Iterator[_Step]:
    """Yield the steps that an earlier try did not finish, and save the state between them.

    The objects first get the state that the earlier try saved. The other arguments are those of
    `ObjectState`. Nothing is saved outside `keeping_progress`, or if the state has no plain form.
    """
    progress = SimpleNamespace(done=0)
    checkpoint = _Checkpoint([*roots, progress], constants, known)
    for step in islice(steps, progress.done, None):
        yield step
        progress.done += 1
        checkpoint.save_if_due()


class _Checkpoint:
    def __init__(
        self, roots: Sequence[object], constants: tuple[type, ...], known: Sequence[object]
    ) -> None:
        self._due = math.inf
        if (place := _place.get()) is None:
            return
        self._store, self._key = place
        with suppress(UnsavableError):
            self._state = ObjectState(roots, constants, known)
            self._due = time.monotonic() + LEAST_SECONDS_APART
            if self._store.holds(self._key):
                with suppress(ValueError, LookupError, AttributeError, RuntimeError):
                    self._state.restore(self._store.read(self._key))
                    _LOG.info("A federation goes on from its last saved round.")

    def save_if_due(self) -> None:
        """Save the state, but so seldom that it takes at most a fiftieth of the time."""
        if (started := time.monotonic()) < self._due:
            return
        try:
            self._store.write(self._key, self._state.saved())
        except (UnsavableError, RunError):  # On a full disk, the result itself may still fit.
            self._due = math.inf
        else:
            taken = time.monotonic() - started
            self._due = started + taken + max(LEAST_SECONDS_APART, WORK_TO_SAVING * taken)

"""Attacks on a defence that gates its queries by their perceptual hashes.

They ask about slightly changed copies of the candidates, made from the candidates and the
defence's public settings. No hash list is read.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Protocol, runtime_checkable

import numpy as np

from fedaudit.attacks.attack import Evidence, QueryAttack, Signals
from fedaudit.attacks.membership.hash_search import Search
from fedaudit.attacks.membership.lira import joined_ratio
from fedaudit.attacks.membership.probabilities import log_probabilities
from fedaudit.attacks.views import QueryView
from fedaudit.data.hash_index import HashIndex
from fedaudit.data.phash import Hashes, Pixels, as_8bit, from_8bit, phash
from fedaudit.federation.defense import Query
from fedaudit.federation.guarantee import Observer
from fedaudit.federation.records import Records
from fedaudit.federation.view import FederationProtocol
from fedaudit.support.arrays import Array, Bools, Floats, Ints
from fedaudit.support.memo import Memo
from fedaudit.support.seeding import stream
from fedaudit.tasks.classification import log_odds

_NOISE_LEVELS = (1, 2)
_ATTEMPTS = 40
_MILDEST_SHARE = 0.05
_SAMPLE = 16


@runtime_checkable
class HashGate(Protocol):
    """What is public of a defence such as AugMixCloak."""

    @property
    def alpha(self) -> float: ...
    @property
    def reach(self) -> int | None: ...
    def disturbance(self, like: Pixels) -> Callable[[Hashes], Floats]: ...
    def model_dump_json(self) -> str: ...


@dataclass(frozen=True, eq=False)
class Copies:
    """The changed copies of one block of candidates, as they are stored."""

    inside: Array
    """Sets the gate off if the candidate is a member, and no other candidate's hash does."""
    outside: Array
    """Gets past the gate; where nothing does, it comes through as like the candidate as it can."""
    effort: Signals
    """For each candidate, whether `outside` was found, and how far it is from the candidate."""


class GateAttack(QueryAttack):
    """An attack that exists only against a hash gate."""

    needs_classes = True

    def observer_in(self, protocol: FederationProtocol) -> Observer | None:
        return self.observer if _gates(protocol) else None

    @abstractmethod
    def ask(self, query: Query, copies: Copies, labels: Ints) -> Floats:
        """Return one number for each candidate of a block."""

    def observe(self, view: QueryView) -> Signals:
        blocks = [
            {"signal": self.ask(view.query, copies, view.candidates.labels[block]), **copies.effort}
            for block, copies in zip(view.candidates.blocks(), copies_of(view), strict=True)
        ]
        return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}

    def details(self, evidence: Evidence) -> Mapping[str, float]:
        signals = evidence.targets
        return {
            "copies_found": float(signals["found"].mean()),
            "mean_rms_change_in_grey_levels": float(signals["rms"].mean()),
            "largest_rms_change_in_grey_levels": float(signals["rms"].max()),
        }


class HashEvasion(GateAttack):
    """Slips a changed copy past the gate, and runs LiRA with references asked the same way."""

    name = "hash-evasion"
    min_references = 1

    def ask(self, query: Query, copies: Copies, labels: Ints) -> Floats:
        return log_odds(query(copies.outside), labels)

    def score(self, evidence: Evidence) -> Floats:
        targets, references = evidence.targets["signal"], evidence.references["signal"]
        return joined_ratio(targets[..., None], references[..., None], evidence)


class TwoQuery(GateAttack):
    """Two near-equal images, one on each side of the gate, get unlike answers only for a member."""

    name = "two-query"

    def ask(self, query: Query, copies: Copies, labels: Ints) -> Floats:
        gap = log_probabilities(query(copies.inside)) - log_probabilities(query(copies.outside))
        return np.asarray(np.linalg.norm(gap, axis=1))

    def score(self, evidence: Evidence) -> Floats:
        return evidence.targets["signal"]


_copies: Memo[list[Copies]] = Memo(1 << 28)


def copies_of(view: QueryView) -> Iterable[Copies]:
    """Return the copies of each block of candidates, which are the same for every federation."""
    gate, candidates = _gates(view.protocol)[0], view.candidates
    copies = map(_Copier(gate, view.suspects).copy, _blocks(candidates))
    if (size := 2 * len(candidates) * candidates.source[0].nbytes) > _copies.most_bytes:
        return copies
    settings = gate.model_dump_json() if gate.reach is None else str(gate.reach)
    inputs: Iterator[Array | str] = chain(
        [settings], _blocks(candidates), ["among"], _blocks(view.suspects)
    )
    return _copies.get(inputs, size, lambda: list(copies))


def _blocks(records: Records) -> Iterator[Array]:
    return map(records.features, records.blocks())


def _gates(protocol: FederationProtocol) -> list[HashGate]:
    return [defense for defense in protocol.defenses if isinstance(defense, HashGate)]


class _Copier:
    def __init__(self, gate: HashGate, suspects: Records) -> None:
        self._gate, self._suspects = gate, suspects
        self._rng = stream(0, "hash copies")

    def copy(self, stored: Array) -> Copies:
        images, inside = as_8bit(stored), stored
        if (reach := self._gate.reach) is None:
            outside = self._least_disturbed(images)
        else:
            outside = self._beyond(images, reach)
            if reach > 1:
                inside = from_8bit(self._alone(images, reach).copies, stored.dtype)
        change = np.subtract(outside.copies, images, dtype=np.int16)
        squares = np.einsum("nchw,nchw->n", change, change, dtype=np.int64) / images[0].size
        effort = {"found": outside.found, "rms": np.sqrt(squares)}
        return Copies(inside, from_8bit(outside.copies, stored.dtype), effort)

    def _beyond(self, images: Pixels, reach: int) -> Search:
        """Search for copies out of reach of every candidate's hash, as any may be listed."""
        search = Search(images, lambda hashes, _: ~self._maybe_listed.near(hashes), self._rng)
        if not reach:
            search.add_noise(_NOISE_LEVELS)
        search.aim([reach // 2 + 1 + attempt // 4 for attempt in range(_ATTEMPTS)])
        return search

    def _alone(self, images: Pixels, reach: int) -> Search:
        """Search for copies near their own hash alone, so that a look-alike raises no alarm."""
        own = phash(images)

        def suits(hashes: Hashes, rows: Ints) -> Bools:
            is_near: Bools = np.bitwise_count(hashes ^ own[rows]) <= reach
            return is_near & ~self._maybe_listed.near(hashes, ignoring=own[rows])

        search = Search(images, suits, self._rng)
        search.aim([reach // 2] * _ATTEMPTS)
        return search

    def _least_disturbed(self, images: Pixels) -> Search:
        """Search for copies whose hashes select mild operations, and allow for the fusion."""
        alpha, disturbance = self._gate.alpha, self._gate.disturbance(images[:_SAMPLE])
        any_hashes = self._rng.integers(0, 1 << 64, 1000, dtype=np.uint64)
        mild = np.quantile(disturbance(any_hashes), _MILDEST_SHARE)
        unfused = (images - (1 - alpha) * self._mean) / (alpha or 1)
        search = Search(
            np.rint(unfused).clip(0, 255).astype(np.uint8),
            lambda hashes, _: disturbance(hashes) <= mild,
            self._rng,
        )
        search.aim([1 + attempt // 4 for attempt in range(_ATTEMPTS)])
        return search

    @cached_property
    def _maybe_listed(self) -> HashIndex:
        hashes = np.concatenate(list(map(phash, _blocks(self._suspects))))
        return HashIndex(hashes, self._gate.reach or 0)

    @cached_property
    def _mean(self) -> Floats:
        """Stands in for the prototypes, which are secret."""
        total = sum(as_8bit(images).sum(axis=0) for images in _blocks(self._suspects))
        return np.asarray(total / len(self._suspects), dtype=np.float32)

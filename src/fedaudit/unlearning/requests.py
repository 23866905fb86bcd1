"""Drawing deletion requests, and refusing those that nobody could make."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress

import numpy as np

from fedaudit.data.naming import listing, plural
from fedaudit.data.units import Units
from fedaudit.federation.records import Records
from fedaudit.support.arrays import Bools, Floats, Ints
from fedaudit.support.errors import Fault, InputError, collect_into, raise_faults, suggest
from fedaudit.unlearning.settings import RequestSettings


@dataclass(frozen=True, eq=False)
class Request:
    requester: int
    """At class level, one of the holders: the one whose models an attack compares."""
    forgets: Mapping[int, Bools] = field(default_factory=dict)
    """For each client that forgets anything, which of its records. Empty in the control."""

    def remaining(self, clients: Sequence[Records]) -> list[Records]:
        return [
            records.take(~self.forgets[client]) if client in self.forgets else records
            for client, records in enumerate(clients)
        ]

    def forgotten(self, clients: Sequence[Records]) -> Records:
        return Records.joined([clients[c].take(which) for c, which in self.forgets.items()])


class Requests:
    """The requests that these clients can make. Raises `InputError` if there are none."""

    def __init__(
        self,
        settings: RequestSettings,
        clients: Sequence[Records],
        class_names: Sequence[str],
        client_names: Sequence[str],
    ) -> None:
        self._settings, self._clients = settings, clients
        self._counts = np.array(
            [np.bincount(own.labels, minlength=len(class_names)) for own in clients]
        )
        faults: list[Fault] = []
        with collect_into(faults):
            allowed = _allowed_classes(settings, class_names)
        with collect_into(faults):
            asking = _asking_clients(settings.client, client_names)
        with collect_into(faults):
            self._require_a_remainder()
        raise_faults(faults)
        self._eligible = np.array([self._labels_of(c, allowed) for c in range(len(clients))])
        least = 1 if settings.level == "client" else settings.labels
        self.requesters = [client for client in asking if self._eligible[client].sum() >= least]
        if not self.requesters:
            raise self._nobody_can_ask(asking, allowed, class_names, client_names)

    def draw(self, rng: np.random.Generator) -> Request:
        requester = int(rng.choice(self.requesters))
        own = self._clients[requester]
        if self._settings.level == "client":
            return Request(requester, {requester: np.ones(len(own), dtype=bool)})
        choices = np.flatnonzero(self._eligible[requester])
        labels = rng.choice(choices, self._settings.labels, replace=False)
        if self._settings.level == "sample":
            return Request(requester, {requester: self._sample(requester, labels, rng)})
        holders = np.flatnonzero(self._counts[:, labels].any(axis=1)).tolist()
        return Request(requester, {c: np.isin(self._clients[c].labels, labels) for c in holders})

    def odds(self, requester: int | None = None) -> Floats:
        """Return each label's chance to be in a request, from anybody or from this client."""
        eligible = self._eligible[self.requesters if requester is None else [requester]]
        drawn = self._settings.labels / eligible.sum(axis=1, keepdims=True)
        odds: Floats = (eligible * (1.0 if self._settings.level == "client" else drawn)).mean(0)
        return odds

    def size(self, client: int) -> int:
        """Count the records in a client's request at sample level, before groups are made whole."""
        share = self._settings.fraction * len(self._clients[client])
        return max(self._settings.labels, round(share))

    def _quota(self, client: int) -> int:
        """Return how many records of a label the client needs, to ask about it."""
        sample = self._settings.level == "sample"
        return -(-self.size(client) // self._settings.labels) if sample else 1

    def _labels_of(self, client: int, allowed: Bools) -> Bools:
        enough: Bools = self._counts[client] >= self._quota(client)
        return enough if self._settings.level == "client" else enough & allowed

    def _sample(self, client: int, labels: Ints, rng: np.random.Generator) -> Bools:
        """Choose records of these labels in equal parts.

        A group, such as a patient, stays whole.
        """
        own = self._clients[client]
        units = Units.of(np.arange(len(own)), own.groups)
        chosen: list[Ints] = []
        for label, part in zip(
            labels, np.array_split(range(self.size(client)), len(labels)), strict=True
        ):
            held = np.bincount(units.of_record[own.labels == label], minlength=len(units))
            order = rng.permutation(np.flatnonzero(held))
            chosen.append(order[: np.searchsorted(held[order].cumsum(), len(part)) + 1])
        return np.isin(units.of_record, np.concatenate(chosen))

    def _require_a_remainder(self) -> None:
        settings, held = self._settings, int(self._counts.any(axis=0).sum())
        if settings.level != "client" and settings.labels > held - (settings.level == "class"):
            raise InputError.at(
                "unlearning.labels",
                f"it is {settings.labels}, and the clients hold {plural(held, 'class')}",
                "Ask for fewer; at class level, one class has to remain",
            )
        if len(self._clients) > 1:
            return
        everything = settings.level == "sample" and self.size(0) >= len(self._clients[0])
        if settings.level == "client" or everything:
            raise InputError.at(
                "unlearning.level",
                "the only client would forget all its records, and nothing would remain",
                "Use more clients, or forget a part of the records",
            )

    def _nobody_can_ask(
        self,
        asking: list[int],
        allowed: Bools,
        class_names: Sequence[str],
        client_names: Sequence[str],
    ) -> InputError:
        settings = self._settings
        who = "no client has" if len(asking) > 1 else f"{client_names[asking[0]]} does not have"
        names = listing([f"'{name}'" for name in compress(class_names, allowed)])
        among = f" among {names}" if settings.classes else ""
        held = (self._counts[asking] > 0) & allowed
        if held.sum(axis=1).max() < settings.labels:
            return InputError.at(
                "unlearning.classes" if settings.classes else "unlearning.labels",
                f"{who} records of {plural(settings.labels, 'label')}{among}",
                "Ask for fewer labels or other classes, or let another client ask",
            )
        return InputError.at(
            "unlearning.fraction",
            f"a request for {settings.fraction * 100:g}% of a client's records needs "
            f"{plural(settings.labels, 'label')}{among} with "
            f"{min(map(self._quota, asking)):,} or more records each, and {who} that",
            "Lower the fraction, or change unlearning.labels, classes or client",
        )


def _allowed_classes(settings: RequestSettings, names: Sequence[str]) -> Bools:
    wanted = names if settings.classes is None else [str(name) for name in settings.classes]
    raise_faults(
        Fault("unlearning.classes", f"the data has no class '{name}'", suggest(name, names))
        for name in wanted
        if name not in names
    )
    return np.isin(names, wanted)


def _asking_clients(client: int | str | None, names: Sequence[str]) -> list[int]:
    if client is None:
        return list(range(len(names)))
    if client in names:
        return [names.index(client)]
    if isinstance(client, int) and client < len(names):
        return [client]
    in_range = f"Give an index from 0 to {len(names) - 1}"
    remedy = suggest(client, names) if isinstance(client, str) else in_range
    raise InputError.at("unlearning.client", f"there is no client {client!r}", remedy)

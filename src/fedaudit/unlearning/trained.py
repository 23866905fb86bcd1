"""A trained federation, as every method starts from it, and what a method leaves behind."""

import tempfile
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from fedaudit.federation.defense import Defense, Setup
from fedaudit.federation.layout import Layout
from fedaudit.federation.network import Network
from fedaudit.federation.records import Records
from fedaudit.federation.round import Round
from fedaudit.federation.simulator import Simulator
from fedaudit.federation.view import FederationProtocol, RoundViews

INTERVAL = 2
MOST_BYTES_IN_MEMORY = 2**26
Sight = Callable[[Round, int], Tensor | None]
"""Gives the nearest to a client's model that its recipient gets in a round, if it sent one."""


def sight_in(setup: Setup, layout: Layout) -> Sight:
    """Return what the server makes of a client's model, with the help of any colluders."""
    federation, sizes = setup.federation, setup.client_sizes
    if not (federation.secure_aggregation and federation.colluders):
        return Round.unmasked
    protocol = FederationProtocol(federation, len(sizes), sizes=sizes)

    def seen(round_: Round, client: int) -> Tensor | None:
        return (
            RoundViews(round_, protocol, layout).shown_to("server", None, [client]).sent.get(client)
        )

    return seen


@dataclass(frozen=True, eq=False)
class Models:
    """The models at one moment."""

    shared: Tensor
    """A row for each aggregation group: with a server, the one global model."""
    sent: Mapping[int, Tensor]
    """What the watched clients sent, if they sent anything."""


@dataclass(frozen=True, eq=False)
class Run:
    """What is kept of a run of one or more rounds."""

    first: Models
    """The first round's result, and the first model that each client sent."""
    last: Models
    finite: bool
    """Whether no model on the way held a NaN or an infinity."""

    @classmethod
    def of(
        cls, rounds: Iterable[Round], watched: Collection[int], seen: Sight = Round.unmasked
    ) -> Self:
        """Play the rounds, and keep the global models and what is `seen` of the watched clients."""
        first: dict[int, Tensor] = {}
        last, finite = {}, True
        for each in rounds:
            if each.number == 1:
                opening = each.after
            finite &= not each.left_out
            for client in watched:
                if (model := seen(each, client)) is not None:
                    last[client] = model.clone()
                    first.setdefault(client, last[client])
        finite &= bool(each.after.isfinite().all())
        return cls(Models(opening, first), Models(each.after, last), finite)


class StoredUpdates:
    """What FedEraser's server keeps: the clients' updates of every second round.

    Of later rounds the replay reads only each array's norm, so only the first is kept whole.
    Beyond `most_bytes` that round goes to a private temporary file, which ends with this object.
    """

    def __init__(self, layout: Layout, most_bytes: int = MOST_BYTES_IN_MEMORY) -> None:
        self._layout = layout
        self._file = tempfile.SpooledTemporaryFile(most_bytes)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.norms: list[dict[int, Tensor]] = []
        """For each kept round and each of its senders, the norm of each array's update."""

    def keeping(self, rounds: Iterable[Round]) -> Iterator[Round]:
        """Pass the rounds on, and store what a replay needs."""
        for each in rounds:
            if (each.number - 1) % INTERVAL == 0:
                self._keep(each)
            yield each

    def first_model(self, client: int) -> Tensor:
        """Return what this client sent in the first round, on the CPU."""
        size = 4 * self._layout.size
        self._file.seek(list(self.norms[0]).index(client) * size)
        return torch.frombuffer(bytearray(self._file.read(size)), dtype=torch.float32)

    def _keep(self, kept: Round) -> None:
        norms = {}
        for client, model in zip(kept.senders, kept.sent, strict=True):
            norms[client] = array_norms(model - kept.received_by(client), self._layout)
            if not self.norms:
                self._file.write(model.numpy(force=True).tobytes())
        self.norms.append(norms)


def array_norms(update: Tensor, layout: Layout) -> Tensor:
    return torch.stack([update[slot.span].norm() for slot in layout.slots])


@dataclass(frozen=True, eq=False)
class Trained:
    """A trained federation. No method changes it, so many requests can start from it."""

    network: Network
    setup: Setup
    defenses: Sequence[Defense]
    clients: Sequence[Records]
    run: Run
    stored: StoredUpdates
    """Filled only for `federaser`."""
    watched: Collection[int]
    """The clients whose own models are kept."""

    def run_of(self, rounds: Iterable[Round]) -> Run:
        """Play further rounds of this federation, and keep what its observers see of them."""
        return Run.of(rounds, self.watched, sight_in(self.setup, self.network.layout))

    def simulator(self, clients: Sequence[Records], seed: int) -> Simulator:
        """Return the same training from the same initial model, with new batches and noise."""
        return Simulator(self.network, self.setup, clients, seed, self.defenses)


@dataclass(frozen=True, eq=False)
class Unlearned:
    before: Run
    """What the new run is to be compared with."""
    after: Run

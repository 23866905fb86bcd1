"""A trained federation, as every method starts from it, and what a method leaves behind."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from fedaudit.federation.defense import Defense, Setup
from fedaudit.federation.network import Network
from fedaudit.federation.records import Records
from fedaudit.federation.round import Round
from fedaudit.federation.simulator import Simulator
from fedaudit.unlearning.stored_updates import StoredUpdates


@dataclass(frozen=True, eq=False)
class Models:
    """The models at one moment."""

    shared: Tensor
    """A row for each circle: with a server, the one global model."""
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
    def of(cls, rounds: Iterable[Round], watched: Collection[int]) -> Self:
        first: dict[int, Tensor] = {}
        last, finite = {}, True
        for each in rounds:
            if each.number == 1:
                opening = each.after
            finite &= not each.left_out
            for client in watched:
                if (model := each.sent_by(client)) is not None:
                    last[client] = model.clone()
                    first.setdefault(client, last[client])
        finite &= bool(each.after.isfinite().all())
        return cls(Models(opening, first), Models(each.after, last), finite)


@dataclass(frozen=True, eq=False)
class Trained:
    """No method changes it, so that many requests can start from it."""

    network: Network
    setup: Setup
    defenses: Sequence[Defense]
    clients: Sequence[Records]
    run: Run
    stored: StoredUpdates
    """Filled only for `federaser`."""
    watched: Collection[int]
    """The clients whose own models are kept."""

    def simulator(self, clients: Sequence[Records], seed: int) -> Simulator:
        """The same training from the same initial model, with new batches and new noise."""
        return Simulator(self.network, self.setup, clients, seed, self.defenses)


@dataclass(frozen=True, eq=False)
class Unlearned:
    before: Run
    """What the new run is to be compared with."""
    after: Run

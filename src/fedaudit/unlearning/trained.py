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
    """Where a run ended."""

    shared: Tensor
    """A row for each circle: with a server, the one global model."""
    sent: Mapping[int, Tensor]
    """The last model of each watched client that sent one."""
    finite: bool
    """Whether no model on the way held a NaN or an infinity."""

    @classmethod
    def after(cls, rounds: Iterable[Round], watched: Collection[int]) -> Self:
        sent, finite = {}, True
        for last in rounds:
            finite &= not last.left_out
            for client in watched:
                if (model := last.sent_by(client)) is not None:
                    sent[client] = model.clone()
        return cls(last.after, sent, finite and bool(last.after.isfinite().all()))


@dataclass(frozen=True, eq=False)
class Trained:
    """No method changes it, so that many requests can start from it."""

    network: Network
    setup: Setup
    defenses: Sequence[Defense]
    clients: Sequence[Records]
    models: Models
    stored: StoredUpdates
    """Filled only for `federaser`."""
    watched: Collection[int]
    """The clients whose own models are kept."""

    def simulator(self, clients: Sequence[Records], seed: int) -> Simulator:
        """The same training from the same initial model, with new batches and new noise."""
        return Simulator(self.network, self.setup, clients, seed, self.defenses)


@dataclass(frozen=True, eq=False)
class Unlearned:
    models: Models
    sent_before: Mapping[int, Tensor]
    """What to compare each watched client's new model with."""

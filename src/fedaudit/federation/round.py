"""One round, as the simulator yields it and as a recording reads back."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from fedaudit.federation.topology import Topology


@dataclass(frozen=True, eq=False)
class Round:
    """All that was sent and received. No observer sees all of it: attacks get a view."""

    number: int
    """Counted from 1."""
    topology: Topology
    before: Tensor
    """The models at the start, a row for each aggregation group. With a server there is one."""
    after: Tensor
    """The same after aggregation, with any noise that the server adds."""
    senders: tuple[int, ...]
    sent: Tensor
    """The senders' models after local training, before any clipping or noise at the server."""
    counts: tuple[float, ...]
    """The senders' weights: their numbers of records, unless a recording has other weights."""
    total_count: float
    """The records of all who were aggregated, some of whom a recording may leave out."""
    left_out: tuple[int, ...] = ()
    """Clients whose model held a NaN or an infinity, and which are not among the senders."""
    notes: Mapping[str, float] = field(default_factory=dict)
    """What the defences have to say of this round, such as the noise's σ."""
    summed: Tensor | None = None
    """Under secure aggregation: the weighted mean that the server unmasks, before its own noise."""

    def received_by(self, client: int) -> Tensor:
        return self.before[self.topology.model_of[client]]

    def sent_by(self, client: int) -> Tensor | None:
        return self.sent[self.senders.index(client)] if client in self.senders else None

    def unmasked(self, client: int) -> Tensor | None:
        """Return the model that the client sent or, under secure aggregation, the mean of all."""
        own = self.sent_by(client)
        return own if own is None or self.summed is None else self.summed

"""Who hears from whom."""

from dataclasses import dataclass
from functools import cached_property

from fedaudit.federation.settings import TopologyName


@dataclass(frozen=True)
class Topology:
    """Who averages with whom. Clients of one aggregation group hold the same model.

    So a federation has one model for each distinct group: a single one with a server or on `full`.
    """

    name: TopologyName
    size: int

    @property
    def has_server(self) -> bool:
        return self.name == "server"

    def distance(self, one: int, other: int) -> int:
        """Count the aggregations that an update needs to get from one client to the other."""
        gap = abs(one - other)
        if self.name == "ring":
            return min(gap, self.size - gap)
        if self.name == "star" and gap and one and other:
            return 2
        return min(gap, 1)

    def aggregation_group(self, client: int) -> tuple[int, ...]:
        """Return the clients whose models enter this client's next one, itself included."""
        return tuple(other for other in range(self.size) if self.distance(client, other) <= 1)

    @cached_property
    def aggregation_groups(self) -> tuple[tuple[int, ...], ...]:
        return tuple(dict.fromkeys(self._group_of))

    @cached_property
    def model_of(self) -> tuple[int, ...]:
        """The index of each client's group, which is its row among a round's models."""
        if len(self.aggregation_groups) == 1:
            return (0,) * self.size
        return tuple(map(self.aggregation_groups.index, self._group_of))

    @cached_property
    def _group_of(self) -> list[tuple[int, ...]]:
        if self.name in ("server", "full"):
            return [self.aggregation_group(0)] * self.size
        return [self.aggregation_group(client) for client in range(self.size)]

"""What a participant holds beyond the round's models when it asks who took part."""

from dataclasses import dataclass

from torch import Tensor

from fedaudit.attacks.views import RoundView


@dataclass(frozen=True, eq=False, kw_only=True)
class ParticipationView(RoundView):
    """One round as a participant saw it.

    `holder` is the target's place, and the counts in `seen` are the planned ones.
    """

    own: Tensor
    """The attacker's model after training. It trains even in a round that it sits out."""

    @property
    def step(self) -> Tensor:
        """How the round changed the attacker's global model."""
        return (self.seen.after - self.seen.before)[: self.seen.parameters]

    @property
    def own_update(self) -> Tensor:
        return (self.own - self.seen.before)[: self.seen.parameters]

    @property
    def own_weight(self) -> float:
        """The attacker's planned share of the mean, or 0 if it was not sampled."""
        seen = self.seen
        return 0.0 if seen.node is None else seen.counts.get(seen.node, 0) / seen.total_count

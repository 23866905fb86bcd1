"""Who is shown what. Every question, simulated or recorded, takes its observers from here."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from types import EllipsisType
from typing import Literal

from torch import Tensor

from fedaudit.federation.defense import Defense
from fedaudit.federation.guarantee import Observer
from fedaudit.federation.layout import Layout
from fedaudit.federation.round import Round
from fedaudit.federation.settings import FederationSettings
from fedaudit.federation.topology import Topology

Access = Literal["answers", "global-models", "updates"]
"""What an attack reads: the served model's answers, each round's model, or single clients'."""

PERIODS = 5


@dataclass(frozen=True)
class FederationProtocol:
    """The public rules of a federation, which decide what each observer learns."""

    settings: FederationSettings
    clients: int
    defenses: tuple[Defense, ...] = ()
    """The defences at query time. They hold settings and no secret, and attackers know them."""
    is_exact: bool = True
    """Whether a round's model follows from the updates alone, with no clipping or noise."""
    has_lone_senders: bool = False
    """Whether a client is usually the only one to send in its rounds."""
    planned_counts: tuple[int, ...] | None = None
    """Shown in place of the clients' real counts, where those would tell who took part."""
    sizes: tuple[int, ...] = ()
    """The clients' planned sizes, where they are known. The largest make the best colluders."""

    @cached_property
    def topology(self) -> Topology:
        return Topology(self.settings.topology, self.clients)

    @property
    def has_server(self) -> bool:
        return self.settings.has_server

    def recipient(self, access: Access) -> Observer:
        """Return the weakest observer to whom this is sent."""
        if access == "answers":
            return "outsider"
        return "server" if access == "updates" and self.has_server else "participant"

    @property
    def shows_sums_only(self) -> bool:
        """Whether secure aggregation hides single updates: not if all the others are known."""
        is_unmasked = self._leaves_one and (self.is_exact or self.settings.colluders > 0)
        return self.settings.secure_aggregation and not is_unmasked

    @property
    def _leaves_one(self) -> bool:
        """Whether a participant, with any colluders, knows every update but one."""
        return 1 < self.clients <= max(self.settings.colluders, 1) + 1

    def coalition(self, node: int | None, attacked: Collection[int]) -> tuple[int, ...]:
        """Return the clients who pool their updates: `node`, and the largest that are not attacked.

        Without a server there are none, since each model already reaches a neighbour whole.
        """
        own = () if node is None else (node,)
        others = [c for c in range(self.clients) if c != node and c not in attacked]
        others.sort(key=lambda client: -self.sizes[client] if self.sizes else 0)
        wanted = max(self.settings.colluders - len(own), 0) if self.has_server else 0
        return (*own, *others[:wanted])

    @property
    def serving_nodes(self) -> list[int | None]:
        """A node for each model that is served; None is the server, or anybody if all are alike."""
        is_alike = len(self.topology.aggregation_groups) == 1 and not self.defenses
        if not self.settings.local_layers and (self.has_server or is_alike):
            return [None]
        return list(range(self.clients))

    def updates_shown(self, observer: Observer, node: int | None) -> tuple[int, ...]:
        """Return the clients whose models reach an observer, if only within a sum.

        `node` is the observer's own client, if it is one.
        """
        if observer == "server":
            return tuple(range(self.clients))
        if observer == "outsider" or node is None:
            return ()
        return (node,) if self.has_server else self.topology.aggregation_group(node)

    def credited(self, observer: Observer) -> Observer:
        """Return the weakest observer who can work out all that this one is shown.

        Whoever knows all updates but one takes them out of the mean and has the last. Where one
        client sends in a round, the global model is that client's model. And it is all that
        secure aggregation shows to the server.
        """
        is_mean_enough = self.has_lone_senders or self.settings.secure_aggregation
        is_exposed = self._leaves_one or (self.clients > 1 and is_mean_enough)
        return "participant" if observer == "server" and is_exposed and self.is_exact else observer


@dataclass(frozen=True, eq=False)
class ObservedRound:
    """One round, as far as one observer saw it. Models are flat vectors, to be left unchanged."""

    number: int
    """Counted from 1."""
    rounds: int
    topology: Topology
    node: int | None
    """The observer, if it is a known client."""
    before: Tensor
    """The model that the observer held at the start."""
    after: Tensor
    sent: Mapping[int, Tensor]
    """The clients' models that reached it, its own included."""
    counts: Mapping[int, float]
    total_count: float
    """The records behind `after`."""
    layout: Layout
    aggregate: Tensor | None = None
    """What a server optimiser stepped towards, as far as the global models give it away."""
    clip_norm: float | None = None
    """The length to which the server cuts each update, which it publishes."""
    weight: float | None = None
    """Each model's share in the mean, where the server weighs all alike."""
    is_summed: bool = False
    """Whether secure aggregation has put the senders' weighted mean in place of each model."""
    colluders: tuple[int, ...] = ()
    """The clients on the observer's side. A participant sees them as one large client, `node`,
    and a server finds them taken out of the secure sum."""

    @property
    def parameters(self) -> int:
        """The length of a vector's trainable part."""
        return self.layout.parameters

    @property
    def period(self) -> int:
        """Which fifth of the training this is, so that signals do not grow with the rounds."""
        return (self.number - 1) * PERIODS // self.rounds

    @property
    def mean(self) -> Tensor:
        """The clients' mean, with any noise."""
        return self.after if self.aggregate is None else self.aggregate

    @cached_property
    def peers(self) -> Tensor:
        """The mean of the clients' models, less the observer's own if it is one of them."""
        return self.mean if self.node is None else self.mean_without(self.node)

    def arrays(self, weights: Tensor) -> dict[str, Tensor]:
        """Split a model, or a difference of models, into arrays as in a state dict."""
        return self.layout.views(weights)

    def mean_without(self, client: int) -> Tensor:
        """Return the mean of the other clients' models.

        If none was seen, it comes from the step.
        """
        if client not in self.sent:
            return self.mean
        if self.is_summed:
            return self.before
        if len(self.sent) > 1:
            return (self._sum - self.sent[client]) / (len(self.sent) - 1)
        share = self.weight or self.counts[client] / self.total_count
        if share >= 1:
            return self.before
        own = self.sent[client]
        if self.clip_norm and (length := float((own - self.before).norm())) > self.clip_norm:
            own = self.before + (own - self.before) * (self.clip_norm / length)
        return (self.mean - share * own) / (1 - share)

    def holds(self, weights: Tensor) -> bool:
        """Tell whether this is one of the round's own tensors, and not one computed from them."""
        return id(weights) in self._ids

    @cached_property
    def _ids(self) -> set[int]:
        return {id(model) for model in (self.before, self.after, *self.sent.values())}

    @cached_property
    def _sum(self) -> Tensor:
        total = self.before.new_zeros(self.before.shape)
        for model in self.sent.values():
            total += model
        return total


class RoundViews:
    """One round as each observer sees it. `aggregate` is what an `Unstepper` made of it."""

    def __init__(
        self,
        round_: Round,
        protocol: FederationProtocol,
        layout: Layout,
        aggregate: Tensor | None = None,
    ) -> None:
        self._round, self._protocol, self._layout = round_, protocol, layout
        self._aggregate = aggregate
        self._shown: dict[tuple[Observer, int | None, tuple[int, ...]], ObservedRound] = {}
        self._copies: dict[tuple[str, int | EllipsisType], Tensor] = {}

    def shown_to(
        self, observer: Observer, node: int | None, attacked: Collection[int] = ()
    ) -> ObservedRound:
        """Return the round as an observer sees it.

        Args:
            observer: Who looks.
            node: Its own client, if it is a known one.
            attacked: The clients whose secrets are in question, and who thus do not collude.
        """
        protocol = self._protocol
        colluders: tuple[int, ...] = () if node is None else (node,)
        is_summed = observer == "server" and protocol.shows_sums_only
        if is_summed or (observer == "participant" and node is not None):
            colluders = protocol.coalition(node, attacked)
        if (key := (observer, node, colluders)) not in self._shown:
            seen = replace(self._alone(observer, node), colluders=colluders)
            self._shown[key] = self._pooled(seen) if set(colluders) - {node} else seen
        return self._shown[key]

    def _alone(self, observer: Observer, node: int | None) -> ObservedRound:
        round_, topology = self._round, self._round.topology
        visible = set(self._protocol.updates_shown(observer, node))
        rows = {client: row for row, client in enumerate(round_.senders) if client in visible}
        counts = {client: self._count(client) for client in rows}
        total: float = round_.total_count if topology.has_server else sum(counts.values())
        own = 0 if node is None else topology.model_of[node]
        if planned := self._protocol.planned_counts:
            total = sum(planned[client] for client in topology.aggregation_groups[own])
            total *= self._protocol.settings.client_fraction
        is_summed = observer == "server" and self._protocol.shows_sums_only
        sent = {
            client: self._copy("summed", ...) if is_summed else self._copy("sent", row)
            for client, row in rows.items()
        }
        return ObservedRound(
            number=round_.number,
            rounds=self._protocol.settings.rounds,
            topology=topology,
            node=node,
            before=self._copy("before", own),
            after=self._copy("after", own),
            sent=sent,
            counts=counts,
            total_count=total,
            layout=self._layout,
            aggregate=self._aggregate,
            clip_norm=round_.notes.get("clip_norm"),
            weight=round_.notes.get("weight"),
            is_summed=is_summed,
        )

    def _pooled(self, seen: ObservedRound) -> ObservedRound:
        """Add what the colluders know: their own models, as the server weighed and cut them."""
        round_ = self._round
        rows = {c: row for row, c in enumerate(round_.senders) if c in seen.colluders}
        if not rows:
            return seen
        moves = round_.sent[list(rows.values())] - seen.before
        if seen.clip_norm:
            moves *= (seen.clip_norm / moves.norm(dim=1, keepdim=True)).clamp(max=1)
        counts = [self._count(client) for client in rows]
        shares = moves.new_tensor([seen.weight or count / seen.total_count for count in counts])
        share, pooled = float(shares.sum()), seen.before + shares @ moves / shares.sum()
        if seen.node is not None:
            sent, weight = {seen.node: pooled}, seen.weight and share
            return replace(seen, sent=sent, counts={seen.node: sum(counts)}, weight=weight)
        honest = {client: count for client, count in seen.counts.items() if client not in rows}
        summed = self._copy("summed", ...)
        rest = (summed - share * pooled) / (1 - share) if share < 1 else seen.before
        return replace(seen, sent=dict.fromkeys(honest, rest), counts=honest)

    def _count(self, client: int) -> float:
        planned, round_ = self._protocol.planned_counts, self._round
        return planned[client] if planned else round_.counts[round_.senders.index(client)]

    def _copy(self, kind: str, row: int | EllipsisType) -> Tensor:
        # A row's storage would lead to the rows of the others.
        if (kind, row) not in self._copies:
            self._copies[kind, row] = getattr(self._round, kind)[row].clone()
        return self._copies[kind, row]

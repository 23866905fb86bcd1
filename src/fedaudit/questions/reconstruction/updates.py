"""The updates that observers really get, and the attacker who inverts them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fedaudit.attacks.reconstruction.view import Options, ReconstructionView
from fedaudit.federation.network import Network
from fedaudit.federation.records import Records
from fedaudit.federation.round import Round
from fedaudit.federation.training import LocalTraining
from fedaudit.federation.unstepping import Unstepper
from fedaudit.federation.view import RoundViews
from fedaudit.jobs.job import Effort, Job, Output
from fedaudit.questions.reconstruction.question import ReconstructionSettings
from fedaudit.sources.jobs import FederationJob
from fedaudit.sources.recipe import Recipe
from fedaudit.support.arrays import Array, Ints
from fedaudit.support.seeding import stream

PEERS = "peers"
"""The slot of the global step less a participant's own part. Clients' slots are numbers."""
RELEASED = "released"
"""The slot of the whole training, from what is known of its start to the released model."""


@dataclass(frozen=True, eq=False)
class SeenUpdate:
    before: Tensor
    after: Tensor
    holders: tuple[int, ...]
    count: int
    number: int = 0
    """The round, or 0 for the whole training."""

    def stored(self, slot: str) -> dict[str, Array]:
        """Return its arrays, named for a job's output."""
        arrays = {
            name: value.numpy(force=True) if isinstance(value, Tensor) else np.array(value)
            for name, value in vars(self).items()
        }
        return {f"{slot}/{name}": array for name, array in arrays.items()}

    @classmethod
    def read(cls, output: Output, slot: str, device: str = "cpu") -> Self | None:
        """Return the update in a slot of a job's output, or None if the slot is empty."""
        if f"{slot}/count" not in output:
            return None
        before, after = (
            torch.tensor(output[f"{slot}/{x}"], device=device) for x in ("before", "after")
        )
        count, number = (int(output[f"{slot}/{x}"]) for x in ("count", "number"))
        return cls(before, after, tuple(output[f"{slot}/holders"].tolist()), count, number)


@dataclass(frozen=True, eq=False)
class Attacker:
    """What every job of the game knows of the attacker."""

    recipe: Recipe
    own_rows: Ints
    """Its records. The last `rehearsed` of them are those that it trains on to test itself."""
    rehearsed: int
    settings: ReconstructionSettings
    seed: int

    def records(self, *, rehearsing: bool = False) -> Records:
        """Return its records in arrays of their own, which lead to no candidate."""
        rows = self.own_rows[: -self.rehearsed] if rehearsing else self.own_rows
        shared = Records.of(self.recipe.dataset, rows)
        return Records(
            shared.source[rows],
            np.arange(len(rows)),
            shared.labels,
            target_source=None if shared.target_source is None else shared.targets(),
            extra_sources=tuple(source[rows] for source in shared.extra_sources),
        )

    def view(
        self,
        network: Network,
        update: SeenUpdate,
        options: Options,
        training: LocalTraining | None = None,
        *,
        rehearsing: bool = False,
    ) -> ReconstructionView:
        """Return what an attack is shown of an update."""
        training = training or self.recipe.training
        return ReconstructionView(
            network,
            update.before,
            update.after,
            update.count,
            training.in_round(update.number or 1),
            self.records(rehearsing=rehearsing),
            stream(self.seed, "attacker"),
            self.settings.steps,
            self.settings.guesses,
            len(update.holders),
            options,
            is_released=not update.number,
        )


@dataclass(frozen=True, eq=False)
class SentUpdates(Job):
    """Plays a federation, and keeps its final `models` and what the observers get.

    The slots are `ROUND/0`, `ROUND/1` and so on, `ROUND/peers` and `released`. `ROUND/start` holds
    the model that the smallest client received, from which the audit trains updates of its own.
    """

    source: FederationJob
    rounds: tuple[int, ...]
    most: int
    knows_start: bool = True
    """Whether the first round shows the real starting weights, and not a stand-in for them."""

    def run(self, inputs: Sequence[Output], device: str) -> Output:
        source = self.source
        network, kept = source.recipe.network(source.seed, device), dict[str, Array]()
        unstepper = Unstepper(source.protocol().settings, network.layout.parameters)
        starts: list[Tensor] = []

        def show(round_: Round) -> None:
            aggregate = unstepper.of(round_)
            if self.knows_start and not starts:
                starts.append(round_.before[0].clone())
            if round_.number in self.rounds:
                views = RoundViews(round_, source.protocol(), network.layout, aggregate)
                for slot, update in self._updates(round_, views):
                    numbered = replace(update, number=round_.number)
                    kept.update(numbered.stored(f"{round_.number}/{slot}"))
                kept[f"{round_.number}/sigma"] = np.array(round_.notes.get("sigma", 0.0))

        models = source.play(network, show)
        released = self._released(starts[0] if starts else _public_start(network), models)
        return kept | released.stored(RELEASED) | {"models": models.numpy(force=True)}

    def effort(self) -> Effort:
        return Effort(self.source.recipe, self.source.trained_share)

    def _released(self, start: Tensor, models: Tensor) -> SeenUpdate:
        """Return the released model as an update: the smallest client's, if they differ."""
        sizes = {client: len(own) for client, own in enumerate(self.source.clients) if len(own)}
        smallest = min(sizes, key=sizes.__getitem__, default=0)
        row = 0
        if len(models) > 1:
            topology = self.source.recipe.topology
            row = smallest if len(models) == topology.size else topology.model_of[smallest]
        holders = tuple(np.unique(self.source.candidate_set.holders).tolist())
        return SeenUpdate(start, models[row], holders, max(1, sum(sizes.values())))

    def _updates(self, round_: Round, views: RoundViews) -> Iterator[tuple[str, SeenUpdate]]:
        protocol, candidates = self.source.protocol(), self.source.candidate_set
        sizes = {client: self._count(round_, client) for client in round_.senders}
        attacked = sorted(set(sizes) & set(candidates.holders.tolist()), key=sizes.__getitem__)
        for client in attacked[:1] or np.unique(candidates.holders)[:1].tolist():
            start = round_.received_by(client)
            yield "start", SeenUpdate(start, start, (client,), sizes.get(client, 1))
        if round_.summed is not None and protocol.shows_sums_only:
            yield from self._sums(views, attacked, sizes)
        else:
            for slot, client in enumerate(attacked[: self.most]):
                start, sent = round_.received_by(client), round_.sent[round_.senders.index(client)]
                yield str(slot), SeenUpdate(start, sent, (client,), sizes[client])
        if protocol.has_server:
            # The largest can take the most out of the mean, unless it is the one that is attacked.
            spare = sorted(set(sizes) - set(attacked[:1]), key=sizes.__getitem__)
            seen = views.shown_to("participant", spare[-1] if spare else None, attacked[:1])
            others = tuple(client for client in sizes if client not in seen.colluders)
            others = others or tuple(np.unique(candidates.holders).tolist())
            unseen = round(seen.total_count - sum(seen.counts.values()))
            count = max(unseen, sum(sizes.get(client, 1) for client in others))
            yield PEERS, SeenUpdate(seen.before, seen.peers, others, count)

    def _sums(
        self, views: RoundViews, attacked: Sequence[int], sizes: Mapping[int, int]
    ) -> Iterator[tuple[str, SeenUpdate]]:
        """Yield each distinct secure sum that is left when the colluders turn on one client."""
        seen = (views.shown_to("server", None, [client]) for client in attacked)
        distinct = {own.colluders: own for own in seen if own.sent}
        for slot, own in enumerate(list(distinct.values())[: self.most]):
            (summed, *_), count = own.sent.values(), sum(sizes[client] for client in own.sent)
            yield str(slot), SeenUpdate(own.before, summed, tuple(own.sent), count)

    def _count(self, round_: Round, client: int) -> int:
        """Return a sender's records. A recorded weight may be a fraction, or count steps."""
        reported = round_.counts[round_.senders.index(client)]
        trained = self.source.clients
        is_count = self.source.trained_share or client >= len(trained) or not len(trained[client])
        return max(1, round(reported)) if is_count else len(trained[client])


def _public_start(network: Network) -> Tensor:
    """Return the starting weights that no seed decides, with zeros for the others."""
    other = Network(network.factory, 1, str(network.device)).initial
    return network.initial.where(network.initial == other, 0.0)

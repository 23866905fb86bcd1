"""The updates that reconstruction attacks: those that were sent, and those made for a purpose.

A job here gives some updates, each with `before`, `after`, its `holders` and its `count`.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from fedaudit.attacks.reconstruction.view import Options, ReconstructionAttack, ReconstructionView
from fedaudit.federation.network import Network
from fedaudit.federation.records import Records
from fedaudit.federation.round import Round
from fedaudit.federation.simulator import train_clients
from fedaudit.federation.training import ClientFit, LocalTraining
from fedaudit.federation.unstepping import Unstepper
from fedaudit.federation.view import RoundViews
from fedaudit.jobs.job import Effort, Job, Output
from fedaudit.questions.reconstruction.question import ReconstructionSettings
from fedaudit.sources.jobs import FederationJob
from fedaudit.sources.recipe import Recipe
from fedaudit.support.arrays import Array, Ints
from fedaudit.support.seeding import derive_seed, stream

RehearsalKind = Literal["plain", "few", "like"]
PEERS = "peers"
"""The slot of the global step less a participant's own part. The other slots are numbers."""
_FEW = 2


@dataclass(frozen=True, eq=False)
class Update:
    before: Tensor
    after: Tensor
    holders: tuple[int, ...]
    count: int

    def stored(self, slot: str) -> dict[str, Array]:
        models = {"before": self.before, "after": self.after}
        arrays = {name: model.numpy(force=True) for name, model in models.items()}
        arrays |= {"holders": np.array(self.holders), "count": np.array(self.count)}
        return {f"{slot}/{name}": array for name, array in arrays.items()}

    @staticmethod
    def read(output: Output, slot: str, device: str = "cpu") -> "Update | None":
        if f"{slot}/count" not in output:
            return None
        before, after = (
            torch.tensor(output[f"{slot}/{x}"], device=device) for x in ("before", "after")
        )
        holders = tuple(output[f"{slot}/holders"].tolist())
        return Update(before, after, holders, int(output[f"{slot}/count"]))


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
        """A copy, since a data set's arrays would lead to the candidates."""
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
        update: Update,
        options: Options,
        training: LocalTraining | None = None,
        *,
        rehearsing: bool = False,
    ) -> ReconstructionView:
        return ReconstructionView(
            network,
            update.before,
            update.after,
            update.count,
            training or self.recipe.setup.training(self.recipe.defenses),
            self.records(rehearsing=rehearsing),
            stream(self.seed, "attacker"),
            self.settings.steps,
            self.settings.guesses,
            len(update.holders),
            options,
        )


class _DoneError(Exception):
    pass


@dataclass(frozen=True, eq=False)
class SentUpdates(Job):
    """What the observers get in some rounds, in the slots `ROUND/0`, `ROUND/1` and `ROUND/peers`.

    `ROUND/start` is always one client's update, which is only there to start others from.
    """

    source: FederationJob
    rounds: tuple[int, ...]
    most: int

    def run(self, inputs: Sequence[Output], device: str) -> Output:
        network, kept = self.source.recipe.network(self.source.seed, device), {}
        unstepper = Unstepper(self.source.protocol().settings, network.layout.parameters)

        def show(round_: Round) -> None:
            aggregate = unstepper.of(round_)
            if round_.number in self.rounds:
                views = RoundViews(round_, self.source.protocol(), network.layout, aggregate)
                for slot, update in self._updates(round_, views):
                    kept.update(update.stored(f"{round_.number}/{slot}"))
            if round_.number >= self.rounds[-1]:
                raise _DoneError

        with suppress(_DoneError):
            self.source.play(network, show)
        return kept

    def effort(self) -> Effort:
        recipe = self.source.recipe
        return Effort(
            recipe, self.source.trained_share * self.rounds[-1] / recipe.federation.rounds
        )

    def _updates(self, round_: Round, views: RoundViews) -> Iterator[tuple[str, Update]]:
        protocol, candidates = self.source.protocol(), self.source.candidate_set
        sizes = {client: self._count(round_, client) for client in round_.senders}
        attacked = sorted(set(sizes) & set(candidates.holders.tolist()), key=sizes.__getitem__)
        for client in attacked[:1] or np.unique(candidates.holders)[:1].tolist():
            start = round_.received_by(client)
            yield "start", Update(start, start, (client,), sizes.get(client, 1))
        if round_.summed is not None and protocol.shows_sums_only:
            yield "0", Update(round_.before[0], round_.summed, round_.senders, sum(sizes.values()))
        else:
            for slot, client in enumerate(attacked[: self.most]):
                sent = round_.sent[round_.senders.index(client)]
                yield str(slot), Update(round_.received_by(client), sent, (client,), sizes[client])
        if protocol.has_server:
            # The largest can take the most out of the mean, unless it is the one that is attacked.
            spare = sorted(set(sizes) - set(attacked[:1]), key=sizes.__getitem__)
            seen = views.shown_to("participant", spare[-1] if spare else None)
            others = tuple(client for client in sizes if client != seen.node)
            others = others or tuple(np.unique(candidates.holders).tolist())
            unseen = round(seen.total_count - sum(seen.counts.values()))
            count = max(unseen, sum(sizes.get(client, 1) for client in others))
            yield PEERS, Update(seen.before, seen.peers, others, count)

    def _count(self, round_: Round, client: int) -> int:
        """A recorded weight may be a fraction, or a number of steps."""
        reported = round_.counts[round_.senders.index(client)]
        trained = self.source.clients
        is_count = self.source.trained_share or client >= len(trained) or not len(trained[client])
        return max(1, round(reported)) if is_count else len(trained[client])


@dataclass(frozen=True, eq=False)
class MadeUpdate(Job):
    """An update that the audit trains from a round's real starting model. Its slot is `0`."""

    attacker: Attacker
    sent: SentUpdates
    number: int

    def needs(self) -> Sequence[Job]:
        return (self.sent,)

    def run(self, inputs: Sequence[Output], device: str) -> Output:
        network = self.attacker.recipe.network(0, device)
        update = self.made(network, inputs, device)
        return update.stored("0") if update else {}

    @abstractmethod
    def made(self, network: Network, inputs: Sequence[Output], device: str) -> Update | None: ...

    def effort(self) -> Effort:
        recipe = self.attacker.recipe
        return Effort(recipe, 1 / recipe.federation.rounds / len(recipe.client_sizes))

    @property
    def training(self) -> LocalTraining:
        return self.attacker.recipe.setup.training(self.attacker.recipe.defenses)

    def _trained(self, network: Network, starts: Sequence[tuple[int, Tensor, Records]]) -> Tensor:
        last = len(self.attacker.recipe.client_sizes) - 1
        fits = [
            ClientFit(min(client, last), start, records, seed, self.number)
            for client, start, records in starts
            for seed in [derive_seed(self.attacker.seed, type(self).__name__, client)]
        ]
        return train_clients(network, self.training, fits)


@dataclass(frozen=True, eq=False)
class DecoyUpdate(MadeUpdate):
    """A client's update on other coins. Its guesses can know nothing of the real ones."""

    def made(self, network: Network, inputs: Sequence[Output], device: str) -> Update | None:
        if (real := Update.read(inputs[0], f"{self.number}/start", device)) is None:
            return None
        source, (client,) = self.sent.source, real.holders
        mask = source.candidate_set.draw_mask(stream(self.attacker.seed, "decoy"))
        records = source.candidate_set.clients(source.recipe.dataset, mask)[client]
        if not len(records):
            return None
        after = self._trained(network, [(client, real.before, records)])[0]
        return replace(real, after=after, count=len(records))


@dataclass(frozen=True, eq=False)
class Rehearsal(MadeUpdate):
    """The attacker's update on records of its own, which it then tries to rebuild.

    `plain` is one record and one step of SGD, `few` is the real training on a few records with no
    defence, and `like` is as near to the real update as the attacker's records allow.
    """

    kind: RehearsalKind
    attack: ReconstructionAttack | None = None
    """For a malicious server, the attack whose model is sent, under `options`."""
    options: Options | None = None

    def made(self, network: Network, inputs: Sequence[Output], device: str) -> Update | None:
        if (real := Update.read(inputs[0], f"{self.number}/start", device)) is None:
            return None
        count = {"plain": 1, "few": _FEW, "like": real.count}[self.kind]
        rows = self.attacker.own_rows[::-1][: min(count, self.attacker.rehearsed)]
        start = real.before
        if self.attack:
            view = self.attacker.view(network, real, self.options or {}, rehearsing=True)
            start = self.attack.model_to_send(view)
        records = Records.of(self.attacker.recipe.dataset, rows)
        after = self._trained(network, [(real.holders[0], start, records)])[0]
        return Update(start, after, real.holders, len(rows))

    @property
    def training(self) -> LocalTraining:
        setup = self.attacker.recipe.setup
        if self.kind == "plain":
            return LocalTraining(1, 1, "sgd", 0.05)
        return setup.training(self.attacker.recipe.defenses if self.kind == "like" else ())


@dataclass(frozen=True, eq=False)
class ExtractedUpdate(MadeUpdate):
    """One client's update as a malicious server gets it, on the model of the attack's choice.

    Behind secure aggregation, every other client is sent a model of zeros. That leaves them next to
    no gradient, so the sum is the target's update (after Pasquini et al. 2022).
    """

    slot: int
    attack: ReconstructionAttack
    tuning: tuple[Job, ...]
    """One job for each of the attack's choices, with the `mismatch` that it left."""

    def needs(self) -> Sequence[Job]:
        return (self.sent, *self.tuning)

    def made(self, network: Network, inputs: Sequence[Output], device: str) -> Update | None:
        real, source = Update.read(inputs[0], f"{self.number}/start", device), self.sent.source
        clients = {client: own for client, own in enumerate(source.clients) if len(own)}
        holders = sorted(clients, key=lambda client: len(clients[client]))
        if real is None or self.slot >= len(holders):
            return None
        target, recipe = holders[self.slot], self.attacker.recipe
        options = best_options(self.attack, recipe, inputs[1:])
        start = self.attack.model_to_send(self.attacker.view(network, real, options))
        after = self._trained(network, [(target, start, clients[target])])[0]
        if recipe.federation.secure_aggregation:
            dead, count = torch.zeros_like(start), recipe.federation.clients_per_round(len(holders))
            for other in [client for client in holders if client != target][: round(count) - 1]:
                moved = self._trained(network, [(other, dead, clients[other])])[0].nan_to_num()
                after = after + moved * len(clients[other]) / len(clients[target])
        return Update(start, after, (target,), len(clients[target]))

    def effort(self) -> Effort:
        recipe = self.attacker.recipe
        alone = super().effort()
        return (
            Effort(recipe, 1 / recipe.federation.rounds)
            if recipe.federation.secure_aggregation
            else alone
        )


def best_options(attack: ReconstructionAttack, recipe: Recipe, tuned: Sequence[Output]) -> Options:
    choices = attack.choices(recipe.model, recipe.setup.training(recipe.defenses))
    return choices[int(np.argmin([output["mismatch"] for output in tuned])) if tuned else 0]

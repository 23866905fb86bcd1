"""Updates that the audit trains itself: for controls, for tuning, and for a cheating server."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from fedaudit.attacks.reconstruction.view import Options, ReconstructionAttack
from fedaudit.federation.network import Network
from fedaudit.federation.records import Records
from fedaudit.federation.simulator import train_clients
from fedaudit.federation.training import ClientFit, LocalTraining
from fedaudit.jobs.job import Effort, Job, Output
from fedaudit.questions.reconstruction.updates import RELEASED, Attacker, SeenUpdate, SentUpdates
from fedaudit.sources.recipe import Recipe
from fedaudit.support.seeding import derive_seed, stream

RehearsalKind = Literal["plain", "few", "long", "like", "small"]
_RECORDS = {"plain": 1, "few": 2, "long": 2, "small": 16}
_MOST_ROUNDS = _MOST_EPOCHS = 10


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
    def made(self, network: Network, inputs: Sequence[Output], device: str) -> SeenUpdate | None:
        """Train the update, or return None if the round gives nothing to start from."""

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

    def made(self, network: Network, inputs: Sequence[Output], device: str) -> SeenUpdate | None:
        if (real := SeenUpdate.read(inputs[0], f"{self.number}/start", device)) is None:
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

    `plain` is one record and one step of SGD. `few` is a round of the real training on two records
    with no defence, and `long` is up to a hundred such steps, seen as a released model. `like` is
    as near to the real update as the attacker's records allow, and `small` the same on few records.
    """

    kind: RehearsalKind
    attack: ReconstructionAttack | None = None
    """For a malicious server, the attack whose model is sent, under `options`."""
    options: Options | None = None

    def made(self, network: Network, inputs: Sequence[Output], device: str) -> SeenUpdate | None:
        slot = RELEASED if self.kind == "long" else f"{self.number}/start"
        if (real := SeenUpdate.read(inputs[0], slot, device)) is None:
            return None
        rows = self.attacker.own_rows[::-1][: self.size(real.count)]
        records, client = Records.of(self.attacker.recipe.dataset, rows), real.holders[0]
        before, rounds = real.before, 1
        if self.attack:
            view = self.attacker.view(network, real, self.options or {}, rehearsing=True)
            before = self.attack.model_to_send(view)
        weights = before
        if self.kind == "long":
            rounds = min(self.attacker.recipe.federation.rounds, _MOST_ROUNDS)
            weights = before if self.sent.knows_start else network.initial
        for _ in range(rounds):
            weights = self._trained(network, [(client, weights, records)])[0]
        return SeenUpdate(before, weights, (client,), len(rows), real.number)

    def size(self, real: int) -> int:
        """Return the number of records that it trains on, if the real update has `real`."""
        wanted = real if self.kind == "like" else _RECORDS[self.kind]
        return min(wanted, real if self.kind == "small" else wanted, self.attacker.rehearsed)

    @property
    def training(self) -> LocalTraining:
        if self.kind == "plain":
            return LocalTraining(1, 1, "sgd", 0.05)
        if self.kind in ("like", "small"):
            return super().training
        recipe = self.attacker.recipe
        training = recipe.setup.training()
        if self.kind == "few":
            return training
        steps = training.epochs * math.ceil(max(recipe.client_sizes) / training.batch_size)
        most = _MOST_EPOCHS * _MOST_ROUNDS // min(recipe.federation.rounds, _MOST_ROUNDS)
        return replace(training, epochs=min(steps, most))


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

    def made(self, network: Network, inputs: Sequence[Output], device: str) -> SeenUpdate | None:
        real, source = SeenUpdate.read(inputs[0], f"{self.number}/start", device), self.sent.source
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
        return SeenUpdate(start, after, (target,), len(clients[target]), self.number)

    def effort(self) -> Effort:
        recipe = self.attacker.recipe
        alone = super().effort()
        return (
            Effort(recipe, 1 / recipe.federation.rounds)
            if recipe.federation.secure_aggregation
            else alone
        )


def best_options(attack: ReconstructionAttack, recipe: Recipe, tuned: Sequence[Output]) -> Options:
    """Return the attack's choice whose rehearsal came nearest to its records."""
    choices = attack.choices(recipe.model, recipe.training)
    return choices[int(np.argmin([output["mismatch"] for output in tuned])) if tuned else 0]

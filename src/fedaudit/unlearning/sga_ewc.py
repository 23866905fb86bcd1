"""`sga-ewc` (Wu et al. 2022): gradient ascent on the forgotten records, held back by the Fisher."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedaudit.federation.network import Network
from fedaudit.federation.plain import batches, make_optimizer, trainable
from fedaudit.federation.records import Records
from fedaudit.federation.simulator import Simulator, train_clients
from fedaudit.federation.training import ClientFit, LocalTraining, Trainer
from fedaudit.support.seeding import derive_seed, stream
from fedaudit.unlearning.fisher import fisher_of
from fedaudit.unlearning.requests import Request
from fedaudit.unlearning.settings import MethodSettings
from fedaudit.unlearning.trained import Models, Run, Trained, Unlearned

FISHER_RECORDS = 1000
"""The Fisher is estimated from at most this many of the remaining records."""


def sga_ewc(trained: Trained, request: Request, settings: MethodSettings, seed: int) -> Unlearned:
    """Ascend on the forgotten records at each client that has some, and merge the results."""
    network, remaining = trained.network, request.remaining(trained.clients)
    federation = trained.simulator(trained.clients, seed)
    starts = [trained.run.last.shared[group] for group in federation.topology.model_of]
    training = LocalTraining(
        settings.epochs,
        federation.training.batch_size,
        federation.training.optimizer,
        settings.learning_rate,
        procedure=federation.training.procedure,
    )
    ascended = {}
    for client, which in request.forgets.items():
        # A client that keeps nothing has to be sent the Fisher by the others.
        kept = remaining[client] if len(remaining[client]) else Records.joined(remaining)
        kept = kept.take(stream(seed, "fisher", client).permutation(len(kept))[:FISHER_RECORDS])
        fisher = fisher_of(network, starts[client], kept)
        stiffness = {name: settings.ewc_strength * value for name, value in fisher.items()}
        forgotten = trained.clients[client].take(which)
        fit = ClientFit(client, starts[client], forgotten, derive_seed(seed, "ascent", client))
        ascended[client] = Ascent(stiffness)(network, training, fit)

    unchanged = dict(enumerate(starts))
    start = Models(trained.run.last.shared, unchanged)
    before = Run(start, start, trained.run.finite)
    if settings.merge == "replace":
        return Unlearned(before, _replace(trained, ascended or unchanged, seed))
    return Unlearned(before, _average(trained, unchanged | ascended, seed))


@dataclass(frozen=True, eq=False)
class Ascent(Trainer):
    """Minimises −loss(records) + ½ Σ stiffness (θ − start)²."""

    stiffness: Mapping[str, Tensor]

    def __call__(self, network: Network, training: LocalTraining, fit: ClientFit) -> Tensor:
        if training.procedure:
            return self._by_reversed_epochs(network, training, fit)
        # The model stays in eval mode, or the forgotten records would enter its running statistics.
        parameters = trainable(network.load(fit.start))
        anchors = [parameter.detach().clone() for parameter in parameters]
        optimizer = make_optimizer(parameters, training)
        for inputs, targets in batches(network, training, fit):
            torch.autograd.backward(-network.task.loss(network.forward(inputs), targets))
            for value, anchor, stiff in zip(
                parameters, anchors, self.stiffness.values(), strict=True
            ):
                if value.grad is not None:
                    value.grad.addcmul_(stiff, value.detach() - anchor)
            optimizer.step()
            optimizer.zero_grad()
        return network.read()

    def _by_reversed_epochs(
        self, network: Network, training: LocalTraining, fit: ClientFit
    ) -> Tensor:
        """Ascend with a loop that only descends, such as DP-SGD's, by reversing each epoch."""
        end, weights = network.layout.parameters, fit.start.clone()
        steps = -(-len(fit.records) // training.batch_size)
        stiffness = torch.cat([values.flatten() for values in self.stiffness.values()])
        pull = training.learning_rate * steps * stiffness
        for epoch in range(training.epochs):
            one = replace(fit, start=weights, seed=derive_seed(fit.seed, epoch))
            descent = train_clients(network, replace(training, epochs=1), [one])[0] - weights
            weights[:end] -= descent[:end] + pull * (weights - fit.start)[:end]
        return weights


def _average(trained: Trained, sent: Mapping[int, Tensor], seed: int) -> Run:
    """Play one round in which the other clients send back what they received."""
    merger = _merger(trained, list(sent), trained.setup.federation.topology, seed)
    merger.models = trained.run.last.shared
    merged = merger.aggregate(1, list(sent), torch.stack(list(sent.values())))
    return trained.run_of([merged])


def _replace(trained: Trained, sent: Mapping[int, Tensor], seed: int) -> Run:
    """Play one round among the clients that forget, whose result everybody takes."""
    merger = _merger(trained, list(sent), "server", seed)
    merger.models = trained.run.last.shared.mean(dim=0, keepdim=True)
    merged = merger.aggregate(1, range(len(sent)), torch.stack(list(sent.values())))
    seen = sent if merged.summed is None else dict.fromkeys(sent, merged.summed)
    models = Models(merged.after.expand_as(trained.run.last.shared), seen)
    return Run(models, models, Run.of([merged], ()).finite)


def _merger(trained: Trained, clients: list[int], topology: str, seed: int) -> Simulator:
    """Return a simulator that averages these clients, behind any clipping and noise."""
    changes = {"aggregator": "fedavg", "client_fraction": 1.0, "topology": topology}
    groups = trained.setup.client_groups
    setup = replace(
        trained.setup,
        federation=trained.setup.federation.model_copy(update=changes),
        client_sizes=tuple(trained.setup.client_sizes[client] for client in clients),
        client_groups=tuple(groups[client] for client in clients if groups),
    )
    records = [trained.clients[client] for client in clients]
    return Simulator(trained.network, setup, records, seed, trained.defenses)

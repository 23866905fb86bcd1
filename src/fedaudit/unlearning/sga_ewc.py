"""`sga-ewc` (Wu et al. 2022): gradient ascent on the forgotten records, held back by the Fisher."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from fedaudit.federation.network import Network
from fedaudit.federation.plain import batches, make_optimizer, trainable
from fedaudit.federation.simulator import Simulator
from fedaudit.federation.training import ClientTask, LocalTraining
from fedaudit.support.seeding import derive_seed, stream
from fedaudit.unlearning.fisher import fisher_of
from fedaudit.unlearning.requests import Request, joined
from fedaudit.unlearning.settings import MethodSettings
from fedaudit.unlearning.trained import Models, Run, Trained, Unlearned

FISHER_RECORDS = 1000
"""The Fisher is estimated from at most this many of the remaining records."""


def sga_ewc(trained: Trained, request: Request, settings: MethodSettings, seed: int) -> Unlearned:
    network, remaining = trained.network, request.remaining(trained.clients)
    federation = trained.simulator(trained.clients, seed)
    starts = [trained.run.last.shared[circle] for circle in federation.topology.model_of]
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
        kept = remaining[client] if len(remaining[client]) else joined(remaining)
        kept = kept.take(stream(seed, "fisher", client).permutation(len(kept))[:FISHER_RECORDS])
        fisher = fisher_of(network, starts[client], kept)
        stiffness = {name: settings.ewc_strength * value for name, value in fisher.items()}
        forgotten = trained.clients[client].take(which)
        task = ClientTask(client, starts[client], forgotten, derive_seed(seed, "ascent", client))
        ascended[client] = ascend(network, training, task, stiffness)

    unchanged = dict(enumerate(starts))
    start = Models(trained.run.last.shared, unchanged)
    before = Run(start, start, trained.run.finite)
    if settings.merge == "replace":
        return Unlearned(before, _replace(trained, ascended or unchanged, seed))
    return Unlearned(before, _average(trained, unchanged | ascended, seed))


def ascend(
    network: Network, training: LocalTraining, task: ClientTask, stiffness: Mapping[str, Tensor]
) -> Tensor:
    """Minimise −CE(records) + ½ Σ stiffness (θ − start)².

    The model stays in eval mode, or the forgotten records would enter its running statistics.
    """
    if training.procedure:
        return _ascend_privately(network, training, task, stiffness)
    module = network.load(task.start)
    parameters = trainable(module)
    anchors = [parameter.detach().clone() for parameter in parameters]
    optimizer = make_optimizer(parameters, training)
    for inputs, labels in batches(network, training, task):
        torch.autograd.backward(-functional.cross_entropy(module(inputs), labels))
        for parameter, anchor, stiff in zip(parameters, anchors, stiffness.values(), strict=True):
            if parameter.grad is not None:
                parameter.grad.addcmul_(stiff, parameter.detach() - anchor)
        optimizer.step()
        optimizer.zero_grad()
    return network.read()


def _ascend_privately(
    network: Network, training: LocalTraining, task: ClientTask, stiffness: Mapping[str, Tensor]
) -> Tensor:
    """A defence's own loop, such as DP-SGD's, only descends: so each epoch's step is reversed."""
    assert training.procedure
    end, weights = network.layout.parameters, task.start.clone()
    steps = -(-len(task.records) // training.batch_size)
    pull = training.learning_rate * steps * torch.cat([s.flatten() for s in stiffness.values()])
    for epoch in range(training.epochs):
        one = replace(task, start=weights, seed=derive_seed(task.seed, epoch))
        descent = training.procedure(network, replace(training, epochs=1), one) - weights
        weights[:end] -= descent[:end] + pull * (weights - task.start)[:end]
    return weights


def _average(trained: Trained, sent: Mapping[int, Tensor], seed: int) -> Run:
    """One round in which the others send back what they received."""
    merger = _merger(trained, list(sent), trained.setup.federation.topology, seed)
    merger.models = trained.run.last.shared
    merged = merger.aggregate(1, list(sent), torch.stack(list(sent.values())))
    return Run.of([merged], trained.watched)


def _replace(trained: Trained, sent: Mapping[int, Tensor], seed: int) -> Run:
    """One round among those who forget, whose result everybody takes."""
    merger = _merger(trained, list(sent), "server", seed)
    merger.models = trained.run.last.shared.mean(dim=0, keepdim=True)
    merged = merger.aggregate(1, range(len(sent)), torch.stack(list(sent.values())))
    models = Models(merged.after.expand_as(trained.run.last.shared), sent)
    return Run(models, models, Run.of([merged], ()).finite)


def _merger(trained: Trained, clients: list[int], topology: str, seed: int) -> Simulator:
    """A plain mean of these clients, behind the defences' clipping and noise."""
    changes = {"aggregator": "fedavg", "client_fraction": 1.0, "topology": topology}
    setup = replace(
        trained.setup,
        federation=trained.setup.federation.model_copy(update=changes),
        client_sizes=tuple(trained.setup.client_sizes[client] for client in clients),
    )
    records = [trained.clients[client] for client in clients]
    return Simulator(trained.network, setup, records, seed, trained.defenses)

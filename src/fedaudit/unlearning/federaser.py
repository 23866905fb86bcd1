"""`federaser` (Liu et al. 2021): replay the kept rounds, with new directions and stored norms."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from fedaudit.federation.layout import Layout
from fedaudit.federation.round import Round
from fedaudit.unlearning.requests import Request
from fedaudit.unlearning.settings import MethodSettings
from fedaudit.unlearning.trained import Trained, Unlearned, array_norms


def federaser(trained: Trained, request: Request, settings: MethodSettings, seed: int) -> Unlearned:
    """Forget by replaying the kept rounds on the remaining records."""
    rounds = replay(trained, request, seed)
    return Unlearned(trained.run, trained.run_of(rounds))


def replay(trained: Trained, request: Request, seed: int) -> Iterator[Round]:
    """Yield each kept round, trained for half the epochs and scaled to the stored norms."""
    remaining, network = request.remaining(trained.clients), trained.network
    simulator = trained.simulator(remaining, seed)
    simulator.training = replace(
        simulator.training, epochs=math.ceil(simulator.training.epochs / 2)
    )
    for number, norms in enumerate(trained.stored.norms, 1):
        senders = [client for client in norms if len(remaining[client])]
        # Only in the first round is a stored update free of the forgotten records' influence.
        training = [client for client in senders if number > 1 or client in request.forgets]
        sent = simulator.train(number, training)
        for client, model in zip(training, sent, strict=True):
            start = simulator.models[simulator.topology.model_of[client]]
            _rescale(model, start, norms[client], network.layout)
        if training != senders:
            reused = [client for client in senders if client not in training]
            stored = torch.stack([trained.stored.first_model(client) for client in reused])
            senders, sent = training + reused, torch.cat([sent, stored.to(sent)])
        yield simulator.aggregate(number, senders, sent)


def _rescale(model: Tensor, start: Tensor, norms: Tensor, layout: Layout) -> None:
    """Give each parameter's update its stored norm. Running statistics are left as measured."""
    update = model - start
    fresh = array_norms(update, layout)
    factors = torch.where(fresh > 0, norms / fresh, 0).tolist()
    for slot, factor in zip(layout.slots, factors, strict=True):
        if slot.span.stop <= layout.parameters:
            torch.add(start[slot.span], update[slot.span], alpha=factor, out=model[slot.span])

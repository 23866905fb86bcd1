"""`rapid-retrain` (Liu et al. 2022): retraining with steps preconditioned by the Fisher."""

from collections.abc import Iterator
from dataclasses import replace

from fedaudit.federation.round import Round
from fedaudit.federation.simulator import Simulator
from fedaudit.federation.training import ClientTask
from fedaudit.support.seeding import derive_seed
from fedaudit.unlearning.preconditioned import train_preconditioned
from fedaudit.unlearning.requests import Request
from fedaudit.unlearning.settings import MethodSettings
from fedaudit.unlearning.trained import Run, Trained, Unlearned


def rapid_retrain(
    trained: Trained, request: Request, settings: MethodSettings, seed: int
) -> Unlearned:
    simulator = trained.simulator(request.remaining(trained.clients), seed)
    simulator.training = replace(
        simulator.training, optimizer="adam", learning_rate=settings.learning_rate
    )
    # Under DP-SGD only noised gradients may be read, and with their squares the step is Adam's.
    rounds = simulator if simulator.training.procedure else _preconditioned(simulator, seed)
    return Unlearned(trained.run, Run.of(rounds, trained.watched))


def _preconditioned(simulator: Simulator, seed: int) -> Iterator[Round]:
    for number in range(1, simulator.settings.rounds + 1):
        clients = simulator.sampled(number)
        starts = [simulator.models[simulator.topology.model_of[client]] for client in clients]
        tasks = [
            ClientTask(client, start, simulator.clients[client], derive_seed(seed, number, client))
            for client, start in zip(clients, starts, strict=True)
        ]
        sent = train_preconditioned(simulator.network, simulator.training, tasks)
        yield simulator.aggregate(number, clients, sent)

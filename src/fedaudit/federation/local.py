"""Local training of a round's clients, by the fastest path that can do it."""

from collections.abc import Sequence

from torch import Tensor

from fedaudit.federation.network import Network
from fedaudit.federation.plain import train_plain
from fedaudit.federation.stacked.train import can_stack, train_stacked
from fedaudit.federation.training import ClientTask, LocalTraining


def train_clients(network: Network, training: LocalTraining, tasks: Sequence[ClientTask]) -> Tensor:
    """The clients' models after training, a row for each task."""
    if can_stack(network, training):
        return train_stacked(network, training, tasks)
    procedure = training.procedure or train_plain
    trained = network.initial.new_empty((len(tasks), network.layout.size))
    for row, task in zip(trained, tasks, strict=True):
        row.copy_(procedure(network, training, task))
    return trained

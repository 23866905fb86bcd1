"""A participant who lowers metric privacy's noise, by sending an update that makes d large."""

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from fedaudit import TrainingContext
from fedaudit.federation.layout import Layout

STEERER = 0
LENGTH = 1e4
"""Far beyond any clip norm, so that the server's clipping alone decides the length."""


def steered(received: Tensor, trained: Tensor) -> Tensor:
    """Return one array of the model to send, with its update lengthened in its own direction.

    d is a mean over the arrays and clipping bounds the sum of their squares, so after clipping d
    is largest if all arrays are equally long. Before clipping it grows with `LENGTH`.
    """
    update = trained - received
    return received + LENGTH * update / update.norm().clamp(min=1e-12)


def stretch(layout: Layout, received: Tensor, sent: Tensor, number: int) -> None:
    """Lengthen the update of each array of a flat model, in place."""
    for slot in layout.slots:
        sent[slot.span] = steered(received[slot.span], sent[slot.span])


def shift(layout: Layout, received: Tensor, sent: Tensor, number: int) -> None:
    """Add one amount to all of the last layer's weights and another to its biases, in place.

    Every logit then moves alike, which changes no probability. The sign alternates, so that the
    shifts of the rounds do not add up.
    """
    for slot in layout.slots[-2:]:
        sent[slot.span] += (-1) ** number * LENGTH / len(sent[slot.span]) ** 0.5


def honest(model: nn.Module, dataset: Dataset, context: TrainingContext) -> None:
    """Train as the clients of trade-off.toml do."""
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005, fused=True)
    inputs, labels = next(iter(DataLoader(dataset, batch_size=len(dataset))))
    for _ in range(2):
        for batch in torch.randperm(len(labels)).split(32):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs[batch]), labels[batch]).backward()
            optimizer.step()


def steering(model: nn.Module, dataset: Dataset, context: TrainingContext) -> None:
    """Train honestly, and then let one client steer."""
    received = [array.detach().clone() for array in model.parameters()]
    honest(model, dataset, context)
    if context.client == STEERER:
        for before, array in zip(received, model.parameters(), strict=True):
            array.data = steered(before, array.data)

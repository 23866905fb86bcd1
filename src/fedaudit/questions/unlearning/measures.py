"""What the auditor, who knows the request, measures of an answer. No attack sees any of it."""

import math

import torch
from torch import Tensor

from fedaudit.attacks.unlearning.view import RequesterView
from fedaudit.federation.network import Network
from fedaudit.federation.plain import trainable
from fedaudit.federation.records import Records
from fedaudit.tasks.classification import is_right

DIVERGED_LOSS = 10
"""Unlearning diverged if it multiplied by this the loss on kept records, or that of guessing."""


def true_gradient(network: Network, weights: Tensor, records: Records) -> Tensor:
    """Return the gradient of these records' mean loss, over all the parameters."""
    module = network.load(weights)
    total = weights.new_zeros(network.layout.parameters)
    for chunk in network.chunks(len(records)):
        inputs, targets = network.batch(records, chunk)
        loss = network.task.loss(network.forward(inputs), targets) * len(targets) / len(records)
        parts = torch.autograd.grad(loss, trainable(module), materialize_grads=True)
        total += torch.cat([part.flatten() for part in parts])
    return total


def size(vector: Tensor) -> float:
    return float(torch.linalg.vector_norm(vector, dtype=torch.float64))


def ratio(above: float, below: float) -> float:
    return above / below if below else math.nan


def cosine(one: Tensor, other: Tensor) -> float:
    """Return the cosine of two vectors, or NaN if either is zero."""
    return ratio(float(one.double() @ other.double()), size(one) * size(other))


def accuracy(network: Network, weights: Tensor, records: Records) -> float:
    """Return the accuracy, or NaN without records. An answer that is not a number is wrong."""
    if not len(records):
        return math.nan
    return float(is_right(network.measure(network.task.outcomes, weights, records)).mean())


def loss_growth(view: RequesterView, kept: Records) -> float:
    """Return the kept records' loss after unlearning, over that before or that of guessing."""
    before, after = (_loss(view.network, m, kept) for m in (view.shared.before, view.shared.after))
    return after / max(before, math.log(view.network.factory.num_classes))


def _loss(network: Network, weights: Tensor, records: Records) -> float:
    return float(network.measure(network.task.attack_losses, weights, records).mean())

"""What the auditor, who knows the request, measures of an answer. No attack sees any of it."""

import math

import numpy as np
import torch
from scipy.special import log_softmax
from torch import Tensor
from torch.nn import functional

from fedaudit.attacks.unlearning.view import RequesterView
from fedaudit.federation.network import Network
from fedaudit.federation.plain import trainable
from fedaudit.federation.records import Records

DIVERGED_LOSS = 10
"""Unlearning diverged if it multiplied by this the loss on kept records, or that of guessing."""


def true_gradient(network: Network, weights: Tensor, records: Records) -> Tensor:
    """The gradient of these records' mean loss, over all the parameters."""
    module = network.load(weights)
    total = weights.new_zeros(network.layout.parameters)
    for chunk in records.chunks():
        inputs, labels = records.tensors(chunk, network.device)
        loss = functional.cross_entropy(module(inputs), labels, reduction="sum") / len(records)
        parts = torch.autograd.grad(loss, trainable(module), materialize_grads=True)
        total += torch.cat([part.flatten() for part in parts])
    return total


def size(vector: Tensor) -> float:
    return float(torch.linalg.vector_norm(vector, dtype=torch.float64))


def ratio(above: float, below: float) -> float:
    return above / below if below else math.nan


def cosine(one: Tensor, other: Tensor) -> float:
    """NaN if either is zero."""
    return ratio(float(one.double() @ other.double()), size(one) * size(other))


def accuracy(network: Network, weights: Tensor, records: Records) -> float:
    """NaN without records. An answer that is not a number is wrong."""
    logits = network.logits(weights, records)
    right = (logits.argmax(axis=1) == records.labels) & np.isfinite(logits).all(axis=1)
    return ratio(int(right.sum()), len(records))


def loss_growth(view: RequesterView, kept: Records) -> float:
    """The loss on kept records after unlearning, over that before or that of guessing."""
    before, after = (_loss(view.network, m, kept) for m in (view.shared.before, view.shared.after))
    return after / max(before, math.log(view.network.factory.num_classes))


def _loss(network: Network, weights: Tensor, records: Records) -> float:
    logs = log_softmax(network.logits(weights, records), axis=1)
    return -float(logs[np.arange(len(records)), records.labels].mean())

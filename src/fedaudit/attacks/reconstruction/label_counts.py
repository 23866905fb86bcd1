"""How many records of each class lie behind an update (after Ma et al. 2023).

The gradient of the output layer's bias is the mean answer less the share of each class.
"""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from scipy.optimize import nnls

from fedaudit.attacks.attack import Signals
from fedaudit.attacks.reconstruction.view import ReconstructionAttack, ReconstructionView
from fedaudit.attacks.unlearning.view import OutputLayer
from fedaudit.federation.network import Network
from fedaudit.federation.records import Records
from fedaudit.federation.simulator import train_clients
from fedaudit.federation.training import ClientFit
from fedaudit.models.factory import ModelFactory
from fedaudit.support.arrays import Floats, Ints
from fedaudit.support.errors import InputError

_MOST_ASKED = 1024
_MOST_SIMULATED = 512
_CORRECTIONS = 8


class LabelCounts(ReconstructionAttack):
    name = "label-counts"
    needs_classes = True

    def why_unfit(self, model: ModelFactory) -> str | None:
        blank = Records(model.blanks[0], np.zeros(2, np.int64), np.zeros(2, np.int64))
        try:
            OutputLayer.of(Network(model, 0), blank)
        except InputError:
            return "the model has no trained output layer with a row for each class"
        return None

    def observe(self, view: ReconstructionView) -> Signals:
        return {"shares": class_shares(view)}


def class_shares(view: ReconstructionView) -> Floats:
    """Estimate the share of each class, or return the attacker's own if the update shows none."""
    own, classes = view.population, view.network.task.num_outputs
    output = None
    with suppress(InputError):
        output = OutputLayer.of(view.network, own)
    if output is None or view.is_released:
        return np.bincount(own.labels, minlength=classes) / len(own)
    target = _pull(output, view.before - view.after)
    training = view.training
    if (
        training.optimizer == "sgd"
        and output.bias
        and view.local_steps == 1
        and training.learning_rate
    ):
        return _from_answers(view, target / training.learning_rate)
    return _by_simulation(view, output, target)


def labels_for(shares: Floats, count: int) -> Ints:
    """Return `count` labels, as near to these shares as whole numbers get."""
    places = (np.arange(count) + 0.5) / count * shares.sum()
    return np.asarray(np.searchsorted(np.cumsum(shares), places))


def _pull(output: OutputLayer, descent: torch.Tensor) -> Floats:
    pull = output.biases(descent) if output.bias else output.rows(descent).mean(dim=1)
    return pull.double().nan_to_num().numpy(force=True)


def _from_answers(view: ReconstructionView, gradient: Floats) -> Floats:
    """Solve gradient = (A − I) shares, where a column of A is a class's mean answer."""
    own = view.population.take(slice(_MOST_ASKED))
    answers = (
        torch.tensor(view.network.logits(view.before, own)).softmax(dim=1).nan_to_num().numpy()
    )
    columns = [
        answers[own.labels == label].mean(axis=0) if label in own.labels else answers.mean(axis=0)
        for label in range(len(gradient))
    ]
    system = np.vstack([np.array(columns).T - np.eye(len(gradient)), np.ones(len(gradient))])
    return _as_shares(nnls(system, np.append(gradient, 1))[0])


def _by_simulation(view: ReconstructionView, output: OutputLayer, target: Floats) -> Floats:
    """Train on own records in the estimated mix, and correct the mix by what it misses.

    This allows for any number of steps, any optimiser and any loop.
    """
    own, size = view.population, min(max(view.count // view.senders, 1), _MOST_SIMULATED)
    shares: Floats = np.bincount(own.labels, minlength=len(target)) / len(own)
    if size < len(target):  # Few records raise the outputs of their own classes and no others.
        shares = _as_shares(-target)
    best, least = shares, np.inf
    for attempt in range(_CORRECTIONS):
        labels = labels_for(shares, size)
        pools = [np.flatnonzero(own.labels == label) for label in range(len(target))]
        rows = [
            view.rng.choice(pools[label] if len(pools[label]) else len(own)) for label in labels
        ]
        fit = ClientFit(0, view.before, replace(own.take(np.array(rows)), labels=labels), attempt)
        pull = _pull(output, view.before - train_clients(view.network, view.training, [fit])[0])
        miss = pull - target
        if (error := float(np.abs(miss).sum())) < least:
            best, least = shares, error
        scale = np.abs(pull).sum() + np.abs(target).sum()
        shares = _as_shares(shares + miss / (scale or 1) / (1 + attempt / 2))
    return best


def _as_shares(values: Floats) -> Floats:
    positive = np.maximum(values, 0)
    return positive / positive.sum() if positive.any() else np.full(len(values), 1 / len(values))

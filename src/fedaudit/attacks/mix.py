"""Reading a site's mix of classes from the models that it helped to train.

Training on more of a class lowers its loss, and raises its predicted share and its output's bias. A
regression on the attacker's own federations turns these shifts into a mix.
"""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from sklearn.linear_model import RidgeCV
from torch import Tensor

from fedaudit.attacks.unlearning.view import OutputLayer
from fedaudit.federation.network import Network
from fedaudit.federation.records import Records
from fedaudit.support.arrays import Floats
from fedaudit.support.errors import InputError

_FIGURES = 3
_PENALTIES = np.geomspace(1e-2, 1e5, 15)


class MixReader:
    """Measures models on the attacker's own records, class by class."""

    def __init__(self, network: Network, own: Records, classes: int) -> None:
        self._network, self._own = network, own
        is_of = own.labels == np.arange(classes)[:, None]
        self._averaging = is_of / is_of.sum(axis=1, keepdims=True).clip(min=1)
        self._output: OutputLayer | None = None
        with suppress(InputError):
            self._output = OutputLayer.of(network, own) if network.task.has_classes else None
        self._known: dict[int, tuple[Tensor, Floats]] = {}

    def shift(self, before: Tensor, after: Tensor) -> Floats:
        """Return each class's figures under the first model, and how the second changes them."""
        start = self._figures(before)
        return np.hstack([start, self._figures(after) - start])

    def over_rounds(self, shifts: Sequence[Floats]) -> Floats:
        """Return the mean shifts of the first fifth of the rounds and of all, or zeros if none."""
        shifts = shifts or [np.zeros((len(self._averaging), 2 * _FIGURES))]
        early = shifts[: len(shifts) // 5 + 1]
        return np.hstack([np.mean(early, axis=0), np.mean(shifts, axis=0)])

    def forget(self) -> None:
        """Drop the models that were measured so far."""
        self._known.clear()

    def _figures(self, weights: Tensor) -> Floats:
        """Return each class's loss less the mean loss, its predicted share and its bias."""
        task = self._network.task

        def measure(outputs: Tensor, targets: Tensor) -> Tensor:
            losses = task.attack_losses(outputs, targets)[:, None]
            return torch.cat([losses, outputs.softmax(dim=1)], 1) if task.has_classes else losses

        if id(weights) not in self._known:
            valid = self._network.layout.made_valid(weights)
            rows = np.nan_to_num(self._network.measure(measure, valid, self._own))
            losses = self._averaging @ rows[:, 0]
            shares = rows[:, 1 : len(losses) + 1].mean(axis=0) if task.has_classes else 0 * losses
            biases = self._output.biases(valid).numpy(force=True) if self._output else 0 * losses
            figures = losses - losses.mean(), shares, np.nan_to_num(biases[: len(losses)])
            # The tensor is held, so that no other takes its id.
            self._known[id(weights)] = weights, np.stack(figures, axis=1)
        return self._known[id(weights)][1]


def guessed_mixes(signals: Floats, known_signals: Floats, known_mixes: Floats) -> Floats:
    """Return a mix for each site, by one ridge regression for all classes.

    Args:
        signals: (sites, classes, columns), of the sites in question.
        known_signals: The same of sites in the attacker's own federations.
        known_mixes: (sites, classes), the true mixes of the attacker's sites.
    """
    centre, scale = known_signals.mean(axis=0), known_signals.std(axis=0) + 1e-12
    usual, spread = known_mixes.mean(axis=0), known_mixes.std(axis=0) + 1e-12
    known, asked = (
        ((own - centre) / scale).reshape(-1, own.shape[-1]) for own in (known_signals, signals)
    )
    regression = RidgeCV(_PENALTIES).fit(known, ((known_mixes - usual) / spread).ravel())
    mixes = (usual + spread * regression.predict(asked).reshape(len(signals), -1)).clip(min=1e-9)
    return np.asarray(mixes / mixes.sum(axis=1, keepdims=True))

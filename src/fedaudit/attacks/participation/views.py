"""What each observer sees. No view holds the seed, or a count of who is there."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import log_softmax
from torch import Tensor

from fedaudit.federation.defense import Query
from fedaudit.federation.records import Records
from fedaudit.support.arrays import Floats

_MOST_LOSS = 1e30
"""Stands for the loss at a probability of 0, which a defence may answer."""


@dataclass(frozen=True)
class Losses:
    """A model's mean cross-entropy on the attacker's data."""

    shadow: float
    test: float
    test_like_shadow: float
    """On the test set, with its classes weighted as in the shadow set."""

    @property
    def gaps(self) -> list[float]:
        """How much better the shadow set is fitted: in all, and beyond what its classes explain."""
        return [self.test - self.shadow, self.test_like_shadow - self.shadow]


@dataclass(frozen=True, eq=False)
class Probe:
    """The attacker's data, which is the same with the target and without."""

    shadow: Records
    """Some of the records that the target trains on, if it takes part."""
    test: Records
    """Records that nobody trains on."""

    def losses(self, query: Query) -> Losses:
        shadow, test = _losses(query, self.shadow), _losses(query, self.test)
        classes = int(max(self.shadow.labels.max(), self.test.labels.max())) + 1
        wanted = np.bincount(self.shadow.labels, minlength=classes)
        held = np.bincount(self.test.labels, minlength=classes)
        weights = wanted[self.test.labels] / held[self.test.labels]
        alike = np.average(test, weights=weights if weights.any() else None)
        return Losses(float(shadow.mean()), float(test.mean()), float(alike))


@dataclass(frozen=True, eq=False)
class OutsiderView:
    losses: Losses
    """From the answers of the served model, through any query-time defence."""


@dataclass(frozen=True, eq=False)
class ParticipantView:
    """One round at the attacker's node. Models are flat vectors, to be left unchanged."""

    number: int
    rounds: int
    before: Tensor
    after: Tensor
    own: Tensor
    """Its own model after training. It trains even in a round for which it is not sampled."""
    own_weight: float
    """Its planned share of the mean, or 0 if it was not sampled."""
    neighbour: Tensor | None
    """Without a server, the model that came straight from the target's place, if one did."""
    parameters: int
    """The length of a vector's trainable part."""
    losses: Callable[[Tensor], Losses]

    @property
    def step(self) -> Tensor:
        return (self.after - self.before)[: self.parameters]

    @property
    def own_update(self) -> Tensor:
        return (self.own - self.before)[: self.parameters]


def _losses(query: Query, records: Records) -> Floats:
    logits = np.concatenate([query(records.features(part)) for part in records.blocks()])
    with np.errstate(invalid="ignore"):
        logs = log_softmax(logits, axis=1)
    losses: Floats = np.minimum(-logs[np.arange(len(records)), records.labels], _MOST_LOSS)
    return losses

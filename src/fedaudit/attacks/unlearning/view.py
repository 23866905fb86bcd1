"""What an attack on unlearning is shown: models before and after, and records of its own."""

from dataclasses import dataclass, fields
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from fedaudit.attacks.attack import Attack, Evidence
from fedaudit.federation.guarantee import Observer
from fedaudit.federation.layout import Slot
from fedaudit.federation.network import Network
from fedaudit.federation.records import Records
from fedaudit.federation.view import Access
from fedaudit.models.outputs import find_output_layer
from fedaudit.support.arrays import Floats
from fedaudit.support.errors import InputError


@dataclass(frozen=True)
class OutputLayer:
    """Where the layer with a row for each label lies in a model's vector."""

    weight: Slot
    bias: Slot | None

    @classmethod
    def of(cls, network: Network, example: Records) -> Self:
        """Find the network's output layer. Raises `InputError` if it has no trained matrix."""
        inputs, _ = network.batch(example, slice(2))
        name = find_output_layer(network.load(network.initial), inputs, network.factory.forward)
        slots = network.layout.by_name
        weight, bias = (slots.get(f"{name}.{part}".lstrip(".")) for part in ("weight", "bias"))
        if weight is None:
            raise InputError.at(
                "model",
                f"the output layer '{name}' has no trained matrix of its own to read labels from",
                "Do not freeze, tie or reparametrise its weights",
            )
        return cls(weight, bias)

    def rows(self, weights: Tensor) -> Tensor:
        """Return the layer's matrix in a model or an update, with a row for each label."""
        return _paired(weights[self.weight.span].view(self.weight.shape))

    def biases(self, weights: Tensor) -> Tensor:
        """Return each label's bias, or zeros if the layer has none."""
        if self.bias is None:
            return torch.zeros_like(self.rows(weights)[:, 0])
        return _paired(weights[self.bias.span])


def _paired(rows: Tensor) -> Tensor:
    """Turn one logit z into the pair (−z/2, z/2), which gives the same probabilities."""
    return torch.cat([-rows, rows]) / 2 if len(rows) == 1 else rows


@dataclass(frozen=True, eq=False)
class ModelChange:
    """One model before and after unlearning."""

    before: Tensor
    after: Tensor

    @property
    def delta(self) -> Tensor:
        return self.after - self.before


@dataclass(frozen=True, eq=False)
class UnlearningView:
    """One request to forget, as every participant sees it carried out."""

    network: Network
    output: OutputLayer
    population: Records
    """The attacker's own records, which the federation never trained on."""
    rng: np.random.Generator
    shared: ModelChange
    """The global model before and after."""
    first_shared: ModelChange
    """The same after the first round of each run, where unlearning trains again."""


@dataclass(frozen=True, eq=False)
class RequesterView(UnlearningView):
    """One request to forget, as seen by an observer who also gets the requester's models."""

    local: ModelChange
    """The requester's model. It stands still if the requester sent no new one."""
    first_local: ModelChange
    weight: float
    """The requester's share in aggregation."""
    rate: float
    """ULIA's η, from the earlier rounds."""

    def cut_to(self, access: Access) -> UnlearningView:
        """Return as much of the view as an attack with these needs may see."""
        if access == "updates":
            return self
        return UnlearningView(*(getattr(self, own.name) for own in fields(UnlearningView)))


class UnlearningAttack(Attack):
    """An attack that names the forgotten classes.

    `observe` gets an `UnlearningView` of each request; with `needs = "updates"`, a `RequesterView`.
    """

    needs: ClassVar[Access] = "global-models"
    observer: ClassVar[Observer] = "participant"
    needs_classes = True
    is_baseline: ClassVar[bool] = False
    """Whether it only shows the chance level, and so is neither ranked nor gated."""

    def score(self, evidence: Evidence) -> Floats:
        """Return the signal `scores`, which has a number for each class."""
        return evidence.targets["scores"]

    @property
    def column(self) -> str:
        """Its name among the columns of the trials."""
        return f"own-{self.name}" if self.origin else self.name

"""What a client is asked to do in a round, shared by every way of doing it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import torch
from torch import Tensor

from fedaudit.federation.network import Network
from fedaudit.federation.records import Records
from fedaudit.federation.settings import Augmentation, FederationSettings
from fedaudit.support.arrays import Ints
from fedaudit.support.seeding import stream


@dataclass(frozen=True, eq=False)
class ClientTask:
    client: int
    start: Tensor
    records: Records
    seed: int
    """For this client in this round."""

    def epoch_orders(self, epochs: int) -> Ints:
        """The records' positions in each epoch, a row an epoch. Batches are consecutive runs."""
        positions = np.tile(np.arange(len(self.records)), (epochs, 1))
        return stream(self.seed, "order").permuted(positions, axis=1)


@dataclass(frozen=True)
class LocalTraining:
    epochs: int
    batch_size: int
    optimizer: Literal["sgd", "adam"]
    learning_rate: float
    momentum: float = 0.0
    weight_decay: float = 0.0
    proximal_mu: float = 0.0
    class_weights: Literal["balanced"] | tuple[float, ...] | None = None
    augment: tuple[Augmentation, ...] = ()
    precision: Literal["float32", "bfloat16"] = "float32"
    procedure: "Callable[[Network, LocalTraining, ClientTask], Tensor] | None" = None
    """Replaces the ordinary loop, as DP-SGD does. It returns the client's new weights."""
    hides_count: bool = False
    """Whether a client reports its planned size, as its true one would give a record away."""

    @classmethod
    def of(cls, settings: FederationSettings) -> Self:
        weights = settings.class_weights
        return cls(
            epochs=settings.local_epochs,
            batch_size=settings.batch_size,
            optimizer=settings.optimizer,
            learning_rate=settings.learning_rate,
            momentum=settings.momentum,
            weight_decay=settings.weight_decay,
            proximal_mu=settings.proximal_mu if settings.aggregator == "fedprox" else 0.0,
            class_weights=tuple(weights) if isinstance(weights, list) else weights,
            augment=tuple(settings.augment),
            precision=settings.precision,
        )

    def loss_weights(self, records: Records, network: Network) -> Tensor | None:
        """Each class's weight in this client's loss."""
        if self.class_weights is None:
            return None
        if self.class_weights == "balanced":
            counts = np.bincount(records.labels, minlength=network.factory.num_classes)
            weights = len(records) / (np.count_nonzero(counts) * np.maximum(counts, 1))
        else:
            weights = np.array(self.class_weights)
        return torch.tensor(weights, dtype=torch.float32, device=network.device)

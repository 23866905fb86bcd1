"""Local training: its settings, a client's part in a round, and the interface of a trainer."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np
from torch import Tensor

from fedaudit.federation.layout import Layout
from fedaudit.federation.network import Network
from fedaudit.federation.records import Records
from fedaudit.federation.settings import Augmentation, FederationSettings, OptimizerName
from fedaudit.support.arrays import Ints
from fedaudit.support.seeding import stream
from fedaudit.support.usercode import UserCode
from fedaudit.tasks.task import Task

SendingStep = Callable[[Layout, Tensor, Tensor, np.random.Generator], Tensor]
"""Takes the model that a client received and the one it trained, and gives the one it sends."""


class CountsSteps(ABC):
    """A `SendingStep` that depends on how many steps the client took."""

    @abstractmethod
    def after_steps(self, steps: int) -> SendingStep:
        """Return the step of a client that trained on this many batches."""


@dataclass(frozen=True, eq=False)
class ClientFit:
    """What one client trains from, and on, in one round."""

    client: int
    start: Tensor
    records: Records
    seed: int
    """For this client in this round."""
    number: int = 1
    """The round, counted from 1."""
    state: dict[str, Any] = field(default_factory=dict)
    """What the client keeps between rounds. A trainer changes it in place."""

    def epoch_orders(self, epochs: int) -> Ints:
        """Return the records' positions, a row for each epoch. Batches are consecutive runs."""
        positions = np.tile(np.arange(len(self.records)), (epochs, 1))
        return stream(self.seed, "order").permuted(positions, axis=1)


@dataclass(frozen=True)
class LocalTraining:
    """The settings of a client's loop, which a defence may change."""

    epochs: int
    batch_size: int
    optimizer: OptimizerName
    learning_rate: float
    momentum: float = 0.0
    weight_decay: float = 0.0
    proximal_mu: float = 0.0
    class_weights: Literal["balanced"] | tuple[float, ...] | None = None
    augment: tuple[Augmentation, ...] = ()
    precision: Literal["float32", "bfloat16"] = "float32"
    procedure: "Trainer | None" = None
    """Replaces the ordinary loop."""
    before_sending: tuple[SendingStep, ...] = ()
    """What a client does to its trained model, whichever loop trained it."""
    label_smoothing: float = 0.0
    max_grad_norm: float | None = None
    cosine_rounds: int = 0
    """The rounds over which the learning rate falls to 0. With none, it stays as it is."""
    own_loop: UserCode | None = None
    """The user's `federation.train`. It reads none of these settings, and a `procedure` wins."""
    planned_counts: tuple[int, ...] = ()
    """The weight that each client reports, where its true size would give a record away."""
    fewest_senders: int = 1
    """A sum of fewer clients is not opened, since it would lack some of their shared noise."""

    @classmethod
    def of(cls, settings: FederationSettings) -> Self:
        """Return the training that a `[federation]` table describes."""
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
            label_smoothing=settings.label_smoothing,
            max_grad_norm=settings.max_grad_norm,
            cosine_rounds=settings.rounds if settings.schedule == "cosine" else 0,
        )

    def in_round(self, number: int) -> Self:
        """Return the training with this round's rate, as `CosineAnnealingLR` gives it."""
        if not self.cosine_rounds:
            return self
        share = (1 + math.cos(math.pi * (number - 1) / self.cosine_rounds)) / 2
        return replace(self, learning_rate=self.learning_rate * share, cosine_rounds=0)

    @property
    def runs_own_loop(self) -> bool:
        return self.own_loop is not None and self.procedure is None

    def as_sent(self, layout: Layout, fits: Sequence[ClientFit], models: Tensor) -> Tensor:
        """Apply `before_sending` to these trained models, in place, and return them."""
        for place, step in enumerate(self.before_sending):
            for model, fit in zip(models, fits, strict=True):
                batches = self.epochs * math.ceil(len(fit.records) / self.batch_size)
                own = step.after_steps(batches) if isinstance(step, CountsSteps) else step
                model.copy_(own(layout, fit.start, model, stream(fit.seed, "sending", place)))
        return models

    def task_of(self, network: Network, records: Records) -> Task:
        """Return the network's task, with the loss of the client that holds these records."""
        task = network.task.weighted(self.class_weights, records.targets)
        return task.smoothed(self.label_smoothing)

    def loss_weights(self, records: Records, network: Network) -> Tensor | None:
        """Return each class's weight in this client's loss, for a loop with its own loss."""
        if self.class_weights is None:
            return None
        classes = network.task.targets(np.arange(network.task.num_outputs), network.device)
        return self.task_of(network, records).record_weights(classes)


class Trainer(ABC):
    """What clients do in a round. `simulator.choose_trainer` decides which trainer runs."""

    @abstractmethod
    def __call__(self, network: Network, training: LocalTraining, fit: ClientFit) -> Tensor:
        """Train one client, and return its weights as a flat vector."""

    def train(self, network: Network, training: LocalTraining, fits: Sequence[ClientFit]) -> Tensor:
        """Return a row of trained weights for each client. Override it to train several at once."""
        trained = network.initial.new_empty((len(fits), network.layout.size))
        for row, fit in zip(trained, fits, strict=True):
            row.copy_(self(network, training, fit))
        return trained

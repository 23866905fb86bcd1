"""The base class of every task: the only place that knows what a model's outputs mean."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, Self

import numpy as np
import torch
from torch import Tensor

from fedaudit.data.dataset import Dataset, TargetKind, as_inputs, separated
from fedaudit.data.store import digest_of
from fedaudit.stats.bootstrap import bootstrap
from fedaudit.support.arrays import Array, Floats, Ints
from fedaudit.support.errors import Fault, InputError
from fedaudit.support.estimate import Estimate
from fedaudit.support.usercode import Pluggable

Inputs = Tensor | tuple[Tensor, ...]
"""A batch as a model takes it: a tuple where a record has several inputs."""
Measure = Callable[[Tensor, Tensor], Tensor]
"""Maps a batch's outputs and targets to a number or row for each record, as `task.signal` does."""
ClassWeights = Literal["balanced"] | Sequence[float] | None


@dataclass(frozen=True)
class Utility:
    """One figure for how good a model is, as a function of the rows of `Task.outcomes`."""

    title: str
    """As it reads within a sentence."""
    measure: Callable[[Floats], float]
    """NaN where the records cannot give the figure."""
    chance: float | Callable[[Floats], float] | None = None
    """What a model that has learnt nothing reaches, where that is known."""
    higher_is_better: bool = True
    is_percentage: bool = False

    @property
    def heading(self) -> str:
        return self.title[:1].upper() + self.title[1:]

    def text(self, value: float) -> str:
        """Format a value of this figure for a report."""
        return f"{value:.1%}" if self.is_percentage else f"{value:.3g}"


class Task(Pluggable):
    """What a model is trained to do. A subclass gives `name`, `utilities` and a loss.

    Methods on tensors get one batch, with a row for each record. A task is sent to every worker,
    so it keeps no records.

    Args:
        names: The data's target columns or, where it has none, its classes.
    """

    name: ClassVar[str]
    reads: ClassVar[TargetKind] = "numbers"
    """How the readers take the targets from the user's files."""
    has_classes: ClassVar[bool] = False
    """Whether the outputs are the logits of one class, as some attacks and defences require."""
    utilities: Mapping[str, Utility]
    """By name, with the default first."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = tuple(names)
        self.utility = next(iter(self.utilities))
        """The name of the figure that ranks defences."""

    @classmethod
    def for_data(cls, dataset: Dataset) -> Self:
        """Return the task on this data, or raise `InputError` if the data does not suit it."""
        return cls(dataset.target_names or dataset.class_names)

    @property
    def figures(self) -> list[str]:
        """The names of those `utilities` that this data has."""
        return list(self.utilities)

    @property
    def num_outputs(self) -> int:
        """The width of the model's last layer, which a model's function is given."""
        return len(self.names)

    def output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape of the model's outputs for one record."""
        return (self.num_outputs,)

    def inputs(self, features: Array, device: torch.device | str = "cpu") -> Inputs:
        """Return the model's inputs, from records as they are stored."""
        parts = [torch.from_numpy(as_inputs(part)).to(device) for part in separated(features)]
        return parts[0] if len(parts) == 1 else tuple(parts)

    def targets(self, stored: Array, device: torch.device | str = "cpu") -> Tensor:
        """Return the stored targets for the loss: as float32, or int64 if they are whole."""
        kind = np.float32 if stored.dtype.kind == "f" else np.int64
        return torch.from_numpy(np.array(stored, dtype=kind)).to(device)

    def check_outputs(self, outputs: Tensor) -> None:
        """Raise `InputError` for outputs of the right shape and the wrong kind."""

    def record_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return each record's loss. A task with a loss for a whole batch defines `loss`."""
        raise NotImplementedError

    @property
    def has_record_losses(self) -> bool:
        return type(self).record_losses is not Task.record_losses

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return what a training step minimises."""
        return self.record_losses(outputs, targets).mean()

    def weighted(self, class_weights: ClassWeights, targets: Callable[[], Array]) -> Self:
        """Return the task with `federation.class_weights`, for a client with these targets."""
        if class_weights is None:
            return self
        cause = f"the task '{self.name}' has no classes to weigh"
        raise InputError.at("federation.class_weights", cause, "Remove it")

    def smoothed(self, share: float) -> Self:
        """Return the task with `federation.label_smoothing` in its loss."""
        if not share:
            return self
        cause = f"the task '{self.name}' has no labels to smooth"
        raise InputError.at("federation.label_smoothing", cause, "Remove it")

    def record_weights(self, targets: Tensor) -> Tensor:
        """Return the weight that `loss` gives to each of `record_losses`."""
        return torch.ones(len(targets), device=targets.device)

    def signal(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return what membership attacks read: a number or a row for each record.

        The first has to rise with a better fit, and is all that attacks with no references read.
        Each is calibrated on the references, and does best if it is near normal across models.
        """
        return -self.record_losses(outputs, targets).clamp(min=1e-30).log()

    def attack_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return each record's loss for attacks, or minus its signal if it has no loss."""
        if self.has_record_losses:
            return self.record_losses(outputs, targets)
        return -self.signal(outputs, targets).reshape(len(outputs), -1)[:, 0]

    def outcomes(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return what `utilities` need of each record: by default its outputs and targets.

        A task with many outputs reduces them here, since the rows of all test records are kept.
        """
        return torch.cat([part.reshape(len(part), -1).double() for part in (outputs, targets)], 1)

    def estimate(self, utility: str, outcomes: Floats, groups: Ints | None) -> Estimate:
        """Return a utility's mean over several models, with its interval.

        Args:
            utility: A name among `utilities`.
            outcomes: (models, records, columns).
            groups: Each record's group, which is resampled whole.
        """
        measure = self.utilities[utility].measure
        units = np.arange(outcomes.shape[1]) if groups is None else groups
        return bootstrap(lambda rows: float(np.mean([measure(o[rows]) for o in outcomes])), units)

    def strata(self, dataset: Dataset) -> tuple[Ints, tuple[str, ...]]:
        """Return each record's stratum and the strata's names. Findings are given for each."""
        return dataset.labels, dataset.class_names

    def random_targets(self, targets: Array, rng: np.random.Generator) -> Array:
        """Draw other targets, which a model can fit only by memorising the records."""
        return rng.permuted(targets, axis=0)

    def canaries(self, dataset: Dataset, count: int, rng: np.random.Generator) -> Dataset:
        """Return records that are as unlike the data, and each other, as records can be.

        Gaussian inputs have gradients that hardly hide each other.
        """

        def noise(like: Array) -> Array:
            shape = (count, *like.shape[1:])
            if like.dtype.kind == "i":
                return rng.choice(np.unique(like[dataset.test]), shape)
            return rng.standard_normal(shape, np.float32)

        features, *extra = map(noise, (dataset.features, *dataset.extra_features))
        targets = self.random_targets(dataset.targets_of(np.resize(dataset.test, count)), rng)
        return dataset.made_up(features, targets, extra)

    def canary_gains(self, change: Callable[[Measure], Floats], targets: Array) -> Floats:
        """Return how far an update favoured each canary, given its change in any measure."""
        gains = -change(self.attack_losses)[:, 0]
        return np.asarray(gains - gains.mean())

    def chance(self, utility: str, outcomes: Floats) -> float | None:
        """Return what a model that has learnt nothing reaches on these outcomes."""
        chance = self.utilities[utility].chance
        value = chance(outcomes) if callable(chance) else chance
        return value if value is not None and np.isfinite(value) else None

    def class_faults(self, place: str, method: str, remedy: str) -> list[Fault]:
        """Return the refusal of a method that reads classes, unless the task has them."""
        cause = f"{method} works on classes, and the task '{self.name}' predicts none"
        return [] if self.has_classes else [Fault(place, cause, remedy)]

    @property
    def fingerprint(self) -> str:
        code = self.origin.fingerprint if self.origin else type(self).__qualname__
        plain = {k: v for k, v in vars(self).items() if isinstance(v, str | int | float | tuple)}
        return digest_of(code, repr(sorted(plain.items())))

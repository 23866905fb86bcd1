"""The description of a question, which drives the spec, the policy, the verdict and the report."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fedaudit.federation.guarantee import Observer
from fedaudit.support.settings import Settings


@dataclass(frozen=True)
class Limit:
    """A key of the `[policy]` table."""

    key: str
    description: str
    default: float | None = None


@dataclass(frozen=True)
class Metric:
    """A figure that attacks are judged by. A higher one means a larger leak, and 1 is the most."""

    id: str
    title: str
    chance: float | None = None
    """What guessing scores."""
    limit: Limit | None = None
    """The policy's key for it, if a policy can limit it."""
    is_two_sided: bool = False
    """Whether a value below chance is a leak too, with the sign turned, as for an AUC."""


AUC = Metric(
    "auc",
    "AUC",
    chance=0.5,
    limit=Limit("max_auc", "For membership, overall and for each client, and for participation."),
    is_two_sided=True,
)
EPSILON_BOUND = Metric("epsilon_lower_bound", "Lower bound on ε")


@dataclass(frozen=True)
class Question:
    """Something that an audit can ask. Add one with `registry.register`."""

    name: str
    """The name of its table in a spec, and its id in a report."""
    wording: str
    """The question in plain words. `{unit}` stands for a record, or the user's word for a group."""
    settings: type[Settings]
    observers: tuple[Observer, ...]
    """Those who do not know the answer already."""
    metrics: tuple[Metric, ...]
    """The main one first."""
    game: str | Callable[[Any, Any], Any]
    """Makes a `Game` from an `Arm` and the settings.

    Given as `module:Name`, it is imported on first use, so that reading a report needs no PyTorch.
    """

    def metric(self, metric_id: str) -> Metric:
        return next(metric for metric in self.metrics if metric.id == metric_id)

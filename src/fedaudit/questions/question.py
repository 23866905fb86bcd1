"""The description of a question, which drives the spec, the policy, the verdict and the report."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from fedaudit.federation.guarantee import Observer
from fedaudit.sources.settings import SOURCE_NAMES, SourceKind
from fedaudit.support.estimate import Estimate
from fedaudit.support.settings import Settings


@dataclass(frozen=True)
class Limit:
    """A key of the `[policy]` table."""

    key: str
    description: str
    default: float | None = None
    """If no limit of a question has a value, its main one is chance plus the metric's margin."""
    implied: Callable[[Mapping[str, float]], float | None] | None = None
    """Gives its default from the question's other limits, by metric."""
    follows: str | None = None
    """The id of an earlier metric of the question, whose limit is this one's default."""


@dataclass(frozen=True)
class Phrases:
    """How a report puts a metric into words. docs/extending.md lists the fields in braces."""

    statement: str = "By {title}, {who} scores {value}; guessing scores {chance}."
    result: str = "scores {value}"
    """Follows "With no defence it"."""
    full_result: str = "scores {value} by {title}"
    """Follows "At the worst site, it", where the scale must be given again."""
    allowed: str = "score {limit} by {title}"
    """Follows "At most, the policy lets the server"."""
    definition: str = ""
    if_unresolved: str = ""
    """What stays unknown without this figure. If it is set, no leak is ruled out without it."""
    needed: str = "{units}"
    """What `Estimate.needs` counts."""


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
    margin: float = 0.1
    """An interval that reaches this far past chance does not rule out a leak that matters."""
    lead_of: str | None = None
    """If this is a score less that of guessing, the id of the score, which is easier to read."""
    ceiling_key: str | None = None
    """The key in a finding's `details` for what a perfect attack would show."""
    decimals: int = 2
    is_percentage: bool = False
    phrases: Phrases = Phrases()
    is_of_the_worst_off: bool = False
    """Whether it is about a few units, so that its width says nothing of the sample as a whole."""

    def is_limited_by_others(self, limits: Mapping[str, float]) -> bool:
        """Tell whether keeping to a question's other limits also keeps to this metric's."""
        implied = self.limit.implied(limits) if self.limit and self.limit.implied else None
        return implied is not None and limits.get(self.id, 1) >= implied - 1e-9

    def mirrored(self, value: float) -> float:
        """Return the value that lies as far on the other side of chance."""
        return 2 * (self.chance or 0) - value

    def leak_of(self, value: float) -> float:
        """Return the leak that a value shows, with the sign turned where that is more."""
        return max(value, self.mirrored(value)) if self.is_two_sided else value

    def span(self, estimate: Estimate) -> tuple[float, float]:
        """Return the least and the most leakage that an interval allows."""
        low, high = estimate.low, estimate.high
        if low is None or high is None:
            return -math.inf, math.inf
        if self.is_two_sided:
            return max(low, self.mirrored(high)), max(high, self.mirrored(low))
        return low, high


AUC = Metric(
    "auc",
    "AUC",
    chance=0.5,
    limit=Limit("max_auc", "For membership, overall and for each client, and for participation."),
    is_two_sided=True,
    decimals=3,
    phrases=Phrases(
        result="picks right {count} times",
        full_result="picks right {count} times in 100",
        allowed="pick the right one of two {limit_count} times in 100",
        definition=(
            "An AUC is the chance of picking the right one of two, so 0.5 is guessing and 1 is "
            "certainty."
        ),
    ),
)
EPSILON_BOUND = Metric("epsilon_lower_bound", "Lower bound on ε", ceiling_key="epsilon_ceiling")


def auc_of(choice: str) -> Metric:
    """Return the AUC, worded for a question. `choice` follows "Asked which of two"."""
    statement = f"Asked which of two {choice}, {{who}} picks right {{count}} times in 100"
    phrases = replace(AUC.phrases, statement=f"{statement}; guessing gives 50.")
    return replace(AUC, phrases=phrases)


@dataclass(frozen=True)
class Breakdown:
    """A section of the page, with a row for each arm and a column for each attack."""

    title: str
    keys: tuple[str, ...]
    """The keys of the question's settings that name a row."""
    caption: str = ""


@dataclass(frozen=True)
class Question:
    """Something that an audit can ask. Add one with `fedaudit.register_question`."""

    name: str
    """The name of its table in a spec, and its id in a report."""
    wording: str
    """The question in plain words. `{unit}` stands for a record, or the user's word for a group."""
    settings: type[Settings]
    observers: tuple[Observer, ...]
    """The observers who can attack it."""
    metrics: tuple[Metric, ...]
    """The main one first. A report's first screen tells of it, and of any other with a limit."""
    game: str | Callable[[Any, Any], Any]
    """Makes a `Game` from an `Arm` and the settings.

    Given as `module:Name`, it is imported on first use, so that reading a report needs no PyTorch.
    """
    known_to: tuple[Observer, ...] = ()
    """The observers whose role gives them the answer."""
    states_coverage: bool = False
    """Whether the first screen says what the intervals cover, as readers would assume more."""
    breakdown: Breakdown | None = None
    secret: Literal["record", "client"] | None = None
    """Whose presence it is about, and so which guarantees bound it."""
    sources: tuple[SourceKind, ...] = tuple(SOURCE_NAMES)
    """The sources on which its game can be played."""

    @property
    def title(self) -> str:
        return self.name.capitalize()

    @property
    def main_metric(self) -> Metric:
        return self.metrics[0]

    def metric(self, metric_id: str) -> Metric:
        return next(metric for metric in self.metrics if metric.id == metric_id)

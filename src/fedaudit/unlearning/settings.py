"""The `[unlearning]` table."""

from typing import Annotated, Literal

from pydantic import Field

from fedaudit.support.settings import (
    MAX_REPETITIONS,
    Code,
    Count,
    NonNegative,
    Positive,
    Repetitions,
    Settings,
    Share,
)

MethodName = Literal["sga-ewc", "federaser", "rapid-retrain", "retrain"]
Level = Literal["sample", "class", "client"]

_UNACCOUNTED: dict[MethodName, str] = {
    "sga-ewc": "its Fisher term and its ascent read the records outside the accounting",
    "federaser": "it reuses updates that were stored before any noise at the server",
    "rapid-retrain": "its Fisher term reads the records outside the accounting",
}


class RequestSettings(Settings):
    """What is asked to be forgotten. A level ignores the keys of the others."""

    level: Level = "sample"
    """Some of one client's records, whole classes at every client, or a whole client."""
    fraction: Share = 0.05
    """At `sample` level, the share of the requester's records: at least one for each label."""
    labels: Count = 1
    """How many labels a request is about. At `client` level they are all that the client holds."""
    classes: Annotated[list[str | Code], Field(min_length=1)] | None = None
    """The names of the classes among which a request's labels are drawn. By default, all."""
    client: Annotated[int, Field(ge=0)] | str | None = None
    """The requester: a client's index, or a site's name. By default, drawn in each trial."""


class MethodSettings(Settings):
    """How it is forgotten. A method ignores the keys of the others."""

    method: MethodName = "sga-ewc"
    """Gradient ascent, a calibrated replay, preconditioned retraining, or plain retraining."""
    learning_rate: Positive = 0.001
    """The rate of `sga-ewc` and `rapid-retrain`."""
    epochs: Repetitions = 5
    """The passes of `sga-ewc` over the forgotten records."""
    ewc_strength: NonNegative = 1.0
    """How hard `sga-ewc` holds on to the weights that matter to the remaining records."""
    merge: Literal["average", "replace"] = "average"
    """Whether the result of `sga-ewc` is averaged in as an update, or becomes the global model."""

    @property
    def unaccounted(self) -> str | None:
        """Why no ε survives this method. If None, it costs one more run of the same training."""
        reason = _UNACCOUNTED.get(self.method)
        return reason and f"Unlearning by {self.method} cannot be accounted: {reason}."


class UnlearningSettings(MethodSettings, RequestSettings):
    """Does honouring a deletion request give away what it was about?"""

    trials: Repetitions = 50
    """The requests that are judged."""
    trials_per_federation: Count | None = None
    """The requests that share a trained federation: up to 5, as far as ten federations remain."""
    calibration_trials: Annotated[int, Field(ge=40, le=MAX_REPETITIONS)] = 40
    """The requests that the attacker simulates on other records."""
    threshold: float | Literal["calibrated"] = 0.9
    """ULIA's λ, a z-score, for an unknown number of labels; or fit it on the simulated requests."""
    tolerance: Share = 0.1
    """By how much accuracy may differ from that of `retrain` before unlearning counts as failed."""
    extra_attacks: list[str] = []
    """Your own attacks, each as `file.py:name`."""

    def method_settings(self) -> MethodSettings:
        """Return the method's keys alone, so that a change to the others repeats no training."""
        return MethodSettings(**self.model_dump(include=set(MethodSettings.model_fields)))

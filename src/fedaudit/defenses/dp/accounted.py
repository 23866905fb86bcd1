"""The settings of a defence whose noise is given, or is found from a target ε."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Annotated, Self

from pydantic import Field, model_validator

from fedaudit.federation.defense import Defense, Setup
from fedaudit.federation.guarantee import Guarantee, NoGuarantee
from fedaudit.privacy.accounting import MOST_NOISE, Releases, noise_for
from fedaudit.support.errors import Fault, InputError, collect_into
from fedaudit.support.settings import Positive

# The upper limits keep the product of the two far inside the range of a 32-bit float.
MOST_MULTIPLIER = 1e6
ClipNorm = Annotated[float, Field(gt=0, le=1e12)]
NoiseMultiplier = Annotated[float, Field(ge=0, le=MOST_MULTIPLIER)]
Delta = Annotated[float, Field(gt=0, lt=1)]

DEFAULT_DELTA = 1e-5
NO_NOISE = NoGuarantee("It adds no noise, and clipping alone guarantees nothing.")


class AccountedDefense(Defense):
    clip_norm: ClipNorm = 1.0
    """C: the L2 norm to which each contribution is cut."""
    noise_multiplier: NoiseMultiplier | None = None
    """z: the standard deviation of the noise on a sum, in clip norms."""
    epsilon: Positive | None = None
    """A target for the whole run, instead of `noise_multiplier`."""
    delta: Delta = DEFAULT_DELTA
    """The δ at which ε is stated."""

    @model_validator(mode="after")
    def _one_noise_level(self) -> Self:
        if self.noise_multiplier is None and self.epsilon is None:
            raise ValueError("the amount of noise is missing. Give noise_multiplier or epsilon")
        if self.noise_multiplier is not None and self.epsilon is not None:
            raise ValueError("noise_multiplier and epsilon both set the noise. Keep one")
        return self

    def guarantees(self, setup: Setup) -> Sequence[Guarantee] | NoGuarantee:
        return self.over_runs(setup, 1)

    @abstractmethod
    def over_runs(self, setup: Setup, runs: int) -> Sequence[Guarantee] | NoGuarantee:
        """What holds when the whole training is done so many times, with fresh noise."""

    def noise(self, releases: Releases) -> float:
        """The noise multiplier for these releases. Raises `InputError` if ε is out of reach."""
        if self.epsilon is None:
            return self.noise_multiplier or 0.0
        if (found := noise_for(releases, self.epsilon, self.delta)) is None:
            raise InputError.at(
                "epsilon",
                f"ε = {self.epsilon:g} at δ = {self.delta:g} cannot be reached: it takes noise of "
                f"over {MOST_NOISE:,.0f} clip norms, which would leave nothing of the training",
                "Raise epsilon, or train for fewer rounds",
            )
        return found

    def _unreachable(self, plans: Iterable[Releases]) -> list[Fault]:
        faults: list[Fault] = []
        with collect_into(faults):
            for releases in plans:
                self.noise(releases)
        return faults


def delta_caveats(delta: float, count: int, unit: str) -> Sequence[str]:
    if delta * count < 1:
        return []
    return [
        f"δ = {delta:g} is too large for {count:,} {unit}s: it allows some to be published "
        f"whole. Set delta well under 1 / {count:,}."
    ]

"""The settings of AugMixCloak, which a spec and `Cloak.build` share."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from fedaudit.support.settings import Probability, Settings

Gate = Literal["exact", "radius", "always"]

_DEFAULT_RADIUS = 4


class CloakSettings(Settings):
    """Which queries are changed, and how much. The defaults are the paper's for Fashion-MNIST."""

    gate: Gate = "exact"
    """Change a query whose hash is listed, or within `radius` bits of a listed one, or always."""
    radius: Annotated[int, Field(ge=1, le=16)] | None = None
    """The Hamming distance of the `radius` gate: 4."""
    alpha: Probability = 0.8
    """The augmented image's share in the fusion. The prototype has the rest."""
    counts: Annotated[list[Annotated[int, Field(ge=0, le=12)]], Field(min_length=1)] = [0, 1]
    """The numbers of operations that a query may get."""
    weights: list[Probability] = [0.7, 0.3]
    """The probability of each of `counts`."""

    @property
    def reach(self) -> int | None:
        """Within how many bits of a listed hash the gate fires. None where it always does."""
        return 0 if self.gate == "exact" else self.radius

    @model_validator(mode="before")
    @classmethod
    def _radius_by_default(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("gate") == "radius":
            given = values.get("radius")
            return {**values, "radius": _DEFAULT_RADIUS if given is None else given}
        return values

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.radius is not None and self.gate != "radius":
            raise ValueError(
                f"the gate '{self.gate}' has no radius. Set gate = \"radius\", or remove radius"
            )
        if len(self.counts) != len(self.weights):
            raise ValueError(
                f"counts is {self.counts} and weights is {self.weights}. "
                "Give one weight for each count"
            )
        if not math.isclose(sum(self.weights), 1, abs_tol=1e-6):
            raise ValueError(f"weights add up to {sum(self.weights):g}. Make them add up to 1")
        return self

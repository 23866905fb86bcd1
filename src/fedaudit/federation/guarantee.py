"""A formal guarantee as plain data."""

from dataclasses import dataclass
from typing import Literal

Observer = Literal["outsider", "participant", "server"]
OBSERVERS: tuple[Observer, ...] = ("outsider", "participant", "server")
"""From the weakest to the strongest. Each can also run the attacks of those before it."""


@dataclass(frozen=True)
class Guarantee:
    """(ε, δ)-differential privacy for the whole training run."""

    epsilon: float
    delta: float
    unit: Literal["record", "group", "client"]
    relation: Literal["replace", "zero-out", "add-or-remove"]
    observers: tuple[Observer, ...]
    assumptions: tuple[str, ...] = ()


@dataclass(frozen=True)
class NoGuarantee:
    reason: str

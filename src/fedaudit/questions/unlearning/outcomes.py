"""The judged trials as one table, and each attack's success in them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from fedaudit.attacks.unlearning.ulia import standing_out
from fedaudit.attacks.unlearning.view import UnlearningAttack
from fedaudit.federation.guarantee import Observer
from fedaudit.jobs.job import Output
from fedaudit.questions.unlearning.trials import table
from fedaudit.stats.overlap import overlap, top_overlap
from fedaudit.stats.rates import bounded_mean
from fedaudit.support.arrays import Array, Floats
from fedaudit.support.estimate import Estimate


@dataclass(frozen=True)
class Attempt:
    """An attack, with the weakest observer who can run it in this federation."""

    attack: UnlearningAttack
    observer: Observer

    @property
    def column(self) -> str:
        return self.attack.column

    @property
    def title(self) -> str:
        name = self.attack.name
        return f"{name} ({self.observer})" if name == "calibrated" else name


@dataclass(frozen=True, eq=False)
class Outcomes:
    """A row for each trial whose models stayed finite."""

    columns: Mapping[str, Array]

    @classmethod
    def of(cls, name: str, outputs: Sequence[Output], fitted: Output) -> Self:
        if not (columns := table(outputs, name)):
            return cls({})
        return cls(table([fitted], name) | columns)

    def __len__(self) -> int:
        return len(self.columns.get("truth", ()))

    def __contains__(self, column: str) -> bool:
        return column in self.columns

    def __getitem__(self, column: str) -> Array:
        return self.columns[column]

    def known_count(self, column: str) -> Floats:
        """Return each trial's ASR when the attacker is told the number of labels."""
        return np.array(list(map(top_overlap, self[column], self["truth"])))

    def unknown_count(self, column: str, threshold: float) -> Floats:
        if column != "prior":
            return overlap(standing_out(self[column], threshold), self["truth"])
        odds = self["prior"][0]
        usual = max(1, round(odds.sum()))
        return np.array([top_overlap(odds, truth, usual) for truth in self["truth"]])

    @cached_property
    def prior(self) -> Floats:
        return self.known_count("prior")

    def mean(self, values: Floats, least: float = 0.0, confidence: float = 0.95) -> Estimate:
        """Estimate the mean of a value from `least` to 1, with each federation as a cluster."""
        known = np.isfinite(values)
        return bounded_mean(values[known], (least, 1.0), self["federation"][known], confidence)

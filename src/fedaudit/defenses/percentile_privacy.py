"""NVFlare's `PercentilePrivacy` filter, after Shokri and Shmatikov (2015)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Self

import numpy as np
from pydantic import Field
from torch import Tensor

from fedaudit.federation.defense import Defense, Setup
from fedaudit.federation.guarantee import Guarantee, NoGuarantee
from fedaudit.federation.layout import Layout
from fedaudit.federation.training import CountsSteps, LocalTraining
from fedaudit.support.settings import Count, Positive


class PercentilePrivacy(Defense):
    """Each client drops the smallest changes of its update, and cuts the largest."""

    name: ClassVar[str] = "percentile-privacy"

    percentile: Annotated[float, Field(ge=0, le=100)] = 10
    """Changes below this percentile of their sizes become 0."""
    gamma: Positive = 0.01
    """The most that a weight may change for each local step."""
    steps: Count | None = None
    """The `NUM_STEPS_CURRENT_ROUND` that a client reports. By default, its number of batches."""

    def guarantees(self, setup: Setup) -> Sequence[Guarantee] | NoGuarantee:
        return NoGuarantee("It adds no noise, so the changes that it lets through are exact.")

    def in_training(self, training: LocalTraining, setup: Setup) -> LocalTraining:
        module = setup.model.build(0)
        sent = sum(array.numel() for array in module.state_dict().values())
        step = _Filter(self.percentile, self.gamma, self.steps, sent)
        return replace(training, before_sending=(*training.before_sending, step))


@dataclass(frozen=True)
class _Filter(CountsSteps):
    percentile: float
    gamma: float
    steps: int | None
    sent: int
    """The size of the whole model. Its frozen weights count as changes of 0."""

    def after_steps(self, steps: int) -> Self:
        return replace(self, steps=self.steps or steps)

    def __call__(
        self, layout: Layout, start: Tensor, trained: Tensor, rng: np.random.Generator
    ) -> Tensor:
        change, most = trained - start, self.gamma * (self.steps or 1)
        sizes = np.pad(change.abs().numpy(force=True), (0, max(0, self.sent - len(change))))
        cutoff = float(np.percentile(sizes, self.percentile))
        kept = change.where(change.abs() >= cutoff, 0).clamp(-most, most)
        for slot in layout.slots:
            if not slot.shape:  # The filter passes single numbers as they are.
                kept[slot.span] = change[slot.span]
        return start + kept

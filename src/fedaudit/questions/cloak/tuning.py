"""The paper's search for the cloak's strength, which comes before an arm's games."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedaudit.defenses.augmixcloak.defense import AugMixCloak
from fedaudit.jobs.job import Job, Outputs
from fedaudit.questions.arm import Arm
from fedaudit.questions.cloak.trials import CloakTrials, Outcome, with_cloak
from fedaudit.questions.game import Judgement
from fedaudit.support.exhibits import Plot, Series

ALPHAS = (1.0, 0.9, 0.8, 0.7, 0.6, 0.5)
MEAN_COUNTS = (0.0, 0.3, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0)
"""Both lists begin with the mildest setting, which wins a tie."""
_F1_BAND = (0.35, 0.65)


class Tuner:
    def __init__(self, arm: Arm, cloak: AugMixCloak) -> None:
        self._arm, self._cloak = arm, cloak
        self._grid = [_with_strength(cloak, a, mean) for mean in MEAN_COUNTS for a in ALPHAS]
        self._trials = CloakTrials(arm, self._grid, calibrating=True)

    def jobs(self) -> Sequence[Job]:
        return self._trials.jobs()

    def settle(self, outputs: Outputs) -> tuple[Arm, Judgement]:
        """Return the arm with the chosen settings, and what a report says of the search."""
        outcomes = self._trials.outcomes(outputs)
        best = choose(outcomes, self._cloak)
        chosen, warnings = self._grid[best], []
        if not _is_in_band(outcomes[best], chosen.aim):
            warnings.append(
                "The tuner found no setting within max_accuracy_loss that brings all four F1 "
                "scores between 0.35 and 0.65, and took the nearest."
            )
        if best == 0:
            warnings.append(
                "The tuner found no setting better than changing nothing, so this arm serves "
                "every query as it is."
            )
        arm = replace(self._arm, defenses=with_cloak(self._arm.defenses, chosen))
        return arm, Judgement(warnings=warnings, exhibits=[self._plot(outcomes, best)])

    def _plot(self, outcomes: Sequence[Outcome], best: int) -> Plot:
        aim, chosen = self._cloak.aim, self._grid[best]
        distances = np.reshape([outcome.distance(aim) for outcome in outcomes], (-1, len(ALPHAS)))
        return Plot(
            id="cloak-search",
            title="The tuner's search, on calibration records",
            caption=f"It chose alpha {chosen.alpha:g}, with counts {chosen.counts} and weights "
            f"{chosen.weights}, among the settings that lose at most "
            f"{100 * chosen.max_accuracy_loss:g} points of test accuracy.",
            x_label="Mean number of operations",
            y_label="Sum of |F1 − 0.5|" if aim == "f1" else "|AUC − 0.5| of the strongest attack",
            series=[
                Series(
                    name=f"alpha {alpha:g}",
                    x=list(MEAN_COUNTS),
                    y=distances[:, column].tolist(),
                    marked=[best // len(ALPHAS)] if column == best % len(ALPHAS) else [],
                )
                for column, alpha in enumerate(ALPHAS)
            ],
        )


def choose(outcomes: Sequence[Outcome], cloak: AugMixCloak) -> int:
    """Return the index of the outcome nearest to chance.

    Outcomes that keep the accuracy come first, and then those within the band of F1 scores.
    """

    def rank(index: int) -> tuple[bool, bool, float]:
        outcome = outcomes[index]
        costs_too_much = (outcome.accuracy_loss.value or 0.0) > cloak.max_accuracy_loss
        return costs_too_much, not _is_in_band(outcome, cloak.aim), outcome.distance(cloak.aim)

    return min(range(len(outcomes)), key=rank)


def _is_in_band(outcome: Outcome, aim: str) -> bool:
    low, high = _F1_BAND
    return aim != "f1" or all(low <= (f1.value or 0.0) <= high for f1 in outcome.figures.values())


def _with_strength(cloak: AugMixCloak, alpha: float, mean_count: float) -> AugMixCloak:
    more = max(1, math.ceil(mean_count))
    weights = [round(more - mean_count, 6), round(mean_count - more + 1, 6)]
    return cloak.model_copy(update={"alpha": alpha, "counts": [more - 1, more], "weights": weights})

"""Whether the membership game has enough candidates, and how narrow its intervals can be."""

from collections.abc import Iterator

import numpy as np

from fedaudit.data.naming import plural
from fedaudit.questions.arm import Arm
from fedaudit.questions.membership.settings import FEWEST_UNITS, MembershipSettings
from fedaudit.sources.federations import Federations
from fedaudit.stats.ranking import Ranking
from fedaudit.support.errors import InputError


class CandidateSample:
    """The game's candidates. Making one raises `InputError` if there are too few to judge."""

    def __init__(self, arm: Arm, settings: MembershipSettings, federations: Federations) -> None:
        self._arm, candidates = arm, federations.candidate_set
        self.unit = "record" if arm.dataset.groups is None else "group"
        self.size = candidates.unit_count
        if arm.real_run is None:
            self._require_coins(settings)
        else:
            members, units = federations.targets[0].mask, candidates.units
            fewest = min(len(np.unique(units[side])) for side in (members, ~members))
            if fewest < arm.source.min_cell:
                cause = "it leaves fewer members or non-members than site.min_cell"
                raise InputError.at("membership.candidates", cause, "Raise it, or remove it")
        counts = np.bincount(np.unique([candidates.holders, candidates.units], axis=1)[0])
        self._smallest_client = int(counts[counts > 0].min())

    def precision(self) -> str:
        """Say how well an AUC near chance will be known."""
        return (
            f"An AUC near 0.5 will be known to ±{_margin(self.size):.3f} overall, "
            f"and to ±{_margin(self._smallest_client):.3f} for the smallest client."
        )

    def shortfalls(self) -> Iterator[str]:
        """Name each limit that so few candidates cannot be shown to meet."""
        limits, units = self._arm.limits("membership"), f"{self.unit}s"
        if 0.5 + _margin(self._smallest_client) > limits.get("auc", 1):
            yield (
                f"The smallest client has too few {units} among the candidates for its AUC to be "
                f"shown within {limits['auc']:g}, so membership cannot pass without a proof."
            )
        highest = _at_chance(self.size).tpr_at(0.01).high
        if (1 if highest is None else highest) > limits.get("tpr_at_1pct_fpr", 1):
            yield (
                f"{self.size:,} {units} are too few for the TPR at 1% FPR to be shown within "
                f"{limits['tpr_at_1pct_fpr']:g}, so membership is unlikely to pass without a proof."
            )

    def _require_coins(self, settings: MembershipSettings) -> None:
        held = sum(self._arm.recipe.client_sizes)
        if settings.candidates is not None and settings.candidates > held:
            raise InputError.at(
                "membership.candidates",
                f"it is {settings.candidates:,}, and the clients hold {plural(held, 'record')}",
                "Lower it or remove it, or give the clients more records",
            )
        if self.size < FEWEST_UNITS:
            raise InputError.at(
                "membership.candidates",
                f"{plural(self.size, self.unit)} are too few to toss coins for",
                f"Use at least {FEWEST_UNITS}: raise it, give the clients more, or audit more data",
            )


def _at_chance(units: int) -> Ranking:
    scores = np.arange(max(units, 2))
    return Ranking(scores, scores % 2 == 0)


def _margin(units: int) -> float:
    auc = _at_chance(units).auc()
    return ((auc.high or 1.0) - (auc.low or 0.0)) / 2

"""What a membership plan can show, before anything trains."""

import numpy as np

from fedaudit.data.naming import plural
from fedaudit.questions.arm import Arm
from fedaudit.questions.membership.federations import Federations
from fedaudit.stats.ranking import Ranking

_FULL_CALIBRATION = 8


def summary(arm: Arm, federations: Federations) -> list[str]:
    candidate_set = federations.candidate_set
    unit = "record" if arm.dataset.groups is None else "group"
    overall, smallest = candidate_set.unit_count, _smallest_client(federations)
    return [
        f"Membership: {plural(overall, unit)} tossed in or out, "
        f"{plural(len(federations.watches), 'attack')}, "
        f"{plural(federations.reference_count, 'reference federation')}. "
        f"An AUC near 0.5 will be known to ±{_margin(overall):.3f} overall, "
        f"and to ±{_margin(smallest):.3f} for the smallest client."
    ]


def plan_warnings(arm: Arm, federations: Federations) -> list[str]:
    warnings = []
    if federations.reference_count < _FULL_CALIBRATION:
        warnings.append(
            f"With {plural(federations.reference_count, 'reference federation')}, the calibrated "
            "membership attacks are weaker than a patient attacker's, and understate the leak."
        )
    limits = arm.spec.policy.limits("membership") if arm.spec.policy else {}
    unit = "records" if arm.dataset.groups is None else "groups"
    smallest, overall = _smallest_client(federations), federations.candidate_set.unit_count
    if 0.5 + _margin(smallest) > limits.get("auc", 1):
        warnings.append(
            f"The smallest client has too few {unit} among the candidates ({smallest:,}) for its "
            f"AUC to be shown within {limits['auc']:g}, so membership cannot pass."
        )
    highest = _at_chance(overall).tpr_at(0.01).high
    if (1 if highest is None else highest) > limits.get("tpr_at_1pct_fpr", 1):
        warnings.append(
            f"{overall:,} {unit} are too few for the TPR at 1% FPR to be shown within "
            f"{limits['tpr_at_1pct_fpr']:g}, so membership is unlikely to pass."
        )
    return warnings


def _smallest_client(federations: Federations) -> int:
    candidate_set = federations.candidate_set
    counts = np.bincount(
        candidate_set.holders[np.unique(candidate_set.units, return_index=True)[1]]
    )
    return int(counts[counts > 0].min())


def _at_chance(units: int) -> Ranking:
    scores = np.arange(max(units, 2))
    return Ranking(scores, scores % 2 == 0)


def _margin(units: int) -> float:
    auc = _at_chance(units).auc()
    return ((auc.high or 1.0) - (auc.low or 0.0)) / 2

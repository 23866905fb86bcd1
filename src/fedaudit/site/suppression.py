"""Cutting a site's findings down to aggregate figures that it can read, and then send."""

import math
from collections.abc import Mapping

from fedaudit.questions.results import ArmResult, Finding, Part, UtilityFigure
from fedaudit.support.estimate import Estimate

_SCALE = 1000
_WITHHELD = ("f1", "f1_unaware")
"""Figures that stay at the site, as their threshold comes from references on another scale."""
_SHARES = ("right_for_members", "right_for_non_members", "imputation")
"""Near 0 or 1, each counts the few people who have a rare value."""


def for_sending(arm: ArmResult, min_cell: int, *, hides_chance: bool = False) -> ArmResult:
    """Round the figures, drop the curves, and keep the classes of each observer's best attack.

    A curve's steps are single records. Classes that are too small are gone already.

    Args:
        arm: The site's whole result.
        min_cell: The fewest people that a figure may count.
        hides_chance: Whether what guessing reaches would count a few records.
    """
    by_strength = sorted(arm.findings, key=_strength)
    strongest = {finding.observer: finding for finding in by_strength}
    findings = [
        finding.model_copy(
            update={
                "metrics": _rounded(_counting_many(finding, min_cell)),
                "groups": finding.groups and _without_counts(finding.groups),
                "classes": list(map(_without_counts, finding.classes))
                if strongest[finding.observer] is finding
                else [],
                "clients": [],
                "roc": None,
                "details": {},
            }
        )
        for finding in arm.findings
    ]

    def chance(value: float | None) -> float | None:
        return None if value is None or hides_chance else round(value * _SCALE) / _SCALE

    def rounded(figure: UtilityFigure) -> UtilityFigure:
        near = _outward(figure.estimate)
        ends = {"value": near.value, "low": near.low, "high": near.high}
        return figure.model_copy(update={**ends, "chance": chance(figure.chance)})

    return arm.model_copy(
        update={
            "findings": findings,
            "utility": arm.utility and rounded(arm.utility),
            "other_utilities": list(map(rounded, arm.other_utilities)),
            "accuracy": arm.accuracy and _outward(arm.accuracy),
            "guessing_accuracy": chance(arm.guessing_accuracy),
        }
    )


def _counting_many(finding: Finding, min_cell: int) -> dict[str, Estimate]:
    people = min(finding.members or 0, finding.non_members or 0)

    def counts_few(share: float | None) -> bool:
        return share is not None and min(share, 1 - share) * people < min_cell

    return {
        name: figure
        for name, figure in finding.metrics.items()
        if not (name in _SHARES and counts_few(figure.value))
    }


def _without_counts(part: Part) -> Part:
    """Drop a part's counts, which taken from the total would give a suppressed part's."""
    resolved = {name: figure for name, figure in part.metrics.items() if figure.value is not None}
    return Part(name=part.name, metrics=_rounded(resolved))


def _strength(finding: Finding) -> float:
    auc = finding.metrics.get("auc")
    return -1.0 if auc is None or auc.value is None else abs(auc.value - 0.5)


def _rounded(metrics: Mapping[str, Estimate]) -> dict[str, Estimate]:
    return {name: _outward(metrics[name]) for name in metrics if name not in _WITHHELD}


def _outward(estimate: Estimate) -> Estimate:
    """Round to three decimals, with an interval that only widens."""
    value, low, high = estimate.value, estimate.low, estimate.high
    if value is None or low is None or high is None:
        return estimate
    return Estimate(
        round(value * _SCALE) / _SCALE,
        math.floor(low * _SCALE) / _SCALE,
        math.ceil(high * _SCALE) / _SCALE,
    )

"""Cutting a site's findings down to aggregate figures that it can read, and then send."""

import math
from collections.abc import Mapping

from fedaudit.questions.results import ArmResult, Finding, Part, UtilityFigure
from fedaudit.support.estimate import Estimate

_SCALE = 1000
_WITHHELD = ("f1", "f1_unaware")
"""Figures that stay at the site, as their threshold comes from references on another scale."""


def for_sending(arm: ArmResult, *, hides_chance: bool = False) -> ArmResult:
    """Round the figures, drop the curves, and keep the classes of each observer's best attack.

    A curve's steps are single records. Classes that are too small are gone already.

    Args:
        arm: The site's whole result.
        hides_chance: Whether what guessing reaches would count a few records.
    """
    by_strength = sorted(arm.findings, key=_strength)
    strongest = {finding.observer: finding for finding in by_strength}
    findings = [
        finding.model_copy(
            update={
                "metrics": _rounded(finding.metrics),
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

"""Whether an observer can tell which site holds a record, which may itself be the secret."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fedaudit.jobs.job import Outputs
from fedaudit.questions.gains import Guesses, gathered
from fedaudit.questions.game import Judgement, gated_metrics
from fedaudit.questions.membership.findings import Truth
from fedaudit.questions.membership.question import SITE_GAIN
from fedaudit.sources.federations import Federations


def with_site_gain(
    judgement: Judgement,
    federations: Federations,
    outputs: Outputs,
    truth: Truth,
    limits: Mapping[str, float],
) -> Judgement:
    """Return the judgement of `unmixing` with `site_gain` added, if an observer can compare sites.

    Naming a member's site is a test of membership, so the AUC bounds the gain. A wide interval
    thus holds back no pass, unless `limits` are stricter on the gain than on the AUC.
    """
    (finding,), placed = judgement.findings, federations.placed_for("site")
    if finding.skipped or not placed:
        return judgement
    watched = [outputs[target] for target in federations.targets]
    sites = gathered(placed[0], watched, "site", truth.holders, 1)[..., 0]
    guesses = Guesses(
        sites == truth.holders, truth.mask, truth.judged & ~np.isnan(sites), truth.units
    )
    if (gain := guesses.gain()).value is None:
        return judgement
    details = {
        "site_right_for_members": guesses.share(truth.mask).value or 0.0,
        "site_right_for_non_members": guesses.share(~truth.mask).value or 0.0,
    }
    update = {
        "metrics": finding.metrics | {"site_gain": gain},
        "details": finding.details | details,
    }
    finding = finding.model_copy(update=update)
    (figure,) = gated_metrics(finding, {"site_gain": guesses.gain}, guesses.count(guesses.judged))
    figure = replace(figure, only_fails=SITE_GAIN.is_limited_by_others(limits))
    return replace(judgement, findings=[finding], gated=[*judgement.gated, figure])

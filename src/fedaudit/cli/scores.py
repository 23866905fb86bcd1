"""`fedaudit scores`: the standard figures for scores that were made elsewhere."""

import json
from dataclasses import asdict
from pathlib import Path

from fedaudit.cli.output import console, say
from fedaudit.data.score_file import read_scores
from fedaudit.stats.metrics import ScoreMetrics
from fedaudit.stats.ranking import Ranking
from fedaudit.support.estimate import Estimate


def show_scores(file: Path, as_json: bool) -> None:
    table = read_scores(file)
    ranking = Ranking(table.scores, table.members, table.groups)
    metrics = ScoreMetrics.of(ranking)
    for warning in table.warnings:
        say(console(stderr=True), f"warning: {warning}")
    if as_json:
        figures = {name: asdict(estimate) for name, estimate in metrics.by_id().items()}
        print(json.dumps(figures, indent=2, allow_nan=False))
        return
    unit = "records" if table.groups is None else "groups"
    lines = [
        f"{ranking.member_units:,} {unit} in and {ranking.non_member_units:,} out; 95% intervals.",
        f"AUC              {_figure(metrics.auc, unit)}",
        f"TPR at 1% FPR    {_figure(metrics.tpr_at_1pct_fpr, unit)}",
        f"TPR at 0.1% FPR  {_figure(metrics.tpr_at_0_1pct_fpr, unit)}",
        _reading(metrics, ScoreMetrics.of(Ranking(-table.scores, table.members, table.groups))),
    ]
    for line in lines:
        say(console(), line)


def _figure(estimate: Estimate, unit: str) -> str:
    if estimate.value is None:
        return f"not resolved: it takes {estimate.needs:,} {unit} that are out"
    return f"{estimate.value:.3f}  ({estimate.low:.3f} to {estimate.high:.3f})"


def _reading(metrics: ScoreMetrics, negated: ScoreMetrics) -> str:
    if (metrics.auc.high or 0.0) < 0.5:
        return (
            "Members score lower than non-members: a leak, with the sign turned. "
            "Negate the scores to get its true positive rates."
        )
    if (metrics.auc.low or 0.0) > 0.5:
        return "Members score higher than non-members: a leak."
    if _stand_out(metrics):
        return "The AUC is near chance, but some members stand out at the top: a leak."
    if _stand_out(negated):
        return (
            "The AUC is near chance, but some members stand out at the bottom: a leak. "
            "Negate the scores to get its true positive rates."
        )
    return "These scores show no leak that this sample can resolve. Other attacks may."


def _stand_out(metrics: ScoreMetrics) -> bool:
    rates = ((metrics.tpr_at_1pct_fpr, 0.01), (metrics.tpr_at_0_1pct_fpr, 0.001))
    return any((rate.low or 0.0) > chance for rate, chance in rates)

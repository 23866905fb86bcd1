"""The job that fits the attacks on simulated requests, and scores the judged ones with them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fedaudit.attacks.unlearning import calibrated
from fedaudit.attacks.unlearning.membership import COLUMNS, fit_membership
from fedaudit.attacks.unlearning.ulia import PAPER_THRESHOLD, standing_out
from fedaudit.jobs.job import Effort, Job, Output
from fedaudit.questions.unlearning.trials import CANDIDATES, UnlearningTrials, table
from fedaudit.stats.overlap import overlap
from fedaudit.stats.ranking import Ranking
from fedaudit.support.arrays import Array, Bools, Floats

_THRESHOLDS = np.arange(-30, 51) / 10
_MEMBERS = np.arange(2 * CANDIDATES) < CANDIDATES

Columns = Mapping[str, Array]


@dataclass(frozen=True, eq=False)
class Calibration(Job):
    """Adds columns to the tables `trial` and `control`, and gives each attack's best `threshold`.

    Whatever it fits, it fits on the simulated trials alone. Without any, its output is empty.
    """

    judged: Sequence[UnlearningTrials]
    simulated: Sequence[UnlearningTrials]
    odds: Floats

    def needs(self) -> Sequence[Job]:
        return [*self.judged, *self.simulated]

    def effort(self) -> Effort:
        return Effort(self.judged[0].recipe, seconds=0.3)

    def run(self, inputs: Sequence[Output], device: str) -> Output:
        simulated = table(inputs[len(self.judged) :], "trial")
        if not simulated:
            return {}
        judged = {name: table(inputs[: len(self.judged)], name) for name in ("trial", "control")}
        output: dict[str, Array] = {}
        for observer in ("server", "participant"):
            column, signals = f"calibrated-{observer}", f"{observer}-signals"
            score = calibrated.fit(simulated[signals], simulated["truth"], self.odds)
            simulated[column] = score(simulated[signals])
            output |= {f"{n}/{column}": score(rows[signals]) for n, rows in judged.items() if rows}
        for column, scores in simulated.items():
            if scores.shape == simulated["truth"].shape and column != "truth":
                output[f"threshold/{column}"] = np.array(
                    [best_threshold(scores, simulated["truth"])]
                )
        if judged["trial"]:
            output |= _membership_aucs(simulated["membership"], judged["trial"]["membership"])
        return output


def best_threshold(scores: Floats, truth: Bools) -> float:
    """The λ with the highest ASR on these trials: the middle one, if several are as good."""
    if not scores.any():
        return PAPER_THRESHOLD
    rates = np.array([overlap(standing_out(scores, t), truth).mean() for t in _THRESHOLDS])
    best = _THRESHOLDS[rates >= rates.max() - 1e-12]
    return float(best[len(best) // 2])


def _membership_aucs(simulated: Floats, judged: Floats) -> Columns:
    """Each trial's own AUC, since scores differ more between labels than between members."""
    usable = simulated[np.isfinite(simulated).all(axis=(1, 2))]
    if not len(usable):
        return {}
    columns = {}
    for attack in COLUMNS:
        score = fit_membership(attack, np.concatenate(usable), np.tile(_MEMBERS, len(usable)))
        columns[f"trial/auc-{attack}"] = np.array(
            [
                Ranking(score(trial), _MEMBERS).auc().value if np.isfinite(trial).all() else np.nan
                for trial in judged
            ]
        )
    return columns

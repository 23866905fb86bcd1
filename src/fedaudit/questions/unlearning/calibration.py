"""The job that fits the attacks on simulated requests, and scores the judged ones with them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fedaudit.attacks.attack import Evidence, scores_of
from fedaudit.attacks.unlearning.membership import COLUMNS, fit_membership
from fedaudit.attacks.unlearning.ulia import PAPER_THRESHOLD, standing_out
from fedaudit.attacks.unlearning.view import UnlearningAttack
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
    """Adds each attack's scores to the tables `trial` and `control`, and its best `threshold`.

    Whatever it fits, it fits on the simulated trials alone. Without any, it fits nothing.
    """

    judged: Sequence[UnlearningTrials]
    simulated: Sequence[UnlearningTrials]
    odds: Floats

    def needs(self) -> Sequence[Job]:
        return [*self.judged, *self.simulated]

    def effort(self) -> Effort:
        return Effort(self.judged[0].recipe, seconds=0.3)

    def run(self, inputs: Sequence[Output], device: str) -> Output:
        first = len(self.judged)
        tables = {name: table(inputs[:first], name) for name in ("trial", "control")}
        tables["simulated"] = simulated = table(inputs[first:], "trial")
        output: dict[str, Array] = {}
        for attack in self.judged[0].attacks:
            if attack.min_references > len(simulated.get("truth", ())):
                continue
            scores = self._scores(attack, {name: rows for name, rows in tables.items() if rows})
            if simulated:
                best = best_threshold(scores.pop("simulated"), simulated["truth"])
                output[f"threshold/{attack.column}"] = np.array([best])
            output |= {f"{name}/{attack.column}": rows for name, rows in scores.items()}
        if simulated and tables["trial"]:
            output |= _membership_aucs(simulated["membership"], tables["trial"]["membership"])
        return output

    def _scores(self, attack: UnlearningAttack, tables: Mapping[str, Columns]) -> dict[str, Floats]:
        """Score all the tables at once, so that the attack is fitted only once."""
        if not tables:
            return {}
        prefix, classes = f"{attack.column}/", len(self.odds)
        names = [name for name in next(iter(tables.values())) if name.startswith(prefix)]
        targets = {
            name.removeprefix(prefix): np.concatenate([rows[name] for rows in tables.values()])
            for name in names
        }
        ends = np.cumsum([len(rows["truth"]) for rows in tables.values()])
        mask = tables.get("simulated", {}).get("truth", np.zeros((0, classes), dtype=np.bool_))
        references = {name: rows[ends[-1] - len(mask) :] for name, rows in targets.items()}
        evidence = Evidence(targets, references, mask, np.arange(classes), self.odds)
        scores = scores_of(attack, evidence, int(ends[-1]))
        return dict(zip(tables, np.split(scores, ends[:-1]), strict=True))


def best_threshold(scores: Floats, truth: Bools) -> float:
    """Return the λ with the highest ASR on these trials, or the middle one of several."""
    if not scores.any():
        return PAPER_THRESHOLD
    rates = np.array([overlap(standing_out(scores, t), truth).mean() for t in _THRESHOLDS])
    best = _THRESHOLDS[rates >= rates.max() - 1e-12]
    return float(best[len(best) // 2])


def _membership_aucs(simulated: Floats, judged: Floats) -> Columns:
    """Return each trial's own AUC, as scores differ more between labels than between members."""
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

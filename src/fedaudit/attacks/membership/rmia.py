"""The robust membership inference attack (Zarifzadeh et al. 2024)."""

import numpy as np

from fedaudit.attacks.attack import Evidence, QueryAttack, Signals
from fedaudit.attacks.membership.probabilities import log_probability
from fedaudit.attacks.views import QueryView
from fedaudit.support.arrays import Floats


class Rmia(QueryAttack):
    """Scores a record by the share of the population that gains less over the references."""

    name = "rmia"
    min_references = 1

    def observe(self, view: QueryView) -> Signals:
        return {
            "candidates": view.signal[:, 0],
            "population": view.measure(view.model.task.signal, view.population)[:, 0],
        }

    def score(self, evidence: Evidence) -> Floats:
        own, others = _log_ratios(evidence, "candidates"), _log_ratios(evidence, "population")
        beaten = [np.searchsorted(np.sort(row), x) for x, row in zip(own, others, strict=True)]
        # Many records beat the whole population. Left tied, they would hide the lowest FPRs.
        rise = evidence.targets["candidates"] - evidence.references["candidates"].mean(axis=0)
        scores: Floats = (np.array(beaten) + np.arctan(rise) / np.pi) / others.shape[1]
        return scores


def _log_ratios(evidence: Evidence, records: str) -> Floats:
    references = log_probability(evidence.references[records])
    mean = np.logaddexp.reduce(references, axis=0) - np.log(len(references))
    ratios: Floats = log_probability(evidence.targets[records]) - mean
    return ratios

"""Survival by Cox's partial likelihood. The labels are a time, and whether the event was seen."""

import numpy as np
import torch

import fedaudit


def concordance(outcomes):
    """Of the pairs whose order is known, the share in which the higher risk has the event first."""
    risk, time, event = outcomes.T
    is_known = (time[:, None] < time) & (event[:, None] == 1)
    is_right = (np.sign(risk[:, None] - risk) + 1) / 2
    return is_right[is_known].mean() if is_known.any() else np.nan


class Cox(fedaudit.Task):
    name = "cox"
    reads = "numbers"
    num_outputs = 1
    utilities = {"c-index": fedaudit.Utility("C-index", concordance, chance=0.5)}

    def loss(self, outputs, targets):
        """It belongs to a batch, since each event is set against all who are still at risk."""
        risk, (time, event) = outputs[:, 0], targets.T
        at_risk = risk.expand(len(risk), -1).masked_fill(time < time[:, None], -torch.inf)
        return ((at_risk.logsumexp(dim=1) - risk) * event).sum() / event.sum().clamp(min=1)

    def signal(self, outputs, targets):
        """Training raises the risk of most events, and lowers that of the censored."""
        return outputs[:, 0] * (2 * targets[:, 1] - 1)

    def random_targets(self, targets, rng):
        """Early events and long survivors, which only memorising can tell apart."""
        is_early = rng.random(len(targets)) < 0.5
        return np.column_stack([np.where(is_early, 1, 1000), is_early]).astype(np.float32)

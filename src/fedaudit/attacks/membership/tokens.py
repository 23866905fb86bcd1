"""Attacks on a language model that read single tokens, beside those of the starting model."""

import numpy as np
import torch
from torch import Tensor

from fedaudit.attacks.attack import Evidence, QueryAttack, Signals
from fedaudit.attacks.views import QueryView
from fedaudit.federation.network import Network
from fedaudit.support.arrays import Floats
from fedaudit.tasks.task import Task

_LOWEST_SHARE = 0.2


class TokenAttack(QueryAttack):
    """An attack on single tokens, whose reference is the public starting model."""

    def suits(self, task: Task) -> bool:
        return task.reads == "tokens"

    @property
    def signal_set(self) -> str:
        return "tokens"

    def observe(self, view: QueryView) -> Signals:
        """Return signals with a column for each token, and NaN where there is none."""
        logs, surprises, is_top = np.hsplit(view.measure(_by_token, view.candidates), 3)
        start = Network(view.model, 0, view.device)
        before = np.hsplit(start.measure(_by_token, start.initial, view.candidates), 3)[0]
        return {"shifts": logs - before, "standardised": surprises, "is_top": is_top}


class StartRatio(TokenAttack):
    """The mean of the tokens' log probabilities, less those under the starting model."""

    name = "start-ratio"

    def score(self, evidence: Evidence) -> Floats:
        return _mean(evidence.targets["shifts"])


class MinK(TokenAttack):
    """Min-K%++ (Zhang et al. 2025): the fifth of the tokens that are least expected."""

    name = "min-k"

    def score(self, evidence: Evidence) -> Floats:
        values = np.sort(evidence.targets["standardised"], axis=-1)
        counts = np.ceil(_LOWEST_SHARE * (~np.isnan(values)).sum(axis=-1, keepdims=True))
        return _mean(np.where(np.arange(values.shape[-1]) < counts, values, np.nan))


class ErrorZone(TokenAttack):
    """EZ-MIA: of the mispredicted tokens, how much rose against how much fell since the start."""

    name = "ez-mia"

    def score(self, evidence: Evidence) -> Floats:
        shifts = np.where(evidence.targets["is_top"] == 0, evidence.targets["shifts"], 0)
        up, down = (np.maximum(sign * shifts, 0).sum(axis=-1) + 1e-6 for sign in (1, -1))
        # A text with no mistake at all is as member-like as any can be.
        has_no_error = ~(evidence.targets["is_top"] == 0).any(axis=-1)
        is_text = (evidence.targets["is_top"] == 1).any(axis=-1)
        return np.asarray(np.where(has_no_error & is_text, 30.0, np.log(up / down)))


def _by_token(outputs: Tensor, targets: Tensor) -> Tensor:
    """Return each true token's log probability, the same standardised, and if it is the top."""
    logs, true = outputs.log_softmax(dim=-1), targets.clamp(min=0)[..., None]
    own, weighted = logs.gather(-1, true)[..., 0], logs.exp().mul_(logs)
    mean = weighted.sum(dim=-1)
    spread = (weighted.mul_(logs).sum(dim=-1) - mean**2).clamp(min=1e-12).sqrt()
    columns = own, (own - mean) / spread, (own >= logs.amax(dim=-1)).float()
    return torch.cat([column.masked_fill(targets < 0, torch.nan) for column in columns], dim=1)


def _mean(values: Floats) -> Floats:
    return np.asarray(np.nansum(values, axis=-1) / np.maximum((~np.isnan(values)).sum(axis=-1), 1))

"""Probabilities in log space, where 1 − 10⁻²⁰ is still not 1. Classes lie along the last axis."""

import numpy as np

from fedaudit.support.arrays import Floats

_NEVER = -1e30
"""Stands for the logarithm of 0, which a defence may answer."""


def log_probabilities(logits: Floats) -> Floats:
    logits = np.maximum(logits, _NEVER)
    top = logits.argmax(axis=-1, keepdims=True)
    shifted = logits - np.take_along_axis(logits, top, axis=-1)
    rest = np.exp(shifted)
    np.put_along_axis(rest, top, 0.0, axis=-1)
    result: Floats = shifted - np.log1p(rest.sum(axis=-1, keepdims=True))
    return result


def log_probability(odds: Floats) -> Floats:
    """Return ln p, given ln(p / (1 − p))."""
    return -np.logaddexp(0.0, -odds)


def entropy(logits: Floats) -> Floats:
    logs = log_probabilities(logits)
    result: Floats = -(np.exp(logs) * logs).sum(axis=-1)
    return result

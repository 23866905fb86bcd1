"""What the questions' controls share. A sound game finds nothing in a decoy, and finds a plant."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from fedaudit.data.dataset import Dataset
from fedaudit.federation.guarantee import Observer
from fedaudit.models.factory import ModelFactory
from fedaudit.models.settings import ModelSettings, Normalization
from fedaudit.questions.results import Control
from fedaudit.stats.ranking import Ranking
from fedaudit.support.arrays import Ints
from fedaudit.support.estimate import corrected

_FALSE_ALARM = 0.01
"""How often the negative control of a sound audit fails by chance."""


def negative_control(
    question: str, decoys: Sequence[tuple[str, Ranking | None]], feat: str
) -> Control:
    """From each attack's ranking where there is nothing to find. `feat` is what none may do."""
    confidence = corrected(1 - _FALSE_ALARM, len(decoys))
    aucs = [(attack, ranking.auc(confidence)) for attack, ranking in decoys if ranking]
    alarms = [
        f"{attack} (AUC {auc.value:.2f})"
        for attack, auc in aucs
        if auc.low is not None and auc.high is not None and not auc.low <= 0.5 <= auc.high
    ]
    who = ", ".join(alarms) or f"None of {len({attack for attack, _ in aucs})} attacks"
    detail = f"{who} {feat}." if aucs else "No attack finished where there was nothing to find."
    return Control(
        question=question, kind="negative", held=bool(aucs) and not alarms, detail=detail
    )


def positive_control(question: str, found: Mapping[Observer, bool], plant: str) -> Control:
    """From whether each observer found what was planted.

    A plant is never put into the user's own federation, since one that hides it is no fault.
    """
    missed = [observer for observer, has_found in found.items() if not has_found]
    outcome = f"The {' and the '.join(missed)} missed" if missed else "Every observer found"
    held = bool(found) and not missed
    return Control(question=question, kind="positive", held=held, detail=f"{outcome} {plant}.")


def memorising_model(dataset: Dataset, rows: Ints) -> ModelFactory:
    """A small network that can learn any labels for these records."""
    inputs = dataset.inputs(rows)
    axes = (0, *range(2, inputs.ndim))
    spread = inputs.std(axis=axes, dtype=np.float64)
    scale = Normalization(
        mean=inputs.mean(axis=axes, dtype=np.float64).tolist(),
        std=np.where(spread > 0, spread, 1.0).tolist(),
    )
    # Few features need more width to tell records apart, and many cannot afford it.
    hidden = [128, 128] if inputs[0].size < 256 else [32]
    settings = ModelSettings(hidden=hidden, normalize=scale)
    return ModelFactory.create(settings, Path(), dataset.input_shape, dataset.num_classes)

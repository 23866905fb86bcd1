"""Tests of the game itself: it must gain nothing from a decoy, and must read a planted column."""

from collections.abc import Sequence

import numpy as np

from fedaudit.data.dataset import Dataset
from fedaudit.data.store import digest_of
from fedaudit.data.versions import HiddenColumn
from fedaudit.federation.guarantee import Observer
from fedaudit.federation.settings import FederationSettings, TopologyName
from fedaudit.jobs.job import Job, Outputs
from fedaudit.questions.attribute.columns import AskedColumn
from fedaudit.questions.attribute.guessing import Attempt, Guessing
from fedaudit.questions.controls import memorising_model, positive_control
from fedaudit.questions.results import Control
from fedaudit.sources.candidates import CandidateSet
from fedaudit.sources.federations import Federations
from fedaudit.sources.recipe import Recipe
from fedaudit.support.estimate import corrected
from fedaudit.support.seeding import derive_seed, stream

_FALSE_ALARM = 0.01
_CLIENTS, _VALUES, _COLUMNS, _RECORDS = 3, 6, 24, 360
_CLASSES = tuple("abcdefgh")


def decoy_control(attempts: Sequence[Attempt]) -> Control | None:
    """Return whether no attack gained from a federation of other members, if there was one."""
    decoys = [(attempt.name, attempt.on_decoy) for attempt in attempts if attempt.on_decoy]
    if not decoys:
        return None
    gains = [(name, own.gain(corrected(1 - _FALSE_ALARM, len(decoys)))) for name, own in decoys]
    alarms = [
        f"{name} (gain {gain.value:.2f})"
        for name, gain in gains
        if gain.low is not None and gain.high is not None and not gain.low <= 0 <= gain.high
    ]
    who = ", ".join(alarms) or f"None of {len(dict(decoys))} attacks"
    detail = f"{who} gained anything from a federation that was trained on other candidates."
    return Control(question="attribute", kind="negative", held=not alarms, detail=detail)


class PositiveControl:
    """A small undefended network memorises made-up records that have one random category."""

    def __init__(self, topology: TopologyName, seed: int) -> None:
        rng, rows = stream(seed, "attribute control"), np.arange(_RECORDS)
        truth = rng.integers(_VALUES, size=_RECORDS)
        # The category is spread over many inputs, so that the model leans on it.
        values = rng.standard_normal((_VALUES, _COLUMNS), np.float32)
        others = rng.standard_normal((_RECORDS, _COLUMNS), np.float32)
        features, labels = (
            np.hstack([values[truth], others]),
            rng.integers(len(_CLASSES), size=_RECORDS),
        )
        dataset = Dataset(
            features, labels, _CLASSES, rows, rows[:0], fingerprint=digest_of(features, labels)
        )
        asked = AskedColumn.of(
            "planted", HiddenColumn(dataset, truth, _VALUES, (slice(_COLUMNS), values))
        )
        training = FederationSettings(
            clients=_CLIENTS, topology=topology, rounds=3, local_epochs=12, learning_rate=0.003
        )
        recipe = Recipe(
            dataset, memorising_model(dataset, rows), training, (_RECORDS // _CLIENTS,) * _CLIENTS
        )
        drawn = CandidateSet(rows, labels, rows % _CLIENTS, rows, (rows[:0],) * _CLIENTS)
        attacks = tuple(own for own in asked.attacks if own.suits_training(recipe.training))
        own = Federations(recipe, drawn, derive_seed(seed, "attribute control"), 1, 2, attacks)
        self._guessing = Guessing(asked, own, own)

    def jobs(self) -> list[Job]:
        return self._guessing.jobs()

    def judge(self, outputs: Outputs) -> Control:
        best: dict[Observer, tuple[float, float]] = {}
        for attempt in self._guessing.attempts(outputs):
            gain = attempt.guesses.gain() if attempt.guesses else None
            found = (gain.low or 0.0, gain.value or 0.0) if gain else (0.0, 0.0)
            observer = attempt.assignment.observer
            best[observer] = max(found, best.get(observer, found))
        figures = ", ".join(f"{observer} {value:.2f}" for observer, (_, value) in best.items())
        return positive_control(
            "attribute",
            {observer: low > 0 for observer, (low, _) in best.items()},
            f"a random column of {_RECORDS} made-up records, planted in a small undefended "
            f"federation (best gain: {figures})",
        )

"""The tables and the plot of the paper's own experiment, from the figures of protocol.py."""

import json
from collections.abc import Iterator
from statistics import mean
from typing import Any

import numpy as np

from fedaudit.stats.rates import bounded_mean, proportion
from fedaudit.stats.rates import mean as mean_of
from fedaudit.support.errors import InputError
from fedaudit.support.estimate import Estimate
from fedaudit.support.exhibits import Series
from papers.figures import plot
from papers.markdown import Cell, Makers, interval, percent, table
from papers.metric_privacy.protocol import (
    AGGREGATORS,
    DISTANCES,
    FIGURES,
    LAST_ROUNDS,
    MECHANISMS,
    STEERING,
)

MEASURES = {"f1": "F1", "precision": "Precision", "auc": "AUC", "at_clients": "At the clients"}
PUBLISHED = {
    "fedavg": (0.909, 0.884, 0.894),
    "fedavgm": (0.884, 0.762, 0.823),
    "fedmedian": (0.932, 0.875, 0.895),
    "fedprox": (0.909, 0.877, 0.903),
    "fedopt": (0.950, 0.918, 0.930),
    "fedyogi": (0.933, 0.908, 0.917),
    "unequal": (0.919, 0.867, 0.925),
}
"""The paper's accuracies, for each of `MECHANISMS`."""


def _figures(run: str) -> dict[str, Any]:
    if not (path := FIGURES / f"{run}.json").exists():
        remedy = f"Run: python -m papers.metric_privacy.protocol {run}"
        raise InputError.at(run, "it has no figures", remedy)
    return json.loads(path.read_text(encoding="utf-8"))


def _over_rounds(run: str, key: str) -> list[Any]:
    return [each[key] for each in _figures(run)["rounds"]]


def _settled(run: str) -> np.ndarray:
    """Return the share of the last rounds in which each test slice was classified rightly."""
    return np.mean(_over_rounds(run, "right")[-LAST_ROUNDS:], axis=0)


def _accuracy(run: str) -> Estimate:
    return bounded_mean(_settled(run), (0, 1))


def _aggregators() -> Iterator[list[Cell]]:
    gains = []
    for rule in AGGREGATORS:
        _, plain, metric = runs = [f"{rule}/{name}" for name in MECHANISMS]
        gains.append(mean_of(100 * (_settled(metric) - _settled(plain))))
        yield [
            f"`{rule}`",
            *(percent(_accuracy(run)) for run in runs),
            f"{mean(_over_rounds(metric, 'distance')):.2f}",
            interval(gains[-1], 1),
            f"{100 * (PUBLISHED[rule][2] - PUBLISHED[rule][1]):.1f}",
        ]
    theirs = mean(100 * (PUBLISHED[rule][2] - PUBLISHED[rule][1]) for rule in AGGREGATORS)
    overall = mean_of([gain.value for gain in gains])
    yield ["All six", "", "", "", "", interval(overall, 1), f"{theirs:.1f}"]


def _measures(*groups: str) -> str:
    rows = (
        [
            f"`{group}`" if name == "none" else "",
            f"`{name}`",
            interval(proportion(own["rounds"][-1]["right"]), 3),
            *(f"{own[measure]:.3f}" for measure in MEASURES),
            f"{theirs:.3f}",
        ]
        for group in groups
        for name, theirs in zip(MECHANISMS, PUBLISHED[group], strict=True)
        for own in [_figures(f"{group}/{name}")]
    )
    return table(["Run", "Defence", "Accuracy", *MEASURES.values(), "The paper's accuracy"], rows)


def _steered() -> Iterator[list[Cell]]:
    runs = {("Honest", DISTANCES[0]): "fedavg/metric-privacy"} | {
        (way.capitalize(), when): f"{way}/{when}" for way in STEERING for when in DISTANCES
    }
    for (way, when), run in runs.items():
        figures = (float(f"{mean(_over_rounds(run, key)):.2g}") for key in ("distance", "sigma"))
        cells = (f"{figure:,g}" for figure in figures)
        yield [way, when.replace("-", " "), *cells, percent(_accuracy(run))]


def _curve(rule: str, name: str) -> Series:
    shares = [proportion(right) for right in _over_rounds(f"{rule}/{name}", "right")]
    return Series(
        name=name,
        x=list(range(1, len(shares) + 1)),
        y=[share.value for share in shares],
        low=[share.low for share in shares],
        high=[share.high for share in shares],
    )


TABLES: Makers = {
    "aggregators": lambda _: table(
        ["Aggregator", *(f"`{n}`" for n in MECHANISMS), "Mean d", "Gain", "The paper's gain"],
        _aggregators(),
    ),
    "protocol": lambda _: _measures(*AGGREGATORS),
    "unequal": lambda _: _measures("unequal"),
    "steered": lambda _: table(
        ["Attacker", "d is taken", "Mean d", "Mean σ", "Accuracy"], _steered()
    ),
    "convergence.svg": lambda _: plot(
        {rule: [_curve(rule, name) for name in MECHANISMS] for rule in AGGREGATORS},
        "Round",
        "Test accuracy",
    ),
}

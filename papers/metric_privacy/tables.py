"""The tables of docs/papers/metric-privacy.md and results.md."""

import math
from collections.abc import Iterator, Sequence
from statistics import mean

import numpy as np

from fedaudit.questions.results import ArmResult, AuditResult
from fedaudit.stats.rates import mean as mean_of
from papers.markdown import (
    Cell,
    Makers,
    Reports,
    best_finding,
    find_arm,
    find_exhibit,
    find_finding,
    interval,
    named_auc,
    percent,
    table,
)
from papers.metric_privacy import protocol_tables
from papers.metric_privacy.protocol import AGGREGATORS, MECHANISMS

SPLITS = {
    "slice-equal": "By slice, equal",
    "slice-unequal": "By slice, unequal",
    "scan-equal": "By scan, equal",
    "scan-unequal": "By scan, unequal",
}


def _counterexample() -> Iterator[list[Cell]]:
    """Compare each d with d = 2, at an output one σ from the mean. C = z = 1 and n = 4."""
    apart = 1 / (4 * 2)
    for distance in (2, 1, 0.5, 0.1, 0.01):
        sigma = 1 / (4 * distance)
        ratio = math.log(apart / sigma) + ((sigma / apart) ** 2 - 1) / 2
        yield [f"{distance:g}", f"{sigma:g}", f"{ratio:,.1f}"]


def _arms(report: AuditResult, defense: str, aggregator: str | None = None) -> list[ArmResult]:
    return [
        arm
        for arm in report.arms
        if arm.defense == defense
        and aggregator in (None, arm.settings.get("federation.aggregator"))
    ]


def _over_seeds(arms: Sequence[ArmResult]) -> str:
    values = [100 * arm.accuracy.value for arm in arms]
    return f"{mean(values):.0f} ({min(values):.0f}–{max(values):.0f})"


def _accuracies(reports: Reports) -> Iterator[list[Cell]]:
    for name, title in SPLITS.items():
        for defense in MECHANISMS:
            cells = (_over_seeds(_arms(reports[name], defense, each)) for each in AGGREGATORS)
            yield [title * (defense == "none"), f"`{defense}`", *cells]


def _over_rounds(arms: Sequence[ArmResult], column: str) -> float:
    logs = [find_exhibit(arm, "rounds") for arm in arms]
    return mean(row[log.columns.index(column)] for log in logs for row in log.rows)


def _gains(reports: Reports) -> Iterator[list[Cell]]:
    """Subtract global DP's accuracy from metric privacy's. The seed is the interval's unit."""
    for name, title in SPLITS.items():
        plain, metric = (_arms(reports[name], defense) for defense in MECHANISMS[1:])
        gains = [b.accuracy.value - a.accuracy.value for a, b in zip(plain, metric, strict=True)]
        by_seed = 100 * np.reshape(gains, (-1, len(AGGREGATORS))).mean(axis=1)
        yield [title, f"{_over_rounds(metric, 'distance'):.2f}", interval(mean_of(by_seed), 1)]


def _best_attack(arm: ArmResult) -> str:
    return named_auc(best_finding(arm.findings))


def _inference(report: AuditResult) -> Iterator[list[Cell]]:
    for aggregator in AGGREGATORS:
        for defense in MECHANISMS:
            arm = find_arm(report, defense, {"federation.aggregator": aggregator})
            _, present, absent, _ = find_exhibit(arm, "loss-gap").rows[0]
            yield [
                f"`{aggregator}`" * (defense == "none"),
                f"`{defense}`",
                *(interval(gap, 0) for gap in (present, absent)),
                find_finding(arm, "loss-gap").metrics["auc"],
                _best_attack(arm),
            ]


def _trade_off(report: AuditResult) -> Iterator[list[Cell]]:
    bare = find_arm(report)
    yield ["0", *[percent(bare.accuracy), _best_attack(bare)] * 2, "none"]
    pairs = zip(_arms(report, "metric-privacy"), _arms(report, "central-dp"), strict=True)
    for metric, central in pairs:
        yield [
            f"{metric.settings['defenses.noise_multiplier']:g}",
            *(cell for a in (metric, central) for cell in (percent(a.accuracy), _best_attack(a))),
            f"{central.guarantee.epsilon:,.0f}",
        ]


def _steering(report: AuditResult) -> Iterator[list[Cell]]:
    for arm in _arms(report, "metric-privacy"):
        yield [
            str(arm.settings["federation.train"]).rpartition(":")[2].capitalize(),
            str(arm.settings["defenses.distance"]).replace("-", " "),
            *(f"{float(f'{_over_rounds([arm], key):.2g}'):,g}" for key in ("distance", "sigma")),
            percent(arm.accuracy),
            find_finding(arm, "trajectory").metrics["auc"],
            _best_attack(arm),
        ]


TABLES: Makers = {
    **protocol_tables.TABLES,
    "counterexample": lambda _: table(["d", "σ", "Log likelihood ratio"], _counterexample()),
    "accuracy": lambda reports: table(
        ["Split, clients", "Defence", *AGGREGATORS], _accuracies(reports)
    ),
    "gain": lambda reports: table(["Split, clients", "Mean d", "Gain in points"], _gains(reports)),
    "inference": lambda reports: table(
        ["Aggregator", "Defence", "Gap with", "Gap without", "`loss-gap` AUC", "Best attack"],
        _inference(reports["inference"]),
    ),
    "trade-off": lambda reports: table(
        ["z", "Metric: accuracy", "Best attack", "Central: accuracy", "Best attack", "ε"],
        _trade_off(reports["trade-off"]),
    ),
    "steering": lambda reports: table(
        ["Attacker", "d is taken", "Mean d", "Mean σ", "Accuracy", "`trajectory`", "Best attack"],
        _steering(reports["steering"]),
    ),
}

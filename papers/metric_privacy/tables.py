"""The tables of docs/papers/metric-privacy.md."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import mean

import numpy as np

from fedaudit.questions.results import ArmResult, AuditResult
from fedaudit.stats.rates import mean as mean_of
from fedaudit.support.errors import InputError
from papers.markdown import Cell, find_arm, find_exhibit, find_finding, interval, percent, table
from papers.metric_privacy.protocol import FIGURES

AGGREGATORS = ("fedavg", "fedavgm", "fedmedian", "fedprox", "fedopt", "fedyogi")
MECHANISMS = ("none", "global-dp", "metric-privacy")
SPLITS = {
    "slice-equal": "By slice, equal",
    "slice-unequal": "By slice, unequal",
    "scan-equal": "By scan, equal",
    "scan-unequal": "By scan, unequal",
}
MEASURES = {
    "accuracy": "Accuracy",
    "f1": "F1",
    "precision": "Precision",
    "auc": "AUC",
    "at_clients": "At the clients",
}
PUBLISHED = {"equal": (0.909, 0.884, 0.894), "unequal": (0.919, 0.867, 0.925)}


def tables(reports: Mapping[str, AuditResult]) -> dict[str, str]:
    return {
        "counterexample": table(["d", "σ", "Log likelihood ratio"], _counterexample()),
        "accuracy": table(["Split, clients", "Defence", *AGGREGATORS], _accuracies(reports)),
        "gain": table(["Split, clients", "Mean d", "Gain in points"], _gains(reports)),
        "protocol": table(
            ["Clients", "Defence", *MEASURES.values(), "Mean d", "The paper's accuracy"],
            _protocol(),
        ),
        "inference": table(
            ["Aggregator", "Defence", "Gap with", "Gap without", "`loss-gap` AUC", "Best attack"],
            _inference(reports["inference"]),
        ),
        "trade-off": table(
            ["z", "Metric: accuracy", "Best attack", "Central: accuracy", "Best attack", "ε"],
            _trade_off(reports["trade-off"]),
        ),
    }


def _counterexample() -> Iterator[list[Cell]]:
    """For one coordinate, C = z = 1 and n = 4: an output one σ from the mean, against d = 2."""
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


def _accuracies(reports: Mapping[str, AuditResult]) -> Iterator[list[Cell]]:
    for name, title in SPLITS.items():
        for defense in MECHANISMS:
            cells = (_over_seeds(_arms(reports[name], defense, each)) for each in AGGREGATORS)
            yield [title * (defense == "none"), f"`{defense}`", *cells]


def _over_rounds(arms: Sequence[ArmResult], column: str) -> float:
    logs = [find_exhibit(arm, "rounds") for arm in arms]
    return mean(row[log.columns.index(column)] for log in logs for row in log.rows)


def _gains(reports: Mapping[str, AuditResult]) -> Iterator[list[Cell]]:
    """Metric privacy's accuracy less global DP's. The seed is the unit of the interval."""
    for name, title in SPLITS.items():
        plain, metric = (_arms(reports[name], defense) for defense in MECHANISMS[1:])
        gains = [b.accuracy.value - a.accuracy.value for a, b in zip(plain, metric, strict=True)]
        by_seed = 100 * np.reshape(gains, (-1, len(AGGREGATORS))).mean(axis=1)
        yield [title, f"{_over_rounds(metric, 'distance'):.2f}", interval(mean_of(by_seed), 1)]


def _protocol() -> Iterator[list[Cell]]:
    for run, published in PUBLISHED.items():
        if not (path := FIGURES / f"{run}.json").exists():
            remedy = f"Run: python -m papers.metric_privacy.protocol {run}"
            raise InputError.at(path, "it is missing", remedy)
        arms = json.loads(path.read_text(encoding="utf-8"))
        for defense, theirs in zip(MECHANISMS, published, strict=True):
            own = arms[defense]
            yield [
                run.capitalize() * (defense == "none"),
                f"`{defense}`",
                *(f"{own[measure]:.3f}" for measure in MEASURES),
                f"{mean(own['distances']):.2f}" if own["distances"] else "",
                f"{theirs:.3f}",
            ]


def _best_attack(arm: ArmResult) -> str:
    judged = (finding for finding in arm.findings if "auc" in finding.metrics)
    best = max(judged, key=lambda finding: finding.metrics["auc"].value)
    return f"{interval(best.metrics['auc'])} `{best.attack}`"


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

"""The paper's own experiment, with the test sets, the starting model and the measures of its text.

`python -m papers.metric_privacy.protocol [RUN...]` writes a JSON file of figures for each run.
"""

import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

import numpy as np
import torch
from scipy.special import softmax
from sklearn.metrics import accuracy_score, f1_score, precision_score, roc_auc_score
from sklearn.model_selection import train_test_split

from fedaudit.audit.plan import make_plan
from fedaudit.defenses.metric_privacy import largest_distance
from fedaudit.federation.aggregation import Updates
from fedaudit.federation.records import Records
from fedaudit.federation.simulator import train_clients
from fedaudit.federation.training import ClientFit
from fedaudit.jobs.cache import Cache
from fedaudit.questions.arm import Arm

PAPERS = Path(__file__).parents[1]
FIGURES = PAPERS / "reports" / "metric_privacy"
EQUAL = {"clients": 4, "records_per_client": 1280}
UNEQUAL = {
    "partition": "table",
    "counts": [[280, 16, 881, 615], [107, 13, 368, 280], [257, 17, 1054, 720], [80, 3, 263, 166]],
}
NEED_A_START = ("fedavgm", "fedopt", "fedyogi")
LAST_ROUNDS = 5
DEFENSES = [
    {"name": name, "clip_norm": 5.0, "noise_multiplier": 0.01}
    for name in ("global-dp", "metric-privacy")
]


@dataclass(frozen=True)
class Run:
    pixels: int
    clients: dict[str, object]
    aggregator: str = "fedavg"
    rounds: int = 20
    only: str | None = None
    """The one arm to run, if not all."""


RUNS = {
    "full-size": Run(128, EQUAL, rounds=2, only="metric-privacy"),
    "equal": Run(32, EQUAL),
    "unequal": Run(32, UNEQUAL),
    "fedopt": Run(32, EQUAL, "fedopt"),
}


def arms_of(run: Run) -> Iterator[Arm]:
    spec = {
        "data": {
            "source": PAPERS / "data" / "alzheimer-mri.zip",
            "image_size": run.pixels,
            # The published split is not in the archive, and a fifth leaves too few for UNEQUAL.
            "test_fraction": 0.19,
        },
        "model": {"name": f"{Path(__file__).with_name('network.py')}:build"},
        "federation": {"aggregator": run.aggregator, "rounds": run.rounds, "local_epochs": 5}
        | run.clients,
        "defenses": DEFENSES,
    }
    arms = (plan.arm for plan in make_plan(spec, Cache().data_folder).arms)
    return (arm for arm in arms if run.only in (None, arm.name))


def stratified(records: Records, share: float) -> tuple[Records, Records]:
    """All but `share` of the records, and that share."""
    positions = np.arange(len(records))
    kept, held = train_test_split(
        positions, test_size=share, stratify=records.labels, random_state=0
    )
    return records.take(kept), records.take(held)


def figures_of(arm: Arm) -> dict[str, float | list[float]]:
    shares = [stratified(Records.of(arm.dataset, rows), 0.2) for rows in arm.partition.records]
    at_server, test = stratified(Records.of(arm.dataset, arm.dataset.test), 0.5)
    simulator = arm.recipe.simulator([training for training, _ in shares], 0, "cpu")
    network = simulator.network
    if arm.spec.federation.aggregator in NEED_A_START:
        fit = ClientFit(0, network.initial, at_server, 0, 1, {})
        simulator.models = train_clients(network, arm.recipe.setup.training(), [fit])

    def accuracy(records: Records) -> float:
        guesses = network.logits(simulator.models[0], records).argmax(axis=1)
        return accuracy_score(records.labels, guesses)

    widest, unclipped, distances, at_clients = [], [], [], []
    for round_ in simulator:
        sent = Updates.by_count(
            round_.number,
            network.layout,
            round_.before[0],
            round_.senders,
            round_.sent,
            round_.counts,
        )
        unclipped.append(largest_distance(sent))
        widest.append(float(torch.pdist(round_.sent).max()))
        distances += [round_.notes["distance"]] if "distance" in round_.notes else []
        at_clients.append(mean(accuracy(own_test) for _, own_test in shares))
    answers = softmax(network.logits(simulator.models[0], test), axis=1)
    guesses = answers.argmax(axis=1)
    return {
        "accuracy": accuracy(test),
        "f1": f1_score(test.labels, guesses, average="macro"),
        "precision": precision_score(test.labels, guesses, average="macro", zero_division=0),
        "auc": roc_auc_score(test.labels, answers, multi_class="ovr"),
        "at_clients": mean(at_clients[-LAST_ROUNDS:]),
        "clip_estimate": widest[0],
        "distances": distances,
        "distances_before_clipping": unclipped,
    }


if __name__ == "__main__":
    FIGURES.mkdir(parents=True, exist_ok=True)
    for name in sys.argv[1:] or RUNS:
        figures = {}
        for arm in arms_of(RUNS[name]):
            figures[arm.name] = figures_of(arm)
            (FIGURES / f"{name}.json").write_text(json.dumps(figures, indent=1), encoding="utf-8")

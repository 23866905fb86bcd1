"""The paper's own experiment, with the test sets, the starting model and the measures of its text.

`python -m papers.metric_privacy.protocol [RUN...]` writes a JSON file of figures for each run.
"""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean
from typing import Annotated, Any

import numpy as np
import torch
import typer
from scipy.special import softmax
from sklearn.metrics import f1_score, precision_score, roc_auc_score
from sklearn.model_selection import train_test_split

from fedaudit.audit.plan import make_plan
from fedaudit.defenses.metric_privacy import largest_distance
from fedaudit.federation.aggregation import Updates
from fedaudit.federation.records import Records
from fedaudit.federation.round import Round
from fedaudit.federation.simulator import Simulator, train_clients
from fedaudit.federation.training import ClientFit
from fedaudit.jobs.cache import Cache
from fedaudit.questions.arm import Arm
from fedaudit.support.errors import Fault, raise_faults, suggest
from papers.metric_privacy.steering import STEERER, shift, stretch

PAPERS = Path(__file__).parents[1]
FIGURES = PAPERS / "reports" / "metric_privacy" / "protocol"
AGGREGATORS = ("fedavg", "fedavgm", "fedmedian", "fedprox", "fedopt", "fedyogi")
NEED_A_START = ("fedavgm", "fedopt", "fedyogi")
MECHANISMS = ("none", "global-dp", "metric-privacy")
CLIENTS = {
    "equal": {"clients": 4, "records_per_client": 1280},
    "unequal": {
        "partition": "table",
        "counts": [
            [280, 16, 881, 615],
            [107, 13, 368, 280],
            [257, 17, 1054, 720],
            [80, 3, 263, 166],
        ],
    },
}
LAST_ROUNDS = 5
STEERING = {"stretch": stretch, "shift": shift}
DISTANCES = ("after-clipping", "before-clipping")


@dataclass(frozen=True)
class Run:
    defense: str
    aggregator: str = "fedavg"
    clients: str = "equal"
    distance: str = "after-clipping"
    steering: str | None = None
    pixels: int = 32
    rounds: int = 20


RUNS = {
    **{f"{rule}/{name}": Run(name, rule) for rule in AGGREGATORS for name in MECHANISMS},
    **{f"unequal/{name}": Run(name, clients="unequal") for name in MECHANISMS},
    **{
        f"{way}/{when}": Run("metric-privacy", distance=when, steering=way)
        for way in STEERING
        for when in DISTANCES
    },
    "full-size/metric-privacy": Run("metric-privacy", pixels=128, rounds=2),
}


def arm_of(run: Run, precision: str) -> Arm:
    """Return the product's plan of a run."""
    defense = {"name": run.defense, "clip_norm": 5.0, "noise_multiplier": 0.01}
    if run.defense == "metric-privacy":
        defense["distance"] = run.distance
    training = {"aggregator": run.aggregator, "rounds": run.rounds, "local_epochs": 5}
    spec = {
        "data": {
            "source": PAPERS / "data" / "alzheimer-mri.zip",
            "image_size": run.pixels,
            # The published split is not in the archive, and a fifth leaves too few for "unequal".
            "test_fraction": 0.19,
        },
        "model": {"name": f"{Path(__file__).with_name('network.py')}:build"},
        "federation": training | CLIENTS[run.clients] | {"precision": precision},
        "defenses": [] if run.defense == "none" else [defense],
    }
    return make_plan(spec, Cache().data_folder).arms[-1].arm


def stratified(records: Records, share: float) -> tuple[Records, Records]:
    """Split records into all but `share` of them, and that share."""
    positions = np.arange(len(records))
    kept, held = train_test_split(
        positions, test_size=share, stratify=records.labels, random_state=0
    )
    return records.take(kept), records.take(held)


def play_round(simulator: Simulator, number: int, steering: str | None) -> Round:
    """Train and aggregate one round, in which one client may steer."""
    clients = simulator.sampled(number)
    sent = simulator.train(number, clients)
    if steering:
        STEERING[steering](simulator.network.layout, simulator.models[0], sent[STEERER], number)
    return simulator.aggregate(number, clients, sent)


def figures_of(run: Run, precision: str, device: str) -> dict[str, Any]:
    """Train one federation, and return the paper's measures of it and each round's figures."""
    arm = arm_of(run, precision)
    shares = [stratified(Records.of(arm.dataset, rows), 0.2) for rows in arm.partition.records]
    at_server, test = stratified(Records.of(arm.dataset, arm.dataset.test), 0.5)
    simulator = arm.recipe.simulator([training for training, _ in shares], 0, device)
    network = simulator.network
    if run.aggregator in NEED_A_START:
        fit = ClientFit(0, network.initial, at_server, 0, 1, {})
        simulator.models = train_clients(network, arm.recipe.setup.training(), [fit])

    def right(records: Records) -> list[bool]:
        guesses = network.logits(simulator.models[0], records).argmax(axis=1)
        return (guesses == records.labels).tolist()

    rounds = []
    for number in range(1, run.rounds + 1):
        round_ = play_round(simulator, number, run.steering)
        sent = Updates.by_count(
            number, network.layout, round_.before[0], round_.senders, round_.sent, round_.counts
        )
        measured = {
            "right": right(test),
            "at_clients": mean(mean(right(own_test)) for _, own_test in shares),
            "widest": float(torch.pdist(round_.sent).max()),
            "distance_before_clipping": largest_distance(sent),
        }
        rounds.append(measured | dict(round_.notes))
    answers = softmax(network.logits(simulator.models[0], test), axis=1)
    guesses = answers.argmax(axis=1)
    return {
        "f1": f1_score(test.labels, guesses, average="macro"),
        "precision": precision_score(test.labels, guesses, average="macro", zero_division=0),
        "auc": roc_auc_score(test.labels, answers, multi_class="ovr"),
        "at_clients": mean(each["at_clients"] for each in rounds[-LAST_ROUNDS:]),
        "rounds": rounds,
    }


def main(
    names: Annotated[list[str] | None, typer.Argument(help="By default, all.")] = None,
    pixels: int | None = None,
    precision: str = "bfloat16",
    device: str = "cpu",
) -> None:
    """Train each RUN, named as in fedavg/global-dp. The paper has 128 pixels and float32."""
    raise_faults(
        Fault(name, "there is no such run", suggest(name, RUNS))
        for name in names or ()
        if name not in RUNS
    )
    for name in names or RUNS:
        path, run = FIGURES / f"{name}.json", RUNS[name]
        figures = figures_of(replace(run, pixels=pixels or run.pixels), precision, device)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(figures), encoding="utf-8")


if __name__ == "__main__":
    typer.run(main)

"""A whole audit of the four unlearning methods on two workers, with nothing cached.

python -m benchmarks.unlearning FASHION_MNIST_FOLDER

One of ten clients asks to forget 5% of its records, all of one label.
"""

import argparse
import os
import sys
import tempfile
import time
from statistics import mean

import fedaudit
from fedaudit.audit.results import ArmResult

METHODS = ["sga-ewc", "federaser", "rapid-retrain", "retrain"]
MOST_SECONDS = 480


def spec(source: str) -> dict[str, object]:
    return {
        "data": {"source": source},
        "model": {"name": "mlp", "hidden": [64]},
        "federation": {
            "clients": 10,
            "records_per_client": 320,
            "rounds": 12,
            "local_epochs": 2,
            "batch_size": 64,
            "optimizer": "sgd",
            "learning_rate": 0.05,
        },
        "unlearning": {"level": "sample", "fraction": 0.05, "labels": 1, "trials": 30},
        "sweep": {"unlearning.method": METHODS},
    }


def asr(arm: ArmResult, attack: str, observer: str = "server") -> float:
    (finding,) = (f for f in arm.findings if (f.attack, f.observer) == (attack, observer))
    return finding.metrics["asr"].value or 0.0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["FEDAUDIT_CACHE"] = cache
        start = time.perf_counter()
        arms = fedaudit.run(spec(parser.parse_args().source), workers=2).arms
        seconds = time.perf_counter() - start
    for method, arm in zip(METHODS, arms, strict=True):
        for finding in arm.findings:
            rate = finding.metrics["asr"]
            interval = f"{rate.value:.2f} ({rate.low:.2f} to {rate.high:.2f})"
            print(f"{method:14}{finding.attack:17}{finding.observer:12}{interval}")
    ulia, ours = (mean(asr(arm, attack) for arm in arms[1:]) for attack in ("ulia", "calibrated"))
    goals = {
        f"{seconds:.0f} s, of at most {MOST_SECONDS}": seconds < MOST_SECONDS,
        "ulia reaches 0.85 against sga-ewc": asr(arms[0], "ulia") >= 0.85,
        "calibrated reaches 0.65 against the others": ours >= 0.65,
        "and beats ulia there by 0.15": ours - ulia >= 0.15,
        "prior is at most 0.3": asr(arms[0], "prior", "participant") <= 0.3,
    }
    for goal, met in goals.items():
        print("met   " if met else "MISSED", goal)
    return 0 if all(goals.values()) else 1


if __name__ == "__main__":
    sys.exit(main())

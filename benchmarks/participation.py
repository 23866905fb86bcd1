"""The participation game on three arms, from an empty cache: its time and what it finds.

python -m benchmarks.participation FASHION_MNIST_PATH
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import fedaudit
from fedaudit.audit.results import ArmResult

WORKERS = 2
MOST_SECONDS = 180
NOISE = {"clip_norm": 1.0, "noise_multiplier": 1.0}
SPEC = {
    "model": {"name": "mlp", "hidden": [64]},
    "federation": {
        "partition": "table",
        "counts": [[40] * 10] * 3 + [[132] * 2 + [17] * 8],
        "rounds": 5,
        "local_epochs": 2,
        "optimizer": "sgd",
        "learning_rate": 0.05,
    },
    "defenses": [{"name": "metric-privacy", **NOISE}, {"name": "central-dp", **NOISE}],
    "participation": {"target": 3, "trials": 40},
}


def aucs(arm: ArmResult) -> dict[str, float]:
    return {f.attack: f.metrics["auc"].value for f in arm.findings if "auc" in f.metrics}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder of IDX files")
    spec = {"data": {"source": str(parser.parse_args().data.absolute())}, **SPEC}
    with tempfile.TemporaryDirectory() as cache:
        start = time.perf_counter()
        none, metric, central = fedaudit.run(spec, workers=WORKERS, cache=cache).arms
        seconds = time.perf_counter() - start
    for arm in (none, metric, central):
        figures = ", ".join(f"{attack} {auc:.2f}" for attack, auc in aucs(arm).items())
        print(f"{arm.defense}: accuracy {arm.accuracy.value:.1%}; {figures}")
    checks = [
        (f"seconds on {WORKERS} workers", seconds, 0, MOST_SECONDS),
        ("best AUC, undefended", max(aucs(none).values()), 0.85, 1),
        ("noise-scale against metric-privacy", aucs(metric)["noise-scale"], 0.85, 1),
        ("noise-scale against central-dp", aucs(central)["noise-scale"], 0.3, 0.7),
    ]
    for name, value, least, most in checks:
        print(f"{name:38}{value:8.2f}  {'ok' if least <= value <= most else 'MISSED'}")
    return int(not all(least <= value <= most for _, value, least, most in checks))


if __name__ == "__main__":
    sys.exit(main())

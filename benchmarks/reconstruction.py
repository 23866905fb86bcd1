"""The table of docs/reconstruction.md: `python -m benchmarks.reconstruction FASHION_MNIST`."""

import sys
from typing import Any

import fedaudit

SGD = {"optimizer": "sgd", "learning_rate": 0.05, "batch_size": 512}
ROWS: dict[str, tuple[dict[str, Any], list[dict[str, Any]]]] = {
    "16 records": ({}, []),
    "64 records": ({"records_per_client": 128}, []),
    "256 records": ({"records_per_client": 512}, []),
    "50 local steps": ({"local_epochs": 50}, []),
    "1 step of Adam": ({"optimizer": "adam", "learning_rate": 0.001}, []),
    "50 steps of Adam": ({"optimizer": "adam", "learning_rate": 0.001, "local_epochs": 50}, []),
    "Secure aggregation, 4 sites": ({"secure_aggregation": True}, []),
    "local-dp, z = 0.0001": ({}, [{"name": "local-dp", "noise_multiplier": 0.0001}]),
    "local-dp, z = 0.01": ({}, [{"name": "local-dp", "noise_multiplier": 0.01}]),
}


def main(data: str) -> None:
    """Print what `dense-readout` rebuilds for each observer, and any noise beside the update."""
    for name, (federation, defenses) in ROWS.items():
        spec = {
            "data": {"source": data, "limit": 5000},
            "model": {"hidden": [256]},
            "federation": {"clients": 4, "records_per_client": 32, "rounds": 1, **SGD} | federation,
            "defenses": defenses,
            "reconstruction": {"steps": 1},
        }
        arm = fedaudit.run(spec, workers=1).arms[-1]
        shares = {}
        for finding in arm.findings:
            if finding.attack == "dense-readout":
                shares[finding.observer] = round(finding.metrics["rebuilt"].value or 0.0, 2)
        noise = [
            own.model_dump()["rows"] for own in arm.exhibits if own.id == "noise-beside-update"
        ]
        print(name, shares, *noise, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])

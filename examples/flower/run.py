"""From training on Flower to the merged report: python examples/flower/run.py FOLDER"""

import argparse
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from deployment import APP, Deployment
from sklearn.datasets import load_digits

SITES = ("north", "south", "west")
VERDICTS = {0: "pass", 3: "fail", 4: "inconclusive"}
SECONDS_TO_TRAIN = 600


def set_up_sites(out: Path) -> dict[str, Path]:
    """Give each site a folder, with its records, the app's task.py and its spec."""
    digits = load_digits()
    images = (digits.images[:, None] / 16).astype(np.float32)
    order = np.random.default_rng(0).permutation(len(images))
    records = {}
    for site, own in zip(SITES, np.array_split(order, len(SITES)), strict=True):
        folder = out / site
        folder.mkdir(parents=True)
        # Held out at random and before the run, or the audit can show nothing.
        train, test = np.array_split(own, 2)
        records[site] = folder / "records.npz"
        np.savez(
            records[site],
            x_train=images[train],
            y_train=digits.target[train],
            x_test=images[test],
            y_test=digits.target[test],
        )
        shutil.copy(APP / "hospitals" / "task.py", folder)
        shutil.copy(Path(__file__).with_name("site.toml"), folder)
    return records


def train(flower: Deployment, server: Path, config: dict[str, object], app: Path = APP) -> None:
    """Run the app, which leaves its log and its final weights in the folder `server`."""
    server.mkdir(parents=True)
    log, weights = server / "run.log", server / "weights.safetensors"
    flower.submit({"weights": str(weights), **config}, log, app).wait(SECONDS_TO_TRAIN)
    if not weights.exists():
        raise SystemExit(f"The run did not finish:\n{log.read_text()}")


def fedaudit(*arguments: object) -> str:
    command = list(map(str, arguments))
    print(f"\n$ fedaudit {shlex.join(command)}", flush=True)
    status = subprocess.run([sys.executable, "-m", "fedaudit", *command], check=False).returncode
    if status not in VERDICTS:
        raise SystemExit(status)
    return VERDICTS[status]


def audit(out: Path, recording: Path) -> str:
    """The server sends each site its share, and each site sends back one file."""
    for site in SITES:
        share, spec = out / site / "share", out / site / "site.toml"
        fedaudit("share", recording, "--site", site, "--out", share)
        fedaudit("site", share, spec, "--out", out / f"{site}.json", "--workers", 1)
    return fedaudit("merge", *(out / f"{site}.json" for site in SITES), "--out", out / "report")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder for all that is written")
    parser.add_argument(
        "--defense", choices=["none", "central-dp", "metric-privacy"], default="none"
    )
    arguments = parser.parse_args()
    out = arguments.folder.absolute()
    if out.exists():
        parser.error(f"{out} exists. Name a new folder")
    recording = out / "server" / "recording"
    print("Training on a SuperLink and three SuperNodes.", flush=True)
    with Deployment(out / "flower", set_up_sites(out)) as flower:
        train(flower, out / "server", {"recording": str(recording), "defense": arguments.defense})
    print(f"\nThe consortium's verdict: {audit(out, recording)}.")


if __name__ == "__main__":
    main()

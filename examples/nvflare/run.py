"""From an NVFlare simulation to the merged report: python examples/nvflare/run.py FOLDER"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
from nvflare.client.config import TransferType
from nvflare.recipe import SimEnv
from sklearn.datasets import load_digits
from task import Net

from fedaudit.nvflare import Recorder

HERE = Path(__file__).parent
SITES = ("north", "south")
VERDICTS = {0: "pass", 3: "fail", 4: "inconclusive"}


def set_up(out: Path) -> None:
    """Give each site a folder with its records, code and spec, and the server a first model."""
    digits = load_digits()
    x, y = (digits.data / 16).astype(np.float32), digits.target
    # Held out at random and before the run, or the audit can show nothing.
    rows = np.random.default_rng(0).permutation(len(y))[:1200].reshape(len(SITES), 2, -1)
    for site, (train, test) in zip(SITES, rows, strict=True):
        (out / site).mkdir(parents=True)
        parts = {"x_train": x[train], "y_train": y[train], "x_test": x[test], "y_test": y[test]}
        np.savez(out / site / "records.npz", **parts)
        for file in ("task.py", "site.toml"):
            shutil.copy(HERE / file, out / site)
    torch.manual_seed(0)
    torch.save(Net().state_dict(), out / "initial.pt")


def train(out: Path, name: str, recording: Path | None) -> Path:
    """Simulate the job, in which the sites send differences. Returns the final model's file."""
    recipe = FedAvgRecipe(
        name=name,
        model=Net(),
        initial_ckpt=str(out / "initial.pt"),
        min_clients=len(SITES),
        num_rounds=2,
        train_script=str(HERE / "client.py"),
        train_args=str(out),
        params_transfer_type=TransferType.DIFF,
    )
    if recording:
        Recorder(recording).add_to(recipe)  # All that fedaudit adds to the job.
    run = recipe.execute(SimEnv(clients=list(SITES), workspace_root=str(out / "nvflare")))
    return next(Path(run.get_result()).rglob("FL_global_model.pt"))


def fedaudit(folder: Path, *arguments: object) -> str:
    command = [sys.executable, "-m", "fedaudit", *map(str, arguments)]
    status = subprocess.run(command, cwd=folder, check=False).returncode
    if status not in VERDICTS:
        raise SystemExit(status)
    return VERDICTS[status]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder for all that is written")
    out = parser.parse_args().folder.absolute()
    if out.exists():
        parser.error(f"{out} exists. Name a new folder")
    set_up(out)
    train(out, "digits", out / "recording")
    for site in SITES:
        fedaudit(out, "share", "recording", "--site", site, "--out", f"{site}/share")
        fedaudit(out / site, "site", "share", "site.toml", "--out", "result.json", "--workers", 1)
    results = [f"{site}/result.json" for site in SITES]
    print(f"\nThe consortium's verdict: {fedaudit(out, 'merge', *results, '--out', 'report')}.")


if __name__ == "__main__":
    main()

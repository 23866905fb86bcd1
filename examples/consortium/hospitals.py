"""Three hospitals on one machine: their folders before a run, and their audits after it."""

import argparse
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd

SITES = ("north", "south", "west")
VERDICTS = {0: "pass", 3: "fail", 4: "inconclusive"}


def set_up(description: str) -> Path:
    """Read the command line, give each hospital its folder, and return the folder of them all."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path, help="a new folder for all that is written")
    parser.add_argument("--table", type=Path, help="a CSV file to use in place of made-up stays")
    parser.add_argument("--spec", type=Path, default=Path(__file__).with_name("site.toml"))
    arguments = parser.parse_args()
    out = arguments.folder.absolute()
    if out.exists():
        parser.error(f"{out} exists. Name a new folder")
    out.mkdir(parents=True)
    shutil.copy(arguments.spec, out / "site.toml")
    data = tomllib.loads(arguments.spec.read_text())["data"]
    as_written = {"dtype": str, "keep_default_na": False}
    table = pd.read_csv(arguments.table, **as_written) if arguments.table else made_up_stays()
    table.to_csv(out / data["source"], index=False)

    # The hospitals agree on how a table becomes inputs. Only held-out patients decide that.
    fedaudit(out, "inputs", "site.toml", "--out", data["inputs"])
    homes = pd.factorize(table[data["group"]])[0] % len(SITES)
    for home, site in enumerate(SITES):
        (out / site).mkdir()
        table[homes == home].to_csv(out / site / data["source"], index=False)
        for agreed in ("site.toml", data["inputs"]):
            shutil.copy(out / agreed, out / site)
    return out


def planned_rounds(out: Path) -> int:
    return tomllib.loads((out / "site.toml").read_text())["federation"]["rounds"]


def made_up_stays(patients: int = 2400) -> pd.DataFrame:
    """Return one to four stays for each patient. The old and the very ill tend to come back."""
    rng = np.random.default_rng(0)
    patient = np.repeat(np.arange(patients), rng.integers(1, 5, patients))
    age, days = rng.integers(20, 95, patients)[patient], 1 + rng.poisson(4, len(patient))
    ward = rng.choice(["cardiology", "medicine", "oncology", "surgery"], len(patient))
    risk = (age - 60) / 15 + (days - 5) / 3 + (ward == "oncology") + rng.logistic(size=len(patient))
    columns = {"patient": patient, "age": age, "days": days, "ward": ward}
    return pd.DataFrame(columns | {"readmitted": np.where(risk > 1, "yes", "no")})


def audit_and_merge(out: Path, recording: str) -> None:
    """Have each hospital audit the recording in its folder, and merge the files that they send."""
    for site in SITES:
        fedaudit(out / site, "site", recording, "site.toml", "--out", "result.json", "--workers", 1)
    verdict = fedaudit(out, "merge", *(f"{site}/result.json" for site in SITES), "--out", "report")
    print(f"\nThe consortium's verdict: {verdict}.")


def fedaudit(folder: Path, *arguments: object) -> str:
    """Run a command of fedaudit in a folder, and return the verdict that its status stands for."""
    command = list(map(str, arguments))
    print(f"\n{folder.name}$ fedaudit {shlex.join(command)}", flush=True)
    done = subprocess.run([sys.executable, "-m", "fedaudit", *command], cwd=folder, check=False)
    if done.returncode not in VERDICTS:
        raise SystemExit(done.returncode)
    return VERDICTS[done.returncode]

"""python -m benchmarks.audits MNIST_PATH: whole audits, each from an empty cache."""

import argparse
import compileall
import json
import re
import tempfile
from pathlib import Path

import fedaudit as package
from benchmarks.audits.command import fedaudit, forecast_in
from benchmarks.audits.specs import POLICY, SPECS

COLUMNS = "{:<15}{:>9}{:>12}{:>8}{:>10}{:>14}{:>14}{:>8}"
HEADINGS = "", "run s", "estimate s", "ratio", "peak MiB", "estimate MiB", "new policy s", "share"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.audits", description=__doc__)
    parser.add_argument("mnist", type=Path, help="MNIST, as an NPZ file or a folder of IDX files")
    parser.add_argument("--only", choices=SPECS, action="append", help="just this audit")
    arguments = parser.parse_args()
    # As pip does on installing, or Python on first use.
    compileall.compile_dir(Path(package.__file__).parent, quiet=1)
    source = f"data.source = {json.dumps(str(arguments.mnist.resolve()))}\n"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        print(f"fedaudit --help: {min(fedaudit(folder, '--help').seconds for _ in range(3)):.2f} s")
        print(COLUMNS.format(*HEADINGS), flush=True)
        seconds = {
            audit: time_audit(audit, source + SPECS[audit], folder / audit)
            for audit in arguments.only or SPECS
        }
        if "membership" in seconds:
            spec, out = folder / "membership" / "spec.toml", folder / "report"
            alone = fedaudit(folder / "alone", "run", spec, "--out", out, "--workers", 1).seconds
            gain = alone / seconds["membership"]
            print(f"membership on one worker: {alone:.1f} s, so all are {gain:.2f} times as fast")


def time_audit(name: str, text: str, folder: Path) -> float:
    """Print the audit's row, and return the seconds of its first run."""
    folder.mkdir()
    spec, changed, cache = folder / "spec.toml", folder / "changed.toml", folder / "cache"
    spec.write_text(text)
    limit = "max_asr_over_prior" if name == "unlearning" else "max_auc"
    changed.write_text(text + POLICY.format(limit=limit))
    seconds, memory = forecast_in(fedaudit(folder / "checking", "check", spec).output)
    first = fedaudit(cache, "run", spec, "--out", folder / "report")
    repeated = ["", ""]
    if re.search("^(membership|participation|unlearning) ", text, re.MULTILINE):
        again = fedaudit(cache, "run", changed, "--out", folder / "report").seconds
        repeated = [f"{again:.1f}", f"{again / first.seconds:.1%}"]
    times = f"{first.seconds:.1f}", f"{seconds:.0f}", f"{seconds / first.seconds:.2f}"
    sizes = f"{first.peak_bytes / 2**20:,.0f}", f"{memory / 2**20:,.0f}"
    print(COLUMNS.format(name, *times, *sizes, *repeated), flush=True)
    return first.seconds


if __name__ == "__main__":
    main()

"""python -m benchmarks.specs SPEC...: any audits' time and memory, each from an empty cache.

With --against, also those of another checkout, such as that of the last release.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.audits.command import fedaudit, forecast_in

COLUMNS = "{:<22}{:>8}{:>9}{:>12}{:>10}{:>11}{:>12}{:>8}"
HEADINGS = "", "run s", "check s", "estimate s", "peak MiB", "cache MiB", "against s", "ratio"


def time_spec(spec: Path, against: Path | None, reports: Path, cache: Path) -> None:
    checking = fedaudit(cache / "check", "check", spec)
    own = fedaudit(cache / "own", "run", spec, "--out", reports / spec.stem)
    kept = sum(file.stat().st_size for file in (cache / "own").rglob("*.npz"))
    cells = [own.seconds, checking.seconds, forecast_in(checking.output)[0]]
    cells = [f"{cell:,.0f}" for cell in (*cells, own.peak_bytes / 2**20, kept / 2**20)]
    other = ["", ""]
    if against:
        out = reports / f"{spec.stem}-against"
        seconds = fedaudit(cache / "other", "run", spec, "--out", out, checkout=against).seconds
        other = [f"{seconds:,.0f}", f"{seconds / own.seconds:.2f}"]
    print(COLUMNS.format(spec.stem, *cells, *other), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.specs", description=__doc__)
    parser.add_argument("specs", type=Path, nargs="+")
    parser.add_argument("--against", type=Path, help="a folder with another version's src/")
    parser.add_argument("--reports", type=Path, help="a folder to keep the reports in")
    arguments = parser.parse_args()
    print(COLUMNS.format(*HEADINGS), flush=True)
    for spec in arguments.specs:
        with tempfile.TemporaryDirectory() as name:
            reports = arguments.reports or Path(name, "reports")
            time_spec(spec, arguments.against, reports, Path(name, "caches"))


if __name__ == "__main__":
    main()

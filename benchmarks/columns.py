"""How the time to load a table grows with its columns.

python benchmarks/columns.py [--columns 20000] [--rows 200] [--against OTHER_CHECKOUT]

Each load runs in a process of its own, and the least CPU time of the repeats counts.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

MOST_GROWTH = 12
"""For ten times the columns."""
MOST_SHARE = 1 / 3
"""Of the time that the other checkout takes."""

_LOAD = """
import sys, tempfile, time
from pathlib import Path
from fedaudit.data.load import load_dataset
from fedaudit.data.settings import DataSettings

with tempfile.TemporaryDirectory() as store:
    start = time.process_time()
    dataset = load_dataset(DataSettings(source=sys.argv[1]), Path(), 0, Path(store))
    print(time.process_time() - start, dataset.input_shape[0])
"""


def write_table(path: Path, rows: int, columns: int) -> None:
    """As a table of gene expression is: a column for each gene, and a label."""
    values = np.random.default_rng(0).normal(size=(rows, columns))
    header = ",".join([*(f"gene{column}" for column in range(columns)), "label"])
    table = np.column_stack([values, np.arange(rows) % 2])
    np.savetxt(path, table, ["%.4f"] * columns + ["%d"], ",", header=header, comments="")


def seconds_to_load(checkout: Path, table: Path, columns: int, repeats: int) -> float:
    environment = os.environ | {"PYTHONPATH": str(checkout / "src"), "OMP_NUM_THREADS": "1"}
    times = []
    for _ in range(repeats):
        command = [sys.executable, "-c", _LOAD, str(table)]
        seconds, inputs = subprocess.check_output(command, env=environment, text=True).split()
        if int(inputs) != columns:
            raise SystemExit(f"{checkout} read {inputs} of {columns} columns")
        times.append(float(seconds))
    return min(times)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--columns", type=int, default=20_000)
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--against", type=Path, help="a checkout of another version")
    options = parser.parse_args()
    own, times = Path(__file__).resolve().parents[1], []
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder, "table.csv")
        for columns in (options.columns // 10, options.columns):
            write_table(table, options.rows, columns)
            times.append(seconds_to_load(own, table, columns, options.repeats))
            print(f"{options.rows:,} rows of {columns:,} columns: {times[-1]:.2f} s")
        growth, share = times[1] / times[0], 0.0
        print(f"Ten times the columns take {growth:.1f} times the time.")
        if options.against:
            other = seconds_to_load(options.against.resolve(), table, columns, options.repeats)
            share = times[1] / other
            print(f"The other checkout takes {other:.2f} s, and this one {share:.2f} of that.")
    return int(growth > MOST_GROWTH or share > MOST_SHARE)


if __name__ == "__main__":
    sys.exit(main())

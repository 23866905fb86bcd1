"""How the time and the memory that a table takes grow with its rows.

python benchmarks/tables.py diabetes-130.zip [--times 20]

The archive is the UCI repository's "Diabetes 130-US hospitals", which is read with its diagnoses.
The large table has each stay several times over, as other patients with other laboratory counts.
"""

import argparse
import csv
import io
import os
import re
import subprocess
import sys
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

GIB = 1 << 30
MOST_SMALL_BYTES, MOST_LARGE_BYTES = GIB, 8 * GIB
MOST_TIME_PER_ROW_RATIO = 1.5
SPEC = """
[data]
source = "stays.csv"
label = "readmitted"
group = "patient_nbr"
id = "encounter_id"
categorical = ["admission_type_id", "discharge_disposition_id", "admission_source_id"]

[model]
hidden = [16]

[federation]
rounds = 1
batch_size = 512
"""
UNITS = {"kB": 1e3, "MB": 1e6, "GB": 1e9}


@dataclass(frozen=True)
class Usage:
    seconds: float
    peak_bytes: int
    printed: str

    def __str__(self) -> str:
        return f"{self.seconds:6.0f} s {self.peak_bytes / GIB:5.2f} GiB"


def write_stays(archive: Path, path: Path, times: int) -> int:
    """Write the stays so many times over, and return the number of rows."""
    with zipfile.ZipFile(archive) as files, path.open("w", newline="") as out:
        name = max(files.infolist(), key=lambda entry: entry.file_size)
        header, *rows = csv.reader(io.StringIO(files.read(name).decode()))
        count, writer = header.index("num_lab_procedures"), csv.writer(out)
        writer.writerow(header)
        for copy in range(times):
            for row in rows:
                ids = [int(own) + copy * 10**9 for own in row[:2]]
                writer.writerow([*ids, *row[2:count], int(row[count]) + copy, *row[count + 1 :]])
    return len(rows) * times


def measure(folder: Path, *arguments: str) -> Usage:
    """Run one command in a process of its own, and return its CPU time and its peak memory."""
    command = [sys.executable, "-m", "fedaudit", *arguments, "audit.toml", "--workers", "1"]
    environment = os.environ | {"FEDAUDIT_CACHE": str(folder / "cache")}
    process = subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE)
    printed = " ".join(process.stdout.read().decode().split())
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"fedaudit {arguments[0]} failed")
    return Usage(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024, printed)


def stated_bytes(check: Usage) -> float:
    """Return the sum of the amounts of memory that `check` printed."""
    amounts = re.findall(r"([\d.]+) ([kMG]B)", check.printed.partition("Estimated time")[2])
    return sum(float(amount) * UNITS[unit] for amount, unit in amounts)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", type=Path)
    parser.add_argument("--times", type=int, default=20)
    given = parser.parse_args()
    if sys.platform != "linux":
        parser.error("a process's peak memory is read as Linux gives it")
    print("     rows        first check       second check     train an epoch   stated")
    missed, seconds_each = False, []
    for times, most in ((1, MOST_SMALL_BYTES), (given.times, MOST_LARGE_BYTES)):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            rows = write_stays(given.archive, folder / "stays.csv", times)
            (folder / "audit.toml").write_text(SPEC)
            first, second = measure(folder, "check"), measure(folder, "check")
            trained = measure(folder, "run", "--out", "report")
        stated = stated_bytes(first)
        print(f"{rows:9,} {first} {second} {trained} {stated / GIB:5.2f} GiB", flush=True)
        missed |= max(first.peak_bytes, trained.peak_bytes) > min(most, stated)
        missed |= stated_bytes(second) < trained.peak_bytes
        seconds_each.append((first.seconds + trained.seconds) / rows)
    ratio = seconds_each[1] / seconds_each[0]
    print(f"Large over small: CPU time for each row {ratio:.2f}")
    return int(missed or ratio > MOST_TIME_PER_ROW_RATIO)


if __name__ == "__main__":
    sys.exit(main())

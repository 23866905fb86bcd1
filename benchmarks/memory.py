"""A worker's peak memory in an audit, beside the estimate that decides the number of workers.

python -m benchmarks.memory SPEC...

It reads the peak from /proc, and so needs Linux.
"""

import re
import sys
import tempfile
from pathlib import Path

import psutil

from fedaudit.audit.plan import make_plan
from fedaudit.jobs.cache import Cache, OutputStore
from fedaudit.jobs.machine import worker_bytes
from fedaudit.jobs.pool import Pool
from fedaudit.jobs.schedule import unfinished

MIB = 2**20


def peak_of_children() -> int:
    """Return the most memory that any process of this one has had so far."""
    texts = (Path(f"/proc/{child.pid}/status").read_text() for child in psutil.Process().children())
    return 1024 * max(int(kib) for text in texts for kib in re.findall(r"VmHWM:\s*(\d+)", text))


def measure(spec: Path, cache: Cache) -> tuple[int, dict[str, int]]:
    """Run every job in one worker. Return the estimate, and the peak after each kind of job."""
    jobs, _ = unfinished(make_plan(spec, cache.data_folder).jobs(), lambda key: False)
    pool, peaks = Pool(OutputStore(cache.jobs_folder), ["cpu"]), {"": 0}
    try:
        for job in jobs:
            pool.submit(job)
            pool.next_finished()
            if (peak := peak_of_children()) > max(peaks.values()):
                peaks[type(job).__name__] = peak
    finally:
        pool.close()
    return worker_bytes(job.effort() for job in jobs), peaks


def main() -> None:
    ratios = []
    for spec in map(Path, sys.argv[1:]):
        with tempfile.TemporaryDirectory() as folder:
            estimate, peaks = measure(spec, Cache(Path(folder)))
        kind = max(peaks, key=peaks.__getitem__)
        ratios.append(estimate / peaks[kind])
        print(
            f"{spec.stem}: estimated {estimate / MIB:,.0f} MiB, and {kind} reached "
            f"{peaks[kind] / MIB:,.0f} MiB. The ratio is {ratios[-1]:.2f}.",
            flush=True,
        )
    if min(ratios, default=0) < 1:
        sys.exit("An estimate is under the truth." if ratios else __doc__)


if __name__ == "__main__":
    main()

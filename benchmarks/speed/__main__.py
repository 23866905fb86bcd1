"""python -m benchmarks.speed MNIST_PATH: fedaudit against Flower's simulation."""

import argparse
import importlib.util
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.speed.measure import Measurement, matrix_multiply_rate, measure
from benchmarks.speed.workloads import WORKLOADS, Trial, unpack_mnist
from fedaudit.support.errors import InputError, missing_extra

ACCURACY_TOLERANCE = 0.01
"""Both sides take the same steps from the same weights, so only rounding sets them apart."""
COLUMNS = "{:<32}{:>10}{:>12}{:>10}{:>8}{:>10}"
LEGEND = """\
s/round: the median round after the first. Flower spreads one federation over the cores; fedaudit
runs a federation on each core, so its figure is the time of a round over the number of workers.
start-up: from starting Python to the end of the first round, less an ordinary round.
matmul: the share of its cores' float32 matrix-multiply rate that goes into the model's products."""


def main() -> int:
    arguments = _arguments()
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    cores = min(cores, arguments.cores)
    for module, extra in (("flwr", "flower"), ("ray", "ray")):
        if importlib.util.find_spec(module) is None:
            raise missing_extra("benchmark", "Flower's simulation", extra)
    with tempfile.TemporaryDirectory() as folder:
        unpack_mnist(arguments.mnist, Path(folder))
        rate = matrix_multiply_rate()
        print(f"Cores: {cores}, each of {rate / 1e9:.0f} GFLOP/s. Rounds: {arguments.rounds}.")
        print(LEGEND, flush=True)
        trials = {
            name: Trial(name, WORKLOADS[name].clients, arguments.rounds, cores, folder)
            for name in arguments.only or WORKLOADS
        }
        agreed = [_compare(trial, rate) for trial in trials.values()]
        if "devices" in trials:
            _scaling(trials["devices"])
    return 0 if all(agreed) else 1


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("mnist", type=Path, help="MNIST, as an NPZ file or a folder of IDX files")
    parser.add_argument("--rounds", type=int, default=10, help="of each federation (default 10)")
    parser.add_argument("--cores", type=int, default=2, help="the most to use (default 2)")
    parser.add_argument("--only", choices=WORKLOADS, action="append", help="just this workload")
    arguments = parser.parse_args()
    if arguments.rounds < 2 or arguments.cores < 1:
        parser.error("it takes at least two rounds and one core")
    if sys.platform == "linux":
        # Or Flower's server and Ray's own processes would have further cores to themselves.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: arguments.cores])
    return arguments


def _compare(trial: Trial, rate: float) -> bool:
    """Print one workload's table, and return whether the accuracies agree."""
    operations = trial.workload.operations_per_round

    def row(label: str, cores: int, result: Measurement) -> Measurement:
        cells = (
            f"{result.round_seconds:.3f}",
            f"{result.startup_seconds:.1f}",
            f"{result.peak_bytes / 2**20:,.0f}",
            f"{operations / result.round_seconds / (cores * rate):.0%}",
            f"{result.accuracy:.4f}",
        )
        print(COLUMNS.format(f"  {label}", *cells), flush=True)
        return result

    print()
    print(COLUMNS.format(trial.name, "s/round", "start-up s", "peak MiB", "matmul", "accuracy"))
    cores = trial.cores
    alone = ours = row("fedaudit, 1 worker", 1, measure("fedaudit", trial))
    if cores > 1:
        ours = row(f"fedaudit, {cores} workers", cores, measure("fedaudit", trial, cores))
    rivals = {"Flower": trial}
    if trial.workload.model.name == "cnn":
        rivals["Flower with channels last"] = replace(trial, channels_last=True)
    theirs = {label: row(label, cores, measure("flower", rival)) for label, rival in rivals.items()}
    for label, result in theirs.items():
        print(f"  {result.round_seconds / ours.round_seconds:.1f} times as fast as {label}")
    if cores > 1:
        gain = alone.round_seconds / ours.round_seconds
        print(f"  {cores} workers are {gain:.2f} times as fast as one")
    gap = max(abs(result.accuracy - ours.accuracy) for result in theirs.values())
    agreed = gap <= ACCURACY_TOLERANCE
    print(f"  the accuracies {'agree' if agreed else 'DISAGREE'}: they differ by {gap:.4f}")
    return agreed


def _scaling(trial: Trial) -> None:
    small = replace(trial, clients=trial.clients // 10)
    # As long a run as the large one, so that one noisy moment cannot decide the ratio.
    few = measure("fedaudit", replace(small, rounds=10 * trial.rounds))
    many = measure("fedaudit", trial)
    short = measure("fedaudit", small)
    print("\nscaling of fedaudit on devices")
    print(
        f"  {trial.clients} clients take {many.round_seconds / few.round_seconds:.1f} times "
        f"the time of {small.clients}\n"
        f"  {10 * trial.rounds} rounds take {few.peak_bytes / short.peak_bytes:.2f} times "
        f"the memory of {trial.rounds}"
    )


if __name__ == "__main__":
    try:
        sys.exit(main())
    except InputError as error:
        print(error, file=sys.stderr)
        sys.exit(2)

"""python -m benchmarks.judging MNIST_PATH: the stages of a membership audit of many clients.

Every figure is processor time on one thread, and a multiple of the training in the same run.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.speed.workloads import BATCH_SIZE, LEARNING_RATE, WORKLOADS
from fedaudit.audit.plan import Plan, make_plan
from fedaudit.audit.run import run_audit
from fedaudit.jobs.cache import Cache
from fedaudit.jobs.runner import Runner
from fedaudit.questions.federations import federations_of
from fedaudit.report.report import Report


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.judging", description=__doc__)
    parser.add_argument("mnist", type=Path, help="MNIST, as an NPZ file or a folder of IDX files")
    for name, default in (("clients", 1000), ("records", 16), ("rounds", 3), ("references", 2)):
        parser.add_argument(f"--{name}", type=int, default=default, help=f"(default {default})")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        seconds = stages(spec_of(arguments), Path(folder))
    for stage, own in seconds.items():
        print(f"{stage:<12}{own:>8.1f} s{own / seconds['training']:>8.2f}")


def spec_of(arguments: argparse.Namespace) -> dict[str, object]:
    return {
        "data": {"source": arguments.mnist.resolve()},
        "model": WORKLOADS["devices"].model.model_dump(exclude_unset=True),
        "federation": {
            "clients": arguments.clients,
            "records_per_client": arguments.records,
            "rounds": arguments.rounds,
            "batch_size": BATCH_SIZE,
            "optimizer": "sgd",
            "learning_rate": LEARNING_RATE,
        },
        "membership": {"reference_models": arguments.references},
        "policy": {"max_auc": 0.6},
    }


def stages(spec: dict[str, object], folder: Path) -> dict[str, float]:
    """Return the seconds of each stage of an audit."""
    cache, reports = Cache(folder / "cache"), list[Report]()
    with Runner(cache, workers=1) as runner:
        plan = make_plan(spec, cache.data_folder)
        jobs, training = timed(lambda: runner.run(plan.jobs())), timed(lambda: train(plan))
        return {
            "training": training,
            "attacks": jobs - training,
            "judging": timed(lambda: reports.append(Report.of(run_audit(plan, runner)))),
            "report": timed(lambda: reports[0].write(folder / "report")),
        }


def train(plan: Plan) -> None:
    """Train the audit's federations again, with nobody watching."""
    federations = federations_of(plan.arms[0].arm)
    for job in (*federations.targets, *federations.decoys, *federations.references):
        for _ in job.recipe.simulator(job.clients, job.seed, "cpu"):
            pass


def timed(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


if __name__ == "__main__":
    main()

"""Running an audit from Python."""

from os import PathLike
from pathlib import Path

from fedaudit.audit.loading import SpecSource
from fedaudit.audit.plan import make_plan
from fedaudit.audit.run import run_audit
from fedaudit.audit.spec import Spec
from fedaudit.jobs.cache import Cache
from fedaudit.jobs.runner import Progress, Runner
from fedaudit.report.report import Report, check_writable


def run(
    spec: Spec | SpecSource,
    out: str | PathLike[str] | None = None,
    *,
    workers: int | None = None,
    device: str = "cpu",
    ray: str | None = None,
    cache: str | PathLike[str] | None = None,
    progress: Progress | None = None,
) -> Report:
    """Audit a federation, as `fedaudit run` does. A failed policy is a result, not an exception.

    Args:
        spec: What `load_spec` takes, or what it gave.
        out: A folder to write the report to. An earlier report stays until this one is whole.
        workers: Processes to use. By default, as many as the cores and the memory allow.
        device: `cpu`, `cuda`, or a list of GPUs such as `cuda:0,cuda:1`.
        ray: The address of a running Ray cluster to use in place of this machine.
        cache: Where to keep finished jobs. By default, `$FEDAUDIT_CACHE` or the user's cache.
        progress: Told as jobs begin and finish.

    Raises:
        InputError: Before any training, with every fault in the spec, the data and the model.
    """
    store = Cache(None if cache is None else Path(cache))
    if out is not None:
        store.require_outside(Path(out))
        check_writable(Path(out))
    with Runner(store, workers, device, ray, progress) as runner:
        report = Report.of(run_audit(make_plan(spec, store.data_folder), runner, device))
    if out is not None:
        report.write(Path(out))
    return report

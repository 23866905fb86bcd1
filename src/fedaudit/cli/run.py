"""The commands that audit a simulation or a model, and print what they found."""

import filecmp
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from fedaudit.api import recommend, run
from fedaudit.cli.output import Status, console, say, status_of
from fedaudit.cli.progress import terminal_progress
from fedaudit.jobs.runner import Progress
from fedaudit.report.recommendation import SPEC_NAME
from fedaudit.report.report import Report
from fedaudit.report.terminal import print_summary
from fedaudit.site import deployment
from fedaudit.support.files import write_file

DEMO_SPEC = Path(__file__).with_name("demo.toml")


def run_audit(
    spec: Path,
    out: Path,
    workers: int | None,
    device: str = "cpu",
    ray: str | None = None,
    details: bool = False,
    **files: Path | None,
) -> Status:
    options: dict[str, Any] = {"workers": workers, "device": device, "ray": ray, **files}
    return shown(partial(run, spec, out, **options), out, files, details)


def run_search(spec: Path, out: Path, details: bool, **options: Any) -> Status:
    def search(progress: Progress) -> Report:
        # A line for each audit says more than a bar that starts again each time.
        return recommend(spec, out, tell=partial(say, console(stderr=True)), **options)

    status = shown(search, out, {}, details)
    if status == Status.INTERRUPTED:
        return status
    if not (out / SPEC_NAME).exists():
        return status or Status.INCONCLUSIVE
    say(console(), f"The spec to use is {out / SPEC_NAME}")
    if (guide := out / deployment.FOLDER / deployment.GUIDE).exists():
        say(console(), f"To deploy it at the sites, follow {guide}")
    return status


def shown(
    audit: Callable[..., Report], out: Path, files: Mapping[str, Path | None], details: bool
) -> Status:
    """Run an audit with a progress bar, and print its summary."""
    errors = console(stderr=True)
    try:
        with terminal_progress(errors) as progress:
            report = audit(progress=progress)
    except KeyboardInterrupt:
        say(errors, "Interrupted. Finished jobs are kept: run the same command to go on.")
        return Status.INTERRUPTED
    results = console()
    print_summary(report, results, details=details)
    say(results, f"The report is {out / 'report.html'}")
    for path in filter(None, files.values()):
        say(results, f"{path} shows records. Keep it to yourself.")
    return status_of(report.verdict)


def run_demo(out: Path, workers: int | None) -> None:
    """Run the demo. It is meant to find a leak, so its verdict is not its exit status."""
    if run_audit(DEMO_SPEC, out, workers) == Status.INTERRUPTED:
        raise SystemExit(Status.INTERRUPTED)
    copy = out / "demo.toml"
    if not os.path.lexists(copy):
        write_file(copy, DEMO_SPEC.read_bytes())
    spec = copy if copy.is_file() and filecmp.cmp(copy, DEMO_SPEC, shallow=False) else DEMO_SPEC
    say(console(), f"The spec is {spec}. For your own data, start with: fedaudit init DATA")

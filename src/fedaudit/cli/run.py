"""`fedaudit run` and `fedaudit demo`."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from fedaudit.api import run
from fedaudit.cli.output import Status, console, say, status_of
from fedaudit.cli.progress import terminal_progress
from fedaudit.report.report import Report
from fedaudit.report.terminal import print_summary
from fedaudit.support.files import write_file

DEMO_SPEC = Path(__file__).with_name("demo.toml")


def run_audit(
    spec: Path,
    out: Path,
    workers: int | None,
    device: str = "cpu",
    ray: str | None = None,
    **files: Path | None,
) -> Status:
    options: dict[str, Any] = {"workers": workers, "device": device, "ray": ray, **files}
    return shown(partial(run, spec, out, **options), out, files)


def shown(audit: Callable[..., Report], out: Path, files: Mapping[str, Path | None]) -> Status:
    """Run an audit with a progress bar, and print its summary."""
    errors = console(stderr=True)
    try:
        with terminal_progress(errors) as progress:
            report = audit(progress=progress)
    except KeyboardInterrupt:
        say(errors, "Interrupted. Finished jobs are kept: run the same command to go on.")
        return Status.INTERRUPTED
    results = console()
    print_summary(report, results)
    say(results, f"The report is {out / 'report.html'}")
    for path in filter(None, files.values()):
        say(results, f"{path} shows records. Keep it to yourself.")
    return status_of(report.verdict)


def run_demo(out: Path, workers: int | None) -> None:
    """It is meant to find a leak, so its verdict is not its exit status."""
    if run_audit(DEMO_SPEC, out, workers) == Status.INTERRUPTED:
        raise SystemExit(Status.INTERRUPTED)
    if not (copy := out / "demo.toml").exists():
        write_file(copy, DEMO_SPEC.read_bytes())
    say(console(), f"The spec is {copy}. For your own data, start with: fedaudit init DATA")

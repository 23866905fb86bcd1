"""`fedaudit merge`."""

from pathlib import Path
from typing import Annotated

import typer

from fedaudit.cli.output import console, say, status_of
from fedaudit.support.errors import Fault, collect_into, raise_faults


def merge(
    results: Annotated[list[Path], typer.Argument(help="The files that `fedaudit site` wrote.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write the report to.")],
    recording: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The server's recording, to check the results against."),
    ] = None,
) -> None:
    """Join the sites' results into one report."""
    from fedaudit.federation.recording.reader import Recording
    from fedaudit.report.report import Report
    from fedaudit.report.terminal import print_summary
    from fedaudit.site import merge as merging
    from fedaudit.site.result import SiteResult

    faults: list[Fault] = []
    read = {}
    for path in results:
        with collect_into(faults):
            read[path] = SiteResult.read(path)
    raise_faults(faults)
    report = Report.of(merging.merge(read, Recording.open(recording) if recording else None))
    report.write(out)
    screen = console()
    print_summary(report, screen)
    say(screen, f"The report is {out / 'report.html'}")
    raise typer.Exit(status_of(report.verdict))

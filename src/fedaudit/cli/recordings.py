"""`fedaudit record`, `share`, `finish` and `merge`: the steps around a site's audit."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from fedaudit.cli.options import Details, SpecFile
from fedaudit.cli.output import console, say, status_of
from fedaudit.support.errors import Fault, InputError, collect_into, raise_faults
from fedaudit.support.files import filling_folder


def record(
    spec: SpecFile,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder for the recording.")],
    arm: Annotated[
        str | None, typer.Option(metavar="NAME", help="The defence. By default, the policy's.")
    ] = None,
    every: Annotated[int, typer.Option(metavar="N", min=1, help="Keep every nth round.")] = 1,
    global_only: Annotated[bool, typer.Option("--global-only", help="Keep no update.")] = False,
) -> None:
    """Record a simulated run, to rehearse a site's audit."""
    from fedaudit.audit.loading import load_spec
    from fedaudit.jobs.cache import Cache
    from fedaudit.site.recorded_simulation import record_spec

    loaded, cache = load_spec(spec), Cache()
    with cache.in_use(), filling_folder(out):
        store = cache.data_folder
        recording = record_spec(loaded, out, store, arm, every=every, global_only=global_only)
    command = ["fedaudit", "site", str(out), str(spec), "--name", recording.manifest.sites[0]]
    screen = console()
    say(screen, f"Wrote {out}. To audit the first of its {recording.site_count} sites:")
    say(screen, f"  {shlex.join(command)}")


def share(
    recording: Annotated[Path, typer.Argument(help="The server's recording.")],
    site: Annotated[
        str | None, typer.Option(metavar="NAME", help="The site. Without it, list the sites.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="A new folder.")] = None,
    hide_names: Annotated[
        bool, typer.Option("--hide-names", help="Withhold the names of the other sites.")
    ] = False,
) -> None:
    """Export one site's share of a recording."""
    from fedaudit.federation.recording.reader import Recording
    from fedaudit.federation.recording.share import export_share

    whole, screen = Recording.open(recording), console()
    whole.require_sites()
    if site is None and out is None:
        for name in whole.manifest.sites:
            say(screen, name)
        return
    if site is None or out is None:
        raise InputError.at("--site and --out", "one of them is missing", "Give both")
    export_share(whole, site, out, hide_names=hide_names)
    named = "" if hide_names else " It names the other sites; --hide-names would not."
    say(screen, f"Wrote {out}: the global models, and the updates of '{site}' alone.{named}")
    say(screen, "Send it to that site only, as you would send its records.")


def finish(
    recording: Annotated[Path, typer.Argument(help="A site's own recording.")],
    model: Annotated[Path, typer.Argument(help="The weights file of the run's final model.")],
    rounds: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="By default, the rounds planned.")
    ] = None,
) -> None:
    """Add the final model to a site's own recording."""
    from fedaudit.federation.recording.reader import Recording
    from fedaudit.site.final_model import add_final_model

    number = add_final_model(Recording.open(recording), model, rounds)
    say(console(), f"Added the model of round {number}. The recording is finished.")


def merge(
    results: Annotated[list[Path], typer.Argument(help="The files that `fedaudit site` wrote.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write the report to.")],
    recording: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The server's recording, to check the results against."),
    ] = None,
    details: Details = False,
) -> None:
    """Join the sites' results into one report."""
    from fedaudit.federation.recording.reader import Recording
    from fedaudit.report.folder import check_report_folder
    from fedaudit.report.report import Report
    from fedaudit.report.terminal import print_summary
    from fedaudit.site import merge as merging
    from fedaudit.site.result import SiteResult

    check_report_folder(out, results)
    faults: list[Fault] = []
    read = {}
    for path in results:
        with collect_into(faults):
            read[path] = SiteResult.read(path)
    raise_faults(faults)
    report = Report.of(merging.merge(read, Recording.open(recording) if recording else None))
    report.write(out)
    screen = console()
    print_summary(report, screen, details=details)
    say(screen, f"The report is {out / 'report.html'}")
    raise typer.Exit(status_of(report.verdict))

"""`fedaudit site`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedaudit.cli.options import Details, Device, Exposed, Pictures, SpecFile, Workers
from fedaudit.cli.output import console, say, status_of
from fedaudit.support.errors import InputError

if TYPE_CHECKING:
    from fedaudit.site.audit import SiteAudit


def site(
    recording: Annotated[Path, typer.Argument(help="The run's recording, or this site's share.")],
    spec: SpecFile,
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="The result to write, for `fedaudit merge`.")
    ] = Path("site-result.json"),
    name: Annotated[
        str | None, typer.Option(metavar="SITE", help="The site. A share knows it already.")
    ] = None,
    workers: Workers = None,
    device: Device = "cpu",
    exposed: Exposed = None,
    pictures: Pictures = None,
    details: Details = False,
) -> None:
    """Audit a recorded run at one site."""
    from fedaudit.audit.loading import files_of
    from fedaudit.cli.progress import terminal_progress
    from fedaudit.federation.recording.reader import Recording
    from fedaudit.jobs.cache import Cache
    from fedaudit.jobs.machine import local_devices
    from fedaudit.jobs.runner import Runner
    from fedaudit.questions.membership.game import MembershipGame
    from fedaudit.questions.reconstruction.game import QUESTION, ReconstructionGame
    from fedaudit.questions.reconstruction.question import ReconstructionSettings
    from fedaudit.report.destinations import check_destinations
    from fedaudit.report.exposed import write_exposed
    from fedaudit.report.pictures import write_pictures
    from fedaudit.site.audit import audit_site
    from fedaudit.site.opening import open_site
    from fedaudit.site.result import SITE_RESULT
    from fedaudit.site.spec import load_site_spec

    if out.is_dir() or out.suffix != ".json" or out.resolve().is_relative_to(recording.resolve()):
        cause = "the result is one JSON file, outside the recording"
        raise InputError.at(out, cause, "Give a name such as north.json")
    inputs = files_of(spec)
    SITE_RESULT.check(out, inputs)
    check_destinations(inputs, exposed=exposed, pictures=pictures, passed_on=[recording, out])
    cache = Cache()
    with (
        terminal_progress(console(stderr=True)) as progress,
        Runner(cache, workers, device, progress=progress) as runner,
    ):
        recorded, loaded = Recording.open(recording), load_site_spec(spec)
        if pictures and not loaded.table(ReconstructionSettings):
            cause = "the spec does not ask about reconstruction"
            raise InputError.at("--pictures", cause, "Add [reconstruction]")
        here = open_site(recorded, loaded, cache.data_folder, name)
        audit = audit_site(here, loaded, runner, local_devices(device)[0])
        audit.result.write(out)
        if exposed:
            _, game = audit.plan.game_for("--exposed", "membership", MembershipGame)
            write_exposed(exposed, game, loaded, runner, cache.data_folder)
        if pictures:
            _, shown = audit.plan.game_for("--pictures", QUESTION, ReconstructionGame)
            write_pictures(pictures, shown, runner)
    _show(audit, out, details)
    raise typer.Exit(status_of(audit.result.audit.verdict))


def _show(audit: "SiteAudit", out: Path, details: bool) -> None:
    from fedaudit.report.terminal import print_summary
    from fedaudit.site.merge import alone

    screen = console()
    for note in audit.notes:
        say(screen, f"Note: {note}")
    for table in audit.tables:
        say(screen, table.title, "bold")
        lines = [
            [f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row]
            for row in table.rows
        ]
        widths = [max(map(len, column)) for column in zip(table.columns, *lines, strict=True)]
        for line in (table.columns, *lines):
            say(screen, "  " + "  ".join(map(str.ljust, line, widths)).rstrip())
        say(screen, table.caption)
        say(screen)
    print_summary(alone(audit.result), screen, details=details)
    say(screen)
    say(screen, f"The result is {out}. Read it before you send it: it is all that leaves the site.")

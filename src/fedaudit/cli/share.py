"""`fedaudit share`."""

from pathlib import Path
from typing import Annotated

import typer

from fedaudit.cli.output import console, say
from fedaudit.support.errors import InputError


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

"""`fedaudit record`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from fedaudit.cli.output import console, say


def record(
    spec: Annotated[Path, typer.Argument(help="The audit's TOML file.")],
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

    store = Cache().data_folder
    recording = record_spec(load_spec(spec), out, store, arm, every=every, global_only=global_only)
    command = ["fedaudit", "site", str(out), str(spec), "--name", recording.manifest.sites[0]]
    screen = console()
    say(screen, f"Wrote {out}. To audit the first of its {recording.site_count} sites:")
    say(screen, f"  {shlex.join(command)}")

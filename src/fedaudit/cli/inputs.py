"""`fedaudit inputs`: write how a table becomes a model's inputs, for all the sites to use."""

from pathlib import Path
from typing import Annotated

import typer

from fedaudit.cli.options import SpecFile
from fedaudit.cli.output import console, say


def inputs(
    spec: SpecFile,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The file to write.")] = Path(
        "inputs.json"
    ),
    all_records: Annotated[
        bool,
        typer.Option(
            "--all-records", help="List the training records' categories too. This voids an ε."
        ),
    ] = False,
) -> None:
    """Write how a table becomes inputs, for all the sites."""
    from fedaudit.data.naming import plural
    from fedaudit.site.prepare import write_inputs

    written, screen = write_inputs(spec, out, all_records=all_records), console()
    columns, width = plural(len(written.columns), "column"), plural(written.width, "input")
    say(screen, f"Wrote {out}, which turns {columns} into {width}.")
    say(screen, " ".join([written.notice, *written.decided_by_protected]))
    say(screen, f'In each site\'s spec, add this to [data]:  inputs = "{out.name}"')

"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer


def _without_typos(context: typer.Context, path: Path) -> Path:
    """Refuse a mistyped spec as its argument is read, before the command imports PyTorch."""
    from fedaudit.audit.spec_document import refuse_typos

    if path.is_file():  # A pipe can be read only once.
        refuse_typos(path, is_for_site=context.info_name in ("site", "model", "inputs"))
    return path


SpecFile = Annotated[
    Path, typer.Argument(metavar="SPEC", help="The audit's TOML file.", callback=_without_typos)
]
Out = Annotated[Path, typer.Option(metavar="DIR", help="The folder to write the report to.")]
Workers = Annotated[
    int | None,
    typer.Option(metavar="N", help="Processes to use. By default, what cores and memory allow."),
]
Device = Annotated[str, typer.Option(metavar="D", help="cpu, cuda, or GPUs as in cuda:0,cuda:1.")]
Ray = Annotated[str | None, typer.Option(metavar="ADDRESS", help="A running Ray cluster to use.")]
Exposed = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A CSV of the records, the most exposed first.")
]
Details = Annotated[bool, typer.Option("--details", help="Print every attack's figures too.")]
Pictures = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="A page of records beside their reconstructions."),
]

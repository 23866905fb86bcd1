"""The commands, their arguments, and what becomes of an error."""

import sys
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from fedaudit.cli import inputs, ledger, recordings, site
from fedaudit.cli.options import Details, Device, Exposed, Out, Pictures, Ray, SpecFile, Workers
from fedaudit.cli.output import Status, console, say, showing_notes, tolerant_streams
from fedaudit.support.errors import InputError, RunError
from fedaudit.support.memory import reporting_memory
from fedaudit.version import __version__


class _Commands(TyperGroup):
    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        """Suggest a command once. Left alone, some versions of Typer and Click both do."""
        if args[0] not in self.commands and not args[0].startswith("-"):
            hints = (
                f"Did you mean {near!r}?" for near in get_close_matches(args[0], self.commands, 1)
            )
            ctx.fail(" ".join([f"No such command {args[0]!r}.", *hints]))
        return super().resolve_command(ctx, args)


app = typer.Typer(
    cls=_Commands,
    help="Find out what a federation leaks, to whom, and what a defence would cost.",
    epilog="Exit status: 0 done, and any policy passed; 1 a bug; 2 bad input; 3 policy failed; "
    "4 inconclusive.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Column = Annotated[
    str | None, typer.Option(metavar="COLUMN", help='In place of a guess; "" for none.')
]


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"fedaudit {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version)
    ] = False,
) -> None:
    pass


@app.command()
def demo(out: Out = Path("fedaudit-demo"), workers: Workers = None) -> None:
    """Run a whole audit on bundled data."""
    from fedaudit.cli.run import run_demo

    run_demo(out, workers)


@app.command()
def init(
    data: Annotated[Path, typer.Argument(help="A table, manifest, folder, ZIP or NPZ.")],
    out: Annotated[
        Path | None, typer.Option(metavar="SPEC", help="The file to write: audit.toml.")
    ] = None,
    label: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="In place of a guess. Repeat it for several."),
    ] = None,
    group: Column = None,
    site: Column = None,
    text: Column = None,
    task: Annotated[str | None, typer.Option(metavar="NAME", help="In place of a guess.")] = None,
    table: Annotated[
        str | None, typer.Option(metavar="FILE", help="The one to read, in a folder or ZIP.")
    ] = None,
    sheet: Annotated[
        str | None, typer.Option(metavar="NAME", help="The one to read, in a workbook.")
    ] = None,
    columns: Annotated[
        str | None, typer.Option(metavar="A,B,...", help="The names, for a table with no header.")
    ] = None,
    encoding: Annotated[
        str | None, typer.Option(metavar="NAME", help="That of a text table, such as cp1251.")
    ] = None,
    date_order: Annotated[
        str | None, typer.Option(metavar="ORDER", help="dmy, mdy or ymd, where dates leave doubt.")
    ] = None,
    missing: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT", help="A cell that means no value. Repeat it for several."),
    ] = None,
    blank_labels: Annotated[
        str | None, typer.Option(metavar="LABEL", help='What a blank label means, or "skip".')
    ] = None,
) -> None:
    """Look at the data and write a spec that runs."""
    from fedaudit.cli.init import write_starter_spec

    choices: dict[str, str | list[str] | None] = {"group": group, "site": site, "text": text}
    choices |= {"task": task or None, "table": table, "sheet": sheet, "encoding": encoding}
    choices["label"] = (label if len(label) > 1 else label[0]) if label else None
    choices["columns"] = [name.strip() for name in columns.split(",")] if columns else None
    choices |= {"missing": missing, "blank_labels": blank_labels, "date_order": date_order}
    write_starter_spec(data, out, console(), choices)


@app.command()
def check(spec: SpecFile, workers: Workers = None, device: Device = "cpu") -> None:
    """List a spec's faults, or else its plan and time."""
    from fedaudit.cli.check import check_spec

    check_spec(spec, workers, device)


@app.command()
def run(
    spec: SpecFile,
    out: Out,
    workers: Workers = None,
    device: Device = "cpu",
    ray: Ray = None,
    exposed: Exposed = None,
    pictures: Pictures = None,
    details: Details = False,
) -> None:
    """Audit a simulated federation and write a report."""
    from fedaudit.cli.run import run_audit

    files = {"exposed": exposed, "pictures": pictures}
    raise typer.Exit(run_audit(spec, out, workers, device, ray, details, **files))


@app.command()
def recommend(
    spec: SpecFile,
    out: Out,
    budget: Annotated[float, typer.Option(metavar="MINUTES", help="When to stop.")] = 10,
    workers: Workers = None,
    device: Device = "cpu",
    ray: Ray = None,
    details: Details = False,
) -> None:
    """Search for the least costly way to meet the policy."""
    from fedaudit.cli.run import run_search

    options = {"budget": budget, "workers": workers, "device": device, "ray": ray}
    raise typer.Exit(run_search(spec, out, details, **options))


@app.command()
def model(
    weights: Annotated[
        Path, typer.Argument(help="A file of weights or trees, or FILE.py:FUNCTION.")
    ],
    spec: SpecFile,
    out: Out,
    workers: Workers = None,
    device: Device = "cpu",
    exposed: Exposed = None,
    details: Details = False,
) -> None:
    """Audit a finished model, from its members and its non-members."""
    from fedaudit.api import audit_finished_model
    from fedaudit.cli.run import shown

    audit = partial(
        audit_finished_model, weights, spec, out, workers=workers, device=device, exposed=exposed
    )
    raise typer.Exit(shown(audit, out, {"exposed": exposed}, details))


@app.command()
def scores(
    file: Annotated[Path, typer.Argument(help="Columns score, member and, if any, group.")],
    json: Annotated[bool, typer.Option("--json", help="Print one metrics object.")] = False,
) -> None:
    """Give figures for membership scores from anywhere."""
    from fedaudit.cli.scores import show_scores

    show_scores(file, json)


@app.command()
def compare(
    old: Annotated[Path, typer.Argument(help="The earlier report.json, or its folder.")],
    new: Annotated[Path, typer.Argument(help="The later one.")],
    markdown: Annotated[bool, typer.Option("--markdown", help="For a pull request.")] = False,
) -> None:
    """Exit with 3 if leakage has grown beyond what the intervals explain, or an ε is weaker."""
    from fedaudit.cli.compare import compare_reports

    raise typer.Exit(compare_reports(old, new, markdown))


@app.command()
def schema(name: Annotated[str, typer.Argument(metavar="spec|report")]) -> None:
    """Print the JSON Schema of a spec or of report.json."""
    from fedaudit.cli.schema import schema_text

    print(schema_text(name), end="")


for _command in (
    inputs.inputs,
    site.site,
    ledger.ledger,
    recordings.merge,
    recordings.share,
    recordings.finish,
    recordings.record,
):
    app.command()(_command)


@app.command()
def cache(clear: Annotated[bool, typer.Option("--clear", help="Delete it.")] = False) -> None:
    """Show or delete what is kept between runs."""
    from rich.filesize import decimal

    from fedaudit.jobs.cache import FOLDER_VARIABLE, LIMIT_VARIABLE, Cache

    kept, screen = Cache(), console()
    usage = kept.usage()
    jobs, data = usage["jobs"], usage["data"]
    if clear:
        kept.clear()
        say(screen, f"Deleted {decimal(jobs.bytes + data.bytes)} from {kept.folder}.")
        return
    say(screen, f"The cache is in {kept.folder}. Set {FOLDER_VARIABLE} to keep it elsewhere.")
    say(screen, f"  Finished jobs: {jobs.files:,} ({decimal(jobs.bytes)})")
    say(screen, f"  Decoded data: {decimal(data.bytes)}")
    say(screen, f"  Limit: {decimal(kept.limit)}. Set {LIMIT_VARIABLE} to change it.")
    say(screen, "It is as sensitive as your data. To delete it: fedaudit cache --clear")


def main(arguments: list[str] | None = None) -> None:
    with tolerant_streams(), showing_notes():
        try:
            with reporting_memory("The command"):
                app(arguments, prog_name="fedaudit")
        except InputError as error:
            for fault in error.faults:
                say(console(stderr=True), f"error: {fault}")
            sys.exit(Status.BAD_INPUT)
        except RunError as error:
            say(console(stderr=True), f"error: {error}")
            sys.exit(Status.BUG)

"""`python -m papers run` audits the small specs, and `tables` puts their figures in the docs."""

import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer

from fedaudit.cli.output import Status, console, say
from fedaudit.report.report import Report
from fedaudit.support.errors import Fault, InputError, collect_into, raise_faults, suggest
from papers.markdown import table_ids, with_tables

HERE = Path(__file__).parent
REPORTS = HERE / "reports"
PAGES = HERE.parent / "docs" / "papers"

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
Names = Annotated[list[str] | None, typer.Argument(help="By default, all.")]


@app.command()
def run(names: Names = None, workers: int | None = None, device: str = "cpu") -> None:
    """Audit the small specs of each PAPER, or single ones named as PAPER/SPEC."""
    from fedaudit.cli.run import run_audit

    faults: list[Fault] = []
    for name, spec in _chosen(names).items():
        say(console(stderr=True), f"== {name}")
        with collect_into(faults):
            if run_audit(spec, REPORTS / name, workers, device) == Status.INTERRUPTED:
                raise typer.Exit(Status.INTERRUPTED)
    raise_faults(faults)


@app.command()
def tables(names: Names = None) -> None:
    """Write the tables and plots of each PAPER from its reports. The others stay as they are."""
    faults: list[Fault] = []
    for paper in dict.fromkeys(name.partition("/")[0] for name in _chosen(names)):
        with collect_into(faults):
            _write_tables(paper)
    raise_faults(faults)


def _chosen(names: Sequence[str] | None) -> dict[str, Path]:
    specs = {f"{path.parts[-3]}/{path.stem}": path for path in sorted(HERE.glob("*/small/*.toml"))}
    known = {*specs, *(name.partition("/")[0] for name in specs)}
    raise_faults(
        Fault(name, "there is no such paper or spec", suggest(name, known))
        for name in names or ()
        if name not in known
    )
    return {
        name: path
        for name, path in specs.items()
        if not names or name in names or name.partition("/")[0] in names
    }


def _write_tables(paper: str) -> None:
    """Write each table and plot whose runs have finished, and then name the missing runs."""
    makers = import_module(f"papers.{paper}.tables").TABLES
    places = PAGES / f"{paper.replace('_', '-')}.md", HERE / paper / "results.md"
    texts = {page: page.read_text(encoding="utf-8") for page in places if page.exists()}
    plots = {name for name in makers if name.endswith(".svg")}
    raise_faults(
        Fault(paper, f"the table '{name}' is only in a page or only in tables.py", "Add it")
        for name in sorted((makers.keys() - plots) ^ set(table_ids("".join(texts.values()))))
    )
    made, faults, reports = {}, list[Fault](), _Reports(paper)
    for name, make in makers.items():
        with collect_into(faults):
            made[name] = make(reports)
    for page, text in texts.items():
        page.write_text(with_tables(text, made), encoding="utf-8")
    for name in plots & made.keys():
        (HERE / paper / name).write_text(made[name], encoding="utf-8")
    say(console(), f"Wrote {len(made)} of the {len(makers)} tables and plots of {paper}.")
    raise_faults(faults)


class _Reports(dict[str, Report]):
    """A paper's reports, each read when it is first asked for."""

    def __init__(self, paper: str) -> None:
        self._paper = paper

    def __missing__(self, spec: str) -> Report:
        if not (REPORTS / (name := f"{self._paper}/{spec}")).exists():
            raise InputError.at(name, "it has no report", f"Run: python -m papers run {name}")
        return self.setdefault(spec, Report.read(REPORTS / name))


if __name__ == "__main__":
    try:
        app(prog_name="python -m papers")
    except InputError as error:
        for fault in error.faults:
            say(console(stderr=True), f"error: {fault}")
        sys.exit(Status.BAD_INPUT)

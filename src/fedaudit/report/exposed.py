"""The list of records by exposure, for the data's owner alone. It is never part of a report."""

import csv
import io
from pathlib import Path

import numpy as np

from fedaudit.audit.spec import Spec
from fedaudit.data.sources.catalogue import Catalogue
from fedaudit.data.sources.opening import open_source
from fedaudit.data.store import Store
from fedaudit.jobs.runner import Runner
from fedaudit.questions.membership.findings import unit_exposure
from fedaudit.questions.membership.game import MembershipGame
from fedaudit.report.escaping import spreadsheet_text
from fedaudit.report.report import check_writable
from fedaudit.support.arrays import Ints
from fedaudit.support.errors import InputError
from fedaudit.support.files import write_file

COLUMNS = ("row", "id", "group", "exposure")


def check_private_file(path: Path, report: Path | None, option: str) -> None:
    """Before anything trains. A report's folder gets passed on, so the file must lie elsewhere."""
    if path.is_dir():
        raise InputError.at(option, f"{path} is a folder", "Give a file's name")
    if report is not None and path.resolve().is_relative_to(report.resolve()):
        cause = "it identifies records, and would lie in the report's folder, which gets passed on"
        raise InputError.at(option, cause, f"Give a path outside {report}")
    check_writable(path.parent)


def write_exposed(
    path: Path, game: MembershipGame, spec: Spec, runner: Runner, store: Path
) -> None:
    """A row for each candidate, the most exposed first. A group's records share its exposure."""
    candidates, recipe = game.federations.candidate_set, game.federations.recipe
    dataset, own = recipe.dataset, game.exposure(runner)
    together = (
        own if dataset.groups is None else unit_exposure(own, candidates.units)[candidates.units]
    )
    assert dataset.positions is not None
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(COLUMNS)
    with open_source(spec.data, spec.base, Store(store), recipe.model.task.reads) as catalogue:
        rows, groups = _rows(catalogue), catalogue.group_names
        order = np.lexsort((-own, candidates.units, -together))
        # Where a source keeps its test records apart, they have no row among its training records.
        order = order[rows[dataset.positions[candidates.rows[order]]] >= 0]
        for at, position in zip(order, dataset.positions[candidates.rows[order]], strict=True):
            name = catalogue.ids[position] if catalogue.ids else ""
            group = groups.names[groups.indices[position]] if groups else ""
            names = map(spreadsheet_text, (name, group))
            writer.writerow([rows[position], *names, f"{together[at]:.4g}"])
    write_file(path, text.getvalue().encode(), private=True)


def _rows(catalogue: Catalogue) -> Ints:
    if catalogue.rows is not None:
        return catalogue.rows
    if (is_test := catalogue.is_test) is None:
        return np.arange(len(catalogue))
    return np.where(is_test, -1, np.cumsum(~is_test) - 1)

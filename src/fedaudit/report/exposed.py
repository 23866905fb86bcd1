"""The list of records by exposure, for the data's owner alone. It is never part of a report."""

import csv
import io
from itertools import pairwise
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
from fedaudit.support.arrays import Ints
from fedaudit.support.outputs import FileKind

COLUMNS = ("row", "id", "group", "exposure")


def _is_exposure_list(path: Path) -> bool:
    """Tell an exposure list by its form, since a CSV file has no room for a seal."""
    with path.open(encoding="utf-8", newline="") as file:
        rows = csv.reader(file)
        if tuple(next(rows)) != COLUMNS:
            return False
        figures = [(int(row), float(exposure)) for row, _, _, exposure in rows]
    return not any(above < below for (_, above), (_, below) in pairwise(figures))


EXPOSURE_LIST = FileKind("list of exposed records", _is_exposure_list, private=True)


def write_exposed(
    path: Path, game: MembershipGame, spec: Spec, runner: Runner, store: Path
) -> None:
    """Write a row for each candidate, the most exposed first. A group shares one exposure."""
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
    EXPOSURE_LIST.write(path, text.getvalue().encode())


def _rows(catalogue: Catalogue) -> Ints:
    if catalogue.rows is not None:
        return catalogue.rows
    if (is_test := catalogue.is_test) is None:
        return np.arange(len(catalogue))
    return np.where(is_test, -1, np.cumsum(~is_test) - 1)

"""However a table, a manifest or a score file was saved, it reads as the clean file does."""

import csv
import re

import pytest

from fedaudit.data.score_file import read_scores
from fedaudit.data.toml_file import read_toml
from tests.data.samples import ROLES, as_csv, as_excel, as_parquet, patient_rows, pet_files, write


def encoded(encoding):
    return lambda rows: as_csv(rows).encode(encoding)


def cells(change, **dialect):
    return lambda rows: as_csv([[change(cell) for cell in row] for row in rows], **dialect)


def truths(yes, no):
    return cells(lambda cell: {"yes": yes, "no": no}.get(cell, cell))


def decimal_comma(cell):
    return re.sub(r"^(-?\d+)\.(\d+)$", r"\1,\2", cell)


def mixed_case(rows):
    return as_csv([[(str.upper, str.lower)[n % 2](c) for c in row] for n, row in enumerate(rows)])


def all_at_once(rows):
    rows = [[f" {decimal_comma(cell).upper()} " for cell in row] for row in rows]
    return as_csv([["Export"], [], *rows, []], delimiter=";", lineterminator="\r\n").encode(
        "utf-16"
    )


WAYS = {
    "byte order mark": encoded("utf-8-sig"),
    "UTF-16": encoded("utf-16"),
    "Windows-1252": encoded("cp1252"),
    "CRLF": lambda rows: as_csv(rows, lineterminator="\r\n"),
    "CR": lambda rows: as_csv(rows, lineterminator="\r"),
    "tabs": lambda rows: as_csv(rows, delimiter="\t"),
    "semicolons": lambda rows: as_csv(rows, delimiter=";"),
    "semicolons and decimal commas": cells(decimal_comma, delimiter=";"),
    "quoted decimal commas": cells(decimal_comma),
    "a separator line": lambda rows: "sep=;\n" + as_csv(rows, delimiter=";"),
    "all quoted": lambda rows: as_csv(rows, quoting=csv.QUOTE_ALL),
    "zeros kept for Excel": cells(lambda cell: re.sub(r"^(0\d+)$", r'="\1"', cell)),
    "a title": lambda rows: as_csv([["Export of 3 May, final"], [], *rows]),
    "a padded title": lambda rows: as_csv([["Export", *[""] * (len(rows[0]) - 1)], *rows]),
    "empty rows": lambda rows: as_csv([[], *rows[:3], [], [""] * len(rows[0]), *rows[3:], []]),
    "an empty last column": lambda rows: as_csv([[*row, ""] for row in rows]),
    "stray spaces": cells(lambda cell: f" {cell}\u00a0"),
    "letter case": mixed_case,
    "TRUE and FALSE": truths("TRUE", "FALSE"),
    "Y and N": truths("Y", "N"),
    "1 and 0": truths("1", "0"),
    "backslashes": cells(lambda cell: cell.replace("/", "\\")),
    "Excel": lambda rows: as_excel(data=[["Export"], [], *rows]),
    "Parquet": as_parquet,
    "all at once": all_at_once,
}
every_way = pytest.mark.parametrize("saved", WAYS.values(), ids=WAYS)


def meaning(data):
    arrays = (data.features, data.labels, data.groups, data.sites, data.test)
    names = (*data.class_names, *data.site_names)
    return [array.tolist() for array in arrays], [name.lower() for name in names]


@every_way
def test_a_table(tmp_path, load, saved):
    write(tmp_path, {"clean.csv": as_csv(patient_rows()), "saved.csv": saved(patient_rows())})
    assert meaning(load("saved.csv", **ROLES)) == meaning(load("clean.csv", **ROLES))


@every_way
def test_a_manifest(tmp_path, load, saved):
    images = pet_files("bilder für tests/")
    rows = [["file", "diagnosis", "patient", "hospital"]]
    for index, name in enumerate(images):
        rows.append([name, ("cat", "dog")[index // 3], f"{index:03}", "Köln"])
    write(tmp_path, {**images, "clean.csv": as_csv(rows), "saved.csv": saved(rows)})
    assert meaning(load("saved.csv", **ROLES)) == meaning(load("clean.csv", **ROLES))


@every_way
def test_a_score_file(tmp_path, saved):
    rows = [["0.25", "yes", "007"], ["-1.5", "no", "07"], ["3", "no", "Zoë"], ["1.5", "yes", "007"]]
    write(tmp_path, {"scores.csv": saved([["score", "member", "group"], *rows])})
    read = read_scores(tmp_path / "scores.csv")
    assert read.scores.tolist() == [0.25, -1.5, 3, 1.5]
    assert read.members.tolist() == [True, False, False, True]
    assert read.groups.tolist() == [0, 0, 1, 0]


def test_a_spec_that_names_an_encoding_is_not_read_in_it(tmp_path):
    write(tmp_path, {"s.toml": 'encoding = "cp1252"\nlabel = "Größe"\n'})
    assert read_toml(tmp_path / "s.toml")["label"] == "Größe"

"""Columns as clinics write them: bounds, units, times, dates, words among numbers, and codes."""

from datetime import date

import numpy as np
import pytest

from fedaudit.data.settings import DataSettings
from fedaudit.data.tables.columns import ColumnReader
from fedaudit.data.tables.reading import read_table
from fedaudit.support.errors import InputError
from tests.data.samples import as_csv

NUMBERS = [str(number) for number in range(20, 32)]


def read(cells, header="a", **keys):
    content = as_csv([["row", header], *enumerate(cells)]).encode()
    table = read_table(content, "t.csv", [header])
    return ColumnReader(table, DataSettings(source="t.csv", **keys)).checked(header)


def days(*dates):
    return [(date(*each) - date(1970, 1, 1)).days for each in dates]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["> 89", "90+", "≥95", "34", "51"], [89, 90, 95, 34, 51]),
        (["<0.01", "<0.01", "<0.01", "0.25"], [0.01, 0.01, 0.01, 0.25]),
        (["<0,5", "1,25"], [0.5, 1.25]),
        (["72.4 kg", "80kg", "65 KG", "70"], [72.4, 80, 65, 70]),
        (["72,4 kg", "80,25 kg"], [72.4, 80.25]),
        (["70 kg", "80 kg", "100 lb", "3500 g"], [70, 80, 45.359237, 3.5]),
        (["37.5 °C", "36 °C", "212 °F"], [37.5, 36, 100]),
        (["<5 mg/L", "12.5 mg/L", "7 mg/L"], [5, 12.5, 7]),
        (["4.5 x10^9/L", "11 x10^9/L"], [4.5, 11]),
        (["08:30", "23:45:36", "12:15 AM", "1:30 pm", "36:00"], [8.5, 23.76, 0.25, 13.5, 36]),
        (["2024-02", "2023/11", "08/2021"], days((2024, 2, 1), (2023, 11, 1), (2021, 8, 1))),
        (["Aug 2024", "March 2023"], days((2024, 8, 1), (2023, 3, 1))),
        (["21/08/2024", "01/02/2024"], days((2024, 8, 21), (2024, 2, 1))),
        (["8/21/2024", "1/2/2024"], days((2024, 8, 21), (2024, 1, 2))),
        (["21.08.2024", "1.2.2024"], days((2024, 8, 21), (2024, 2, 1))),
        (["8/21/24", "1/2/99"], days((2024, 8, 21), (1999, 1, 2))),
        (["1-Feb-24", "2024/3/4"], days((2024, 2, 1), (2024, 3, 4))),
        (["13/01/1970 18:00", "02/01/1970 6:00 AM"], [12.75, 1.25]),
        (["01JAN1970:12:00:00", "1970-01-02T06:00:00+06:00"], [0.5, 1]),
    ],
    ids=lambda cells: str(cells[0]),
)
def test_cells_that_are_numbers(cells, values):
    np.testing.assert_allclose(read(cells).numbers, values)


@pytest.mark.parametrize(
    "cells",
    [
        ["None", ">7", ">8", "Norm"],
        [">200", ">300", "None"],
        ["0", "1", ">1"],
        ["1a", "1b", "2a", "3c"],
        ["1st", "2nd", "3rd"],
        ["1:20", "1:40", "1:80"],
        ["[70-80)", "[80-90)"],
        ["done", "not done"],
        ["1126F", "2022F"],
        [*NUMBERS, "V45", "E11.9"],
    ],
    ids=str,
)
def test_cells_that_are_categories(cells):
    column = read(cells * 3)
    assert column.numbers is None
    assert len(column.texts.names) == len(cells)


@pytest.mark.parametrize("word", ["not done", "nicht gemacht"])
def test_a_column_that_is_mostly_a_word_keeps_its_numbers(word):
    column = read([*NUMBERS, *[word] * 50])
    assert column.numbers[:12].tolist() == list(range(20, 32))
    assert (column.texts.names, column.is_word.sum()) == (("", word), 50)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["01/02/2024", "03/04/2024"], "either of two dates.*data.date_order"),
        (["21/08/24", "13/02/23"], "either of two dates"),
        (["21/08/2024", "8/21/2024", "22/08/2024"], "row 3, .*'8/21/2024' is no date"),
        (["31/02/2024", "21/08/2024"], "'31/02/2024' is no date"),
        (["8/21/45", "8/22/99"], "'8/21/45' is no date.*four digits"),
        ([f"{n} mg/dL" for n in NUMBERS] + ["5 mmol/L"], "'5 mmol/L' is not a number of mg/dl"),
        ([*NUMBERS, "150 lb"], "'150 lb' is not a number"),
        (["1,234 g", "2,500 g"], "the mark may be a decimal mark"),
    ],
)
def test_an_ambiguous_column_is_refused_with_the_cause(cells, message):
    with pytest.raises(InputError, match=message):
        read(cells)


def test_the_spec_settles_the_order_of_dates():
    assert read(["01/02/2024"] * 2, date_order="mdy").numbers[0] == days((2024, 1, 2))[0]


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("drug_concept_id", range(1_000_000, 1_000_040)),
        ("discharge_disposition_id", range(26)),
        ("icd10", [f"C{n // 10}.{n % 10}" for n in range(1500)]),
        ("diag_1", [*range(100, 999), "V45"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_codes_are_categories_however_many_there_are(header, cells):
    column = read(cells, header)
    assert (column.numbers, len(column.texts.names)) == (None, len(cells))

"""Tables as databases, statistics packages and public repositories export them."""

import csv
import gzip
from datetime import date, timedelta

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedaudit.data.load import load_dataset
from fedaudit.data.settings import DataSettings
from fedaudit.data.tables.reading import read_table
from tests.data.samples import as_csv, as_excel, as_parquet, as_zip, label_names, warned, write

CODES = ["250.1", "250.10", "038.9", "38.9", "428", "428.0", "V45", "E11.9", "401.9"]
HEADER = ["age", "crp", "label"]
ROWS = [[30 + n * 7 % 31, n * 5 % 11 + 0.5, ("ill", "well")[n % 2]] for n in range(30)]
VALUES = [row[:2] for row in ROWS]


@pytest.fixture
def read(tmp_path, load):
    def read(content, name="t.csv", **keys):
        write(tmp_path, {name: content})
        return load(name, **{"standardize": False, **keys})

    return read


@pytest.mark.parametrize("codes", [CODES, CODES[:6]], ids=["with letters", "digits alone"])
def test_codes_keep_their_spelling(read, codes):
    data = read(as_csv([["code", "label"], *zip(codes * 5, codes * 5, strict=True)]),
                categorical=["code"],
                categories={"code": codes})  # fmt: skip
    assert label_names(data) == codes * 5
    assert data.features.argmax(axis=1).tolist() == list(range(len(codes))) * 5


def test_whole_numbers_that_pandas_saved_as_floats_are_one_class(read):
    assert read("a,label\n" + "1,1\n2,1.0\n3,2\n4,2.0\n" * 3).num_classes == 2


def numbered(*names, numbers=range(30)):
    rows = ([*[n] * len(names), *row] for n, row in zip(numbers, ROWS, strict=True))
    return [[*names, *HEADER], *rows]


SHUFFLED = [n * 7 % 30 for n in range(30)]
ROW_NUMBERS = {
    "pandas": as_csv(numbered("")),
    "pandas, shuffled": as_csv(numbered("", numbers=SHUFFLED)),
    "pandas, joined": as_csv(numbered("", numbers=[*range(15)] * 2)),
    "saved twice": as_csv(numbered("", "Unnamed: 0")),
    "saved three times": as_csv(numbered("", "Unnamed: 0.1", "Unnamed: 0")),
    "reset_index": as_csv(numbered("index", numbers=SHUFFLED)),
    "readr": as_csv(numbered("...1", numbers=range(1, 31))),
    "read.csv": as_csv(numbered("X", numbers=SHUFFLED)),
    "write.table": as_csv([HEADER, *numbered("")[1:]], delimiter=" ", quoting=csv.QUOTE_NONNUMERIC),
    "write.table with tabs": as_csv([HEADER, *numbered("")[1:]], delimiter="\t"),
    "Parquet, joined": as_parquet(numbered("__index_level_0__", numbers=[*range(15)] * 2)),
}


@pytest.mark.parametrize("content", ROW_NUMBERS.values(), ids=ROW_NUMBERS)
def test_row_numbers_are_left_out_with_a_word(read, content):
    data = read(content)
    assert data.features.tolist() == VALUES
    assert warned(data, "row numbers")


def test_a_coordinate_named_x_is_no_row_number(read):
    assert read(as_csv(numbered("X", "Y", numbers=SHUFFLED))).input_shape == (4,)


def test_a_table_with_no_header_takes_its_names_from_the_spec(read, refusal):
    assert read(as_csv(ROWS), columns=HEADER).features.tolist() == VALUES
    assert "data.columns" in refusal("t.csv")
    assert "do not match the header's 2 columns" in refusal("t.csv", columns=HEADER[1:])
    assert len(read(as_csv([HEADER, *ROWS]), columns=HEADER)) == 30


def test_columns_that_share_a_name_are_both_read(read):
    data = read(as_csv([["Complete?", "Complete?", "label"], *ROWS]), ignore=["Complete? (1)"])
    assert data.features.tolist() == [row[1:] for row in VALUES]


@pytest.mark.parametrize("form", ["%d-%b-%Y", "%d %B %Y", "%b %d, %Y", "%d%b%Y", "%Y-%b-%d"])
def test_dates_with_the_months_name(read, form):
    days = [date(1990 + n, n % 12 + 1, n % 28 + 1) for n in range(30)]
    data = read(as_csv([["seen", "label"], *([d.strftime(form), d.day % 2] for d in days)]))
    assert data.features.ravel().tolist() == [(day - date(1970, 1, 1)).days for day in days]


def test_a_web_page_under_a_spreadsheets_name_is_called_so(tmp_path, refusal):
    write(tmp_path, {"t.xls": "<html><body><table><tr><td>age</td></tr></table></body></html>"})
    assert "it is a web page" in refusal("t.xls")


@pytest.mark.parametrize("rounded", ["1.23457E+15", "1,23457E+15", "1234570000000000"])
def test_ids_that_were_rounded_to_one_value_are_pointed_out(read, refusal, rounded):
    data = read(as_csv(numbered("patient_id", numbers=[rounded] * 30)))
    assert data.features.tolist() == VALUES
    assert "rounded the ids in the column 'patient_id'" in data.parted_people
    assert "rounded" in refusal("t.csv", group="patient_id")


SITES = {
    "d/processed.north.data": as_csv(ROWS[:10]),
    "d/processed.south.data": as_csv([HEADER, *ROWS[10:20]]),
    "d/processed.west.data.gz": gzip.compress(as_csv(ROWS[20:], delimiter=";").encode()),
    "d/README.txt": "Three hospitals",
}


@pytest.mark.parametrize("source", ["d", "d.zip"])
def test_a_folder_of_like_tables_is_a_site_a_file(tmp_path, load, source):
    write(tmp_path, SITES | {"d.zip": as_zip(SITES)})
    data = load(source, standardize=False)
    assert data.features.tolist() == VALUES
    assert data.sites.tolist() == [0] * 10 + [1] * 10 + [2] * 10
    assert data.site_names == ("north", "south", "west")


def test_joined_tables_are_matched_by_the_columns_names(tmp_path, load):
    turned = [row[::-1] for row in (HEADER, *ROWS[15:])]
    write(tmp_path, {"d/a.csv": as_csv([HEADER, *ROWS[:15]]), "d/b.xlsx": as_excel(b=turned)})
    assert load("d", standardize=False).features.tolist() == VALUES


def test_files_named_train_and_test_are_the_split_and_no_sites(tmp_path, load):
    parts = {"d/test.csv": ROWS[:10], "d/train.csv": ROWS[10:]}
    write(tmp_path, {name: as_csv([HEADER, *rows]) for name, rows in parts.items()})
    data = load("d")
    assert (data.test.tolist(), data.sites) == (list(range(10)), None)


def test_a_fault_in_a_joined_table_names_its_file(tmp_path, refusal):
    broken = as_csv([HEADER, *ROWS[:3], [1, 2, ""]])
    write(tmp_path, {"d/a.csv": as_csv([HEADER, *ROWS]), "d/b.csv": broken})
    assert "b.csv, row 5, column 'label'" in refusal("d")


def test_a_site_with_a_misspelt_column_is_not_passed_over(tmp_path, refusal):
    misspelt = as_csv([["age", "crp", "lable"], *ROWS])
    write(tmp_path, {"d/a.csv": as_csv([HEADER, *ROWS]), "d/b.csv": misspelt})
    assert "not all of them have the columns label, lable" in refusal("d")


def test_an_archives_table_is_found_by_its_columns_or_named(read, load):
    codes = as_csv([["code", "meaning"], [1, "urgent"]])
    files = {"x/visits.csv": as_csv([HEADER, *ROWS]), "x/codes.csv": codes}
    assert warned(read(as_zip(files), "d.zip"), "1 table with other columns")
    files["x/old.csv"] = as_csv([HEADER, *ROWS[:10]])
    assert len(read(as_zip(files), "d.zip", table="visits.csv")) == 30


WORDS = st.sampled_from(
    [*CODES, "a;b", "a,b", "a|b", "a\tb", 'say "no"', "two\nlines", "Zoë", "Köln, Süd", "décédé"]
)


@settings(max_examples=100)
@given(
    records=st.lists(st.tuples(st.integers(-9999, 9999), WORDS, WORDS), min_size=4, max_size=12),
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    ending=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252", "mac_roman"]),
    mark=st.sampled_from(".,"),
    top=st.sampled_from(["header", "title", "row numbers", "no header"]),
    is_packed=st.booleans(),
)
def test_any_dialect_gives_the_same_records_back(
    tmp_path_factory, records, separator, quoting, ending, encoding, mark, top, is_packed
):
    records = [*records, (1, "V45", "V45"), (2, "428", "428")]
    names = ["größe", "drug", "label"]
    rows = [[f"{number / 100:.2f}".replace(".", mark), *words] for number, *words in records]
    rows = {
        "header": [names, *rows],
        "title": [["Export of 3 May"], [], names, *rows],
        "row numbers": [["", *names], *([n, *row] for n, row in enumerate(rows))],
        "no header": rows,
    }[top]
    text = as_csv(rows, delimiter=separator, quoting=quoting, lineterminator=ending)
    folder = tmp_path_factory.mktemp("dialect")
    write(folder, {"t.csv": (gzip.compress if is_packed else bytes)(text.encode(encoding))})
    drugs = sorted({drug for _, drug, _ in records})
    keys = {"categories": {"drug": drugs}, "standardize": False}
    keys |= {} if encoding.startswith("utf") else {"encoding": encoding}
    keys |= {"columns": names} if top == "no header" else {}
    data = load_dataset(DataSettings(source="t.csv", **keys), folder, 0, folder / "store")
    numbers, given_drugs, labels = zip(*records, strict=True)
    np.testing.assert_allclose(data.features[:, 0], np.array(numbers) / 100, rtol=1e-6)
    assert data.features[:, 1:].tolist() == [[own == d for d in drugs] for own in given_drugs]
    assert label_names(data) == [" ".join(label.split()) for label in labels]


def test_each_sites_file_has_its_own_decimal_mark(tmp_path, load):
    berlin = "crp;weight;label\n" + "1,974;70,5;ill\n2,125;80,5;well\n" * 10
    boston = "crp,weight,label\n" + "2.03,60.5,ill\n1.5,90.5,well\n" * 10
    write(tmp_path, {"sites/berlin.csv": berlin, "sites/boston.csv": boston})
    values = np.unique(load("sites", standardize=False).features[:, 0])
    np.testing.assert_allclose(values, [1.5, 1.974, 2.03, 2.125])


def test_one_sites_decimal_point_does_not_settle_anothers_comma(tmp_path, refusal):
    berlin = "crp;label\n" + "1,974;ill\n2,125;well\n" * 10
    boston = "crp,label\n" + "2.03,ill\n1.5,well\n" * 10
    write(tmp_path, {"sites/berlin.csv": berlin, "sites/boston.csv": boston})
    assert "may set off thousands" in refusal("sites")


def test_files_that_were_joined_with_their_byte_order_marks(read):
    data = read(("\ufeff" + as_csv([HEADER, *ROWS])) * 2)
    assert data.features.tolist() == VALUES * 2


@pytest.mark.parametrize("keys", [{}, {"categories": {"gene": ["AA", "Aa", "aa"]}}])
def test_genotypes_differ_in_letter_case(read, keys):
    data = read("gene,stage,label\n" + "AA,II,ill\nAa,ii,well\naa,III,ill\n,II,well\n" * 10, **keys)
    genes, stages = data.features[:4, :-2], data.features[:4, -2:]
    assert (len(np.unique(genes, axis=0)), stages.argmax(axis=1).tolist()) == (4, [0, 0, 1, 0])


def test_percentages_with_and_without_the_sign_are_refused(tmp_path, read, refusal):
    write(tmp_path, {"t.csv": "spo2,label\n" + "97%,0.5%\n95,0.6\n" * 10})
    assert refusal("t.csv", reads="numbers").count("has a percent sign") == 2
    assert not read("share,label\n" + "50%,ill\n0.25,well\n" * 10).warnings


@pytest.mark.parametrize("name", ["idx", "_n", "S/N", "Sr. No.", "row_nr", "seq"])
def test_a_column_that_counts_the_rows_is_no_feature(read, name):
    assert read(as_csv(numbered(name))).features.tolist() == VALUES


def test_a_number_that_starts_again_for_each_patient_is_a_feature(read):
    assert read(as_csv(numbered("seq", numbers=[1, 2, 3] * 10))).features.shape == (30, 3)


def test_durations_are_days(read):
    rows = [[timedelta(hours=12 * n), n % 2] for n in range(30)]
    data = read(as_parquet([["stay", "label"], *rows]), "t.parquet")
    assert data.features.ravel().tolist() == [n / 2 for n in range(30)]


def test_a_code_for_a_gap_is_a_blank_measurement_and_a_doubtful_class(read):
    rows = "age,label\n" + "30,1\n40,2\n50,-999\n" * 10
    keys = {"missing": ["-999"], "blank_labels": "skip"}
    assert len(read(rows, reads="numbers", **keys).features) == 20
    assert warned(read(rows, **keys), "is taken for a class")


@pytest.mark.parametrize(
    "cells",
    [
        ["['1', '16']", "['1']", "['16']"],
        ["[1, 16]", "[1]", "[16]"],
        ["1 16", "1", "16"],
        ["[ 1 16]", "[1]", "[16]"],
        ["['1' '16']", "['1']", "['16']"],
        ["[np.int64(1), np.int64(16)]", "[1.0]", "[np.str_('16')]"],
        ["('1', '16')", "(1,)", "('16',)"],
        ["{1,16}", "{1}", '{"16",NULL}'],
        ["{'16', '1'}", "frozenset({'1'})", "array(['16'], dtype='<U2')"],
        ['c("1", "16")', "1", "16"],
        ["{'1': 100.0, '16': 0.0}", "{'1': 50.0}", "{16: 80}"],
        ['{"1": true, "16": true}', '{"1": true, "16": false}', '{"1": null, "16": true}'],
        ["{'1': 1, '16': 1}", "{'1': 1.0, '16': 0.0}", "{'1': 0, '16': 1}"],
    ],
)
def test_labels_that_were_saved_as_a_list(read, cells):
    data = read(as_csv([["age", "label"], *enumerate(cells * 10)]), reads="flags")
    assert data.target_names == ("1", "16")
    assert data.targets_of(np.arange(3)).tolist() == [[1, 1], [1, 0], [0, 1]]


def test_a_quoted_label_in_a_collection_keeps_its_commas_and_an_empty_one_has_none(read):
    cells = ['{"block, left",AF}', "[\"Crohn's\", 'AF']", "{}", "set()", "[]", "character(0)"]
    data = read(as_csv([["age", "label"], *enumerate(cells * 5)]), reads="flags")
    assert data.target_names == ("AF", "block, left", "Crohn's")
    assert data.targets[:6].sum(axis=1).tolist() == [2, 2, 0, 0, 0, 0]


def test_labels_that_parquet_holds_as_lists(read):
    rows = [[n, [["AF", "MI"], ["MI"], []][n % 3]] for n in range(30)]
    data = read(as_parquet([["age", "label"], *rows]), "t.parquet", reads="flags")
    assert data.targets[:3].tolist() == [[1, 1], [0, 1], [0, 0]]


@pytest.mark.parametrize("wanted", [[], ["note"]])
@pytest.mark.parametrize("odd", ["no pain", "no pain; no fever", "no pain, no fever"])
def test_a_single_column_of_texts_is_not_split_at_its_spaces_or_marks(wanted, odd):
    texts = [odd, *(f"seen on day {day} with a cough" for day in range(30))]
    table = read_table(as_csv([["note"], *zip(texts, strict=True)]).encode(), "t.csv", wanted)
    assert table["note"].tolist() == texts

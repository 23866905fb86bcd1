import datetime

import numpy as np
import pytest
from sklearn.preprocessing import StandardScaler

from fedaudit.data.naming import id_key
from tests.data.samples import ROLES, as_csv, as_excel, as_parquet, patient_rows, warned, write


@pytest.fixture
def save(tmp_path):
    def save(rows=None, **columns):
        """The rows, or these columns beside a label and a split that tests the last four rows."""
        if rows is None:
            count = len(next(iter(columns.values())))
            columns["label"] = [row % 2 for row in range(count)]
            columns["split"] = ["train"] * (count - 4) + ["test"] * 4
            rows = [list(columns), *zip(*columns.values(), strict=True)]
        write(tmp_path, {"t.csv": as_csv(rows)})
        return "t.csv"

    return save


def test_roles_are_read_and_are_never_features(save, load):
    header, *rows = patient_rows()
    source = save([["visit", *header], *([100 + n, *row] for n, row in enumerate(rows))])
    data = load(source, **ROLES, id="visit", ignore=["weight", "blood"], standardize=False)
    assert data.features.tolist() == [[30 + visit, visit % 3 == 0] for visit in range(24)]
    assert data.groups.tolist() == [visit // 2 for visit in range(24)]
    assert data.sites.tolist() == [0] * 12 + [1] * 12
    assert (data.class_names, data.site_names) == (("benign", "malignant"), ("Köln", "Zürich"))


def test_a_role_cannot_be_asked_for_as_a_feature(save, refusal):
    message = refusal(save(patient_rows()), **ROLES, features=["age", "patient"])
    assert "'patient' has another role" in message


def test_an_id_that_the_spec_forgot_is_left_out_and_pointed_out(save, load):
    data = load(save(patient_id=np.arange(60) // 2, age=np.arange(60)))
    assert data.input_shape == (1,)
    assert warned(data, "look like ids")
    assert 'data.group = "patient_id"' in data.parted_people


def test_numbers_are_scaled_as_by_a_scaler_fitted_on_the_test_records(save, load):
    values = np.random.default_rng(0).normal(50, 9, (12, 2))
    data = load(save(a=values[:, 0], b=values[:, 1]))
    expected = StandardScaler().fit(values[-4:]).transform(values)
    np.testing.assert_allclose(data.features, expected, rtol=1e-5)


def test_a_training_record_changes_no_other_records_features(save, load):
    usual = load(save(a=[1, 2, 3, 4, 5, 6], b=[1, 2, 3, 4, 5, 6], c=list("xyxyxy")))
    source = save(a=[9e9, 2, 3, 4, 5, 6], b=["", 2, 3, 4, 5, 6], c=list("zyxyxy"))
    extreme = load(source, for_proof=True)
    np.testing.assert_array_equal(usual.features[1:], extreme.features[1:])


@pytest.mark.parametrize("gap", ["", "NA", "n/a", "NaN", "?", "NULL", "-", "-999"])
def test_a_gap_sits_at_the_centre_and_is_marked(save, load, gap):
    data = load(save(a=[gap, 3, 1, 3, gap, gap]), missing=["-999"])
    assert data.features.tolist() == [[0, 1], [1, 0], [-1, 0], [1, 0], [0, 1], [0, 1]]


def test_a_constant_column_is_all_zeros(save, load):
    np.testing.assert_allclose(load(save(a=[0.1] * 7)).features, 0, atol=1e-6)


def test_codes_can_be_declared_categories(save, load):
    data = load(save(ward=[10, 2, 2, 10, 2, 10]), categorical=["Ward"])
    assert data.features[:2].tolist() == [[0, 1], [1, 0]]


def test_the_spec_can_list_the_categories_in_its_own_order(save, load):
    source = save(blood=["AB", "O", "", "A", "b", "A", "B"])
    listed = load(source, categories={"blood": ["O", "A", "B", "AB"]})
    assert listed.features[:5].tolist() == [
        [0, 0, 0, 1],
        [1, 0, 0, 0],
        [0, 0, 0, 0],
        [0, 1, 0, 0],
        [0, 0, 1, 0],
    ]
    assert not listed.warnings


def test_a_category_that_the_spec_does_not_list_is_refused(save, refusal):
    message = refusal(save(stage=[1, 2, 3, 1, 2, 1]), categories={"stage": [1, 2]})
    assert "row 4, column 'stage': '3' is not among" in message


def test_letters_are_not_mistaken_for_no(save, load):
    assert load(save(grade=list("NFNFNF"))).input_shape == (2,)


@pytest.mark.parametrize(
    ("text", "value"),
    [("1,234.5", 1234.5), ("1.234,5", 1234.5), ("1 234,5", 1234.5), ("−2", -2), ("1e3", 1000),
     ("$3.50", 3.5), ("(4)", -4), ("25%", 0.25), (".5", 0.5), ("2.5-", -2.5), ("１２", 12)],
)  # fmt: skip
def test_numbers_as_people_write_them(save, load, text, value):
    assert load(save(a=[text, 0, 1, 1, 2, 2]), standardize=False).features[0, 0] == value


def test_a_doubtful_mark_is_refused_until_the_spec_settles_it(save, load, refusal):
    source = save(a=["1,234", 1, 2, 3, 4, 5])
    assert "row 2, column 'a': in '1,234', the mark may be" in refusal(source)
    assert load(source, decimal=".", standardize=False).features[0, 0] == 1234
    assert load(source, decimal=",", standardize=False).features[0, 0] == np.float32(1.234)


def test_free_text_is_refused(save, refusal):
    assert "data.ignore" in refusal(save(remark=[f"note {row}" for row in range(30)]))


def test_all_faults_come_at_once_with_file_row_and_remedy(save, refusal):
    rows = patient_rows()
    rows[2][6] = rows[9][6] = ""
    rows[3][0] = "N/A"
    rows[4][2] = "forty"
    rows[5].append("stray")
    rows[7][3] = "1e99"
    faults = refusal(save([["Export"], [], *rows]), **{**ROLES, "site": "hospitl"}).splitlines()
    expected = [
        ("t.csv, row 8: the cells do not match", "put quotes"),
        ("t.csv, rows 5, 12, column 'diagnosis': the label is missing", "Fill it in"),
        ("t.csv, row 6, column 'patient': the group is missing", "Fill it in"),
        ("t.csv: it has no column 'hospitl'", "Use 'hospital'"),
        ("t.csv, row 7, column 'age': 'forty' is not a number", "Mend the cell"),
        ("t.csv, row 10, column 'weight': '1e99' is too large", "Mend the cell"),
    ]
    for fault, (cause, remedy) in zip(faults, expected, strict=True):
        assert cause in fault
        assert remedy in fault


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty"),
        (b"a,label\n", "a header but no rows"),
        (b"1,0\n2,1\n", "Add a header"),
        (b"a,Label ,label\n1,2,0\n", "2 columns are named 'label'"),
        (b"a,b\n1,0\n2,1\n", "Set data.label to one of: a, b"),
        (b"label\n0\n1\n", "no column is left"),
        (b"a,label\n1,x\n2,x\n", "1 class"),
        (b"a,label\n" + b"".join(b"1,%d\n" % row for row in range(50)), "into bands"),
        (b'a,label\n1,0\n"2,1\n3,0\n', "row 3: the quotation marks of a cell"),
        (b"a,label\n1,0\n2,1\n3,0\nTotal: 3\n", "row 5: the cells do not match"),
        (b"\xd0\xcf\x11\xe0 old", "Excel 97"),
        (bytes(range(256)), "not text"),
    ],
)
def test_a_file_that_is_no_table_of_records_is_refused(tmp_path, refusal, content, message):
    write(tmp_path, {"t.csv": content})
    assert message in refusal("t.csv")


@pytest.mark.parametrize(
    "classes",
    [
        [["very mild", "Very_Mild", "very-mild.", "VeryMild"], ["A+"], ["A-"], ["1-2"], ["12"]],
        [["0", "0.0"], ["0.5", ".5", "0.50", "0,5"], ["1", "01", "1.00"], ["unknown"]],
        [["yes", "TRUE"], ["no", "False"], ["'maybe'", "maybe"]],
        [["250.1"], ["250.10"], ["038"], ["38"]],
        [["1.1"], ["1.9"], ["1.10"]],
    ],
)
def test_one_value_however_it_is_spelt_is_one_label(save, load, classes):
    labels = [(text, kind) for kind, spellings in enumerate(classes) for text in spellings] * 3
    data = load(save([["a", "label"], *((kind, text) for text, kind in labels)]))
    assert data.num_classes == len(classes)
    assert len({*zip(data.labels.tolist(), (kind for _, kind in labels), strict=True)}) == len(
        classes
    )


def test_no_warning_names_a_class_or_a_site(save, load):
    rows = [[n, ("038", "38", "V45")[n % 2 + 2 * (n == 0)], ("007", "7")[n % 2]] for n in range(30)]
    data = load(save([["a", "label", "site"], *rows]), site="site")
    assert len(data.warnings) == 3
    assert not any(name in " ".join(data.warnings) for name in ("38", "V45", "007"))


def test_ids_that_a_spreadsheet_rounded_are_refused(save, refusal):
    assert "rounded" in refusal(save(mrn=["1.23E+15"] * 6, a=range(6)), group="mrn")


def test_lines_that_are_not_read_are_counted(save, load):
    rows = patient_rows()
    data = load(save([["Export"], *rows, *rows]), **ROLES)
    assert len(data) == 48
    assert warned(data, "1 line above the table's header")
    assert warned(data, "1 row repeating the header")


@pytest.mark.parametrize(
    ("encoding", "sites"),
    [
        ("cp1251", ("Казань", "Москва")),
        ("gbk", ("上海", "北京医院")),
        ("utf-16-le", ("décédé", "été")),
    ],
)
def test_another_encoding_is_read_once_it_is_named(tmp_path, load, refusal, encoding, sites):
    rows = [["a", "label", "site"], *([n, n % 2, sites[n // 10]] for n in range(20))]
    write(tmp_path, {"t.csv": as_csv(rows).encode(encoding)})
    assert load("t.csv", site="site", encoding=encoding).site_names == sites
    assert "not text in utf-8" in refusal("t.csv", encoding="utf-8")


def test_a_cell_of_any_length_is_read(save, load):
    assert len(load(save(a=range(6), note=["word " * 40_000] * 6))) == 6


def test_an_encoding_that_was_guessed_is_named(tmp_path, load):
    write(tmp_path, {"t.csv": as_csv(patient_rows()).encode("cp1252")})
    assert warned(load("t.csv", **ROLES), "read as Windows-1252")
    assert not warned(load("t.csv", **ROLES, encoding="cp1252"), "Windows-1252")


@pytest.mark.parametrize("name", ["klingon", "base64", "a\0"])
def test_an_unknown_encoding_is_refused(load, name):
    with pytest.raises(ValueError, match="not an encoding"):
        load("t.csv", encoding=name)


def test_rows_swallowed_by_stray_quotes_are_pointed_out(tmp_path, load):
    write(tmp_path, {"t.csv": 'a,size,label\n1,"tall,0\n2,short",1\n3,x,0\n4,x,1\n5,x,0\n'})
    assert warned(load("t.csv"), "stray quotation marks")


def test_a_key_that_the_source_has_no_use_for_is_pointed_out(save, load):
    assert warned(load(save(a=range(6)), image_size=32), "no use for data.image_size")


@pytest.mark.parametrize("saved", [lambda rows: as_excel(data=rows), as_parquet])
def test_typed_cells_keep_their_values(tmp_path, load, saved):
    rows = [[1.234, bool(n % 2), datetime.date(1970, 1, 3), n % 2] for n in range(6)]
    write(tmp_path, {"t.data": saved([["dose", "smoker", "seen", "label"], *rows])})
    np.testing.assert_allclose(load("t.data", standardize=False).features[1], [1.234, 1, 2])


def test_a_workbooks_sheet_is_found_or_asked_for(tmp_path, load, refusal):
    rows = patient_rows()
    write(tmp_path, {"one.xlsx": as_excel(about=[["Made in May"]], visits=rows)})
    write(tmp_path, {"two.xlsx": as_excel(old=rows[:13], new=rows)})
    assert warned(load("one.xlsx", **ROLES), "only 'visits' was read")
    assert "'old', 'new' all hold tables" in refusal("two.xlsx", **ROLES)
    assert len(load("two.xlsx", **ROLES, sheet="Old")) == 12


def test_formulas_with_no_stored_result_are_pointed_out(tmp_path, load):
    rows = [["a", "twice", "label"], *([n, f"=A{n + 2}*2", n % 2] for n in range(10))]
    write(tmp_path, {"t.xlsx": as_excel(sheet=rows)})
    assert warned(load("t.xlsx"), "tell the model nothing: twice")


def test_a_record_is_not_taken_for_a_missing_header(save, load, refusal):
    rows = [[n + 0.5, "xy"[n % 2]] for n in range(10)]
    assert "row 1: it holds a record" in refusal(save(rows), label="outcome")
    assert len(load(save([[400.5, "outcome"], *rows]), label="outcome")) == 10


def test_the_index_that_pandas_saves_is_no_feature(tmp_path, load):
    rows = [["a", "label", "__index_level_0__"], *([n % 3, n % 2, 7 * n] for n in range(10))]
    write(tmp_path, {"t.parquet": as_parquet(rows)})
    assert load("t.parquet").input_shape == (1,)


def test_a_negative_id_is_another_persons():
    assert len({id_key(text) for text in ("-7", "-007", "-7.0")}) == 1
    assert id_key("-7") != id_key("7")

"""What a table gives the tasks other than classification, and a model that reads text."""

import numpy as np
import pytest

from fedaudit.data.load import load_dataset
from fedaudit.data.settings import DataSettings
from fedaudit.support.errors import InputError
from tests.data.samples import as_csv, label_names, warned, write

ROWS = np.arange(24)
FINDINGS = ["Edema|Mass", "No Finding", "Mass", "mass | Nodule"] * 6


@pytest.fixture
def read(tmp_path, store):
    def read(reads, columns, tokenizer=None, **keys):
        columns = {"dose": ROWS % 5, **columns}
        write(tmp_path, {"t.csv": as_csv([list(columns), *zip(*columns.values(), strict=True)])})
        settings = DataSettings(source="t.csv", **keys)
        return load_dataset(settings, tmp_path, 0, store, reads, tokenizer)

    return read


def test_several_columns_of_flags_with_blanks(read):
    data = read("flags", {"a": ["yes", "no", ""] * 8, "b": ROWS % 2}, label=["b", "a"])
    np.testing.assert_array_equal(data.targets[:3], [[0, 1], [1, 0], [0, np.nan]])
    assert (data.target_names, data.input_shape) == (("b", "a"), (1,))
    assert warned(data, "8 blank labels")


def test_labels_joined_in_one_cell(read):
    data = read("flags", {"label": FINDINGS})
    assert data.target_names == ("Edema", "Mass", "Nodule")
    assert data.targets[:4].tolist() == [[1, 1, 0], [0, 0, 0], [0, 1, 0], [0, 1, 1]]
    assert label_names(data)[:4] == ["Edema", "no label", "Mass", "Nodule"]
    listed = read("flags", {"label": FINDINGS}, classes=["Nodule", "Mass", "Edema", "Hernia"])
    assert listed.targets[0].tolist() == [0, 1, 1, 0]


def test_a_time_and_an_event_keep_their_values(read):
    columns = {"time": ROWS * 1.5, "event": ["yes", "no"] * 12}
    data = read("numbers", columns, label=["time", "event"])
    assert data.targets.tolist() == [[row * 1.5, 1 - row % 2] for row in ROWS]
    assert np.bincount(data.labels).tolist() == [6] * 4
    assert data.input_shape == (1,)


def test_other_targets_make_another_data_set(read):
    first, second = (read("numbers", {"label": ROWS * scale}) for scale in (1, 2))
    assert first.labels.tolist() == second.labels.tolist()
    assert first.fingerprint != second.fingerprint


@pytest.mark.parametrize(
    ("reads", "cell", "message"),
    [
        ("flags", "2", "row 2, column 'b': '2' says neither yes nor no"),
        ("numbers", "long", "row 2, column 'b': 'long' is no number"),
        ("numbers", "", "row 2, column 'b': the label is missing"),
        ("class", "1", "multi-label"),
    ],
)
def test_a_target_that_does_not_suit_the_task_is_refused(read, reads, cell, message):
    with pytest.raises(InputError, match=message):
        read(reads, {"a": ROWS % 2, "b": [cell, *ROWS[1:] % 2]}, label=["a", "b"])


@pytest.mark.parametrize(
    ("columns", "label", "message"),
    [
        ({"days": ROWS % 10 + 1}, "days", 'task.name = "regression"'),
        ({"findings": FINDINGS}, "findings", 'task.name = "multi-label"'),
    ],
)
def test_another_task_is_never_audited_as_classes_in_silence(read, columns, label, message):
    data = read("class", columns, label=label)
    assert message in data.other_task
    assert not read("class", columns, label=label, classes=list(data.class_names)).other_task


def test_an_event_beside_a_time_is_pointed_out(read):
    assert warned(read("class", {"time": ROWS, "event": ROWS % 2}, label="event"), "survival")


@pytest.mark.parametrize(("label", "form"), [("label", "{:.1f}"), ("weight", "{:.1f} kg")])
def test_a_rounded_measurement_is_refused_as_classes(tmp_path, refusal, label, form):
    rows = [[0, form.format(value)] for value in np.random.default_rng(0).normal(7, 1, 400)]
    write(tmp_path, {"t.csv": as_csv([["a", label], *rows])})
    assert 'task.name = "regression"' in refusal("t.csv", label=label)


def test_codes_with_a_decimal_point_are_classes(tmp_path, load):
    codes = ["250.01", "250.02", *(f"{400 + 7 * n}.9" for n in range(30))] * 10
    write(tmp_path, {"t.csv": as_csv([["a", "label"], *([0, code] for code in codes)])})
    assert not load("t.csv").other_task


def test_listed_classes_give_the_order_of_the_outputs(read):
    data = read("class", {"label": ["a", "b"] * 12}, classes=["c", "B", "a"])
    assert data.labels[:2].tolist() == [2, 1]


@pytest.mark.parametrize("reads", ["class", "tokens"])
def test_text_reaches_the_tokenizer_as_it_was_written(read, reads):
    notes, seen = [f'007, "Zoë"\nline  {row}' for row in ROWS], []

    def tokenizer(texts):
        seen.extend(texts)
        return np.array([[len(text), int(text.split()[-1])] for text in texts])

    columns = {"note": notes} | ({"label": ROWS % 2} if reads == "class" else {})
    data = read(reads, columns, tokenizer, text="note")
    assert seen == notes
    assert data.inputs(ROWS)[:, 1].tolist() == ROWS.tolist()
    assert warned(data, "not the columns dose")
    with pytest.raises(InputError, match="no tokenizer"):
        read(reads, columns, text="note")

"""The inputs file, and the model and records that `prepare` hands a site."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import fedaudit
from fedaudit.data.load import load_dataset
from fedaudit.data.settings import DataSettings
from fedaudit.data.tables.inputs_file import InputsFile
from fedaudit.site.prepare import write_inputs
from tests.helpers import command

ROLES = {"label": "outcome", "group": "patient"}


def stays(count=600):
    rng, rows = np.random.default_rng(0), np.arange(count)
    columns = {
        "patient": rows // 2,
        "weight": [f"{value:.3f}1 kg" for value in rng.normal(75, 9, count)],
        "icd": [f"Q{row // 2}" if row % 20 < 2 else f"E{rng.integers(5)}" for row in rows],
        "sex": np.array(["F", "M"])[rows // 2 % 2],
        "outcome": np.where(rows < 300, rows % 2, rows % 3),
    }
    return pd.DataFrame(columns)


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Writes the inputs of all the stays, and gives the spec of a site with some table."""
    monkeypatch.chdir(tmp_path)
    stays().to_csv("all.csv", index=False)
    write_inputs({"data": {"source": "all.csv", **ROLES}}, Path("inputs.json"))

    def site(table, **keys):
        table.to_csv("site.csv", index=False, **keys)
        return {"data": {"source": "site.csv", "inputs": "inputs.json", **ROLES}}

    return site


def loaded(tables, **options):
    return load_dataset(DataSettings(**tables["data"], **options), Path(), 0, Path("store"))


def inputs_of(records):
    return torch.stack([records[row][0] for row in range(len(records))]).numpy()


def test_each_site_gets_the_inputs_the_classes_and_the_split_of_the_audit(site):
    audited = loaded({"data": {"source": "all.csv", **ROLES}}, for_proof=True)
    north = fedaudit.prepare(site(stays()[:300].iloc[:, ::-1], sep=";"))
    train, test = (rows[rows < 300] for rows in (audited.train, audited.test))
    np.testing.assert_array_equal(inputs_of(north.train_set), audited.features[train])
    np.testing.assert_array_equal(inputs_of(north.test_set), audited.features[test])
    assert north.groups.tolist() == (train // 2).tolist()
    assert north.model(north.train_set[0][0][None]).shape == (1, 3)  # It has no third class.


def test_a_server_with_no_records_gets_the_same_starting_model(site):
    spec = site(stays()[300:])
    weights = fedaudit.prepare(spec).model.state_dict()
    Path("site.csv").unlink()
    torch.testing.assert_close(fedaudit.prepare_model(spec).state_dict(), weights)


def test_no_training_record_changes_the_file(site):
    first, table = Path("inputs.json").read_bytes(), stays()
    table.loc[loaded({"data": {"source": "all.csv", **ROLES}}).train[::7], ["icd", "weight"]] = (
        "Z99",
        "9000 g",
    )
    table.to_csv("all.csv", index=False)
    write_inputs({"data": {"source": "all.csv", **ROLES}}, Path("inputs.json"))
    assert Path("inputs.json").read_bytes() == first
    assert b"Q" not in first


def test_the_records_that_the_file_was_made_from_are_never_trained_on(site):
    fitted = loaded({"data": {"source": "all.csv", **ROLES}}).test
    data = loaded(site(stays().assign(split=["train"] * 560 + ["test"] * 40)))
    assert data.test.tolist() == sorted({*fitted, *range(560, 600)})
    assert any("inputs file was made" in warning for warning in data.warnings)
    assert not data.fitted_on_training


def test_a_patients_part_stays_the_same_as_a_site_adds_patients(site):
    others = stays(1000).assign(patient=np.arange(1000) // 2 + 5000, weight=np.arange(1000))
    before, after = (loaded(site(others[:count])).test for count in (800, 1000))
    assert before.tolist() == after[after < 800].tolist()
    assert 150 < len(after) < 250


def test_a_file_from_protected_records_says_so_and_voids_an_epsilon(site, capsys):
    Path("all.toml").write_text('[data]\nsource = "all.csv"\nlabel = "outcome"\n')
    status, printed, _ = command(capsys, "inputs", "all.toml", "--all-records")
    assert status == 0
    assert "as sensitive as they are" in " ".join(printed.split())
    assert "as sensitive as they are" in json.loads(Path("inputs.json").read_text())["notice"]
    assert "protected records" in loaded(site(stays())).fitted_on_training[0]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (stays().drop(columns="icd"), "no column 'icd' for data.inputs"),
        (stays().replace({"F": "female", "M": "male"}), "the inputs file expects F, M"),
        (stays().assign(weight="5 mmol/L"), "expects numbers kg"),
        (stays().assign(outcome=np.arange(600) % 4), "classes of data.inputs: it lacks '3'"),
    ],
    ids=["a column", "spelling", "unit", "class"],
)
def test_a_table_that_does_not_fit_the_file_is_refused(site, table, message):
    with pytest.raises(fedaudit.InputError, match=message):
        fedaudit.prepare(site(table))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "Upgrade fedaudit"),
        ("fedaudit-inputs", "other", "not an inputs file"),
        ('"columns"', "", "not whole JSON"),
        ('"kind":"number"', '"kind":"numbr"', r"columns\[0\].kind"),
    ],
)
def test_a_damaged_or_later_file_is_refused(site, old, new, message):
    Path("inputs.json").write_text(Path("inputs.json").read_text().replace(old, new))
    with pytest.raises(fedaudit.InputError, match=message):
        fedaudit.prepare(site(stays()))


def test_the_file_never_replaces_the_table(site):
    with pytest.raises(fedaudit.InputError, match="would be lost"):
        write_inputs({"data": {"source": "all.csv", **ROLES}}, Path("all.csv"))


def test_a_file_of_version_1_gives_the_same_inputs_and_split_as_ever(site):
    sample = Path(__file__).with_name("inputs-v1.json")
    assert InputsFile.read(sample).width == 80
    data = loaded({"data": site(stays())["data"] | {"inputs": str(sample)}})
    assert (np.flatnonzero(data.features[0]).tolist(), data.test[:4].tolist()) == (
        [0, 39, 78],
        [42, 43, 54, 55],
    )
    np.testing.assert_allclose(
        data.features[0][data.features[0] != 0], [0.284491, -1.456846, 1], 1e-5
    )

import json
import re
import tomllib
from pathlib import Path

import numpy as np
import pytest

from tests.data.samples import ROLES, as_csv, as_image, as_npz, as_zip, noise, write
from tests.helpers import command, plan

ROWS = np.arange(120)


@pytest.fixture
def init(tmp_path, monkeypatch, capsys):
    """Saves the files, runs `init`, and gives the spec's tables and what was printed."""
    monkeypatch.chdir(tmp_path)

    def init(source, files, *options):
        write(tmp_path, files)
        status, printed, errors = command(capsys, "init", source, *options)
        assert (status, errors) == (0, "")
        (spec,) = tmp_path.rglob("*.toml")
        assert plan(spec).jobs()
        return tomllib.loads(spec.read_text("utf-8")), printed

    return init


def table(**columns):
    return as_csv([list(columns), *zip(*columns.values(), strict=True)])


def visits(**others):
    return table(
        patient=[f"{row // 3:04}" for row in ROWS],
        hospital=np.array(["North", "South", "[bold]West"])[ROWS // 40],
        diagnosis=np.where(ROWS % 8 == 0, "ill", "well"),
        dose=np.random.default_rng(0).normal(size=len(ROWS)),
        **others,
    )


def test_it_says_what_it_guessed_and_found(init):
    spec, printed = init("visits.csv", {"visits.csv": visits()})
    assert spec["data"] == {"source": "visits.csv", **ROLES, "test_fraction": 0.2}
    assert spec["federation"]["partition"] == "site"
    assert {"membership", "reconstruction"} <= spec.keys()
    for fact in (
        "Guessed label: diagnosis",
        "Guessed group: patient",
        "2 classes: ill (15), well (105)",
        "the largest is 7 times the smallest",
        "3 sites: [bold]West (40), North (40), South (40)",
        "40 groups, of 3.0 records",
    ):
        assert fact in printed


@pytest.mark.parametrize(
    "names",
    [
        ("Subject ID", "Centre", "Outcome"),
        ("customerId", "branch_code", "y"),
        ("MRN", "site", "Dx"),
    ],
)
def test_columns_are_known_by_their_usual_names(init, names):
    text = visits().replace("patient,hospital,diagnosis", ",".join(names))
    spec, _ = init("t.csv", {"t.csv": text})
    assert tuple(spec["data"][key] for key in ("group", "site", "label")) == names


def test_columns_that_would_spoil_the_audit_are_ignored(init):
    text = visits(
        visit_id=ROWS + 500,
        remark=[f"seen by {row}" for row in ROWS],
        is_ill=ROWS % 8 == 0,
        city=ROWS // 40,
        stage=np.array(["1", "2", "3", "2", "3b"])[ROWS % 5],
    )
    data = init("t.csv", {"t.csv": text})[0]["data"]
    assert (data["id"], data["categorical"]) == ("visit_id", ["stage"])
    assert data["ignore"] == ["remark", "is_ill", "city"]


def test_an_outcome_is_the_label_wherever_it_stands(init):
    text = table(readmitted=ROWS % 2, dose=ROWS / 7, referral=[f"R{row % 5}" for row in ROWS])
    assert init("t.csv", {"t.csv": text})[0]["data"]["label"] == "readmitted"


def test_the_user_can_overrule_a_guess(init):
    spec, printed = init("t.csv", {"t.csv": visits(died=ROWS % 2)}, "--label", "died", "--site", "")
    assert (spec["data"]["label"], spec["data"]["group"]) == ("died", "patient")
    assert "site" not in spec["data"]
    assert "Guessed label" not in printed


def test_a_manifest_in_a_zip(init):
    files = {f"scans/{row}.png": as_image(noise(40, 40, seed=row)) for row in range(24)}
    manifest = table(file=list(files), label=ROWS[:24] // 12, scan=ROWS[:24] // 2)
    spec, _ = init("d.zip", {"d.zip": as_zip(files | {"manifest.csv": manifest})})
    assert (spec["data"]["group"], spec["data"]["image_size"]) == ("scan", 32)
    assert spec["model"]["name"] == "cnn"


def test_a_manifest_that_leaves_out_the_extensions(init):
    names = [f"ISIC_{row}" for row in range(24)]
    files = {f"d/images/{name}.jpg": as_image(noise(4, 4), "JPEG") for name in names}
    files["d/metadata.csv"] = table(photo=names, dx=ROWS[:24] // 12, PATID=ROWS[:24] % 18)
    spec, printed = init("d", files)
    assert (spec["data"]["label"], spec["data"]["group"]) == ("dx", "PATID")
    assert "a manifest of image files, with 24 images" in printed


def test_a_study_of_a_few_people_is_grouped_and_said_to_be_too_small(tmp_path, capsys):
    write(tmp_path, {"t.csv": table(subject=ROWS // 15, dose=ROWS / 7, label=ROWS % 2)})
    _, printed, _ = command(capsys, "init", tmp_path / "t.csv", "--out", tmp_path / "audit.toml")
    assert "Guessed group: subject" in printed
    assert "With 6 groups to train on" in printed


def test_folders_of_people_inside_the_classes(init):
    files = {f"d/{row // 12}/p{row // 2}/{row}.png": as_image(noise(4, 4)) for row in range(24)}
    assert init("d", files)[0]["data"]["group"] == "folder"


def test_a_large_archive_of_rows_is_sampled_and_standardised(init):
    rows = np.arange(20_000)
    content = as_npz(x=noise(len(rows), 2), y=rows % 2, patient_ids=rows // 2)
    data = init("d.npz", {"d.npz": content})[0]["data"]
    assert (data["limit"], data["standardize"], data["group"]) == (8000, True, "patient_ids")


def test_the_source_is_relative_to_the_spec(init):
    files = {f'my "pets"/{row % 2}/{row}.png': as_image(noise(4, 4)) for row in range(20)}
    spec, _ = init('my "pets"', files, "--out", "specs/first.toml")
    assert spec["data"]["source"] == '../my "pets"'


@pytest.mark.slow
def test_the_spec_runs_to_a_report_on_the_real_sites(init, capsys):
    init("t.csv", {"t.csv": visits()})
    spec = Path("audit.toml")
    text = spec.read_text().replace("reference_models = 16", "reference_models = 2")
    spec.write_text(text.replace("[reconstruction]", "[reconstruction]\nsteps = 1\nrounds = [1]"))
    status, _, _ = command(capsys, "run", spec, "--out", "report", "--workers", 1)
    assert status == 4
    findings = json.loads(Path("report/report.json").read_text("utf-8"))["arms"][0]["findings"]
    members = [found for found in findings if found["question"] == "membership"]
    assert members[0]["clients"] == []  # Each site has too few patients for a figure of its own.
    assert {(f["unit"], f["groups"]["name"]) for f in members} == {("group", "whole groups")}


def test_the_commented_defence_works_once_uncommented(init):
    init("t.csv", {"t.csv": visits()})
    spec = Path("audit.toml")
    spec.write_text(re.sub(r"(?m)^# (\[\[|name|clip|noise)", r"\1", spec.read_text()))
    assert len(plan(spec).arms) == 2


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"t.csv": visits(), "audit.toml": "mine"}, "never overwrites"),
        ({"t.csv": visits().replace("ill", "", 1)}, "row 2, column 'diagnosis': the label is"),
        ({"t.csv": table(a=ROWS, b=ROWS)}, "--label"),
    ],
    ids=["the spec exists", "a bad row", "no label"],
)
def test_a_refusal_changes_no_file(tmp_path, capsys, files, message):
    write(tmp_path, files)
    status, *said = command(capsys, "init", tmp_path / "t.csv", "--out", tmp_path / "audit.toml")
    assert status == 2
    assert message in "".join(said)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files


def test_the_remedy_for_a_gap_can_be_given_to_init(init):
    crp = ["<0.5", *np.random.default_rng(0).random(len(ROWS) - 1)]
    files = {"t.csv": visits(crp=crp).replace("ill", "", 1)}
    spec, _ = init("t.csv", files, "--missing", "<0.5", "--blank-labels", "skip")
    assert (spec["data"]["missing"], spec["data"]["blank_labels"]) == (["<0.5"], "skip")


@pytest.mark.parametrize(
    ("others", "hidden"),
    [
        ({"Sex": ROWS % 2, "hiv_status": ROWS == 0, "race": ROWS % 3}, ["race", "Sex"]),
        ({}, ["dose"]),
    ],
)
def test_it_proposes_columns_to_hide_that_cannot_simply_be_guessed(init, others, hidden):
    columns = {"dose": np.sin(np.arange(240)), "label": np.arange(240) // 5 % 2}
    columns |= {name: np.tile(values, 2) for name, values in others.items()}
    spec, _ = init("t.csv", {"t.csv": table(**columns)})
    assert (spec["attribute"]["columns"], spec["policy"]["max_attribute_gain"]) == (hidden, 0.1)

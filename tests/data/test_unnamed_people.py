"""A person who recurs is found by the data's structure, under any name and in any path."""

import re

import numpy as np
import pytest

from tests.data.samples import as_csv, as_image, as_npz, noise, write
from tests.helpers import command

PEOPLE, ROWS = 100, 300
RNG = np.random.default_rng(0)
WHO = RNG.integers(PEOPLE, size=ROWS)
SEX, AGE = RNG.choice(["f", "m"], PEOPLE), RNG.integers(20, 90, PEOPLE)
OWN = {"sex": SEX[WHO], "age": AGE[WHO]}
BORN = [f"{who * 7 % 15 + 13}.{who % 12 + 1:02}.{1930 + who // 2}" for who in WHO]
PULSE = RNG.integers(50, 120, ROWS)
REST = {"dose": RNG.normal(size=ROWS), "label": RNG.integers(2, size=ROWS)}


def save(folder, columns):
    columns = {**columns, **REST}
    write(folder, {"t.csv": as_csv([list(columns), *zip(*columns.values(), strict=True)])})


@pytest.fixture
def parted(tmp_path, load):
    def parted(columns, **keys):
        save(tmp_path, columns)
        return load("t.csv", **keys).parted_people

    return parted


@pytest.mark.parametrize(
    "columns",
    [
        {"kq": WHO, **OWN},
        {"kq": WHO, "sex": SEX[WHO]},
        {"birth_date": BORN, "sex": SEX[WHO], "height": 2 * AGE[WHO]},
        {"kq": WHO, "pitch": RNG.normal(size=PEOPLE)[WHO] + 0.2 * RNG.normal(size=ROWS)},
        {"kq": RNG.integers(10**7, 10**8, PEOPLE)[WHO]},
        {"kq": [f"H-{who:04}" for who in WHO]},
        *({header: WHO} for header in ("owner_id", "IPP", "Fallnummer", "ID_doente")),
    ],
)
def test_a_person_is_found_under_any_name(parted, columns):
    header = next(iter(columns))
    assert f'data.group = "{header}"' in parted(columns)
    assert not parted(columns, group=header)


@pytest.mark.parametrize(
    "columns",
    [
        {"pulse": PULSE, "period": 60 / PULSE, "is_fast": PULSE > 90},
        {"dob": BORN, "age": 90 - WHO // 2, "is_old": WHO < 40},
        {"platelets": (150 + WHO) * 1000},
        {"kq": WHO, "title": [f"illness {who}" for who in WHO]},
        {"ward_id": WHO, "floor": SEX[WHO]},
        {"town": WHO, "coast": SEX[WHO]},
        {"variant": [f"rs{1000 + who}" for who in WHO]},
        {"kq": [f"2024-{who % 12 + 1:02}-{who // 12 + 1:02}" for who in WHO], "rota": SEX[WHO]},
    ],
)
def test_measurements_codes_and_dates_are_no_people(parted, columns):
    assert not parted(columns)


@pytest.mark.parametrize(
    ("values", "is_parted"),
    [
        (np.random.default_rng(0).integers(150_000, 450_000, 3000), False),
        (np.random.default_rng(0).normal(300_000, 40_000, 3000).astype(int), False),
        (1_700_000_000 + np.random.default_rng(0).integers(10**6, size=3000), False),
        (100_000 + np.arange(3000) % 2999, True),
        (100_000 + np.arange(3000) % 2900 * 299, True),
    ],
    ids=["even counts", "normal counts", "seconds", "one of a series recurs", "scattered ids"],
)
def test_long_numbers_are_people_unless_they_coincide_by_chance(tmp_path, load, values, is_parted):
    assert len(set(values)) < len(values)
    rows = [[value, row % 2] for row, value in enumerate(values)]
    write(tmp_path, {"t.csv": as_csv([["kq", "label"], *rows])})
    assert bool(load("t.csv").parted_people) == is_parted


def test_rows_numbered_at_each_site_are_people_only_if_they_agree(parted):
    rows = np.arange(ROWS)
    listed = {"row_id": rows % PEOPLE, "site": rows // PEOPLE}
    assert not parted({**listed, **OWN}, site="site")
    assert parted({**listed, "sex": SEX[rows % PEOPLE], "age": AGE[rows % PEOPLE]}, site="site")


@pytest.mark.parametrize(
    ("group", "values"), [("visit", WHO * 2 + np.arange(ROWS) % 2), ("ward_id", PULSE)]
)
def test_a_group_that_parts_such_a_person_is_found(parted, group, values):
    assert 'data.group = "kq"' in parted({group: values, "kq": WHO, **OWN}, group=group)


def test_init_prefers_the_person_to_a_ward_or_a_scan(tmp_path, capsys):
    save(tmp_path, {"ward_id": PULSE, "scan": WHO * 2 + np.arange(ROWS) % 2, "kq": WHO, **OWN})
    command(capsys, "init", tmp_path / "t.csv", "--out", tmp_path / "a.toml")
    assert 'group = "kq"' in (tmp_path / "a.toml").read_text()


def test_an_array_of_ids_is_found(tmp_path, load):
    write(tmp_path, {"d.npz": as_npz(x=noise(ROWS, 2), y=REST["label"], ids=WHO)})
    assert 'data.group = "ids"' in load("d.npz").parted_people


@pytest.mark.parametrize(
    ("path", "is_parted"),
    [
        ("{label}/p{who:02}/{row}.png", True),
        ("{label}/p{who:02}_{row}.png", True),
        ("{label}/{name}/{row}.png", True),
        ("{label}/{name}_{row}.png", True),
        ("{label}/OAS1_{who:04}_MR1_{row}.png", True),
        ("{label}/TRIAL-01-02-{who:02}_{row}.png", True),
        ("{label}/{label}_{row}.png", False),
        ("{label}/img_{count}_small.png", False),
        ("{label}/IMG_202401{who:02}_{row}.png", False),
        ("{label}/IMG-202401{who:02}-WA{row:04}.png", False),
    ],
)
def test_a_person_is_found_in_any_path(tmp_path, load, path, is_parted):
    def named(row):
        who = row % 24
        name = f"{chr(97 + who)}ller"
        return path.format(label="ab"[who % 2], who=who + 1, name=name, row=row, count=row // 2)

    write(tmp_path, {f"d/{named(row)}": as_image(one) for row, one in enumerate(noise(72, 4, 4))})
    found = load("d").parted_people
    assert bool(found) == is_parted
    if is_parted:
        (pattern,) = re.findall("group_pattern = '(.*)'", found)
        assert np.bincount(load("d", group_pattern=pattern).groups).tolist() == [3] * 24


@pytest.mark.parametrize(("folders", "is_parted"), [("01", False), (("front", "side"), True)])
def test_a_files_last_number_is_a_view_unless_it_is_the_class(tmp_path, load, folders, is_parted):
    names = [f"d/{folders[kind]}/{row:05}_{kind}.png" for kind in (0, 1) for row in range(30)]
    write(tmp_path, dict(zip(names, map(as_image, noise(60, 4, 4)), strict=True)))
    assert bool(load("d").parted_people) == is_parted

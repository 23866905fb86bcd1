"""Whatever a file holds, a reader gives a sound result or a refusal, and never a traceback.

Each test also says which inputs must be read, so that refusing everything does not pass.
"""

import gzip
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fedaudit.data.load import load_dataset
from fedaudit.data.score_file import read_scores
from fedaudit.data.settings import DataSettings
from fedaudit.support.errors import InputError
from tests.data import samples
from tests.data.samples import ROLES, as_csv, noise, patient_rows, pet_files, write

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

LABELS = np.arange(6) % 2
MANIFEST = as_csv([["file", "label"], *zip(pet_files(), LABELS, strict=True)])
OTHER = {"d/b/x.png": samples.as_image(noise(4, 4))}
# For each reader: the source, its keys, the file to damage, its content, and the files beside it.
READERS = {
    "csv": ("t.csv", ROLES, "t.csv", lambda: as_csv(patient_rows()).encode(), {}),
    "utf-16": ("t.csv", ROLES, "t.csv", lambda: as_csv(patient_rows()).encode("utf-16"), {}),
    "excel": ("t.xlsx", ROLES, "t.xlsx", lambda: samples.as_excel(a=patient_rows()), {}),
    "parquet": ("t.pq", ROLES, "t.pq", lambda: samples.as_parquet(patient_rows()), {}),
    "manifest": ("m.csv", {}, "m.csv", MANIFEST.encode, pet_files()),
    "zip": ("d.zip", {}, "d.zip", lambda: samples.as_zip(pet_files()), {}),
    "npz": ("d.npz", {}, "d.npz", lambda: samples.as_npz(x=noise(6, 5, 5), y=LABELS), {}),
    "idx": (
        *("d", {}, "d/images-idx3-ubyte.gz"),
        lambda: gzip.compress(samples.as_idx(noise(6, 5, 5)), mtime=0),
        {"d/labels-idx1-ubyte": samples.as_idx(LABELS)},
    ),
    "png": ("d", {}, "d/a/x.png", lambda: samples.as_image(noise(4, 4)), OTHER),
    "jpeg": ("d", {}, "d/a/x.jpg", lambda: samples.as_image(noise(4, 4, 3), "JPEG"), OTHER),
    "tiff": ("d", {}, "d/a/x.tif", lambda: samples.as_image(noise(4, 4), "TIFF"), OTHER),
    "dicom": ("d", {}, "d/a/x.dcm", lambda: samples.as_dicom(noise(4, 4)), OTHER),
    "nifti": ("d", {}, "d/a/x.nii", lambda: samples.as_nifti(noise(4, 4, 4)), OTHER),
}
TRIALS = int(os.environ.get("TRIALS", 30))
CELLS = st.text(max_size=6) | st.sampled_from(
    ["", "NA", "nan", "-inf", "1e999", "1e-999", "1,5", "1.234", "1,234", "(", "%", "1_0", "٣", "²",
     "yes", "0", "1", "label", "test", "2024-02-30", "0001-01-01", '"', ";", "\n", "9" * 400]
)  # fmt: skip
NUMBERS = {"0": 0, "1": 1, "1e-999": 0, "-2.5": -2.5}
GAPS = ("", "NA", "nan")
CELLS |= st.sampled_from([*NUMBERS, *GAPS])
AGE, WEIGHT, BLOOD = 2, 3, 5


def sound_or_refused(files, source, keys):
    """The data set, checked, or None after a refusal that gives a place, a cause and a remedy."""
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder), files)
        try:
            data = load_dataset(
                DataSettings(source=source, **keys), Path(folder), 0, Path(folder, "s")
            )
        except InputError as error:
            faults = error.faults
        else:
            assert np.isfinite(data.inputs(slice(None))).all()
            assert sorted([*data.train, *data.test]) == list(range(len(data.features)))
            assert min(len(data.train), len(data.test), data.num_classes - 1) > 0
            assert 0 <= data.labels.min() <= data.labels.max() < data.num_classes
            return data.in_memory()
    assert faults
    assert all(fault.place and fault.cause and fault.remedy for fault in faults)
    return None


def damaged(content, rng):
    """With a few stretches overwritten, cut out or put in, or with its end cut off."""
    for _ in range(rng.integers(1, 4)):
        start = rng.integers(len(content) + 1)
        removed, added = [(1, 1), (1, 1), (4, 4), (3, 0), (0, 2), (len(content), 0)][
            rng.integers(6)
        ]
        content = content[:start] + rng.bytes(added) + content[start + removed :]
    return content


@pytest.mark.parametrize("reader", READERS)
def test_damaged_files(reader):
    source, keys, name, make, others = READERS[reader]
    content, rng = make(), np.random.default_rng(0)
    whole = sound_or_refused({name: content, **others}, source, keys)
    assert whole
    for _ in range(TRIALS):
        data = sound_or_refused({name: damaged(content, rng), **others}, source, keys)
        if data and reader in ("excel", "npz", "idx"):  # These have checksums.
            assert data.fingerprint == whole.fingerprint


@settings(max_examples=2 * TRIALS)
@given(
    changes=st.lists(st.tuples(st.integers(1, 24), st.integers(0, 6), CELLS), max_size=3),
    separator=st.sampled_from(",;\t"),
)
@example(changes=[(1, AGE, "NA"), (2, WEIGHT, "-2.5"), (3, BLOOD, '";\n')], separator=";")
def test_odd_cells_never_lose_a_row(changes, separator):
    rows = patient_rows()
    for row, column, cell in changes:
        rows[row][column] = cell
    text = as_csv(rows, delimiter=separator, lineterminator="\r\n")
    data = sound_or_refused({"t.csv": text}, "t.csv", ROLES)
    if all(
        cell in (*NUMBERS, *GAPS)
        if column in (AGE, WEIGHT)
        else column == BLOOD and "\0" not in cell
        for _, column, cell in changes
    ):
        assert data
    assert data is None or len(data) == 24


@settings(max_examples=2 * TRIALS)
@given(
    shape=st.lists(st.integers(0, 5), max_size=4),
    kinds=st.tuples(*[st.sampled_from(["?", "u1", "i1", ">u2", "i8", "f2", "f8", "c8", "U2"])] * 2),
    values=st.lists(st.sampled_from([0, 1, -1, 0.5, 300, 1e300, np.nan]), min_size=1, max_size=3),
    keys=st.sampled_from([{}, {"standardize": True}, {"image_size": 3}, {"channels": 3}]),
)
@example(shape=[2], kinds=("f8", "i1"), values=[0, 1], keys={})
@example(shape=[4, 4], kinds=("u1", "?"), values=[0, 1], keys={})
def test_arrays_of_any_shape_and_type(shape, kinds, values, keys):
    with np.errstate(all="ignore"):
        arrays = np.resize(values, (6, *shape)).astype(kinds[0]), LABELS.astype(kinds[1])
    data = sound_or_refused({"d.npz": samples.as_npz(x=arrays[0], y=arrays[1])}, "d.npz", keys)
    is_plain = 0 < len(shape) < 3 and all(shape) and not keys and set(values) <= {0, 1}
    if is_plain and not {"c8", "U2"} & set(kinds):
        assert data
    assert data is None or data.labels.tolist() == LABELS.tolist()


@settings(max_examples=2 * TRIALS)
@given(rows=st.lists(st.tuples(CELLS, st.sampled_from(["1", "no", "x"]), CELLS), max_size=2))
@example(rows=[("-2.5", "no", "yes")])
def test_odd_score_files(tmp_path_factory, rows):
    path = tmp_path_factory.getbasetemp() / "odd-scores.csv"
    start = [["score", "member", "group"], [1, 1, "a"], [2, 0, "b"]]
    path.write_bytes(as_csv([*start, *rows], lineterminator="\r\n").encode())
    if all(
        s in NUMBERS and member != "x" and group in ("yes", *NUMBERS) for s, member, group in rows
    ):
        assert read_scores(path).scores.tolist() == [1, 2, *(NUMBERS[row[0]] for row in rows)]
    with suppress(InputError):
        found = read_scores(path)
        assert np.isfinite(found.scores).sum() == len(found.members) == len(rows) + 2

import os
import pickle
from dataclasses import replace

import numpy as np
import pytest

from fedaudit.data import load as loading
from fedaudit.data.images.files import ImageFiles
from fedaudit.data.store import Store
from fedaudit.support.errors import InputError
from tests.data.samples import as_csv, as_image, as_npz, noise, pet_files, write


@pytest.fixture
def pets(tmp_path):
    write(tmp_path / "pets", pet_files() | {"dog/5.png": as_image(noise(9, 9))})
    return "pets"


def test_images_are_decoded_once_and_their_warnings_remembered(monkeypatch, load, pets):
    first = load(pets)
    monkeypatch.delattr(ImageFiles, "decode")
    again = load(pets)
    assert (again.fingerprint, again.warnings) == (first.fingerprint, first.warnings)
    assert "of another size" in again.warnings[0]


def test_an_image_that_changes_under_the_same_size_and_date_is_read_again(tmp_path, load, pets):
    path = tmp_path / "pets/cat/0.png"
    fingerprints = set()
    for shade in (10, 20):
        path.write_bytes(as_image(np.full((8, 8), shade, np.uint8), "BMP"))
        os.utime(path, (0, 0))
        data = load(pets)
        fingerprints.add(data.fingerprint)
        assert data.features[0, 0, 0, 0] == shade
    assert len(fingerprints) == 2


def test_the_fingerprint_follows_labels_and_settings_and_not_the_path(tmp_path, load, pets):
    first = load(pets).fingerprint
    changed = [load(pets, **keys) for keys in ({"image_size": 4}, {"limit": 4}, {"channels": 3})]
    (tmp_path / pets).rename(tmp_path / "moved")
    assert load("moved").fingerprint == first
    (tmp_path / "moved/cat/2.png").rename(tmp_path / "moved/dog/2.png")
    assert len({first, *(data.fingerprint for data in (*changed, load("moved")))}) == 5


def test_a_damaged_store_mends_itself(store, load, pets):
    expected = np.array(load(pets).features)
    for path in store.glob("*.npy"):
        content = path.read_bytes()
        path.unlink()
        path.write_bytes(content[:-5])
    np.testing.assert_array_equal(load(pets).features, expected)


def test_a_worker_is_sent_paths_and_a_cluster_the_arrays(tmp_path, store, load):
    write(tmp_path, {"d.npz": as_npz(x=noise(2000, 5, 5), y=np.arange(2000) % 2)})
    data = load("d.npz")
    assert len(pickle.dumps(data)) < 2000
    sent = pickle.loads(pickle.dumps(replace(data, train=data.train[:3])))
    np.testing.assert_array_equal(sent.features, data.features)
    np.testing.assert_array_equal(sent.train, data.train[:3])
    assert not sent.features.flags.writeable
    whole = pickle.dumps(data.in_memory())
    store.rename(tmp_path / "gone")
    np.testing.assert_array_equal(pickle.loads(whole).features[:, 0], noise(2000, 5, 5))


@pytest.mark.skipif(os.name != "posix", reason="permission bits")
def test_only_the_owner_can_read_the_store(tmp_path):
    Store(tmp_path / "new").decode_once("key", 2, lambda _: [noise(2, 3)])
    paths = [tmp_path / "new", *(tmp_path / "new").iterdir()]
    assert [path.stat().st_mode & 0o077 for path in paths] == [0, 0, 0]


def test_a_refused_source_leaves_nothing_in_the_store(tmp_path, store, refusal, pets):
    write(tmp_path, {"pets/dog/9.png": b""})
    refusal(pets)
    assert list(store.iterdir()) == []


def test_a_store_that_cannot_be_written_is_explained(tmp_path):
    write(tmp_path, {"file": b""})
    with pytest.raises(InputError, match="cannot be written here"):
        Store(tmp_path / "file/store")


@pytest.mark.parametrize("suffix", ["npy", "json"])
def test_a_file_that_is_damaged_at_any_byte_is_decoded_again(tmp_path, suffix):
    rows = np.arange(12, dtype=np.float32).reshape(4, 3)

    def decode(notes):
        notes.append("A note.")
        yield rows

    Store(tmp_path).decode_once("key", 4, decode)
    (path,) = tmp_path.glob(f"*.{suffix}")
    whole = path.read_bytes()
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 2]) + whole[place + 1 :])
        stored = Store(tmp_path).decode_once("key", 4, decode)
        np.testing.assert_array_equal(stored.array, rows, strict=True)
        assert stored.notes == ("A note.",)


def coded_table(last="E1"):
    codes = [*(f"E{row % 50}" for row in range(199)), last]
    return {"t.csv": as_csv([["a", "icd", "label"], *([n, c, n % 2] for n, c in enumerate(codes))])}


def test_a_table_is_parsed_once_until_it_or_its_settings_change(monkeypatch, tmp_path, load):
    write(tmp_path, coded_table())
    first = load("t.csv")
    with monkeypatch.context() as patch:
        patch.delattr(loading, "open_source")
        again = load("t.csv")
    np.testing.assert_equal(vars(again), vars(first))
    others = [load("t.csv", seed=1), load("t.csv", ignore=["a"]), load("t.csv", for_proof=True)]
    write(tmp_path, coded_table("E2"))
    assert len({data.fingerprint for data in (first, *others, load("t.csv"))}) == 5


def test_a_large_table_is_stored_as_codes_and_gives_the_same_inputs(monkeypatch, tmp_path, load):
    write(tmp_path, coded_table())
    dense = load("t.csv", for_proof=True).features
    monkeypatch.setattr(loading, "MOST_DENSE_VALUES", 0)
    for data in [load("t.csv", for_proof=True, id="a", categorical=["icd"]) for _ in range(2)]:
        assert data.features.nbytes == 8 * 200
        for copy in (data, data.in_memory(), pickle.loads(pickle.dumps(data))):
            for index in (3, slice(5, 9), np.array([[1, 2], [7, 1]]), (np.arange(4), slice(2, 9))):
                np.testing.assert_array_equal(copy.features[index], dense[:, 1:][index])

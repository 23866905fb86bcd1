import base64
import os
import stat
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from fedaudit.cli.app import cache as show_cache
from fedaudit.data.store import Store
from fedaudit.jobs.cache import Cache, OutputStore
from fedaudit.jobs.runner import Runner
from fedaudit.support.errors import InputError, RunError
from tests.jobs.jobs import assert_same

KEY = "0" * 64
OUTPUT = {
    "scores/lira": np.array([[0.5, np.nan]], np.float32),
    "file": np.array(True),
    "names.npy": np.array(["é", ""]),
    "none": np.empty((0, 3), np.int64),
}
FIRST_FORMAT = base64.b64decode(
    "UEsDBC0AAAAAAAAAIQDuGbtd//////////8JABQAY29pbnMubnB5AQAQAIIAAAAAAAAAggAAAAAAAACTTlVNUFkBAHYA"
    "eydkZXNjcic6ICd8YjEnLCAnZm9ydHJhbl9vcmRlcic6IEZhbHNlLCAnc2hhcGUnOiAoMiwpLCB9ICAgICAgICAgICAg"
    "ICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgCgEAUEsBAi0DLQAAAAAAAAAhAO4Z"
    "u12CAAAAggAAAAkAAAAAAAAAAAAAAIABAAAAAGNvaW5zLm5weVBLBQYAAAAAAQABADcAAAC9AAAAAAA="
)
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")


def test_arrays_of_any_name_and_plain_type_come_back_as_they_were(cache):
    store = OutputStore(cache.jobs_folder)
    store.write(KEY, OUTPUT)
    assert_same(store.read(KEY), OUTPUT)
    assert store.read(KEY).get("other") is None


def test_the_first_format_is_still_read(cache):
    (cache.folder / "fedaudit-jobs-1").mkdir(parents=True)
    (cache.folder / "fedaudit-jobs-1" / f"{KEY}.npz").write_bytes(FIRST_FORMAT)
    assert_same(OutputStore(cache.jobs_folder).read(KEY), {"coins": np.array([True, False])})


def test_objects_are_neither_written_nor_read(cache):
    store, objects = OutputStore(cache.jobs_folder), np.array([{}], object)
    with pytest.raises(ValueError, match="allow_pickle"):
        store.write(KEY, {"objects": objects})
    assert cache.usage()["jobs"].files == 0
    np.savez(cache.jobs_folder / f"{KEY}.npz", objects=objects)
    with pytest.raises(RunError):
        store.read(KEY)["objects"]


def test_two_runs_may_write_and_read_one_result_at_once(tmp_path):
    output = {"weights": np.arange(50_000)}

    def write_and_read(_):
        store = OutputStore(Cache(tmp_path).jobs_folder)
        store.write(KEY, output)
        assert store.holds(KEY)
        assert_same(store.read(KEY), output)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(write_and_read, range(60)))
    assert Cache(tmp_path).usage()["jobs"].files == 1


@posix
def test_only_the_owner_can_read_it(cache):
    OutputStore(cache.jobs_folder).write(KEY, OUTPUT)
    cache.data_folder.chmod(0o777)
    for path in (
        cache.folder,
        cache.jobs_folder,
        cache.data_folder,
        cache.jobs_folder / f"{KEY}.npz",
    ):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0


@posix
def test_another_users_cache_is_refused(cache, monkeypatch):
    other = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other)
    with pytest.raises(InputError, match="another user"):
        _ = cache.jobs_folder


def test_a_folder_that_cannot_be_made_names_the_variable(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="FEDAUDIT_CACHE"):
        _ = Cache(tmp_path / "file" / "cache").data_folder


def test_a_result_that_cannot_be_written_is_explained(tmp_path):
    with pytest.raises(RunError, match="Free some space"):
        OutputStore(tmp_path / "gone").write(KEY, OUTPUT)


def test_it_is_kept_out_of_the_report_folder(tmp_path, monkeypatch):
    cache = Cache(tmp_path / "out" / "deep" / "cache")
    cache.require_outside(tmp_path / "other")
    with pytest.raises(InputError, match="as sensitive as the data"):
        cache.require_outside(tmp_path / "other" / ".." / "out")
    monkeypatch.setattr(Path, "home", lambda: tmp_path / "out")
    cache.require_outside(tmp_path / "out")


def test_the_command_shows_and_clears_only_what_fedaudit_stored(tmp_path, monkeypatch, capsys):
    def command(clear):
        show_cache(clear)
        return capsys.readouterr().out

    monkeypatch.setenv("FEDAUDIT_CACHE", str(tmp_path / "[own]"))
    cache = Cache()
    assert "Finished jobs: 0" in command(clear=False)
    assert not cache.folder.exists()
    OutputStore(cache.jobs_folder).write(KEY, OUTPUT)
    (cache.data_folder / f"{KEY}.npy").write_bytes(bytes(2000))
    (cache.folder / "thesis.tex").touch()
    shown = command(clear=False)
    assert all(part in shown for part in (str(cache.folder), "jobs: 1", "data: 2.0 kB"))
    assert "Deleted" in command(clear=True)
    assert [usage.files for usage in cache.usage().values()] == [0, 0]
    assert (cache.folder / "thesis.tex").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="the folders of Linux")
def test_the_default_folder_is_that_of_the_first_release(tmp_path, monkeypatch):
    monkeypatch.delenv("FEDAUDIT_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert Cache().folder == tmp_path / ".cache" / "fedaudit"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))
    assert Cache().folder == tmp_path / "other" / "fedaudit"


def aged(store, key, days):
    """An output of 10 kB that was last used so long ago."""
    store.write(key * 64, {"bytes": np.zeros(9_700, np.uint8)})
    os.utime(store.folder / f"{key * 64}.npz", (time.time() - days * 86_400,) * 2)


def kept(store):
    return "".join(sorted(path.stem[0] for path in store.folder.glob("*.npz")))


def test_the_least_recently_used_go_when_a_run_ends(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDAUDIT_CACHE_LIMIT", "35kB")
    cache = Cache(tmp_path)
    store = OutputStore(cache.jobs_folder)
    for days, key in enumerate("abcde", 1):
        aged(store, key, days)
    old_records = Store(cache.data_folder).put(np.zeros(1000))
    os.utime(cache.data_folder / f"{old_records.digest}.npy", (0, 0))
    (tmp_path / "thesis.tex").write_bytes(bytes(50_000))
    with Runner(cache):
        assert store.holds("e" * 64)
    assert (kept(store), cache.usage()["data"].files) == ("abe", 0)
    assert (tmp_path / "thesis.tex").exists()


def test_nothing_goes_that_a_live_or_interrupted_run_needs(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDAUDIT_CACHE_LIMIT", "0")
    cache = Cache(tmp_path)
    store = OutputStore(cache.jobs_folder)
    aged(store, "a", 1)
    aged(store, "b", 2)
    (tmp_path / "fedaudit-runs-1").mkdir()
    (tmp_path / "fedaudit-runs-1" / "1000-0123456789ab").touch()
    with suppress(KeyboardInterrupt), Runner(cache):
        assert store.holds("b" * 64)
        with Runner(Cache(tmp_path)):
            aged(store, "c", 0)
        assert kept(store) == "bc"
        raise KeyboardInterrupt
    assert kept(store) == "bc"
    with Runner(cache):
        pass
    assert kept(store) == ""


def test_a_limit_that_is_no_size_is_refused(monkeypatch):
    monkeypatch.setenv("FEDAUDIT_CACHE_LIMIT", "plenty")
    with pytest.raises(InputError, match="FEDAUDIT_CACHE_LIMIT: 'plenty' is not a size"):
        Cache()

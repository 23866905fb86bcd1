"""Closed pipes, full disks, huge files and local paths, through the commands."""

import json
import os
import sys
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path

import numpy as np
import pytest

from fedaudit.support.errors import InputError
from fedaudit.support.files import read_limited
from tests.helpers import command, tiny_spec, write_spec

resource = pytest.importorskip("resource")

MODEL = """
from torch import nn

def build(shape, classes):
    print("a model may print", flush=True)
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(classes))
"""
DEFENCE = """
import fedaudit

class Logging(fedaudit.Defense):
    name = "logging"
    log: str = ""
"""


@contextmanager
def disk_with_room_for(size):
    """Writes beyond this size fail in the kernel, as they do on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_closed_pipe_loses_neither_the_report_nor_the_verdict(capsys, tmp_path):
    (tmp_path / "net.py").write_text(MODEL)
    tables = tiny_spec(membership={"reference_models": 0}, policy={})
    spec = write_spec(tmp_path / "spec.toml", tables | {"model": {"name": "net.py:build"}})
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe, redirect_stdout(pipe), redirect_stderr(pipe):
        status = command(capsys, "run", spec, "--out", tmp_path / "out", "--workers", 1)[0]
    verdict = json.loads((tmp_path / "out" / "report.json").read_text())["verdict"]
    assert status == {"pass": 0, "fail": 3, "inconclusive": 4}[verdict]


def test_output_that_a_full_disk_cuts_short_is_an_error(capsys, tmp_path):
    with (tmp_path / "out").open("w") as file, redirect_stdout(file), disk_with_room_for(100):
        status, _, errors = command(capsys, "schema", "report")
    assert status == 2
    assert "the output was lost" in errors


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("private-folder")
    tables = tiny_spec(membership={"reference_models": 0}, federation={"clients": 2})
    write_spec(folder / "spec.toml", tables | {"data": {"source": "data.npz"}})
    images = np.random.default_rng(0).integers(256, size=(200, 8, 8), dtype=np.uint8)
    np.savez(folder / "data.npz", x=images, y=images[:, 0, 0] > 127)
    rows = np.random.default_rng(0).integers(2, size=(40, 2))
    np.savetxt(folder / "tiny.csv", rows, "%d", ",", header="a,label", comments="")
    return folder


@pytest.mark.slow
def test_a_full_disk_leaves_nothing_that_blocks_the_next_try(capsys, folder, monkeypatch):
    monkeypatch.chdir(folder)
    site = ["site", "shared/one", "spec.toml", "--workers", 1, "--out"]
    steps = [
        (["init", "tiny.csv", "--out"], "started/audit.toml"),
        (["run", "spec.toml", "--workers", 1, "--out"], "reports/first"),
        (["record", "spec.toml", "--out"], "recorded/run"),
        (["share", "recorded/run", "--site", "client 0", "--out"], "shared/one"),
        (site, "results/one.json"),
        (["merge", "results/one.json", "--out"], "merged/all"),
    ]
    for arguments, out in steps:
        command(capsys, *arguments, f"warm-{out}")  # From here on, the cache needs little room.
        before = set(folder.rglob("*"))
        with disk_with_room_for(500 if "init" in arguments else 2000):
            status, _, errors = command(capsys, *arguments, out)
        assert (status, set(folder.rglob("*"))) == (2, before), errors
        # `init` first decodes the table into a folder of its own.
        assert ("File too large" if "init" in arguments else f"error: {out}") in errors
        status, _, errors = command(capsys, *arguments, out)
        assert status == 0, errors


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("huge.json", ["compare", "huge.json", "huge.json"]),
        ("huge.json", ["merge", "huge.json", "--out", "out"]),
        ("huge.toml", ["check", "huge.toml"]),
        ("huge.csv", ["scores", "huge.csv"]),
        ("huge.py", ["check", "code.toml"]),
        ("huge.pt", ["check", "weights.toml"]),
        ("recording.json", ["share", "."]),
    ],
)
def test_a_huge_file_is_refused_by_its_size(capsys, tmp_path, monkeypatch, name, arguments):
    monkeypatch.chdir(tmp_path)
    write_spec(tmp_path / "code.toml", tiny_spec() | {"model": {"name": "huge.py:build"}})
    write_spec(tmp_path / "weights.toml", tiny_spec(model={"weights": "huge.pt"}))
    with (tmp_path / name).open("wb") as file:
        file.truncate(65 << 30)  # Sparse: it takes no room.
    status, _, errors = command(capsys, *arguments)
    (tmp_path / name).unlink()
    assert status == 2
    assert f"{name}: it is larger than" in errors


@pytest.mark.skipif(sys.platform != "linux", reason="names a pipe as a file")
def test_a_pipe_is_read_up_to_the_limit():
    for most, expected in ((10, bytes(10)), (9, None)):
        reader, writer = os.pipe()
        os.write(writer, bytes(10))
        os.close(writer)
        content = None
        with suppress(InputError):
            content = read_limited(Path(f"/dev/fd/{reader}"), most)
        os.close(reader)
        assert content == expected


@pytest.mark.slow
def test_nothing_that_is_passed_on_names_a_folder(capsys, tmp_path):
    home = tmp_path / "ward-seven"
    for part in ("north-wing", "south-wing"):
        (home / part).mkdir(parents=True)
        rows = np.random.default_rng(len(part)).integers(2, size=(400, 9))
        header = "mg/dL,b,c,d,e,f,g,h,label"
        np.savetxt(home / part / "rows.csv", rows, "%d", ",", header=header, comments="")
    (home / "net.py").write_text(MODEL)
    (home / "own.py").write_text(DEFENCE)
    tables = {
        "data": {"source": str(home / "north-wing" / "rows.csv"), "ignore": ["mg/dL"]},
        "model": {"name": f"{home}/net.py:build"},
        "federation": {"clients": 2, "rounds": 1},
        "membership": {"reference_models": 0},
    }
    more = {
        "defenses": [{"name": f"{home}/own.py:Logging", "log": str(home / "new.log")}],
        "sweep": {"data.source": [tables["data"]["source"], "south-wing/rows.csv"]},
    }
    spec, swept = write_spec(home / "a.toml", tables), write_spec(home / "b.toml", tables | more)
    out = tmp_path / "out"
    for arguments in (
        ["run", swept, "--workers", 1, "--out", out / "report"],
        ["record", spec, "--out", out / "run"],
        ["site", out / "run", spec, "--name", "client 0", "--workers", 1, "--out", out / "a.json"],
        ["merge", out / "a.json", "--out", out / "merged"],
    ):
        status, _, errors = command(capsys, *arguments)
        assert status == 0, errors
    for path in filter(os.path.isfile, out.rglob("*")):
        for name in (tmp_path.name, "ward-seven", "-wing"):
            assert name.encode() not in path.read_bytes(), path.name
    report = json.loads((out / "report" / "report.json").read_text())
    assert {arm["settings"]["data.source"] for arm in report["arms"]} == {
        "rows.csv",
        "rows.csv (2)",
    }
    assert report["provenance"]["spec"]["model"]["name"] == "net.py:build"
    assert report["provenance"]["spec"]["data"]["ignore"] == ["mg/dL"]

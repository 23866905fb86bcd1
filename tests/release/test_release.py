"""What a release offered keeps working. Each folder here was written against one."""

import runpy
from pathlib import Path

import pytest

from tests.release.interface import offered

RELEASES = sorted(Path(__file__).parent.glob("v*"))


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_its_program_and_spec_still_run(release, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert runpy.run_path(str(release / "program.py"))["report"].verdict == "fail"


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_every_name_argument_flag_and_key_is_still_offered(release):
    then = set((release / "interface.txt").read_text(encoding="utf-8").splitlines())
    assert len(then) > 500
    assert sorted(then - set(offered())) == []

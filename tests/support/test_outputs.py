"""No output replaces or deletes an input, or a file that fedaudit did not write."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import fedaudit
from fedaudit.jobs.cache import Cache
from fedaudit.report.exposed import EXPOSURE_LIST
from fedaudit.report.folder import FILE_NAMES, check_report_folder
from fedaudit.report.recommendation import RECOMMENDED_SPEC
from fedaudit.site.result import SITE_RESULT, SiteResult
from fedaudit.support.errors import InputError
from fedaudit.support.files import filling_folder
from fedaudit.support.outputs import FileKind
from tests.helpers import command, tiny_spec, write_spec
from tests.report.results import arm, report

TESTS = Path(__file__).parents[1]
NOTE = FileKind("note")
MINE = b"My own notes.\n"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def append(path, content=MINE):
    path.write_bytes(path.read_bytes() + content)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    report(arm()).write(folder := tmp_path_factory.mktemp("report"))
    return folder


@pytest.fixture
def earlier(written, tmp_path):
    return shutil.copytree(written, tmp_path / "out")


def test_a_sealed_file_is_replaced_until_it_is_edited(tmp_path):
    path = tmp_path / "note"
    NOTE.write(path, f"1\n# {NOTE.seal}\n".encode())
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    NOTE.write(path, f"2\n# {NOTE.seal}\n".encode())
    with pytest.raises(InputError, match="not a list as fedaudit wrote it"):
        FileKind("list").write(path, b"")
    path.write_bytes(edited := b"3" + path.read_bytes()[1:])
    for change in (lambda: NOTE.write(path, b""), lambda: NOTE.remove(path)):
        with pytest.raises(InputError, match="would be lost"):
            change()
    assert path.read_bytes() == edited


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege")
def test_links_pipes_and_other_names_of_an_input_are_refused(tmp_path):
    NOTE.write(own := tmp_path / "note", NOTE.seal.encode())
    (tmp_path / "link").symlink_to(own)
    (tmp_path / "broken").symlink_to("absent")
    (tmp_path / "twin").hardlink_to(own)
    os.mkfifo(tmp_path / "pipe")
    causes = {"link": "a link", "broken": "a link", "twin": "an input", "pipe": "not an ordinary"}
    for name, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            NOTE.check(tmp_path / name, [tmp_path / "link"])


@pytest.mark.parametrize("name", FILE_NAMES)
def test_a_report_is_replaced_unless_a_file_of_it_was_edited(earlier, name):
    check_report_folder(earlier)
    (earlier / name).write_bytes((earlier / name).read_bytes().replace(b"none", b"mine", 1))
    with pytest.raises(InputError) as caught:
        check_report_folder(earlier)
    assert [fault.place for fault in caught.value.faults] == [str(earlier / name)]
    (earlier / name).unlink()
    check_report_folder(earlier)


@pytest.mark.parametrize("name", FILE_NAMES)
def test_a_report_with_no_seal_is_known_by_its_form_and_time(earlier, name):
    page = earlier / "report.html"
    page.write_bytes(page.read_bytes().rpartition(b"<!--")[0])
    shutil.copy(TESTS / "report/report-v1.json", earlier / "report.json")
    (earlier / "summary.md").write_text("## fedaudit: pass\n\n... another attack may do better.\n")
    for each in FILE_NAMES:
        os.utime(earlier / each, (0, 0))
    check_report_folder(earlier)
    os.utime(earlier / name, (3600, 3600))
    with pytest.raises(InputError, match=name):
        check_report_folder(earlier)
    append(earlier / name)
    os.utime(earlier / name, (0, 0))
    with pytest.raises(InputError, match=name):
        check_report_folder(earlier)


@pytest.mark.parametrize(
    ("arguments", "refused"),
    [
        *(("run spec.toml --out .", name) for name in FILE_NAMES),
        ("run spec.toml --out out --exposed mine.csv", "mine.csv"),
        ("run spec.toml --out out --pictures mine.html", "mine.html"),
        ("demo --out .", "summary.md"),
        ("recommend spec.toml --out .", "recommended.toml"),
        ("model absent spec.toml --out out --exposed mine.csv", "mine.csv"),
        ("site absent spec.toml", "site-result.json"),
        ("site absent spec.toml --pictures mine.html", "mine.html"),
        ("merge absent.json --out .", "findings.csv"),
        ("init digits", "audit.toml"),
    ],
)
def test_a_command_refuses_the_users_file_before_it_works(
    tmp_path, capsys, monkeypatch, arguments, refused
):
    monkeypatch.chdir(tmp_path)
    write_spec(tmp_path / "spec.toml", tiny_spec(data={"source": "absent.csv"}))
    (tmp_path / refused).write_bytes(MINE)
    before = contents(tmp_path)
    status, _, errors = command(capsys, *arguments.split())
    assert (status, errors.startswith(f"error: {refused}: ")) == (2, True), errors
    assert contents(tmp_path) == before


def test_an_input_stays_even_if_fedaudit_wrote_it(tmp_path, earlier):
    spec = write_spec(tmp_path / "recommended.toml", tiny_spec())
    append(spec, f"# {RECOMMENDED_SPEC.seal}".encode())
    spec.write_bytes(RECOMMENDED_SPEC.sealed(spec.read_bytes()))
    RECOMMENDED_SPEC.check(spec)
    for given in (spec, fedaudit.load_spec(spec)):
        with pytest.raises(InputError, match="it is an input"):
            fedaudit.recommend(given, tmp_path)
    with pytest.raises(InputError, match="it is an input"):
        fedaudit.run(tiny_spec(data={"source": earlier / "findings.csv"}), earlier)


def test_two_outputs_cannot_share_a_path(tmp_path):
    with pytest.raises(InputError, match="the same file"):
        fedaudit.run(tiny_spec(), exposed=tmp_path / "one", pictures=tmp_path / "one")


@pytest.mark.parametrize("edit", ["3,,,0.9\r\n", "Ask the ward.\r\n", "3,,,0.1,asked\r\n"])
def test_an_exposure_list_is_known_by_its_form(tmp_path, edit):
    (path := tmp_path / "list.csv").write_bytes(b"row,id,group,exposure\r\n7,,,0.8\r\n2,,,0.5\r\n")
    EXPOSURE_LIST.check(path)
    append(path, edit.encode())
    with pytest.raises(InputError, match="would be lost"):
        EXPOSURE_LIST.check(path)


@pytest.mark.parametrize("version", [1, 2])
def test_a_site_result_of_any_version_is_replaced_unless_it_was_edited(tmp_path, version):
    path = Path(shutil.copy(TESTS / f"site/site-result-v{version}.json", tmp_path))
    SiteResult.read(path).write(path)
    SITE_RESULT.check(path)
    path.write_bytes(path.read_bytes().replace(b'"min_cell": ', b'"min_cell": 1'))
    with pytest.raises(InputError, match="would be lost"):
        SiteResult.read(path).write(path)


def test_a_cloak_and_a_hash_list_replace_only_their_own_kind(tmp_path):
    images = np.random.default_rng(0).random((6, 1, 28, 28), dtype=np.float32)
    cloak = fedaudit.Cloak.build(images, np.arange(6) % 2)
    for _ in range(2):
        cloak.save(tmp_path / "cloak")
        cloak.save_hashes(tmp_path / "hashes")
    (tmp_path / "mine").write_bytes(MINE)
    for save, name in ((cloak.save, "hashes"), (cloak.save_hashes, "cloak"), (cloak.save, "mine")):
        with pytest.raises(InputError, match="would be lost"):
            save(tmp_path / name)


def test_clearing_the_cache_leaves_the_users_files_in_it(tmp_path):
    cache = Cache(tmp_path)
    (cache.jobs_folder / f"{'a' * 64}.npz").touch()
    (cache.jobs_folder / "mine.npz").touch()
    cache.clear()
    assert [path.name for path in cache.jobs_folder.glob("*.npz")] == ["mine.npz"]


def test_a_failed_recording_takes_back_only_its_own_files(tmp_path):
    def record():
        with filling_folder(tmp_path):
            (tmp_path / "models").mkdir()
            for name in ("recording.json", f"models/{'a' * 64}.safetensors", "log.txt"):
                (tmp_path / name).touch()
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        record()
    assert [path.name for path in tmp_path.iterdir()] == ["log.txt"]

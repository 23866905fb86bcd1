"""The cache is never stale: a user's code is reused only where its text decides the result."""

import ast
import sys

import pytest

from fedaudit.support import installation, reuse
from fedaudit.support.usercode import UserCode, forget_user_files
from tests.helpers import command, tiny_spec, write_spec
from tests.test_notebook import outcome, spec_of

MODEL = """
from torch import nn
{head}

class Net(nn.Linear):
    def forward(self, x):
        return super().forward(x * {gain})

def build(shape, classes):
    return Net(shape[0], classes)
"""


def result(folder, head, gain):
    """Whether the model learns, and whether anything was trained."""
    folder.mkdir(exist_ok=True)
    (folder / "net.py").write_text(MODEL.format(head=head, gain=gain))
    accuracy, has_trained = outcome(spec_of(f"{folder}/net.py:build"))
    return accuracy > 0.8, has_trained


def test_code_that_stands_alone_is_reused_until_it_or_a_helper_changes(tmp_path):
    for folder, gain, expected in (
        ("a", 1, (True, True)),
        ("b", 1, (True, False)),
        ("a", 0, (False, True)),
    ):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "own_gain.py").write_text(f"GAIN = {gain}")
        assert result(tmp_path / folder, "import own_gain", "own_gain.GAIN") == expected


@pytest.mark.parametrize(
    ("head", "gain"),
    [
        ("import os", "int(os.environ['GAIN'])"),
        ("import numpy", "float(numpy.loadtxt('gain' + '.txt'))"),
        ("", "int(open('gain' + '.txt').readline())"),
        ("import own_installed", "own_installed.GAIN"),
    ],
)
def test_what_the_code_reads_is_never_stale(tmp_path, monkeypatch, head, gain):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for value in (1, 0):
        monkeypatch.setenv("GAIN", str(value))
        (tmp_path / "gain.txt").write_text(str(value))
        (tmp_path / "own_installed.py").write_text(f"GAIN = {value}")
        assert result(tmp_path / "code", head, gain) == (bool(value), True)


def test_runs_that_the_user_gives_one_name_share_their_work(tmp_path, monkeypatch):
    trained = []
    for name in ("first", "first", "second"):
        monkeypatch.setenv("FEDAUDIT_RESUME", name)
        trained.append(result(tmp_path, "import os", "1")[1])
    assert trained == [True, False, True]


def test_a_command_says_why_it_will_not_be_reused(tmp_path, capsys):
    layers = "nn.Sequential(nn.Flatten(), nn.Linear(64, 10))"
    (tmp_path / "net.py").write_text(f"import json\nfrom torch import nn\nnet = {layers}")
    spec = write_spec(tmp_path / "spec.toml", tiny_spec() | {"model": {"name": "net.py:net"}})
    assert command(capsys, "check", spec)[2].count("net.py imports json") == 1


@pytest.mark.parametrize(
    ("code", "sign"),
    [
        ("from torch.utils.data import DataLoader\nm.eval(); m.load_state_dict(s)", None),
        ("import helper\nfrom . import other\nnn.HuberLoss(); drop_path(x, 'fc.weight')", None),
        ("def train():\n    from hospital.nets import Net", "imports hospital"),
        ("print(loss, file=open('table.bin', 'a'))", None),
        ("torch.load(name)", "uses load"),
        ("from numpy import *", "uses *"),
        ("from scipy.io import loadmat", "uses scipy.io"),
        ("from torchvision.datasets import MNIST", "uses torchvision.datasets"),
        ("AutoModel.from_pretrained(name)", "uses from_pretrained"),
        ("monai.transforms.LoadImage()", "uses LoadImage"),
        ("anything('table.bin')", "names the file table.bin"),
    ],
)
def test_the_signs_of_an_outside_input(tmp_path, code, sign):
    (tmp_path / "table.bin").touch()
    assert reuse.outside_input(ast.parse(code), {"helper"}, tmp_path) == sign


def test_a_patched_library_changes_the_key_though_its_version_stays(tmp_path, monkeypatch):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/net.py").write_text("import einops")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "einops", raising=False)
    found = []
    for text in ("A = 1", "A = 1", "A = 2"):
        (tmp_path / "einops.py").write_text(text)
        forget_user_files()
        found.append(UserCode.read("code/net.py:build", tmp_path, "model.name").fingerprint)
        reuse._package_digest.cache_clear()
    assert found[0] == found[1] != found[2]


def test_any_package_that_is_installed_or_rebuilt_changes_every_key(tmp_path, monkeypatch):
    monkeypatch.setattr(installation, "_PATH", [tmp_path])
    digests = {installation.packages_digest.__wrapped__()}
    for version, files in (("1.0", "a"), ("1.0", "b"), ("1.1", "b")):
        (package := tmp_path / f"any-{version}.dist-info").mkdir(exist_ok=True)
        (package / "RECORD").write_text(files)
        digests.add(installation.packages_digest.__wrapped__())
    assert len(digests) == 4

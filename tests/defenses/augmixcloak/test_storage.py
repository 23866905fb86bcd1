import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from fedaudit.data.phash import phash
from fedaudit.defenses.augmixcloak.augment import operations_for
from fedaudit.defenses.augmixcloak.cloak import Cloak
from fedaudit.support.errors import InputError
from tests.defenses.augmixcloak.images import smooth_images

SAMPLES = Path(__file__).parent / "samples"
SAVED = SAMPLES / "cloak-v1.safetensors"
LIST = SAMPLES / "hashes-v1.safetensors"


def test_version_1_files_give_the_answers_that_another_process_gave():
    cloak = Cloak.load(SAVED).with_neighbors(LIST)
    stored = safetensors.numpy.load_file(SAMPLES / "answers.safetensors")
    assert cloak.settings.radius == 2
    assert cloak.fires(stored["queries"]).tolist() == [True] * 15 + [False]
    assert set(operations_for(phash(stored["queries"][:15]), cloak.settings).ravel()) >= set(
        range(12)
    )
    assert np.array_equal(cloak(stored["queries"]), stored["served"])


def test_an_exchange_through_files_and_a_round_trip(tmp_path):
    images, labels = smooth_images(30, 1, 28), np.arange(10) % 2
    first, second, third = (Cloak.build(part, labels, alpha=0.6) for part in np.split(images, 3))
    second.with_neighbors(third.hashes).save_hashes(tmp_path / "list")
    first = first.with_neighbors(str(tmp_path / "list"))
    first.save(tmp_path / "cloak")
    loaded = Cloak.load(tmp_path / "cloak")
    assert loaded.fires(images).tolist() == [True] * 20 + [False] * 10
    assert np.array_equal(loaded(images), first(images))
    if os.name == "posix":
        assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}


def rewritten(header=None, **arrays):
    header = {"kind": "cloak", "version": 1, "settings": {}, **(header or {})}
    content = safetensors.numpy.load_file(SAVED) | arrays
    return safetensors.numpy.save(content, {"fedaudit": json.dumps(header)})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not a whole cloak"),
        (SAVED.read_bytes()[:-1], "not a whole cloak"),
        (pickle.dumps({"hashes": []}), "not a whole cloak"),
        (safetensors.numpy.save({"weight": np.zeros(3)}), "not a whole cloak"),
        (LIST.read_bytes(), "a hash list, not a cloak"),
        (rewritten({"version": 2}), "version 2.*Upgrade"),
        (rewritten({"settings": {"alpha": 7}}), r"settings are damaged \(alpha\)"),
        (rewritten({"settings": [1]}), "not a whole cloak"),
        (rewritten(hashes=np.zeros(3)), "not a whole cloak"),
        (rewritten(prototypes=np.zeros((0, 3, 8, 8), np.uint8)), "not images"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_refused_with_the_cause(tmp_path, content, cause):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        Cloak.load(tmp_path / "file")


def test_paths_that_lead_nowhere(tmp_path):
    with pytest.raises(InputError, match="no such file"):
        Cloak.load(tmp_path)
    with pytest.raises(InputError, match="not a folder"):
        Cloak.load(SAVED).save(SAVED / "cloak")
    with pytest.raises(InputError, match="a cloak, not a hash list"):
        Cloak.load(SAVED).with_neighbors(SAVED)

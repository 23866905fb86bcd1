"""The simulator trains the usual networks privately, with no change to them."""

import numpy as np
import pytest

from fedaudit.defenses.dp_sgd import DPSGD
from fedaudit.federation.records import Records
from fedaudit.models.factory import ModelFactory
from fedaudit.models.settings import ModelSettings
from fedaudit.models.transformer import Pretrained
from fedaudit.tasks.language_model import LanguageModel
from tests.defenses.noise.support import setup_of
from tests.defenses.noise.test_dp_sgd import SGD, update
from tests.models.test_transformers import saved


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_one_patients_notes_move_a_transformer_by_the_clip_norm(tmp_path, kind):
    pytest.importorskip("peft")
    task = 2
    saved(tmp_path, kind, "AutoModel" if kind == "bert" else "AutoModelForCausalLM")
    if kind == "llama":
        task = LanguageModel(["all"])
        task.vocabulary = Pretrained.named("base", tmp_path).vocabulary
    ids, zeros = np.array([[3, 4, 5, 6, 7, 8], [9, 8, 7, -1, -1, -1]], np.int32), np.zeros(2, int)
    notes = Records(ids, np.arange(2), zeros, zeros, ids if kind == "llama" else None)
    blanks = 0 * ids[:1], 0 * notes.targets(slice(1))
    model = ModelFactory.create(ModelSettings(name="hf:base"), tmp_path, (6,), task, blanks)
    setup = setup_of((1,), model, largest_group=2, **SGD)
    defense = DPSGD(clip_norm=0.01, noise_multiplier=0.0)
    assert not defense.faults(setup)
    assert update(defense, setup, notes).norm() == pytest.approx(0.01, rel=0.01)

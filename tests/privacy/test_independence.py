"""Whatever a model does, it is refused or one record moves a step by at most the clip norm."""

import numpy as np
import pytest

from fedaudit.defenses.dp_sgd import DPSGD
from fedaudit.models.factory import ModelFactory
from fedaudit.models.settings import ModelSettings
from fedaudit.support.errors import InputError
from fedaudit.tasks.classification import Classification
from tests.defenses.noise.support import setup_of
from tests.defenses.noise.test_dp_sgd import SGD, model_of, records, update

OWN = """
import torch
from torch import nn

SEEN = []

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last, self.unused = nn.Linear(5, 4), nn.Linear(4, 3), nn.Linear(1, 1)
        self.layer, self.past, self.seen = {layer}, [], 0.0
        self.fixed = nn.Parameter(torch.ones(4), requires_grad=False)
        self.register_buffer("kept", torch.ones(4))
        self.register_buffer("unsaved", torch.ones(4), persistent=False)

    def forward(self, records):
        x, rare = self.first(records), (records == 7).any()
        {line}
        return self.last(x)

def build(input_shape, num_classes):
    return Net()
"""
LOOK_UP = "x = x + self.layer(records[:, 0].long().clamp(0, 8))"
CLIP_NORM = 1e-3


@pytest.fixture
def unseen_mixing(monkeypatch):
    """The guarantee must not rest on the trial that looks for mixing."""
    monkeypatch.setattr("fedaudit.privacy.gradients.clipper._refuse_mixing", lambda *_: None)


def own(folder, line, layer="None"):
    (folder / "net.py").write_text(OWN.format(layer=layer, line=line))
    return model_of(base=folder, name="net.py:build")


def faults(model):
    return " ".join(map(str, DPSGD(noise_multiplier=1.0).faults(setup_of(model=model))))


def influence(model):
    """Return how far one odd record, the first of nine, moves their sum, in clip norms."""
    setup = setup_of((9,), model, batch_size=9, **SGD | {"learning_rate": 9 / CLIP_NORM})
    defense, held = DPSGD(clip_norm=CLIP_NORM, noise_multiplier=0.0), records(9)
    held.source[0] = [7, 100, -100, 100, 100]
    with_it, without = (update(defense, setup, own) for own in (held, held.take(slice(1, None))))
    assert without.any()
    return (with_it - without).norm()


def test_built_in_models_train_with_group_norm_and_not_with_batch_norm():
    assert 'model.norm = "group"' in faults(model_of((1, 8, 8), name="cnn", norm="batch"))
    assert not faults(model_of((1, 8, 8), name="cnn", norm="batch", freeze=["norm*"]))


@pytest.mark.parametrize(
    ("layer", "line", "said"),
    [
        ("nn.BatchNorm1d(4, affine=False)", "x = self.layer(x)", "GroupNorm"),
        ("nn.Embedding(9, 4, max_norm=50.0).requires_grad_(False)", LOOK_UP, "Remove max_norm"),
        ("None", "self.kept += x.detach().mean()", "writes to kept"),
        ("None", "self.fixed.data += 1e-6 * records.sum()", "writes to fixed"),
        ("None", "self.last.weight.data.clamp_(-0.1, 0.1)", "writes to last.weight"),
        ("None", "SEEN.append(1); x = x + len(SEEN)", "earlier batches"),
        ("None", "x = x - x.mean(0)", "depends on the others in its batch"),
    ],
)
def test_a_model_that_relies_on_what_it_keeps_or_on_its_batch_is_refused(
    tmp_path, layer, line, said
):
    assert said in faults(own(tmp_path, line, layer))


@pytest.mark.parametrize(
    ("layer", "line"),
    [
        ("nn.ReLU(inplace=True)", "x = self.layer(x) * self.kept; x += 1"),
        ("nn.Embedding(9, 4, scale_grad_by_freq=True)", LOOK_UP),
        ("nn.Embedding(9, 4, sparse=True)", LOOK_UP),
        ("None", "x = x - 0.9 * x.mean(0)"),
        ("None", "x = x / max(1, records.abs().max())"),
        ("None", "x = x * len(x) + torch.arange(len(x))[:, None]"),
        ("None", "m = x.mean(0); x = x + 9 * (m - m.detach())"),
        ("None", "self.seen += records.sum(); x = x + self.seen"),
        ("None", "self.past.append(records.sum()); x = x + sum(self.past)"),
        ("None", "x = x * self.unsaved; self.unsaved = x.detach().mean(0)"),
        ("None", "x = x * (-5 if rare else 1)"),
        ("None", "self.first.bias.data += 9 * rare"),
        ("None", "self.kept -= 9 * rare; x = x * self.kept"),
    ],
)
@pytest.mark.usefixtures("unseen_mixing")
def test_a_record_cannot_reach_the_others(tmp_path, layer, line):
    model = own(tmp_path, line, layer)
    assert not faults(model)
    assert influence(model) < 1.001


def test_a_write_to_frozen_weights_that_only_a_real_record_brings_out_is_refused(tmp_path):
    model = own(tmp_path, "self.fixed.data += 9 * rare")
    assert not faults(model)
    with pytest.raises(InputError, match="writes to fixed"):
        influence(model)


class CentredLoss(Classification):
    def record_losses(self, outputs, targets):
        return super().record_losses(outputs - 0.9 * outputs.mean(0), targets)


class CentredInputs(Classification):
    def inputs(self, features, device="cpu"):
        return super().inputs(features - 0.9 * np.mean(features, axis=0), device)


@pytest.mark.parametrize("task", [CentredLoss, CentredInputs])
@pytest.mark.usefixtures("unseen_mixing")
def test_a_task_cannot_mix_records_either(tmp_path, task):
    assert influence(ModelFactory.create(ModelSettings(), tmp_path, (5,), task("abc"))) < 1.001

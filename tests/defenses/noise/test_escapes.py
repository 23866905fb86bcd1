"""Models that let a record round the clipping are refused, at the check or else in training."""

import numpy as np
import pytest

from fedaudit.defenses.dp.model_check import try_model
from fedaudit.defenses.dp.record_gradients import RecordwiseModel
from fedaudit.defenses.dp_sgd import DPSGD
from fedaudit.models.factory import ModelFactory
from fedaudit.models.settings import ModelSettings
from fedaudit.support.errors import InputError
from fedaudit.tasks.classification import Classification
from tests.defenses.noise.support import setup_of
from tests.defenses.noise.test_dp_sgd import model_of, records, update

OWN = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last, self.unused = nn.Linear(5, 4), nn.Linear(4, 3), nn.Linear(1, 1)
        self.layer, self.drop, self.seen = {layer}, nn.Dropout(0.2), 0.0
        self.fixed = nn.Parameter(torch.ones(4), requires_grad=False)
        self.register_buffer("kept", torch.ones(4))
        self.register_buffer("unsaved", torch.ones(4), persistent=False)

    def forward(self, records):
        x, rare = self.first(records), self.training and (records == 7).any()
        {line}
        return self.last(self.drop(x))

def build(input_shape, num_classes):
    return Net()
"""
MIXES = "depends on the others in its batch"
LOOK_UP = "x = x + self.layer(records[:, 0].long().clamp(0, 8))"


def own(folder, line, layer="None"):
    (folder / "net.py").write_text(OWN.format(layer=layer, line=line))
    return model_of(base=folder, name="net.py:build")


def faults(model):
    return " ".join(map(str, DPSGD(noise_multiplier=1.0).faults(setup_of(model=model))))


def train(model, held):
    setup = setup_of((len(held),), model, batch_size=len(held))
    return update(DPSGD(noise_multiplier=1.0), setup, held)


def test_built_in_models_train_with_group_norm_and_not_with_batch_norm():
    assert 'model.norm = "group"' in faults(model_of((1, 8, 8), name="cnn", norm="batch"))
    assert not faults(model_of((1, 8, 8), name="cnn", norm="batch", freeze=["norm*"]))


@pytest.mark.parametrize("name", ["mlp", "cnn"])
def test_the_built_in_models_pass_the_trials_that_they_are_spared(name):
    model = model_of((1, 8, 8), name=name, norm="group", dropout=0.5)
    try_model(RecordwiseModel.of(model, model.build(0), model.task))


@pytest.mark.parametrize(
    ("layer", "line", "said"),
    [
        ("nn.BatchNorm1d(4, affine=False)", "x = self.layer(x)", "GroupNorm"),
        ("nn.LSTM(4, 4)", "x = self.layer(x)[0]", "opacus.layers.DPLSTM"),
        ("nn.Embedding(9, 4, max_norm=50.0)", LOOK_UP, "Remove max_norm"),
        ("nn.Embedding(9, 4, max_norm=50.0).requires_grad_(False)", LOOK_UP, "Remove max_norm"),
        ("nn.Embedding(9, 4, scale_grad_by_freq=True)", LOOK_UP, "Remove scale_grad_by_freq"),
        ("None", "self.kept += x.detach().mean()", "writes to kept"),
        ("None", "self.unsaved = x.detach().mean(0)", "writes to unsaved"),
        ("None", "self.fixed.data += 1e-6 * records.sum()", "writes to fixed"),
        ("None", "self.last.weight.data.clamp_(-2, 2)", "writes to last.weight"),
        ("None", "self.seen += 1e-9 * records.sum(); x = x + self.seen", "earlier batches"),
        ("None", "x = x - x.mean(0)", MIXES),
        ("None", "x = 1e-9 * (x - x.mean(0))", MIXES),
        ("None", "x = x + 1e-20 * x.tanh().detach().mean(0)", MIXES),
        ("None", "x = x / max(1000, records.abs().max())", MIXES),
        ("None", "x = x + self.training * x[torch.randperm(len(x))]", MIXES),
        ("None", "x = x / (len(x) if self.training else 1)", "on their number"),
        ("None", "x = x + torch.arange(len(x))[:, None]", "on its place"),
        ("None", "m = x.mean(0).nan_to_num(); x = x + (m - m.detach())", "in the backward pass"),
        ("None", "x = x @ self.first.weight[:, :4]", "outside its own layer"),
        ("nn.Linear(2, 2)", "x = self.layer(x.reshape(-1, 2)).reshape(-1, 4)", "first axis"),
        ("nn.Embedding(3, 4)", "x = x + self.layer(torch.arange(3)).sum(0)", "first axis"),
        ("nn.PReLU()", "x += 1; x = self.layer(x)", "x = x + y"),
    ],
)
def test_the_check_gives_the_reason_and_the_remedy(tmp_path, layer, line, said):
    assert said in faults(own(tmp_path, line, layer))


@pytest.mark.parametrize(
    ("layer", "line"),
    [
        ("nn.ReLU(inplace=True)", "x = self.layer(x) * self.kept; x += 1"),
        ("nn.PReLU()", "x = self.layer(x)"),
        ("nn.Embedding(9, 4)", LOOK_UP),
        ("nn.LayerNorm(4)", "x = self.layer(x + self.training * torch.randn_like(x))"),
        ("None", "self.shown = x.detach()"),
    ],
)
def test_a_model_that_keeps_records_apart_trains(tmp_path, layer, line):
    model = own(tmp_path, line, layer)
    assert not faults(model)
    step = train(model, records(9))
    assert step[:-4].all()
    assert not step[-4:].any()


@pytest.mark.parametrize("place", [0, 8])
@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("x = x * (1.01 if rare else 1)", MIXES),
        ("self.first.bias.data += 1e-3 if rare else 0", "writes to first.bias"),
        ("self.kept += 1 if rare else 0", "writes to kept"),
        ("x = x + (x - x.detach()) * float(rare)", "in the backward pass"),
        ("x = x * (2 if len(x) > 8 else 1)", "on their number"),
    ],
)
def test_what_only_the_real_records_bring_out_is_refused_in_training(tmp_path, line, said, place):
    model, held = own(tmp_path, line), records(9)
    assert not faults(model)
    held.source[place, 0] = 7
    with pytest.raises(InputError, match=said):
        train(model, held)


class CentredLoss(Classification):
    def record_losses(self, outputs, targets):
        return super().record_losses(outputs - outputs.mean(0), targets)


class CentredInputs(Classification):
    def inputs(self, features, device="cpu"):
        return super().inputs(features - np.mean(features, axis=0), device)


@pytest.mark.parametrize("task", [CentredLoss, CentredInputs])
def test_a_task_may_not_mix_records_either(tmp_path, task):
    model = ModelFactory.create(ModelSettings(), tmp_path, (5,), task("abc"))
    with pytest.raises(InputError, match=MIXES):
        train(model, records(9))

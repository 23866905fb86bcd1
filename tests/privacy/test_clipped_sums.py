"""Every way of taking the clipped sum, against a plain loop over patients."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from fedaudit.federation.plain import trainable
from fedaudit.models.factory import ModelFactory
from fedaudit.models.settings import ModelSettings
from fedaudit.privacy.gradients import forms, passes
from fedaudit.privacy.gradients.clipper import Clipper
from fedaudit.privacy.objective import Objective, TaskLoss, objective_of
from fedaudit.tasks.classification import Classification
from fedaudit.tasks.segmentation import Segmentation

PATIENTS = np.array([1, 3, 1, 2])
RECORDS = 7


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 6)

    def forward(self, x):
        x = self.layer(x)
        x += 1
        return self.layer(input=x.tanh())


class Tied(nn.Module):
    """A language model in small: shared positions, and a head that is the embedding."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(4, 6), nn.Embedding(7, 6)
        self.head = nn.Linear(6, 4, bias=False)
        self.head.weight = self.words.weight

    def forward(self, ids):
        return self.head(self.words(ids) + self.places(torch.arange(ids.shape[1])[None]))


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Calling(nn.Module):
    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, x):
        return self.call(self.layer, x)


def branching(layer, x):
    return layer(torch.stack([row if row.sum() > 0 else -row for row in x]))


def packed(layer, x):
    lengths = (x[..., 0] > 0).sum(1).clamp(min=1)
    return layer(nn.utils.rnn.pack_padded_sequence(x, lengths, True, False))[1][0][-1]


def attention():
    return nn.TransformerEncoderLayer(4, 2, 6, dropout=0.0)


def frozen_weight():
    layer = nn.Linear(6, 3)
    layer.weight.requires_grad_(False)
    return layer


def chain(*layers):
    return nn.Sequential(*layers)


VECTORISED = {
    "dense": (lambda: chain(nn.Linear(6, 9), nn.ReLU(inplace=True), nn.Linear(9, 3)), (6,)),
    "few positions": (lambda: chain(nn.Linear(20, 30), nn.ReLU(inplace=True)), (3, 20)),
    "many positions": (lambda: nn.Linear(4, 3), (5, 6, 4)),
    "frozen weight": (frozen_weight, (6,)),
    "used twice": (Twice, (3, 6)),
    "large image": (lambda: nn.Conv2d(2, 3, 3, stride=2, padding=1), (2, 9, 8)),
    "small image": (lambda: nn.Conv2d(8, 16, 3, stride=2, padding=(1, 2), dilation=2), (8, 5, 4)),
    "groups": (lambda: nn.Conv2d(4, 6, 3, groups=2, padding=1, padding_mode="reflect"), (4, 5, 5)),
    "series": (lambda: nn.Conv1d(2, 3, 3, dilation=2, padding="same"), (2, 9)),
    "volume": (lambda: chain(nn.Conv3d(1, 2, 2), nn.InstanceNorm3d(2, affine=True)), (1, 4, 4, 4)),
    "transposed": (lambda: nn.ConvTranspose2d(4, 2, 3, 2, 1, 1, groups=2), (4, 3, 3)),
    "norms": (lambda: chain(nn.GroupNorm(2, 4), nn.LayerNorm((3, 5)), nn.RMSNorm(5)), (4, 3, 5)),
    "embedding": (lambda: nn.Embedding(4, 3, padding_idx=1), None),
    "tied": (Tied, None),
    "unknown layer": (lambda: chain(nn.Linear(6, 4), nn.PReLU()), (6,)),
    "changed forward": (lambda: chain(Doubled(6, 3)), (6,)),
    "weight used outside": (lambda: Calling(nn.Linear(6, 6), lambda f, x: f(x) @ f.weight), (6,)),
    "time first": (lambda: Calling(attention(), lambda f, x: f(x.transpose(0, 1))[0]), (5, 4)),
    "frames": (lambda: Calling(nn.Conv2d(1, 2, 2), lambda f, x: f(x[0])[None]), (3, 1, 4, 4)),
}
LOOPED = {
    "packed": (lambda: Calling(nn.LSTM(3, 4, 2, bidirectional=True), packed), (6, 3)),
    "branch": (lambda: Calling(nn.Linear(6, 3), branching), (6,)),
}
RECURRENT = {
    kind.__name__: (lambda k=kind: Calling(k(3, 4, batch_first=True), lambda f, x: f(x)[0]), (6, 3))
    for kind in (nn.LSTM, nn.GRU, nn.RNN)
}
MODELS = VECTORISED | LOOPED | RECURRENT


def odd_loss(outputs, _):
    outputs = outputs.flatten(1)
    return (outputs * torch.arange(outputs.shape[1]).cos() + outputs.sin()).sum(1)


def case(name):
    build, shape = MODELS[name]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        objective = Objective(build(), lambda model, batch: model(batch[0]), odd_loss)
        inputs = torch.randn(RECORDS, *shape) if shape else torch.randint(4, (RECORDS, 7))
    return objective, (inputs, torch.zeros(RECORDS))


def tried(objective, batch):
    return Clipper.by_trial(objective, tuple(part[:1] for part in batch))


def clipped_sum(clipper, batch, sizes, clip_norm):
    def load(positions):
        return [tuple(part[row][None] for part in batch) for row in positions]

    sums = clipper.clipped_sum(load, np.arange(sum(sizes)), sizes, clip_norm)
    return torch.cat([sums.get(p, 0 * p).detach().flatten() for p in trainable(clipper.objective)])


def assert_equals_a_plain_loop(clipper, batch, sizes):
    objective, rows = clipper.objective, []
    for patient in np.split(np.arange(RECORDS), np.cumsum(sizes)[:-1]):
        loss = sum(objective(*(part[row][None] for part in batch))[0] for row in patient)
        found = torch.autograd.grad(loss, trainable(objective), materialize_grads=True)
        rows.append(torch.cat([gradient.flatten() for gradient in found]))
    norms = torch.stack(rows).norm(dim=1)
    expected = (norms.median() / norms).clamp(max=1) @ torch.stack(rows)
    found = clipped_sum(clipper, batch, sizes, float(norms.median()))
    assert (found - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("name", MODELS)
def test_each_kind_of_layer(name, monkeypatch):
    monkeypatch.setattr(forms, "MOST_GRADIENT_VALUES", 120)
    objective, batch = case(name)
    clipper = tried(objective, batch)
    assert name in RECURRENT or bool(clipper.vectorised) == (name in VECTORISED)
    for sizes in (PATIENTS, np.ones(RECORDS, int)):
        assert_equals_a_plain_loop(clipper, batch, sizes)


def test_a_patient_who_is_too_large_for_one_pass_is_still_clipped_whole(monkeypatch):
    monkeypatch.setattr(passes, "_MOST_RECORDS", 2)
    objective, batch = case("dense")
    assert_equals_a_plain_loop(tried(objective, batch), batch, np.array([1, 5, 1]))


@pytest.mark.parametrize("name", ["mlp", "cnn", "unet"])
def test_the_built_in_networks_in_one_batch_and_under_vmap(name):
    task = (Segmentation if name == "unet" else Classification)("abc")
    keys = {"channels": [4, 8]} if name in ("cnn", "unet") else {}
    masks = np.zeros((1, 8, 8) if name == "unet" else 1, np.int64)
    settings, blanks = (
        ModelSettings(name=name, norm="group", **keys),
        (np.zeros((1, 1, 8, 8), "f4"), masks),
    )
    factory = ModelFactory.create(settings, Path(), (1, 8, 8), task, blanks)
    objective = objective_of(factory, factory.build(0), TaskLoss(task))
    generator = torch.Generator().manual_seed(0)
    targets = torch.randint(3, (RECORDS, *masks.shape[1:]), generator=generator)
    batch = torch.randn(RECORDS, 1, 8, 8, generator=generator), targets
    for clipper in (Clipper.for_built_in(objective), tried(objective, batch)):
        assert clipper.vectorised
        assert_equals_a_plain_loop(clipper, batch, PATIENTS)


@pytest.mark.slow
@pytest.mark.parametrize("has_lora", [False, True])
@pytest.mark.parametrize("kind", ["bert", "gpt2", "llama"])
def test_transformers(kind, has_lora):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 9}
    config = transformers.AutoConfig.for_model(kind, **sizes, intermediate_size=16, pad_token_id=0)
    auto = "AutoModelForSequenceClassification" if kind == "bert" else "AutoModelForCausalLM"
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = getattr(transformers, auto).from_config(config)
        if has_lora:
            lora = peft.LoraConfig(r=2, init_lora_weights=False, fan_in_fan_out=kind == "gpt2")
            model = peft.get_peft_model(model, lora)
        ids = torch.randint(1, 9, (RECORDS, 6)) * (
            torch.arange(6) < torch.randint(2, 7, (RECORDS, 1))
        )

    def run(model, batch):
        return model(input_ids=batch[0], attention_mask=(batch[0] > 0).long()).logits

    batch = ids, torch.zeros(RECORDS)
    clipper = tried(Objective(model, run, odd_loss).train(), batch)
    assert clipper.vectorised
    assert 0 < clipped_sum(clipper, batch, PATIENTS, 0.01).norm() <= 0.04  # With its dropout.
    model.eval()
    assert_equals_a_plain_loop(clipper, batch, PATIENTS)


@pytest.mark.parametrize("name", ["dense", "few positions", "used twice", "norms", "branch"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_patient_with_a_record_that_is_not_finite_adds_nothing(name, value):
    objective, batch = case(name)
    clipper = tried(objective, batch)
    without = clipped_sum(clipper, batch, PATIENTS[:-1], 0.1)
    batch[0][-1] = value
    torch.testing.assert_close(clipped_sum(clipper, batch, PATIENTS, 0.1), without)


@pytest.mark.parametrize("shape", [(1, 2, 40), (2, 1, 40)])
def test_huge_gradients_that_cancel_never_get_past_the_clipping(shape):
    """They cancel between the positions of a record, or between the records of a patient."""
    generator = torch.Generator().manual_seed(0)
    layer, signs = nn.Linear(40, 40, bias=False), torch.tensor([1.0, -1.0]).view(shape[:2])
    objective = Objective(layer, lambda f, b: f(b[0]), lambda out, sign: (out.sum(2) * sign).sum(1))
    for scale in (1e2, 1e4, 1e6, 1e8):
        inputs = torch.randn(shape, generator=generator) + scale * torch.randn(
            40, generator=generator
        )
        clipper = tried(objective, (inputs, signs))
        assert clipped_sum(clipper, (inputs, signs), np.array(shape[:1]), 1.0).norm() <= 1.001

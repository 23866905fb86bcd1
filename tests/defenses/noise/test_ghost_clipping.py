"""Ghost clipping, and its fallback, against one backward pass for each record."""

import pytest
import torch
from opacus.layers import DPGRU
from torch import nn

from fedaudit.defenses.dp import ghost_clipping
from fedaudit.defenses.dp.ghost_clipping import GhostTape, allows_ghost_clipping
from fedaudit.defenses.dp.record_gradients import OpacusTape, clipped_sums, gradient_norms

RECORDS = 5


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


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = DPGRU(3, 4, batch_first=True)

    def forward(self, x):
        return self.layer(x)[0]


def frozen_weight():
    layer = nn.Linear(6, 3)
    layer.weight.requires_grad_(False)
    return layer


def chain(*layers):
    return nn.Sequential(*layers)


GHOST = {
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
}
FALLBACK = {
    "unknown layer": (lambda: chain(nn.Linear(6, 4), nn.PReLU()), (6,)),
    "changed forward": (lambda: chain(Doubled(6, 3)), (6,)),
    "recurrent": (Recurrent, (6, 3)),
}


def case(name):
    build, shape = (GHOST | FALLBACK)[name]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return build(), torch.randn(RECORDS, *shape) if shape else torch.randint(4, (RECORDS, 7))


def losses(module, inputs):
    outputs = module(inputs).flatten(1)
    return (outputs * torch.arange(outputs.shape[1]).cos() + outputs.sin()).sum(1)


def taped(module, inputs):
    tape = GhostTape(module) if allows_ghost_clipping(module) else OpacusTape(module)
    with tape.attached():
        tape.start(len(inputs))
        return tape.gradients(losses(module, inputs))


def one_by_one(module, inputs):
    parameters = [p for p in module.parameters() if p.requires_grad]
    each = (torch.autograd.grad(losses(module, one[None])[0], parameters) for one in inputs)
    return parameters, torch.stack([torch.cat([g.flatten() for g in own]) for own in each])


@pytest.mark.parametrize("name", GHOST | FALLBACK)
def test_norms_and_clipped_sums_are_those_of_the_records_own_gradients(name, monkeypatch):
    monkeypatch.setattr(ghost_clipping, "MOST_GRADIENT_VALUES", 120)
    module, inputs = case(name)
    assert allows_ghost_clipping(module) == (name in GHOST)
    parameters, rows = one_by_one(module, inputs)
    gradients, norms = taped(module, inputs), rows.norm(dim=1)
    torch.testing.assert_close(gradient_norms(gradients), norms, rtol=1e-4, atol=0)
    sums = clipped_sums(gradients, float(norms.median()))
    expected = (norms.median() / norms).clamp(max=1) @ rows
    found = torch.cat([sums[parameter].flatten() for parameter in parameters])
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["dense", "few positions", "used twice", "large image", "norms"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_record_that_is_not_finite_adds_nothing(name, value):
    module, inputs = case(name)
    without = clipped_sums(taped(module, inputs[1:]), 0.1)
    inputs[0] = value
    for parameter, found in clipped_sums(taped(module, inputs), 0.1).items():
        torch.testing.assert_close(found, without[parameter])


def test_positions_that_cancel_never_make_a_norm_too_small():
    generator = torch.Generator().manual_seed(0)
    layer, inputs = nn.Linear(40, 40, bias=False), torch.randn(50, 2, 40, generator=generator)
    inputs += 1e4 * torch.randn(50, 1, 40, generator=generator)
    tape = GhostTape(layer)
    with tape.attached():
        tape.start(50)
        found = gradient_norms(tape.gradients(layer(inputs).diff(dim=1).sum((1, 2))))
    assert (found >= 40**0.5 * inputs.diff(dim=1).norm(dim=(1, 2))).all()

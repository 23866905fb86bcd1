"""A part of the update that no attack reads has to bar a pass."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm, weight_norm

from fedaudit.attacks.layer_inputs import layers_of
from fedaudit.attacks.membership.unmixing import Unmixing
from fedaudit.questions.federations import federations_of
from fedaudit.questions.membership.blind_spots import blind_spots
from tests.helpers import audit, plan

RNG = np.random.default_rng(0)
DATA = {"x": RNG.normal(size=(300, 12)).astype("f"), "y": RNG.integers(2, size=300)}


class Net(nn.Module):
    def __init__(self, first, layer=None):
        super().__init__()
        self.matrix = nn.Parameter(torch.randn(12, 12))
        self.first, self.layer, self.head = first, layer, nn.Linear(12, 2)
        self.register_buffer("bank", torch.rand(4, 12))

    def forward(self, x):
        return self.head(self.first(self, x).relu())


def remembering(net, x):
    if net.training:
        net.bank.copy_(torch.cat([x, net.bank])[:4])
    return x


def routing(net, x):
    chosen, outputs = x[:, 0] > 0, x.clone()
    outputs[chosen] = x[chosen] @ net.matrix
    return outputs


def through(net, x):
    return net.layer(x)


def attending(net, x):
    return net.layer(*[x.view(-1, 2, 6)] * 3)[0].flatten(1)


def spec_of(first, layer=lambda: None, **federation):
    return {
        "data": {"source": DATA},
        "model": {"name": lambda: Net(first, layer())},
        "federation": {"clients": 3, "rounds": 1, **federation},
        "membership": {"reference_models": 2},
        "policy": {"max_auc": 0.99, "max_tpr_at_1pct_fpr": 1},
    }


def reasons(spec):
    return " ".join(blind_spots(plan(spec).arms[0].arm.recipe, reads_steps=True))


def test_a_buffer_that_no_attack_reads_is_named():
    assert "bank" in reasons(spec_of(remembering))


def test_unusual_first_layers_beyond_those_that_are_read_are_named():
    def layers():
        return nn.ModuleList(weight_norm(nn.Linear(12, 12)) for _ in range(13))

    assert "layer.12." in reasons(spec_of(lambda net, x: sum(f(x) for f in net.layer), layers))


@pytest.mark.parametrize(
    "spec",
    [
        spec_of(through, lambda: weight_norm(nn.Linear(12, 12))),
        spec_of(through, lambda: spectral_norm(nn.Linear(12, 12))),
        spec_of(lambda net, x: (x[:, None] * net.matrix).sum(2)),
        spec_of(lambda net, x: x @ net.matrix.tanh()),
        spec_of(routing),
    ],
    ids=["weight norm", "spectral norm", "broadcast", "function of a matrix", "expert"],
)
def test_an_unusual_first_layer_is_attacked(spec):
    assert reasons(spec) == ""
    spec["federation"] |= {"optimizer": "sgd", "local_layers": ["head"]}
    federations = replace(federations_of(plan(spec).arms[0].arm), attacks=(Unmixing(),))
    (target,) = federations.targets
    scores = target.run([], "cpu")[federations.assignments[0].prefix(0) + "score"]
    assert roc_auc_score(target.mask, scores) > 0.75


@pytest.mark.parametrize(
    ("spec", "first"),
    [
        (spec_of(lambda net, x: torch.einsum("bi,oi->bo", x, net.matrix)), "matrix"),
        (spec_of(lambda net, x: x @ net.matrix + net.bank.mean(0)), "matrix"),
        (
            spec_of(
                lambda net, x: net.layer(x @ net.matrix), lambda: weight_norm(nn.Linear(12, 12))
            ),
            "matrix",
        ),
        (spec_of(through, lambda: nn.GRUCell(12, 12)), "layer.weight_ih"),
        (
            spec_of(attending, lambda: nn.MultiheadAttention(6, 1, batch_first=True)),
            "layer.in_proj_weight",
        ),
        (spec_of(remembering, local_layers=["bank"]), "head.weight"),
    ],
)
def test_what_is_read_or_never_sent_is_no_blind_spot(spec, first):
    assert reasons(spec) == ""
    layer = layers_of(plan(spec).arms[0].arm.model)[0]
    assert (layer.name, layer.is_fixed) == (first, True)


def test_a_bank_of_records_bars_those_who_hold_the_weights_from_a_pass():
    report = audit(spec_of(remembering))
    (check,) = [one for one in report.arms[0].checks if one.id == "whole-update-read"]
    assert (check.outcome, check.observers) == ("failed", ["participant", "server"])
    assert "bank" in check.message
    assert report.verdict != "pass"

"""What colluders see, against means worked out by hand."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from fedaudit.attacks.membership.trajectory import LocalTrajectory, PeerTrajectory
from fedaudit.federation.layout import Layout
from fedaudit.federation.round import Round
from fedaudit.federation.settings import FederationSettings
from fedaudit.federation.topology import Topology
from fedaudit.federation.view import FederationProtocol, RoundViews
from fedaudit.sources.positions import assign
from fedaudit.unlearning.trained import sight_in
from tests.helpers import audit, finding, tiny_spec

SIZES = (10, 50, 20, 40, 30)
SENT = torch.randn(5, 6, generator=torch.Generator().manual_seed(0))
START = torch.full((1, 6), 0.3)


def protocol(colluders, *, is_exact=True, **keys):
    settings = FederationSettings(clients=5, colluders=colluders, secure_aggregation=True, **keys)
    return FederationProtocol(settings, 5, is_exact=is_exact, sizes=SIZES)


def mean(clients, models=SENT, weights=SIZES):
    own = torch.tensor([float(weights[client]) for client in clients])
    return own @ models[list(clients)] / own.sum()


def summed_round(senders=(0, 1, 2, 3, 4), summed=None, notes=()):
    summed, counts = mean(senders) if summed is None else summed, [SIZES[c] for c in senders]
    given = START, summed[None], senders, SENT[list(senders)], tuple(counts), sum(counts)
    return Round(1, Topology("server", 5), *given, notes=dict(notes), summed=summed)


def views(rules, **keys):
    return RoundViews(summed_round(**keys), rules, Layout.of_arrays({"w": START[0]}))


@pytest.mark.parametrize(("colluders", "honest"), [(2, [0, 2, 3]), (3, [0, 3])])
def test_the_largest_collude_and_are_taken_out_of_the_sum(colluders, honest):
    shown = views(protocol(colluders))
    assert torch.allclose(shown.shown_to("participant", 1, [3]).peers, mean(honest), atol=1e-5)
    seen = shown.shown_to("server", None, [3])
    assert sorted(seen.sent) == honest
    assert torch.allclose(seen.sent[3], mean(honest), atol=1e-5)


def test_colluders_help_a_participant_that_sits_the_round_out():
    seen = views(protocol(3), senders=(0, 2, 3, 4)).shown_to("participant", 1, [0])
    assert torch.allclose(seen.peers, mean([0, 2]), atol=1e-5)


def test_they_allow_for_the_servers_clipping_and_equal_weights():
    moves = SENT - START
    cut = START + moves * (1.5 / moves.norm(dim=1, keepdim=True)).clamp(max=1)
    notes = {"clip_norm": 1.5, "weight": 0.2}
    shown = views(protocol(3, is_exact=False), summed=cut.mean(dim=0), notes=notes)
    expected = cut[[0, 2]].mean(dim=0)
    assert torch.allclose(shown.shown_to("participant", 1, [0]).peers, expected, atol=1e-5)
    assert torch.allclose(shown.shown_to("server", None, [0]).sent[0], expected, atol=1e-5)


def test_all_but_one_have_the_last_update():
    rules = protocol(4)
    assert rules.credited("server") == "participant"
    assert torch.equal(views(rules).shown_to("server", None, [2]).sent[2], SENT[2])
    assert protocol(4, is_exact=False).credited("server") == "server"


def test_unlearning_is_watched_through_the_colluders_too():
    setup = SimpleNamespace(federation=protocol(3).settings, client_sizes=SIZES)
    round_, layout = summed_round(), Layout.of_arrays({"w": START[0]})
    assert torch.allclose(sight_in(setup, layout)(round_, 2), mean([0, 2]), atol=1e-5)


@pytest.mark.parametrize("colluders", range(5))
def test_every_client_is_attacked_once_and_never_by_itself(colluders):
    rules, holders = protocol(colluders), np.repeat(np.arange(5), SIZES)
    for assignment in assign([PeerTrajectory(), LocalTrajectory()], rules, holders):
        assert sorted(h for own in assignment.positions for h in own.holders) == list(range(5))
        if assignment.observer == "participant":
            for own in assignment.positions:
                coalition = rules.coalition(own.node, own.holders)
                assert len(coalition) == max(colluders, 1)
                assert not set(coalition) & set(own.holders)


@pytest.mark.slow
def test_colluders_rebuild_records_that_the_sum_hides():
    def rebuilt(colluders):
        federation = {"clients": 8, "records_per_client": 12, "rounds": 1, "local_epochs": 1}
        federation |= {"optimizer": "sgd", "secure_aggregation": True, "colluders": colluders}
        tables = {"data": {"limit": 900}, "model": {"hidden": [128]}, "federation": federation}
        (arm,) = audit(tiny_spec(**tables, reconstruction={"steps": 1})).arms
        return finding(arm, "dense-readout", "server").metrics["copied"].value

    assert rebuilt(6) > rebuilt(0) + 0.15

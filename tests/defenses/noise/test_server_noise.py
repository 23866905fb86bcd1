"""The noise that the three server-side defences really add, and what they let through."""

import math

import pytest
import torch
from torch import nn

from fedaudit.defenses.central_dp import CentralDP
from fedaudit.defenses.global_dp import GlobalDP
from fedaudit.defenses.metric_privacy import MetricPrivacy
from fedaudit.federation.layout import Layout
from tests.defenses.noise.support import along_first, random_updates, server, setup_of

ALL = [GlobalDP, MetricPrivacy, CentralDP]
SIZE = 40_000


def measured_noise(defense, deltas, setup=None, **round_):
    silent = defense.model_copy(update={"noise_multiplier": 0.0})
    (step, notes), (signal, _) = (server(d, setup)(deltas, **round_) for d in (defense, silent))
    noise = step - signal
    assert abs(noise.mean()) < 0.02 * noise.std()
    return float(noise.std()), notes


@pytest.mark.parametrize("aggregator", ["fedavg", "fedmedian", "fedavgm", "fedyogi"])
@pytest.mark.parametrize(("kind", "distance"), [(GlobalDP, 1), (MetricPrivacy, 2.5)])
def test_the_papers_mechanisms_add_the_noise_of_their_formula(kind, distance, aggregator):
    defense, deltas = (
        kind(clip_norm=2.0, noise_multiplier=0.6),
        along_first(9, 1, 0, -0.5, size=SIZE),
    )
    noise, notes = measured_noise(defense, deltas, setup_of(aggregator=aggregator))
    assert notes["sigma"] == pytest.approx(0.6 * 2 / (4 * distance))
    assert noise == pytest.approx(notes["sigma"], rel=0.02)


@pytest.mark.parametrize("answering", [4, 3, 0])
def test_central_dp_adds_the_same_noise_whoever_answers(answering):
    defense = CentralDP(clip_norm=2.0, noise_multiplier=0.6)
    noise, notes = measured_noise(defense, random_updates(answering, SIZE))
    assert notes == {"clip_norm": 2, "weight": 0.25, "sigma": pytest.approx(0.3)}
    assert noise == pytest.approx(0.3, rel=0.02)


def test_central_dp_adds_its_noise_before_the_servers_step():
    setup = setup_of(aggregator="fedopt", server_learning_rate=3.0)
    noise, _ = measured_noise(CentralDP(noise_multiplier=1.0), random_updates(4, SIZE), setup)
    assert noise == pytest.approx(3 / 4, rel=0.02)


def test_the_counterexample_has_one_mean_and_two_noise_levels():
    defense = MetricPrivacy(noise_multiplier=1.0)
    alike = along_first(0.01, 0.01, -0.01, -0.01, size=SIZE)
    opposed = along_first(1, 1, -1, -1, size=SIZE)
    assert torch.equal(alike.mean(dim=0), opposed.mean(dim=0))
    assert measured_noise(defense, alike)[0] == pytest.approx(1 / (4 * 0.02), rel=0.02)
    assert measured_noise(defense, opposed)[0] == pytest.approx(1 / (4 * 2), rel=0.02)
    sound = CentralDP(noise_multiplier=1.0)
    assert torch.equal(server(sound)(alike)[0], server(sound)(opposed)[0])


@pytest.mark.parametrize(("when", "expected"), [("after-clipping", 0.7), ("before-clipping", 3.5)])
def test_the_distance_is_the_largest_mean_over_arrays(when, expected):
    layout = Layout.of_arrays({"weight": torch.zeros(2, 1), "bias": torch.zeros(1)})
    deltas = torch.tensor([[0.0, 0, 0], [0.1, 0, 0.1], [0, 3, 4]])
    defense = MetricPrivacy(noise_multiplier=1.0, distance=when)
    assert server(defense, layout=layout)(deltas)[1]["distance"] == pytest.approx(expected)


@pytest.mark.parametrize("kind", ALL)
@pytest.mark.parametrize("deltas", [torch.zeros(4, 8), torch.ones(4, 8), torch.ones(1, 8)])
def test_zero_equal_and_lone_updates_get_finite_noise(kind, deltas):
    step, notes = server(kind(noise_multiplier=1.0))(deltas)
    assert step.isfinite().all()
    assert 0 < notes["sigma"] < math.inf


def hostile_updates(size):
    for seed, scale in enumerate([1e-20, 0.3, 1, 1e3, 1e20, 1e37]):
        yield scale * random_updates(1, size, seed)[0]
    yield torch.full((size,), 3e38)
    yield torch.full((size,), math.nan)
    yield along_first(-math.inf, size=size)[0]


@pytest.mark.parametrize(
    ("keys", "federation", "clients"),
    [
        ({}, {}, [0, 1, 2, 3]),
        ({}, {}, [0, 1, 3]),
        ({}, {"client_fraction": 0.5, "client_sampling": "poisson"}, [0, 1, 2]),
        ({"weight_cap": 300}, {}, [0, 1, 2, 3]),
        ({"adaptive": True}, {}, [0, 1, 2, 3]),
    ],
)
def test_no_hostile_update_moves_central_dp_by_more_than_its_noise_covers(
    keys, federation, clients
):
    defense = CentralDP(clip_norm=0.5, noise_multiplier=2.0, **keys)
    setup, others = (
        setup_of((700, 100, 100, 100), **federation),
        random_updates(len(clients) - 1, 50),
    )
    absent, notes = server(defense, setup)(others, clients[1:])
    covered = notes["sigma"] / 2
    steps = torch.stack(
        [
            server(defense, setup)(torch.cat([sign * update[None], others]), clients)[0]
            for update in hostile_updates(50)
            for sign in (1, -1)
        ]
    )
    assert 0.96 * covered < (steps - absent).norm(dim=1).max() <= 1.0001 * covered
    assert torch.pdist(steps).max() <= 2.0001 * covered


def test_under_global_dp_one_large_client_moves_the_mean_by_its_weight():
    setup, deltas = setup_of((700, 100, 100, 100)), along_first(5, 0, 0, 0)
    assert server(GlobalDP(noise_multiplier=0.0), setup)(deltas)[0][0] == pytest.approx(0.7)
    assert server(CentralDP(noise_multiplier=0.0), setup)(deltas)[0][0] == pytest.approx(0.25)
    capped = CentralDP(noise_multiplier=0.0, weight_cap=300)
    assert server(capped, setup)(deltas)[0][0] == pytest.approx(0.5)


@pytest.mark.parametrize("aggregator", ["fedavg", "fedadam", "fedyogi"])
@pytest.mark.parametrize("kind", [MetricPrivacy, CentralDP])
def test_buffers_are_clipped_and_counters_release_nothing(kind, aggregator):
    module = nn.BatchNorm1d(3)
    module.register_buffer("scale", torch.tensor(1.0))
    layout = Layout.of_module(module)
    start = layout.pack(module.state_dict())
    deltas = torch.zeros(4, layout.size)
    deltas[:, layout.parameters :] = torch.tensor([1e3, 2e3, 3e3, -4e3])[:, None]
    setup = setup_of(aggregator=aggregator)
    silent, _ = server(kind(noise_multiplier=0.0), setup, layout=layout)(deltas, start=start)
    assert silent.norm() == pytest.approx(0.5, rel=1e-4)
    step, _ = server(kind(noise_multiplier=50.0), setup, layout=layout)(deltas, start=start)
    arrays = layout.unpack(start + step)
    assert arrays["num_batches_tracked"] == 0
    assert arrays["running_var"].min() >= 0
    assert arrays["scale"].shape == ()
    assert (arrays["running_mean"] != layout.views(silent)["running_mean"]).all()


def test_adaptive_clipping_finds_the_quantile():
    defense = CentralDP(clip_norm=0.1, noise_multiplier=0.5, adaptive=True, target_quantile=0.7)
    step, deltas = server(defense, setup_of((1,) * 100)), along_first(*range(1, 101))
    norms = [step(deltas)[1]["clip_norm"] for _ in range(150)]
    assert norms[0] == 0.1
    assert norms[-1] == pytest.approx(70, rel=0.07)


def test_adaptive_clipping_pays_for_its_count_from_the_same_budget():
    defense = CentralDP(noise_multiplier=1.0, adaptive=True, clip_learning_rate=0.001)
    step, deltas = server(defense, setup_of((1,) * 40)), along_first(*[0, 99] * 20, size=100)
    rounds = [step(deltas) for _ in range(800)]
    clip_norms = torch.tensor([notes["clip_norm"] for _, notes in rounds], dtype=torch.float64)
    update_noise = (40 * torch.stack([step[1:] for step, _ in rounds]) / clip_norms[:, None]).std()
    count_noise = (40 * clip_norms.log().diff() / 0.001).std()
    assert update_noise > 1.02
    assert (update_noise**-2 + (2 * count_noise) ** -2) ** -0.5 == pytest.approx(1, abs=0.01)

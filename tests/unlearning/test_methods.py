from dataclasses import replace

import numpy as np
import pytest
import torch

from fedaudit.defenses.central_dp import CentralDP
from fedaudit.defenses.dp_sgd import DPSGD
from fedaudit.federation.records import Records
from fedaudit.questions.unlearning.measures import accuracy, true_gradient
from fedaudit.unlearning.federaser import replay
from fedaudit.unlearning.fisher import fisher_of
from fedaudit.unlearning.methods import METHODS
from fedaudit.unlearning.requests import Request
from fedaudit.unlearning.settings import MethodSettings
from fedaudit.unlearning.trained import array_norms
from tests.unlearning.federations import label_request, make_clients, train


def unlearn(trained, request, method, seed=1, **settings):
    settings = MethodSettings(method=method, **settings)
    return METHODS[method].unlearn(trained, request, settings, seed).after


def with_forgotten_spoilt(trained, request):
    source = trained.clients[0].source.copy()
    source[request.forgotten(trained.clients).rows] = np.nan
    return replace(trained, clients=[replace(own, source=source) for own in trained.clients])


@pytest.mark.parametrize("method", ["retrain", "federaser", "rapid-retrain"])
def test_training_again_never_reads_a_forgotten_record(method):
    trained, _ = train()
    request = label_request(trained)
    spoilt = unlearn(with_forgotten_spoilt(trained, request), request, method)
    assert spoilt.finite
    assert torch.equal(spoilt.last.shared, unlearn(trained, request, method).last.shared)


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("retrain", {}),
        ("federaser", {}),
        ("rapid-retrain", {"learning_rate": 0.05}),
        ("sga-ewc", {"learning_rate": 0.03, "epochs": 30}),
    ],
)
def test_each_method_can_forget_a_class_and_keep_the_rest(method, settings):
    trained, _ = train(rounds=12)
    request, network = label_request(trained, clients=range(3)), trained.network
    gone, kept = (
        request.forgotten(trained.clients),
        Records.joined(request.remaining(trained.clients)),
    )
    after = unlearn(trained, request, method, **settings).last.shared[0]
    assert accuracy(network, trained.run.last.shared[0], gone) > 0.9
    assert accuracy(network, after, gone) < 0.1
    assert accuracy(network, after, kept) > 0.9


def test_federaser_starts_afresh_and_reuses_only_the_updates_of_those_who_forget_nothing():
    trained, rounds = train()
    first = next(replay(trained, label_request(trained), seed=1))
    assert torch.equal(first.before[0], trained.network.initial)
    reused = [torch.equal(first.sent_by(c), rounds[0].sent_by(c)) for c in range(3)]
    assert reused == [False, True, True]
    # The forgotten label's bias can only fall in an update that did not see its records.
    bias = trained.network.layout.views(first.sent_by(0) - first.before[0])["output.bias"]
    assert bias.argmin() == 1


def test_federaser_replays_every_second_round_with_the_stored_norms():
    trained, rounds = train(rounds=5)
    layout, replayed = trained.network.layout, replay(trained, label_request(trained), seed=1)
    for new, old in zip(replayed, rounds[::2], strict=True):
        for client in range(3):
            norms = (array_norms(r.sent_by(client) - r.before[0], layout) for r in (new, old))
            torch.testing.assert_close(*norms, rtol=1e-4, atol=1e-6)


def test_large_stored_updates_go_to_disk_and_replay_alike():
    (small, _), (large, _) = train(), train(most_bytes=100)
    assert [each.stored._file.name is None for each in (small, large)] == [True, False]
    results = [unlearn(each, label_request(each), "federaser") for each in (small, large)]
    assert torch.equal(results[0].last.shared, results[1].last.shared)


def test_sga_ewc_descends_its_objective_and_is_averaged_in_by_the_requesters_weight():
    trained, _ = train(make_clients([20, 40, 40]), aggregator="fedadam")
    request, network, start = label_request(trained), trained.network, trained.run.last.shared[0]
    fisher = fisher_of(network, start, request.remaining(trained.clients)[0])
    stiffness, expected = 30 * torch.cat([part.flatten() for part in fisher.values()]), start
    for _ in range(3):
        gradient = true_gradient(network, expected, request.forgotten(trained.clients))
        expected = expected + 0.1 * (gradient - stiffness * (expected - start))
    settings = {"learning_rate": 0.1, "epochs": 3, "ewc_strength": 30}
    averaged = unlearn(trained, request, "sga-ewc", **settings).last
    torch.testing.assert_close(averaged.sent[0], expected)
    torch.testing.assert_close(averaged.shared[0] - start, 0.2 * (expected - start))
    replaced = unlearn(trained, request, "sga-ewc", merge="replace", **settings).last
    assert torch.equal(replaced.shared[0], averaged.sent[0])


@pytest.mark.parametrize("method", METHODS)
def test_a_client_can_leave_a_ring_that_samples_its_clients(method):
    trained, _ = train(make_clients([20] * 5), topology="ring", client_fraction=0.6)
    after = unlearn(trained, Request(0, {0: np.ones(20, dtype=bool)}), method)
    assert after.finite
    assert after.last.shared.shape == trained.run.last.shared.shape
    assert (0 in after.last.sent) == (method == "sga-ewc")


@pytest.mark.parametrize("method", METHODS)
def test_the_server_adds_new_noise_of_the_planned_size(method):
    trained, _ = train(defenses=[CentralDP(clip_norm=0.003, noise_multiplier=100.0)], rounds=1)
    start = trained.run.last.shared[0] if method == "sga-ewc" else trained.network.initial
    noise = unlearn(trained, label_request(trained), method).last.shared[0] - start
    earlier = trained.run.last.shared[0] - trained.network.initial
    assert float(noise.std()) == pytest.approx(100 * 0.003 / 3, rel=0.2)
    assert abs(torch.cosine_similarity(noise, earlier, dim=0)) < 0.3


@pytest.mark.parametrize("method", METHODS)
def test_dp_sgd_drowns_the_requesters_unlearning_step(method):
    def agreement(noise):
        defense = DPSGD(clip_norm=1.0, noise_multiplier=noise)
        trained, _ = train(defenses=[defense], rounds=1, batch_size=40, learning_rate=0.001)
        start = trained.run.last.shared[0] if method == "sga-ewc" else trained.network.initial
        sent = (unlearn(trained, label_request(trained), method, s).last.sent[0] for s in (1, 2))
        return torch.cosine_similarity(*(model - start for model in sent), dim=0)

    assert agreement(0.0) > 0.9
    assert abs(agreement(100.0)) < 0.3


def test_sga_ewc_still_ascends_under_dp_sgd():
    trained, _ = train(defenses=[DPSGD(clip_norm=100.0, noise_multiplier=0.0)], batch_size=40)
    request, start = label_request(trained), trained.run.last.shared[0]
    gradient = true_gradient(trained.network, start, request.forgotten(trained.clients))
    step = unlearn(trained, request, "sga-ewc").last.sent[0] - start
    assert torch.cosine_similarity(step, gradient, dim=0) > 0.99

import gc
import weakref

import numpy as np
import pytest
import torch
from torch.nn import functional

from fedaudit.federation.layout import Layout
from fedaudit.federation.plain import PlainTrainer
from fedaudit.federation.topology import Topology
from fedaudit.federation.training import ClientFit
from tests.federation.support import simulator

BATCH_NORM = {"name": "cnn", "channels": [3], "hidden": [5], "norm": "batch", "dropout": 0.3}


def gradient(federation, weights, records):
    module = federation.network.load(weights)
    inputs, labels = records.tensors(slice(None), "cpu")
    grads = torch.autograd.grad(
        functional.cross_entropy(module(inputs), labels), module.parameters()
    )
    return torch.cat([grad.ravel() for grad in grads])


def test_one_full_batch_round_is_a_gradient_step_on_the_pooled_records():
    federation = simulator(rounds=1, batch_size=100)
    start = federation.network.initial
    pooled = type(federation.clients[0]).joined(federation.clients)
    expected = start - 0.1 * gradient(federation, start, pooled)
    torch.testing.assert_close(next(iter(federation)).after[0], expected, atol=1e-6, rtol=0)


def test_fedprox_pulls_each_step_towards_the_global_model():
    federation = simulator((9,), rounds=1, batch_size=9, local_epochs=2, aggregator="fedprox")
    x, (records,) = federation.network.initial, federation.clients
    w = x - 0.1 * gradient(federation, x, records)
    w = w - 0.1 * (gradient(federation, w, records) + 0.5 * (w - x))
    torch.testing.assert_close(next(iter(federation)).sent[0], w, atol=1e-6, rtol=0)
    task = ClientFit(0, x, records, 0)
    plain = PlainTrainer()(federation.network, federation.training, task)
    torch.testing.assert_close(plain, w, atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("name", "groups"),
    [
        ("full", [(0, 1, 2, 3)] * 4),
        ("ring", [(0, 1, 3), (0, 1, 2), (1, 2, 3), (0, 2, 3)]),
        ("star", [(0, 1, 2, 3), (0, 1), (0, 2), (0, 3)]),
    ],
)
def test_without_a_server_each_averages_its_own_model_with_its_neighbours(name, groups):
    sizes = (30, 12, 5, 18)
    first, second = simulator(sizes, topology=name, rounds=2)
    for client, group in enumerate(groups):
        expected = sum(sizes[c] * first.sent[c] for c in group) / sum(sizes[c] for c in group)
        torch.testing.assert_close(second.received_by(client), expected, atol=1e-6, rtol=0)


def test_a_small_ring_is_fully_connected():
    assert Topology("ring", 3).aggregation_groups == ((0, 1, 2),)
    assert Topology("ring", 2).model_of == (0, 0)


def test_a_share_of_the_clients_is_drawn_anew_each_round():
    rounds = list(simulator((4,) * 10, client_fraction=0.3, rounds=30))
    assert {len(round_.senders) for round_ in rounds} == {3}
    assert {client for round_ in rounds for client in round_.senders} == set(range(10))


def test_a_round_in_which_nobody_is_drawn_changes_nothing():
    rounds = list(simulator(client_fraction=0.1, client_sampling="poisson", rounds=8))
    silent = [round_ for round_ in rounds if not round_.senders]
    assert silent
    assert all(torch.equal(round_.before, round_.after) for round_ in silent)


@pytest.mark.parametrize("aggregator", ["fedadam", "fedyogi", "fedavgm"])
def test_a_server_optimiser_steps_parameters_only(aggregator):
    federation = simulator(model=BATCH_NORM, aggregator=aggregator, server_learning_rate=2.0)
    layout = federation.network.layout
    (variance,) = [slot.span for slot in layout.slots if slot.name.endswith("running_var")]
    for round_ in federation:
        mean = torch.tensor(round_.counts) / round_.total_count @ round_.sent[:, variance]
        torch.testing.assert_close(round_.after[0, variance], mean)
        assert round_.after.isfinite().all()
        assert (mean > 0).all()


def test_queries_leave_no_trace_under_dropout_and_batch_norm():
    federation = simulator(model=BATCH_NORM)
    network, records = federation.network, federation.clients[0]
    weights = list(federation)[-1].after[0]
    answers = network.logits(weights, records)
    np.testing.assert_array_equal(network.logits(weights, records), answers)
    np.testing.assert_allclose(
        network.logits(weights, records.take(slice(1))), answers[:1], atol=1e-6
    )
    assert torch.equal(network.read(), weights)


def test_a_last_batch_of_one_record_trains_under_batch_norm():
    (round_,) = simulator((9, 1), model={"hidden": [4], "norm": "batch"}, rounds=1)
    assert round_.senders == (0, 1)


@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_an_update_that_is_not_finite_is_left_out_and_reported(poison):
    federation = simulator()
    sent = federation.train(1, [0, 1, 2])
    sent[1, 7] = poison
    round_ = federation.aggregate(1, [0, 1, 2], sent)
    assert (round_.senders, round_.left_out) == ((0, 2), (1,))
    torch.testing.assert_close(round_.after[0], (30 * sent[0] + 5 * sent[2]) / 35)


@pytest.mark.parametrize("model", [None, BATCH_NORM])
def test_the_seed_alone_decides_a_run(model):
    def final(seed):
        return list(simulator(model=model, seed=seed, augment=["flip", "crop"]))[-1].after

    torch.manual_seed(1)
    first, state = final(0), torch.get_rng_state()
    assert torch.equal(state, torch.manual_seed(1).get_state())
    torch.manual_seed(2)
    assert torch.equal(first, final(0))
    assert not torch.equal(first, final(1))


def test_no_round_is_kept():
    rounds = iter(simulator(rounds=4))
    sent = weakref.ref(next(rounds).sent)
    next(rounds)
    gc.collect()
    assert sent() is None


def test_arrays_are_paired_by_name_and_keep_their_types():
    arrays = {"count": torch.tensor(3), "w": torch.tensor([[1.0, 2.0]]), "b": torch.tensor([4.0])}
    layout = Layout.of_arrays(arrays)
    packed = layout.pack(dict(reversed(arrays.items())))
    assert packed.tolist() == [1, 2, 4, 3]
    assert layout.parameters == 3
    assert layout.unpack(packed + 0.4)["count"].tolist() == 3

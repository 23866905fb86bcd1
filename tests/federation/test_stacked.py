"""The fast path is held to the plain one, which is PyTorch's own loop."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from fedaudit.federation.network import Network
from fedaudit.federation.plain import PlainTrainer
from fedaudit.federation.records import Records
from fedaudit.federation.simulator import choose_trainer, train_clients
from fedaudit.federation.stacked import schedule, trainer
from fedaudit.federation.stacked.trainer import StackedTrainer
from fedaudit.federation.training import ClientFit, LocalTraining
from fedaudit.models.factory import ModelFactory
from fedaudit.models.settings import ModelSettings

CLASSES = 4
SGD = LocalTraining(epochs=2, batch_size=8, optimizer="sgd", learning_rate=0.05)
ADAM = replace(SGD, optimizer="adam", learning_rate=0.002)
MLP = {"hidden": [12, 6]}
CNN = {"name": "cnn", "channels": [4, 6], "hidden": [10]}


def network_of(model, shape=(3, 9, 11)):
    return Network(ModelFactory.create(ModelSettings(**model), Path(), shape, CLASSES), seed=1)


def tasks_of(network, sizes=(9, 24, 1, 24, 13), dtype=np.uint8, own_starts=False):
    rng = np.random.default_rng(0)
    source = rng.random((80, *network.factory.input_shape))
    source = (source * (np.iinfo(dtype).max if np.dtype(dtype).kind == "u" else 1)).astype(dtype)
    source.setflags(write=False)
    return [
        ClientFit(
            client,
            network.initial * (1 + client / 10) if own_starts else network.initial,
            Records(source, rng.permutation(80)[:size], rng.integers(CLASSES, size=size)),
            seed=100 + client,
        )
        for client, size in enumerate(sizes)
    ]


def assert_paths_agree(network, training, tasks, tolerance=2e-4):
    """Each client's update may differ by this share of its length."""
    assert isinstance(choose_trainer(network, training), StackedTrainer)
    stacked = train_clients(network, training, tasks)
    for row, task in zip(stacked, tasks, strict=True):
        plain = PlainTrainer()(network, training, task)
        assert (row - plain).norm() <= tolerance * (plain - task.start).norm()


@pytest.mark.parametrize("model", [MLP, CNN], ids=["mlp", "cnn"])
@pytest.mark.parametrize(
    "training",
    [
        SGD,
        replace(SGD, momentum=0.9),
        replace(SGD, weight_decay=0.1),
        replace(SGD, proximal_mu=0.5),
        replace(SGD, momentum=0.5, weight_decay=0.1, proximal_mu=2.0),
        replace(SGD, class_weights="balanced"),
        replace(SGD, class_weights=(1.0, 5.0, 0.2, 1.0)),
        replace(SGD, augment=("flip", "crop", "rotate")),
        replace(SGD, batch_size=1, epochs=1),
        replace(SGD, batch_size=10**9),
        ADAM,
        replace(ADAM, momentum=0.9, weight_decay=0.1, proximal_mu=0.5),
    ],
)
def test_every_way_of_training_matches(model, training):
    network = network_of(model)
    assert_paths_agree(network, training, tasks_of(network))


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        ({"hidden": []}, (7,)),
        ({"hidden": [1]}, (1,)),
        ({**MLP, "dropout": 0.3}, (7,)),
        ({**MLP, "normalize": {"mean": [0.1, 0.5], "std": 0.3}}, (2,)),
        ({**CNN, "normalize": {"mean": 0.5, "std": [0.2, 0.3, 0.4]}}, (3, 8, 8)),
        ({**CNN, "pool_last": False, "hidden": [8, 6], "dropout": 0.1}, (1, 10, 10)),
        ({**CNN, "hidden": []}, (1, 4, 4)),
        ({**CNN, "channels": [1, 16, 1]}, (1, 8, 8)),
        ({**CNN, "channels": [17]}, (1, 6, 6)),
        (CNN, (1, 9, 7)),
    ],
)
@pytest.mark.parametrize("sizes", [(17,), (9, 20, 5)])
def test_every_architecture_matches(model, shape, sizes):
    network = network_of(model, shape)
    assert_paths_agree(network, SGD, tasks_of(network, sizes, np.float32))


@pytest.mark.parametrize("batch_size", [16, 21])
def test_a_layer_so_wide_that_it_may_get_another_kernel_matches(batch_size):
    network = network_of({"hidden": [160]}, (1, 32, 32))
    assert_paths_agree(network, replace(SGD, batch_size=batch_size), tasks_of(network))


@pytest.mark.parametrize("model", [MLP, CNN], ids=["mlp", "cnn"])
def test_clients_may_start_from_models_of_their_own(model):
    network = network_of(model)
    tasks = tasks_of(network, dtype=np.uint16, own_starts=True)
    starts = [task.start.clone() for task in tasks]
    assert_paths_agree(network, replace(SGD, proximal_mu=0.5), tasks)
    assert all(task.start.equal(start) for task, start in zip(tasks, starts, strict=True))


@pytest.mark.parametrize("training", [SGD, ADAM, replace(SGD, precision="bfloat16")])
def test_flat_patches_of_grey_images_tie_in_pooling_and_still_match(training):
    network = network_of(CNN, (1, 10, 12))
    tasks = tasks_of(network, (16, 9))
    flat = tasks[0].records.source.copy()
    flat[..., :6, :] = 200
    tasks = [replace(task, records=replace(task.records, source=flat)) for task in tasks]
    assert_paths_agree(network, training, tasks, 0.15 if training.precision == "bfloat16" else 2e-4)


def test_several_stacks_and_blocks_of_records_match(monkeypatch):
    monkeypatch.setattr(trainer, "CPU_STACK_BYTES", 60_000)
    monkeypatch.setattr(schedule, "BLOCK_BYTES", 10_000)
    network = network_of(MLP)
    assert_paths_agree(network, SGD, tasks_of(network, (30, 0, 5, 12, 40, 8, 8, 21)))


@pytest.mark.parametrize("model", [MLP, CNN], ids=["mlp", "cnn"])
def test_bfloat16_stays_near_the_plain_path_and_is_really_used(model):
    network = network_of(model)
    tasks, low = tasks_of(network, (16, 12)), replace(SGD, precision="bfloat16")
    assert_paths_agree(network, low, tasks, tolerance=0.15)
    assert not train_clients(network, low, tasks).equal(train_clients(network, SGD, tasks))


@pytest.mark.parametrize("model", [MLP, CNN], ids=["mlp", "cnn"])
def test_a_client_that_diverges_does_not_infect_the_others(model):
    network = network_of(model)
    tasks = tasks_of(network, (16, 11, 16))
    healthy = train_clients(network, SGD, tasks)
    tasks[1] = replace(tasks[1], start=torch.full_like(network.initial, torch.nan))
    models = train_clients(network, SGD, tasks)
    assert models[1].isnan().any()
    torch.testing.assert_close(models[[0, 2]], healthy[[0, 2]])


def test_clients_may_store_their_records_in_different_types():
    network = network_of(MLP)
    assert_paths_agree(network, SGD, tasks_of(network) + tasks_of(network, dtype=np.float32))


def test_no_clients_give_no_models():
    network = network_of(MLP)
    assert train_clients(network, SGD, []).shape == (0, network.layout.size)


def test_global_random_state_is_untouched_and_the_result_is_an_ordinary_tensor():
    network = network_of({**MLP, "dropout": 0.5})
    before = torch.get_rng_state()
    models = train_clients(network, SGD, tasks_of(network))
    assert torch.get_rng_state().equal(before)
    assert not models.is_inference()


@pytest.mark.parametrize(
    ("model", "training"),
    [
        ({"norm": "batch"}, SGD),
        ({**CNN, "norm": "group"}, SGD),
        ({"freeze": "backbone"}, SGD),
        ({"name": "resnet18", "norm": "none"}, SGD),
        (MLP, replace(SGD, procedure=PlainTrainer())),
    ],
)
def test_what_it_cannot_do_exactly_is_declined(model, training):
    assert not isinstance(choose_trainer(network_of(model), training), StackedTrainer)


def test_memory_is_reused_only_when_no_part_of_it_is_held():
    network = network_of(MLP)
    tasks = tasks_of(network)
    models = train_clients(network, SGD, tasks)
    address, held = models.data_ptr(), models[1].numpy()
    expected = held.copy()
    del models
    later = train_clients(network, ADAM, tasks)
    np.testing.assert_array_equal(held, expected)
    assert later.data_ptr() != address
    del held
    assert train_clients(network, SGD, tasks).data_ptr() == address

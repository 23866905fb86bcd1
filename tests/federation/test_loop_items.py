"""A training function gets the items that the user's dataset gives, and is tried for faults."""

import copy
from collections import namedtuple

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from fedaudit.federation.client_dataset import ClientDataset
from fedaudit.federation.own_loop import run_loop
from fedaudit.federation.records import Records
from fedaudit.federation.training import ClientFit
from tests.helpers import faults_of, plan

COUNT = 40
RNG = np.random.default_rng(0)
ROWS = torch.tensor(RNG.normal(size=(COUNT, 3)), dtype=torch.float32)
CLASSES = torch.arange(COUNT) % 2
PIXELS = RNG.integers(256, size=(COUNT, 8, 8, 3), dtype=np.uint8)
MASKS = PIXELS[..., 0] > 128
Pair = namedtuple("Pair", "x y")


def spec_of(items, task="classification", model=(), data=(), **federation):
    return {
        "task": {"name": task},
        "data": {"source": lambda: items, **dict(data)},
        "model": dict(model) or ({"name": "unet", "channels": [2]} if "seg" in task else {}),
        "federation": {"clients": 1, "rounds": 1, **federation},
    }


def assert_same(ours, theirs):
    assert type(ours).__name__ == type(theirs).__name__ or isinstance(ours, Image.Image)
    if isinstance(theirs, dict):
        assert list(ours) == list(theirs)
        ours, theirs = list(ours.values()), list(theirs.values())
    if isinstance(theirs, tuple | list):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        np.testing.assert_array_equal(np.asarray(ours), np.asarray(theirs), strict=True)


@pytest.mark.parametrize(
    ("task", "item"),
    [
        ("regression", lambda n: (ROWS[n], ROWS[n, 0])),
        ("regression", lambda n: [ROWS[n].double().numpy(), ROWS[n, :2][None]]),
        ("classification", lambda n: (ROWS[n], 2.0 * CLASSES[n, None] - 1, ROWS[n, 1], n, "a" * n)),
        ("classification", lambda n: (ROWS[n].tolist(), ["ill", "well"][n % 2], {"at": None})),
        ("classification", lambda n: (PIXELS[n], np.eye(2, dtype=np.float32)[n % 2])),
        ("classification", lambda n: (Image.fromarray(PIXELS[n]), n % 2 == 0)),
        (
            "classification",
            lambda n: {"id": n, "label": np.int8(n % 2), "image": PIXELS[n, ..., 0]},
        ),
        ("classification", lambda n: ((ROWS[n], CLASSES[:3]), CLASSES[n], ROWS[: n % 3])),
        ("multi-label", lambda n: (ROWS[n], ROWS[n] > 0)),
        ("segmentation", lambda n: (PIXELS[n], torch.tensor(MASKS[n, None] * 255.0))),
        ("segmentation", lambda n: (PIXELS[n], np.stack([~MASKS[n], MASKS[n]], axis=-1))),
        (
            "segmentation",
            lambda n: tuple(map(Image.fromarray, (PIXELS[n], MASKS[n] * np.uint8(9)))),
        ),
    ],
)
def test_items_come_back_as_the_dataset_gave_them(task, item):
    items = [item(n) for n in range(COUNT)]
    model = (
        {"name": WithOption} if isinstance(items[0], tuple) and type(items[0][0]) is tuple else {}
    )
    arm = plan(spec_of(items, task, model)).arms[0].arm
    records = Records.of(arm.dataset, np.arange(COUNT))
    for pair in zip(ClientDataset(arm.model, records), items, strict=True):
        assert_same(*pair)


def test_a_planted_label_reaches_the_function_in_the_form_of_the_items():
    arm = plan(spec_of([Pair(ROWS[n], [3, 7][n % 2]) for n in range(COUNT)])).arms[0].arm
    flipped = Records.of(arm.dataset, np.arange(2), labels=np.array([1, 0]))
    assert [item.y for item in ClientDataset(arm.model, flipped)] == [7, 3]


def step(model, inputs, targets, loss=functional.cross_entropy):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loss(model(*inputs) if isinstance(inputs, tuple) else model(inputs), targets).backward()
    optimizer.step()
    return model


def weights_after(train, items=None, **keys):
    arm = plan(spec_of(items or TensorDataset(ROWS, CLASSES), train=train, **keys)).arms[0].arm
    network, records = arm.recipe.network(0, "cpu"), Records.of(arm.dataset, arm.dataset.train)
    return run_loop(arm.own_loop, network, ClientFit(0, network.initial, records, 0)), arm


@pytest.mark.parametrize(
    "returning",
    [
        lambda copied: copied,
        lambda copied: (0.3, copied.state_dict()),
        lambda copied: {"loss": torch.ones(()), "weights": nn.DataParallel(copied).state_dict()},
        lambda copied: ([p.detach().numpy() for p in copied.parameters()], COUNT, {}),
    ],
)
def test_the_weights_that_a_function_returns_are_audited(returning):
    in_place, _ = weights_after(lambda model, dataset, _: [step(model, *dataset[:]) and 0.5])
    copied, _ = weights_after(lambda m, dataset, _: returning(step(copy.deepcopy(m), *dataset[:])))
    assert copied.equal(in_place)


def test_a_model_is_attacked_in_the_layout_of_its_items():
    items = [(PIXELS[n] / np.float32(255), n % 2) for n in range(COUNT)]
    model = {"name": lambda: nn.Sequential(nn.Flatten(), nn.Linear(192, 2))}
    weights, arm = weights_after(lambda m, dataset, _: step(m, *dataset[:]), items, model=model)
    network = arm.recipe.network(0, "cpu")
    arrays = network.layout.views(weights)
    right = functional.linear(torch.tensor(items[0][0]).flatten(), *arrays.values())
    np.testing.assert_allclose(network.logits(weights, arm.dataset.features[:1])[0], right, 1e-4)


class WithOption(nn.Linear):
    def __init__(self):
        super().__init__(3, 2)

    def forward(self, x, shift=None):
        return super().forward(x if shift is None else x + shift)


def only_the_first_model():
    seen = []

    def train(model, dataset, context):
        seen.append(model)
        step(seen[0], *dataset[:])

    return train


def as_an_update(model, dataset, context):
    trained = step(copy.deepcopy(model), *dataset[:])
    return [new - old for new, old in zip(trained.parameters(), model.parameters(), strict=True)]


@pytest.mark.parametrize(
    ("train", "words"),
    [
        (lambda model, dataset, _: None, "left the model as it was"),
        (lambda m, dataset, _: step(copy.deepcopy(m), *dataset[:]) and 1, "left the model as it"),
        (lambda m, dataset, _: step(m, ROWS, CLASSES), "whatever records it is given"),
        (only_the_first_model(), "no later one"),
        (as_an_update, "look like an update"),
        (lambda m, dataset, _: step(m, dataset[:][0] / 255, dataset[:][1]), "the attacks would"),
        (lambda m, d, _: step(m, (d[:][0], d[:][0] ** 2), d[:][1]), "inputs that change"),
    ],
)
def test_a_function_whose_training_would_not_be_audited_is_refused(train, words):
    tables = spec_of(TensorDataset(ROWS, CLASSES), model={"name": WithOption}, train=train)
    (fault,) = faults_of(tables)
    assert words in fault


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("loss", [functional.mse_loss, lambda a, b: (b - a).square().mean()])
def test_a_loss_that_broadcasts_is_refused(loss):
    def train(model, dataset, context):
        step(model, *dataset[:], lambda outputs, targets: loss(outputs.squeeze(1), targets))

    arrays = {"source": (ROWS, ROWS[:, 0])}
    (fault,) = faults_of(spec_of(None, "regression", data=arrays, train=train))
    assert "learns only their mean" in fault


class Supervised(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList([nn.Linear(3, 2), nn.Linear(3, 2)])

    def forward(self, x):
        return (
            torch.stack([head(x) for head in self.heads], 1) if self.training else self.heads[0](x)
        )


def test_other_outputs_in_training_mode_need_and_reach_the_users_function():
    def train(model, dataset, context):
        step(model, *dataset[:], lambda heads, y: functional.cross_entropy(heads.sum(1), y))

    weights, arm = weights_after(train, model={"name": Supervised})
    assert (weights != arm.recipe.network(0, "cpu").initial).all()
    (fault,) = faults_of(spec_of(TensorDataset(ROWS, CLASSES), model={"name": Supervised}))
    assert "federation.train" in fault


def test_every_input_reaches_the_model_or_the_audit_stops():
    items = [((ROWS[n], ROWS[n] ** 2), CLASSES[n]) for n in range(COUNT)]
    assert len(plan(spec_of(items, model={"name": WithOption})).arms[0].arm.model.takes_ids) == 2
    (fault,) = faults_of(spec_of(items))
    assert "a record has several" in fault

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from fedaudit.support.errors import InputError


def parameter_count(model):
    return sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize("name", ["mlp", "cnn", "vgg16", "resnet18", "resnet50"])
@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 224, 224)])
def test_every_network_takes_small_grey_and_large_colour_images(create, name, shape):
    with torch.no_grad():
        assert create(shape, name=name).build(0)(torch.rand(1, *shape)).shape == (1, 3)


@pytest.mark.parametrize(
    ("keys", "shape"),
    [
        ({"norm": "batch"}, (5,)),
        ({"name": "cnn", "norm": "batch"}, (3, 9, 14)),
        ({"name": "resnet18"}, (1, 28, 28)),
    ],
)
def test_batch_norm_learns_from_a_batch_of_one(create, keys, shape):
    assert create(shape, **keys).check(np.ones((1, *shape), np.float32)) == []


def test_only_a_lone_value_leaves_the_running_statistics_alone(create):
    original = create((5,), norm="batch").build(0)
    model = copy.deepcopy(original)
    model(torch.ones(1, 5))
    assert model.dense_norm1.num_batches_tracked == 0
    model(torch.ones(2, 5))
    assert model.dense_norm1.num_batches_tracked == 1
    assert original.dense_norm1.num_batches_tracked == 0


@pytest.mark.parametrize(
    ("name", "published", "key"),
    [
        ("resnet18", 11_689_512, "layer2.0.downsample.1.running_var"),
        ("resnet50", 25_557_032, "layer3.5.conv3.weight"),
    ],
)
def test_resnets_have_the_size_and_names_of_torchvisions(create, name, published, key):
    model = create((3, 224, 224), 1000, name=name).build(0)
    assert parameter_count(model) == published
    assert {"conv1.weight", "bn1.bias", key, "fc.weight"} <= model.state_dict().keys()


def test_vgg16_has_the_published_convolutions(create):
    model = create((3, 32, 32), name="vgg16", norm="none").build(0)
    convolutions = [layer for layer in model if isinstance(layer, nn.Conv2d)]
    assert sum(map(parameter_count, convolutions)) == 14_714_688


def test_cnn_equals_the_textbook_order_of_relu_and_pooling(create):
    model = create(name="cnn", channels=[4, 6, 8], pool_last=False, hidden=[5]).build(0)
    inputs = torch.linspace(-1, 1, 128).view(2, 1, 8, 8)
    maps = functional.max_pool2d(model.conv1(inputs).relu(), 2)
    maps = model.conv3(functional.max_pool2d(model.conv2(maps).relu(), 2)).relu()
    assert model(inputs).equal(model.output(model.dense1(maps.flatten(1)).relu()))


def test_answers_repeat_and_leave_no_trace(create):
    model = create(name="cnn", norm="batch", dropout=0.5).build(0).eval()
    before, inputs = copy.deepcopy(model.state_dict()), torch.ones(4, 1, 8, 8)
    assert model(inputs).equal(model(inputs))
    torch.testing.assert_close(model.state_dict(), before)


@pytest.mark.parametrize("name", ["mlp", "cnn", "vgg16", "resnet18"])
def test_group_norm_keeps_each_record_to_itself(create, name):
    model = create((1, 28, 28), name=name, norm="group").build(0)
    inputs = torch.linspace(0, 1, 2 * 784).view(2, 1, 28, 28)
    with torch.no_grad():
        torch.testing.assert_close(model(inputs)[:1], model(inputs[:1]), atol=1e-3, rtol=0)
    assert not list(model.buffers())
    assert not any(getattr(layer, "inplace", False) for layer in model.modules())


@pytest.mark.parametrize(
    ("keys", "shape", "message"),
    [
        ({"name": "cnn"}, (30,), "needs images"),
        ({"name": "cnn", "channels": [2] * 4}, (1, 8, 8), "cannot be halved 4 times"),
        ({"hidden": [10**6, 10**6]}, (4,), "parameters"),
        ({"hidden": [10**6] * 2}, (4,), "parameters"),
    ],
)
def test_impossible_networks_are_refused(create, keys, shape, message):
    with pytest.raises(InputError, match=message):
        create(shape, **keys)


def test_a_network_that_the_memory_cannot_hold_is_refused_before_it_is_built(create, monkeypatch):
    monkeypatch.setattr("fedaudit.models.built_in.usable_memory", lambda: 2 * 2**30)
    with pytest.raises(InputError, match=r"need over 13\.4 GiB of memory, and 2\.0 GiB are free"):
        create(hidden=[30000, 30000])

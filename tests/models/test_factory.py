import copy
import pickle
import random

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from fedaudit.models.factory import ModelFactory
from fedaudit.support.errors import InputError

INPUTS = torch.linspace(0, 1, 4 * 64).view(4, 1, 8, 8)
LINEAR = "return nn.Sequential(nn.Flatten(), nn.Linear(64, classes))"


def trainable(model):
    return {name for name, parameter in model.named_parameters() if parameter.requires_grad}


def test_the_seed_alone_decides_the_weights_whatever_generator_the_code_uses(own):
    factory = own("""
        import random, numpy
        layer = nn.Linear(64, classes)
        layer.bias.data += random.random() + numpy.random.rand()
        return nn.Sequential(nn.Flatten(), layer)
    """)
    states = torch.get_rng_state(), random.getstate()
    first, other, again = (factory.build(seed)(INPUTS) for seed in (1, 2, 1))
    assert first.equal(again)
    assert not first.equal(other)
    assert torch.get_rng_state().equal(states[0])
    assert random.getstate() == states[1]


def test_a_pickled_factory_needs_no_file(tmp_path, own):
    model = own(LINEAR).build(5)
    save_file(model.state_dict(), tmp_path / "start.safetensors")
    sent = pickle.dumps(own(f"{LINEAR}  # not yet imported", weights="start.safetensors"))
    for file in tmp_path.iterdir():
        file.unlink()
    assert pickle.loads(sent).build(0)(INPUTS).equal(model(INPUTS))


def test_builds_share_no_memory(tmp_path, create):
    save_file(create().build(5).state_dict(), tmp_path / "start.safetensors")
    factory = create(weights="start.safetensors")
    factory.build(0).output.bias.data.zero_()
    assert factory.build(0).output.bias.all()


def test_the_fingerprint_follows_content_and_not_paths(tmp_path, create, own):
    for name, seed in (("a", 0), ("copy", 0), ("b", 1)):
        save_file(create().build(seed).state_dict(), tmp_path / name)
    factories = [
        create(),
        create(hidden=[65]),
        create((1, 8, 9)),
        create(classes=4),
        create(freeze="backbone"),
        create(normalize={"mean": 0.5, "std": 1}),
        create(weights="a"),
        create(weights="b"),
        own(LINEAR),
        own(f"{LINEAR}.append(nn.Tanh())"),
    ]
    assert len({factory.fingerprint for factory in factories}) == len(factories)
    assert create(weights="copy").fingerprint == create(weights="a").fingerprint
    (tmp_path / "moved").mkdir()
    (tmp_path / "net.py").rename(tmp_path / "moved/net.py")
    moved = ModelFactory.create(factories[-1].settings, tmp_path / "moved", (1, 8, 8), 3)
    assert moved.fingerprint == factories[-1].fingerprint


def test_the_fingerprint_follows_weights_that_the_code_loads_itself(tmp_path, own):
    path, fingerprints = tmp_path / "bias.pt", set()
    for value in (0.0, 1.0):
        torch.save(torch.full((3,), value), path)
        factory = own(f"""
            layer = nn.Linear(64, classes)
            layer.bias.data = torch.load({str(path)!r}, weights_only=True)
            return layer
        """)
        fingerprints.add(factory.fingerprint)
    assert len(fingerprints) == 2


def test_normalisation_changes_the_inputs_and_no_name(create):
    plain = create((2, 4, 4)).build(0)
    model = copy.deepcopy(create((2, 4, 4), normalize={"mean": [1, 2], "std": 4}).build(0))
    inputs = INPUTS.view(8, 2, 4, 4)
    expected = torch.stack([(inputs[:, 0] - 1) / 4, (inputs[:, 1] - 2) / 4], dim=1)
    assert model(inputs).equal(plain(expected))
    assert model.state_dict().keys() == plain.state_dict().keys()


@pytest.mark.parametrize(
    ("freeze", "layers"),
    [
        ("backbone", {"output"}),
        ("conv*", {"dense1", "output"}),
        (["conv1", "dense1.weight", "dense1.bias"], {"conv2", "output"}),
    ],
)
def test_frozen_layers_are_named_by_pattern(create, freeze, layers):
    model = create(name="cnn", freeze=freeze).build(0)
    assert trainable(model) == {f"{layer}.{end}" for layer in layers for end in ("weight", "bias")}


def test_a_frozen_batch_norm_keeps_its_statistics_in_a_copy_too(create):
    model = copy.deepcopy(create(name="cnn", norm="batch", freeze="norm1").build(0))
    model.eval().train()(INPUTS)
    assert not model.norm1.running_mean.any()
    assert model.norm2.running_mean.any()


def test_all_faults_come_at_once(create):
    with pytest.raises(InputError) as raised:
        create(weights="absent.pt", freeze="dence1", normalize={"mean": [0, 0, 0], "std": 1})
    assert len(raised.value.faults) == 3
    assert "Use 'dense1'" in str(raised.value)


def test_nothing_trainable_is_explained(create):
    (fault,) = create(freeze="*").check(np.ones((2, 1, 8, 8), np.float32))
    assert "nothing would be learnt" in fault.cause

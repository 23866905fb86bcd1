"""Against a stand-in for timm, which needs torchvision and a connection."""

import pickle
import sys
from collections import OrderedDict
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from fedaudit.support.errors import InputError


class FakeTimm:
    __spec__ = ModuleSpec("timm", None)
    __version__ = "1.0"
    online = True

    def list_models(self):
        return ["tinynet", "tinyvit"]

    def is_model(self, name):
        return name.partition(".")[0] in self.list_models()

    def get_pretrained_cfg(self, name):
        return SimpleNamespace(fixed_input_size="vit" in name)

    def create_model(self, name, pretrained, num_classes, in_chans, **options):
        self.options = options
        layers = OrderedDict(
            stem=nn.Conv2d(in_chans, 4, 8),
            norm=nn.BatchNorm2d(4),
            relu=nn.ReLU(inplace=True),
            flatten=nn.Flatten(),
            head=nn.Linear(4, num_classes),
        )
        model = nn.Sequential(layers)
        model.pretrained_cfg = {"classifier": "head", "mean": (0.2, 0.4, 0.9), "std": (2, 2, 2)}
        if pretrained:
            if not self.online:
                raise OSError("no route to host")
            nn.init.constant_(model.stem.weight, 0.25)
        return model


@pytest.fixture
def timm(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", FakeTimm())
    return sys.modules["timm"]


def test_a_worker_gets_the_pretrained_backbone_without_downloading(timm, create):
    sent = pickle.dumps(create(name="timm:tinynet.tag", freeze="backbone"))
    timm.online = False
    model, other = (pickle.loads(sent).build(seed) for seed in (0, 1))
    assert (model.stem.weight == 0.25).all()
    assert not model.head.weight.equal(other.head.weight)
    assert [p.requires_grad for p in model.parameters()] == [False] * 4 + [True] * 2
    assert not model.norm.training
    assert not model.relu.inplace


def test_pretrained_weights_bring_their_normalisation_unless_the_spec_has_one(timm, create):
    grey = create(name="timm:tinynet.tag").build(0)
    torch.testing.assert_close(
        grey(torch.full((1, 1, 8, 8), 0.5)), grey[1:](grey.stem.bias.view(1, 4, 1, 1))
    )
    assert create((3, 8, 8), name="timm:tinynet.tag").normalization.mean == [0.2, 0.4, 0.9]
    given = create(name="timm:tinynet.tag", normalize={"mean": 0, "std": 1})
    assert given.normalization.mean == [0]


def test_a_transformer_is_told_the_size_of_the_images(timm, create):
    create(name="timm:tinyvit", dropout=0.1)
    assert timm.options == {"img_size": (8, 8), "drop_rate": 0.1}


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("timm:tinynt", (1, 8, 8), "Use 'tinynet'"),
        ("timm:tinynet", (8,), "needs images"),
        ("timm:tinynet.tag", (1, 8, 8), "no route to host.*model.weights"),
    ],
)
def test_failures_are_explained(timm, create, name, shape, message):
    timm.online = False
    with pytest.raises(InputError, match=message):
        create(shape, name=name)


def test_without_timm_the_extra_is_named(monkeypatch, create):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(InputError, match="'timm' extra"):
        create(name="timm:resnet18")

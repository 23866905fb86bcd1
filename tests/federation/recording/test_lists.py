"""Flower apps that send unnamed lists, and keep some layers at the site."""

import pytest
import torch

from fedaudit.federation.recording.reader import Recording
from fedaudit.federation.recording.writer import RecordingWriter, Update
from fedaudit.models.factory import ModelFactory
from fedaudit.models.settings import ModelSettings
from fedaudit.sources.recorded.model import FittedModel

NETWORK = """
from collections import OrderedDict
from torch import nn

def build(input_shape, num_classes):
    layers = {}
    for n in (1, 2):
        layers |= {f"fc{n}": nn.Linear(4, 4), f"bn{n}": nn.BatchNorm1d(4)}
    return nn.Sequential(OrderedDict(**layers, head=nn.Linear(4, num_classes)))
"""


@pytest.mark.parametrize(
    ("kept_back", "patterns"), [("bn", ["bn*"]), ("bn", []), ("fc1", ["fc1"]), ("fc2", ["fc2"])]
)
def test_a_list_without_the_local_layers_is_paired_with_the_rest(tmp_path, kept_back, patterns):
    (tmp_path / "net.py").write_text(NETWORK)
    settings = ModelSettings(name="net.py:build")
    state = ModelFactory.create(settings, tmp_path, (4,), 2).build(1).state_dict()
    torch.save(state, tmp_path / "own.pt")
    shared = [name for name in state if kept_back not in name]
    arrays = {str(place): state[name] + 1 for place, name in enumerate(shared)}
    with RecordingWriter(tmp_path / "run") as writer:
        writer.add_round(1, arrays, arrays, [Update("north", arrays, 1)])
    settings = ModelSettings(name="net.py:build", weights="own.pt")
    factory = ModelFactory.create(settings, tmp_path, (4,), 2)
    model = FittedModel.of(factory, Recording.open(tmp_path / "run"), patterns)
    for name, array in model.layout.unpack(model.pack(arrays)).items():
        assert torch.equal(array, state[name] + (name in shared))

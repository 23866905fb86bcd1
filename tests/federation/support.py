from pathlib import Path

import numpy as np

from fedaudit.federation.defense import Setup
from fedaudit.federation.network import Network
from fedaudit.federation.records import Records
from fedaudit.federation.settings import FederationSettings
from fedaudit.federation.simulator import Simulator
from fedaudit.models.factory import ModelFactory
from fedaudit.models.settings import ModelSettings


def simulator(sizes=(30, 12, 5), model=None, defenses=(), seed=0, **federation):
    """Clients of these sizes, with random 8 x 8 images in three classes."""
    rng = np.random.default_rng(1)
    images = rng.integers(256, size=(sum(sizes), 1, 8, 8), dtype=np.uint8)
    everything = Records(images, np.arange(len(images)), rng.integers(3, size=len(images)))
    ends = np.cumsum(sizes)
    clients = [everything.take(slice(e - size, e)) for size, e in zip(sizes, ends, strict=True)]
    factory = ModelFactory.create(ModelSettings(**model or {"hidden": [6]}), Path(), (1, 8, 8), 3)
    defaults = {"rounds": 3, "optimizer": "sgd", "learning_rate": 0.1, "batch_size": 8}
    settings = FederationSettings(clients=len(sizes), **defaults | federation)
    setup = Setup(settings, factory, tuple(sizes))
    return Simulator(Network(factory, seed), setup, clients, seed, defenses)

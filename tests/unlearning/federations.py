"""Small trained federations on made-up records, in which each class lights pixels of its own."""

from pathlib import Path

import numpy as np

from fedaudit.federation.defense import Setup
from fedaudit.federation.network import Network
from fedaudit.federation.records import Records
from fedaudit.federation.settings import FederationSettings
from fedaudit.federation.simulator import Simulator
from fedaudit.models.factory import ModelFactory
from fedaudit.models.settings import ModelSettings
from fedaudit.unlearning.requests import Request
from fedaudit.unlearning.trained import Run, StoredUpdates, Trained

CLASSES = 4
SHAPE = (1, 4, 4)


def make_clients(sizes=(40, 40, 40)):
    labels = np.arange(sum(sizes)) % CLASSES
    features = np.random.default_rng(0).normal(0, 0.3, (len(labels), *SHAPE)).astype(np.float32)
    features[np.arange(len(labels)), 0, labels] += 1
    rows = np.split(np.arange(len(labels)), np.cumsum(sizes)[:-1])
    return [Records(features, own, labels[own]) for own in rows]


def make_network(base=Path(), **model):
    settings = ModelSettings(**(model or {"hidden": [8]}))
    return Network(ModelFactory.create(settings, base, SHAPE, CLASSES), seed=0)


def train(clients=None, defenses=(), most_bytes=2**20, **federation):
    """The trained federation, and its rounds."""
    clients, network = clients or make_clients(), make_network()
    usual = {"rounds": 4, "local_epochs": 2, "optimizer": "sgd", "learning_rate": 0.3}
    settings = FederationSettings(clients=len(clients), **usual | federation)
    setup = Setup(settings, network.factory, tuple(map(len, clients)), "float32")
    stored, everybody = StoredUpdates(network.layout, most_bytes), range(len(clients))
    rounds = list(stored.keeping(Simulator(network, setup, clients, 0, defenses)))
    run = Run.of(rounds, everybody)
    return Trained(network, setup, defenses, clients, run, stored, everybody), rounds


def label_request(trained, label=1, clients=(0,)):
    return Request(0, {client: trained.clients[client].labels == label for client in clients})

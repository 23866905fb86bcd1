"""Federations without data, whose updates a test chooses."""

from functools import cache
from pathlib import Path

import numpy as np
import torch

from fedaudit.federation.aggregation import Aggregator, Updates
from fedaudit.federation.defense import Setup
from fedaudit.federation.layout import Layout
from fedaudit.federation.settings import FederationSettings
from fedaudit.models.factory import ModelFactory
from fedaudit.models.settings import ModelSettings


@cache
def _model():
    return ModelFactory.create(ModelSettings(hidden=[4]), Path(), (5,), 3)


def setup_of(sizes=(100,) * 4, model=None, largest_group=None, **federation):
    settings = FederationSettings(**{"clients": len(sizes), "rounds": 1, **federation})
    return Setup(settings, model or _model(), tuple(sizes), "float32", largest_group)


def server(defense, setup=None, seed=0, layout=None):
    """A function from the clients' updates, a row each, to the global step and its notes."""
    setup = setup or setup_of()
    hook = defense.in_aggregation(setup, np.random.default_rng(seed))
    aggregator = Aggregator(setup.federation, [hook])

    def step(deltas, clients=None, start=None):
        clients = range(len(deltas)) if clients is None else clients
        start = torch.zeros(deltas.shape[1]) if start is None else start
        counts = [setup.client_sizes[client] for client in clients]
        arrays = layout or Layout.of_arrays({"weight": start})
        updates = Updates.by_count(1, arrays, start, clients, start + deltas, counts)
        return aggregator(updates) - start, updates.notes

    return step


def along_first(*lengths, size=8):
    """Updates of these lengths, all along the first axis."""
    deltas = torch.zeros(len(lengths), size)
    deltas[:, 0] = torch.tensor(lengths)
    return deltas


def random_updates(clients, size, seed=0):
    return torch.randn(clients, size, generator=torch.Generator().manual_seed(seed))

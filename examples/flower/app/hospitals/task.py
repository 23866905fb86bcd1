"""The consortium's network, data and training. The app runs them, and each audit names them."""

from math import prod
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

RECORDS = Path(__file__).with_name("records.npz")
EPOCHS, BATCH_SIZE, LEARNING_RATE = 30, 32, 0.003


def build(input_shape=(1, 8, 8), num_classes=10):
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(prod(input_shape), 256),
        nn.ReLU(),
        nn.Linear(256, num_classes),
    )


def load_data(path=RECORDS):
    """A site's training records, and those that it held out."""
    with np.load(path) as records:
        return tuple(
            TensorDataset(torch.tensor(records[f"x_{part}"]), torch.tensor(records[f"y_{part}"]))
            for part in ("train", "test")
        )


def train(model, dataset, context=None):
    """One round at one site."""
    batches = DataLoader(dataset, BATCH_SIZE, shuffle=True)
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE)
    for _ in range(EPOCHS):
        for images, labels in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()

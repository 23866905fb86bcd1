"""The consortium's network, data and training. The job runs them, and each audit names them."""

from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

RECORDS = Path(__file__).with_name("records.npz")


class Net(nn.Module):
    def __init__(self, input_shape=(64,), num_classes=10):
        super().__init__()
        self.hidden = nn.Linear(input_shape[0], 128)
        self.output = nn.Linear(128, num_classes)

    def forward(self, inputs):
        return self.output(self.hidden(inputs).relu())


def load_data(path=RECORDS):
    """A site's training records, and those that it held out."""
    with np.load(path) as records:
        return tuple(
            TensorDataset(torch.tensor(records[f"x_{part}"]), torch.tensor(records[f"y_{part}"]))
            for part in ("train", "test")
        )


def train(model, dataset, context=None):
    """One round at one site. Returns the number of steps, by which NVFlare weighs the site."""
    batches = DataLoader(dataset, batch_size=50, shuffle=True)
    optimizer, epochs = torch.optim.Adam(model.parameters(), lr=0.01), 10
    for _ in range(epochs):
        for inputs, labels in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
    return epochs * len(batches)

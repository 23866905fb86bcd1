"""The consortium's network. The Flower app trains it, and each site's audit names it."""

from math import prod

from torch import nn

INPUT_SHAPE = (1, 8, 8)
CLASSES = 10


def build(input_shape: tuple[int, ...] = INPUT_SHAPE, num_classes: int = CLASSES) -> nn.Module:
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(prod(input_shape), 256),
        nn.ReLU(),
        nn.Linear(256, num_classes),
    )

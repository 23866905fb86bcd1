"""The paper's network. Keras pads no convolution by default; the 3 × 3 kernels are our reading."""

from torch import nn


def build(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    channels, side, _ = input_shape
    last_side = ((side - 2) // 2 - 2) // 2 - 2
    network = nn.Sequential(
        *(nn.Conv2d(channels, 32, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(64, 128, 3), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(128 * last_side**2, 64), nn.ReLU(), nn.Dropout(0.1)),
        *(nn.Linear(64, 32), nn.ReLU(), nn.Dropout(0.1)),
        nn.Linear(32, num_classes),
    )
    for layer in network:
        if isinstance(layer, nn.Conv2d | nn.Linear):  # Keras's starting weights.
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
    return network

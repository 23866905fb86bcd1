"""Layers that the built-in networks share."""

from collections.abc import Iterator, Sequence

from torch import nn

from fedaudit.models.settings import Norm

NamedLayers = Iterator[tuple[str, nn.Module]]

MOST_GROUPS = 32


def image_norm(norm: Norm, channels: int, sides: int = 2) -> nn.Module:
    if norm == "none":
        return nn.Identity()
    if norm == "batch":
        return nn.BatchNorm2d(channels) if sides == 2 else nn.BatchNorm3d(channels)
    # A group of one channel would erase a feature map of one pixel.
    most = max(1, min(MOST_GROUPS, channels // 2))
    return nn.GroupNorm(max(n for n in range(1, most + 1) if channels % n == 0), channels)


def dense_layers(
    width: int, hidden: Sequence[int], num_classes: int, dropout: float, norm: Norm = "none"
) -> NamedLayers:
    """Yield the layers that lead from `width` features of any shape to logits."""
    yield "flatten", nn.Flatten()
    for number, size in enumerate(hidden, 1):
        yield f"dense{number}", nn.Linear(width, size)
        if norm != "none":
            layer = nn.BatchNorm1d(size) if norm == "batch" else nn.GroupNorm(1, size)
            yield f"dense_norm{number}", layer
        yield f"dense_relu{number}", nn.ReLU()
        if dropout:
            yield f"dropout{number}", nn.Dropout(dropout)
        width = size
    yield "output", nn.Linear(width, num_classes)


def initialise_convolutions(model: nn.Module) -> None:
    """Apply He initialisation, without which a signal dies out in a deep network."""
    for layer in model.modules():
        # Drawing for a tensor that only has a size would import the slow compiler.
        if isinstance(layer, nn.Conv2d) and not layer.weight.is_meta:
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)

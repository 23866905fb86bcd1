"""A U-Net for images and volumes of any size (Ronneberger, Fischer and Brox 2015)."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedaudit.models.layers import image_norm
from fedaudit.models.settings import Norm


class UNet(nn.Module):
    """Two 3 × 3 convolutions at each level, on the way down and on the way up.

    Args:
        input_shape: The channels, and then two or three sides.
        num_classes: The channels of the output, which has the sides of the input.
        widths: The channels at each level. Each level has half the resolution of the last.
        norm: What follows each convolution.
        dropout: At the lowest level.
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        widths: Sequence[int],
        norm: Norm,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        channels, *sides = input_shape
        is_flat = len(sides) == 2
        convolution = nn.Conv2d if is_flat else nn.Conv3d

        def level(inputs: int, width: int) -> nn.Module:
            return nn.Sequential(
                convolution(inputs, width, 3, padding=1),
                image_norm(norm, width, len(sides)),
                nn.ReLU(),
                convolution(width, width, 3, padding=1),
                image_norm(norm, width, len(sides)),
                nn.ReLU(),
            )

        self.down = nn.ModuleList(level(*pair) for pair in pairwise([channels, *widths]))
        # Rounding up lets a side of any length be halved, even that of a volume of few slices.
        self.pool = (nn.MaxPool2d if is_flat else nn.MaxPool3d)(2, ceil_mode=True)
        self.dropout = nn.Dropout(dropout) if dropout else nn.Identity()
        self.up = nn.ModuleList(level(low + own, own) for low, own in pairwise(widths[::-1]))
        self.output = convolution(widths[0], num_classes, 1)

    def forward(self, images: Tensor) -> Tensor:
        skipped: list[Tensor] = []
        for level in self.down:
            skipped.append(level(self.pool(skipped[-1]) if skipped else images))
        features = self.dropout(skipped.pop())
        for level in self.up:
            beside = skipped.pop()
            features = functional.interpolate(features, beside.shape[2:])
            features = level(torch.cat([beside, features], dim=1))
        logits: Tensor = self.output(features)
        return logits

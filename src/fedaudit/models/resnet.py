"""ResNet-18 and ResNet-50 (He et al. 2016), with torchvision's parameter names and shapes.

Nothing works in place, because Opacus keeps each layer's input for per-record gradients.
"""

import torch
from torch import Tensor, nn

from fedaudit.models.layers import image_norm, initialise_convolutions
from fedaudit.models.settings import Norm


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)


def _shortcut(inputs: int, outputs: int, stride: int, norm: Norm) -> nn.Module:
    if stride == 1 and inputs == outputs:
        return nn.Identity()
    return nn.Sequential(_convolution(inputs, outputs, 1, stride), image_norm(norm, outputs))


class BasicBlock(nn.Module):
    expansion = 1

    def __init__(self, inputs: int, width: int, stride: int, norm: Norm) -> None:
        super().__init__()
        self.conv1 = _convolution(inputs, width, 3, stride)
        self.bn1 = image_norm(norm, width)
        self.conv2 = _convolution(width, width, 3)
        self.bn2 = image_norm(norm, width)
        self.downsample = _shortcut(inputs, width, stride, norm)

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn1(self.conv1(x)).relu()
        return torch.relu(self.bn2(self.conv2(y)) + self.downsample(x))


class Bottleneck(nn.Module):
    expansion = 4

    def __init__(self, inputs: int, width: int, stride: int, norm: Norm) -> None:
        super().__init__()
        outputs = width * self.expansion
        self.conv1 = _convolution(inputs, width, 1)
        self.bn1 = image_norm(norm, width)
        self.conv2 = _convolution(width, width, 3, stride)
        self.bn2 = image_norm(norm, width)
        self.conv3 = _convolution(width, outputs, 1)
        self.bn3 = image_norm(norm, outputs)
        self.downsample = _shortcut(inputs, outputs, stride, norm)

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn1(self.conv1(x)).relu()
        y = self.bn2(self.conv2(y)).relu()
        return torch.relu(self.bn3(self.conv3(y)) + self.downsample(x))


_LAYOUTS: dict[str, tuple[type[BasicBlock | Bottleneck], tuple[int, ...]]] = {
    "resnet18": (BasicBlock, (2, 2, 2, 2)),
    "resnet50": (Bottleneck, (3, 4, 6, 3)),
}


def resnet(name: str, channels: int, num_classes: int, dropout: float, norm: Norm) -> nn.Sequential:
    block, depths = _LAYOUTS[name]
    width = 64
    model = nn.Sequential()
    model.add_module("conv1", _convolution(channels, width, 7, stride=2))
    model.add_module("bn1", image_norm(norm, width))
    model.add_module("relu", nn.ReLU())
    model.add_module("maxpool", nn.MaxPool2d(3, stride=2, padding=1))
    for stage, depth in enumerate(depths):
        blocks = nn.Sequential()
        for position in range(depth):
            stride = 2 if stage and not position else 1
            blocks.append(block(width, 64 << stage, stride, norm))
            width = (64 << stage) * block.expansion
        model.add_module(f"layer{stage + 1}", blocks)
    model.add_module("avgpool", nn.AdaptiveAvgPool2d(1))
    model.add_module("flatten", nn.Flatten())
    model.add_module("dropout", nn.Dropout(dropout) if dropout else nn.Identity())
    model.add_module("fc", nn.Linear(width, num_classes))
    initialise_convolutions(model)
    return model

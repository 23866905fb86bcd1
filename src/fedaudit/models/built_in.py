"""The networks that a spec can name without any code of its own."""

import math
from collections import OrderedDict
from dataclasses import dataclass

import torch
from torch import nn

from fedaudit.models.layers import NamedLayers, dense_layers, image_norm, initialise_convolutions
from fedaudit.models.resnet import resnet
from fedaudit.models.settings import ModelSettings
from fedaudit.models.unet import UNet
from fedaudit.support.errors import InputError
from fedaudit.support.memory import usable_memory

DEFAULT_HIDDEN = (64,)
DEFAULT_CHANNELS = (16, 32)
UNET_CHANNELS = (16, 32, 64)
VGG_HIDDEN = (512, 512)
VGG_STAGES = ((64, 64), (128, 128), (256, 256, 256), (512, 512, 512), (512, 512, 512))
MOST_PARAMETERS = 1_000_000_000
_LEAST_BYTES_EACH = 16
"""Training holds a parameter, its gradient, and the vectors that are received and sent."""


@dataclass(frozen=True)
class BuiltInNetwork:
    settings: ModelSettings
    input_shape: tuple[int, ...]
    num_classes: int

    def __call__(self) -> nn.Module:
        name = self.settings.name
        if name == "mlp":
            return nn.Sequential(OrderedDict(self._mlp()))
        if name == "unet":
            return self._unet()
        if len(self.input_shape) != 3:
            kind = "a table" if len(self.input_shape) < 2 else f"of shape {self.input_shape}"
            remedy = "Use 'mlp', or a model of your own"
            raise InputError.at(
                "model.name", f"'{name}' needs images, and the data is {kind}", remedy
            )
        if name == "cnn":
            return nn.Sequential(OrderedDict(self._cnn()))
        if name == "vgg16":
            model = nn.Sequential(OrderedDict(self._vgg16()))
            initialise_convolutions(model)
            return model
        norm = self.settings.norm or "batch"
        return resnet(name, self.input_shape[0], self.num_classes, self._dropout, norm)

    def require_buildable(self) -> None:
        """Refuse a network that would exhaust the memory, without allocating it."""
        try:
            with torch.device("meta"):
                count = sum(tensor.numel() for tensor in self().parameters())
        except (RuntimeError, TypeError):  # A size overflowed.
            count = MOST_PARAMETERS + 1
        remedy = "Use narrower layers, or a smaller data.image_size"
        if count > MOST_PARAMETERS:
            cause = f"the network would have over {MOST_PARAMETERS:,} parameters"
            raise InputError.at("model", cause, remedy)
        # A container that runs out of memory is killed with no message.
        if (needed := count * _LEAST_BYTES_EACH) > (free := usable_memory()):
            cause = (
                f"its {count:,} parameters need over {needed / 2**30:.1f} GiB of memory, and "
                f"{free / 2**30:.1f} GiB are free"
            )
            raise InputError.at("model", cause, remedy)

    @property
    def _dropout(self) -> float:
        return self.settings.dropout or 0.0

    def _hidden(self, default: tuple[int, ...]) -> tuple[int, ...]:
        return default if self.settings.hidden is None else tuple(self.settings.hidden)

    def _unet(self) -> UNet:
        if len(self.input_shape) not in (3, 4):
            cause = "'unet' needs images or volumes, with their masks"
            raise InputError.at("model.name", cause, "Use 'mlp'")
        widths, norm = self.settings.channels or UNET_CHANNELS, self.settings.norm or "group"
        return UNet(self.input_shape, self.num_classes, widths, norm, self._dropout)

    def _mlp(self) -> NamedLayers:
        width, hidden = math.prod(self.input_shape), self._hidden(DEFAULT_HIDDEN)
        norm = self.settings.norm or "none"
        return dense_layers(width, hidden, self.num_classes, self._dropout, norm)

    def _cnn(self) -> NamedLayers:
        depth, height, width = self.input_shape
        channels = self.settings.channels or DEFAULT_CHANNELS
        pools = len(channels) - (self.settings.pool_last is False)
        if min(height, width) >> pools == 0:
            raise InputError.at(
                "model.channels",
                f"images of {height} × {width} pixels cannot be halved {pools} times",
                f"Use at most {min(height, width).bit_length() - 1} convolutions, or larger images",
            )
        for number, size in enumerate(channels, 1):
            yield f"conv{number}", nn.Conv2d(depth, size, 3, padding=1)
            if self.settings.norm in ("batch", "group"):
                yield f"norm{number}", image_norm(self.settings.norm, size)
            if number <= pools:
                # Pooling commutes with the ReLU, and leaves it a quarter of the work.
                yield f"pool{number}", nn.MaxPool2d(2)
            yield f"relu{number}", nn.ReLU()
            depth = size
        features = depth * (height >> pools) * (width >> pools)
        hidden = self._hidden(DEFAULT_HIDDEN)
        yield from dense_layers(features, hidden, self.num_classes, self._dropout)

    def _vgg16(self) -> NamedLayers:
        depth = self.input_shape[0]
        for stage, sizes in enumerate(VGG_STAGES, 1):
            for number, size in enumerate(sizes, 1):
                yield f"conv{stage}_{number}", nn.Conv2d(depth, size, 3, padding=1)
                yield f"norm{stage}_{number}", image_norm(self.settings.norm or "batch", size)
                yield f"relu{stage}_{number}", nn.ReLU()
                depth = size
            # Rounding up lets 28 pixels survive five halvings.
            yield f"pool{stage}", nn.MaxPool2d(2, ceil_mode=True)
        yield "average", nn.AdaptiveAvgPool2d(1)
        yield from dense_layers(depth, self._hidden(VGG_HIDDEN), self.num_classes, self._dropout)

"""The `[model]` table of a spec."""

import re
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from fedaudit.support.errors import suggest
from fedaudit.support.settings import BelowOne, Count, Positive, Reference, Settings
from fedaudit.support.usercode import is_code_reference
from fedaudit.tasks.settings import Normalization as Normalization
from fedaudit.tasks.settings import listed

Norm = Literal["none", "batch", "group"]

BUILT_IN = ("mlp", "cnn", "vgg16", "resnet18", "resnet50", "unet")
TIMM_PREFIX, HF_PREFIX = "timm:", "hf:"
BACKBONE = "backbone"

_MOST_LAYERS = 1000
_KINDS_WITH_KEY = {
    "hidden": ("mlp", "cnn", "vgg16"),
    "channels": ("cnn", "unet"),
    "pool_last": ("cnn",),
    "dropout": (*BUILT_IN, "timm"),
    "norm": BUILT_IN,
    "pretrained": ("timm",),
    "lora": ("hf",),
}


_NAMES = BeforeValidator(listed, json_schema_input_type=str | list[str])


class Lora(Settings):
    """Low-rank adapters, which are trained in place of the model's own weights."""

    rank: Annotated[int, Field(ge=1, le=4096)] = 8
    """The rank of each adapter."""
    alpha: Positive | None = None
    """An adapter's output is scaled by alpha / rank. By default, alpha is the rank."""
    dropout: BelowOne = 0.0
    """Dropout before each adapter."""
    targets: Annotated[list[str], Field(min_length=1)] | None = None
    """The layers that get one. By default, those that peft chooses for this kind of model."""


class ModelSettings(Settings):
    """The network that the federation trains."""

    name: Reference = "mlp"
    """mlp, cnn, vgg16, resnet18, resnet50, unet, timm:NAME, hf:NAME, or your own file.py:name."""
    hidden: Annotated[list[Count], Field(max_length=_MOST_LAYERS)] | None = None
    """Widths of the hidden dense layers: [64] for mlp and cnn, [512, 512] for vgg16."""
    channels: Annotated[list[Count], Field(min_length=1, max_length=_MOST_LAYERS)] | None = None
    """Output channels of each convolution of cnn, [16, 32], or level of unet, [16, 32, 64]."""
    pool_last: bool | None = None
    """Whether the last convolution of cnn is pooled like the others: true."""
    dropout: BelowOne | None = None
    """Dropout after each hidden dense layer, before a ResNet's output, or at unet's bottom: 0."""
    norm: Norm | None = None
    """Normalisation: none for mlp and cnn, group for unet, else batch. DP-SGD cannot use batch."""
    weights: Annotated[str, Field(min_length=1)] | None = None
    """Starting weights: a safetensors or weights-only PyTorch file, relative to the spec."""
    new_output_layer: bool = False
    """Start the output layer afresh, where `weights` were trained for other classes."""
    pretrained: bool | None = None
    """Download timm's weights. True if the name has a tag, as in timm:resnet18.a1_in1k."""
    freeze: Annotated[list[str], _NAMES] = Field(default=[])
    """Layers not to train: names, patterns with *, or "backbone" for all but the output layer."""
    normalize: Normalization | None = None
    """A mean and a std for the inputs. Pretrained timm weights bring their own."""
    lora: Lora | None = None
    """For a model from transformers. Only the adapters and a classifier's head are trained."""

    @property
    def kind(self) -> str:
        """A built-in model's name, "timm", "hf" or "own"."""
        if is_code_reference(self.name):
            return "own"
        if self.name.startswith(HF_PREFIX):
            return "hf"
        return "timm" if self.name.startswith(TIMM_PREFIX) else self.name

    @property
    def downloads_weights(self) -> bool:
        if self.pretrained is not None:
            return self.pretrained
        return self.kind == "timm" and "." in self.name and self.weights is None

    @model_validator(mode="after")
    def _keys_fit_the_model(self) -> Self:
        if self.kind == self.name and self.name not in BUILT_IN:
            raise ValueError(f"there is no model '{self.name}'. {self._remedy_for_name()}")
        unused = [
            f"'{key}'"
            for key, kinds in _KINDS_WITH_KEY.items()
            if getattr(self, key) is not None and self.kind not in kinds
        ]
        if unused:
            keys = " and ".join(unused)
            raise ValueError(f"the model '{self.name}' has no use for {keys}. Remove {keys}")
        if self.pretrained and self.weights:
            raise ValueError("'pretrained' and 'weights' both give starting weights. Keep one")
        if self.new_output_layer and not self.weights:
            raise ValueError("'new_output_layer' applies only with 'weights'. Remove it")
        return self

    def _remedy_for_name(self) -> str:
        if self.name.lower().endswith(".py"):
            return f"Name the function too, as in '{self.name}:build'"
        if re.search("forest|tree|xgb|boost|gbm", self.name, re.IGNORECASE):
            return "For trees only the finished model can be audited: see `fedaudit model --help`"
        return suggest(self.name, [*BUILT_IN, "timm:NAME", "hf:NAME", "file.py:function"])

"""Choosing what builds the network that the `[model]` table names."""

from pathlib import Path

import numpy as np

from fedaudit.data.dataset import separated
from fedaudit.models.built_in import BuiltInNetwork
from fedaudit.models.fitted_estimator import FittedEstimator
from fedaudit.models.own import OwnNetwork
from fedaudit.models.settings import TIMM_PREFIX, ModelSettings
from fedaudit.models.timm_network import TimmNetwork
from fedaudit.models.transformer import Pretrained, TransformerNetwork
from fedaudit.support.arrays import Array
from fedaudit.support.errors import InputError
from fedaudit.support.usercode import UserCode
from fedaudit.tasks.task import Task

Builder = BuiltInNetwork | FittedEstimator | OwnNetwork | TimmNetwork | TransformerNetwork
"""Each returns a new module when it is called."""


def builder_for(
    settings: ModelSettings, base: Path, shape: tuple[int, ...], task: Task, blank: Array
) -> Builder:
    """Return the builder of a task's network, for stored records like the one in `blank`."""
    outputs = task.num_outputs
    if settings.kind == "hf":
        classes = None if task.reads == "tokens" else outputs
        return TransformerNetwork(Pretrained.named(settings.name, base), None, classes)
    if settings.kind == "own":
        code = UserCode.read(settings.name, base, "model.name")
        first, *others = separated(blank)
        white = np.iinfo(first.dtype).max if first.dtype.kind == "u" else 1
        extra = tuple(part.shape[1:] for part in others)
        return OwnNetwork(code, shape, outputs, extra, task.reads, white)
    if settings.kind == "timm":
        name = settings.name.removeprefix(TIMM_PREFIX).strip()
        return TimmNetwork(name, settings.dropout, shape, outputs)
    if (settings.kind == "unet") != (task.reads == "mask"):
        cause = f"'{settings.name}' does not suit the task '{task.name}'"
        raise InputError.at("model.name", cause, "Use unet for segmentation, and only for that")
    network = BuiltInNetwork(settings, shape, outputs)
    network.require_buildable()
    return network

"""Models that a cheating server sends, so that single records show in the first dense layer.

Any convolutions before that layer are left as they are, and the trap catches their features.
"""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from fedaudit.attacks.attack import Signals
from fedaudit.attacks.layer_inputs import Layer, layers_of
from fedaudit.attacks.reconstruction.dense_readout import (
    DenseReadout,
    first_dense,
    own_layer_inputs,
    records_in,
    unit_updates,
)
from fedaudit.attacks.reconstruction.view import Options, ReconstructionView, guessed
from fedaudit.federation.guarantee import Observer
from fedaudit.federation.training import LocalTraining
from fedaudit.models.factory import ModelFactory

_FEWEST_TRAPS = 8
_RATIOS = (1.0, 4.0, 16.0, 64.0, 256.0, 1024.0)
_SPREADS = (1.0, 30.0)
_FAINT = 3e-9
"""Gradients below Adam's ε move the weights in proportion, as under SGD."""
_RAREST = 16
"""A rare unit fires for at most one record in this many."""


class TrapWeights(DenseReadout):
    """Sets the first dense layer so that each unit, or each pair of units, catches few records.

    With a `ratio`, all units measure one direction and have biases at its quantiles, so adjacent
    units differ by few records (Fowl et al. 2022). Adam spoils such differences. With a `spread`,
    each unit has its own direction and fires for about one record (after Boenisch et al. 2023).
    """

    name = "trap-weights"
    reads_released = False
    observer: ClassVar[Observer] = "malicious-server"

    def why_unfit(self, model: ModelFactory) -> str | None:
        if _next_layer(model) is None:
            return "the model has no dense layer with a bias that feeds another"
        return None

    def choices(self, model: ModelFactory, training: LocalTraining) -> Sequence[Options]:
        """List the sizes to try for the two layers, which decide how far training moves each."""
        binned = [{"ratio": ratio} for ratio in _RATIOS]
        rare = [{"spread": spread} for spread in _SPREADS]
        if training.runs_own_loop:
            return binned + rare
        return binned if training.optimizer == "sgd" else rare

    def model_to_send(self, view: ReconstructionView) -> Tensor:
        first, second = first_dense(view.network.factory), _next_layer(view.network.factory)
        assert first
        assert first.bias
        assert second
        trap = _binned if "ratio" in view.options else _rare
        weights, biases, gain = trap(view, own_layer_inputs(view), first.outputs)
        pulls = torch.tensor(view.rng.permutation(second.outputs)) / second.outputs - 0.45
        trapped = view.before.clone()
        arrays = view.network.layout.views(trapped)
        first.matrix(arrays).copy_(weights)
        arrays[first.bias].copy_(biases)
        second.matrix(arrays).copy_(pulls[:, None] * gain)
        return trapped

    def observe(self, view: ReconstructionView) -> Signals:
        if "ratio" not in view.options:
            return super().observe(view)
        examples = own_layer_inputs(view)
        units = unit_updates(view, examples)
        bins = units.diff(dim=0, append=torch.zeros_like(units[:1]))
        # Over several steps the units drift apart smoothly, which the nearby bins show.
        padded = torch.cat([bins[:1].expand(3, -1), bins, bins[-1:].expand(3, -1)])
        cleared = bins - padded.unfold(0, 7, 1).median(dim=-1).values
        return guessed(records_in(view, torch.cat([bins, cleared]), examples))


def _binned(view: ReconstructionView, own: Tensor, units: int) -> tuple[Tensor, Tensor, float]:
    """Return the first layer's weights and biases, and the size of the next layer's weights."""
    direction = torch.tensor(view.rng.standard_normal(own.shape[1])).to(own)
    direction /= (own @ direction).std().clamp(min=1e-12)
    thresholds = (own @ direction).quantile(torch.arange(units).to(own) / units)
    thresholds[0] -= 3
    # Small outputs keep the loss from saturating, so that every record leaves a gradient.
    size, ratio = units**-0.5, view.options["ratio"] ** 0.5
    return direction * size * ratio, -thresholds * size * ratio, size / ratio


def _rare(view: ReconstructionView, own: Tensor, units: int) -> tuple[Tensor, Tensor, float]:
    """Return what `_binned` does, for units that fire rarely and whose gradients are faint."""
    directions = torch.tensor(view.rng.standard_normal((units, own.shape[1]))).to(own)
    # The main directions are left out, or the same few outliers would fire every unit.
    main = torch.linalg.svd(own, full_matrices=False).Vh[: min(own.shape) // 8]
    directions -= directions @ main.T @ main
    directions *= view.options["spread"] / (directions @ own.T).std(dim=1, keepdim=True)
    thresholds = (directions @ own.T).quantile(1 - 1 / max(view.count, _RAREST), dim=1)
    gain = _FAINT * min(view.count, view.training.batch_size) / float(own.abs().max())
    return directions.nan_to_num(), -thresholds.nan_to_num(), gain


def _next_layer(model: ModelFactory) -> Layer | None:
    first = first_dense(model)
    if first is None or first.bias is None or first.outputs < _FEWEST_TRAPS:
        return None
    layers = layers_of(model)
    later = (x for x in layers[layers.index(first) + 1 :] if x.kind == "dense" and not x.is_fixed)
    return next((x for x in later if x.inputs == first.outputs), None)

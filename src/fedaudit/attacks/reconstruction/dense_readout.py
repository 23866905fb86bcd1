"""Reading records straight from a first dense layer's update, honestly or after setting a trap.

A row of that update, over its bias's update, is a weighted mean of the records that fired the
unit. Where only one did, it is that record (Phong et al. 2018).
"""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from fedaudit.attacks.attack import Signals
from fedaudit.attacks.layer_inputs import Layer, layer_inputs, layers_of
from fedaudit.attacks.reconstruction.view import (
    Options,
    ReconstructionAttack,
    ReconstructionView,
    guessed,
)
from fedaudit.federation.guarantee import Observer
from fedaudit.federation.training import LocalTraining
from fedaudit.models.factory import ModelFactory

_MOST_ROWS = 2048
_FEWEST_TRAPS = 8


class DenseReadout(ReconstructionAttack):
    name = "dense-readout"

    def why_unfit(self, model: ModelFactory) -> str | None:
        return None if _first_layer(model) else "no trained dense layer gets the records themselves"

    def observe(self, view: ReconstructionView) -> Signals:
        return guessed(_records_in(view, *_rows_and_biases(view)))


class TrapWeights(ReconstructionAttack):
    """All units measure one direction, with biases at its quantiles (Fowl et al. 2022).

    Adjacent units then differ by the few records that lie between their thresholds.
    """

    name = "trap-weights"
    observer: ClassVar[Observer] = "malicious-server"

    def why_unfit(self, model: ModelFactory) -> str | None:
        if _next_layer(model) is None:
            return "the model does not begin with a dense layer, with a bias, and another after it"
        return None

    def choices(self, model: ModelFactory, training: LocalTraining) -> Sequence[Options]:
        """Training moves both layers. This ratio of their sizes decides which moves the more."""
        return [{"ratio": ratio} for ratio in (1.0, 4.0, 16.0, 64.0, 256.0, 1024.0)]

    def model_to_send(self, view: ReconstructionView) -> Tensor:
        first, second = _first_layer(view.network.factory), _next_layer(view.network.factory)
        assert first
        assert first.bias
        assert second
        own = layer_inputs(view.network, view.before, view.population, [first])[first][:, 0]
        direction = torch.tensor(view.rng.standard_normal(first.inputs)).to(own)
        direction /= (own @ direction).std().clamp(min=1e-12)
        levels = torch.arange(first.outputs).to(own) / first.outputs
        thresholds = (own @ direction).quantile(levels)
        thresholds[0] -= 3
        pulls = torch.tensor(view.rng.permutation(second.outputs)).to(own) / second.outputs - 0.45
        # Small outputs keep the loss from saturating, so that every record leaves a gradient.
        size, ratio = first.outputs**-0.5, view.options["ratio"] ** 0.5
        trapped = view.before.clone()
        arrays = view.network.layout.views(trapped)
        first.matrix(arrays).copy_(direction * size * ratio)
        arrays[first.bias].copy_(-thresholds * size * ratio)
        second.matrix(arrays).copy_(pulls[:, None] * size / ratio)
        return trapped

    def observe(self, view: ReconstructionView) -> Signals:
        rows, biases = _rows_and_biases(view)
        assert biases is not None
        units = torch.cat([rows, biases[:, None]], dim=1)
        bins = units.diff(dim=0, append=torch.zeros_like(units[:1]))
        # Over several steps the units drift apart smoothly, which the nearby bins show.
        padded = torch.cat([bins[:1].expand(3, -1), bins, bins[-1:].expand(3, -1)])
        cleared = bins - padded.unfold(0, 7, 1).median(dim=-1).values
        both = torch.cat([bins, cleared])
        return guessed(_records_in(view, both[:, :-1], both[:, -1]))


def _first_layer(model: ModelFactory) -> Layer | None:
    size = torch.Size(model.input_shape).numel()
    fitting = (x for x in layers_of(model) if x.kind == "dense" and x.is_fixed)
    found = next((x for x in fitting if x.inputs == size and x.positions == 1), None)
    return None if model.takes_ids[0] else found


def _next_layer(model: ModelFactory) -> Layer | None:
    first = _first_layer(model)
    if first is None or first.bias is None or first.outputs < _FEWEST_TRAPS:
        return None
    later = (x for x in layers_of(model) if x.kind == "dense" and not x.is_fixed)
    return next((x for x in later if x.inputs == first.outputs), None)


def _rows_and_biases(view: ReconstructionView) -> tuple[Tensor, Tensor | None]:
    layer = _first_layer(view.network.factory)
    assert layer
    start, descent = view.network.layout.views(view.before), view.descent
    rows, decay = layer.matrix(descent).double(), 0.0
    if view.training.weight_decay or view.training.runs_own_loop:
        # Many weights get no gradient at all, and move by the decay alone.
        rates = (rows / layer.matrix(start)).flatten().nan_to_num().sort().values
        width = len(rates) // 50 + 1
        decay = float(rates[(rates[width:] - rates[:-width]).argmin() + width // 2])
    rows = (rows - decay * layer.matrix(start))[:_MOST_ROWS]
    if layer.bias is None:
        return rows, None
    return rows, (descent[layer.bias].double() - decay * start[layer.bias])[:_MOST_ROWS]


def _records_in(view: ReconstructionView, rows: Tensor, biases: Tensor | None) -> Tensor:
    """The rows as records: at their own scale, and with any normalisation undone."""
    layer = _first_layer(view.network.factory)
    assert layer
    seen = layer_inputs(view.network, view.before, view.population, [layer])[layer][:, 0].double()
    if biases is None or float(biases.abs().max()) < 1e-5 * float(rows.abs().max()):
        # As before a BatchNorm. A record is then taken to be of the usual length.
        sizes = rows.norm(dim=1) / seen.norm(dim=1).mean()
        rows, biases = torch.cat([rows, rows]), torch.cat([sizes, -sizes])
    inputs = rows[biases != 0] / biases[biases != 0, None]
    own = view.own_inputs[0].flatten(1).double()
    varies = seen.std(dim=0) > 0
    usual = own.std(dim=0)[varies].sum() / seen.std(dim=0)[varies].sum()
    scale = torch.where(varies, own.std(dim=0) / seen.std(dim=0), usual)
    records = (inputs - seen.mean(dim=0)) * scale + own.mean(dim=0)
    return view.within_range(records.float().view(-1, *view.own_inputs[0].shape[1:]))

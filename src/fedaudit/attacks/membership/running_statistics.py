"""Whether BatchNorm's running mean has moved towards a record (after Dwork et al. 2015).

The statistics are a mean over the last few batches, and no gradient or learning rate bounds them.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from fedaudit.attacks.attack import Evidence, Signals
from fedaudit.attacks.layer_inputs import Layer, layer_inputs, layers_of
from fedaudit.attacks.membership.update_reading import LayerReading
from fedaudit.attacks.views import RoundView
from fedaudit.federation.view import PERIODS
from fedaudit.models.factory import ModelFactory
from fedaudit.support.arrays import Floats

_MOST_CHANNELS = 1024
_RIDGE = 1e-3
_ROUNDS_READ = 2 * PERIODS


class RunningStatistics(LayerReading):
    name = "running-statistics"
    lacking = "the model shares no running statistics"

    def layers(self, model: ModelFactory) -> Sequence[Layer]:
        """Return the first norm alone, as a later one's inputs differ in evaluation."""
        return [layer for layer in layers_of(model) if layer.kind == "norm"][:1]

    def observe(self, view: RoundView) -> Signals:
        seen, (layer,) = view.seen, self.layers(view.network.factory)
        trained = self.trained(view)
        if trained is None or view.state.get("read", 0) * seen.rounds >= _ROUNDS_READ * seen.number:
            return {}
        view.state["read"] = view.state.get("read", 0) + 1
        inputs = _inputs(view, layer, seen.layout.made_valid(trained), own=True)
        usual, precision = view.once(("norm spread", layer), partial(_spread, view, layer))
        if len(inputs) > 1:
            usual = inputs.mean(dim=0)
        start, end = (
            seen.arrays(model)[layer.name][:_MOST_CHANNELS].double().cpu() - usual
            for model in (seen.before, trained)
        )
        # The earlier statistics linger by an unknown factor.
        kept = (start @ precision @ end / (start @ precision @ start)).nan_to_num().clamp(0, 1)
        pull = precision @ (end - kept * start)
        return {"pull": ((inputs - usual) @ pull).nan_to_num().numpy()}

    def score(self, evidence: Evidence) -> Floats:
        return evidence.targets["pull"]


class PeerRunningStatistics(RunningStatistics):
    needs = "global-models"


def _inputs(view: RoundView, layer: Layer, weights: Tensor, *, own: bool) -> Tensor:
    records = view.candidates if own else view.acquaintances.take(slice(4 * _MOST_CHANNELS))
    given = layer_inputs(view.network, weights, records, [layer])[layer]
    return given[:, 0, :_MOST_CHANNELS].double().nan_to_num(0, 0, 0).cpu()


def _spread(view: RoundView, layer: Layer) -> tuple[Tensor, Tensor]:
    """Return the mean of such records' inputs to the norm, and the inverse of their covariance."""
    inputs = _inputs(view, layer, view.seen.before, own=False)
    centred = inputs - inputs.mean(dim=0)
    covariance = centred.T @ centred / len(inputs)
    ridge = _RIDGE * float(covariance.diagonal().mean()) or 1.0
    return inputs.mean(dim=0), (covariance + ridge * torch.eye(len(covariance))).inverse()

"""Signs that the server sent a site a model that was made to draw out its records."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fedaudit.attacks.layer_inputs import layer_inputs, layers_of
from fedaudit.attacks.reconstruction.dense_readout import first_dense
from fedaudit.federation.network import Network
from fedaudit.federation.records import Records

_FEWEST_ROWS = 8
_MOST_ROWS = 256
_PARALLEL = 0.999
_RECORDS = 16
_OFTEN, _RARELY = 0.35, 0.1


def signs_of_tampering(network: Network, received: Tensor, records: Records) -> Iterator[str]:
    """Yield what training never causes, as endings for "The model that the site received"."""
    if name := _layer_of_one_direction(network, received):
        yield f"has many units in {name} that measure one direction, as in a trap"
    elif _is_dead(network, received, records.take(slice(_RECORDS))):
        yield "cannot learn, as when a server silences all sites but one behind secure aggregation"
    elif name := _layer_of_rare_units(network, received, records.take(slice(_MOST_ROWS))):
        yield f"has units in {name} that all fire for few records, as in a trap"


def _layer_of_one_direction(network: Network, weights: Tensor) -> str | None:
    for name, array in network.layout.views(weights).items():
        rows = array[:_MOST_ROWS].double() if array.ndim == 2 else array.new_empty((0, 0))
        rows = rows[rows.norm(dim=1) > 0]
        if min(rows.shape) >= _FEWEST_ROWS:
            directions = rows / rows.norm(dim=1, keepdim=True)
            alike = ((directions @ directions.T).abs() > _PARALLEL).sum(dim=1).max()
            if alike >= max(_FEWEST_ROWS, len(rows) // 4):
                return name
    return None


def _layer_of_rare_units(network: Network, weights: Tensor, records: Records) -> str | None:
    """Return the first dense layer's name if some of its units fire, and none of them often."""
    layer = first_dense(network.factory)
    if not layer or not layer.bias or layer.outputs < _FEWEST_ROWS or len(records) < 2 * _RECORDS:
        return None
    arrays = network.layout.views(weights)
    inputs = layer_inputs(network, weights, records, [layer])[layer][:, 0]
    shares = (inputs @ layer.matrix(arrays).T + arrays[layer.bias] > 0).float().mean(dim=0)
    # An output layer for rare labels fires rarely too, and has no later layer.
    is_hidden = layer != layers_of(network.factory)[-1]
    is_rare = 0 < shares.mean() < _RARELY and shares.max() < _OFTEN
    return layer.name if is_hidden and is_rare else None


def _is_dead(network: Network, weights: Tensor, records: Records) -> bool:
    matrices = [p for p in network.load(weights).parameters() if p.requires_grad and p.ndim > 1]
    if not matrices:
        return False
    inputs, _ = network.batch(records, slice(None))
    with torch.enable_grad():
        outputs = network.forward(inputs)
        pulls = torch.linspace(1, 2, outputs.numel()).to(outputs).view_as(outputs).sin()
        gradients = torch.autograd.grad(outputs, matrices, pulls, materialize_grads=True)
    return not any(gradient.any() for gradient in gradients)

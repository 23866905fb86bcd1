"""Signs that the server sent a site a model that was made to draw out its records."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fedaudit.federation.network import Network
from fedaudit.federation.records import Records

_FEWEST_ROWS = 8
_MOST_ROWS = 256
_PARALLEL = 0.999
_RECORDS = 16


def signs_of_tampering(network: Network, received: Tensor, records: Records) -> Iterator[str]:
    """Each completes "The model that the site received". Training gives none of them."""
    for name, array in network.layout.views(received).items():
        rows = array[:_MOST_ROWS].double() if array.ndim == 2 else array.new_empty((0, 0))
        rows = rows[rows.norm(dim=1) > 0]
        if min(rows.shape) >= _FEWEST_ROWS:
            directions = rows / rows.norm(dim=1, keepdim=True)
            alike = ((directions @ directions.T).abs() > _PARALLEL).sum(dim=1).max()
            if alike >= max(_FEWEST_ROWS, len(rows) // 4):
                yield f"has many units in {name} that measure one direction, as in a trap"
                return
    if _is_dead(network, received, records.take(slice(_RECORDS))):
        yield "cannot learn, as when a server silences all sites but one behind secure aggregation"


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

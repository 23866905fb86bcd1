"""Layers that never leave their client, as in FedBN and FedPer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedaudit.federation.network import Network
from fedaudit.models.adapt import matching_tensors
from fedaudit.support.errors import InputError

PLACE = "federation.local_layers"
OBSERVER = -1
"""Stands for a client's number, for the layers that an observer trains on records of its own."""


def local_names(network: Network, patterns: Sequence[str]) -> set[str]:
    """Return the trained arrays that the patterns name. Raises `InputError` for none or all."""
    names = matching_tensors(network.load(network.initial), patterns, PLACE)
    slots = network.layout.by_name
    if not names & slots.keys():
        raise InputError.at(PLACE, "those layers are not trained", "Remove it")
    if all(name in names for name in slots if slots[name].span.stop <= network.layout.parameters):
        cause = "it names every trained layer, so the clients would share nothing"
        raise InputError.at(PLACE, cause, "Name fewer layers")
    return names & slots.keys()


class LocalLayers:
    """Each client's own values for part of a model's vector."""

    def __init__(self, network: Network, patterns: Sequence[str]) -> None:
        spans = (
            network.layout.by_name[name].span for name in sorted(local_names(network, patterns))
        )
        self._places = torch.cat([torch.arange(s.start, s.stop) for s in spans]).to(network.device)
        self._initial = network.initial[self._places]
        self._kept: dict[int, Tensor] = {}

    def keep(self, client: int, trained: Tensor) -> None:
        self._kept[client] = trained[self._places]

    def fill(self, models: Tensor, client: int | None = None) -> Tensor:
        """Copy one model or several, with this client's local layers or else untrained ones."""
        filled = models.clone()
        own = self._initial if client is None else self._kept.get(client, self._initial)
        filled[..., self._places] = own
        return filled

"""Parts of an update that can hold records, and that no attack reads. Each bars a pass."""

import torch

from fedaudit.attacks.layer_inputs import layers_of, unread_matrices
from fedaudit.attacks.unmixing.reader import GradientReader
from fedaudit.data.naming import listing
from fedaudit.federation.local_layers import local_names
from fedaudit.federation.network import Network
from fedaudit.federation.records import Records
from fedaudit.federation.simulator import train_clients
from fedaudit.federation.training import ClientFit
from fedaudit.sources.recipe import Recipe

_SPECTRAL_VECTORS = ("._u", "._v", "weight_u", "weight_v")
"""Buffers of spectral normalisation, which follow from the weights."""
_TRIAL_RECORDS = 8


def blind_spots(recipe: Recipe, *, reads_steps: bool) -> list[str]:
    """Return a reason for each unread part. Without `reads_steps`, no weight's move is read."""
    network, reasons = Network(recipe.model, 0), []
    patterns = recipe.federation.local_layers
    local = local_names(network, patterns) if patterns else ()
    matrices = [name for name in unread_matrices(recipe.model) if name not in local]
    if matrices and reads_steps:
        reader = GradientReader.of(network, Records.of(recipe.dataset, recipe.dataset.train))
        matrices = [name for name in matrices if not reader.reads_layer_of(name)]
    if matrices and reads_steps:
        reasons.append(
            "The model has more unusual first layers than the attacks on the weights read, and "
            f"{listing(matrices, 3)} may give every member away. To test them all, write them "
            "with plain layers that take the whole batch."
        )
    if buffers := [name for name in _filled_buffers(recipe, network) if name not in local]:
        reasons.append(
            f"Training writes what it sees of the records into {listing(buffers, 3)}, which is "
            "shared with the model and which no attack reads. It may hold the records themselves: "
            "keep it out of the state dict, or name it in federation.local_layers."
        )
    return reasons


def _filled_buffers(recipe: Recipe, network: Network) -> list[str]:
    """Return the buffers that end differently after the same training on other records."""
    layout, modules = network.layout, network.load(network.initial).named_modules()
    norms = {name for name, own in modules if isinstance(own, torch.nn.modules.batchnorm._NormBase)}
    norms.update(x.name.rpartition(".")[0] for x in layers_of(recipe.model) if x.kind == "norm")
    attacked = {f"{name}.running_{x}".lstrip(".") for name in norms for x in ("mean", "var")}
    slots = [
        slot
        for slot in layout.slots
        if slot.span.start >= layout.parameters
        and slot.span.stop - slot.span.start > 1
        and slot.name not in attacked
        and not slot.name.endswith(_SPECTRAL_VECTORS)
    ]
    if not slots:
        return []
    rows = recipe.dataset.train[: 2 * _TRIAL_RECORDS]
    parts = (Records.of(recipe.dataset, rows[start::2]) for start in (0, 1))
    fits = [ClientFit(0, network.initial, records, 0, 1) for records in parts]
    one, other = train_clients(network, recipe.setup.training(), fits).nan_to_num()
    return [slot.name for slot in slots if not torch.equal(one[slot.span], other[slot.span])]

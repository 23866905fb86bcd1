"""What a model's trained matrices are multiplied with, for the attacks that read the weights."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fedaudit.attacks.weight_uses import Kind, Use, UseFinder, Watcher
from fedaudit.federation.network import Network
from fedaudit.federation.records import Records
from fedaudit.models.factory import ModelFactory
from fedaudit.support.randomness import seeded_globals

_PROBE_RECORDS = 3


@dataclass(frozen=True)
class Layer:
    """One trained array, and how the model uses it."""

    name: str
    """The name of a matrix or, for a norm, of the running mean."""
    kind: Kind
    bias: str | None
    is_transposed: bool
    """Whether the matrix is stored with a row for each input."""
    is_fixed: bool
    """Whether its inputs depend on no trained weight, and so are the same in every round."""
    positions: int
    """How many inputs it gets from one record, such as one for each token."""
    inputs: int
    outputs: int
    calls: tuple[int, ...] = (0,)
    """Which of its uses in a forward pass give the positions, as where two fields share it."""

    def matrix(self, arrays: Mapping[str, Tensor]) -> Tensor:
        """Return its (outputs, inputs) matrix from the arrays of a model or of an update."""
        array = arrays[self.name]
        if self.kind == "channels":
            return array.movedim(1, -1).reshape(-1, self.inputs)
        return array.view(self.inputs, -1).T if self.is_transposed else array.view(-1, self.inputs)


_found: WeakKeyDictionary[ModelFactory, tuple[tuple[Layer, ...], tuple[str, ...]]] = (
    WeakKeyDictionary()
)


def layers_of(model: ModelFactory) -> tuple[Layer, ...]:
    """Return the model's readable layers, in the order in which it runs them."""
    return _surveyed(model)[0]


def unread_matrices(model: ModelFactory) -> tuple[str, ...]:
    """Name the trained matrices that meet a record's own inputs, and yet are no `Layer`."""
    return _surveyed(model)[1]


def _surveyed(model: ModelFactory) -> tuple[tuple[Layer, ...], tuple[str, ...]]:
    if model not in _found:
        network = Network(model, 0)
        with seeded_globals(0), torch.enable_grad():
            survey = UseFinder(network, model.example(_PROBE_RECORDS)[0])
        layers = {name: _layer(name, uses, survey.names) for name, uses in survey.uses.items()}
        unread = dict.fromkeys(survey.unread + [n for n in survey.on_records if not layers[n]])
        _found[model] = tuple(filter(None, layers.values())), tuple(unread)
    return _found[model]


def _layer(name: str, uses: Sequence[Use], names: Mapping[int, str]) -> Layer | None:
    """Make a layer of an array's like uses. Those on fixed inputs show most, so come first."""
    given = {
        call: found
        for call, use in enumerate(uses)
        if (found := _by_record(use, _PROBE_RECORDS)) is not None
    }
    if not given:
        return None
    first = min(given, key=lambda call: given[call].requires_grad)
    forms = {c: (uses[c].kind, uses[c].is_transposed, given[c].requires_grad) for c in given}
    use = uses[first]
    calls = (first,) if use.kind == "norm" else tuple(c for c in given if forms[c] == forms[first])
    inputs = len(use.array) if use.kind == "lookup" else given[first].shape[2]
    return Layer(
        name,
        use.kind,
        None if use.bias is None else names.get(use.bias.data_ptr()),
        use.is_transposed,
        not given[first].requires_grad,
        sum(given[call].shape[1] for call in calls),
        inputs,
        use.array.numel() // inputs,
        calls,
    )


def layer_inputs(
    network: Network,
    weights: Tensor,
    records: Records,
    layers: Collection[Layer],
    reduce: Callable[[Layer, Tensor], Tensor] = lambda _, given: given,
) -> dict[Layer, Tensor]:
    """Return each layer's inputs under these weights.

    They are (records, positions, inputs), or ids for a lookup.

    `reduce` cuts each batch down, before the next is run.
    """
    parts: dict[Layer, list[Tensor]] = {layer: [] for layer in layers}
    for chunk in network.chunks(len(records)) if parts else ():
        inputs, count = network.prepared(records, chunk), len(records.rows[chunk])
        watcher = Watcher(network, weights, {layer.name: layer.calls[-1] + 1 for layer in layers})
        with torch.no_grad():
            watcher.run(inputs)
        for layer in layers:
            given = _positions(layer, watcher.uses[layer.name], count).to(weights.device)
            parts[layer].append(reduce(layer, given))
    return {layer: _joined(batches) for layer, batches in parts.items()}


def _positions(layer: Layer, uses: Sequence[Use], count: int) -> Tensor:
    """Return a layer's inputs by position, which are zero where the model skipped the layer."""
    found = (_by_record(uses[call], count) for call in layer.calls if call < len(uses))
    if given := [inputs for inputs in found if inputs is not None]:
        return torch.cat(given, dim=1) if len(given) > 1 else given[0]
    if layer.kind == "lookup":
        return torch.zeros(count, 1, dtype=torch.int64)
    return torch.zeros(count, 1, layer.inputs)


def _joined(batches: list[Tensor]) -> Tensor:
    """Join batches of unequal length, by repeating the last position of the shorter ones."""
    most = torch.arange(max(batch.shape[1] for batch in batches))
    return torch.cat([batch[:, most.clamp(max=batch.shape[1] - 1)] for batch in batches])


def _by_record(use: Use, count: int) -> Tensor | None:
    given = use.given
    if not given.numel():
        return None
    if use.kind == "norm":
        return (
            given.reshape(count, given.shape[1], -1).mean(2)[:, None]
            if len(given) == count
            else None
        )
    if len(given) != count and given.ndim == 3 and given.shape[1] == count:
        given = given.transpose(0, 1)
    if use.kind == "lookup":
        return given.reshape(count, -1) if len(given) % count == 0 else None
    is_batch = given.ndim > 1 and len(given) % count == 0
    return given.reshape(count, -1, given.shape[-1]) if is_batch else None

"""What a model's trained matrices are multiplied with, for the attacks that read the weights.

It watches PyTorch's operations and not the modules, so a layer is found however it is written.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedaudit.federation.frozen import FrozenOutputs
from fedaudit.federation.network import Network
from fedaudit.federation.records import Records
from fedaudit.models.factory import ModelFactory
from fedaudit.support.randomness import seeded_globals
from fedaudit.tasks.task import Inputs

Kind = Literal["dense", "lookup", "norm"]

_MOST_PATCHES = 16
"""A convolution that is applied at more places mixes too many of them to show one."""
_PROBE_RECORDS = 3


@dataclass(frozen=True)
class Layer:
    """One trained array, and how the model uses it."""

    name: str
    """That of a matrix or, for a norm, of the running mean."""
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

    def matrix(self, arrays: Mapping[str, Tensor]) -> Tensor:
        """(outputs, inputs), from the arrays of a model or of an update."""
        array = arrays[self.name]
        return array.T if self.is_transposed else array.flatten(1)


@dataclass(frozen=True, eq=False)
class _Use:
    kind: Kind
    array: Tensor
    given: Tensor
    bias: Tensor | None = None
    is_transposed: bool = False


_found: WeakKeyDictionary[ModelFactory, tuple[Layer, ...]] = WeakKeyDictionary()


def layers_of(model: ModelFactory) -> tuple[Layer, ...]:
    """In the order in which the model runs them."""
    if model not in _found:
        network = Network(model, 0)
        with seeded_globals(0), torch.enable_grad():
            watcher = _watched(network, network.initial, model.example(_PROBE_RECORDS)[0])
        _found[model] = tuple(
            Layer(
                name,
                use.kind,
                None if use.bias is None else watcher.names.get(use.bias.data_ptr()),
                use.is_transposed,
                not given.requires_grad,
                given.shape[1],
                inputs,
                use.array.numel() // inputs,
            )
            for name, use in watcher.uses.items()
            if (given := _by_record(use, _PROBE_RECORDS)) is not None
            for inputs in [len(use.array) if use.kind == "lookup" else given.shape[2]]
        )
    return _found[model]


def layer_inputs(
    network: Network,
    weights: Tensor,
    records: Records,
    layers: Collection[Layer],
    reduce: Callable[[Layer, Tensor], Tensor] = lambda _, given: given,
) -> dict[Layer, Tensor]:
    """Each layer's inputs under these weights: (records, positions, inputs), or ids for a lookup.

    `reduce` cuts each batch down, before the next is run.
    """
    parts: dict[Layer, list[Tensor]] = {layer: [] for layer in layers}
    for chunk in network.chunks(len(records)) if parts else ():
        inputs, count = network.prepared(records, chunk), len(records.rows[chunk])
        with torch.no_grad():
            uses = _watched(network, weights, inputs, {layer.name for layer in layers}).uses
        for layer in layers:
            given = _by_record(uses[layer.name], count)
            assert given is not None
            parts[layer].append(reduce(layer, given))
    return {layer: _joined(batches) for layer, batches in parts.items()}


def _joined(batches: list[Tensor]) -> Tensor:
    """A model may cut each batch to its longest text, so the last position is repeated."""
    most = torch.arange(max(batch.shape[1] for batch in batches))
    return torch.cat([batch[:, most.clamp(max=batch.shape[1] - 1)] for batch in batches])


def _by_record(use: _Use, count: int) -> Tensor | None:
    given = use.given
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


class _AllSeenError(Exception):
    pass


class _Watcher(TorchFunctionMode):
    """Notes the first use of each trained array, and stops the model once it has those wanted."""

    def __init__(self, names: Mapping[int, str], wanted: Collection[str]) -> None:
        super().__init__()
        self.names, self._wanted = names, wanted
        self.uses: dict[str, _Use] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (read := _READERS.get(func)) and (use := read(*args, **kwargs)):
            name = self.names.get(use.array.data_ptr())
            if name and (name in self._wanted or not self._wanted):
                self.uses.setdefault(name, use)
                if len(self.uses) == len(self._wanted):
                    raise _AllSeenError
        return func(*args, **kwargs)


def _watched(
    network: Network, weights: Tensor, inputs: Inputs | FrozenOutputs, wanted: Collection[str] = ()
) -> _Watcher:
    module, slots = network.load(weights), network.layout.by_name
    arrays = (*module.named_parameters(), *module.named_buffers())
    watcher = _Watcher({array.data_ptr(): name for name, array in arrays if name in slots}, wanted)
    try:
        with watcher:
            network.forward(inputs)
    except _AllSeenError:
        pass
    return watcher


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> _Use | None:
    return _Use("dense", weight, input, bias) if weight.ndim == 2 else None


def _product(input: Tensor, other: Tensor, bias: Tensor | None = None, **_: Any) -> _Use | None:
    if other.ndim != 2 or not isinstance(
        other if other._base is None else other._base, torch.nn.Parameter
    ):
        return None
    return _Use("dense", other, input, bias, is_transposed=other._base is None)


def _convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> _Use | None:
    if groups > 1 or isinstance(padding, str) or input.ndim != weight.ndim:
        return None
    kernel = weight.shape[2:]
    steps = [x if isinstance(x, int) else x[-1] for x in (dilation, padding, stride)]
    sides = [
        (side + 2 * steps[1] - steps[0] * (size - 1) - 1) // steps[2] + 1
        for side, size in zip(input.shape[2:], kernel, strict=True)
    ]
    if torch.Size(sides).numel() > _MOST_PATCHES:
        return None
    if input.ndim == 3:
        input, kernel = input[:, :, None], torch.Size((1, *kernel))
        dilation, padding, stride = (1, steps[0]), (0, steps[1]), (1, steps[2])
    return _Use(
        "dense", weight, functional.unfold(input, kernel, dilation, padding, stride).mT, bias
    )


def _lookup(input: Tensor, weight: Tensor, *_: Any, **__: Any) -> _Use:
    return _Use("lookup", weight, input, is_transposed=True)


def _recurrence(input: Tensor, state: Any, weights: Any, *_: Any) -> _Use | None:
    """The first layer's input matrix. A packed sequence has other arguments, and is left out."""
    is_padded = input.ndim == 3 and isinstance(weights[0], torch.nn.Parameter)
    return _Use("dense", weights[0], input) if is_padded else None


def _norm(input: Tensor, running_mean: Tensor | None, *_: Any, **__: Any) -> _Use | None:
    return None if running_mean is None else _Use("norm", running_mean, input)


def _affine(bias: Tensor, input: Tensor, other: Tensor, **_: Any) -> _Use | None:
    return _product(input, other, bias)


_READERS: Mapping[Any, Callable[..., _Use | None]] = {
    functional.linear: _linear,
    torch.addmm: _affine,
    functional.batch_norm: _norm,
    **dict.fromkeys(
        [torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__], _product
    ),
    **dict.fromkeys([functional.conv1d, functional.conv2d], _convolution),
    **dict.fromkeys([functional.embedding, functional.embedding_bag], _lookup),
    **dict.fromkeys([torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu], _recurrence),
}

"""Where a forward pass applies each trained array, and to what.

It watches PyTorch's operations and not the modules, so a layer is found however it is written.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedaudit.federation.frozen import FrozenOutputs
from fedaudit.federation.network import Network
from fedaudit.tasks.task import Inputs

Kind = Literal["dense", "lookup", "norm"]

_MOST_PATCHES = 16
"""A convolution that is applied at more places mixes too many of them to show one."""
_MULTIPLIES = re.compile(
    r"linear|mul|mm$|mv$|dot$|einsum|cdist|embedding|getitem|gather|index_select|lstm|gru|rnn|attention"
)
"""The names of operations after which a weight's gradient is a sum of the records' inputs."""


@dataclass(frozen=True, eq=False)
class Use:
    kind: Kind
    array: Tensor
    given: Tensor
    bias: Tensor | None = None
    is_transposed: bool = False


class _AllSeenError(Exception):
    pass


class Watcher(TorchFunctionMode):
    """Notes the uses of trained arrays, and stops the model once it has as many as are `wanted`."""

    def __init__(self, network: Network, weights: Tensor, wanted: Mapping[str, int]) -> None:
        super().__init__()
        module, slots = network.load(weights), network.layout.by_name
        arrays = (*module.named_parameters(), *module.named_buffers())
        self.names = {array.data_ptr(): name for name, array in arrays if name in slots}
        self.uses: dict[str, list[Use]] = defaultdict(list)
        self._network, self._wanted = network, wanted

    def run(self, inputs: Inputs | FrozenOutputs) -> None:
        with suppress(_AllSeenError), self:
            self._network.forward(inputs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self._note(func, args, kwargs)
        if self._wanted and all(len(self.uses[n]) >= count for n, count in self._wanted.items()):
            raise _AllSeenError
        return func(*args, **kwargs)

    def _note(self, func: Any, args: Any, kwargs: Any) -> Use | None:
        use = read(*args, **kwargs) if (read := _READERS.get(func)) else None
        name = use and self.names.get(use.array.data_ptr())
        if use and name and (name in self._wanted or not self._wanted):
            self.uses[name].append(use)
        return use


class Survey(Watcher):
    """Also finds the matrices that meet a record's own inputs in a way that no reader knows.

    It needs gradients on, since they tell a record's own inputs from what trained weights made.
    """

    def __init__(self, network: Network, inputs: Inputs) -> None:
        super().__init__(network, network.initial, {})
        self.unread: list[str] = []
        # The tensors are held, so that no other takes their ids.
        self._of_records = {id(part): part for part in _tensors([inputs])}
        self._of_weights: dict[int, tuple[Tensor, str]] = {}
        self.run(inputs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        use, result = self._note(func, args, kwargs), func(*args, **kwargs)
        operands = list(_tensors([*args, *kwargs.values()]))
        given = [operand for operand in operands if id(operand) in self._of_records]
        weights = [(operand, name) for operand in operands if (name := self._origin(operand))]
        if given:
            self._of_records.update({id(part): part for part in _tensors([result])})
        elif weights:
            self._of_weights.update({id(p): (p, weights[0][1]) for p in _tensors([result])})
        is_read = use and use.array.data_ptr() in self.names
        is_product = use or _MULTIPLIES.search(getattr(func, "__name__", ""))
        if is_product and not is_read and any(not operand.requires_grad for operand in given):
            self.unread += [name for weight, name in weights if weight.squeeze().ndim > 1][:1]
        return result

    def _origin(self, tensor: Tensor) -> str | None:
        """The trained array that this one is, or is made from without any record."""
        if not tensor.requires_grad:
            return None
        if isinstance(tensor, torch.nn.Parameter):
            return self.names.get(tensor.data_ptr())
        return self._of_weights.get(id(tensor), (tensor, None))[1]


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from _tensors(value)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Use | None:
    return Use("dense", weight, input, bias) if weight.ndim == 2 else None


def _product(input: Tensor, other: Tensor, bias: Tensor | None = None, **_: Any) -> Use | None:
    if other.ndim != 2 or not isinstance(
        other if other._base is None else other._base, torch.nn.Parameter
    ):
        return None
    return Use("dense", other, input, bias, is_transposed=other._base is None)


def _convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Use | None:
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
    return Use(
        "dense", weight, functional.unfold(input, kernel, dilation, padding, stride).mT, bias
    )


def _lookup(input: Tensor, weight: Tensor, *_: Any, **__: Any) -> Use:
    return Use("lookup", weight, input, is_transposed=True)


def _indexing(table: Tensor, index: Any) -> Use | None:
    is_ids = isinstance(index, Tensor) and index.dtype in (torch.int64, torch.int32)
    if not (is_ids and index.ndim and table.ndim and isinstance(table, torch.nn.Parameter)):
        return None
    return _lookup(index % len(table), table)


def _selection(input: Tensor, dim: int, index: Tensor) -> Use | None:
    return _indexing(input, index) if dim == 0 else None


def _contraction(equation: Any, *operands: Any) -> Use | None:
    """An einsum of a matrix with the last axis of one other operand."""
    terms = str(equation).replace(" ", "").partition("->")[0].split(",")
    for first, second in ((0, 1), (1, 0)) if len(terms) == len(operands) == 2 else ():
        input, weight, axis = operands[first], operands[second], terms[first][-1:]
        is_matrix = isinstance(weight, torch.nn.Parameter) and weight.ndim == 2
        if is_matrix and set(terms[first]) & set(terms[second]) == {axis}:
            return Use("dense", weight, input, is_transposed=terms[second][0] == axis)
    return None


def _attention(query: Tensor, *others: Any, **_: Any) -> Use | None:
    """The joint matrix of queries, keys and values."""
    weight = others[4]
    return None if weight is None else Use("dense", weight, query)


def _cell(input: Tensor, state: Any, weight: Tensor, *_: Any) -> Use:
    return Use("dense", weight, input)


def _recurrence(input: Tensor, state: Any, weights: Any, *_: Any) -> Use | None:
    """The first layer's input matrix. A packed sequence has other arguments, and is left out."""
    is_padded = input.ndim == 3 and isinstance(weights[0], torch.nn.Parameter)
    return Use("dense", weights[0], input) if is_padded else None


def _norm(input: Tensor, running_mean: Tensor | None, *_: Any, **__: Any) -> Use | None:
    return None if running_mean is None else Use("norm", running_mean, input)


def _affine(bias: Tensor, input: Tensor, other: Tensor, **_: Any) -> Use | None:
    return _product(input, other, bias)


_READERS: Mapping[Any, Callable[..., Use | None]] = {
    functional.linear: _linear,
    torch.addmm: _affine,
    functional.batch_norm: _norm,
    functional.multi_head_attention_forward: _attention,
    torch.einsum: _contraction,
    Tensor.__getitem__: _indexing,
    **dict.fromkeys([torch.index_select, Tensor.index_select], _selection),
    **dict.fromkeys([torch.lstm_cell, torch.gru_cell, torch.rnn_tanh_cell], _cell),
    **dict.fromkeys(
        [torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__], _product
    ),
    **dict.fromkeys([functional.conv1d, functional.conv2d], _convolution),
    **dict.fromkeys([functional.embedding, functional.embedding_bag], _lookup),
    **dict.fromkeys([torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu], _recurrence),
}

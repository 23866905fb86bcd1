"""Where a forward pass applies each trained array, and to what.

It watches PyTorch's operations and not the modules, so a layer is found however it is written.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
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

Kind = Literal["dense", "lookup", "norm", "scale", "channels"]
"""A `scale` has weights of its own for each input. `channels` is a convolution over many places."""

_MOST_PATCHES = 16
"""A convolution that is applied at more places mixes too many of them to show one."""
_FEWEST_CHANNELS = 16
"""Fewer are colours or leads, and not codes."""
_PICKS_ROWS = ("nonzero", "masked_select", "argwhere")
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
        if self._note(func, args, kwargs) and all(
            len(self.uses[name]) >= count for name, count in self._wanted.items()
        ):
            raise _AllSeenError
        return func(*args, **kwargs)

    def _note(self, func: Any, args: Any, kwargs: Any) -> Use | None:
        use = None
        with suppress(TypeError):  # PyTorch takes some arguments under other names too.
            use = read(*args, **kwargs) if (read := _READERS.get(func)) else None
        name = use and self.names.get(use.array.data_ptr())
        if use and name and (name in self._wanted or not self._wanted):
            self.uses[name].append(use)
        return use


class UseFinder(Watcher):
    """Also finds the matrices that meet a record's own inputs in a way that no reader knows.

    It needs gradients on, since they tell a record's own inputs from what trained weights made.
    """

    def __init__(self, network: Network, inputs: Inputs) -> None:
        super().__init__(network, network.initial, {})
        self.unread: list[str] = []
        self.on_records: list[str] = []
        """The arrays that a reader saw applied to a record's own inputs."""
        # The tensors are held, so that no other takes their ids.
        self._of_records = {id(part): part for part in _tensors([inputs])}
        self._uneven: set[int] = set()
        """The ids of tensors whose rows depend on the records' values, and so are not one each."""
        self._of_weights: dict[int, tuple[Tensor, str]] = {}
        self.run(inputs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        use, result = self._note(func, args, kwargs), func(*args, **kwargs)
        operands = list(_tensors([*args, *kwargs.values()]))
        given = [operand for operand in operands if id(operand) in self._of_records]
        weights = [(operand, name) for operand in operands if (name := self._origin(operand))]
        operation = getattr(func, "__name__", "")
        is_uneven = any(id(operand) in self._uneven for operand in given)
        if use and func is functional.embedding_bag and use.given.ndim == 2:
            is_uneven = False  # Its offsets put the rows back in order.
        if given:
            self._of_records.update({id(part): part for part in _tensors([result])})
            if is_uneven or _picks_rows(operation, operands, given):
                self._uneven.update(map(id, _tensors([result])))
        elif weights:
            self._of_weights.update({id(p): (p, weights[0][1]) for p in _tensors([result])})
        is_read = use and use.array.data_ptr() in self.names and not is_uneven
        is_product = use or _MULTIPLIES.search(operation)
        is_on_records = any(not operand.requires_grad for operand in given)
        if use and is_read and is_on_records and not use.given.requires_grad:
            self.on_records.append(self.names[use.array.data_ptr()])
        if is_product and not is_read and is_on_records:
            self.unread += [name for weight, name in weights if weight.squeeze().ndim > 1][:1]
        return result

    def _origin(self, tensor: Tensor) -> str | None:
        """Name the trained array that this one is, or is made from without any record."""
        if not tensor.requires_grad:
            return None
        if isinstance(tensor, torch.nn.Parameter):
            return self.names.get(tensor.data_ptr())
        return self._of_weights.get(id(tensor), (tensor, None))[1]


def _picks_rows(operation: str, operands: Sequence[Tensor], given: Sequence[Tensor]) -> bool:
    if operation == "__getitem__":
        return any(part.dtype == torch.bool and part is not operands[0] for part in given)
    return operation in _PICKS_ROWS or (operation == "where" and len(operands) == 1)


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from _tensors(value)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Use | None:
    return Use("dense", weight, input, bias)


def _scaling(one: Any, other: Any, **_: Any) -> Use | None:
    """Recognise each input times a weight of its own or, in a column tokeniser, times a vector."""
    input, weight = (other, one) if isinstance(one, torch.nn.Parameter) else (one, other)
    if not isinstance(weight, torch.nn.Parameter) or getattr(input, "ndim", 0) < 2:
        return None
    if input.shape[-1] == weight.numel() > 1 and weight.shape[-1] > 1:
        return Use("scale", weight, input, is_transposed=True)
    if weight.ndim == 2 and input.shape[1:] == (len(weight), 1):
        return Use("scale", weight, input[..., 0], is_transposed=True)
    return None


def _layer_norm(
    input: Tensor, _: Any, weight: Tensor | None = None, *__: Any, **___: Any
) -> Use | None:
    return _scaling(input, weight)


def _group_norm(
    input: Tensor, _: Any, weight: Tensor | None = None, *__: Any, **___: Any
) -> Use | None:
    return _scaling(input.movedim(1, -1), weight)


def _product(input: Tensor, other: Tensor, bias: Tensor | None = None, **_: Any) -> Use | None:
    if other.ndim > 2 or not isinstance(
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
    if input.ndim != weight.ndim:
        return None
    kernel, channels = weight.shape[2:], input.shape[1]
    by_channel = None
    if channels >= _FEWEST_CHANNELS and groups in (1, channels):
        kind: Kind = "channels" if groups == 1 else "scale"
        by_channel = Use(kind, weight, input.flatten(2).mT, is_transposed=groups > 1)
    if isinstance(padding, str):
        padding = tuple(size // 2 * (padding == "same") for size in kernel)
    steps = [x if isinstance(x, int) else x[-1] for x in (dilation, padding, stride)]
    sides = [
        (side + 2 * steps[1] - steps[0] * (size - 1) - 1) // steps[2] + 1
        for side, size in zip(input.shape[2:], kernel, strict=True)
    ]
    if groups > 1 or input.ndim > 4 or not 0 < torch.Size(sides).numel() <= _MOST_PATCHES:
        return by_channel
    if input.ndim == 3:
        input, kernel = input[:, :, None], torch.Size((1, *kernel))
        dilation, padding, stride = (1, steps[0]), (0, steps[1]), (1, steps[2])
    return Use(
        "dense", weight, functional.unfold(input, kernel, dilation, padding, stride).mT, bias
    )


def _lookup(input: Tensor, weight: Tensor, *_: Any, **__: Any) -> Use:
    return Use("lookup", weight, input, is_transposed=True)


def _bags(
    input: Tensor, weight: Tensor, offsets: Tensor | None = None, *_: Any, **options: Any
) -> Use:
    """Recognise a lookup of bags, which become rows that are padded with their last id."""
    if offsets is None or input.ndim > 1:
        return _lookup(input, weight)
    if not options.get("include_last_offset"):
        offsets = torch.cat([offsets, offsets.new_tensor([len(input)])])
    sizes = offsets.diff()[:, None]
    places = torch.arange(max(int(sizes.max()), 1), device=sizes.device).minimum(sizes - 1)
    ids = torch.cat([input, input.new_zeros(1)])
    return _lookup(ids[torch.where(sizes > 0, offsets[:-1, None] + places, -1)], weight)


def _indexing(table: Tensor, index: Any) -> Use | None:
    is_ids = isinstance(index, Tensor) and index.dtype in (torch.int64, torch.int32)
    if not (is_ids and index.ndim and table.ndim and isinstance(table, torch.nn.Parameter)):
        return None
    return _lookup(index % len(table), table)


def _selection(input: Tensor, dim: int, index: Tensor) -> Use | None:
    return _indexing(input, index) if dim == 0 else None


def _contraction(equation: Any, *operands: Any) -> Use | None:
    """Recognise an einsum of a matrix with the last axis of one other operand."""
    terms = str(equation).replace(" ", "").partition("->")[0].split(",")
    for first, second in ((0, 1), (1, 0)) if len(terms) == len(operands) == 2 else ():
        input, weight, axis = operands[first], operands[second], terms[first][-1:]
        is_matrix = isinstance(weight, torch.nn.Parameter) and weight.ndim == 2
        if is_matrix and set(terms[first]) & set(terms[second]) == {axis}:
            return Use("dense", weight, input, is_transposed=terms[second][0] == axis)
    return None


def _attention(query: Tensor, key: Tensor, *others: Any, **_: Any) -> Use | None:
    """Recognise attention's joint matrix, by its keys, since a query may be learnt."""
    weight = others[3]
    return None if weight is None else Use("dense", weight, key)


def _cell(input: Tensor, state: Any, weight: Tensor, *_: Any) -> Use:
    return Use("dense", weight, input)


def _recurrence(input: Tensor, state: Any, weights: Any, *_: Any) -> Use | None:
    """Recognise a recurrent network's first input matrix, unless the sequence is packed."""
    is_padded = input.ndim == 3 and isinstance(weights[0], torch.nn.Parameter)
    return Use("dense", weights[0], input) if is_padded else None


def _norm(input: Tensor, running_mean: Tensor | None = None, *_: Any, **__: Any) -> Use | None:
    return None if running_mean is None else Use("norm", running_mean, input)


def _affine(bias: Tensor, input: Tensor, other: Tensor, **_: Any) -> Use | None:
    return _product(input, other, bias)


_READERS: Mapping[Any, Callable[..., Use | None]] = {
    functional.linear: _linear,
    torch.addmm: _affine,
    **dict.fromkeys([functional.batch_norm, functional.instance_norm], _norm),
    **dict.fromkeys([functional.layer_norm, functional.rms_norm], _layer_norm),
    functional.group_norm: _group_norm,
    **dict.fromkeys([torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__], _scaling),
    **dict.fromkeys([torch.mv, Tensor.mv], _product),
    functional.multi_head_attention_forward: _attention,
    torch.einsum: _contraction,
    Tensor.__getitem__: _indexing,
    **dict.fromkeys([torch.index_select, Tensor.index_select], _selection),
    **dict.fromkeys([torch.lstm_cell, torch.gru_cell, torch.rnn_tanh_cell], _cell),
    **dict.fromkeys(
        [torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__], _product
    ),
    **dict.fromkeys([functional.conv1d, functional.conv2d, functional.conv3d], _convolution),
    functional.embedding: _lookup,
    functional.embedding_bag: _bags,
    **dict.fromkeys([torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu], _recurrence),
}

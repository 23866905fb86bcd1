"""Recognising, from the operations that a model runs, that the stack can train it."""

import re
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import cloudpickle
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedaudit.models.factory import ModelFactory
from fedaudit.support.randomness import global_states, seeded_globals

_GRAMMAR = re.compile(r"(C(RP|PR))*(?P<unpooled>CR)?(?P<flat>F*)((LRD)+|(LR)*)LS?")
"""Convolution, ReLU, pooling, flattening, linear layer, dropout and log-softmax."""
_RESHAPING = {torch.flatten, Tensor.flatten, Tensor.view, Tensor.reshape, torch.reshape}
_RELUS = {functional.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_}
_LOG_SOFTMAXES = {functional.log_softmax, torch.log_softmax, Tensor.log_softmax}
_ABOUT_SHAPE = {"size", "dim", "__len__", "shape", "ndim", "contiguous"}
_POOLING: dict[str, tuple[Any, ...]] = {
    "kernel_size": (2, (2, 2)),
    "stride": (None, 2, (2, 2)),
    "padding": (0, (0, 0)),
    "dilation": (1, (1, 1)),
    "ceil_mode": (False,),
    "return_indices": (False,),
}
_CONVOLUTION: dict[str, tuple[Any, ...]] = {
    "stride": (1, (1, 1)),
    "padding": (1, (1, 1), "same"),
    "dilation": (1, (1, 1)),
    "groups": (1,),
}


@dataclass(frozen=True)
class Chain:
    """3 × 3 convolutions with ReLU and pooling, and then dense layers, by their modules' names."""

    convolutions: tuple[str, ...]
    pools_last: bool
    dense: tuple[str, ...]
    dropout: float


_known: WeakKeyDictionary[ModelFactory, Chain | None] = WeakKeyDictionary()


def chain_of(model: ModelFactory) -> Chain | None:
    """Return the chain, or None if the model does more, draws random numbers or keeps state."""
    if model not in _known:
        is_plain = model.settings.kind in ("mlp", "cnn", "own") and not model.frozen
        with seeded_globals(0):
            _known[model] = _traced(model) if is_plain and model.takes_ids == (False,) else None
    return _known[model]


def _traced(model: ModelFactory) -> Chain | None:
    module = model.network().train()
    parameters = dict(module.named_parameters())
    is_hooked = any(
        layer._backward_hooks or layer._backward_pre_hooks for layer in module.modules()
    )
    if is_hooked or list(module.buffers()) or not all(map(_is_ordinary, parameters.values())):
        return None
    before, chains = _state(module), set()
    for count in (1, 3):
        recorder = _Recorder(torch.zeros(count, *model.input_shape), parameters)
        try:
            with torch.enable_grad(), recorder:
                outputs = module(recorder.last)
        except Exception:  # It needs another way of calling, which the plain trainer knows.
            return None
        is_whole = outputs is recorder.last and outputs.shape == (count, model.num_classes)
        chains.add(recorder.chain() if is_whole else None)
    is_pure = before == _state(module)
    return chains.pop() if is_pure and len(chains) == 1 else None


def _state(module: nn.Module) -> object:
    """Return a value that differs once the module has changed itself or drawn a random number."""
    try:
        return cloudpickle.dumps(module), global_states()
    except Exception:  # What cannot be copied cannot be shown to stay the same.
        return object()


def _is_ordinary(parameter: nn.Parameter) -> bool:
    is_lazy = nn.parameter.is_lazy(parameter)
    return not is_lazy and parameter.requires_grad and not parameter._backward_hooks


class _Recorder(TorchFunctionMode):
    """Spells a forward pass in the letters of the grammar, with "?" for anything else."""

    def __init__(self, inputs: Tensor, parameters: dict[str, nn.Parameter]) -> None:
        super().__init__()
        self.last, self._is_flat = inputs, inputs.ndim == 2
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._letters, self._layers, self._rates = "", list[str](), set[float]()

    def chain(self) -> Chain | None:
        match, convolutions = _GRAMMAR.fullmatch(self._letters), self._letters.count("C")
        is_each_used_once = len(set(self._layers)) == len(self._layers) == len(self._names) / 2
        if not (match and (match["flat"] or self._is_flat) and is_each_used_once):
            return None
        layers, rate = tuple(self._layers), max(self._rates, default=0.0)
        chain = Chain(layers[:convolutions], not match["unpooled"], layers[convolutions:], rate)
        return chain if len(self._rates) < 2 else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_dropout = func is functional.dropout
        # The masks would move the generator, which has to show whether the model itself draws.
        result = args[0] if is_dropout else func(*args, **kwargs)
        name = getattr(getattr(func, "__self__", None), "__name__", func.__name__)
        if name not in _ABOUT_SHAPE or (isinstance(result, Tensor) and result is not self.last):
            follows = bool(args) and args[0] is self.last and torch.is_grad_enabled()
            self._letters += self._letter(func, result, args[1:], kwargs) if follows else "?"
            self.last = result
        return result

    def _letter(self, func: Any, result: Tensor, args: Any, kwargs: dict[str, Any]) -> str:
        if func in _RELUS:
            return "R"
        if func in _RESHAPING:
            return "F" if result.ndim == 2 and len(result) == len(self.last) else "?"
        if func in _LOG_SOFTMAXES:
            return "S" if (*args, kwargs.get("dim"))[0] in (1, -1) else "?"
        if func is functional.dropout:
            self._rates |= {kwargs["p"]} - {0}
            return ("D" if kwargs["training"] else "?") if kwargs["p"] else ""
        if func is functional.max_pool2d:
            given = dict(zip(_POOLING, args, strict=False)) | kwargs
            return "P" if _has_settings(given, _POOLING) else "?"
        if func in (functional.linear, functional.conv2d):
            return self._weighted(func is functional.conv2d, args, kwargs)
        return "?"

    def _weighted(self, is_convolution: bool, args: Any, kwargs: dict[str, Any]) -> str:
        given = dict(zip(("weight", "bias", *_CONVOLUTION), args, strict=False)) | kwargs
        weight, bias = given.pop("weight"), given.pop("bias", None)
        layer = self._names.get(id(weight), "").removesuffix(".weight")
        if self._names.get(id(bias)) != f"{layer}.bias":
            return "?"
        self._layers.append(layer)
        if not is_convolution:
            return "L"
        fits = weight.shape[2:] == (3, 3) and _has_settings({"padding": 0} | given, _CONVOLUTION)
        return "C" if fits else "?"


def _has_settings(given: dict[str, Any], allowed: dict[str, tuple[Any, ...]]) -> bool:
    return all(value in allowed.get(key, ()) for key, value in given.items())

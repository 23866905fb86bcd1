"""A Keras 3 model as a PyTorch module, through Keras's PyTorch back end.

Keras runs the model's own graph. Its dense, convolutional, embedding and batch-norm layers hand
their work to PyTorch's, so that attacks and defences find the layers that they know.
"""

import math
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.data import DataLoader, Dataset

from fedaudit.data.dataset import TargetKind
from fedaudit.data.images.arrays import MOST_COLOUR_CHANNELS
from fedaudit.models.foreign import ForeignModule
from fedaudit.support.errors import InputError

_PLACE = "model.name"
_MOST_PIXEL_SCALE = 0.01
"""Pixels are scaled by 1/255 or 1/127.5."""
_CONVOLUTIONS = {"Conv1D": nn.Conv1d, "Conv2D": nn.Conv2d, "Conv3D": nn.Conv3d}
_TORCH_NAMES = {
    **dict.fromkeys(["kernel", "gamma", "embeddings"], "weight"),
    **dict.fromkeys(["bias", "beta"], "bias"),
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}


def is_keras(value: object) -> bool:
    """Return whether the value is a Keras model, without importing Keras."""
    return "keras" in sys.modules and isinstance(value, sys.modules["keras"].Model)


def keras_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return a stored image's shape as Keras has it, if Keras is in use. Others stay the same."""
    is_image = len(shape) > 2 and shape[0] <= MOST_COLOUR_CHANNELS
    keras = sys.modules.get("keras")
    is_last = keras and is_image and keras.config.image_data_format() == "channels_last"
    return (*shape[1:], shape[0]) if is_last else shape


@dataclass(frozen=True)
class _Array:
    """One array of `get_weights()`, and where the module keeps it."""

    variable: Any
    name: str
    axes: tuple[int, ...] | None
    """The order of its axes in PyTorch's layer, or None if Keras computes with it."""

    def to_torch(self, array: Tensor) -> Tensor:
        is_turned = self.axes and array.ndim == len(self.axes)
        return array.permute(self.axes or ()).contiguous() if is_turned else array

    def to_keras(self, array: Tensor) -> Tensor:
        return (
            array.permute([self.axes.index(n) for n in range(array.ndim)]) if self.axes else array
        )


@dataclass(eq=False)
class _Graph:
    """The Keras model. It holds no weights that are used, so all copies of a module share it."""

    model: Any
    make: Callable[[], Any]
    arrays: list[_Array] = field(default_factory=list)
    running: nn.Module | None = None
    """The module whose layers the graph calls just now."""
    squashed: tuple[Tensor, Tensor] | None = None
    """What the latest softmax or sigmoid was given, and what it returned."""

    def __deepcopy__(self, memo: object) -> "_Graph":
        return self

    def call(self, name: str | None, layer: Any, inputs: Tensor, *_: Any, **__: Any) -> Tensor:
        """Stand in for a Keras layer's `call`."""
        assert self.running
        if name:
            inputs = _run(self.running.get_submodule(name), layer, inputs)
        activation = getattr(layer, "activation", None)
        if type(layer).__name__ == "Softmax":
            activation = partial(sys.modules["keras"].activations.softmax, axis=layer.axis)
        outputs: Tensor = activation(inputs) if activation else inputs
        if getattr(getattr(activation, "func", activation), "__name__", "") in (
            "softmax",
            "sigmoid",
        ):
            self.squashed = inputs, outputs
        return outputs


class KerasModule(ForeignModule):
    """Takes stored records, and returns logits where the model ends in a softmax or a sigmoid.

    Layers are named by their kind and their place, as in `conv2d1` and `dense2`.
    """

    def __init__(
        self,
        make: Callable[[], Any],
        model: Any,
        shape: tuple[int, ...],
        reads: TargetKind,
        white: int,
    ) -> None:
        super().__init__()
        if (backend := sys.modules["keras"].backend.backend()) != "torch":
            cause = f"Keras runs on {backend} here, and the audit needs it on PyTorch"
            raise InputError.at(_PLACE, cause, "Set KERAS_BACKEND=torch before Keras is imported")
        self._gives_logits, self._shape = reads != "numbers", shape
        self._given = _input_shape(model, shape)
        self._graph = _Graph(self._built(model), make)
        self._white = white if _scales_pixels(model) else 1
        counts, arrays = Counter[str](), dict[int, _Array]()
        for layer in _layers(model):
            counts[kind := type(layer).__name__.lower()] += 1
            arrays |= self._add(layer, f"{kind}{counts[kind]}")
        self._graph.arrays = [arrays[id(variable)] for variable in model.weights]
        state = self.state_from([variable.value.detach() for variable in model.weights])
        self.load_state_dict(state or {})

    def forward(self, *inputs: Tensor) -> Any:
        graph, keras = self._graph, sys.modules["keras"]
        own = [
            (array.variable, self._tensor(array.name)) for array in graph.arrays if not array.axes
        ]
        # Keras's random layers keep a seed each, which must follow PyTorch's generator instead.
        weights = {id(array.variable) for array in graph.arrays} if self.training else None
        seeds = [v for v in graph.model.variables if weights and id(v) not in weights]
        drawn = [(v, torch.randint(2**30, tuple(v.shape))) for v in seeds if "seed" in v.name]
        given = [self.native_inputs(inputs[0]), *inputs[1:]]
        graph.running, graph.squashed = self, None
        with keras.StatelessScope([*own, *drawn]) as scope, keras.device(str(inputs[0].device)):
            before = [scope.get_current_value(variable) for variable, _ in own]
            outputs = graph.model(given if len(given) > 1 else given[0], training=self.training)
        for (variable, tensor), value in zip(own, before, strict=True):
            if (now := scope.get_current_value(variable)) is not value:
                tensor.copy_(now.detach())
        if graph.squashed and graph.squashed[1] is outputs and self._gives_logits:
            outputs = graph.squashed[0]
        graph.running = graph.squashed = None
        is_map = isinstance(outputs, Tensor) and outputs.ndim > 2 and self._given != self._shape
        return outputs.movedim(-1, 1) if is_map else outputs

    def native_inputs(self, inputs: Tensor) -> Tensor:
        inputs = inputs if self._white == 1 else inputs * self._white
        if self._given == self._shape:
            return inputs
        last = inputs.movedim(1, -1) if len(self._shape) > 2 else inputs
        return last.reshape(len(inputs), *self._given)

    def state_from(self, arrays: Sequence[Tensor]) -> dict[str, Tensor] | None:
        if len(arrays) != len(self._graph.arrays):
            return None
        pairs = zip(self._graph.arrays, arrays, strict=True)
        return {array.name: array.to_torch(values) for array, values in pairs}

    def native(self) -> Any:
        model = self._built(self._graph.make())
        for variable, array in zip(model.weights, self._graph.arrays, strict=True):
            tensor = self._tensor(array.name)
            variable.assign(array.to_keras(tensor.detach()))
            if isinstance(tensor, nn.Parameter) and not tensor.requires_grad:
                variable.trainable = False
        return model

    def arrays_of(self, native: Any) -> Sequence[Any] | None:
        return [v.value.detach() for v in native.weights] if is_keras(native) else None

    @property
    def can_fit(self) -> bool:
        return bool(self._graph.model.compiled and self._graph.model.loss)

    def fit(self, native: Any, dataset: Dataset[Any], epochs: int, batch_size: int) -> None:
        loss = native.loss if isinstance(native.loss, str) else getattr(native.loss, "name", "")
        loss = (loss or getattr(native.loss, "__name__", "")).lower()
        native.reset_metrics()
        for _ in range(epochs):
            for inputs, targets in DataLoader(dataset, batch_size, shuffle=True):
                if loss.startswith("categorical") and not targets.is_floating_point():
                    classes = native(inputs).shape[-1]
                    targets = functional.one_hot(targets, classes).float()
                native.train_step((inputs, targets))

    def _tensor(self, name: str) -> Tensor:
        layer, _, own = name.partition(".")
        tensor: Tensor = getattr(self.get_submodule(layer), own)
        return tensor

    def _built(self, model: Any) -> Any:
        if not model.built:
            model(torch.zeros(2, *self._given))
        return model

    def _add(self, layer: Any, name: str) -> dict[int, _Array]:
        """Add the submodule for a Keras layer, and return its arrays by their variable's id."""
        variables = [*layer._trainable_variables, *layer._non_trainable_variables]
        kind = type(layer).__name__ if type(layer).__module__.startswith("keras.") else ""
        twin = (
            _torch_layer(kind, layer)
            if {v.name for v in variables} <= _TORCH_NAMES.keys()
            else None
        )
        if twin is not None or kind in ("Activation", "Softmax"):
            vars(layer)["call"] = partial(self._graph.call, name if twin else None, layer)
        if twin is None and not variables:
            return {}
        self.add_module(name, module := nn.Module() if twin is None else twin)
        arrays = {}
        for number, variable in enumerate(variables, 1):
            own = (
                _TORCH_NAMES[variable.name]
                if twin
                else f"{variable.name.replace('.', '_')}{number}"
            )
            axes = tuple(range(rank := len(variable.shape))) if twin else None
            if twin and variable.name == "kernel":
                axes = (rank - 1, rank - 2, *range(rank - 2))
            elif not twin and number <= len(layer._trainable_variables):
                module.register_parameter(
                    own, nn.Parameter(variable.value.detach().float().clone())
                )
            elif not twin:
                module.register_buffer(own, variable.value.detach().clone())
            if isinstance(tensor := getattr(module, own), nn.Parameter):
                tensor.requires_grad_(variable.trainable)
            arrays[id(variable)] = _Array(variable, f"{name}.{own}", axes)
        return arrays


class _KerasBatchNorm(_BatchNorm):
    """BatchNorm as Keras has it: for any rank, with no count of batches, and still when frozen."""

    def __init__(self, layer: Any) -> None:
        super().__init__(layer.gamma.shape[0], layer.epsilon, 1 - layer.momentum)
        self.num_batches_tracked, self._is_trained = None, bool(layer.trainable)
        self.train()

    def train(self, mode: bool = True) -> "_KerasBatchNorm":
        return super().train(mode and self._is_trained)

    def _check_input_dim(self, input: Tensor) -> None:
        pass

    def _load_from_state_dict(self, *args: Any, **named: Any) -> None:
        nn.Module._load_from_state_dict(self, *args, **named)


def _torch_layer(kind: str, layer: Any) -> nn.Module | None:
    """Return the PyTorch layer that does a Keras layer's work, if there is one."""
    if not layer.built:
        return None
    if kind == "Dense":
        return nn.Linear(layer.kernel.shape[0], layer.units, bias=layer.use_bias)
    if kind in _CONVOLUTIONS and layer.padding != "causal":
        *size, inputs, outputs = layer.kernel.shape
        options = {"dilation": layer.dilation_rate, "groups": layer.groups, "bias": layer.use_bias}
        is_even = set(layer.strides) == {1} and all(side % 2 for side in size)
        if layer.padding == "same" and is_even:
            rates = zip(size, layer.dilation_rate, strict=True)
            options["padding"] = tuple(rate * (side // 2) for side, rate in rates)
        return _CONVOLUTIONS[kind](inputs * layer.groups, outputs, size, layer.strides, **options)
    if kind == "Embedding":
        return nn.Embedding(layer.input_dim, layer.output_dim)
    if kind == "BatchNormalization" and layer.center and layer.scale:
        return _KerasBatchNorm(layer)
    return nn.Dropout(layer.rate) if kind == "Dropout" and layer.noise_shape is None else None


def _run(twin: nn.Module, layer: Any, inputs: Tensor) -> Any:
    """Run a PyTorch layer on inputs in Keras's layout, with Keras's padding."""
    inputs = inputs.long() if isinstance(twin, nn.Embedding) else inputs.float()
    axis = layer.axis if isinstance(twin, _BatchNorm) else 1
    if not isinstance(twin, nn.modules.conv._ConvNd):
        return twin(inputs.movedim(axis, 1)).movedim(1, axis) if axis != 1 else twin(inputs)
    axis = -1 if layer.data_format == "channels_last" else 1
    inputs, padding = inputs.movedim(axis, 1), list[int]()
    if layer.padding == "same" and not any(twin.padding):
        sides = zip(inputs.shape[2:], twin.kernel_size, twin.stride, twin.dilation, strict=True)
        for side, size, stride, rate in sides:
            lack = max((math.ceil(side / stride) - 1) * stride + rate * (size - 1) + 1 - side, 0)
            padding = [lack // 2, lack - lack // 2, *padding]
    return twin(functional.pad(inputs, padding) if any(padding) else inputs).movedim(1, axis)


def _input_shape(model: Any, stored: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape in which the model takes a record's first input."""
    inputs = getattr(model, "inputs", None) if model.built else None
    shape = tuple(inputs[0].shape[1:]) if inputs else (None,)
    fits = None not in shape and math.prod(shape) == math.prod(stored)
    return shape if fits else keras_shape(stored)


def _scales_pixels(model: Any) -> bool:
    """Return whether the model takes pixels as they are stored, and scales them down itself."""
    first = next(
        (x for x in _layers(model) if hasattr(x, "offset") or x._trainable_variables), None
    )
    scale = getattr(first, "scale", 1) if type(first).__name__ == "Rescaling" else 1
    return bool(np.max(scale) < _MOST_PIXEL_SCALE)


def _layers(model: Any) -> Iterator[Any]:
    """Yield the model and each layer in it once, in the order of their arrays."""
    seen, waiting = set(), [model]
    while waiting:
        if id(layer := waiting.pop()) not in seen:
            seen.add(id(layer))
            yield layer
            waiting += reversed(layer._layers)

"""Lets an optimisation see how near a ReLU is to switching (after Haim et al. 2022).

A gradient depends on which units fire, and that dependence has no derivative of its own. Here
outputs and gradients stay exact, and only the second derivative is that of a smooth step.
That helps in dense layers, and blurs the guesses in convolutions, which are left alone.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_RELUS = (torch.relu, torch.nn.functional.relu, Tensor.relu)
_SHARPNESS = 6.0
"""Per standard deviation of a layer's values."""


class SoftRelu(TorchFunctionMode):
    """A context in which a dense layer's ReLU has the second derivative of a smooth step."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _RELUS or not args or args[0].ndim > 2:
            return func(*args, **kwargs)
        if kwargs.get("inplace"):
            return args[0].copy_(_Relu.apply(args[0].clone()))  # type: ignore[no-untyped-call]
        return _Relu.apply(args[0])  # type: ignore[no-untyped-call]


class _Relu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        ctx.save_for_backward(values)
        return values.clamp(min=0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient * _Step.apply(*ctx.saved_tensors)  # type: ignore[no-untyped-call]


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        ctx.save_for_backward(values)
        return values.sign().clamp_(min=0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (values,) = ctx.saved_tensors
        scale = _SHARPNESS / (values.square().mean().sqrt() + 1e-30)
        step = (scale * values).sigmoid_()
        return gradient * scale * step * (1 - step)

"""Watching a training function on trial, for faults that would make a leaking model look safe."""

import inspect
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedaudit.federation.network import Network
from fedaudit.federation.records import ALL, Records
from fedaudit.support.errors import Fault

_DIFFERENCES = ("sub", "__sub__", "__rsub__", "rsub", "mse_loss", "l1_loss", "smooth_l1_loss")
_TARGET_NAMES = ("y", "label", "labels", "target", "targets")
_MOST_CALLS = 16
_MOST_SCALE = 2.0
"""An augmentation changes the inputs' spread by less than this factor."""


class BroadcastWatcher(TorchFunctionMode):
    """Notices a row of targets that is subtracted from a column of predictions, or the reverse."""

    shapes: tuple[torch.Size, torch.Size] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        pair = [operand for operand in args[:2] if isinstance(operand, Tensor)]
        if getattr(func, "__name__", "") in (*_DIFFERENCES, "huber_loss") and len(pair) == 2:
            target, output = sorted(pair, key=lambda operand: operand.requires_grad)
            rows = (target.numel(),), (target.numel(), 1)
            is_crossed = target.numel() > 1 and {target.shape, output.shape} == set(rows)
            if is_crossed and output.requires_grad and not target.requires_grad:
                self.shapes = output.shape, target.shape
        return func(*args, **(kwargs or {}))

    def faults(self, place: str) -> list[Fault]:
        """Return the fault of a loss that was broadcast, if there was one."""
        if not self.shapes:
            return []
        outputs, targets = map(tuple, self.shapes)
        cause = (
            f"compares outputs of shape {outputs} with targets of shape {targets}, so every "
            "prediction meets every target and the model learns only their mean"
        )
        return [Fault(place, cause, "Give both one shape, as with targets.view_as(outputs)")]


class CallWatcher:
    """Keeps the first calls that a function makes to its model, to compare with the audit's."""

    def __init__(self) -> None:
        self._calls: list[tuple[tuple[Any, ...], dict[str, Any]]] = []

    def __deepcopy__(self, memo: object) -> "CallWatcher":
        return self

    def __call__(self, _: nn.Module, args: tuple[Any, ...], named: dict[str, Any]) -> None:
        if len(self._calls) < _MOST_CALLS and args and isinstance(args[0], Tensor):
            self._calls.append(((args[0].detach().clone(), *args[1:]), dict(named)))

    @classmethod
    def remove_from(cls, model: nn.Module) -> None:
        """Stop watching a copy of the model, for a caller that feeds it made-up records."""
        hooks = model._forward_pre_hooks
        for key in [key for key, hook in hooks.items() if isinstance(hook, cls)]:
            del hooks[key]

    def faults(
        self, place: str, network: Network, weights: Tensor, records: Records
    ) -> list[Fault]:
        """Return how the function's calls differ from those with which the model is attacked."""
        if not self._calls:
            return []
        if self._passes_more(network, weights):
            cause = "gives the model inputs that change its answers, and that the audit does not"
            remedy = (
                "Make each item ((first, second), label), and give forward an argument with no "
                "default for each input"
            )
            return [Fault(place, cause, remedy)]
        inputs = network.batch(records, ALL)[0]
        ours = (inputs if isinstance(inputs, Tensor) else inputs[0]).float().flatten(1)
        theirs = [args[0].float().flatten(1) for args, _ in self._calls if args[0].ndim > 1]
        if not theirs or network.factory.takes_ids[0] or not _is_rescaled(theirs, ours):
            return []
        values = torch.cat([batch.flatten() for batch in theirs])
        cause = (
            f"gives the model inputs of {values.mean():.3g} ± {values.std():.3g}, and the attacks "
            f"would give it {ours.mean():.3g} ± {ours.std():.3g}"
        )
        remedy = "Make the dataset give the model's inputs as floats, or scale them in the model"
        return [Fault(place, cause, remedy)]

    def _passes_more(self, network: Network, weights: Tensor) -> bool:
        factory, module = network.factory, network.load(weights)
        args, named = self._calls[0]
        taken, names = len(factory.takes_ids), list(inspect.signature(module.forward).parameters)
        further = dict(zip(names[taken:], args[taken:], strict=False)) | named
        further = {n: v for n, v in further.items() if isinstance(v, Tensor)}
        if not further.keys() - {*_TARGET_NAMES, *names[:taken]}:
            return False
        with suppress(Exception), torch.no_grad():  # It may be a call that only training makes.
            theirs = factory.outputs_in(module(*args, **named), len(args[0]))
            needed = {name: named[name] for name in names[:taken] if name in named}
            ours = factory.outputs_in(module(*args[:taken], **needed), len(args[0]))
            return not torch.allclose(theirs, ours, rtol=1e-3, atol=1e-5)
        return False


def _is_rescaled(theirs: list[Tensor], ours: Tensor) -> bool:
    """Return whether a function's inputs are on another scale, and none is a stored record."""
    sums, values = ours.double().sum(1), torch.cat([batch.flatten() for batch in theirs])
    own = torch.cat([batch.double().sum(1) for batch in theirs])
    if torch.isclose(own[:, None], sums).any(1).float().mean() > 0.25:
        return False
    spread, ratio = float(ours.std()), float(values.std() / ours.std())
    is_shifted = abs(float(values.mean() - ours.mean())) > spread
    return spread > 0 and (is_shifted or not 1 / _MOST_SCALE < ratio < _MOST_SCALE)

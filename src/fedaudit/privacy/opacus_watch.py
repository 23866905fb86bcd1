"""Watching a loop that trains with Opacus, to learn what it really did.

Opacus's own accountant believes its settings. The watch sees each batch that is drawn, each noise
that is added and each change of the weights.
"""

import inspect
import math
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from enum import Enum
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

_PATCHING = threading.RLock()
_OWN_METHODS = {"clip_and_accumulate", "accumulate", "add_noise", "scale_grad", "pre_step"}
_NOISE_VALUES = 8
_IGNORED_TARGET = -100


class Breach(Enum):
    """The ways in which an Opacus loop loses its ε. Each value is a cause and its remedy."""

    NO_STEP = "it took no step with Opacus's optimiser. Step with the one that make_private returns"
    NO_NOISE = "a step added no noise. Give a noise_multiplier above 0"
    OTHER_CHANGE = (
        "the model also changed outside the steps of Opacus's optimiser. Remove any other "
        "optimiser, edit of the weights or running statistic"
    )
    OTHER_OPTIMIZER = (
        "its optimiser is not Opacus's own with flat, per-layer or ghost clipping on one device. "
        "Use one of those as it comes"
    )
    OTHER_GRADIENT = (
        "a step's gradient was not the clipped sum and its noise over a fixed batch size. Leave "
        "the gradients and expected_batch_size alone"
    )
    NOT_POISSON = (
        "a step did not train on exactly one new Poisson batch. Keep poisson_sampling on, and step "
        "once on each whole batch, even an empty one, of the loader that make_private returns"
    )
    MORE_RECORDS = "its loader holds more records than the client has. Do not repeat records"
    SEEDED = (
        "its noise or its batches repeat, so others can work them out. Set no seed in the function "
        "or its file, and give Opacus no seeded generator"
    )
    RECORDS_MIX = (
        "one record changes the gradient of others, or the course of training. Compute no "
        "statistic, class weight, schedule or resampling from the records, use no BatchNorm, and "
        "give the loss no weights or ignored targets unless it is a sum"
    )
    OLD_MOMENTUM = (
        "its optimiser remembers gradients of steps that the ledger did not pay for. Begin with a "
        "new optimiser"
    )
    WRONG_REDUCTION = (
        "each record's gradient is scaled by the size of its batch. Make the reduction of the loss "
        "the same as Opacus's loss_reduction"
    )


@dataclass(frozen=True)
class Draw:
    """One batch from Opacus's Poisson sampler."""

    rate: float
    out_of: int
    indices: list[int]


@dataclass(frozen=True)
class NoisyStep:
    draw: Draw
    noise_multiplier: float
    clip_norm: float
    noise: tuple[float, ...]
    """The first values of the noise, in standard deviations, to tell whether it comes again."""
    norms: Tensor
    """Each record's gradient norm before clipping."""


@dataclass
class _OpenStep:
    """A step so far. `BatchMemoryManager` splits one into several parts."""

    norms: list[Tensor] = field(default_factory=list)
    clip_norm: float = 0.0
    noises: list[tuple[float, Tensor]] = field(default_factory=list)
    ghost_gradients: list[Tensor] | None = None


class OpacusWatch:
    """Gathers the `steps` of one round of training a model, and each `breach` of their ε."""

    def __init__(self, model: nn.Module) -> None:
        self.steps: list[NoisyStep] = []
        self.breaches: set[Breach] = set()
        self.last_seed: int | None = None
        """The seed that PyTorch's generator was left with, from which the next round would draw."""
        self.optimizers: set[Any] = set()
        self.began_with_momentum = False
        """Whether an optimiser came to its first step with gradients of earlier ones."""
        self._model = model
        self.start = self.end = _copied_state(model)
        """The model's arrays before the first step, and after the last."""
        self._draws: deque[Draw] = deque()
        self._open = _OpenStep()
        self._scales: set[float] = set()

    def batches(self, sampler: Any, usual: Iterator[list[int]]) -> Iterator[list[int]]:
        """Return one epoch's batches. A subclass may draw its own."""
        return usual

    def noise(self, std: float, like: Tensor, usual: Callable[[], Tensor]) -> Tensor:
        """Return the noise for one parameter. A subclass may draw its own."""
        return usual()

    def before_update(self, optimizer: Any, noises: list[Tensor]) -> None:
        """Do nothing. A subclass may change the noisy gradients here."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Watch all use of Opacus in this process while the block runs."""
        from opacus import PrivacyEngine
        from opacus.optimizers import optimizer as flat
        from opacus.optimizers import optimizer_fast_gradient_clipping as ghost
        from opacus.utils.fast_gradient_clipping_utils import DPTensorFastGradientClipping
        from opacus.utils.uniform_sampler import UniformWithReplacementSampler

        with _PATCHING, ExitStack() as stack:
            for owner, name, watched in (
                (PrivacyEngine, "make_private", self._make_private),
                (UniformWithReplacementSampler, "__iter__", self._iterate),
                (flat.DPOptimizer, "step", self._step),
                (flat.DPOptimizer, "pre_step", self._pre_step),
                (ghost.DPOptimizerFastGradientClipping, "pre_step", self._pre_step),
                (DPTensorFastGradientClipping, "backward", self._ghost_backward),
                (nn.functional, "cross_entropy", self._class_loss),
                (nn.functional, "nll_loss", self._class_loss),
                (nn.functional, "batch_norm", self._batch_norm),
                (flat, "_generate_noise", self._generate_noise),
                (ghost, "_generate_noise", self._generate_noise),
            ):
                stack.enter_context(patch.object(owner, name, _around(vars(owner)[name], watched)))
            yield
        self._require_same_weights()
        self.last_seed = torch.initial_seed()
        if not self.steps and self.breaches <= {Breach.OTHER_CHANGE, Breach.RECORDS_MIX}:
            self.breaches = {Breach.NO_STEP}
        if len(self._scales) > 1:
            self.breaches.add(Breach.OTHER_GRADIENT)

    def _make_private(self, usual: Callable[..., Any], engine: Any, **options: Any) -> Any:
        # `ModuleValidator.fix` gives a copy, which then is the model that trains.
        if _state(options["module"]).keys() == self.end.keys():
            self._model = options["module"]
        return usual(engine, **options)

    def _iterate(self, usual: Callable[..., Any], sampler: Any) -> Iterator[list[int]]:
        self._draws.clear()  # A loader with workers draws ahead of an epoch that is cut short.
        for indices in self.batches(sampler, usual(sampler)):
            self._draws.append(Draw(sampler.sample_rate, sampler.num_samples, indices))
            yield indices

    def _generate_noise(
        self, usual: Callable[..., Tensor], std: float, reference: Tensor, **options: Any
    ) -> Tensor:
        noise = self.noise(std, reference, lambda: usual(std, reference, **options))
        self._open.noises.append((float(std), noise))
        return noise

    def _class_loss(self, usual: Callable[..., Tensor], *given: Any, **named: Any) -> Tensor:
        # A mean divides by the weights of the targets that count, so each scales all gradients.
        options = inspect.signature(usual).bind(*given, **named).arguments
        loss, targets = usual(*given, **named), options["target"]
        is_mean = options.get("reduction", "mean") == "mean" and not targets.is_floating_point()
        if is_mean and loss.requires_grad:
            has_ignored = (targets == options.get("ignore_index", _IGNORED_TARGET)).any()
            if has_ignored or options.get("weight") is not None:
                self.breaches.add(Breach.RECORDS_MIX)
        return loss

    def _batch_norm(self, usual: Callable[..., Tensor], *given: Any, **named: Any) -> Tensor:
        # Opacus refuses only a BatchNorm that has weights to train.
        options = inspect.signature(usual).bind(*given, **named).arguments
        if options.get("training") and torch.is_grad_enabled():
            self.breaches.add(Breach.RECORDS_MIX)
        return usual(*given, **named)

    def _ghost_backward(self, usual: Callable[..., None], loss: Any) -> None:
        usual(loss)
        self._open.norms.append(loss.module.get_norm_sample().detach().cpu())
        self._open.clip_norm = max(self._open.clip_norm, loss.module.max_grad_norm)
        self._open.ghost_gradients = [p.grad.clone() for p in loss.optimizer.params]

    def _step(self, usual: Callable[..., Any], optimizer: Any, closure: Any = None) -> Any:
        if closure is not None:
            with torch.enable_grad():
                closure()
        self._require_same_weights()
        if optimizer not in self.optimizers and not self.steps:
            self.began_with_momentum |= _has_momentum(optimizer)
        self.optimizers.add(optimizer)
        count, result = len(self.steps), usual(optimizer)
        if len(self.steps) > count:
            self.end = _copied_state(self._model)
        return result

    def _pre_step(self, usual: Callable[..., bool], optimizer: Any, closure: Any = None) -> bool:
        self._note_clipping(optimizer)
        if is_whole := usual(optimizer, closure):
            opened, self._open = self._open, _OpenStep()
            self._close(opened, optimizer)
        return is_whole

    def _note_clipping(self, optimizer: Any) -> None:
        from opacus import optimizers

        opened, kind = self._open, type(optimizer)
        if not _OWN_METHODS.isdisjoint(vars(optimizer)):
            self.breaches.add(Breach.OTHER_OPTIMIZER)
        if kind is optimizers.DPOptimizerFastGradientClipping:
            clipped, opened.ghost_gradients = opened.ghost_gradients, None
            if clipped is None or not all(map(torch.equal, clipped, _gradients(optimizer))):
                self.breaches.add(Breach.OTHER_GRADIENT)
        elif kind in (optimizers.DPOptimizer, optimizers.DPPerLayerOptimizer):
            if not opened.norms and any(p.summed_grad is not None for p in optimizer.params):
                self.breaches.add(Breach.OTHER_GRADIENT)
            rows = (own.detach().unsqueeze(-1).flatten(1) for own in optimizer.grad_samples)
            opened.norms.append(torch.stack([own.norm(dim=1).cpu() for own in rows]).norm(dim=0))
            limits = getattr(optimizer, "max_grad_norms", [optimizer.max_grad_norm])
            opened.clip_norm = max(opened.clip_norm, math.hypot(*limits))
        else:
            self.breaches.add(Breach.OTHER_OPTIMIZER)

    def _close(self, opened: _OpenStep, optimizer: Any) -> None:
        if not opened.norms or len(opened.noises) != len(optimizer.params):
            self.breaches.add(Breach.OTHER_GRADIENT)
            return
        stds, noises = (list(own) for own in zip(*opened.noises, strict=True))
        scale = 1.0
        if optimizer.loss_reduction == "mean":
            scale = optimizer.expected_batch_size * optimizer.accumulated_iterations
        self._scales.add(scale)
        for parameter, noise in zip(optimizer.params, noises, strict=True):
            if not parameter.grad.equal((parameter.summed_grad + noise).view_as(parameter) / scale):
                self.breaches.add(Breach.OTHER_GRADIENT)
        norms, std = torch.cat(opened.norms), min(stds)
        draw = self._draws.popleft() if self._draws else None
        if draw is None or len(draw.indices) != len(norms):
            self.breaches.add(Breach.NOT_POISSON)
        if not (std > 0 and 0 < opened.clip_norm < math.inf):
            self.breaches.add(Breach.NO_NOISE)
        first = max(noises, key=Tensor.numel).flatten()[:_NOISE_VALUES] / (std or 1)
        self.steps.append(
            NoisyStep(
                draw or Draw(1.0, len(norms), []),
                float(f"{std / (opened.clip_norm or 1):.12g}"),
                opened.clip_norm,
                tuple(round(value, 4) for value in first.tolist()),
                norms,
            )
        )
        self.before_update(optimizer, noises)

    def _require_same_weights(self) -> None:
        if not is_unchanged(self._model, self.end):
            self.breaches.add(Breach.OTHER_CHANGE)


def is_unchanged(model: nn.Module, arrays: dict[str, Tensor]) -> bool:
    """Return whether a model holds just these arrays, on whichever device."""
    now = _state(model)
    return now.keys() == arrays.keys() and all(
        array.equal(arrays[name].to(array.device)) for name, array in now.items()
    )


def _copied_state(model: nn.Module) -> dict[str, Tensor]:
    """Return a copy of the arrays in a model's `state_dict`."""
    return {name: array.clone() for name, array in _state(model).items()}


def explain(breaches: Collection[Breach]) -> str:
    """Return each breach with its remedy, as sentences that follow a colon."""
    return " Also, ".join(f"{breach.value}." for breach in Breach if breach in breaches)


def _state(model: nn.Module) -> dict[str, Tensor]:
    return {name: own for name, own in model.state_dict().items() if isinstance(own, Tensor)}


def _has_momentum(optimizer: Any) -> bool:
    """Return whether an optimiser's state holds more than the constants that it starts with."""
    kept = (value for own in optimizer.state.values() for value in own.values())
    return any(isinstance(own, Tensor) and own.min() < own.max() for own in kept)


def _gradients(optimizer: Any) -> list[Tensor]:
    return [parameter.grad for parameter in optimizer.params]


def _around(usual: Callable[..., Any], watched: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any, **options: Any) -> Any:
        return watched(usual, *arguments, **options)

    return call

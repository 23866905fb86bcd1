"""Optimising guesses until their gradient has the update's direction (Geiping et al. 2020).

For many local steps, the gradient is taken at a learnt point between the two models (Zhu et al.
2023). For tables, categories are relaxed by a softmax, and restarts are pooled (Vero et al. 2023).
"""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel

from fedaudit.attacks.attack import Signals
from fedaudit.attacks.reconstruction.label_counts import class_shares, labels_for
from fedaudit.attacks.reconstruction.view import (
    Options,
    ReconstructionAttack,
    ReconstructionView,
    guessed,
)
from fedaudit.federation.network import Network
from fedaudit.federation.training import LocalTraining
from fedaudit.models.factory import ModelFactory

_RATE = 0.3
"""In standard deviations of the records."""
_VARIATIONS = (0.0, 0.01, 0.04)
_RESTARTS = 4
_SOFTNESS = 0.5
"""Of a layer's mean gradient: below this, a sign is still in doubt."""


class GradientMatching(ReconstructionAttack):
    name = "gradient-matching"

    def why_unfit(self, model: ModelFactory) -> str | None:
        return "the model takes ids, which have no gradient" if any(model.takes_ids) else None

    def choices(self, model: ModelFactory, training: LocalTraining) -> Sequence[Options]:
        """Adam's update is nearer to a gradient's signs than to the gradient."""
        is_sgd = training.optimizer == "sgd"
        signs = (0.0, 1.0) if training.runs_own_loop else (0.0,) if is_sgd else (1.0,)
        variations = _VARIATIONS if len(model.input_shape) > 2 else (0.0,)
        return [{"variation": weight, "signs": kind} for kind in signs for weight in variations]

    def cost(self, model: ModelFactory, steps: int, guesses: int) -> tuple[float, float]:
        steps *= _RESTARTS if len(model.input_shape) == 1 else 1
        return 12.0 * steps * guesses, steps * (1.5e-3 + 1e-8 * Network(model, 0).layout.parameters)

    def observe(self, view: ReconstructionView) -> Signals:
        count = min(view.count, view.most_guesses)
        labels = None
        if view.network.task.has_classes:
            labels = torch.tensor(labels_for(class_shares(view), count), device=view.before.device)
        is_table = view.own_inputs[0].ndim == 2
        # Fused attention cannot be differentiated twice.
        with sdpa_kernel(SDPBackend.MATH):
            tries = [_optimised(view, count, labels) for _ in range(_RESTARTS if is_table else 1)]
        return guessed(_pooled(tries, view.own_inputs[0]) if is_table else tries[0][1])


def is_twice_differentiable(model: ModelFactory) -> bool:
    network = Network(model, 0)
    module, (example, _) = network.load(network.initial), model.example(2)
    parts = [
        part.requires_grad_() for part in (example if isinstance(example, tuple) else [example])
    ]
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    try:
        with sdpa_kernel(SDPBackend.MATH):
            outputs = network.forward(tuple(parts)).square().sum()
            gradients = torch.autograd.grad(
                outputs, parameters, create_graph=True, allow_unused=True
            )
            total = torch.stack([g.square().sum() for g in gradients if g is not None]).sum()
            torch.autograd.grad(total, parts[0])
    except RuntimeError:
        return False
    return True


class _Guesses:
    """One input of the guessed records, in standard deviations from the attacker's mean record."""

    def __init__(self, own: Tensor, count: int, rng: np.random.Generator) -> None:
        self._mean, is_table = own.mean(dim=0), own.ndim == 2
        self._std = own.std(dim=0).clamp(min=0.1 * float(own.std())) if is_table else own.std()
        low, high = (own.amin(0), own.amax(0)) if is_table else (own.min(), own.max())
        self._categories = _one_hot_columns(own) if is_table else []
        self._bounds = [(end - self._mean) / self._std.clamp(min=1e-12) for end in (low, high)]
        for columns in self._categories:
            self._bounds[0][columns], self._bounds[1][columns] = -8, 8
        start = torch.tensor(rng.standard_normal((count, *own.shape[1:]))).to(own)
        self.values = (start * (0.5 if is_table else 0.1)).requires_grad_()

    def __call__(self) -> Tensor:
        records = self._mean + self._std * self.values
        for columns in self._categories:
            logits = self.values[:, columns] + self._mean[columns].clamp(min=0.01).log()
            records[:, columns] = logits.softmax(dim=1)
        return records

    def clamp(self) -> None:
        self.values.data.clamp_(*self._bounds)


def _one_hot_columns(own: Tensor) -> list[slice]:
    """Runs of yes-or-no columns of which each record has exactly one."""
    is_flag = ((own == 0) | (own == 1)).all(dim=0).tolist()
    totals, runs, start = own.cumsum(dim=1), [], 0
    for end in range(own.shape[1]):
        held = totals[:, end] - (totals[:, start - 1] if start else 0)
        if not is_flag[end] or held.max() > 1.5:
            start = end + (not is_flag[end])
        elif held.min() > 0.5:
            runs += [slice(start, end + 1)] * (end > start)
            start = end + 1
    return runs


def _optimised(view: ReconstructionView, count: int, labels: Tensor | None) -> tuple[float, Tensor]:
    """The mismatch that is left, and the guesses at the first input."""
    network, inputs = view.network, [_Guesses(own, count, view.rng) for own in view.own_inputs]
    mismatch = _Mismatch(view)
    free = [each.values for each in inputs] + [mismatch.midway]
    # With no classes to count, the loss's gradient in the outputs is guessed as well.
    shape = (count, *network.factory.output_shape)
    errors = torch.tensor(view.rng.standard_normal(shape) / 10).to(view.before).requires_grad_()
    free += [errors] * (labels is None)
    optimizer, task = (
        torch.optim.Adam(free, _RATE),
        network.task.smoothed(view.training.label_smoothing),
    )
    for step in range(view.steps):
        optimizer.param_groups[0]["lr"] = _RATE * (1 + math.cos(math.pi * step / view.steps)) / 2
        records, weights = tuple(each() for each in inputs), mismatch.weights()
        outputs = network.factory.forward(partial(_call, mismatch.module, weights), records)
        loss = (outputs * errors).sum() if labels is None else task.loss(outputs, labels)
        missed = mismatch(loss, weights)
        penalty = view.options["variation"] * _variation(inputs[0].values)
        gradients = torch.autograd.grad(missed + penalty, free, allow_unused=True)
        for variable, gradient in zip(free, gradients, strict=True):
            variable.grad = None if gradient is None else _at_unit_length(gradient.nan_to_num())
        optimizer.step()
        for each in inputs:
            each.clamp()
    return float(missed.detach()), inputs[0]().detach()


def _at_unit_length(gradient: Tensor) -> Tensor:
    """The gradient shrinks by orders of magnitude, which Adam's long memory would not follow."""
    return gradient / gradient.square().sum().sqrt().clamp(min=1e-30)


def _call(module: nn.Module, weights: dict[str, Tensor], *inputs: object) -> object:
    return functional_call(module, weights, inputs)


class _Mismatch:
    """1 less the cosine between a gradient and the update."""

    def __init__(self, view: ReconstructionView) -> None:
        self.module, layout = view.network.load(view.before).train(), view.network.layout
        # Dropout's masks are unknown, while BatchNorm has to use the guesses' own statistics.
        for layer in self.module.modules():
            layer.training &= isinstance(layer, nn.modules.batchnorm._NormBase)
        trained = [slot.name for slot in layout.slots if slot.span.stop <= layout.parameters]
        starts, self._uses_signs = layout.views(view.before), bool(view.options["signs"])
        self._starts = {name: starts[name].detach().requires_grad_() for name in trained}
        self._descents = {name: view.descent[name].nan_to_num() for name in trained}
        self.midway = view.before.new_zeros(()).requires_grad_()
        self._is_one_step = view.is_one_step
        target = torch.cat([descent.flatten() for descent in self._descents.values()])
        if view.training.weight_decay or view.training.runs_own_loop:
            start = view.before[: layout.parameters]
            target = target - start * (target @ start) / (start @ start)
        views = layout.views(torch.cat([_at_unit_length(target), view.before[layout.parameters :]]))
        self._targets = [views[name].flatten() for name in trained]

    def weights(self) -> dict[str, Tensor]:
        if self._is_one_step:
            return self._starts
        share = self.midway.sigmoid()
        return {name: start - share * self._descents[name] for name, start in self._starts.items()}

    def __call__(self, loss: Tensor, weights: dict[str, Tensor]) -> Tensor:
        gradients = torch.autograd.grad(
            loss, list(weights.values()), create_graph=True, materialize_grads=True
        )
        flat = [gradient.flatten() for gradient in gradients]
        if self._uses_signs:
            scales = (_SOFTNESS * gradient.detach().abs().mean() + 1e-12 for gradient in flat)
            flat = [
                nn.functional.softsign(g / scale) for g, scale in zip(flat, scales, strict=True)
            ]
        along = torch.stack([g @ target for g, target in zip(flat, self._targets, strict=True)])
        return 1 - along.sum() / (torch.stack([g @ g for g in flat]).sum() + 1e-30).sqrt()


def _variation(values: Tensor) -> Tensor:
    """The total variation along every side of an image or a volume."""
    steps = (values.diff(dim=axis).abs().mean() for axis in range(2, values.ndim))
    return sum(steps, values.new_zeros(())).nan_to_num()


def _pooled(tries: list[tuple[float, Tensor]], own: Tensor) -> Tensor:
    """The median of the restarts, each paired row by row with the best, as valid rows."""
    best, aligned = min(tries, key=lambda attempt: attempt[0])[1], []
    for _, rows in tries:
        aligned.append(rows[linear_sum_assignment(torch.cdist(best, rows).nan_to_num().cpu())[1]])
    pooled = torch.stack(aligned).quantile(0.5, dim=0)
    for columns in _one_hot_columns(own):
        chosen = pooled[:, columns].argmax(dim=1)
        pooled[:, columns] = nn.functional.one_hot(chosen, columns.stop - columns.start).to(pooled)
    return torch.where(((own == 0) | (own == 1)).all(dim=0), pooled.round(), pooled)

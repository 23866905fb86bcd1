"""Optimising guesses until they would cause the update that was seen (Geiping et al. 2020).

For tables, categories are relaxed by a softmax, and restarts are pooled (Vero et al. 2023). For a
released model, the update is the whole change of its weights (Haim et al. 2022).
"""

from collections.abc import Sequence
from functools import partial

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel

from fedaudit.attacks.attack import Signals
from fedaudit.attacks.reconstruction.guesses import (
    Guesses,
    as_in_training,
    minimise,
    one_hot_columns,
)
from fedaudit.attacks.reconstruction.label_counts import class_shares, labels_for
from fedaudit.attacks.reconstruction.mismatch import mismatch_for
from fedaudit.attacks.reconstruction.soft_relu import SoftRelu
from fedaudit.attacks.reconstruction.view import (
    Options,
    ReconstructionAttack,
    ReconstructionView,
    guessed,
)
from fedaudit.federation.network import Network
from fedaudit.federation.training import LocalTraining
from fedaudit.models.factory import ModelFactory

_VARIATIONS = (0.0, 0.004, 0.03)
_RESTARTS = 4
_VERY_MANY = 8
_MARGIN_RATE = 0.3


class GradientMatching(ReconstructionAttack):
    name = "gradient-matching"
    reads_released = True
    is_costly = True

    def why_unfit(self, model: ModelFactory) -> str | None:
        return "the model takes ids, which have no gradient" if any(model.takes_ids) else None

    def choices(self, model: ModelFactory, training: LocalTraining) -> Sequence[Options]:
        """List the smoothness of images to try, and whether an unknown loop may send signs."""
        is_sgd = training.optimizer == "sgd"
        signs = (0.0, 1.0) if training.runs_own_loop else (0.0,) if is_sgd else (1.0,)
        variations = _VARIATIONS if len(model.input_shape) > 2 else (0.0,)
        return [{"variation": weight, "signs": kind} for kind in signs for weight in variations]

    def cost(self, model: ModelFactory, steps: int, guesses: int) -> tuple[float, float]:
        steps *= _RESTARTS if len(model.input_shape) == 1 else 1
        return 12.0 * steps * guesses, steps * (1.5e-3 + 1e-8 * Network(model, 0).layout.parameters)

    def observe(self, view: ReconstructionView) -> Signals:
        count = guesses_held(view.count, view.most_guesses)
        labels = None
        if view.network.task.has_classes:
            labels = torch.tensor(labels_for(class_shares(view), count), device=view.before.device)
        is_table = view.own_inputs[0].ndim == 2
        # Restarts agree only if the guesses can hold all the records.
        restarts = _RESTARTS if is_table and count == view.count else 1
        # Fused attention cannot be differentiated twice.
        with sdpa_kernel(SDPBackend.MATH):
            tries = [_optimised(view, count, labels) for _ in range(restarts)]
        return guessed(_pooled(tries, view.own_inputs[0]) if is_table else tries[0][1])


def guesses_held(records: int, most: int) -> int:
    """Return how many guesses to optimise. Of very many records, only a few can stand out."""
    return max(1, most // 4) if records > _VERY_MANY * most else min(records, most)


def is_twice_differentiable(model: ModelFactory) -> bool:
    """Return whether the model's gradient can be differentiated in its inputs."""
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


def _optimised(view: ReconstructionView, count: int, labels: Tensor | None) -> tuple[float, Tensor]:
    """Return the mismatch that is left, and the guesses at the first input."""
    network, inputs = view.network, [Guesses(own, count, view.rng) for own in view.own_inputs]
    module, mismatch = as_in_training(network, view.before), mismatch_for(view)
    task = network.task.smoothed(view.training.label_smoothing)
    # With no labels, the loss's gradient in the outputs is guessed as well.
    shape = (count, *network.factory.output_shape)
    errors = torch.tensor(view.rng.standard_normal(shape) / 10).to(view.before).requires_grad_()

    def objective(progress: float) -> Tensor:
        records = tuple(each.records() for each in inputs)

        def loss(weights: dict[str, Tensor]) -> Tensor:
            with SoftRelu():
                outputs = network.factory.forward(partial(_call, module, weights), records)
            if labels is None:
                return (outputs * errors).sum()
            if view.is_released:
                return (outputs * _margin_errors(errors, labels)).sum()
            return task.loss(outputs, labels)

        return mismatch(loss, progress) + view.options["variation"] * inputs[0].variation()

    left = minimise(objective, inputs, mismatch.steps, [mismatch.midway, errors])
    return left, inputs[0].records().detach()


def _margin_errors(free: Tensor, labels: Tensor) -> Tensor:
    """Return gradients in the outputs that favour each label, with a free size and free rivals.

    Over a whole training, a record's pull on the weights no longer follows from its loss.
    """
    is_label = nn.functional.one_hot(labels, free.shape[1]).bool()
    rivals = (_MARGIN_RATE * free).masked_fill(is_label, -torch.inf).softmax(dim=1)
    return (_MARGIN_RATE * free[is_label]).exp()[:, None] * (rivals - is_label.float())


def _call(module: nn.Module, weights: dict[str, Tensor], *inputs: object) -> object:
    return functional_call(module, weights, inputs)


def _pooled(tries: list[tuple[float, Tensor]], own: Tensor) -> Tensor:
    """Return the median of the restarts, each paired row by row with the best, as valid rows."""
    best, aligned = min(tries, key=lambda attempt: attempt[0])[1], []
    for _, rows in tries:
        aligned.append(rows[linear_sum_assignment(torch.cdist(best, rows).nan_to_num().cpu())[1]])
    pooled = torch.stack(aligned).quantile(0.5, dim=0)
    for columns in one_hot_columns(own):
        chosen = pooled[:, columns].argmax(dim=1)
        pooled[:, columns] = nn.functional.one_hot(chosen, columns.stop - columns.start).to(pooled)
    return torch.where(((own == 0) | (own == 1)).all(dim=0), pooled.round(), pooled)

"""How far the update that guessed records would cause is from the one that was seen."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from fedaudit.attacks.reconstruction import adam
from fedaudit.attacks.reconstruction.guesses import at_unit_length
from fedaudit.attacks.reconstruction.view import ReconstructionView

Loss = Callable[[dict[str, Tensor]], Tensor]
"""The loss of the guesses under some weights."""
_SOFTNESS = 0.5
"""Below this share of a layer's mean gradient, a sign is still in doubt."""
_MOST_UNROLLED = 8
_MOST_THROUGH_ADAM = 8
"""With more records, matching the signs does about as well at half the cost."""


class Mismatch:
    """Compares one gradient with the update, at a learnt point along it (Zhu et al. 2023)."""

    def __init__(self, view: ReconstructionView) -> None:
        self.view, layout = view, view.network.layout
        self.midway = view.before.new_zeros(()).requires_grad_()
        self.steps = view.steps
        """How many steps the optimisation should take."""
        self._slots = [slot for slot in layout.slots if slot.span.stop <= layout.parameters]
        self._start = [x.clone().requires_grad_() for x in self._by_layer(view.before.detach())]
        self._moves = at_unit_length(view.moves[: layout.parameters]).float()
        self._descent = self._by_layer((view.before - view.after).nan_to_num())

    def __call__(self, loss: Loss, progress: float) -> Tensor:
        """Return 1 less the cosine, when the share `progress` of the optimisation is done."""
        return self._apart(self._along_the_update(loss), self._moves)

    def _along_the_update(self, loss: Loss) -> list[Tensor]:
        if self.view.local_steps == 1:
            return self._gradients(loss, self._start)
        share, pairs = self.midway.sigmoid(), zip(self._start, self._descent, strict=True)
        return self._gradients(loss, [start - share * descent for start, descent in pairs])

    def _gradients(self, loss: Loss, weights: list[Tensor]) -> list[Tensor]:
        value = loss({slot.name: array for slot, array in zip(self._slots, weights, strict=True)})
        return list(torch.autograd.grad(value, weights, create_graph=True, materialize_grads=True))

    def _by_layer(self, vector: Tensor) -> list[Tensor]:
        return [vector[slot.span].view(slot.shape) for slot in self._slots]

    def _apart(self, arrays: list[Tensor], unit: Tensor) -> Tensor:
        flat = torch.cat([array.flatten() for array in arrays])
        return 1 - flat @ unit / (flat @ flat + 1e-30).sqrt()


class SignMismatch(Mismatch):
    """Compares with the gradient's signs, which many steps of Adam follow more than its size."""

    def __call__(self, loss: Loss, progress: float) -> Tensor:
        signs = [nn.functional.softsign(g / _doubt(g)) for g in self._along_the_update(loss)]
        return self._apart(signs, self._moves)


class SolvedMismatch(Mismatch):
    """Compares with the gradient behind one step of Adam, solved as far as rounding allows."""

    def __init__(self, view: ReconstructionView) -> None:
        super().__init__(view)
        end = view.network.layout.parameters
        moves, start = view.moves[:end], view.before[:end].double()
        bounds = adam.gradient_bounds(moves, adam.rounding_of(start, moves))
        decay = view.training.weight_decay if view.training.optimizer == "adam" else 0.0
        self._low, self._high = ((bound - decay * start).float() for bound in bounds)

    def __call__(self, loss: Loss, progress: float) -> Tensor:
        flat = torch.cat([g.flatten() for g in self._gradients(loss, self._start)])
        return self._apart([flat], at_unit_length(flat.detach().clamp(self._low, self._high)))


class UnrolledMismatch(Mismatch):
    """Trains on the guesses as the client did, which suits a few steps on one batch."""

    def __init__(self, view: ReconstructionView) -> None:
        super().__init__(view)
        self.steps = max(1, view.steps // 2)

    def __call__(self, loss: Loss, progress: float) -> Tensor:
        training, weights = self.view.training, self._start
        momentum = training.momentum if training.optimizer == "sgd" else adam.BETAS[0]
        means = squares = moved = [torch.zeros_like(array) for array in weights]
        for number in range(1, training.epochs + 1):
            gradients = self._gradients(loss, weights)
            steps = means = _added(gradients, means, momentum)
            if training.optimizer != "sgd":
                squares = _added([g * g for g in gradients], squares, adam.BETAS[1])
                first, second = ((1 - beta) / (1 - beta**number) for beta in adam.BETAS)
                # Adam's own ε would leave the guesses no gradient, so a larger one is phased out.
                floors = (2 * 0.05**progress * _doubt(g) for g in gradients)
                steps = [
                    first * mean * (second * square + floor**2).rsqrt()
                    for mean, square, floor in zip(means, squares, floors, strict=True)
                ]
            moved = _added(moved, steps, training.learning_rate)
            weights = _added(self._start, moved, -1.0)
        return self._apart(moved, self._moves)


def mismatch_for(view: ReconstructionView) -> Mismatch:
    """Return the comparison that suits how the update was trained."""
    training, moves = view.training, view.moves[: view.network.layout.parameters]
    if view.may_be_adam and view.local_steps in (1, None) and adam.are_flat(moves):
        return SolvedMismatch(view)
    most = _MOST_THROUGH_ADAM if view.may_be_adam else view.count
    held = min(most, view.most_guesses, training.batch_size)
    is_one_batch = view.senders == 1 and view.count <= held
    if is_one_batch and not training.procedure and 1 < (view.local_steps or 0) <= _MOST_UNROLLED:
        return UnrolledMismatch(view)
    return SignMismatch(view) if view.options.get("signs") else Mismatch(view)


def _doubt(gradient: Tensor) -> Tensor:
    return _SOFTNESS * gradient.detach().abs().mean() + 1e-9


def _added(arrays: list[Tensor], others: list[Tensor], factor: float) -> list[Tensor]:
    return [torch.add(a, b, alpha=factor) for a, b in zip(arrays, others, strict=True)]

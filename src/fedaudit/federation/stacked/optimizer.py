"""SGD, Adam and AdamW for a stack, by the rules of `torch.optim`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedaudit.federation.training import LocalTraining

ADAM_BETAS = (0.9, 0.999)
ADAM_EPSILON = 1e-8


class Parameter:
    """One array of every client, with a row for each, and where its gradient goes.

    A gradient g is taken as `sink ← keep · sink + scale · g`, which a matrix product does in the
    same pass. Under plain SGD the sink is the array itself, so no gradient is ever stored.
    """

    def __init__(self, value: Tensor, training: LocalTraining) -> None:
        adam = training.optimizer != "sgd"
        self.value = value
        self.anchor = value.clone() if training.proximal_mu else None
        self.moments = [torch.zeros_like(value) for _ in range(2 * adam)]
        if adam or training.momentum or training.weight_decay or training.proximal_mu:
            self.sink = torch.zeros_like(value)
            self.keep, self.scale = 0.0 if adam else training.momentum, 1.0
        else:
            self.sink, self.keep, self.scale = value, 1.0, -training.learning_rate

    def narrow(self, clients: int) -> None:
        """Leave alone, from now on, all but the first clients."""
        in_place = self.sink is self.value
        self.value = self.value[:clients]
        self.sink = self.value if in_place else self.sink[:clients]
        self.anchor = None if self.anchor is None else self.anchor[:clients]
        self.moments = [moment[:clients] for moment in self.moments]

    def take(self, gradient: Tensor) -> None:
        if not self.keep:
            self.sink.copy_(gradient)
            return
        if self.keep != 1:
            self.sink.mul_(self.keep)
        self.sink.add_(gradient, alpha=self.scale)

    def take_product(self, left: Tensor, right: Tensor) -> None:
        """Take the gradient `left @ right`."""
        if left.dtype == self.sink.dtype:
            self.sink.baddbmm_(left, right, beta=self.keep, alpha=self.scale)
        else:
            self.take(left @ right)


class Optimizer:
    """Finishes a step, once every parameter has taken its gradient."""

    def __init__(self, parameters: Sequence[Parameter], training: LocalTraining) -> None:
        self._pending = [p for p in parameters if p.sink is not p.value]
        self._training = training
        self._steps = parameters[0].value.new_zeros(())

    def step(self) -> None:
        training = self._training
        for parameter in self._pending:
            if parameter.anchor is not None:
                parameter.sink.add_(parameter.value - parameter.anchor, alpha=training.proximal_mu)
        if training.optimizer != "sgd":
            self._adam()
            return
        for parameter in self._pending:
            if training.weight_decay:
                parameter.sink.add_(parameter.value, alpha=training.weight_decay)
            parameter.value.add_(parameter.sink, alpha=-training.learning_rate)

    def _adam(self) -> None:
        # The kernel behind Adam(fused=True), without bookkeeping that costs as much as a step.
        kernel = torch._fused_adamw_ if self._training.optimizer == "adamw" else torch._fused_adam_
        kernel(
            [p.value for p in self._pending],
            [p.sink for p in self._pending],
            [p.moments[0] for p in self._pending],
            [p.moments[1] for p in self._pending],
            [],
            [self._steps.add_(1)] * len(self._pending),
            lr=self._training.learning_rate,
            beta1=ADAM_BETAS[0],
            beta2=ADAM_BETAS[1],
            weight_decay=self._training.weight_decay,
            eps=ADAM_EPSILON,
            amsgrad=False,
            maximize=False,
        )

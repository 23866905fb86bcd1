"""`rapid-retrain` (Liu et al. 2022): retraining with steps preconditioned by the Fisher."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fedaudit.federation.network import Network
from fedaudit.federation.plain import add_proximal_gradient, batches, seeded_layers, trainable
from fedaudit.federation.round import Round
from fedaudit.federation.simulator import Simulator
from fedaudit.federation.stacked.schedule import Schedule, Step
from fedaudit.federation.stacked.stack import stacked_chain
from fedaudit.federation.stacked.trainer import CPU_STACK_BYTES, StackedTrainer
from fedaudit.federation.training import ClientFit, LocalTraining, Trainer
from fedaudit.support.seeding import derive_seed
from fedaudit.unlearning.fisher import squared_gradients
from fedaudit.unlearning.requests import Request
from fedaudit.unlearning.settings import MethodSettings
from fedaudit.unlearning.trained import Trained, Unlearned

MOMENTUM, FISHER_DECAY, EPSILON = 0.9, 0.999, 1e-8


def rapid_retrain(
    trained: Trained, request: Request, settings: MethodSettings, seed: int
) -> Unlearned:
    """Forget by training again on the remaining records, with preconditioned steps."""
    simulator = trained.simulator(request.remaining(trained.clients), seed)
    simulator.training = replace(
        simulator.training, optimizer="adam", learning_rate=settings.learning_rate
    )
    # Under DP-SGD only noised gradients may be read, and with their squares the step is Adam's.
    rounds = simulator if simulator.training.procedure else _preconditioned(simulator, seed)
    return Unlearned(trained.run, trained.run_of(rounds))


def _preconditioned(simulator: Simulator, seed: int) -> Iterator[Round]:
    for number in range(1, simulator.settings.rounds + 1):
        clients = simulator.sampled(number)
        fits = [
            replace(simulator.fit_of(number, client), seed=derive_seed(seed, number, client))
            for client in clients
        ]
        trained = PreconditionedTrainer().train(simulator.network, simulator.training, fits)
        sent = simulator.training.as_sent(simulator.network.layout, fits, trained)
        yield simulator.aggregate(number, clients, sent)


class PreconditionedTrainer(Trainer):
    """Divides each step by the root of a running Fisher. Every client needs records."""

    def __call__(self, network: Network, training: LocalTraining, fit: ClientFit) -> Tensor:
        module, task = network.load(fit.start), training.task_of(network, fit.records)
        parameters = trainable(module)
        arrays = [_Array(parameter.detach()) for parameter in parameters]
        anchors = [array.value.clone() for array in arrays] if training.proximal_mu else []
        with seeded_layers(fit.seed, network.device):
            for number, (inputs, targets) in enumerate(batches(network, training, fit), 1):
                weights = task.record_weights(targets)
                scales = weights / weights.mean()
                squares = squared_gradients(network, module.eval(), inputs, targets, scales)
                module.train()
                outputs = network.forward(network.arranged(inputs))
                torch.autograd.backward(task.loss(outputs, targets))
                if anchors:
                    add_proximal_gradient(parameters, anchors, training.proximal_mu)
                for value, array, square in zip(parameters, arrays, squares.values(), strict=True):
                    if value.grad is not None:
                        gradient = value.grad.add_(array.value, alpha=training.weight_decay)
                        # A mean of squares is at least the mean's square. Dropout, BatchNorm or a
                        # penalty can break that, and a Fisher near 0 would then blow the step up.
                        array.take(gradient, (square / len(targets)).maximum(gradient.square()))
                        array.step(number, training.learning_rate)
                module.zero_grad()
        return network.read()

    def train(self, network: Network, training: LocalTraining, fits: Sequence[ClientFit]) -> Tensor:
        settings = network.factory.settings
        extras = settings.dropout, training.weight_decay, training.proximal_mu
        if settings.kind != "mlp" or any(extras) or not StackedTrainer.accepts(network, training):
            return super().train(network, training, fits)
        models = network.initial.new_empty((len(fits), network.layout.size))
        order = sorted(range(len(fits)), key=lambda row: -len(fits[row].records))
        most = max(1, CPU_STACK_BYTES // (16 * network.layout.size))
        for start in range(0, len(order), most):
            rows = order[start : start + most]
            models[rows] = _train_stack(network, training, [fits[row] for row in rows])
        return models


class _Array:
    """An array with its running mean gradient and Fisher, which start afresh each round."""

    def __init__(self, value: Tensor) -> None:
        self.value = value
        self.mean, self.fisher = torch.zeros_like(value), torch.zeros_like(value)
        self._root = torch.empty_like(value)

    def narrow(self, clients: int) -> None:
        vars(self).update({name: array[:clients] for name, array in vars(self).items()})

    def take(self, gradient: Tensor, fisher: Tensor) -> None:
        self.mean.lerp_(gradient, 1 - MOMENTUM)
        self.fisher.lerp_(fisher, 1 - FISHER_DECAY)

    def step(self, number: int, rate: float) -> None:
        """Take a step, with both running means corrected for their start at zero, as in Adam."""
        warmed = math.sqrt(1 - FISHER_DECAY**number)
        torch.sqrt(self.fisher, out=self._root).add_(EPSILON * warmed)
        self.value.addcdiv_(self.mean, self._root, value=-rate * warmed / (1 - MOMENTUM**number))


def _train_stack(network: Network, training: LocalTraining, fits: Sequence[ClientFit]) -> Tensor:
    """Train clients of the built-in mlp at once, the largest first, by preconditioned steps."""
    models = torch.stack([fit.start for fit in fits])
    views = network.layout.views(models)
    values = {
        name: view.clone(memory_format=torch.contiguous_format) for name, view in views.items()
    }
    arrays = {name: _Array(value) for name, value in values.items()}
    names = stacked_chain(network).dense
    layers = [(arrays[f"{name}.weight"], arrays[f"{name}.bias"]) for name in names]
    for number, step in enumerate(Schedule(network, training, fits), 1):
        if len(step.sizes) < len(layers[0][0].value):
            for array in arrays.values():
                array.narrow(len(step.sizes))
        _take_gradients(layers, _normalised(network, step.inputs), step)
        for array in arrays.values():
            array.step(number, training.learning_rate)
    for name, view in views.items():
        view.copy_(values[name])
    return models


def _normalised(network: Network, inputs: Tensor) -> Tensor:
    if (by := network.factory.normalization) is None:
        return inputs
    mean, std = (inputs.new_tensor(values).view(-1, *[1] * (inputs.ndim - 3)) for _, values in by)
    return (inputs - mean).div_(std)


def _take_gradients(layers: Sequence[tuple[_Array, _Array]], inputs: Tensor, step: Step) -> None:
    signals = [inputs.flatten(2).mT]
    for depth, (weight, bias) in enumerate(layers, 1):
        outputs = torch.bmm(weight.value, signals[-1]).add_(bias.value[:, :, None])
        signals.append(outputs.relu_() if depth < len(layers) else outputs)
    error = signals.pop().softmax(1)
    error.scatter_add_(1, step.labels, error.new_full(step.labels.shape, -1)).mul_(step.shares)
    sizes = error.new_tensor(step.sizes).view(-1, 1, 1)
    for weight, bias in reversed(layers):
        inputs, squares = signals.pop(), error.square().mul_(sizes)
        weight.mean.baddbmm_(error, inputs.mT, beta=MOMENTUM, alpha=1 - MOMENTUM)
        weight.fisher.baddbmm_(
            squares, inputs.mT.square(), beta=FISHER_DECAY, alpha=1 - FISHER_DECAY
        )
        bias.take(error.sum(2), squares.sum(2))
        if signals:
            error = torch.bmm(weight.value.mT, error).mul_(inputs.sign())

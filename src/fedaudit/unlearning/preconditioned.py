"""Local training with steps divided by the root of a running Fisher: one client, or a stack."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fedaudit.federation.network import Network
from fedaudit.federation.plain import add_proximal_gradient, batches, seeded_layers, trainable
from fedaudit.federation.stacked.schedule import Schedule, Step
from fedaudit.federation.stacked.stack import layer_names
from fedaudit.federation.stacked.train import CPU_STACK_BYTES, can_stack
from fedaudit.federation.training import ClientTask, LocalTraining
from fedaudit.unlearning.fisher import squared_gradients

MOMENTUM, FISHER_DECAY, EPSILON = 0.9, 0.999, 1e-8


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
        """Both running means are corrected for their start at zero, as in Adam."""
        warmed = math.sqrt(1 - FISHER_DECAY**number)
        torch.sqrt(self.fisher, out=self._root).add_(EPSILON * warmed)
        self.value.addcdiv_(self.mean, self._root, value=-rate * warmed / (1 - MOMENTUM**number))


def train_preconditioned(
    network: Network, training: LocalTraining, tasks: Sequence[ClientTask]
) -> Tensor:
    """The clients' models after training, a row for each task. Every task has records."""
    models = network.initial.new_empty((len(tasks), network.layout.size))
    if not _can_stack(network, training):
        for model, task in zip(models, tasks, strict=True):
            model.copy_(train_one(network, training, task))
        return models
    order = sorted(range(len(tasks)), key=lambda row: -len(tasks[row].records))
    most = max(1, CPU_STACK_BYTES // (16 * network.layout.size))
    for start in range(0, len(order), most):
        rows = order[start : start + most]
        models[rows] = _train_stack(network, training, [tasks[row] for row in rows])
    return models


def train_one(network: Network, training: LocalTraining, task: ClientTask) -> Tensor:
    module = network.load(task.start)
    parameters = trainable(module)
    arrays = [_Array(parameter.detach()) for parameter in parameters]
    anchors = [array.value.clone() for array in arrays] if training.proximal_mu else []
    by_class = training.loss_weights(task.records, network)
    with seeded_layers(task.seed, network.device):
        for number, (inputs, labels) in enumerate(batches(network, training, task), 1):
            scales = None if by_class is None else by_class[labels] / by_class[labels].mean()
            squares = squared_gradients(network, module.eval(), inputs, labels, scales)
            loss = functional.cross_entropy(module.train()(inputs), labels, by_class)
            torch.autograd.backward(loss)
            if anchors:
                add_proximal_gradient(parameters, anchors, training.proximal_mu)
            for parameter, array, square in zip(parameters, arrays, squares.values(), strict=True):
                if parameter.grad is not None:
                    gradient = parameter.grad.add_(array.value, alpha=training.weight_decay)
                    # A mean of squares is at least the mean's square. Dropout, BatchNorm or a
                    # penalty can break that, and a Fisher near zero would then blow the step up.
                    array.take(gradient, (square / len(labels)).maximum(gradient.square()))
                    array.step(number, training.learning_rate)
            module.zero_grad()
    return network.read()


def _can_stack(network: Network, training: LocalTraining) -> bool:
    settings = network.factory.settings
    extras = settings.dropout, training.weight_decay, training.proximal_mu
    return settings.kind == "mlp" and not any(extras) and can_stack(network, training)


def _train_stack(network: Network, training: LocalTraining, tasks: Sequence[ClientTask]) -> Tensor:
    """The steps of `train_one`, for clients of the built-in mlp, the largest first."""
    models = torch.stack([task.start for task in tasks])
    views = network.layout.views(models)
    values = {
        name: view.clone(memory_format=torch.contiguous_format) for name, view in views.items()
    }
    arrays = {name: _Array(value) for name, value in values.items()}
    names = [*layer_names(network, "dense"), "output"]
    layers = [(arrays[f"{name}.weight"], arrays[f"{name}.bias"]) for name in names]
    for number, step in enumerate(Schedule(network, training, tasks), 1):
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

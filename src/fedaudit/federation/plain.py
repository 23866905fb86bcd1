"""Local training of one client by the ordinary PyTorch loop, which suits any module."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedaudit.federation.augment import augmented
from fedaudit.federation.network import Network
from fedaudit.federation.training import ClientTask, LocalTraining
from fedaudit.support.seeding import derive_seed, stream


def train_plain(network: Network, training: LocalTraining, task: ClientTask) -> Tensor:
    module = network.load(task.start).train()
    parameters = trainable(module)
    anchors = [p.detach().clone() for p in parameters] if training.proximal_mu else []
    optimizer = make_optimizer(parameters, training)
    loss_weights = training.loss_weights(task.records, network)
    with seeded_layers(task.seed, network.device):
        for inputs, labels in batches(network, training, task):
            optimizer.zero_grad()
            with _precision(network, training):
                loss = functional.cross_entropy(module(inputs).float(), labels, loss_weights)
            torch.autograd.backward(loss)
            if anchors:
                add_proximal_gradient(parameters, anchors, training.proximal_mu)
            optimizer.step()
    optimizer.zero_grad()
    return network.read()


def batches(
    network: Network, training: LocalTraining, task: ClientTask
) -> Iterator[tuple[Tensor, Tensor]]:
    rng = stream(task.seed, "augment")
    for order in task.epoch_orders(training.epochs):
        for start in range(0, len(order), training.batch_size):
            positions = order[start : start + training.batch_size]
            inputs, labels = task.records.tensors(positions, network.device)
            yield augmented(inputs, training.augment, rng), labels


def trainable(module: nn.Module) -> list[nn.Parameter]:
    """The parameters in the order of the layout."""
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def make_optimizer(
    parameters: Sequence[nn.Parameter], training: LocalTraining
) -> torch.optim.Optimizer:
    rate, decay = training.learning_rate, training.weight_decay
    if training.optimizer == "adam":
        return torch.optim.Adam(parameters, rate, weight_decay=decay, fused=True)
    return torch.optim.SGD(parameters, rate, momentum=training.momentum, weight_decay=decay)


def add_proximal_gradient(
    parameters: Sequence[nn.Parameter], anchors: Sequence[Tensor], mu: float
) -> None:
    """Add the gradient of FedProx's (μ/2)‖w − x‖²."""
    for parameter, anchor in zip(parameters, anchors, strict=True):
        if parameter.grad is not None:
            parameter.grad.add_(parameter.detach() - anchor, alpha=mu)


@contextmanager
def seeded_layers(seed: int, device: torch.device) -> Iterator[None]:
    """Dropout draws from PyTorch's global generator, so seed it, and put it back afterwards."""
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        layers_seed = derive_seed(seed, "layers")
        torch.default_generator.manual_seed(layers_seed)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(layers_seed)
        yield


def _precision(network: Network, training: LocalTraining) -> torch.autocast:
    enabled = training.precision == "bfloat16"
    return torch.autocast(network.device.type, torch.bfloat16, enabled=enabled)

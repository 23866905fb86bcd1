"""The plain trainer: the ordinary PyTorch loop, which suits any module and any task."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedaudit.federation.frozen import FrozenOutputs
from fedaudit.federation.network import Network
from fedaudit.federation.settings import Augmentation
from fedaudit.federation.training import ClientFit, LocalTraining, Trainer
from fedaudit.support.arrays import Ints
from fedaudit.support.seeding import derive_seed, stream
from fedaudit.tasks.task import Inputs

MAX_SHIFT = 1 / 8
MAX_DEGREES = 15


class PlainTrainer(Trainer):
    def __call__(self, network: Network, training: LocalTraining, fit: ClientFit) -> Tensor:
        parameters = trainable(network.load(fit.start).train())
        anchors = [p.detach().clone() for p in parameters] if training.proximal_mu else []
        optimizer = make_optimizer(parameters, training)
        task, narrow = training.task_of(network, fit.records), training.precision == "bfloat16"
        with seeded_layers(fit.seed, network.device):
            for inputs, targets in _prepared_batches(network, training, fit):
                optimizer.zero_grad()
                with torch.autocast(network.device.type, torch.bfloat16, enabled=narrow):
                    loss = task.loss(network.forward(inputs), targets)
                torch.autograd.backward(loss)
                if anchors:
                    add_proximal_gradient(parameters, anchors, training.proximal_mu)
                optimizer.step()
        optimizer.zero_grad()
        return network.read()


def _prepared_batches(
    network: Network, training: LocalTraining, fit: ClientFit
) -> Iterator[tuple[Inputs | FrozenOutputs, Tensor]]:
    if training.augment or training.precision != "float32":
        yield from ((network.arranged(x), y) for x, y in batches(network, training, fit))
        return
    for positions in _shuffled(training, fit):
        targets = network.task.targets(fit.records.targets(positions), network.device)
        yield network.prepared(fit.records, positions), targets


def _shuffled(training: LocalTraining, fit: ClientFit) -> Iterator[Ints]:
    starts, orders = (
        range(0, len(fit.records), training.batch_size),
        fit.epoch_orders(training.epochs),
    )
    return (order[at : at + training.batch_size] for order in orders for at in starts)


def batches(
    network: Network, training: LocalTraining, fit: ClientFit, chosen: Iterable[Ints] | None = None
) -> Iterator[tuple[Inputs, Tensor]]:
    """Yield augmented inputs and their targets, for shuffled epochs or the `chosen` positions."""
    rng = stream(fit.seed, "augment")
    for positions in _shuffled(training, fit) if chosen is None else chosen:
        inputs, targets = network.batch(fit.records, positions)
        yield augmented_batch(inputs, targets, training.augment, network.task.reads == "mask", rng)


def augmented_batch(
    inputs: Inputs,
    targets: Tensor,
    kinds: Collection[Augmentation],
    has_masks: bool,
    rng: np.random.Generator,
) -> tuple[Inputs, Tensor]:
    """Return the batch with its first input augmented, and any masks moved along with it."""
    images, *others = inputs if isinstance(inputs, tuple) else [inputs]
    if has_masks:
        images, targets = augmented_with_masks(images, targets, kinds, rng)
    else:
        images = augmented(images, kinds, rng)
    return (images, *others) if others else images, targets


def augmented(images: Tensor, kinds: Collection[Augmentation], rng: np.random.Generator) -> Tensor:
    """Mirror, shift by whole pixels and turn each image on its own, with black edges."""
    if not kinds or not len(images):
        return images
    return functional.grid_sample(images, _random_grid(images, kinds, rng), align_corners=False)


def augmented_with_masks(
    images: Tensor, masks: Tensor, kinds: Collection[Augmentation], rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Augment the images as `augmented` does, and move each mask along with its image."""
    if not kinds or not len(images):
        return images, masks
    grid = _random_grid(images, kinds, rng)
    moved = functional.grid_sample(masks[:, None].float(), grid, "nearest", align_corners=False)
    return functional.grid_sample(images, grid, align_corners=False), moved[:, 0].long()


def _random_grid(
    images: Tensor, kinds: Collection[Augmentation], rng: np.random.Generator
) -> Tensor:
    count, _, height, width = images.shape
    mirror = rng.choice([-1.0, 1.0], count) if "flip" in kinds else np.ones(count)
    angle = np.radians(rng.uniform(-1, 1, count) * MAX_DEGREES * ("rotate" in kinds))
    size = np.array([width, height])
    reach = np.maximum(1, (size * MAX_SHIFT).astype(int)) * ("crop" in kinds)
    shift = 2 * rng.integers(-reach, reach + 1, (count, 2)) / size
    cos, sin = np.cos(angle), np.sin(angle)
    # The grid runs from -1 to 1 along both sides, so a turn has to allow for their lengths.
    rows = [
        [mirror * cos, -sin * height / width, shift[:, 0]],
        [mirror * sin * width / height, cos, shift[:, 1]],
    ]
    affine = torch.from_numpy(np.array(rows).transpose(2, 0, 1)).to(images)
    return functional.affine_grid(affine, list(images.shape), align_corners=False)


def trainable(module: nn.Module) -> list[nn.Parameter]:
    """Return the parameters in the order of the layout."""
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def make_optimizer(
    parameters: Sequence[nn.Parameter], training: LocalTraining
) -> torch.optim.Optimizer:
    rate, decay = training.learning_rate, training.weight_decay
    optimizer: torch.optim.Optimizer
    if training.optimizer == "sgd":
        optimizer = torch.optim.SGD(parameters, rate, training.momentum, weight_decay=decay)
    else:
        kind = torch.optim.AdamW if training.optimizer == "adamw" else torch.optim.Adam
        optimizer = kind(parameters, rate, weight_decay=decay, fused=True)
    if most := training.max_grad_norm:

        def clip(*_: object) -> None:
            nn.utils.clip_grad_norm_(parameters, most)

        optimizer.register_step_pre_hook(clip)
    return optimizer


def add_proximal_gradient(
    parameters: Sequence[nn.Parameter], anchors: Sequence[Tensor], mu: float
) -> None:
    """Add the gradient of FedProx's (μ/2)‖w − x‖²."""
    for parameter, anchor in zip(parameters, anchors, strict=True):
        if parameter.grad is not None:
            parameter.grad.add_(parameter.detach() - anchor, alpha=mu)


@contextmanager
def seeded_layers(seed: int, device: torch.device) -> Iterator[None]:
    """Seed PyTorch's global generator, from which dropout draws, and put it back afterwards."""
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        layers_seed = derive_seed(seed, "layers")
        torch.default_generator.manual_seed(layers_seed)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(layers_seed)
        yield

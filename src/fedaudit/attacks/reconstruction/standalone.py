"""`fedaudit.invert_update`: the attacks on one update of a plain PyTorch model."""

import copy
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from pydantic import ValidationError
from torch import Tensor, nn

from fedaudit.attacks.attack import fitting
from fedaudit.attacks.reconstruction.dense_readout import DenseReadout
from fedaudit.attacks.reconstruction.gradient_matching import GradientMatching
from fedaudit.attacks.reconstruction.view import ReconstructionAttack, ReconstructionView
from fedaudit.federation.network import Network
from fedaudit.federation.records import Records
from fedaudit.federation.settings import FederationSettings
from fedaudit.federation.simulator import train_clients
from fedaudit.federation.training import ClientFit, LocalTraining
from fedaudit.models.factory import ModelFactory
from fedaudit.models.settings import ModelSettings
from fedaudit.support.errors import InputError
from fedaudit.support.seeding import stream

_FEWEST_EXAMPLES = 8
_MOST_GUESSES, _MOST_REHEARSED = 64, 16


def invert_update(
    model: nn.Module,
    trained: nn.Module | Mapping[str, Tensor],
    examples: Tensor,
    count: int = 1,
    *,
    steps: int = 400,
    seed: int = 0,
    **training: object,
) -> dict[str, Tensor]:
    """Guess the records that a classifier was trained on, from its weights before and after.

    Poor guesses show only that these attacks failed. Neither model is changed.

    Args:
        model: The classifier as the client received it. It is trained by cross-entropy.
        trained: The model, or the state dict, that the client sent back.
        examples: Eight or more other inputs of the same kind, as one batch. The attacks take the
            records' shape and range from them, and tune themselves on them.
        count: The number of records that the client trained on.
        steps: The steps of each optimisation.
        seed: Decides where the optimisations start.
        **training: How the client trained, by the keys of `[federation]`, such as
            `optimizer="sgd"`, `learning_rate=0.1` and `local_epochs=2`. The defaults are the same.

    Returns:
        A batch of guesses for each attack that suits the model. `gradient-matching` gives `count`
        of them, up to 64, and `dense-readout` up to one for each unit of the first dense layer.

    Raises:
        InputError: The models, the examples or the settings do not fit together.
    """
    inputs = torch.as_tensor(examples).detach().cpu()
    if inputs.ndim < 2 or len(inputs) < _FEWEST_EXAMPLES or not inputs.is_floating_point():
        cause = f"it is not a batch of {_FEWEST_EXAMPLES} or more inputs of floats"
        raise InputError.at("examples", cause, "Stack inputs as the model takes them")
    for name, number in (("count", count), ("steps", steps)):
        if number < 1:
            raise InputError.at(name, f"it is {number}", "Give 1 or more")
    network, own = _network_and_records(model, inputs.float())
    after, local = _weights(network, trained), _training(training)

    def guesses(attack: ReconstructionAttack) -> Tensor:
        def run(end: Tensor, size: int, known: Records, options: Mapping[str, float]) -> Tensor:
            given = local, known, stream(seed, "attacker"), steps, _MOST_GUESSES
            view = ReconstructionView(network, network.initial, end, size, *given, options=options)
            return torch.tensor(attack.observe(view)["guesses"])

        size = min(count, _MOST_REHEARSED, len(own) // 2)
        fit = ClientFit(0, network.initial, own.take(slice(size)), seed)
        rehearsed = train_clients(network, local, [fit])[0]

        def error(options: Mapping[str, float]) -> float:
            found = run(rehearsed, size, own.take(slice(size, None)), options)
            distances = torch.cdist(inputs[:size].float().flatten(1), found.flatten(1))
            return float(distances.amin(dim=1).mean()) if len(found) else np.inf

        choices = attack.choices(network.factory, local)
        return run(after, count, own, min(choices, key=error) if choices[1:] else choices[0])

    attacks = fitting([GradientMatching(), DenseReadout()], network.factory)
    with torch.enable_grad():
        return {attack.name: guesses(attack) for attack in attacks}


def _network_and_records(model: nn.Module, inputs: Tensor) -> tuple[Network, Records]:
    """Return a copy of the model, and the examples with its own answers as their labels."""
    copied = copy.deepcopy(model).cpu().float().eval()
    try:
        with torch.no_grad():
            outputs = copied(inputs)
        labels, classes = outputs.argmax(dim=1).numpy(), max(2, outputs.shape[1])
    except (RuntimeError, AttributeError, IndexError) as error:
        cause = f"it gives no batch of logits for the examples: {error}"
        raise InputError.at("model", cause, "Give examples as the model takes them") from None
    settings = ModelSettings.model_validate({"name": copied.train()})
    factory = ModelFactory.create(settings, Path(), tuple(inputs.shape[1:]), classes)
    device = str(next(model.parameters()).device)
    # An untrained model may give one answer to all, and the label counts need every class.
    labels = labels if len(set(labels)) == classes else np.arange(len(inputs)) % classes
    return Network(factory, 0, device), Records(inputs.numpy(), np.arange(len(inputs)), labels)


def _weights(network: Network, trained: nn.Module | Mapping[str, Tensor]) -> Tensor:
    state = trained.state_dict() if isinstance(trained, nn.Module) else trained
    for slot in network.layout.slots:
        if slot.name not in state or tuple(state[slot.name].shape) != slot.shape:
            cause = f"it has no array '{slot.name}' of shape {slot.shape}"
            raise InputError.at("trained", cause, "Give the same model after training")
    weights = network.layout.pack({k: torch.as_tensor(v) for k, v in state.items()})
    if torch.equal(weights := weights.to(network.device), network.initial):
        cause = "its weights are those of `model`"
        raise InputError.at("trained", cause, "Train a copy, made with copy.deepcopy")
    return weights


def _training(keys: Mapping[str, object]) -> LocalTraining:
    try:
        return LocalTraining.of(FederationSettings.model_validate(keys))
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "training"
        raise InputError.at(place, first["msg"], "Use the keys of [federation]") from None

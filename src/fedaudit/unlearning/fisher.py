"""The diagonal empirical Fisher: the mean of the squared gradients of single records."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fedaudit.federation.network import Network
from fedaudit.federation.records import Records
from fedaudit.models.settings import BUILT_IN
from fedaudit.privacy.gradients.layer_rules import Rule, rule_of
from fedaudit.tasks.task import Inputs

MOST_VALUES = 2**22
"""Single records' gradients are formed for about this many values at a time."""

Parameters = Mapping[str, Tensor]


def fisher_of(network: Network, weights: Tensor, records: Records) -> dict[str, Tensor]:
    """Return each trainable parameter's mean squared gradient over the records."""
    module = network.load(weights)
    total: dict[str, Tensor] = {}
    for chunk in network.chunks(len(records)):
        squares = squared_gradients(network, module, *network.batch(records, chunk))
        total = {name: total.get(name, 0) + value / len(records) for name, value in squares.items()}
    return total


def squared_gradients(
    network: Network,
    module: nn.Module,
    inputs: Inputs,
    targets: Tensor,
    scales: Tensor | None = None,
) -> dict[str, Tensor]:
    """Sum (scale × gradient)² over the records, for each trainable parameter.

    The module has to be in eval mode: BatchNorm in training leaves no record a loss of its own.
    """
    parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
    scales = torch.ones(len(targets), device=network.device) if scales is None else scales
    # A user's model may share a layer, or give it several rows for one record.
    built_in = network.factory.settings.kind in BUILT_IN
    squares = _of_usual_layers(network, module, inputs, targets, scales) if built_in else {}
    if others := {name: p for name, p in parameters.items() if name not in squares}:
        squares |= _of_any_layers(network, module, others, inputs, targets, scales)
    return {name: squares[name] for name in parameters}


def _of_usual_layers(
    network: Network, module: nn.Module, inputs: Inputs, targets: Tensor, scales: Tensor
) -> dict[str, Tensor]:
    """Sum the squares in one pass, from each layer's inputs and the gradient of its outputs."""
    with _calls(module) as calls:
        outputs = network.forward(network.arranged(inputs))
        loss = network.task.record_losses(outputs, targets) @ scales
    if not calls:
        return {}
    errors = torch.autograd.grad(loss, [call.outputs for call in calls])
    squares = {}
    for call, error in zip(calls, errors, strict=True):
        weight, bias = call.rule(call.layer, call.inputs[:, None], error[:, None])
        squares[f"{call.name}.weight"] = weight.summed_squares()
        squares[f"{call.name}.bias"] = bias.square().sum(0)
    return squares


class _Call(NamedTuple):
    name: str
    rule: Rule
    layer: nn.Module
    inputs: Tensor
    outputs: Tensor


@contextmanager
def _calls(module: nn.Module) -> Iterator[list[_Call]]:
    """Collect the calls of the layers whose gradients follow a rule."""
    calls: list[_Call] = []

    def note(name: str, rule: Rule, layer: nn.Module, given: Sequence[Tensor], out: Tensor) -> None:
        if out.requires_grad:
            calls.append(_Call(name, rule, layer, given[0].detach(), out))

    with ExitStack() as hooks:
        for name, layer in module.named_modules():
            if rule := rule_of(layer):
                hooks.enter_context(layer.register_forward_hook(partial(note, name, rule)))
        yield calls


def _of_any_layers(
    network: Network,
    module: nn.Module,
    parameters: Parameters,
    inputs: Inputs,
    targets: Tensor,
    scales: Tensor,
) -> dict[str, Tensor]:
    def loss(values: Parameters, target: Tensor, scale: Tensor, *record: Tensor) -> Tensor:
        call = partial(torch.func.functional_call, module, dict(values))
        outputs = network.factory.forward(lambda *x: call(x), tuple(x[None] for x in record))
        return scale * network.task.record_losses(outputs, target[None])[0]

    values = {name: parameter.detach() for name, parameter in parameters.items()}
    squares = {name: torch.zeros_like(value) for name, value in values.items()}
    size = max(1, MOST_VALUES // sum(value.numel() for value in values.values()))
    columns = (targets, scales, *(inputs if isinstance(inputs, tuple) else [inputs]))
    axes = (None, *[0] * len(columns))
    for batch in zip(*(torch.split(each, size) for each in columns), strict=True):
        try:
            with torch.no_grad():
                gradients = torch.vmap(torch.func.grad(loss), axes)(values, *batch)
        except RuntimeError:  # vmap cannot follow a branch on the data, or a recurrent layer.
            singles = [
                torch.autograd.grad(
                    loss(parameters, *record), list(parameters.values()), materialize_grads=True
                )
                for record in zip(*batch, strict=True)
            ]
            gradients = dict(zip(values, map(torch.stack, zip(*singles, strict=True)), strict=True))
        for name, gradient in gradients.items():
            squares[name] += gradient.square().sum(0)
    return squares

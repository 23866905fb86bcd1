"""Whether DP-SGD can train a model: each record must have a gradient of its own, and no more."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from opacus.validators import ModuleValidator
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedaudit.data.naming import listing
from fedaudit.defenses.dp.private_training import backward, per_record_gradients
from fedaudit.federation.plain import seeded_layers, trainable
from fedaudit.models.factory import ModelFactory
from fedaudit.models.settings import BUILT_IN
from fedaudit.support.errors import Fault

_RECORDS = 3
_TOLERANCE = 1e-3
_REPLACEMENTS: dict[type[nn.Module], str] = {
    nn.LSTM: "opacus.layers.DPLSTM",
    nn.GRU: "opacus.layers.DPGRU",
    nn.RNN: "opacus.layers.DPRNN",
    nn.MultiheadAttention: "opacus.layers.DPMultiheadAttention",
}


def model_faults(model: ModelFactory) -> list[Fault]:
    """Known layers by name; failing those, whatever a trial on random records shows."""
    module = model.build(0)
    if faults := list(_layer_faults(module, model.settings.kind in BUILT_IN)):
        return faults
    inputs = torch.rand(_RECORDS, *model.input_shape, generator=torch.Generator().manual_seed(0))
    try:
        return list(_forward_faults(module, inputs)) or list(
            _gradient_faults(model, module, inputs)
        )
    except Exception as error:  # The model may be anybody's code, and Opacus raises all kinds.
        said = str(error).split(". ")[0].strip()
        cause = f"Opacus cannot take the gradient of single records in this model: {said}"
        remedy = "Write `x = x + y` for `x += y`, use no in-place function, or use central-dp"
        return [Fault("", cause, remedy)]


def _layer_faults(module: nn.Module, built_in: bool) -> Iterator[Fault]:
    found: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name, layer in module.named_modules():
        if trouble := _trouble(layer, built_in):
            found[trouble].append(name or "the model")
    for (cause, remedy), names in found.items():
        yield Fault("", f"dp-sgd cannot train {listing(names)}: {cause}", remedy)


def _trouble(layer: nn.Module, built_in: bool) -> tuple[str, str] | None:
    if isinstance(layer, _BatchNorm):
        if not layer.training and layer.track_running_stats:
            return None
        own = "Use GroupNorm or LayerNorm in its place, or name it in model.freeze"
        remedy = 'Set model.norm = "group"' if built_in else own
        return "BatchNorm mixes the records of a batch, so clipping one bounds nothing", remedy
    if not any(parameter.requires_grad for parameter in layer.parameters(recurse=False)):
        return None
    if replacement := _REPLACEMENTS.get(type(layer)):
        cause = f"Opacus has no gradient for single records in {type(layer).__name__}"
        return cause, f"Use {replacement} in its place"
    validate = ModuleValidator.VALIDATORS.get(type(layer))
    if validate and (errors := validate(layer)):
        return str(errors[0]).split(". ")[0], "Build it with opacus's ModuleValidator.fix"
    return None


def _forward_faults(module: nn.Module, inputs: Tensor) -> Iterator[Fault]:
    def answers(batch: Tensor) -> Tensor:
        with torch.no_grad(), seeded_layers(0, batch.device):
            logits: Tensor = module(batch)
            return logits

    before = {name: buffer.clone() for name, buffer in module.named_buffers()}
    alone, beside_others = answers(inputs), answers(torch.cat([inputs[:1], 1 - inputs[1:] / 2]))
    if changed := [
        name
        for name, buffer in module.named_buffers()
        if name not in before or not torch.equal(buffer, before[name])
    ]:
        cause = f"training writes to {listing(changed)}, which the noise of dp-sgd does not cover"
        yield Fault("", cause, "Keep no running statistics in the model")
    elif not _agree(alone[0], beside_others[0]):
        cause = "the model's answer for one record depends on the others in its batch"
        yield Fault("", cause, "Compute nothing across a batch, or use central-dp")


def _gradient_faults(model: ModelFactory, module: nn.Module, inputs: Tensor) -> Iterator[Fault]:
    """The records' own gradients have to add up to the batch's."""
    targets = model.example(len(inputs))[1]
    with per_record_gradients(module), seeded_layers(0, inputs.device):
        backward(module, model.task, lambda: model.forward(module, inputs), targets)
        parameters = [parameter for parameter in trainable(module) if parameter.grad is not None]
        by_record = [vars(parameter)["grad_sample"] for parameter in parameters]
    if any(len(gradients) != len(inputs) for gradients in by_record):
        cause = "a layer's input does not have one row for each record, so Opacus clips wrongly"
        yield Fault("", cause, "Keep the records on the first axis throughout, or use central-dp")
    elif not all(
        _agree(gradients.sum(dim=0), parameter.grad)
        for parameter, gradients in zip(parameters, by_record, strict=True)
        if parameter.grad is not None
    ):
        cause = "Opacus misses a part of the gradient: a parameter is used outside its own layer"
        yield Fault("", cause, "Use each parameter only by calling its layer, or use central-dp")


def _agree(one: Tensor, other: Tensor) -> bool:
    return bool((one - other).norm() <= _TOLERANCE * (other.norm() + _TOLERANCE))

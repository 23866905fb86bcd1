"""Whether DP-SGD can train a model: each record must have a gradient of its own, and no more."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

from fedaudit.data.naming import listing
from fedaudit.defenses.dp import escapes
from fedaudit.defenses.dp.record_gradients import Batch, RecordwiseModel
from fedaudit.federation.plain import seeded_layers, trainable
from fedaudit.models.factory import ModelFactory
from fedaudit.models.settings import BUILT_IN
from fedaudit.support.errors import Fault, InputError

_RECORDS = 3
_SCALES = (0, -1, 2, 10, 100, 1e4, 1e9, math.nan)
"""Of the records beside the one that is watched. A NaN shows mixing of any strength."""
_WEIGHT_SCALE = 100
_TOLERANCE = 1e-3
_REPLACEMENTS: dict[type[nn.Module], str] = {
    nn.LSTM: "opacus.layers.DPLSTM",
    nn.GRU: "opacus.layers.DPGRU",
    nn.RNN: "opacus.layers.DPRNN",
    nn.MultiheadAttention: "opacus.layers.DPMultiheadAttention",
}

_known: WeakKeyDictionary[ModelFactory, list[Fault]] = WeakKeyDictionary()


def model_faults(model: ModelFactory) -> list[Fault]:
    """Known layers by name; failing those, whatever trials on made-up records show."""
    if model not in _known:
        _known[model] = [replace(fault, place="") for fault in _faults(model)]
    return list(_known[model])


def _faults(model: ModelFactory) -> list[Fault]:
    if not model.task.has_record_losses:
        cause = f"the loss of the task '{model.task.name}' belongs to a batch, and not to a record"
        return [Fault("", cause, "Define record_losses in the task, or use local-dp")]
    module = model.build(0)
    faults = list(_layer_faults(module, model.settings.kind in BUILT_IN))
    if faults or escapes.is_vouched_for(model):
        return faults
    try:
        with seeded_layers(0, torch.device("cpu")):
            try_model(RecordwiseModel.of(model, module, model.task))
    except InputError as error:
        return list(error.faults)
    except Exception as error:  # The model may be anybody's code, and Opacus raises all kinds.
        said = str(error).split(". ")[0].strip()
        cause = f"the gradients of single records cannot be taken in this model: {said}"
        remedy = "Write `x = x + y` for `x += y`, use no in-place function, or use local-dp"
        return [Fault("", cause, remedy)]
    return []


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
    if isinstance(layer, _InstanceNorm) and layer.training and layer.track_running_stats:
        return "no noise covers its running statistics", "Set track_running_stats=False"
    is_embedding = isinstance(layer, nn.Embedding | nn.EmbeddingBag)
    if is_embedding and layer.max_norm is not None:
        cause = "max_norm rewrites the rows that a batch looks up, outside the clipping and noise"
        return cause, "Remove max_norm, and normalise the embedding's outputs if you need to"
    if not any(parameter.requires_grad for parameter in layer.parameters(recurse=False)):
        return None
    if is_embedding and layer.scale_grad_by_freq:
        cause = "scale_grad_by_freq makes a record's gradient depend on the others in its batch"
        return cause, "Remove scale_grad_by_freq"
    if replacement := _REPLACEMENTS.get(type(layer)):
        cause = f"Opacus has no gradient for single records in {type(layer).__name__}"
        return cause, f"Use {replacement} in its place"
    return None


def try_model(model: RecordwiseModel) -> None:
    """Raises `InputError` if made-up records show a way round the clipping. Spoils the weights."""
    module, example = model.module, model.factory.example(_RECORDS)
    with escapes.refusing_writes(module):
        served = _served_answers(model, example)
    _try_neighbours(model, example)
    escapes.require_same_in_smaller_batch(model, partial(escapes.rows_of, example), _RECORDS)
    if not escapes.agree(_served_answers(model, example), served, slice(None)):
        raise InputError(escapes.REMEMBERS)
    # With two numbers of records, no axis can be mistaken for theirs by its length.
    _try_gradients(model, escapes.rows_of(example, slice(2)))
    varied = example
    with suppress(Exception):
        escapes.answers_of(model, candidate := _with_neighbours(example, 2))
        varied = candidate
    _try_gradients(model, varied)
    # A limit on the weights, or a branch, may begin to act only once they have grown.
    with torch.no_grad():
        for parameter in trainable(module):
            parameter.mul_(_WEIGHT_SCALE)
    _try_neighbours(model, example)


def _served_answers(model: RecordwiseModel, batch: Batch) -> Tensor:
    model.module.eval()
    answers = escapes.answers_of(model, batch)
    model.module.train()
    return answers


def _try_neighbours(model: RecordwiseModel, example: Batch) -> None:
    """The first record has to get the same answer beside records of any size."""
    with escapes.refusing_writes(model.module):
        expected = escapes.answers_of(model, example)
        found = []
        for scale in _SCALES:
            # A model may refuse such records, as an embedding does an id that is too large.
            with suppress(Exception):
                found.append(escapes.answers_of(model, _with_neighbours(example, scale)))
        again = escapes.answers_of(model, example)
    if not escapes.agree(again, expected, slice(None)):
        raise InputError(escapes.REMEMBERS)
    if not all(escapes.agree(answers, expected, slice(1)) for answers in found):
        raise InputError(escapes.MIXES)


def _with_neighbours(example: Batch, scale: float) -> Batch:
    """The first record as it is, and after it random inputs of this scale with other targets."""
    generator = torch.Generator().manual_seed(0)

    def varied(values: Tensor, size: float) -> Tensor:
        others = size * torch.rand(values[1:].shape, generator=generator)
        return torch.cat([values[:1], others.to(values.dtype)])

    inputs, targets = example
    targets = torch.cat([targets[:1], torch.ones_like(targets[1:])])
    if isinstance(inputs, Tensor):
        return varied(inputs, scale), targets
    # Whole numbers stay valid at the largest scales, so that the other inputs get through.
    parts = (varied(x, scale if x.is_floating_point() or scale < 1e4 else 2) for x in inputs)
    return tuple(parts), targets


def _try_gradients(model: RecordwiseModel, batch: Batch) -> None:
    """The records' own gradients have to be independent, and to add up to the batch's."""
    parameters = trainable(model.module)
    with escapes.same_random_numbers(batch[1].device):
        whole = torch.autograd.grad(model.forward(batch)[1].sum(), parameters, allow_unused=True)
    with model.tape.attached():
        gradients = escapes.checked_gradients(model, batch, thorough=True)
    ones = torch.ones(len(batch[1]))
    expected = {p: g.to_dense() for p, g in zip(parameters, whole, strict=True) if g is not None}
    # Some gradients, such as that of a bias before a norm, are nothing but rounding.
    floor = _TOLERANCE * max((float(gradient.norm()) for gradient in expected.values()), default=0)
    for parameter, gradient in expected.items():
        summed = gradients[parameter].weighted_sum(ones) if parameter in gradients else 0
        if (summed - gradient).norm() > _TOLERANCE * (gradient.norm() + floor):
            raise InputError.at(
                "",
                "dp-sgd would miss a part of the gradient: a parameter is used outside its own "
                "layer",
                "Use each parameter only by calling its layer, or use local-dp",
            )

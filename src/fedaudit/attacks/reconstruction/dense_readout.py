"""Reading records from the update of the first dense layer.

A row of that update, over its bias's update, is a weighted mean of the inputs that fired the unit.
Where only one did, it is that input (Phong et al. 2018). Behind convolutions, the input is a
record's features, and a record with those features is then found by optimisation.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedaudit.attacks.attack import Signals
from fedaudit.attacks.layer_inputs import Layer, layer_inputs, layers_of
from fedaudit.attacks.reconstruction import adam
from fedaudit.attacks.reconstruction.denoising import denoised
from fedaudit.attacks.reconstruction.guesses import (
    Guesses,
    as_in_training,
    at_unit_length,
    minimise,
)
from fedaudit.attacks.reconstruction.plain_sight import kept_records, linked_codes
from fedaudit.attacks.reconstruction.view import (
    Options,
    ReconstructionAttack,
    ReconstructionView,
    guessed,
)
from fedaudit.attacks.weight_uses import Watcher
from fedaudit.federation.training import LocalTraining
from fedaudit.models.factory import ModelFactory

_MOST_ROWS = 2048
_MOST_EXAMPLES = 512
_VARIATIONS = (0.001, 0.01)
_PARALLEL = 0.99
_STRAY = 0.05
"""The share of a row that may lie below every known input, if it is to pass for one record."""


class DenseReadout(ReconstructionAttack):
    name = "dense-readout"
    reads_released = True

    def why_unfit(self, model: ModelFactory) -> str | None:
        return None if first_dense(model) else "no trained dense layer gets a whole record"

    def choices(self, model: ModelFactory, training: LocalTraining) -> Sequence[Options]:
        return [{}] if _is_direct(model) else [{"variation": weight} for weight in _VARIATIONS]

    def cost(self, model: ModelFactory, steps: int, guesses: int) -> tuple[float, float]:
        return (0.0, 0.2) if _is_direct(model) else (1.0 * steps * guesses, 0.2 + steps * 5e-4)

    def observe(self, view: ReconstructionView) -> Signals:
        examples = own_layer_inputs(view)
        units = unit_updates(view, examples)
        found = records_in(view, denoised(units), examples)
        return guessed(torch.cat([found, _in_plain_sight(view)]))


def first_dense(model: ModelFactory) -> Layer | None:
    """Return the first trained dense layer that gets all of a record, or of its features."""
    if any(model.takes_ids[:1]):
        return None
    dense = [x for x in layers_of(model) if x.kind == "dense" and x.positions == 1]
    direct = [layer for layer in dense if _gets_records(layer, model)]
    # The output layer has no unit that stays silent, so each of its rows mixes all records.
    return next(iter(direct or (dense[:-1] if len(model.takes_ids) == 1 else [])), None)


def own_layer_inputs(view: ReconstructionView) -> Tensor:
    """Return what the first dense layer gets from each of the attacker's own records."""
    layer = first_dense(view.network.factory)
    assert layer
    if _gets_records(layer, view.network.factory):
        inputs = layer_inputs(view.network, view.before, view.population, [layer])
        return inputs[layer][:, 0].double()
    features, own = _Features(view, layer), view.own_inputs[0][:_MOST_EXAMPLES]
    with torch.no_grad():
        return torch.cat([features(own[part]) for part in view.network.chunks(len(own))]).double()


def unit_updates(view: ReconstructionView, examples: Tensor) -> Tensor:
    """Return a row for each unit, a multiple of its gradient, with that of its bias at the end."""
    layer = first_dense(view.network.factory)
    assert layer

    def by_unit(weights: Tensor) -> Tensor:
        arrays = view.network.layout.views(weights)
        rows = layer.matrix(arrays)
        biases = arrays[layer.bias] if layer.bias else rows.new_zeros(len(rows))
        return torch.cat([rows, biases[:, None]], dim=1)[:_MOST_ROWS].double()

    moves = by_unit(view.moves)
    if not view.may_be_adam:
        return moves
    training, steps, known = view.training, view.local_steps or 1, moves.new_zeros(0)
    if view.local_steps and view.senders == 1:
        decay = training.weight_decay if training.optimizer == "adamw" else 0.0
        known = adam.reaches(training.learning_rate, steps, decay)
    rounding = adam.rounding_of(by_unit(view.before), moves) * min(steps, 50) ** 0.5
    return adam.solved_rows(moves, rounding, known, examples)


def records_in(view: ReconstructionView, units: Tensor, examples: Tensor) -> Tensor:
    """Return the record that each row stands for, if only one record fired its unit."""
    layer = first_dense(view.network.factory)
    assert layer
    rows, biases = units[:, :-1], units[:, -1]
    if not biases.abs().max() > 1e-5 * rows.abs().max():
        # As before a BatchNorm. A record is then taken to be of the usual length.
        sizes = rows.norm(dim=1) / examples.norm(dim=1).mean()
        rows, biases = torch.cat([rows, rows]), torch.cat([sizes, -sizes])
    inputs = rows[biases != 0] / biases[biases != 0, None]
    if not _gets_records(layer, view.network.factory):
        return _with_features(view, layer, _likeliest(inputs, examples, view.most_guesses).float())
    # The model may normalise its inputs, which is undone here.
    own, varies = view.own_inputs[0].flatten(1).double(), examples.std(dim=0) > 0
    usual = own.std(dim=0)[varies].sum() / examples.std(dim=0)[varies].sum()
    scale = torch.where(varies, own.std(dim=0) / examples.std(dim=0), usual)
    records = (inputs - examples.mean(dim=0)) * scale + own.mean(dim=0)
    return view.within_range(records.float().view(-1, *view.own_inputs[0].shape[1:]))


def _in_plain_sight(view: ReconstructionView) -> Tensor:
    """Return the records that the layer's rows hold, and in a table those that its columns link."""
    layer, own = first_dense(view.network.factory), view.own_inputs[0]
    assert layer
    if not _gets_records(layer, view.network.factory):
        return own[:0]
    rows, moves = (layer.matrix(view.network.layout.views(x)) for x in (view.after, view.moves))
    found = kept_records(rows[:_MOST_ROWS], own)
    if own.ndim == 2:
        found = torch.cat([found, linked_codes(moves[:_MOST_ROWS], own)])
    return found.view(-1, *own.shape[1:])


def _is_direct(model: ModelFactory) -> bool:
    layer = first_dense(model)
    return layer is None or _gets_records(layer, model)


def _gets_records(layer: Layer, model: ModelFactory) -> bool:
    return layer.is_fixed and layer.inputs == torch.Size(model.input_shape).numel()


def _likeliest(inputs: Tensor, examples: Tensor, most: int) -> Tensor:
    """Return the distinct rows that look most like a single record's features."""
    stray = (examples.min() - inputs).clamp(min=0).norm(dim=1) / inputs.norm(dim=1)
    to_own = torch.cdist(inputs, examples).amin(dim=1)
    # A mean of many records is nearer to the mean of all than any single record is.
    spread = (inputs - examples.mean(dim=0)).norm(dim=1)
    usual = (examples - examples.mean(dim=0)).norm(dim=1)
    is_likely = (stray < _STRAY) & (spread > 0.7 * usual.min()) & (to_own < 3 * usual.max())
    ranked = inputs[is_likely][stray[is_likely].argsort(stable=True)]
    mean = at_unit_length(examples.mean(dim=0))
    directions = torch.nn.functional.normalize(ranked - (ranked @ mean)[:, None] * mean, dim=1)
    is_repeat = (directions @ directions.T > _PARALLEL).tril(-1).any(dim=1)
    return ranked[~is_repeat][:most]


class _Features:
    """The part of the model before a layer, as a differentiable function of records."""

    def __init__(self, view: ReconstructionView, layer: Layer) -> None:
        self._network, self._layer = view.network, layer
        self._watcher = Watcher(view.network, view.working_point, {layer.name: layer.calls[0] + 1})
        as_in_training(view.network, view.working_point)

    def __call__(self, records: Tensor) -> Tensor:
        self._watcher.uses.clear()
        self._watcher.run(self._network.arranged(records))
        return self._watcher.uses[self._layer.name][-1].given.reshape(len(records), -1)


def _with_features(view: ReconstructionView, layer: Layer, wanted: Tensor) -> Tensor:
    """Return records that give the layer these inputs."""
    if not len(wanted):
        return view.own_inputs[0][:0]
    features, guesses = _Features(view, layer), Guesses(view.own_inputs[0], len(wanted), view.rng)
    weight = view.options.get("variation", _VARIATIONS[0])

    def mismatch(_: float) -> Tensor:
        alike = torch.cosine_similarity(found := features(guesses.records()), wanted)
        lengths = (found.norm(dim=1) / wanted.norm(dim=1) - 1).square()
        return torch.add((1 - alike + 0.1 * lengths).mean(), weight * guesses.variation())

    minimise(mismatch, [guesses], max(1, view.steps // 2))
    return guesses.records().detach()

"""Whether the weights that belong to a record's rarest values have moved.

A weight for one category, word or code gets a gradient only from records that have that value.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from scipy import sparse
from scipy.stats import rankdata
from torch import Tensor

from fedaudit.attacks.attack import Evidence, Signals
from fedaudit.attacks.layer_inputs import Layer, layer_inputs, layers_of
from fedaudit.attacks.membership.update_reading import LayerReading
from fedaudit.attacks.views import RoundView
from fedaudit.federation.records import Records
from fedaudit.models.factory import ModelFactory
from fedaudit.support.arrays import Floats, Ints
from fedaudit.support.seeding import stream

_MOST_SHARING = 8
"""A value that more people have is trained on whatever one of them does."""
_MOST_UNITS = 64
_USUAL_SAMPLE, _USUAL_POSITIONS = 255, 16
_DECAY_KNOTS = 64
_ROUNDING = 1e-6
"""A move below this share of the weights' size may be the rounding of a mean."""
_CERTAIN = 8.0
"""The exposure of a record that is identified outright, in standard deviations."""


@dataclass(eq=False)
class _RareValues:
    columns: Ints
    held: sparse.csr_array
    """(candidates, columns): who has each."""
    sharing: Floats
    """How many people have each."""
    usual: Tensor | None
    """For a dense layer, what the other records have in each column."""
    moves: Floats
    """For each, the squares of its weights' unexplained moves, summed over the rounds."""
    floor: float = 0.0


class TouchedInputs(LayerReading):
    name = "touched-inputs"
    lacking = "the model has no trained weights that belong to one input alone"

    def layers(self, model: ModelFactory) -> Sequence[Layer]:
        return [layer for layer, _ in _with_sources(model)]

    def observe(self, view: RoundView) -> Signals:
        if (trained := self.trained(view)) is None:
            return {}
        if not view.state:
            for layer, source in _with_sources(view.network.factory):
                view.state[layer.name] = layer, _rare_values(view, layer, source)
        starts, ends = view.seen.arrays(view.seen.before), view.seen.arrays(trained)
        for layer, rare in view.state.values():
            if not len(rare.columns):
                continue
            start, end = (layer.matrix(a)[:_MOST_UNITS, rare.columns].cpu() for a in (starts, ends))
            bias = layer.bias if layer.is_fixed else None
            step = None if bias is None else (ends[bias] - starts[bias]).cpu()
            rest = _unexplained(start.double(), (end - start).double(), step, rare.usual)
            rare.moves += rest.square().mean(dim=0).nan_to_num().numpy()
            rare.floor += float((_ROUNDING * start.double()).square().mean())
        return {}

    def finish(self, view: RoundView) -> Signals:
        if not view.state:
            return {}
        evidence, alone = np.zeros((2, len(view.candidates)))
        for _, rare in view.state.values():
            sharing, has_moved = rare.sharing, rare.moves > rare.floor
            surprise, is_exact = np.zeros(len(sharing)), has_moved.any() and not has_moved.all()
            for count in np.unique(sharing):
                own = sharing == count
                ranks = (rankdata(rare.moves[own] * has_moved[own]) - 0.5) / own.sum()
                # A weight that stood still clears a record, whatever its other values show.
                exact = np.where(has_moved[own], 1 / count, -_CERTAIN) * is_exact
                surprise[own] = (ranks - 0.5) / count + exact
            evidence += rare.held @ surprise
            alone += rare.held @ (has_moved & (sharing == 1))
        return {"evidence": evidence, "alone": 1.0 * (alone > 0)}

    def score(self, evidence: Evidence) -> Floats:
        return evidence.targets["evidence"]

    def exposure(self, evidence: Evidence) -> Floats | None:
        """Rate each record's exposure, which is highest if a weight moves only when it is in."""
        if len(evidence.mask) < 2:
            return None
        is_telling = (np.nan_to_num(evidence.references["alone"]) == evidence.mask).all(axis=0)
        return np.where(is_telling & evidence.mask.any(axis=0), _CERTAIN, 0.0)


class PeerTouchedInputs(TouchedInputs):
    needs = "global-models"


def _with_sources(model: ModelFactory) -> list[tuple[Layer, Layer]]:
    """Return the layers to read, each with the layer whose inputs say who has which value.

    A norm or a scale keeps the columns apart, so it speaks for the dense layer behind it too.
    """
    layers = layers_of(model)
    pairs = [(layer, layer) for layer in layers if layer.is_fixed]
    for source in (x for x in layers if x.is_fixed and x.kind in ("scale", "norm")):
        behind = (x for x in layers[layers.index(source) :] if x.kind == "dense")
        if (layer := next(behind, None)) and not layer.is_fixed and layer.inputs == source.inputs:
            pairs.append((layer, source))
    return pairs


def _rare_values(view: RoundView, layer: Layer, source: Layer) -> _RareValues:
    def usual_of(own: Layer) -> Tensor | None:
        make = partial(_usual_inputs, view, own)
        return None if own.kind == "lookup" else view.once(("usual inputs", own), make)

    usual = usual_of(source)
    held = _values_held(view, view.candidates, source, usual)
    sharing = _people_with(held, view.candidates.groups)
    # Among a small client's candidates every value is rare, so all that the attacker knows count.
    known = view.once(("value counts", source), partial(_commonness, view, source, usual))
    columns = np.flatnonzero((sharing > 0) & (sharing <= _MOST_SHARING) & (known < 0.25))
    usual = None if not len(columns) or (own := usual_of(layer)) is None else own[columns]
    return _RareValues(columns, held[:, columns], sharing[columns], usual, np.zeros(len(columns)))


def _people_with(held: sparse.csr_array, groups: Ints | None) -> Floats:
    """Count the people who have each value. A group counts once, as do a record's copies."""
    owners = held @ stream(0, "copies").random(held.shape[1]) if groups is None else groups
    people = np.unique(owners, return_inverse=True)[1]
    owned = sparse.csr_array((np.ones(len(people)), (people, np.arange(len(people)))))
    return np.asarray((owned @ held > 0).sum(axis=0), dtype=np.float64)


def _sample(view: RoundView) -> Records:
    return view.acquaintances.take(slice(_USUAL_SAMPLE))


def _usual_inputs(view: RoundView, layer: Layer) -> Tensor:
    """Return the median of each input, which is not 0 if the inputs were normalised."""
    given = layer_inputs(view.network, view.seen.before, _sample(view), [layer], _thinned)[layer]
    return given.flatten(0, 1).median(dim=0).values.cpu()


def _thinned(_: Layer, given: Tensor) -> Tensor:
    return given[:, :: max(1, given.shape[1] // _USUAL_POSITIONS)].clone()


def _commonness(view: RoundView, layer: Layer, usual: Tensor | None) -> Floats:
    return np.asarray(_values_held(view, _sample(view), layer, usual).mean(axis=0))


def _values_held(
    view: RoundView, records: Records, layer: Layer, usual: Tensor | None
) -> sparse.csr_array:
    """Return, as (records, inputs), the ids that each record has, or its unusual columns."""

    def unusual(_: Layer, given: Tensor) -> Tensor:
        return given.cpu() if usual is None else (given.cpu() != usual).any(dim=1, keepdim=True)

    blocks = []
    for block in records.blocks():
        own = records.take(block)
        given = layer_inputs(view.network, view.seen.before, own, [layer], unusual)[layer]
        if usual is not None:
            blocks.append(sparse.csr_array(given[:, 0].numpy()))
            continue
        places = np.arange(len(own)).repeat(given.shape[1]), given.flatten().numpy()
        shape = len(own), layer.inputs
        blocks.append(sparse.csr_array((np.ones(given.numel(), np.bool_), places), shape))
    return sparse.vstack(blocks, format="csr", dtype=np.float64)


def _unexplained(start: Tensor, step: Tensor, bias: Tensor | None, usual: Tensor | None) -> Tensor:
    """Return a (units, columns) step, less what weight decay and the other records explain."""
    if usual is not None and usual.any():
        # A constant input gets the bias's gradient, scaled, whatever the optimiser makes of it.
        common = (step * usual.sign()).median(dim=1).values if bias is None else bias[: len(step)]
        common = common.double()[:, None]
        step = step - common * (usual != 0) * (common * step).sum(dim=0) / common.square().sum()
    if (step == 0).double().mean() > 0.02:
        return step
    # Decay is the same function of every weight, which the median follows.
    order = start.flatten().argsort()
    bins = order.tensor_split(max(1, min(_DECAY_KNOTS, len(order) // 32)))
    rates = (step / start).flatten().nan_to_num()
    knots = np.array([(start.flatten()[at].median(), rates[at].median()) for at in bins])
    return step - start * torch.from_numpy(np.interp(start.numpy(), *knots.T))

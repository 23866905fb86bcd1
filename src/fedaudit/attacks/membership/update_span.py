"""Whether a record's input to a dense layer lies in the span of that layer's updates.

Under SGD each row of the update is a weighted sum of the inputs that the layer saw. While there
are fewer records than inputs, only members lie in that span. Beyond that, and under Adam, members
still lie nearer to the directions in which the updates are large.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from fedaudit.attacks.attack import Evidence, Signals
from fedaudit.attacks.layer_inputs import Layer, layer_inputs, layers_of
from fedaudit.attacks.membership.update_reading import LayerReading
from fedaudit.attacks.views import RoundView
from fedaudit.federation.records import Records
from fedaudit.federation.view import PERIODS
from fedaudit.models.factory import ModelFactory
from fedaudit.support.arrays import Bools, Floats
from fedaudit.support.seeding import stream

_FEWEST_INPUTS = 8
_MOST_FIXED_LAYERS, _MOST_MOVING_LAYERS = 4, 2
_MOST_FIXED_INPUTS, _MOST_MOVING_INPUTS = 3072, 768
"""A span stays a span on a sample of its coordinates."""
_MOST_POSITIONS = 32
"""The most positions that are read of a layer whose inputs move."""
_KEPT_VALUES = 2**25
"""The most numbers that are kept of the updates, for all holders together."""
_WHITENING_RIDGE = 1e-3
_RIDGES = (1e-9, 0.1)
"""Shares of the mean eigenvalue: the first finds an exact span, and the second a blurred one."""
_FIGURES = 2 * len(_RIDGES)
"""For each ridge, the mean over a record's positions and the least: one token can clear it."""
_DECAY_ROWS = 127
_MOST_RECORDS_A_ROW = 16
"""With more, the few rows of a layer whose inputs move show nothing."""
_CLEAR = 4.0
"""Standard errors."""
_fixed_whiteners: WeakKeyDictionary[Records, dict[tuple[Layer, ...], dict[Layer, Tensor]]] = (
    WeakKeyDictionary()
)
"""Whiteners that depend on no weight, which all the observers of one federation share."""


@dataclass
class _Rows:
    """Some rounds' updates of one layer, and the weights that each started from."""

    updates: list[Tensor] = field(default_factory=list)
    starts: list[Tensor] = field(default_factory=list)


class UpdateSpan(LayerReading):
    name = "update-span"
    lacking = f"the model trains no dense layer with {_FEWEST_INPUTS} inputs or more"

    def layers(self, model: ModelFactory) -> Sequence[Layer]:
        dense = [x for x in layers_of(model) if x.kind == "dense" and x.inputs >= _FEWEST_INPUTS]
        dense.sort(key=lambda layer: -min(layer.inputs, layer.outputs) / layer.positions)
        fixed = [layer for layer in dense if layer.is_fixed][:_MOST_FIXED_LAYERS]
        return [*fixed, *[layer for layer in dense if not layer.is_fixed][:_MOST_MOVING_LAYERS]]

    def observe(self, view: RoundView) -> Signals:
        """Measure nearness to the updates' span, for a moving layer at each period's end."""
        seen, layers = view.seen, self.layers(view.network.factory)
        if (trained := self.trained(view)) is not None:
            holders = view.protocol.clients if self.needs == "updates" else 1
            holders *= 1 if view.protocol.has_server else 3
            for layer in layers:
                _keep(view, layer, trained, _KEPT_VALUES // (holders * len(layers)))
        if seen.number * PERIODS // seen.rounds == seen.period:
            return {}
        return _nearness(view, [layer for layer in layers if not layer.is_fixed])

    def finish(self, view: RoundView) -> Signals:
        return _nearness(view, [x for x in self.layers(view.network.factory) if x.is_fixed])

    def score(self, evidence: Evidence) -> Floats:
        """Sum the layers' and ridges' figures, weighted by what the references show of each."""
        names = sorted(evidence.targets)
        targets, references = (
            np.stack([signals[name] for name in names], axis=-1).reshape(
                len(signals[names[0]]), len(evidence.labels), len(names) * _FIGURES
            )
            for signals in (evidence.targets, evidence.references)
        )
        is_seen = ~np.isnan(targets).all(axis=-1)
        scores = np.nan_to_num(targets) @ _weights(np.nan_to_num(references), evidence.mask)
        return np.where(is_seen, scores, np.nan)


class PeerUpdateSpan(UpdateSpan):
    needs = "global-models"


def _columns(layer: Layer) -> Tensor | slice:
    most = _MOST_FIXED_INPUTS if layer.is_fixed else _MOST_MOVING_INPUTS
    if layer.inputs <= most:
        return slice(None)
    return torch.from_numpy(np.sort(stream(0, "span").permutation(layer.inputs)[:most]))


def _keep(view: RoundView, layer: Layer, trained: Tensor, most_values: int) -> None:
    rows, seen = view.state.setdefault(layer, _Rows()), view.seen
    if rows.updates and sum(update.numel() for update in rows.updates) >= most_values:
        return

    def block(weights: Tensor) -> Tensor:
        own = layer.matrix(seen.arrays(weights))[:, _columns(layer)]
        return own[: 2 * own.shape[1]].to("cpu", copy=True)

    start = view.once(("span start", layer), partial(block, seen.before))
    rows.starts.append(start)
    rows.updates.append(block(trained) - start)


def _nearness(view: RoundView, layers: Sequence[Layer]) -> dict[str, Floats]:
    """Return (candidates, figures) for each layer, and forget the rows that were used."""
    kept = {layer: view.state.pop(layer) for layer in layers if layer in view.state}
    shape = len(view.candidates), _FIGURES
    signals: dict[str, Floats] = {layer.name: np.zeros(shape) for layer in kept}
    kept = {
        layer: rows
        for layer, rows in kept.items()
        if layer.is_fixed
        or len(view.candidates) <= _MOST_RECORDS_A_ROW * sum(map(len, rows.updates))
    }
    if not kept:
        return signals
    make = partial(_whiteners, view, list(kept))
    if all(layer.is_fixed for layer in kept):
        known = _fixed_whiteners.setdefault(view.acquaintances, {})
        whiteners = known[*kept] = known.get((*kept,)) or make()
    else:
        whiteners = view.once(("span whiteners", *kept), make)
    measures = {
        layer: _log_nearness(
            _without_decay(torch.cat(rows.updates), torch.cat(rows.starts), whiteners[layer])
        )
        for layer, rows in kept.items()
    }

    def measured(layer: Layer, given: Tensor) -> Tensor:
        inputs = given[..., _columns(layer)].cpu() if layer.is_fixed else _sampled(layer, given)
        return measures[layer](inputs.flatten(0, 1) @ whiteners[layer]).view(*inputs.shape[:2], -1)

    found = layer_inputs(view.network, view.seen.before, view.candidates, kept, measured)
    for layer, nearness in found.items():
        # Each holder has a span of its own, and so its own level.
        flat = nearness.flatten(0, 1)
        level = flat[:: max(1, len(flat) >> 20)].nanquantile(0.25, dim=0)
        centred = (nearness - level).nan_to_num()
        least = centred.amin(dim=1) * (centred.shape[1] > 1)
        signals[layer.name] = torch.cat([centred.mean(dim=1), least], dim=1).numpy()
    return signals


def _sampled(layer: Layer, given: Tensor) -> Tensor:
    return given[:, :_MOST_POSITIONS][..., _columns(layer)].cpu()


def _whiteners(view: RoundView, layers: Sequence[Layer]) -> dict[Layer, Tensor]:
    """Return each layer's matrix after which such records spread alike in every direction."""
    positions = min(max(layer.positions for layer in layers), _MOST_POSITIONS)
    widest = max(layer.inputs for layer in layers)
    most = min(4 * widest, 4096 if layers[0].is_fixed else 1024)
    sample = view.acquaintances.take(slice(max(most // positions, 64)))
    given = layer_inputs(view.network, view.seen.before, sample, layers, _sampled)
    whiteners = {}
    for layer, inputs in given.items():
        vectors = inputs.flatten(0, 1).nan_to_num(0, 0, 0)
        # Few records say little of the directions that they do not reach.
        ridge = _WHITENING_RIDGE if len(vectors) > 2 * vectors.shape[1] else 0.1
        factor = _cholesky((vectors.T @ vectors).double(), ridge).float()
        identity = torch.eye(len(factor), dtype=factor.dtype)
        whiteners[layer] = torch.linalg.solve_triangular(factor, identity, upper=False).T
    return whiteners


def _cholesky(moments: Tensor, ridge: float) -> Tensor:
    floor = ridge * float(moments.diagonal().mean()) or 1.0
    identity = torch.eye(len(moments), dtype=moments.dtype)
    factor: Tensor = torch.linalg.cholesky_ex(moments + floor * identity).L
    return factor


def _without_decay(updates: Tensor, starts: Tensor, whitener: Tensor) -> Tensor:
    """Return the whitened updates, less the multiple of the weights that weight decay adds.

    Whitening makes that multiple stand out, however small it is.
    """
    span, every = updates @ whitener, max(1, len(updates) // _DECAY_ROWS)
    weights = starts[::every] @ whitener
    size = weights.square().sum()
    decay = (span[::every] * weights).sum() / size
    error = ((span[::every] - decay * weights).square().mean() / size).sqrt()
    return (updates - decay * starts) @ whitener if decay.abs() > _CLEAR * error else span


def _log_nearness(span: Tensor) -> Callable[[Tensor], Tensor]:
    """Return a function of x that gives ln ‖x‖² − ln xᵀ(DᵀD + bI)⁻¹x for each ridge b.

    D is the span, at unit scale.
    """
    rows, width = span.shape
    if not (size := float(span.norm())) or not np.isfinite(size):
        return lambda vectors: vectors.new_zeros((len(vectors), len(_RIDGES)))
    span = span.double() * (min(rows, width) ** 0.5 / size)
    is_tall = 3 * rows >= width  # From here on, the solve in float32 is the cheaper way.
    moments = span.T @ span if is_tall else span @ span.T
    factors = [_cholesky(moments, ridge) for ridge in _RIDGES]
    factors = [factor.float() for factor in factors] if is_tall else factors

    def distance(vectors: Tensor, factor: Tensor, ridge: float) -> Tensor:
        if is_tall:
            solved: Tensor = torch.linalg.solve_triangular(factor, vectors.T, upper=False)
            return solved.square().sum(dim=0)
        # As a ridge regression's least loss, in which rounding errors cannot cancel.
        mix = torch.cholesky_solve(span @ vectors.T.double(), factor)
        missed: Tensor = (vectors.T - span.T @ mix).square().sum(dim=0)
        return missed / ridge + mix.square().sum(dim=0)

    def nearness(vectors: Tensor) -> Tensor:
        distances = [distance(vectors, *pair) for pair in zip(factors, _RIDGES, strict=True)]
        logs = (vectors.square().sum(dim=1, keepdim=True) / torch.stack(distances, dim=1)).log()
        return logs.nan_to_num(torch.nan, torch.nan, torch.nan)  # Zeros leave no trace.

    return nearness


def _weights(references: Floats, mask: Bools) -> Floats:
    """Return Fisher's direction among the figures that clearly tell the references' members.

    With no references each counts as it is: one that shows a span has by far the widest range.
    """
    plain = np.ones(references.shape[-1])
    if min(mask.sum(), (~mask).sum()) < 2:
        return plain
    inside, outside = references[mask], references[~mask]
    gaps = inside.mean(axis=0) - outside.mean(axis=0)
    errors = np.sqrt(inside.var(axis=0) / len(inside) + outside.var(axis=0) / len(outside))
    if not (is_clear := gaps > _CLEAR / 2 * errors).any():
        return plain
    noise = np.vstack([inside - inside.mean(axis=0), outside - outside.mean(axis=0)])[:, is_clear]
    covariance = noise.T @ noise / len(noise)
    covariance += np.diag(0.05 * np.diag(covariance) + 1e-12)
    weights = np.zeros(len(gaps))
    weights[is_clear] = np.linalg.solve(covariance, gaps[is_clear])
    return weights

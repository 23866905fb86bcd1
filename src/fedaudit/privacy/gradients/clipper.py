"""The clipped sum of a batch of units, by the fastest pass that suits the model."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from fedaudit.data.naming import listing
from fedaudit.federation.plain import seeded_layers, trainable
from fedaudit.privacy.gradients.forms import Sums, add_to, clipped, clipped_sums
from fedaudit.privacy.gradients.layer_rules import rule_of
from fedaudit.privacy.gradients.passes import (
    Batch,
    BatchedPass,
    UnitLoop,
    VectorisedPass,
    is_same,
)
from fedaudit.support.arrays import Ints
from fedaudit.support.errors import InputError
from fedaudit.support.randomness import seeded_globals

Loader = Callable[[Ints], Sequence[Batch]]
"""Reads the records at these positions, as one batch or as several that follow each other."""


class Clipper:
    """Gives the sum of the units' clipped gradients of one objective."""

    def __init__(self, objective: nn.Module, vectorised: VectorisedPass | None) -> None:
        self.objective, self.vectorised = objective, vectorised

    @classmethod
    def for_built_in(cls, objective: nn.Module) -> Self | None:
        """Return the clipper of fedaudit's own network and task, if every layer has a rule."""
        ghosts = _ruled_parameters(objective)
        is_ruled = ghosts == set(trainable(objective))
        return cls(objective, BatchedPass(objective, ghosts)) if is_ruled else None

    @classmethod
    def by_trial(cls, objective: nn.Module, template: Batch) -> Self:
        """Return the clipper of any objective, after a trial on made-up records.

        The trial only chooses the pass and finds mistakes. Records are independent without it.

        Args:
            objective: The model with its loss, in training mode.
            template: One record, whose shapes and types the made-up ones take.

        Raises:
            InputError: If the objective cannot run, or relies on what it keeps or on other records.
        """
        record = _made_up(template)
        try:
            _try_alone(objective, record)
        except InputError:  # A model may refuse made-up records.
            _try_alone(objective, record := template)
        _refuse_mixing(objective, record)
        has_images = any(type(layer) is nn.Conv2d for layer in objective.modules())
        for has_channels_last in (True, False) if has_images else (False,):
            with suppress(Exception), seeded_layers(0, record[0].device):
                return cls(objective, _vectorised(objective, record, has_channels_last))
        return cls(objective, None)

    def clipped_sum(self, load: Loader, positions: Ints, sizes: Ints, clip_norm: float) -> Sums:
        """Return the sum of the units' gradients, each cut to `clip_norm`.

        Args:
            load: Reads records.
            positions: The records, one unit after another.
            sizes: The number of records in each unit.
            clip_norm: The largest L2 norm of the sum of one unit's gradients.
        """
        total: Sums = {}
        most = self.vectorised.most_records if self.vectorised else 1
        for rows, own_sizes in _whole_units(positions, sizes, most):
            if len(rows) <= most or not self.vectorised:
                add_to(total, self._sum(load(rows), own_sizes, clip_norm))
                continue
            # One unit that is too large for a pass is added up first, and clipped afterwards.
            unit: Sums = {}
            for part in np.array_split(rows, math.ceil(len(rows) / most)):
                add_to(unit, self._sum(load(part), np.array([len(part)]), math.inf))
            add_to(total, clipped(unit, clip_norm))
        if "_loop" in vars(self):
            _refuse_writes(self._loop.rewritten())
        return total

    def _sum(self, batches: Sequence[Batch], sizes: Ints, clip_norm: float) -> Sums:
        if self.vectorised and (batch := _joined(batches)):
            units = None
            if len(sizes) < len(batch[0]):
                units = torch.from_numpy(np.repeat(np.arange(len(sizes)), sizes))
                units = units.to(batch[0].device)
            return clipped_sums(self.vectorised.gradients(batch), units, clip_norm)
        total: Sums = {}
        for start, stop in pairwise([0, *np.cumsum(sizes)]):
            unit = batches if len(sizes) == 1 else batches[start:stop]
            add_to(total, clipped(self._loop.summed_gradient(unit), clip_norm))
        return total

    @cached_property
    def _loop(self) -> UnitLoop:
        return UnitLoop(self.objective)


def _whole_units(positions: Ints, sizes: Ints, most: int) -> Iterator[tuple[Ints, Ints]]:
    """Yield runs of units with at most that many records, and any larger unit alone."""
    ends, first = np.cumsum(sizes), 0
    while first < len(sizes):
        start = ends[first] - sizes[first]
        last = max(first + 1, int(np.searchsorted(ends, start + most, "right")))
        yield positions[start : ends[last - 1]], sizes[first:last]
        first = last


def _joined(batches: Sequence[Batch]) -> Batch | None:
    """Return the batches as one, or None if their records differ in shape or type."""
    if len(batches) == 1:
        return batches[0]
    if len({tuple((part.shape[1:], part.dtype) for part in batch) for batch in batches}) > 1:
        return None
    return tuple(map(torch.cat, zip(*batches, strict=True)))


def _made_up(template: Batch) -> Batch:
    generator = torch.Generator().manual_seed(0)
    return tuple(
        torch.rand(part.shape, generator=generator).to(part)
        if part.is_floating_point()
        else torch.ones_like(part)
        for part in template
    )


def _try_alone(objective: nn.Module, record: Batch) -> None:
    loop, before, losses = UnitLoop(objective), _saved(objective), []
    for _ in range(2):
        with seeded_globals(0), seeded_layers(0, record[0].device), loop.lent() as copies:
            losses.append(_trial_loss(objective, record, list(copies.values())))
            after = _saved(objective)
        _refuse_writes([n for n in after if n not in before or not is_same(before[n], after[n])])
    if not torch.allclose(losses[0], losses[1], rtol=1e-4, atol=0, equal_nan=True):
        raise InputError.at(
            "model",
            "the model or its loss keeps something of earlier batches outside its layers, which "
            "the noise of dp-sgd does not cover",
            "Keep no state from one pass to the next",
        )


def _refuse_mixing(objective: nn.Module, record: Batch) -> None:
    """Refuse a model that needs other records in its batch, since here it would train alone."""
    loop, firsts = UnitLoop(objective), []
    # A loss may take single records only, and then this shows nothing.
    with suppress(Exception), torch.no_grad():
        for scale in (1, -9):
            pair = [torch.cat([p, p * scale if p.is_floating_point() else p]) for p in record[:-1]]
            with seeded_globals(0), seeded_layers(0, record[0].device), loop.lent():
                first, _ = objective(*pair, torch.cat([record[-1]] * 2))
            firsts.append(first)
    if len(firsts) == 2 and not torch.allclose(firsts[0], firsts[1], rtol=1e-4, equal_nan=True):
        raise InputError.at(
            "model",
            "the model's answer or loss for one record depends on the others in its batch, and "
            "dp-sgd has to train on each record as if it came alone",
            "Compute nothing across a batch, or use local-dp",
        )


def _trial_loss(objective: nn.Module, record: Batch, parameters: list[Tensor]) -> Tensor:
    try:
        loss: Tensor = objective(*(part.clone() for part in record)).sum()
        torch.autograd.grad(loss, parameters, allow_unused=True)
    except InputError:
        raise
    except Exception as error:  # The model may be anybody's code.
        cause = f"taking the gradient of one record failed: {str(error).strip() or repr(error)}"
        remedy = "Make the model and its loss work on a batch of one record"
        raise InputError.at("model", cause, remedy) from error
    return loss.detach()


def _saved(objective: nn.Module) -> dict[str, Tensor]:
    return {n: t for n, t in objective.state_dict().items() if isinstance(t, Tensor)}


def _refuse_writes(names: Sequence[str]) -> None:
    if names:
        raise InputError.at(
            "model",
            f"a pass through the model writes to {listing([n.partition('.')[2] for n in names])}, "
            "which the clipping and the noise of dp-sgd do not cover",
            "Change no weight or buffer in forward, as running statistics and spectral norms do",
        )


def _ruled_parameters(objective: nn.Module) -> set[nn.Parameter]:
    return {p for layer in objective.modules() if rule_of(layer) for p in trainable(layer)}


def _vectorised(
    objective: nn.Module, record: Batch, has_channels_last: bool
) -> VectorisedPass | None:
    """Return the vectorised pass if it gives the whole gradient. It raises if vmap does."""

    def pair() -> Batch:
        return tuple(torch.cat([part, part]) for part in record)

    ghosts = _ruled_parameters(objective)
    ghosts -= VectorisedPass(objective, ghosts).missed(pair())
    vectorised = VectorisedPass(objective, ghosts, has_channels_last=has_channels_last)
    vectorised.gradients(pair())
    # With a view for each record, vmap leaves the padding's row alone for the first one only.
    has_viewed_padding = any(
        getattr(layer, "padding_idx", None) is not None and parameter not in ghosts
        for layer in objective.modules()
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag)
        for parameter in trainable(layer)
    )
    return None if has_viewed_padding or vectorised.missed(pair()) else vectorised

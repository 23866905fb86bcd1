"""How near guesses come to records, in the model's input space."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional

from fedaudit.data.dataset import as_inputs
from fedaudit.federation.records import Records
from fedaudit.support.arrays import Array, Floats, Ints

_BLOCK_VALUES = 2**23
_EVERYWHERE = 0.9
"""A token in more of the records than this is padding, or says nothing."""
_WINDOW = 7
_CELL_TOLERANCE = 0.319
"""In standard deviations: a number this near counts as right, as in Vero et al. (2023)."""


@dataclass(frozen=True, eq=False)
class Likeness:
    """How near the guesses come, with a value for each record."""

    ratio: Floats
    """Its distance to the nearest guess, over that to the nearest of the attacker's records."""
    guess: Ints
    """Which guess that is, or -1."""
    own: Ints
    """Which of the attacker's records."""
    quality: dict[str, Floats]
    """Figures for the nearest guess: `psnr` and `ssim`, `right_cells`, or `rare_tokens`."""


def first_inputs(records: Records, are_ids: bool) -> Array:
    """Return the records as the model's first input."""
    inputs = as_inputs(records.source[records.rows])
    return inputs if are_ids else inputs.astype(np.float32)


def likeness(guesses: Array, true: Array, own: Array) -> Likeness:
    """Compare records with guesses and with the attacker's own. Token ids are compared as sets."""
    are_ids = true.dtype.kind == "i"
    distances: Callable[[Array, Array], Floats] = _euclidean
    if are_ids:
        width = int(max(true.max(), own.max(), guesses.max(initial=0))) + 1
        is_telling = _presence(own, width).mean(axis=0) <= _EVERYWHERE

        def distances(one: Array, other: Array) -> Floats:
            sets = [_presence(ids, width)[:, is_telling] for ids in (one, other)]
            shared = (sets[0] @ sets[1].T).toarray()
            return np.asarray(
                np.sqrt(sets[0].sum(axis=1)[:, None] + sets[1].sum(axis=1) - 2 * shared)
            )

    to_own = distances(true, own)
    if not len(guesses):
        return Likeness(np.full(len(true), np.inf), np.full(len(true), -1), to_own.argmin(1), {})
    to_guess = np.nan_to_num(distances(true, guesses), nan=np.inf)
    nearest = to_guess.argmin(axis=1)
    with np.errstate(all="ignore"):
        ratio = np.nan_to_num(to_guess.min(axis=1) / to_own.min(axis=1), nan=np.inf, posinf=np.inf)
    if are_ids:
        quality = {"rare_tokens": _rare_tokens_found(guesses, true, own, width)}
    else:
        quality = _quality(*(torch.tensor(x) for x in (guesses[nearest], true, own)))
    return Likeness(ratio, nearest, to_own.argmin(axis=1), quality)


def _euclidean(one: Array, other: Array) -> Floats:
    """Return all distances in float64, so that a guess that copies an own record ties with it."""
    rows = one.reshape(len(one), -1)
    columns = torch.tensor(other.reshape(len(other), -1), dtype=torch.float64)
    blocks = np.array_split(rows, rows.size // _BLOCK_VALUES + 1)
    return np.concatenate([torch.cdist(torch.tensor(b).double(), columns).numpy() for b in blocks])


def _presence(ids: Ints, width: int) -> sparse.csr_array:
    flat = ids.reshape(len(ids), -1)
    rows, places = np.nonzero(flat >= 0)
    held = sparse.csr_array(
        (np.ones(len(rows), np.bool_), (rows, flat[rows, places])), (len(ids), width)
    )
    return held.astype(np.float64)


def _rare_tokens_found(guesses: Ints, true: Ints, own: Ints, width: int) -> Floats:
    """Return the share of each record's rare tokens that are guessed. The attacker has none."""
    is_rare = _presence(own, width).sum(axis=0) == 0
    is_guessed = _presence(guesses, width).sum(axis=0) > 0
    held = _presence(true, width)
    with np.errstate(all="ignore"):
        return np.asarray((held @ (is_rare & is_guessed)) / (held @ is_rare))


def _quality(guesses: Tensor, true: Tensor, own: Tensor) -> dict[str, Floats]:
    guesses = guesses.float().nan_to_num()
    if true.ndim < 4:
        is_flag = ((own == 0) | (own == 1)).all(dim=0)
        allowed = torch.where(is_flag, 0.5, _CELL_TOLERANCE * own.std(dim=0))
        # Most cells of a one-hot column are 0, so only those that are set count.
        counted = (~is_flag | (true != 0)).flatten(1)
        right = ((guesses - true).abs() <= allowed).flatten(1) & counted
        return {"right_cells": (right.sum(dim=1) / counted.sum(dim=1)).numpy()}
    span = float(own.max() - own.min()) or 1.0
    errors = (guesses - true).square().flatten(1).mean(dim=1).clamp(min=1e-10 * span**2)
    return {"psnr": (10 * (span**2 / errors).log10()).numpy(), "ssim": _ssim(guesses, true, span)}


def _ssim(one: Tensor, other: Tensor, span: float) -> Floats:
    """Return the SSIM with a uniform window (Wang et al. 2004), for a volume slice by slice."""
    one, other = (images.flatten(1, -3).double() for images in (one, other))

    def local(values: Tensor) -> Tensor:
        return functional.avg_pool2d(values, min(_WINDOW, *values.shape[2:]), 1)

    means = local(one), local(other)
    product, squares = means[0] * means[1], means[0] ** 2 + means[1] ** 2
    covariance, variances = local(one * other) - product, local(one**2 + other**2) - squares
    floors = (0.01 * span) ** 2, (0.03 * span) ** 2
    index = (2 * product + floors[0]) / (squares + floors[0])
    index *= (2 * covariance + floors[1]) / (variances + floors[1])
    return index.flatten(1).mean(dim=1).numpy()

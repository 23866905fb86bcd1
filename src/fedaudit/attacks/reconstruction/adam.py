"""Solving Adam's moves for the gradients that caused them.

A weight with the gradient g moves by about S·g / (|g| + c). The reach S is the same for all weights
whose gradients came at the same steps, and c is near Adam's ε. So g shows in how far a move falls
short of S, and 32-bit floats keep enough digits to read it.
"""

import numpy as np
import torch
from torch import Tensor

BETAS, EPSILON = (0.9, 0.999), 1e-8
_FLAT = 0.9
"""Moves are flat if the median one is this share of the largest."""
_NEAR = 2e-3
_FEWEST_ALIKE = 4
_CLEAR = 8
_SAME_RECORD = 0.98
_MOST_STEPS = 200
_SHORTFALLS = np.geomspace(1e-7, 1.0, 36).tolist()


def rounding_of(before: Tensor, moves: Tensor) -> Tensor:
    """Return how far 32-bit floats may have shifted each move in one step."""
    spacing = torch.finfo(torch.float32).eps * (before - moves).abs().log2().floor().exp2()
    return spacing / 2 + torch.finfo(torch.float32).eps * moves.abs()


def are_flat(moves: Tensor) -> Tensor:
    """Return for each row whether its moves have nearly one size, zeros apart."""
    sizes, largest = moves.abs(), moves.abs().amax(dim=-1, keepdim=True)
    usual = sizes.where(sizes > 1e-2 * largest, torch.nan).nanmedian(dim=-1).values
    return usual > _FLAT * largest[..., 0]


def gradient_bounds(moves: Tensor, rounding: Tensor) -> tuple[Tensor, Tensor]:
    """Return the lowest and the highest gradients that explain one step of Adam.

    They are equal, except where rounding hides all but the gradient's sign and least size. The
    learning rate is read from the largest move.
    """
    sizes = moves.abs()
    shortfall = (sizes - rounding).max() - sizes
    is_hidden = shortfall <= rounding
    least = EPSILON * moves / shortfall.where(~is_hidden, shortfall + rounding).clamp(min=rounding)
    most = least.where(~is_hidden, moves.sign() * torch.inf)
    return torch.minimum(least, most), torch.maximum(least, most)


def reaches(rate: float, steps: int, decay: float = 0.0) -> Tensor:
    """Return the reach of a gradient that comes at one step only, for each of the first steps.

    `decay` is that of AdamW.
    """
    came = torch.arange(1, min(steps, _MOST_STEPS) + 1).double()[:, None]
    since = torch.arange(min(steps, _MOST_STEPS)).double()
    mean, square = ((1 - beta) * beta**since / (1 - beta ** (came + since)) for beta in BETAS)
    left = steps - came - since
    return rate * (mean / square.sqrt() * (1 - rate * decay) ** left * (left >= 0)).sum(dim=1)


def solved_rows(moves: Tensor, rounding: Tensor, known: Tensor, examples: Tensor) -> Tensor:
    """Return a dense layer's rows, with each flat one turned into a multiple of its gradient.

    A row is flat if its unit fired at one step only, or for one record only.

    Args:
        moves: A row for each unit, with the move of its bias at the end.
        rounding: The error of each move.
        known: Reaches that the training is known to have. Any other is fitted.
        examples: Inputs of the layer. A fitted reach makes a row's values as uneven as theirs.
    """
    is_one_clean_step = len(known) == 1 and bool(moves.abs().max() < known[0] * (1 + _NEAR))
    is_flat = (are_flat(moves) | is_one_clean_step) & (moves.abs() > 4 * rounding).any(dim=1)
    if not is_flat.any():
        return moves
    flat, error = moves[is_flat], rounding[is_flat]
    flat = flat * (flat.abs() > 2 * error)
    largest = (flat.abs() - error).amax(dim=1, keepdim=True)

    def solved(reach: Tensor) -> Tensor:
        return flat / (reach - flat.abs()).clamp(min=error / 2 + 1e-30)

    usual = _evenness(examples).nanmedian()
    misses = torch.stack([_evenness(solved(largest * (1 + s))) - usual for s in _SHORTFALLS])
    reach = largest * (1 + moves.new_tensor(_SHORTFALLS)[misses.abs().argmin(dim=0), None])
    # Units that fired at the same step share a reach, which the largest gradient nearly has.
    is_alike = (largest / largest.T - 1).abs() < _NEAR
    shared = (largest.T * is_alike).amax(dim=1, keepdim=True)
    reach = shared.where(
        (is_alike.sum(1, keepdim=True) >= _FEWEST_ALIKE) & (shared > largest), reach
    )
    if len(known):
        above = known.to(moves).where(known.to(moves) >= largest, torch.inf).amin(1, keepdim=True)
        reach = above.where(above < largest * (1 + _NEAR), reach)
    inverses = ((reach - flat.abs()) / flat).nan_to_num(0, 0, 0)
    inverses, error = _pooled(inverses, error / reach)
    gradients = flat.sign() / (inverses * flat.sign()).clamp(min=error)
    # A bias has the largest gradient, which rounding hides first. Inputs are then of usual length.
    guessed = gradients[:, :-1].norm(dim=1) / examples.norm(dim=1).mean() * flat[:, -1].sign()
    is_clear = inverses[:, -1].abs() > _CLEAR * error[:, -1]
    gradients[:, -1] = gradients[:, -1].where(is_clear, guessed)
    return moves.index_put((is_flat,), gradients)


def _pooled(inverses: Tensor, error: Tensor) -> tuple[Tensor, Tensor]:
    """Average the rows that show the same record, and return them with their smaller errors.

    Each value is 1 over a gradient, in which the errors of rounding cancel out.
    """
    sizes = inverses.abs().where(inverses != 0, torch.nan)
    cap = sizes.nanquantile(0.9, dim=1, keepdim=True).nan_to_num()
    marks = inverses.clamp(-cap, cap)
    lengths = marks.norm(dim=1, keepdim=True) + 1e-30
    cosines = (marks / lengths) @ (marks / lengths).T
    signs = (cosines.sign() * (cosines.abs() > _SAME_RECORD)).fill_diagonal_(1)
    weights = (error + 1e-12) ** -2
    total = signs.abs() @ (weights * lengths**2)
    return lengths * (signs @ (weights * lengths * inverses)) / total, lengths / total.sqrt() / 2


def _evenness(rows: Tensor) -> Tensor:
    """Return the mean size of each row's non-zero values, over their root mean square."""
    lengths: Tensor = rows.norm(dim=1)
    return rows.abs().sum(dim=1) / lengths / rows.count_nonzero(dim=1).sqrt()

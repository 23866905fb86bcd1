"""One update as a linear equation in the records' coins, with noise that is as white as can be."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedaudit.attacks.unmixing.gradients import Gradients, RankOne, divided

_LEAST_DAMPING, _MOST_DAMPING = 0.007, 10.0
"""The damping always added, as a share of the moments' mean diagonal, and the most for noise."""
_NOISE_LEVELS = torch.logspace(-3, 3, 25)
_FEWEST_NOISE_COLUMNS, _MOST_NOISE_COLUMNS = 48, 160
_SAMPLE = 2048
"""The records that the optimiser's scales and the whitening are estimated on."""
_SCALE_FLOOR = 1e-3
_LEAST_ERROR = 0.7
"""The least error, as a share of a patch's signal. An exact fit would drown the other patches."""
_TINY = 1e-30


@dataclass(frozen=True, eq=False)
class Equation:
    """updates ≈ Σ coin × gradient + noise of variance 1, for one patch of the weights.

    How much of the records' mean gradient an update holds says nothing of any one record, so that
    direction is left out of every product.
    """

    gradients: Gradients
    updates: Tensor
    """(4, rows, columns): the real update, the first replay, and each replay's error.

    An error is what the gradients do not explain. Some of it, such as weight decay, is in the real
    update too. Without replays there is only the real update.
    """
    mean: Tensor
    """(1, rows, columns), of length 1."""

    def take(self, records: Tensor) -> "Equation":
        return Equation(self.gradients.take(records), self.updates, self.mean)

    def gram(self) -> Tensor:
        along = self.gradients.dot(self.mean)
        return self.gradients.gram().addmm_(along.T, along, alpha=-1)

    def predicted(self, coins: Tensor) -> Tensor:
        """Return the updates that these coins would give."""
        return _without(self.gradients.weighted_sums(coins), self.mean)


def equation_of(
    gradients: Gradients,
    updates: Tensor,
    coins: Tensor,
    adam_batch: int | None,
    generator: torch.Generator,
) -> Equation | None:
    """Return the equation of one patch, or None if the records have no gradient there.

    Args:
        gradients: The records' gradients.
        updates: (3, rows, columns): the real update and two replays, each as a sum of gradients.
        coins: (2, records): 1 for the records that each replay trained on, and otherwise 0.
        adam_batch: The batch size, if the optimiser divides by each weight's usual gradient.
        generator: Draws the noise that makes the replays as noisy as the real update.
    """
    sample = gradients.take(slice(None, None, -(-coins.shape[1] // _SAMPLE)))
    rows, columns = updates.new_ones(updates.shape[1]), updates.new_ones(updates.shape[2])
    if adam_batch:
        rows, columns, correction = _adam_scales(sample, adam_batch)
        updates = updates * correction
    step = -(-len(columns) // min(max(len(sample), _FEWEST_NOISE_COLUMNS), _MOST_NOISE_COLUMNS))
    # Among a few records, the solve does all that whitening would.
    is_whitened = not isinstance(sample, RankOne) or 4 * len(sample) > len(columns) or step == 1
    kept, few = slice(None, None, 1 if is_whitened else step), slice(None, None, step)
    moments = sample.columns(kept).input_moments(rows) * columns[kept] * columns[kept, None]
    if not is_whitened and not moments.any():
        moments = torch.eye(len(moments), device=moments.device)
    if not _TINY < float(size := moments.diagonal().mean()) < torch.inf:
        return None
    moments /= size
    updates = torch.cat([_unit(updates[:1]), updates[1:] / _lengths(updates[1:]).max()])
    level, missing = _noise_of(updates[..., few], moments[few, few] if is_whitened else moments)
    damping = (
        min(level, _MOST_DAMPING)
        + _LEAST_DAMPING * columns.square() * (moments.diagonal() / columns[kept].square()).mean()
    )
    # Dividing by the root of the moments whitens them.
    root = torch.linalg.cholesky_ex(moments + damping.diag()).L.T if is_whitened else damping.sqrt()
    gradients = gradients.transformed(rows / size.sqrt(), root / columns)
    sums = gradients.weighted_sums(coins)
    mean = _unit(sums.sum(0, keepdim=True))
    noise = updates.new_zeros(1)
    if missing:
        drawn = torch.randn(updates[:1].shape, generator=generator).to(updates)
        noise = _without(divided(missing * drawn, root), mean)
    updates = _without(divided(updates, root), mean)
    return _calibrated(gradients, updates, _without(sums, mean), noise, mean)


def white_equation_of(gradients: Gradients, update: Tensor) -> Equation | None:
    """Return the equation of a patch whose noise is white already, or None with no gradient."""
    total = gradients.weighted_sums(update.new_ones((1, len(gradients))))
    if not _TINY < float(total.norm()) < torch.inf:
        return None
    mean = _unit(total)
    return Equation(gradients, _without(update[None], mean), mean)


def _adam_scales(gradients: Gradients, batch: int) -> tuple[Tensor, Tensor, Tensor]:
    """Split Adam's factor for each weight into one for its row, one for its column, and the rest.

    The first two scale the gradients, which keeps their rank. The rest is undone in the update.
    """
    squares, count = gradients.sum_of_squares(), len(gradients)
    mean = gradients.weighted_sums(squares.new_ones((1, count)))[0] / count
    usual = squares / (count * batch) + mean.square() / 2
    usual = usual / usual.mean().clamp(min=_TINY) + _SCALE_FLOOR
    # A unit that hardly fires would be all noise at full scale.
    rows, columns = (usual.mean(1) + 1).rsqrt(), usual.mean(0).rsqrt()
    return rows, columns, usual.sqrt() * rows[:, None] * columns


def _noise_of(updates: Tensor, moments: Tensor) -> tuple[float, float]:
    """Return the real update's level of white noise, and the σ of the noise that the replays lack.

    An update's rows are taken to be Gaussian, with the gradients' moments plus white noise, whose
    level is found by maximum likelihood. So it need not be known who added noise, or how much.
    """
    strengths, directions = torch.linalg.eigh(moments.double())
    energies = (updates[:2].double() @ directions).square().mean(1)
    spectra = strengths.clamp(min=0) + _NOISE_LEVELS.to(strengths)[:, None]
    scales = (energies[:, None] / spectra).mean(2)
    real, replay = (scales.log() + spectra.log().mean(1)).argmin(1).tolist()
    level, replayed = float(_NOISE_LEVELS[real]), float(_NOISE_LEVELS[replay])
    return level, (float(scales[1, replay]) * max(level - 2 * replayed, 0.0)) ** 0.5


def _calibrated(
    gradients: Gradients, updates: Tensor, predicted: Tensor, noise: Tensor, mean: Tensor
) -> Equation | None:
    """Measure on the replays how strongly a record shows in this patch, beside the noise."""
    real, replays, contrast = updates[:1], updates[1:], predicted[0] - predicted[1]
    if not float(spread := contrast.norm()) > _TINY:
        return None
    if not float((replays[0] - replays[1]).norm()) > _TINY:
        # The replays learnt nothing, so let the gradients stand in for them.
        replays, noise = predicted, predicted[:1].flip(2)
    gain = ((replays[0] - replays[1]) * contrast).sum() / spread.square()
    errors = replays - gain * predicted
    own = _without(errors, _unit(errors.flip(0)))
    deviation = (own + noise).square().mean().sqrt()
    # A gain too small to measure may still add up over the rounds, and none is taken as exact.
    larger = gain.clamp(min=deviation / spread)
    deviation = deviation.clamp(min=_LEAST_ERROR * larger * spread / contrast.numel() ** 0.5)
    replay = larger * predicted[:1] + errors[:1] + noise
    updates = torch.cat([_unit(real) * _lengths(replay), replay, errors]) / deviation
    if not updates.sum().isfinite():
        return None
    return Equation(gradients.scaled(larger / deviation), updates, mean)


def _lengths(matrices: Tensor) -> Tensor:
    lengths: Tensor = matrices.norm(dim=(1, 2), keepdim=True)
    return lengths.clamp(min=_TINY)


def _unit(matrices: Tensor) -> Tensor:
    return matrices / _lengths(matrices)


def _without(matrices: Tensor, directions: Tensor) -> Tensor:
    """Return each matrix less its part along a direction of length 1."""
    return matrices - directions * (matrices * directions).sum((1, 2), keepdim=True)

"""Ways in which a server can break its claim and still show the right amount of noise in all."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from scipy.special import chdtr, ndtr
from torch import Tensor

from fedaudit.federation.layout import Layout
from fedaudit.federation.round import Round

DEVIATIONS = 6.0
"""A contradiction fails the audit, so chance must all but never give one."""
SLACK = 0.01

_SAME_NOISE = 0.5
_SKETCH = 4096
_LEAST_VARIANCE = 1e-12


class NoiseHistory:
    """Whether two rounds had the same noise. It keeps a sketch of each, which preserves angles."""

    def __init__(self) -> None:
        self.repeats = False
        self._sketches: list[Tensor] = []

    def add(self, noise: Tensor) -> None:
        rng = torch.Generator().manual_seed(0)
        sketch = torch.zeros(_SKETCH)
        for block in torch.split(noise.cpu(), _SKETCH):
            sketch[: len(block)] += block * torch.randn(len(block), generator=rng).sign()
        sketch /= sketch.norm()
        if self._sketches and len(noise) * _SAME_NOISE**2 > DEVIATIONS**2:
            self.repeats |= bool((torch.stack(self._sketches) @ sketch).abs().max() > _SAME_NOISE)
        self._sketches.append(sketch)


class WeightTally:
    """Whether some site's updates count for more than the largest weight that is claimed."""

    def __init__(self) -> None:
        self._sums: dict[int, Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))

    def add(self, sites: Sequence[int], excesses: Tensor, variances: Tensor) -> None:
        """Add a round. An excess is the fitted weight over the claimed one, less 1."""
        precisions = 1 / variances.clamp(min=_LEAST_VARIANCE)
        rows = torch.stack([excesses * precisions, precisions], dim=1).cpu()
        for site, row in zip(sites, rows, strict=True):
            self._sums[site] += row

    @property
    def is_exceeded(self) -> bool:
        return any(
            total / precision > SLACK + DEVIATIONS / precision.sqrt()
            for total, precision in self._sums.values()
        )


def bare_array(layout: Layout, played: Round, noise: Tensor, fitted: int) -> str | None:
    """Return an array that the updates change, and whose noise, given in σ, is far too small.

    `fitted` is the number of degrees of freedom that a regression has taken out of the noise.
    """
    for slot in layout.slots:
        freedom = slot.span.stop - slot.span.start - fitted
        # A variance is kept above zero, which takes some of its noise away.
        if freedom < 1 or not slot.dtype.is_floating_point or slot.name.endswith("running_var"):
            continue
        size = float(noise[slot.span].double().square().sum())
        is_bare = chdtr(freedom, size * (1 + SLACK) ** 2) < ndtr(-DEVIATIONS)
        if is_bare and (played.sent[:, slot.span] != played.before[:, slot.span]).any():
            return slot.name
    return None

"""What only a recording's numbers show: the form of the updates, and the server's rule."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import sqrt

import torch
from torch import Tensor

from fedaudit.federation.recording.folder import Arrays
from fedaudit.federation.recording.format import Form
from fedaudit.federation.round import Round

_SIGNS: dict[Form, int] = {"difference": 1, "negated-difference": -1}
_CLEARLY = 3
_VALUES_OF_AN_ARRAY = 2**16
_DEVIATIONS = 4.0
_MEAN_TOLERANCE = 0.01
_SINGLE_PRECISION = 1e-6
_NARROW_TYPES = (torch.bfloat16, torch.float16)
_RUN = 16


def why_no_network(before: Arrays, after: Arrays) -> str | None:
    """Return why a round's global models are not a network's, or None if they may be."""
    if not before:
        return "the server sent out no model"
    # Flower sends an XGBoost booster as one array of bytes.
    if len(after) == 1 and all(
        str(array.dtype).endswith("uint8") and b"learner" in bytes(array.reshape(-1)[:24].tolist())
        for array in after.values()
    ):
        return (
            "the run sends trees, so only the finished model can be audited. Save it with "
            "save_model, and give that file to `fedaudit model`"
        )
    return None


def as_model(
    update: dict[str, Tensor], form: Form, received: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Return the arrays that a site had after training, from what it sent and had received."""
    if form == "model":
        return update
    # In double precision, since the sum of two narrow arrays would round the update away.
    return {
        name: received[name].double().add(array.double(), alpha=_SIGNS[form])
        for name, array in update.items()
        if name in received
    }


def as_sent(
    model: dict[str, Tensor], form: Form, received: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Return what a site sends of its trained model in this form, worked out in its own type."""
    if form == "model":
        return model
    return {
        name: _SIGNS[form] * (array - received[name].to(array.dtype)) if name in received else array
        for name, array in model.items()
    }


@dataclass
class FormEvidence:
    """Tells models from differences by how much of the received model an update contains.

    Less the server's step, a trained model is about the received one, and a difference is about
    nothing. The sign of a difference is that of its correlation with the step. Where the evidence
    is not clear, updates are taken as models.
    """

    # Sums of products of the received model (m), the update (u) and the server's step (s).
    mm: float = 0.0
    um: float = 0.0
    sm: float = 0.0
    uu: float = 0.0
    us: float = 0.0
    ss: float = 0.0
    values: int = 0

    def add(
        self,
        before: Mapping[str, Tensor],
        after: Mapping[str, Tensor],
        updates: Iterable[Mapping[str, Tensor]],
    ) -> None:
        """Add a round. Counters and running statistics are left out: their scale would decide."""
        for update in updates:
            for name in sorted(update.keys() & before.keys()):
                arrays = (before[name], update[name], after.get(name, before[name]))
                if _is_weight(name, *arrays):
                    stride = 1 + before[name].numel() // _VALUES_OF_AN_ARRAY
                    self._add(*(array.flatten()[::stride].double() for array in arrays))

    @property
    def form(self) -> Form:
        sign = -1 if self._opposes_the_step() else 1
        error_as_model = abs(self.um - self.sm - self.mm)
        if not self.mm or error_as_model <= _CLEARLY * abs(sign * self.um - self.sm):
            return "model"
        return "difference" if sign > 0 else "negated-difference"

    def _add(self, model: Tensor, update: Tensor, released: Tensor) -> None:
        rows = torch.stack([model, update, released - model])
        products = rows @ rows.T
        if products.isfinite().all():
            (mm, um, sm), (_, uu, us), (_, _, ss) = products.tolist()
            self.mm, self.um, self.sm = self.mm + mm, self.um + um, self.sm + sm
            self.uu, self.us, self.ss = self.uu + uu, self.us + us, self.ss + ss
            self.values += len(model)

    def _opposes_the_step(self) -> bool:
        """Decide by a t-test, since under much noise the correlation has either sign by chance."""
        unexplained = max(self.uu * self.ss - self.us**2, 0)
        return self.us * sqrt(self.values) < -_DEVIATIONS * sqrt(unexplained)


def _is_weight(name: str, *arrays: Tensor) -> bool:
    is_alike = all(a.is_floating_point() and a.shape == arrays[0].shape for a in arrays)
    return is_alike and arrays[0].ndim > 0 and "running_" not in name


def is_mean(played: Round, parameters: int) -> bool:
    """Return whether the released parameters are the weighted mean of the round's models."""
    before, after = played.before[0, :parameters], played.after[0, :parameters]
    shares = before.new_tensor(played.counts) / (played.total_count or 1)
    mean = shares @ played.sent[:, :parameters] + (1 - shares.sum()) * before
    # A sum in a narrow type rounds once for each term.
    allowed = rounding(after) * (1 + sqrt(len(shares))) + _SINGLE_PRECISION * before.norm()
    allowed += _MEAN_TOLERANCE * torch.dist(mean, before)
    return not played.left_out and bool(torch.dist(after, mean) <= allowed)


def is_released(
    update: Mapping[str, Tensor], before: Mapping[str, Tensor], after: Mapping[str, Tensor]
) -> bool:
    """Return whether the server's step is this one update, in whichever form it was sent."""
    shared = sorted(update.keys() & before.keys() & after.keys())
    names = [name for name in shared if _is_weight(name, before[name], update[name], after[name])]
    if not names:
        return False
    sent, start, end = (
        torch.cat([arrays[name].flatten().float() for name in names])
        for arrays in (update, before, after)
    )
    step = end - start
    error = min(torch.dist(step, own) for own in (sent - start, sent, -sent))
    allowed = _MEAN_TOLERANCE * step.norm() + rounding(end) + _SINGLE_PRECISION * start.norm()
    return bool(error <= allowed and _CLEARLY * error < step.norm())


def rounding(weights: Tensor) -> float:
    """Return how far rounding to a 16-bit type can have moved these weights, as an L2 norm.

    The type is read from the values, since narrow weights are often stored wide again. A run of
    values that a type holds exactly was rounded to it.
    """
    runs = torch.nn.functional.pad(weights, (0, -len(weights) % _RUN)).view(-1, _RUN)
    relative = runs.new_zeros(len(runs))
    for dtype in _NARROW_TYPES:
        is_exact = (runs.to(dtype) == runs).all(dim=1)
        relative = relative.maximum(is_exact * torch.finfo(dtype).eps / 2)
    return float((runs.norm(dim=1) * relative).norm())

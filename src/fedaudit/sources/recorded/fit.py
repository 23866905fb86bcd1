"""Whether a site's spec describes the training that was recorded.

From a recorded round's starting model, the listed records are trained on several times as the spec
says. If the spec is right, the recorded update is one more draw of the same kind.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from scipy.special import stdtrit
from torch import Tensor

from fedaudit.data.naming import listing
from fedaudit.federation.defense import Defense
from fedaudit.federation.network import Network
from fedaudit.federation.records import Records
from fedaudit.federation.round import Round
from fedaudit.federation.simulator import train_clients
from fedaudit.federation.training import ClientFit
from fedaudit.jobs.job import Effort, Job, Output
from fedaudit.jobs.runner import Runner
from fedaudit.sources.recipe import Recipe
from fedaudit.sources.recorded.rounds import SiteRounds
from fedaudit.sources.recorded.site import Site
from fedaudit.support.arrays import Floats
from fedaudit.support.seeding import derive_seed

_DRAWS = 4
_MOST_ROUNDS = 3
_FLOOR = 0.03
"""The share of an update's length by which two machines may differ without any randomness."""
_LEAST_MISFIT = 1.15
_DEVIATIONS = 3.5
_OTHER_LENGTH = 1.25
_FALSE_ALARM = 0.005
_SAME_SIZE = 1e-3
_LEAST_CUT = 0.05
_OTHER_MEMBERS = "so the list of members seems wrong. Give the split that the run used."


@dataclass(frozen=True, eq=False)
class FitJob(Job):
    """Gives, for each of some rounds, how far the recorded update lies from those of the spec.

    `ratio` is that distance over the draws' own spread, and `usual` the same for each draw among
    the others. `length` is the update's over theirs. `to_held_out` and `between` are distances
    from an update on the held-out records, over that to the draws' mean. `leads` are how much
    further than the recorded update each draw goes in a direction that only the members cause.
    """

    recipe: Recipe
    source: SiteRounds
    rounds: tuple[int, ...]
    rounding: float
    """The relative precision of the recorded arrays."""
    seed: int

    def run(self, inputs: Sequence[Output], device: str) -> Output:
        network, source = self.recipe.network(self.seed, device), self.source
        states: list[dict[str, Any]] = [{} for _ in range(_DRAWS + 1)]
        rows: list[dict[str, Any]] = []
        may_keep_state = self.recipe.own_loop is not None
        for played in source.recording.rounds(source.model.pack, source.site):
            is_judged = played.number in self.rounds
            # A client that keeps state, such as an optimiser, has to go through every round.
            if played.senders and (is_judged or any(states) or may_keep_state):
                row = self._compared(network, played, states)
                may_keep_state = False
                if is_judged:
                    rows.append(row)
            if played.number >= self.rounds[-1]:
                break
        rows = [row for row in rows if row]
        return {name: np.array([row[name] for row in rows]) for name in (rows or [{}])[0]}

    def effort(self) -> Effort:
        draws = (_DRAWS + 1) * len(self.rounds)
        return Effort(self.recipe, federations=draws / self.recipe.federation.rounds)

    def _compared(
        self, network: Network, played: Round, states: Sequence[dict[str, Any]]
    ) -> dict[str, Any]:
        dataset, start = self.recipe.dataset, played.before[0].to(network.device)
        shared = self.source.model.shared_places().to(network.device)
        held = [dataset.train] * _DRAWS + [np.resize(dataset.test, len(dataset.train))]
        number = played.number - self.source.recording.initial.round
        fits = [
            ClientFit(0, start, Records.of(dataset, rows), seed, number, state)
            for draw, (rows, state) in enumerate(zip(held, states, strict=True))
            for seed in [derive_seed(self.seed, "fit", number, draw)]
        ]
        trained = self._trained(network, fits)
        steps = (trained - start)[:, shared].double()
        draws, real = steps[:_DRAWS], (played.sent[0].to(start) - start)[shared].double()
        floor = _FLOOR * float(draws.norm(dim=1).mean()) + self.rounding * float(start.norm())
        mean = draws.mean(dim=0)
        others = (torch.cat([draws[:at], draws[at + 1 :]]) for at in range(_DRAWS))
        missed, own = (real - mean).norm(), draws[0] - steps[-1]
        return {
            "ratio": _ratio(real, draws, floor),
            "usual": [_ratio(*pair, floor) for pair in zip(draws, others, strict=True)],
            "length": float(real.norm() / draws.norm(dim=1).mean()),
            "to_held_out": float((real - steps[-1]).norm() / missed),
            "between": float((mean - steps[-1]).norm() / missed),
            "cut": _cut_share(real) - max(map(_cut_share, draws)),
            "leads": ((draws[1:] - real) @ own / own.norm() / floor).nan_to_num().tolist(),
        }

    def _trained(self, network: Network, fits: Sequence[ClientFit]) -> Tensor:
        training = self.recipe.training
        if not self.source.model.local:
            return train_clients(network, training, fits)
        # Only the local layers' final values are known. Their drift has to count as spread.
        models, shared = [fits[0].start], self.source.model.shared_places()
        for fit in fits:
            start = models[-1].clone()
            start[shared] = fit.start[shared]
            models.append(train_clients(network, training, [replace(fit, start=start)])[0])
        return torch.stack(models[1:])


def _ratio(update: Tensor, draws: Tensor, floor: float) -> float:
    """Return the update's distance from the draws, scaled so that one more draw gives 1."""
    expected = float(draws.var(dim=0).sum()) * (1 + 1 / len(draws))
    missed = float((update - draws.mean(dim=0)).square().sum())
    return math.sqrt((missed + floor**2) / (expected + floor**2 or 1.0)) or 1.0


@dataclass(frozen=True)
class Fit:
    """The outcome of the test, with a sentence that explains it."""

    outcome: Literal["fits", "misfit", "untested"]
    detail: str
    defenses: tuple[Defense, ...] = ()
    """The spec's defences under which the site's training fits best."""

    @property
    def holds(self) -> bool:
        return self.outcome == "fits"


def fit_of(site: Site, runner: Runner) -> Fit:
    """Train as the spec says from some recorded rounds, and compare with the recorded updates."""
    if reason := _why_untestable(site):
        return _untested(reason)
    source, rounds, rounding = SiteRounds.of(site), _rounds(site), _rounding(site)
    jobs = [
        FitJob(site.recipe(defenses), source, rounds, rounding, site.seed)
        for defenses in site.defense_stacks
    ]
    outputs = runner.run(jobs)
    if not all(outputs[job] for job in jobs):
        return _untested("holds no usable update of this site")
    best = min(jobs, key=lambda job: _excess(outputs[job]))
    found, defenses = outputs[best], best.recipe.defenses
    distance = (
        f"{_mean(found['ratio']):.1f} times as far from those that the spec gives as those lie "
        "from each other"
    )
    misfit = "The spec does not fit the recording: the site's updates"
    if _excess(found) > 0:
        cause = _filter_cause(site, found) or _likely_cause(found)
        return Fit("misfit", f"{misfit} lie {distance}. {cause}", defenses)
    if _lacks_the_members(found["leads"]):
        detail = (
            f"{misfit} show less of the listed records than the spec's own do, {_OTHER_MEMBERS} "
            "If that is right, check the training."
        )
        return Fit("misfit", detail, defenses)
    return Fit("fits", f"The recorded updates lie {distance}.", defenses)


def _untested(reason: str) -> Fit:
    return Fit(
        "untested",
        f"The spec could not be tested against the recording, which {reason}. A wrong list of "
        "members would hide a leak.",
    )


def _lacks_the_members(leads: Floats) -> bool:
    """Tell whether the spec's updates go further in the members' direction than the real ones.

    A noisy spec covers any update in distance, but little of its noise lies along one line. The
    leads are in units of what two machines may differ by.
    """
    rounds, draws = leads.shape
    error = math.sqrt(leads.var(axis=1, ddof=1).mean() * (1 + 1 / draws) / rounds)
    return bool(leads.mean() > max(1.0, stdtrit(rounds * (draws - 1), 1 - _FALSE_ALARM) * error))


def _mean(ratios: Floats) -> float:
    return float(np.exp(np.log(ratios).mean()))


def _excess(found: Output) -> float:
    """Return by how much the updates miss the spec. A value above 0 is a misfit."""
    # Where a few directions carry the noise, a draw's own ratio varies much.
    logs = np.nan_to_num(np.log(found["ratio"]), nan=np.inf)
    error = float(np.nan_to_num(np.log(found["usual"])).std(ddof=1)) / math.sqrt(len(logs))
    allowed = max(math.log(_LEAST_MISFIT), _DEVIATIONS * error)
    # A spec with too much noise spreads widely enough to cover any update, but its own are longer.
    length = abs(math.log(_mean(found["length"]) or 1e-9)) - math.log(_OTHER_LENGTH) - allowed
    return max(float(logs.mean()) - allowed, length)


def _cut_share(update: Tensor) -> float:
    """Return the share of an update's changes that are 0, or all but as large as its largest."""
    sizes = update.abs()
    return float(((sizes == 0) | (sizes > sizes.max() * (1 - _SAME_SIZE))).double().mean())


def _filter_cause(site: Site, found: Output) -> str | None:
    """Return the remedy for updates that a filter changed before they left the site."""
    names = sorted({name for update in site.updates for name in update.filters})
    if "PercentilePrivacy" in names or (not names and found["cut"][-1] > _LEAST_CUT):
        return (
            "Their small changes are dropped or their large ones cut, as by NVFlare's "
            "PercentilePrivacy. Give its keys in a defence named percentile-privacy."
        )
    if names:
        return f"They passed through {listing(names)}. Describe that as a defence in the spec."
    return None


def _likely_cause(found: Output) -> str:
    length, to_held_out, between = (
        float(found[k][-1]) for k in ("length", "to_held_out", "between")
    )
    if to_held_out < 1.2 and between > 0.9 and 0.6 < length < 1.6:
        return f"Training on the held-out records comes as near, {_OTHER_MEMBERS}"
    if not 1 / _OTHER_LENGTH < length < _OTHER_LENGTH:
        return (
            f"They are {length:.2g} times as long, so check the optimiser, the learning rate, the "
            "epochs, the batch size and the scaling of the inputs, or set federation.train."
        )
    return (
        "They point another way, so check the preprocessing, such as model.normalize, the order of "
        "site.classes, and any augmentation or class weights, or set federation.train."
    )


def _why_untestable(site: Site) -> str | None:
    if site.training is None:
        return "needs a [federation] table to be held against"
    if site.recording.manifest.global_only or not _rounds(site):
        return "holds no update of this site"
    return None


def _rounds(site: Site) -> tuple[int, ...]:
    """Choose late rounds in which the site trained, since the first has the least power."""
    sent = [
        entry.number
        for entry in site.recording.entries
        if entry.unlearning is None and any(u.site == site.index and u.model for u in entry.updates)
    ]
    count = min(_MOST_ROUNDS, max(2, len(sent) // 4))
    return tuple(sent[len(sent) // 2 :][:: -max(1, len(sent) // 2 // count)][:count][::-1])


def _rounding(site: Site) -> float:
    model = next(update.model for update in site.updates if update.model)
    arrays = site.recording.folder.read_model(model).values()
    return max(torch.finfo(a.dtype).eps for a in arrays if a.is_floating_point()) / 2

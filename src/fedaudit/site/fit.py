"""Whether a site's spec describes the training that was recorded.

From a recorded round's starting model, the listed records are trained on several times as the spec
says. If the spec is right, the recorded update is one more draw of the same kind.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy.special import stdtrit
from torch import Tensor

from fedaudit.audit.sweep import arm_specs
from fedaudit.federation.defense import Defense
from fedaudit.federation.network import Network
from fedaudit.federation.records import Records
from fedaudit.federation.round import Round
from fedaudit.federation.simulator import train_clients
from fedaudit.federation.training import ClientFit
from fedaudit.jobs.job import Effort, Job, Output
from fedaudit.jobs.runner import Runner
from fedaudit.questions.game import CoverageGap, Judgement
from fedaudit.questions.results import Control
from fedaudit.site.federations import RecordedRun, site_recipe
from fedaudit.site.site import Site
from fedaudit.sources.recipe import Recipe
from fedaudit.support.arrays import Floats
from fedaudit.support.seeding import derive_seed

_DRAWS = 4
_MOST_ROUNDS = 3
_FLOOR = 0.03
"""Of an update's length: what two machines may differ by, where training has no randomness."""
_LEAST_MISFIT = 1.15
_DEVIATIONS = 3.5
_OTHER_LENGTH = 1.25
_FALSE_ALARM = 0.005
_UNTESTED = (
    "The spec could not be tested against the recording, which {}. A wrong list of members would "
    "hide a leak, so there is no pass."
)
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
    source: RecordedRun
    rounds: tuple[int, ...]
    rounding: float
    """The relative precision of the recorded arrays."""
    seed: int

    def run(self, inputs: Sequence[Output], device: str) -> Output:
        network, source = self.recipe.network(self.seed, device), self.source
        states: list[dict[str, Any]] = [{} for _ in range(_DRAWS + 1)]
        rows: list[dict[str, Any]] = []
        for played in source.recording.rounds(source.model.pack, source.site):
            is_judged = played.number in self.rounds
            # A client that keeps state, such as an optimiser, has to go through every round.
            if played.senders and (is_judged or any(states) or self._may_keep_state(rows)):
                row = self._compared(network, played, states)
                rows += [row] if is_judged else [{}] * (not rows)
            if played.number >= self.rounds[-1]:
                break
        rows = [row for row in rows if row]
        return {name: np.array([row[name] for row in rows]) for name in (rows or [{}])[0]}

    def effort(self) -> Effort:
        draws = (_DRAWS + 1) * len(self.rounds)
        return Effort(self.recipe, federations=draws / self.recipe.federation.rounds)

    def _may_keep_state(self, rows: Sequence[object]) -> bool:
        return self.recipe.own_loop is not None and not rows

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
            "leads": ((draws[1:] - real) @ own / own.norm() / floor).nan_to_num().tolist(),
        }

    def _trained(self, network: Network, fits: Sequence[ClientFit]) -> Tensor:
        training = self.recipe.setup.training(self.recipe.defenses)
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
    """1 for one more draw of the same kind, however much or little they spread."""
    expected = float(draws.var(dim=0).sum()) * (1 + 1 / len(draws))
    missed = float((update - draws.mean(dim=0)).square().sum())
    return math.sqrt((missed + floor**2) / (expected + floor**2 or 1.0)) or 1.0


@dataclass(frozen=True)
class Fit:
    judgement: Judgement
    defenses: tuple[Defense, ...] = ()
    """Those of the spec under which the site's training fits."""


def fit_of(site: Site, runner: Runner) -> Fit:
    """A spec that does not fit keeps every observer from a pass. What is found still fails."""
    if reason := _why_untestable(site):
        return _untested(reason)
    source, rounds, rounding = RecordedRun.of(site), _rounds(site), _rounding(site)
    jobs = [
        FitJob(site_recipe(site, defenses), source, rounds, rounding, site.spec.seed)
        for defenses in _client_defenses(site)
    ]
    outputs = runner.run(jobs)
    if not all(outputs[job] for job in jobs):
        return _untested("holds no usable update of this site")
    best = min(jobs, key=lambda job: _excess(outputs[job]))
    distance = f"{_mean(outputs[best]['ratio']):.1f} times as far from those that the spec gives"
    if _excess(outputs[best]) > 0:
        reason = (
            f"The spec does not fit the recording: the site's updates lie {distance} as those lie "
            f"from each other. {_likely_cause(outputs[best])}"
        )
    elif _lacks_the_members(outputs[best]["leads"]):
        reason = (
            "The spec does not fit the recording: the site's updates show less of the listed "
            f"records than the spec's own do, {_OTHER_MEMBERS} If that is right, check the "
            "training."
        )
    else:
        detail = f"The recorded updates lie {distance} as those lie from each other."
        control = Control(question="membership", kind="fit", held=True, detail=detail)
        return Fit(Judgement(controls=[control]), best.recipe.defenses)
    gap = CoverageGap("membership", "outsider", reason)
    return Fit(Judgement(gaps=[gap], warnings=[reason]), best.recipe.defenses)


def _untested(reason: str) -> Fit:
    gap = CoverageGap("membership", "outsider", _UNTESTED.format(reason), yields_to_proof=True)
    return Fit(Judgement(gaps=[gap]))


def _lacks_the_members(leads: Floats) -> bool:
    """A noisy spec covers any update in distance, and yet little of its noise lies along one line.

    The leads are in units of what two machines may differ by.
    """
    rounds, draws = leads.shape
    error = math.sqrt(leads.var(axis=1, ddof=1).mean() * (1 + 1 / draws) / rounds)
    return bool(leads.mean() > max(1.0, stdtrit(rounds * (draws - 1), 1 - _FALSE_ALARM) * error))


def _mean(ratios: Floats) -> float:
    return float(np.exp(np.log(ratios).mean()))


def _excess(found: Output) -> float:
    """Above 0 for a misfit. Where a few directions carry the noise, a draw's ratio varies much."""
    logs = np.nan_to_num(np.log(found["ratio"]), nan=np.inf)
    error = float(np.nan_to_num(np.log(found["usual"])).std(ddof=1)) / math.sqrt(len(logs))
    allowed = max(math.log(_LEAST_MISFIT), _DEVIATIONS * error)
    # A spec with too much noise spreads widely enough to cover any update, but its own are longer.
    length = abs(math.log(_mean(found["length"]) or 1e-9)) - math.log(_OTHER_LENGTH) - allowed
    return max(float(logs.mean()) - allowed, length)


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
    if "federation" not in site.spec.model_fields_set:
        return "needs a [federation] table to be held against"
    if site.recording.manifest.global_only or not _rounds(site):
        return "holds no update of this site"
    return None


def _rounds(site: Site) -> tuple[int, ...]:
    """The last ones in which the site trained, since the first has the least power."""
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


def _client_defenses(site: Site) -> Iterator[tuple[Defense, ...]]:
    """No defence, and then each of the spec's that changes what a client does."""
    seen = set()
    for arm in arm_specs(site.spec.model_copy(update={"sweep": {}})):
        own = tuple(d for d in arm.defenses if d.changes_training and not d.changes_aggregation)
        if (key := tuple(defense.fingerprint for defense in own)) not in seen:
            seen.add(key)
            yield own

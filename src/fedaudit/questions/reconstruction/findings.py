"""Turning the guesses at several updates into one attack's finding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from fedaudit.federation.guarantee import Observer
from fedaudit.jobs.job import Output
from fedaudit.questions.game import Flag, Judgement, gated_metrics
from fedaudit.questions.results import Finding, Part
from fedaudit.sources.jobs import FederationJob
from fedaudit.stats.rates import bounded_mean, difference
from fedaudit.support.arrays import Bools, Floats, Ints
from fedaudit.support.estimate import Estimate

NEARER = {"rebuilt": 1 - 1e-4, "copied": 0.1}
"""How much of the distance to the attacker's nearest record a guess may be off by."""
_MOST_CLIENTS_SHOWN = 20
_MANY_TOKENS = 0.1
_SATURATED = 0.7


@dataclass(frozen=True, eq=False)
class Attacked:
    """Each candidate that was attacked in a federation, by the nearest guess in any round."""

    ratio: Floats
    is_member: Bools
    holders: Ints
    clusters: Ints
    """The candidates of one client in one federation share their updates."""
    quality: dict[str, Floats]

    @classmethod
    def of(cls, results: Sequence[tuple[FederationJob, Output]]) -> Self | None:
        """Join the outputs of one attack's jobs. Return None if none of them made guesses."""
        results = [(target, output) for target, output in results if "at" in output]
        if not results:
            return None
        targets = list(dict.fromkeys(target for target, _ in results))
        candidates = targets[0].candidate_set
        places = np.concatenate([targets.index(t) * len(candidates) + o["at"] for t, o in results])

        def joined(name: str) -> Floats:
            return np.concatenate([o.get(name, np.full(len(o["at"]), np.nan)) for _, o in results])

        order = np.lexsort((joined("ratio"), places))
        best = order[np.unique(places[order], return_index=True)[1]]
        federation, at = np.divmod(places[best], len(candidates))
        names = {name for _, output in results for name in output if name.startswith("quality/")}
        holders = candidates.holders[at]
        return cls(
            joined("ratio")[best],
            np.array([target.mask for target in targets])[federation, at],
            holders,
            federation * (holders.max() + 1) + holders,
            {name.removeprefix("quality/"): joined(name)[best] for name in sorted(names)},
        )

    def share(self, metric: str, confidence: float = 0.95, among: Bools | None = None) -> Estimate:
        """Return a metric's share among the members, less its share among the non-members.

        Very many guesses come near the non-members too, which cancels `rebuilt`. A copy is rebuilt
        all the same, so that figure is never below `copied`.
        """
        own = self._excess(metric, confidence, among)
        if metric != "rebuilt" or own.value is None:
            return own
        copied = self._excess("copied", confidence, among)
        pairs = (own.value, copied.value), (own.low, copied.low), (own.high, copied.high)
        value, low, high = (None if a is None or b is None else max(a, b) for a, b in pairs)
        return Estimate(value, low, high)

    @property
    def is_saturated(self) -> bool:
        """Whether so many non-members count as rebuilt that the members cannot stand out."""
        strangers = self.ratio[~self.is_member] < NEARER["rebuilt"]
        return bool(strangers.sum() > _SATURATED * len(strangers))

    def _excess(self, metric: str, confidence: float, among: Bools | None) -> Estimate:
        values = self.quality[metric] if metric in self.quality else self.ratio < NEARER[metric]
        known = ~np.isnan(values) & (True if among is None else among)
        sides = (
            bounded_mean(1.0 * values[side], (0, 1), self.clusters[side], confidence)
            for side in (known & self.is_member, known & ~self.is_member)
        )
        return difference(*sides)


def judge_guesses(
    name: str, observer: Observer, attacked: Attacked, client_names: Sequence[str]
) -> Judgement:
    """Return one attack's finding, overall and for each client, with the checks that it fails."""
    has_tokens = "rare_tokens" in attacked.quality
    names = [*NEARER, "rare_tokens"] if has_tokens else NEARER
    metrics = {metric: attacked.share(metric) for metric in names}
    holders = np.unique(attacked.holders).tolist() if len(client_names) > 1 else []
    by_client = {client_names[holder]: attacked.holders == holder for holder in holders}
    parts = [
        Part(
            name=client,
            metrics={metric: attacked.share(metric, among=own) for metric in NEARER},
            members=int((own & attacked.is_member).sum()),
            non_members=int((own & ~attacked.is_member).sum()),
        )
        for client, own in by_client.items()
    ]
    sides = {"members": attacked.is_member, "non_members": ~attacked.is_member}
    finding = Finding(
        question="reconstruction",
        observer=observer,
        attack=name,
        metrics=metrics,
        covers="the draw of records for these updates, and not the training",
        members=int(attacked.is_member.sum()),
        non_members=int((~attacked.is_member).sum()),
        clients=sorted(parts, key=lambda p: -(p.metrics["rebuilt"].low or 0))[:_MOST_CLIENTS_SHOWN],
        details={
            f"{figure}_of_{side}": float(np.nanmean(values[chosen]))
            for figure, values in attacked.quality.items()
            for side, chosen in sides.items()
            if np.isfinite(values[chosen]).any()
        },
    )
    sample = len(attacked.ratio)
    judgement = Judgement.of(finding, {"rebuilt": partial(attacked.share, "rebuilt")}, sample)
    for client, own in by_client.items():
        interval = partial(attacked.share, "rebuilt", among=own)
        (figure,) = gated_metrics(finding, {"rebuilt": interval}, sample, client)
        judgement.gated.append(replace(figure, only_fails=True))
    if attacked.is_saturated:
        reason = (
            f"The guesses of {name} come near most non-members too, so only exact copies can show. "
            "Hold out more test records, which the attacker's own are drawn from."
        )
        judgement.flags.append(Flag("guesses-discriminate", reason, "reconstruction", observer))
    if has_tokens and ((found := metrics["rare_tokens"]).low or 0) > _MANY_TOKENS:
        reason = (
            f"The {observer} reads {found.value:.0%} of the records' rare words or codes from the "
            "weights. A better attack may put them together."
        )
        judgement.flags.append(Flag("rare-tokens-kept", reason, "reconstruction", observer))
    return judgement


def judge_counts(name: str, observer: Observer, outputs: Sequence[Output]) -> Judgement:
    """Return the finding of `label-counts`. The question `mix` holds such a leak to a limit."""
    right, prior = (
        [float(o[k]) for o in outputs] for k in ("labels_counted", "labels_by_guessing")
    )
    finding = Finding(
        question="reconstruction",
        observer=observer,
        attack=name,
        metrics={"labels_counted": bounded_mean(right, (0, 1))},
        unit="trial",
        members=len(right),
        details={"labels_counted_by_guessing": float(np.mean(prior))},
    )
    if not (finding.metrics["labels_counted"].low or 0) > np.mean(prior):
        return Judgement([finding])
    warning = (
        "The updates show how many records of each class a site trained on, such as its rate of an "
        "outcome. No ε for records or patients hides that. To hold it to a limit, simulate [mix]."
    )
    return Judgement([finding], warnings=[warning])

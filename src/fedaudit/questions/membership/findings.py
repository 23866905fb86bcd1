"""Turning one attack's scores into its finding, and the figures that a policy reads."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from fedaudit.questions.game import GatedMetric, Interval, Judgement, gated_metrics
from fedaudit.questions.results import Finding, Part, RocCurve
from fedaudit.sources.jobs import FederationJob
from fedaudit.sources.positions import AttackAssignment
from fedaudit.sources.scoring import has_both_sides
from fedaudit.stats.metrics import ScoreMetrics
from fedaudit.stats.ranking import Ranking
from fedaudit.stats.rates import f1
from fedaudit.support.arrays import Array, Bools, Floats, Ints
from fedaudit.support.estimate import Estimate

_UNRESOLVED = Estimate(None, None, None)
_MOST_EXPOSED_SHARE, _FEWEST_EXPOSED = 0.02, 100


@dataclass(frozen=True, eq=False)
class Truth:
    """What only the judge knows. `mask` and `judged` have a row for each target."""

    mask: Bools
    judged: Bools
    """False for the candidates of a client that was never heard, who cannot have been members."""
    labels: Ints
    holders: Ints
    units: Ints
    has_groups: bool = False
    client_names: Sequence[str] = ()
    """Without them, the finding is not broken down by client."""
    class_names: Sequence[str] = ()
    class_column: str = ""
    """What the user's data calls the label."""
    min_cell: int = 0
    """A class or a real site with fewer members or non-members gets no name and no figure."""
    has_real_sites: bool = False

    @classmethod
    def of(
        cls,
        targets: Sequence[FederationJob],
        judged: Bools,
        client_names: Sequence[str] = (),
    ) -> Self:
        candidates, dataset = targets[0].candidate_set, targets[0].recipe.dataset
        return cls(
            np.array([target.mask for target in targets]),
            judged,
            candidates.labels,
            candidates.holders,
            candidates.units,
            dataset.groups is not None,
            client_names,
            dataset.class_names,
        )

    def ranking(self, scores: Floats, chosen: Bools) -> Ranking | None:
        """Rank the chosen candidates under all targets. More targets add no new sample."""
        kept = self.judged & chosen
        if not has_both_sides(self.mask[kept]):
            return None
        return Ranking(scores[kept], self.mask[kept], self.clusters(kept))

    def rankings(self, scores: Floats, chosen: Bools, parts: Ints) -> dict[int, Ranking]:
        """Rank the chosen candidates part by part, leaving out a part that lacks a side."""
        kept = self.judged & chosen
        own = np.broadcast_to(parts, kept.shape)[kept]
        return Ranking.of_parts(scores[kept], self.mask[kept], self.clusters(kept), own)

    def is_too_few(self, ranking: Ranking | None) -> bool:
        """Tell whether a part has too few people for a report to show it."""
        sides = (ranking.member_units, ranking.non_member_units) if ranking else (0,)
        return min(sides) < self.min_cell

    def clusters(self, kept: Bools) -> Ints | None:
        is_plain = (
            len(self.mask) == 1 and not self.has_groups and self.units.max() + 1 == len(self.units)
        )
        return None if is_plain else np.broadcast_to(self.units, kept.shape)[kept]


@dataclass(frozen=True, eq=False)
class Scored:
    """An attack's results laid over all candidates, each from the best position on its holder."""

    scores: Floats
    guesses: Bools | None
    covered: Bools
    by_position: list[Floats]
    exposure: Floats | None = None

    @classmethod
    def of(
        cls, assignment: AttackAssignment, results: Mapping[str, Array], truth: Truth, rows: slice
    ) -> "Scored":
        """Lay out the results of `scoring.score` for these rows of its targets."""
        scores = np.full(truth.mask.shape, np.nan)
        guesses = np.zeros(truth.mask.shape, dtype=np.bool_)
        best = np.full(len(truth.holders), -np.inf)
        by_position, has_guesses, exposure = [], True, np.full(len(best), np.nan)
        clients = max(len(truth.client_names), int(truth.holders.max()) + 1)
        for index, position in enumerate(assignment.positions):
            at = position.select(truth.holders)
            by_position.append(np.full_like(scores, np.nan))
            by_position[-1][:, at] = results[f"{index}/scores"][rows]
            merit = _merits(assignment, index, results, clients)[truth.holders[at]]
            better = merit > best[at]
            best[at[better]] = merit[better]
            scores[:, at[better]] = by_position[-1][:, at[better]]
            if f"{index}/exposure" in results:
                exposure[at[better]] = results[f"{index}/exposure"][better]
            if has_guesses := has_guesses and f"{index}/guesses" in results:
                guesses[:, at[better]] = results[f"{index}/guesses"][rows][:, better]
        known = None if np.isnan(exposure).all() else np.nan_to_num(exposure)
        return cls(scores, guesses if has_guesses else None, np.isfinite(best), by_position, known)

    def is_finished(self, truth: Truth) -> bool:
        return not np.isnan(self.scores[truth.judged & self.covered]).any()

    def f1(self, truth: Truth) -> Estimate:
        if self.guesses is None:
            return _UNRESOLVED
        kept = truth.judged & self.covered
        return f1(self.guesses[kept], truth.mask[kept], truth.clusters(kept))


def _merits(
    assignment: AttackAssignment, index: int, results: Mapping[str, Array], clients: int
) -> Floats:
    """Rate a position for each client, by its success on the references or else by nearness."""
    position, merits = assignment.positions[index], np.zeros(clients)
    gaps = np.abs(np.array(position.holders) - (position.node or 0))
    nearness = -np.minimum(gaps, clients - gaps)
    merits[list(position.holders)] = results.get(f"{index}/calibration", nearness)
    return merits


def judge_attack(
    assignment: AttackAssignment,
    results: Mapping[str, Array],
    truth: Truth,
    more_metrics: Mapping[str, Estimate] | None = None,
    name: str | None = None,
    exposure: Floats | None = None,
) -> Judgement:
    """Return the finding and the gated figures of one attack, from the results of `scoring.score`.

    `exposure` picks the most exposed for an attack that has no measure of its own.
    """
    name, observer = name or assignment.attack.name, assignment.observer
    skipped = partial(Judgement.skipped, "membership", observer, name)
    scored = Scored.of(assignment, results, truth, slice(len(truth.mask)))
    if not scored.is_finished(truth):
        return skipped("some of its scores are not numbers, as after divergence")
    if (overall := truth.ranking(scored.scores, scored.covered)) is None:
        return skipped("its candidates were all in, or all out")
    groups = _group_ranking(scored.scores, scored.covered, truth) if truth.has_groups else None
    by_holder = list(_holders(assignment, scored, truth)) if truth.client_names else []
    clients: dict[str, Part] = {}
    for part, ranking in by_holder:
        if not (truth.has_real_sites and truth.is_too_few(ranking)):
            earlier = clients.get(part.name)
            clients[part.name] = max(earlier, part, key=_leak) if earlier else part
    of_labels = truth.rankings(scored.scores, scored.covered, truth.labels)
    by_class = {
        truth.class_names[label]: of_labels.get(label)
        for label in np.unique(truth.labels[scored.covered]).tolist()
    }
    classes = [_part(*pair) for pair in by_class.items() if not truth.is_too_few(pair[1])]
    exposed = _most_exposed(scored, truth, exposure)
    fpr, tpr = overall.curve()
    finding = Finding(
        question="membership",
        observer=observer,
        attack=name,
        metrics={
            **ScoreMetrics.of(overall).by_id(),
            **({"auc_most_exposed": exposed.auc()} if exposed else {}),
            "f1": scored.f1(truth),
            **(more_metrics or {}),
        },
        unit="group" if truth.has_groups else "record",
        covers=_covers(truth),
        members=overall.member_units,
        non_members=overall.non_member_units,
        groups=_part("whole groups", groups) if groups else None,
        clients=sorted(clients.values(), key=_leak, reverse=True),
        classes=sorted(classes, key=_leak, reverse=True),
        repeats=_repeats(scored, truth),
        roc=RocCurve(fpr=fpr.tolist(), tpr=tpr.tolist()),
        details={
            key.removeprefix("details/"): float(results[key])
            for key in results
            if key.startswith("details/") and np.isfinite(results[key])
        },
    )
    # The sample is always the whole, since that is what a user can raise.
    sample = len(np.unique(truth.units[scored.covered]))
    judgement = Judgement.of(finding, intervals_of(overall), sample)
    if groups:
        judgement.gated += gated_metrics(finding, intervals_of(groups), sample, "whole groups")
    judgement.gated += _gated_clients(finding, by_holder, truth, sample)
    if exposed:
        judgement.gated += gated_metrics(finding, {"auc_most_exposed": exposed.auc}, sample)
    judgement.gated += _gated_classes(finding, by_class, truth, sample)
    return judgement


def unit_exposure(exposure: Floats, units: Ints) -> Floats:
    """Return the exposure of each unit's records together, as if they were independent."""
    return np.sqrt(np.bincount(units, exposure**2))


def _most_exposed(scored: Scored, truth: Truth, usual: Floats | None) -> Ranking | None:
    """Rank the most exposed. The references alone choose them, blind to a target's coins."""
    if scored.exposure is not None:
        usual = scored.exposure + (0 if usual is None else usual * 1e-3)
    if usual is None:
        return None
    is_open = scored.covered & truth.judged.any(axis=0)
    present = np.unique(truth.units[is_open])
    count = max(_FEWEST_EXPOSED, round(_MOST_EXPOSED_SHARE * len(present)))
    order = np.argsort(-unit_exposure(usual, truth.units)[present], kind="stable")
    chosen = is_open & np.isin(truth.units, present[order[:count]])
    if truth.has_groups:
        return _group_ranking(scored.scores, chosen, truth)
    return truth.ranking(scored.scores, chosen)


def _gated_clients(
    finding: Finding, parts: Sequence[tuple[Part, Ranking | None]], truth: Truth, sample: int
) -> Iterator[GatedMetric]:
    for part, ranking in parts:
        auc = ranking.auc if ranking else lambda _: _UNRESOLVED
        (figure,) = gated_metrics(finding, {"auc": auc}, sample, part.label)
        if truth.has_real_sites and truth.is_too_few(ranking):
            figure = replace(figure, scope="a site too small to name", is_suppressed=True)
        yield figure


def _gated_classes(
    finding: Finding, rankings: Mapping[str, Ranking | None], truth: Truth, sample: int
) -> Iterator[GatedMetric]:
    column = f" of {truth.class_column}" if truth.class_column else ""
    for name, ranking in rankings.items() if len(rankings) > 1 else ():
        if ranking:
            is_rare = truth.is_too_few(ranking)
            scope = f"a class{column} too small to name" if is_rare else f"class {name}{column}"
            (figure,) = gated_metrics(finding, {"auc": ranking.auc}, sample, scope)
            yield replace(figure, only_fails=True, is_suppressed=is_rare)


def intervals_of(ranking: Ranking) -> dict[str, Interval]:
    """Return the metrics of a ranking that a policy can limit."""
    return {"auc": ranking.auc, "tpr_at_1pct_fpr": partial(ranking.tpr_at, 0.01)}


def _holders(
    assignment: AttackAssignment, scored: Scored, truth: Truth
) -> Iterator[tuple[Part, Ranking | None]]:
    """Rank each holder's candidates from each position, by record and then by whole group."""
    places = np.bincount(
        [holder for position in assignment.positions for holder in position.holders]
    )
    names, way = truth.client_names, "asking" if assignment.observer == "outsider" else "from"
    by_group = truth.has_groups and len(names) > 1
    for position, scores in zip(assignment.positions, scored.by_position, strict=True):
        is_heard = np.isin(truth.holders, position.holders) & truth.judged.any(axis=0)
        unfinished = truth.holders[is_heard & (np.isnan(scores) & truth.judged).any(axis=0)]
        chosen = is_heard & ~np.isin(truth.holders, unfinished)
        of_records = truth.rankings(scores, chosen, truth.holders)
        of_groups = _group_rankings(scores, chosen, truth, truth.holders) if by_group else {}
        for holder in np.unique(truth.holders[is_heard]).tolist():
            node = position.node if places[holder] > 1 else None
            place = None if node is None else f"{way} {names[node]}"
            ranking = of_records.get(holder)
            yield _part(names[holder], ranking, vantage=place), ranking
            if ranking and by_group:
                ranking = of_groups.get(holder)
                yield _part(names[holder], ranking, vantage=place, of_groups=True), ranking


def _repeats(scored: Scored, truth: Truth) -> list[Part]:
    rows = np.arange(len(truth.mask))[:, None]
    return [
        _part(f"repeat {row + 1}", truth.ranking(scored.scores, scored.covered & (rows == row)))
        for row in range(len(rows) if len(rows) > 1 else 0)
    ]


def _group_ranking(scores: Floats, chosen: Bools, truth: Truth) -> Ranking | None:
    return _group_rankings(scores, chosen, truth, np.zeros_like(truth.holders)).get(0)


def _group_rankings(scores: Floats, chosen: Bools, truth: Truth, parts: Ints) -> dict[int, Ranking]:
    """Rank each part's whole groups, each by the mean score of its records there."""
    count, kept = int(truth.units.max()) + 1, truth.judged & chosen
    rows, records = np.nonzero(kept)
    cells = (parts[records].astype(np.int64) * len(kept) + rows) * count + truth.units[records]
    _, first, of_record = np.unique(cells, return_index=True, return_inverse=True)
    limit = np.finfo(np.float32).max
    means = np.bincount(of_record, scores[kept].clip(-limit, limit)) / np.bincount(of_record)
    firsts = records[first]
    return Ranking.of_parts(means, truth.mask[kept][first], truth.units[firsts], parts[firsts])


def _part(name: str, ranking: Ranking | None, **about: Any) -> Part:
    if ranking is None:
        return Part(name=name, metrics={"auc": _UNRESOLVED}, **about)
    return Part(
        name=name,
        metrics={"auc": ranking.auc(), "tpr_at_1pct_fpr": ranking.tpr_at(0.01)},
        members=ranking.member_units,
        non_members=ranking.non_member_units,
        **about,
    )


def _leak(part: Part) -> float:
    """Return how surely a part leaks. By the value alone, the smallest would look worst."""
    auc = part.metrics["auc"]
    return -1.0 if auc.low is None or auc.high is None else max(auc.low, 1 - auc.high)


def _covers(truth: Truth) -> str:
    unit = "groups" if truth.has_groups else "records"
    models = "this model" if len(truth.mask) == 1 else f"these {len(truth.mask)} models"
    return f"the draw of {unit} for {models}, and not the training"

"""Whether leakage has grown from one report to another, beyond what the intervals explain."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fedaudit.audit.measurements import (
    Measurement,
    Scope,
    gated_metrics,
    measure,
    metric_of,
    scopes,
)
from fedaudit.data.naming import listing, plural
from fedaudit.federation.guarantee import OBSERVERS, Guarantee, Observer
from fedaudit.questions.registry import QUESTIONS
from fedaudit.questions.results import ArmResult, AuditResult
from fedaudit.report.content.arms import UNDEFENDED, arm_label, context_of, utility_of
from fedaudit.report.content.tables import Entry, TextTable, estimate_entry
from fedaudit.report.formatting import first_few, setting, style_of

_ROWS_SHOWN = 20
_EPSILON_TOLERANCE = 1.01
_SCOPES = {"all": "", "groups": "whole groups", "client": "site", "class": "class"}


class _Key(NamedTuple):
    question: str
    observer: Observer
    attack: str
    target: str | None
    scope: Scope
    metric: str


@dataclass(frozen=True)
class Growth:
    """A figure that is higher in the new report than its interval explains."""

    arm: str
    scope: Scope
    old: Measurement
    new: Measurement


@dataclass
class Comparison:
    compared: int = 0
    grown: list[Growth] = field(default_factory=list)
    fallen: int = 0
    lost: list[str] = field(default_factory=list)
    """What the old report measured and the new one does not, so that growth could hide there."""
    doubts: list[str] = field(default_factory=list)
    """Why the new report's figures cannot show that nothing grew."""
    notes: list[str] = field(default_factory=list)
    weakened: list[str] = field(default_factory=list)
    """Guarantees that are lost, refuted or larger."""

    @property
    def has_failed(self) -> bool:
        return bool(self.grown or self.weakened)

    @property
    def is_inconclusive(self) -> bool:
        return not self.has_failed and (bool(self.lost or self.doubts) or not self.compared)

    @property
    def headline(self) -> str:
        figures = plural(self.compared, "figure")
        if self.grown:
            return f"Leakage has grown, in {len(self.grown):,} of {figures}."
        if self.weakened:
            return "A guarantee is weaker than it was."
        if not self.compared:
            return "Inconclusive: the reports have no figure of leakage in common."
        if self.lost:
            return "Inconclusive: the new report lacks figures that the old one has."
        if self.doubts:
            return "Inconclusive: the new report cannot show that nothing grew."
        return f"No growth beyond what the intervals explain, in {figures}."

    @property
    def lines(self) -> list[str]:
        lines = [*self.weakened, *self.lost, *dict.fromkeys(self.doubts)]
        if self.fallen:
            lines.append(f"Leakage has fallen in {plural(self.fallen, 'figure')}.")
        return first_few([*lines, *self.notes], _ROWS_SHOWN, "of the same kinds")

    @property
    def table(self) -> TextTable:
        shown = sorted(self.grown, key=lambda one: one.old.high - one.new.low)[:_ROWS_SHOWN]
        title = "What has grown" + (" most" if len(shown) < len(self.grown) else "")
        return TextTable(title, ["Arm", "Attack", "Figure", "Old", "New"], list(map(_row, shown)))


def compare(old: AuditResult, new: AuditResult) -> Comparison:
    """Compare two reports. A figure has grown if its new 95% interval is wholly above its old."""
    comparison = Comparison()
    pairs = list(_pairs(old.arms, new.arms))
    for before, after in pairs:
        label = " in place of ".join(dict.fromkeys((arm_label(new, after), arm_label(old, before))))
        _compare_arms(comparison, label, before, after)
        comparison.weakened += _weakened(label, before, after)
        comparison.doubts += _doubts(label, before, after)
        comparison.notes += _arm_notes(label, before, after)
    paired = {id(arm) for pair in pairs for arm in pair}
    for name, result in (("old", old), ("new", new)):
        alone = [arm for arm in result.arms if id(arm) not in paired]
        if labels := [arm_label(result, arm) for arm in alone]:
            matter = [arm for arm in old.arms if arm.decides] or old.arms
            is_missed = result is old and any(id(arm) not in paired for arm in matter)
            lines = comparison.lost if is_missed else comparison.notes
            lines.append(f"Only in the {name} report, and so not compared: {listing(labels, 5)}.")
    if old.verdict != new.verdict:
        comparison.notes.insert(
            0, f"The verdict was {old.verdict or 'none'}, and is {new.verdict or 'none'}."
        )
    if old.provenance.data_fingerprint != new.provenance.data_fingerprint:
        comparison.notes.append("The two audits ran on different data.")
    return comparison


def _pairs(
    old: Sequence[ArmResult], new: Sequence[ArmResult]
) -> Iterator[tuple[ArmResult, ArmResult]]:
    """Pair the arms of one name, and also the deciding arms, which say what is deployed."""
    earlier = _by_identity(old)
    for identity, arm in _by_identity(new).items():
        if identity in earlier:
            yield earlier[identity], arm
        if arm.decides and not (identity in earlier and earlier[identity].decides):
            deployed = [one for one in old if one.decides]
            if not deployed and identity not in earlier:
                deployed = [one for one in old if one.defense == UNDEFENDED]
            judged = (one for one in deployed if context_of(one) == context_of(arm))
            if replaced := next(judged, None):
                yield replaced, arm


def _by_identity(arms: Sequence[ArmResult]) -> dict[tuple[str, int], ArmResult]:
    """Index the arms by their name and settings, and then by their order."""
    seen: Counter[str] = Counter()
    found = {}
    for arm in arms:
        name = setting([arm.defense, sorted(arm.settings.items())])
        seen[name] += 1
        found[name, seen[name]] = arm
    return found


def _compare_arms(comparison: Comparison, label: str, old: ArmResult, new: ArmResult) -> None:
    before, after = _figures(old), _figures(new)
    unmatched: list[_Key] = []
    for key, now in after.items():
        if not (earlier := before.get(key) or _earlier_attacks(before, key)):
            if any(one.beats_chance(len(after) * len(now)) for one in now):
                unmatched.append(key)
            continue
        comparison.compared += 1
        ceiling, floor = max(earlier, key=lambda one: one.high), max(now, key=lambda one: one.low)
        if floor.low > max(ceiling.high, floor.chance):
            comparison.grown.append(Growth(label, key.scope, ceiling, floor))
        elif key.scope in ("client", "class") and (pair := _grown_part(earlier, now)):
            comparison.grown.append(Growth(label, key.scope, *pair))
        elif key in before and key.scope == "all" and floor.high < ceiling.low:
            comparison.fallen += 1
    # Another defence brings other attacks, so there it is whole questions that count as lost.
    is_same, asked = old.defense == new.defense, {key.question for key in after}
    # An attack that passes to a weaker observer is still the stronger one's.
    kept = {
        key._replace(observer=observer)
        for key in after
        for observer in OBSERVERS[OBSERVERS.index(key.observer) :]
    }
    gone = dict.fromkeys(
        _attack_name(key)
        for key in before
        if key.scope == "all"
        and _is_gated(key)
        and (key not in kept if is_same else key.question not in asked)
    )
    if gone:
        comparison.lost.append(f"For {label}, no longer measured: {listing(list(gone), 5)}.")
    if leaks := list(dict.fromkeys(map(_attack_name, unmatched))):
        comparison.notes.append(
            f"For {label}, a leak with no old figure to hold it against: {listing(leaks, 5)}."
        )


def _is_gated(key: _Key) -> bool:
    """Tell whether a policy can limit this figure. For an unknown question, any may be."""
    question = QUESTIONS.get(key.question)
    return question is None or any(metric.id == key.metric for metric in gated_metrics(question))


def _attack_name(key: _Key) -> str:
    return f"{key.attack} ({key.question}, {key.observer})"


def _grown_part(
    old: Sequence[Measurement], new: Sequence[Measurement]
) -> tuple[Measurement, Measurement] | None:
    """Find a site or class that has grown, though another's wide interval would hide it."""

    def name(one: Measurement) -> str:
        return one.part.name if one.part else ""

    ceilings = {name(one): one for one in sorted(old, key=lambda one: one.high)}
    grown = [
        (before, now)
        for now in new
        if (before := ceilings.get(name(now)))
        and now.widened(len(new))[0] > max(before.widened(len(new))[1], now.chance)
    ]
    return max(grown, key=lambda pair: pair[1].low - pair[0].high, default=None)


def _weakened(label: str, old: ArmResult, new: ArmResult) -> Iterator[str]:
    if new.refutations and not old.refutations:
        yield f"For {label}, the guarantee is now refuted. {new.refutations[0]}"
    held = [claim for claim in (new.guarantee, *new.other_guarantees) if claim]
    for claim in () if old.refutations else (old.guarantee, *old.other_guarantees):
        if claim and not any(_implies(other, claim) for other in held):
            alike = (x for x in held if (x.unit, x.relation) == (claim.unit, claim.relation))
            yield f"For {label}, the guarantee was {claim}, and is {next(alike, 'gone')}."
            return


def _implies(new: Guarantee, old: Guarantee) -> bool:
    """Tell whether the new guarantee is as strong as the old, but for the accountant's rounding."""
    return (
        (new.unit, new.relation) == (old.unit, old.relation)
        and new.epsilon <= old.epsilon * _EPSILON_TOLERANCE
        and new.delta <= old.delta
        and set(new.observers) >= set(old.observers)
    )


def _doubts(label: str, old: ArmResult, new: ArmResult) -> Iterator[str]:
    for control in new.controls:
        if not control.held:
            yield f"For {label}, the {control.kind} control for {control.question} did not hold."
    if new.gaps and not old.gaps:
        yield f"For {label}, less was tested. {new.gaps[0]}"


def _figures(arm: ArmResult) -> dict[_Key, list[Measurement]]:
    """Collect an arm's figures. All sites share a key, as do all classes, and repeats have none."""
    figures: dict[_Key, list[Measurement]] = {}
    for finding in arm.findings:
        about = (finding.question, finding.observer, finding.attack, finding.target)
        for scope, part in () if finding.is_baseline else scopes(finding):
            for metric_id in () if scope == "repeat" else (part or finding).metrics:
                key, metric = _Key(*about, scope, metric_id), metric_of(finding.question, metric_id)
                is_compared = metric.chance is not None or _is_gated(key)
                if is_compared and (found := measure(finding, part, metric)):
                    figures.setdefault(key, []).append(found)
    return figures


def _earlier_attacks(figures: dict[_Key, list[Measurement]], new: _Key) -> list[Measurement]:
    """Return what a new attack is compared with: all that its observer could do before."""
    return [
        one
        for key, found in figures.items()
        if (key.question, key.scope, key.metric) == (new.question, new.scope, new.metric)
        and OBSERVERS.index(key.observer) <= OBSERVERS.index(new.observer)
        for one in found
    ]


def _arm_notes(label: str, old: ArmResult, new: ArmResult) -> Iterator[str]:
    if (
        old.guarantee
        and new.guarantee
        and new.guarantee.epsilon * _EPSILON_TOLERANCE < old.guarantee.epsilon
    ):
        yield f"For {label}, the guarantee is now {new.guarantee}."
    before, after = utility_of(old), utility_of(new)
    if before.id != after.id:  # Such as accuracy and AUROC, for classes of unequal size.
        before, after = (utility_of(arm.model_copy(update={"utility": None})) for arm in (old, new))
    if after.is_worse(after.worst_and_best[1], before.worst_and_best[0]):
        values = " to ".join(after.style.value(one.estimate.value) for one in (before, after))
        yield f"For {label}, {after.name} {'fell' if after.sign > 0 else 'rose'} from {values}."
    if added := {one.question for one in new.findings} - {one.question for one in old.findings}:
        yield f"For {label}, newly asked and so not compared: {listing(sorted(added))}."


def _row(growth: Growth) -> list[Entry]:
    old, new, style = growth.old.finding, growth.new.finding, style_of(growth.new.metric)
    part = growth.new.part if growth.scope in ("client", "class") else None
    figure = [growth.new.metric.title, _SCOPES[growth.scope], part.label if part else ""]
    return [
        Entry(growth.arm),
        Entry(", ".join(filter(None, [new.attack, new.question, new.observer, new.target]))),
        Entry(", ".join(filter(None, figure))),
        estimate_entry(growth.old.estimate, style, "" if old.attack == new.attack else old.attack),
        estimate_entry(growth.new.estimate, style),
    ]

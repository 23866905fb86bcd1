"""What each observer learns, in plain words for a reader who knows none of the metrics."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from fedaudit.audit.evidence import Leak, missed_planted_leak
from fedaudit.audit.measurements import (
    Measurement,
    attack_findings,
    gated_metrics,
    limit_of,
    surest,
)
from fedaudit.federation.guarantee import OBSERVERS, Observer
from fedaudit.questions.question import Phrases, Question
from fedaudit.questions.results import AuditResult
from fedaudit.report.content.arms import Arms, ArmSummary, worst_leak
from fedaudit.report.formatting import (
    AGAINST_POLICY,
    capitalised,
    evidence_words,
    group_noun,
    joined,
    many,
    observer_name,
    of_100,
    sentence,
    style_of,
    unit_noun,
)
from fedaudit.support.estimate import Estimate

_PEOPLE = ("patient", "person", "people", "subject", "customer", "user", "participant")
_FEW_TRIALS, _FEW_UNITS = 30, 100
_DOUBTS = {
    "possible-leak": "With so many attacks tried, chance could explain that.",
    "partly-tested": "Part of the audit could not be done, so a leak is not ruled out.",
    "no-chance-level-known": "So a leak is not ruled out.",
}


@dataclass(frozen=True)
class Statement:
    """What one observer learns, and any stronger ones who learn no more."""

    observers: tuple[Observer, ...]
    leak: Leak
    summary: ArmSummary
    sentences: list[str]
    limit: float | None
    """The policy's limit, on the scale of the figure in the first sentence."""
    where: str = ""
    """Which arm it is about, where the statements are about several."""

    @property
    def who(self) -> str:
        return capitalised(joined(map(observer_name, self.observers)))

    @property
    def heading(self) -> str:
        verdict = f", {AGAINST_POLICY[self.leak.verdict]}" if self.leak.verdict else ""
        return f"{self.who}: {evidence_words(self.leak.level).lower()}{verdict}."

    @property
    def text(self) -> str:
        return " ".join(
            [f"Worst for {self.where}.", *self.sentences] if self.where else self.sentences
        )


def statements_of(result: AuditResult, arms: Arms, question: Question) -> list[Statement]:
    """Say what each observer learns in the worst of these arms."""
    statements: list[Statement] = []
    for observer in OBSERVERS:
        if (worst := worst_leak(arms, question, observer)) is None:
            continue
        leak, one = worst
        lines = _sentences(leak, one, result.group_name)
        elsewhere = list(_higher_elsewhere(arms, leak, result.group_name))
        last = statements[-1] if statements else None
        if (
            last
            and last.summary is one
            and replace(last.leak, observer=observer) == leak
            and list(_higher_elsewhere(arms, last.leak, result.group_name)) == elsewhere
        ):
            statements[-1] = replace(last, observers=(*last.observers, observer))
            continue
        shown = leak.leading
        limit = limit_of(result.policy, shown.metric) if shown and leak.verdict else None
        if shown and limit is not None:
            limit += shown.score.chance - shown.chance
        statements.append(Statement((observer,), leak, one, lines + elsewhere, limit))
    return statements


def _sentences(leak: Leak, summary: ArmSummary, group_name: str | None) -> list[str]:
    """Describe a leak, the weightiest sentence first."""
    if leak.main is None or (leading := leak.leading) is None:
        findings = attack_findings(summary.arm, leak.question, leak.observer)
        if skipped := next((finding.skipped for finding in findings if finding.skipped), None):
            return [sentence(f"No attack finished: {skipped}")]
        return ["No attack gave a figure that can be set against guessing, so nothing is known."]
    lines = [_phrase(leading, "statement", group_name, who=observer_name(leak.observer))]
    if (leak.worst_client or leak.worst_class) and not leading.beats_chance():
        where = "at one site" if leak.worst_client else "in one class"
        lines[0] += f" That average hides a leak {where}."
    plain = summary.undefended and summary.undefended.leak(leak.question, leak.observer)
    before = plain.strongest.get(leading.metric.id) if plain else None
    if before and (before.part is None) == (leading.part is None):
        lines.append(f"With no defence it {_phrase(before, 'result', group_name)}.")
    others = (leak.strongest.get(metric.id) for metric in leak.question.metrics)
    lines += [_phrase(one, "statement", group_name) for one in others if one and one is not leading]
    worst_parts = {"At the worst site": leak.worst_client, "In the worst class": leak.worst_class}
    for where, worst in worst_parts.items():
        if worst and worst.part:
            name = ", ".join(filter(None, (worst.part.name, worst.part.vantage)))
            whom = f", for whole {many(group_noun(group_name))}" if worst.part.of_groups else ""
            lines.append(f"{where}, {name}, it {_phrase(worst, 'full_result', group_name)}{whom}.")
    if missed_planted_leak(summary.arm, leak.question) and leak.level == "not-tested":
        lines.insert(0, "The audit missed a planted leak, so to find none here shows nothing.")
    elif leak.level == "not-tested":
        lines.insert(0, "Guessing does so well here that a leak could not show.")
    if leak.answer == "proven":
        proven = "The guarantee keeps every attack within the limits, tried or not."
        return [*lines, proven, *_luck(leak, leak.strongest.values())]
    return [*lines, *_doubts(leak, leak.too_wide or leak.main, group_name)]


def statement_of(measured: Measurement, group_name: str | None) -> str:
    """Put one figure into a whole sentence about the observer who reached it."""
    return _phrase(measured, "statement", group_name, observer_name(measured.finding.observer))


def plain_facts(leak: Leak, group_name: str | None, label: str | None) -> list[str]:
    """State the most serious facts of a leak. `label` is the column of classes."""
    if leak.leading is None:
        return []
    who = observer_name(leak.observer)
    facts = [_phrase(leak.leading, "statement", group_name, who)]
    if leak.answer == "proven":
        return [*facts, *_luck(leak, [leak.leading])]
    for worst in filter(None, (leak.worst_client, leak.worst_class)):
        name = worst.part.name if worst.part else ""
        if worst is leak.worst_client:
            among = f" at site {name}" if name.isdigit() else f" at {name}"
        else:
            among = f" whose {label} is {name}" if label else f" labelled “{name}”"
        facts.insert(0, _phrase(worst, "statement", group_name, who, among))
    worst_off = (one for one in leak.strongest.values() if one.metric.is_of_the_worst_off)
    average = leak.main.value if leak.main else 0
    others = (one for one in worst_off if one is not leak.leading and one.value > average)
    return facts + [_phrase(one, "statement", group_name, who) for one in others]


def _luck(leak: Leak, shown: Iterable[Measurement]) -> Iterator[str]:
    """Explain a figure that lies above a proven bound without refuting it."""
    if any(one.value > leak.bounds.get(one.metric.id, 1) for one in shown):
        yield (
            "A figure here is above the proven bound, by no more than luck explains in the best "
            "of many attacks on a sample of this size."
        )


def _phrase(
    measured: Measurement, kind: str, group_name: str | None, who: str = "it", among: str = ""
) -> str:
    """Fill in one of the metric's `Phrases`. Only a `result` goes without its interval."""
    shown, metric, part = measured.score, measured.metric, measured.part
    # The phrases of a lead speak of its score, so they do not fit where that is missing.
    phrases = Phrases() if metric.lead_of and shown is measured else metric.phrases
    estimate = Estimate(shown.value, None, None) if kind == "result" else shown.estimate
    is_grouped = part is not None and (part.of_groups or part is measured.finding.groups)
    units = many(group_noun(group_name) if is_grouped else "record")
    target, is_known = measured.finding.target or "the site", metric.chance is not None
    template: str = getattr(phrases, kind)
    return template.format(
        who=who,
        title=metric.title,
        units=units + among,
        which="who" if units.startswith(_PEOPLE) else "that",
        target=f"site {target}" if target.isdigit() else target,
        value=style_of(metric).whole(estimate),
        count=of_100(estimate),
        chance=style_of(metric).value(shown.chance) if is_known else "an unknown figure",
        chance_count=of_100(Estimate(shown.chance, None, None)),
    )


def _higher_elsewhere(arms: Arms, shown: Leak, group_name: str | None) -> Iterator[str]:
    """Name other arms that are worse than the shown one by a further metric."""
    leaks = [(one, leak) for one in arms if (leak := one.leak(shown.question, shown.observer))]
    for metric in gated_metrics(shown.question)[:-1]:
        found = [(one, own) for one, leak in leaks if (own := leak.strongest.get(metric.id))]
        worst, here = surest(own for _, own in found), shown.strongest.get(metric.id)
        if worst and worst.low > max(here.value if here else 0, worst.chance):
            where = next(one.label for one, own in found if own is worst)
            yield f"For {where}, it {_phrase(worst, 'full_result', group_name)}."


def _doubts(leak: Leak, main: Measurement, group_name: str | None) -> Iterator[str]:
    counted = main.part or main.finding
    if leak.question.states_coverage and main.finding.covers:
        yield sentence(f"This covers {main.finding.covers}")
    if leak.level in _DOUBTS:
        yield _DOUBTS[leak.level]
    sides = [side for side in (counted.members, counted.non_members) if side is not None]
    few = _FEW_TRIALS if main.finding.unit == "trial" else _FEW_UNITS
    noun = many(unit_noun("group" if main.part else main.finding.unit, group_name))
    if leak.level == "too-few-samples-to-tell" or min(sides, default=few) < few:
        size = "" if counted.members is None else f": {counted.members:,} {noun}"
        out = f" in and {counted.non_members:,} out" if len(sides) == 2 else ""
        yield f"The sample is small{size}{out}."
    for metric in gated_metrics(leak.question):
        if metric.phrases.if_unresolved and metric.id not in leak.strongest:
            needs = counted.metrics[metric.id].needs if metric.id in counted.metrics else None
            needed = metric.phrases.needed.format(units=noun)
            more = f": that takes {needs:,} {needed}" if needs else ""
            yield f"{metric.phrases.if_unresolved}{more}."

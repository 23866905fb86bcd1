"""Tables that are ready to print in any format, and those that set the arms side by side."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fedaudit.audit.evidence import Leak
from fedaudit.audit.measurements import (
    Measurement,
    Scope,
    attack_findings,
    measurements,
    strongest,
    surest,
)
from fedaudit.data.naming import listing
from fedaudit.federation.guarantee import MEANINGLESS_EPSILON, Observer, rounded_up
from fedaudit.questions.question import Question
from fedaudit.questions.results import ArmResult, AuditResult, Verdict
from fedaudit.report.content.advice import cheapest
from fedaudit.report.content.arms import (
    Arms,
    ArmSummary,
    has_defenses,
    observers_shown,
    questions_asked,
    worst_leak,
)
from fedaudit.report.formatting import (
    MISSING,
    Style,
    asking,
    bound_note,
    capitalised,
    evidence_words,
    fitting_style,
    group_noun,
    joined,
    many,
    number,
    sentence,
    style_of,
    unit_noun,
)
from fedaudit.support.estimate import Estimate
from fedaudit.support.exhibits import Table


@dataclass(frozen=True)
class Entry:
    """One cell of a table."""

    text: str = ""
    interval: str = ""
    note: str = ""
    """Small print, such as the attack that reached the figure."""
    verdict: Verdict | None = None
    alarm: str = ""
    """What the reader must not miss."""
    arm: int | None = None
    """The number of the arm to link to."""


@dataclass(frozen=True)
class TextTable:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Entry]]
    caption: str = ""


_OUTCOMES = {
    "failed": Entry(alarm="bars a pass"),
    "waived": Entry("settled by proof"),
    "note": Entry("a note"),
}


def estimate_entry(estimate: Estimate | None, style: Style, note: str = "") -> Entry:
    if estimate is None:
        return Entry(MISSING, note=note)
    return Entry(style.point(estimate), style.interval(estimate), note)


def exhibit_table(table: Table) -> TextTable:
    def entry(value: str | float | Estimate | None) -> Entry:
        if isinstance(value, Estimate):
            return estimate_entry(value, fitting_style(value))
        return Entry(
            value if isinstance(value, str) else MISSING if value is None else number(value)
        )

    rows = [list(map(entry, row)) for row in table.rows]
    return TextTable(table.title, table.columns, rows, table.caption)


def arms_table(result: AuditResult, arms: Arms) -> TextTable:
    """Give each arm a row: its verdict, its utility, and the strongest attack on each question."""
    questions, noun = questions_asked(arms), _arm_noun(result)
    has_verdict = any(one.arm.verdict for one in arms)
    best = cheapest(arms) if result.source == "simulation" and len(arms) > 1 else None
    all_decide = all(one.arm.decides for one in arms)
    rows = []
    for one in arms:
        roles = {"decides": one.arm.decides and not all_decide, "least cost": one is best}
        role = ", ".join(name for name, has in roles.items() if has)
        verdict = [Entry("" if one.arm.verdict else MISSING, "", role, one.arm.verdict)]
        figures = [_utility(one), *(_strongest(one, question) for question in questions)]
        guarantee = _guarantee(one.arm, result.group_name)
        rows.append([_arm_entry(one), *(verdict if has_verdict else []), *figures, guarantee])
    columns = [capitalised(joined(dict.fromkeys(one.utility.name for one in arms), "or"))]
    columns += [f"{question.title} {question.main_metric.title}" for question in questions]
    whom = " whom the policy judges" if result.policy else ""
    return TextTable(
        f"Each {noun.lower()}",
        [noun, *(["Verdict"] if has_verdict else []), *columns, "Guarantee"],
        rows,
        f"The strongest attack by any observer{whom}, with its 95% interval.",
    )


def observers_table(result: AuditResult, arms: Arms) -> TextTable:
    """Set the questions against the observers, with the worst of the arms in each cell."""
    observers = observers_shown(arms)
    rows = [
        [
            Entry(question.title, note=asking(question, result.group_name)),
            *(_observer_entry(result, arms, question, observer) for observer in observers),
        ]
        for question in questions_asked(arms)
    ]
    return TextTable("Questions and observers", ["Question", *map(capitalised, observers)], rows)


def worst_parts_table(result: AuditResult, arms: Arms, question: Question) -> TextTable | None:
    """Name the site and the class that are worst off in each arm."""
    wanted: dict[Scope, str] = {"all": "All records", "client": "Worst site"}
    wanted |= {"class": "Worst class", "groups": f"Whole {many(group_noun(result.group_name))}"}
    worst = {
        (one, scope): (surest if scope in ("client", "class") else strongest)(
            measurements(attack_findings(one.arm, question), question.main_metric, scope)
        )
        for one in arms
        for scope in wanted
    }
    found = [scope for scope in wanted if any(worst[one, scope] for one in arms)]
    if len(found) < 2:
        return None
    rows = [[_arm_entry(one), *(_part(worst[one, at], at) for at in found)] for one in arms]
    leaders = (best.finding for one in arms if (best := worst[one, "all"]))
    whole = (each for each in leaders if not (each.clients or each.classes or each.groups))
    unsplit = joined(dict.fromkeys(each.attack for each in whole))
    left_out = (
        f" The other columns leave out {unsplit}, which has no such figures." if unsplit else ""
    )
    return TextTable(
        "Who is worst off",
        [_arm_noun(result), *(wanted[scope] for scope in found)],
        rows,
        f"An average hides victims. This is the {question.name} {question.main_metric.title} of "
        "the strongest attack by any observer. The worst of many is high partly by chance, so mind "
        f"its interval.{left_out}",
    )


def controls_table(result: AuditResult, arms: Arms) -> TextTable:
    """List the controls, beginning with any that did not hold."""
    controls = [(one, control) for one in arms for control in one.arm.controls]
    has_several = len(arms) > 1
    rows = [
        [
            *([_arm_entry(one)] if has_several else []),
            Entry(control.kind.capitalize(), note=control.question),
            Entry("held") if control.held else Entry(alarm="did not hold"),
            Entry(sentence(control.detail)),
        ]
        for one, control in sorted(controls, key=lambda pair: pair[1].held)
    ]
    columns = [*([_arm_noun(result)] if has_several else []), "Control", "Result", "Detail"]
    return TextTable("Controls", columns, rows)


def checks_table(arms: Arms) -> TextTable:
    """List the checks that did not hold, each message once, the failed before the waived."""
    shared: dict[tuple[str, str, str], list[str]] = {}
    for one in arms:
        for check in one.arm.checks:
            if check.outcome in ("failed", "waived"):
                outcome = "note" if check.kind == "note" else check.outcome
                shared.setdefault((outcome, check.id, check.message), []).append(one.label)
    rows = [
        [
            Entry(name, note=listing(labels) if len(labels) < len(arms) else ""),
            _OUTCOMES[outcome],
            Entry(sentence(message)),
        ]
        for wanted in _OUTCOMES
        for (outcome, name, message), labels in shared.items()
        if outcome == wanted
    ]
    return TextTable("Checks", ["Check", "Outcome", "Detail"], rows)


def _arm_noun(result: AuditResult) -> str:
    if result.source == "recording":
        return "Site"
    return "Defence" if has_defenses(result) or len(result.arms) == 1 else "Setting"


def _arm_entry(one: ArmSummary) -> Entry:
    return Entry(one.label, arm=one.number)


def _attack_entry(measured: Measurement | None, *notes: str) -> Entry:
    if measured is None:
        return Entry(MISSING)
    turned = "reversed" if measured.is_reversed and measured.beats_chance() else ""
    note = ", ".join(filter(None, (measured.finding.attack, turned, *notes)))
    return estimate_entry(measured.estimate, style_of(measured.metric), note)


def _part(measured: Measurement | None, scope: Scope) -> Entry:
    entry = _attack_entry(measured)
    if measured and measured.part and scope != "groups":
        return replace(entry, note=f"{measured.part.label}, by {entry.note}")
    return entry


def _utility(one: ArmSummary) -> Entry:
    style, change = one.utility.style, ""
    if one.cost is not None:
        size, fell = style.difference(abs(one.cost)), one.cost * one.utility.sign > 0
        change = ("" if size == style.difference(0) else "−" if fell else "+") + size
    return replace(estimate_entry(one.utility.estimate, style, change), alarm=one.damage)


def _guarantee(arm: ArmResult, group_name: str | None) -> Entry:
    if (held := arm.guarantee) is None:
        return Entry("none")
    unit = unit_noun(held.unit, group_name)
    note = f"δ = {held.delta:g}, for a {unit}, against {joined(held.observers)}"
    alarm = "means nothing" if held.epsilon >= MEANINGLESS_EPSILON else ""
    alarm = "refuted" if arm.refutations else alarm
    return Entry(f"ε = {rounded_up(held.epsilon)}", note=note, alarm=alarm)


def _strongest(one: ArmSummary, question: Question) -> Entry:
    leaks = [leak for leak in one.leaks if leak.question is question]
    judged = [leak for leak in leaks if leak.verdict] or leaks
    main = judged[-1].main if judged else None
    if main is None:
        return Entry(MISSING)
    return _attack_entry(main, main.finding.observer, _bound(judged[-1], main))


def _bound(leak: Leak, measured: Measurement) -> str:
    return bound_note(leak.bounds.get(measured.metric.id), measured.metric)


def _observer_entry(result: AuditResult, arms: Arms, question: Question, who: Observer) -> Entry:
    if (worst := worst_leak(arms, question, who)) is None:
        return Entry(note="knows already" if who in question.known_to else "does not apply")
    leak, one = worst
    where = one.label if len(arms) > 1 else ""
    if (main := leak.main) is None:
        return Entry(evidence_words(leak.level), note=where, verdict=leak.verdict)
    grouped = f"by {group_noun(result.group_name)}" if main.part else ""
    target = "" if main.finding.target is None else f"target {main.finding.target}"
    entry = _attack_entry(main, grouped, target, where, _bound(leak, main))
    return replace(entry, text=f"{main.metric.title} {entry.text}", verdict=leak.verdict)

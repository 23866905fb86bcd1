"""Tables that set the arms, the questions and the observers side by side."""

from collections.abc import Sequence
from dataclasses import replace

from fedaudit.federation.guarantee import OBSERVERS, Observer
from fedaudit.questions.results import QUESTIONS, AuditResult, Question
from fedaudit.report.digest.advice import cheapest
from fedaudit.report.digest.grid import Entry, Grid, figure_entry
from fedaudit.report.digest.guarantees import guarantee_entry
from fedaudit.report.digest.leaks import Reading, Scope, attacks_of, readings, strongest, surest
from fedaudit.report.digest.standing import Standing, has_defences, worst_leak
from fedaudit.report.figures import MISSING, PERCENT, POINTS
from fedaudit.report.words import MAIN_METRIC, METRICS, asking, group_noun, joined, many


def arm_noun(result: AuditResult) -> str:
    if result.source == "recording":
        return "Site"
    return "Defence" if has_defences(result) or len(result.arms) == 1 else "Setting"


def arm_entry(one: Standing) -> Entry:
    return Entry(one.label, arm=one.number)


def reading_entry(reading: Reading | None, *notes: str) -> Entry:
    if reading is None:
        return Entry(MISSING)
    is_turned = reading.is_reversed and reading.beats_chance()
    attack = reading.finding.attack + (", reversed" if is_turned else "")
    note = ", ".join(filter(None, (attack, *notes)))
    return figure_entry(reading.estimate, METRICS[reading.metric].style, note)


def questions_asked(standings: Sequence[Standing]) -> list[Question]:
    asked = {leak.question for one in standings for leak in one.leaks}
    return [question for question in QUESTIONS if question in asked]


def observers_of(standings: Sequence[Standing], question: Question) -> list[Observer]:
    return [who for who in OBSERVERS if any(one.leak(question, who) for one in standings)]


def arms_table(result: AuditResult, standings: Sequence[Standing]) -> Grid:
    """A row an arm: its verdict, its accuracy, and the strongest attack on each question."""
    questions = questions_asked(standings)
    has_verdict = any(one.arm.verdict for one in standings)
    best = cheapest(standings) if result.source == "simulation" and len(standings) > 1 else None
    all_decide = all(one.arm.decides for one in standings)
    rows = []
    for one in standings:
        roles = ["decides"] * (one.arm.decides and not all_decide)
        roles += ["least cost"] * (one is best)
        verdict = Entry("" if one.arm.verdict else MISSING, "", ", ".join(roles), one.arm.verdict)
        rows.append(
            [
                arm_entry(one),
                *[verdict] * has_verdict,
                _accuracy(one),
                *(_strongest(one, question) for question in questions),
                guarantee_entry(one.arm),
            ]
        )
    columns = [f"{name.capitalize()} {METRICS[MAIN_METRIC[name]].title}" for name in questions]
    return Grid(
        f"Each {arm_noun(result).lower()}",
        [arm_noun(result), *["Verdict"] * has_verdict, "Accuracy", *columns, "Guarantee"],
        rows,
        "The strongest attack by any observer whom the policy judges, with its 95% interval."
        if result.policy
        else "The strongest attack by any observer, with its 95% interval.",
    )


def observer_grid(result: AuditResult, standings: Sequence[Standing]) -> Grid:
    """A row a question, and a column an observer, with the worst of the arms in each cell."""
    rows = [
        [
            Entry(question.capitalize(), note=asking(question, result.group_name)),
            *(_cell(result, standings, question, observer) for observer in OBSERVERS),
        ]
        for question in questions_asked(standings)
    ]
    return Grid("Questions and observers", ["Question", *map(str.capitalize, OBSERVERS)], rows)


def worst_parts(result: AuditResult, standings: Sequence[Standing]) -> Grid | None:
    """For membership, the site and the class that are worst off in each arm."""
    wanted: dict[Scope, str] = {"all": "All records", "client": "Worst site"}
    wanted |= {"class": "Worst class", "groups": f"Whole {many(group_noun(result.group_name))}"}
    worst = {
        (one, scope): (surest if scope in ("client", "class") else strongest)(
            readings(attacks_of(one.arm, "membership"), "auc", scope)
        )
        for one in standings
        for scope in wanted
    }
    found = [scope for scope in wanted if any(worst[one, scope] for one in standings)]
    if len(found) < 2:
        return None
    rows = [
        [arm_entry(one), *(_part(worst[one, scope], scope) for scope in found)] for one in standings
    ]
    leaders = (reading.finding for one in standings if (reading := worst[one, "all"]))
    whole = (each for each in leaders if not (each.clients or each.classes or each.groups))
    unsplit = joined(dict.fromkeys(each.attack for each in whole))
    return Grid(
        "Who is worst off",
        [arm_noun(result), *(wanted[scope] for scope in found)],
        rows,
        "An average hides victims. This is the membership AUC of the strongest attack by any "
        "observer. The worst of many is high partly by chance, so mind its interval."
        + f" The other columns leave out {unsplit}, which has no such figures."
        * bool(unsplit),
    )


def _part(reading: Reading | None, scope: Scope) -> Entry:
    entry = reading_entry(reading)
    if reading and reading.part and scope != "groups":
        return replace(entry, note=f"{reading.part.label}, by {entry.note}")
    return entry


def _accuracy(one: Standing) -> Entry:
    change = ""
    if one.cost is not None:
        size = POINTS.value(abs(one.cost))
        sign = "" if size == POINTS.value(0) else "−" if one.cost > 0 else "+"
        change = f"{sign}{size} points"
    return replace(figure_entry(one.arm.accuracy, PERCENT, change), alarm=one.damage)


def _strongest(one: Standing, question: Question) -> Entry:
    leaks = [leak for leak in one.leaks if leak.question == question]
    judged = [leak for leak in leaks if leak.verdict] or leaks
    main = judged[-1].main if judged else None
    return reading_entry(main, main.finding.observer if main else "")


def _cell(
    result: AuditResult, standings: Sequence[Standing], question: Question, observer: Observer
) -> Entry:
    if (worst := worst_leak(standings, question, observer)) is None:
        knows = (question, observer) == ("participation", "server")
        return Entry(note="knows already" if knows else "does not apply")
    leak, one = worst
    where = one.label if len(standings) > 1 else ""
    if leak.main is None:
        return Entry(leak.level.words, note=where, verdict=leak.verdict)
    target = leak.main.finding.target
    entry = reading_entry(
        leak.main,
        f"by {group_noun(result.group_name)}" if leak.main.part else "",
        "" if target is None else f"target {target}",
        where,
    )
    text = f"{METRICS[leak.main.metric].title} {entry.text}"
    return replace(entry, text=text, verdict=leak.verdict)

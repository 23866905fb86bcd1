"""A leak in plain words, for a reader who has never met an AUC."""

from fedaudit.questions.results import ArmResult, Finding
from fedaudit.report.digest.leaks import (
    RATE,
    Leak,
    Level,
    Reading,
    attacks_of,
    missed_planted_leak,
    read,
)
from fedaudit.report.digest.standing import Standing
from fedaudit.report.figures import of_100
from fedaudit.report.words import OBSERVER_NAMES, capitalised, group_noun, many, sentence
from fedaudit.support.estimate import Estimate

_PEOPLE = ("patient", "person", "people", "subject", "customer", "user", "participant")
_FEW_UNITS = {"record": 100, "group": 100, "trial": 30}


def leak_sentences(leak: Leak, standing: Standing, group_name: str | None) -> list[str]:
    """The weightiest statement first."""
    who = OBSERVER_NAMES[leak.observer]
    if leak.main is None or leak.lead is None:
        return [_why_untested(leak, standing.arm)]
    lines = [_stated(leak.lead, who, group_name), *_without_defence(leak, leak.lead, standing)]
    if (leak.client or leak.worst_class) and not leak.lead.beats_chance():
        lines[0] += (
            f" That average hides a leak {'at one site' if leak.client else 'in one class'}."
        )
    others = (one for one in (leak.main, leak.rate) if one and one is not leak.lead)
    lines += [_stated(one, "it", group_name) for one in others]
    for where, worst in (
        ("At the worst site", leak.client),
        ("In the worst class", leak.worst_class),
    ):
        if worst and worst.part:
            name = ", ".join(filter(None, (worst.part.name, worst.part.vantage)))
            figure = of_100(worst.estimate)
            whom = f", for whole {many(group_noun(group_name))}" * worst.part.of_groups
            lines.append(f"{where}, {name}, it picks right {figure} times in 100{whom}.")
    if leak.level is Level.NOT_TESTED:
        lines.insert(0, _why_void(leak, standing.arm))
    return lines + _doubts(leak, leak.vague or leak.main, group_name)


def higher_rate_sentence(rate: Reading, where: str, group_name: str | None) -> str:
    return f"For {where}, it identifies {of_100(rate.estimate)} of 100 {_noun(rate, group_name)}."


def _why_void(leak: Leak, arm: ArmResult) -> str:
    if missed_planted_leak(arm, leak.question):
        return "The audit missed a planted leak, so to find none here shows nothing."
    return "Guessing does so well here that a leak could not show."


def _stated(reading: Reading, who: str, group_name: str | None) -> str:
    if reading.finding.question == "participation":
        return _participation(reading, who)
    if reading.finding.question == "unlearning":
        return _unlearning(reading, who)
    noun, figure = _noun(reading, group_name), of_100(reading.estimate)
    if reading.metric == RATE:
        which = "who" if noun.startswith(_PEOPLE) else "that"
        return (
            f"Of 100 {noun} {which} were trained on, {who} identifies {figure}, "
            f"while wrongly naming 1 of 100 {which} were not."
        )
    return (
        f"Asked which of two {noun} was trained on, {who} picks right {figure} times in 100; "
        "guessing gives 50."
    )


def _without_defence(leak: Leak, lead: Reading, standing: Standing) -> list[str]:
    before = standing.undefended.leak(leak.question, leak.observer) if standing.undefended else None
    if before is None:
        return []
    reading = before.rate if lead.metric == RATE else before.main
    if reading is None or (reading.part is None) != (lead.part is None):
        return []
    if success := read(reading.finding, None, "asr"):
        return [f"With no defence it scores {_count(success.value)}."]
    figure = _count(reading.value)
    deed = f"identifies {figure}" if lead.metric == RATE else f"picks right {figure} times"
    return [f"With no defence it {deed}."]


def _participation(main: Reading, who: str) -> str:
    site = main.finding.target or "the site"
    site = f"site {site}" if site.isdigit() else site
    return (
        f"Asked which of two trainings {site} took part in, {who} picks right "
        f"{of_100(main.estimate)} times in 100; guessing gives 50."
    )


def _unlearning(main: Reading, who: str) -> str:
    lead = of_100(main.estimate)
    success = main.finding.metrics.get("asr")
    if success is None or success.value is None:
        return f"{capitalised(who)} beats blind guessing at the forgotten labels by {lead} points."
    return (
        f"At naming the labels that were to be forgotten, {who} scores "
        f"{of_100(success)} out of 100; guessing without the model scores "
        f"{_count(success.value - main.value)}."
    )


def _doubts(leak: Leak, main: Reading, group_name: str | None) -> list[str]:
    lines = []
    if leak.question == "participation" and main.finding.covers:
        lines.append(sentence(f"This covers {main.finding.covers}"))
    if leak.level is Level.POSSIBLE:
        lines.append("With so many attacks tried, chance could explain that.")
    if leak.level is Level.PARTLY_TESTED:
        lines.append("Part of the audit could not be done, so a leak is not ruled out.")
    if leak.level is Level.UNCLEAR or _is_small(main):
        lines.append(_small_sample(main, group_name))
    if leak.question == "membership" and leak.rate is None:
        needs = (main.part or main.finding).metrics.get(RATE)
        more = f": that takes {needs.needs:,} not trained on" if needs and needs.needs else ""
        lines.append(f"It cannot show whether a few are fully exposed{more}.")
    return lines


def _small_sample(main: Reading, group_name: str | None) -> str:
    counted = main.part or main.finding
    if counted.members is None:
        return "The sample is small."
    noun = unit_noun(main.finding, group_name) if main.part is None else group_noun(group_name)
    if counted.non_members is None:
        return f"The sample is small: {counted.members:,} {many(noun)}."
    return (
        f"The sample is small: {counted.members:,} {many(noun)} in and {counted.non_members:,} out."
    )


def unit_noun(finding: Finding, group_name: str | None) -> str:
    """What a finding counts as one sample."""
    return group_noun(group_name) if finding.unit == "group" else finding.unit


def _count(share: float) -> str:
    return of_100(Estimate(share, None, None))


def _noun(reading: Reading, group_name: str | None) -> str:
    return many(group_noun(group_name) if reading.part else "record")


def _is_small(reading: Reading) -> bool:
    counted = reading.part or reading.finding
    sides = [side for side in (counted.members, counted.non_members) if side is not None]
    return bool(sides) and min(sides) < _FEW_UNITS[reading.finding.unit]


def _why_untested(leak: Leak, arm: ArmResult) -> str:
    findings = attacks_of(arm, leak.question, leak.observer)
    if skipped := next((finding.skipped for finding in findings if finding.skipped), None):
        return sentence(f"No attack finished: {skipped}")
    return "No attack gave a figure that can be set against guessing, so nothing is known."

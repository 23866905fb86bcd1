"""A leak in plain words, for a reader who has never met an AUC."""

from fedaudit.audit.results import ArmResult, Finding
from fedaudit.data.naming import plural
from fedaudit.report.digest.leaks import RATE, Leak, Level, Reading, attacks_of
from fedaudit.report.figures import OF_100
from fedaudit.report.words import OBSERVER_NAMES, capitalised, sentence

_FEW_UNITS = {"record": 100, "group": 100, "trial": 30}


def leak_sentences(leak: Leak, arm: ArmResult, group_name: str | None) -> list[str]:
    """The weightiest statement first."""
    who = OBSERVER_NAMES[leak.observer]
    if leak.main is None:
        return [_why_untested(leak, arm)]
    if leak.question == "participation":
        lines = [_participation(leak.main, who)]
    elif leak.question == "unlearning":
        lines = [_unlearning(leak.main, who)]
    else:
        lines = _membership(leak.main, leak.rate, who, group_name)
    if leak.client and leak.client.part and _stands_out(leak.client, leak.main):
        figure = OF_100.whole(leak.client.estimate)
        lines.append(f"At the worst site, {leak.client.part.name}, it is right {figure} times.")
    return lines + _doubts(leak, leak.main, group_name)


def quoted(leak: Leak) -> Reading | None:
    """The figure in the first sentence."""
    if leak.main is None or leak.rate is None:
        return leak.main
    # Where the AUC shows a leak and the rate does not, to lead with the rate would hide it.
    return leak.main if leak.main.beats_chance() and not leak.rate.beats_chance() else leak.rate


def _membership(main: Reading, rate: Reading | None, who: str, group_name: str | None) -> list[str]:
    def pairs(subject: str) -> str:
        return (
            f"Shown two {_noun(main, group_name)}s, of which one was trained on, {subject} picks "
            f"the right one {OF_100.whole(main.estimate)} times in 100; guessing gives 50."
        )

    def singles(subject: str) -> str:
        noun = _noun(rate or main, group_name)
        which = "that" if noun in ("record", "group") else "who"
        return (
            f"Of 100 {noun}s {which} were trained on, {subject} identifies "
            f"{OF_100.whole(rate.estimate) if rate else ''}, while wrongly naming 1 of 100 "
            f"{which} were not."
        )

    if rate is None:
        return [pairs(who)]
    if main.beats_chance() and not rate.beats_chance():
        return [pairs(who), singles("it")]
    return [singles(who), pairs("it")]


def _participation(main: Reading, who: str) -> str:
    site = main.finding.target or "the site"
    site = f"site {site}" if site.isdigit() else site
    return (
        f"Shown two trainings, one with {site} and one without, {who} picks the right one "
        f"{OF_100.whole(main.estimate)} times in 100; guessing gives 50."
    )


def _unlearning(main: Reading, who: str) -> str:
    lead = OF_100.whole(main.estimate)
    success = main.finding.metrics.get("asr")
    if success is None or success.value is None:
        return f"{capitalised(who)} beats blind guessing at the forgotten labels by {lead} points."
    return (
        f"At naming the labels that were to be forgotten, {who} scores "
        f"{OF_100.whole(success)} out of 100; guessing without the model scores "
        f"{OF_100.value(success.value - main.value)}."
    )


def _doubts(leak: Leak, main: Reading, group_name: str | None) -> list[str]:
    lines = []
    if leak.level is Level.POSSIBLE:
        lines.append("With so many attacks tried, chance could explain that.")
    if leak.level is Level.PARTLY_TESTED:
        lines.append("Not all that this observer could try was run.")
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
    noun = unit_noun(main.finding, group_name) if main.part is None else group_name or "group"
    if counted.non_members is None:
        return f"The sample is small: {plural(counted.members, noun)}."
    return (
        f"The sample is small: {plural(counted.members, noun)} in and {counted.non_members:,} out."
    )


def unit_noun(finding: Finding, group_name: str | None) -> str:
    """What a finding counts as one sample."""
    return (group_name or "group") if finding.unit == "group" else finding.unit


def _noun(reading: Reading, group_name: str | None) -> str:
    return (group_name or "group") if reading.part else "record"


def _is_small(reading: Reading) -> bool:
    counted = reading.part or reading.finding
    sides = [side for side in (counted.members, counted.non_members) if side is not None]
    return bool(sides) and min(sides) < _FEW_UNITS[reading.finding.unit]


def _stands_out(client: Reading, main: Reading) -> bool:
    return client.low > main.value or not main.beats_chance()


def _why_untested(leak: Leak, arm: ArmResult) -> str:
    findings = attacks_of(arm, leak.question, leak.observer)
    if skipped := next((finding.skipped for finding in findings if finding.skipped), None):
        return sentence(f"No attack finished: {skipped}")
    return "No attack gave a figure that can be set against guessing, so nothing is known."

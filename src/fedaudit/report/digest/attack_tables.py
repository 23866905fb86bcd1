"""Tables of single attacks: every figure of an arm, and unlearning by method and level."""

from collections.abc import Iterable, Sequence

from fedaudit.data.naming import plural
from fedaudit.federation.guarantee import OBSERVERS
from fedaudit.questions.results import ArmResult, AuditResult, Finding, Part, Question
from fedaudit.report.digest.arm_tables import arm_entry, arm_noun
from fedaudit.report.digest.grid import Entry, Grid, figure_entry
from fedaudit.report.digest.leaks import RATE, Scope, attacks_of, readings, strongest, surest
from fedaudit.report.digest.sentences import unit_noun
from fedaudit.report.digest.standing import (
    Standing,
    defense_label,
    has_defences,
    settings_label,
    swept_or_set,
)
from fedaudit.report.figures import MISSING, number, setting
from fedaudit.report.words import capitalised, group_noun, many, metric, sentence

_PARTS_SHOWN = 10
_CEILING = "epsilon_ceiling"
_METHOD, _LEVEL = "unlearning.method", "unlearning.level"


def attacks_table(result: AuditResult, arm: ArmResult, question: Question) -> Grid:
    findings = [finding for finding in arm.findings if finding.question == question]
    names = _metric_names(findings)
    has_targets = len({finding.target for finding in findings}) > 1
    rows = []
    for finding in findings:
        target = [Entry(finding.target or MISSING)] * has_targets
        rows.append([_attack(finding), *target, Entry(finding.observer), *_figures(finding, names)])
        if finding.groups:
            whole = Entry(finding.attack, note=f"by {group_noun(result.group_name)}")
            rows.append([whole, *target, Entry(finding.observer), *_figures(finding.groups, names)])
    samples = dict.fromkeys(_sample(finding, result.group_name) for finding in findings)
    covers = dict.fromkeys(finding.covers for finding in findings if finding.covers)
    caption = [
        sentence(f"Judged on {'; or '.join(filter(None, samples))}") if any(samples) else "",
        sentence(f"The intervals cover {'; or '.join(covers)}") if covers else "",
    ]
    columns = ["Attack", *["Target"] * has_targets, "Observer", *map(_title, names)]
    return Grid(f"{question.capitalize()} attacks", columns, rows, " ".join(caption).strip())


def attacks_by_arm(standings: Sequence[Standing], question: Question) -> Grid:
    """A few arms side by side, in one figure each; or one arm, with its rate as well."""
    names = ["asr" if question == "unlearning" else "auc"]
    names += [RATE] * (len(standings) == 1 and question == "membership")
    found = [
        {
            (finding.attack, finding.observer, finding.target): finding
            for finding in one.arm.findings
            if finding.question == question and (finding.skipped or names[0] in finding.metrics)
        }
        for one in standings
    ]
    every = dict.fromkeys(key for findings in found for key in findings)
    keys = sorted(every, key=lambda key: OBSERVERS.index(key[1]))
    has_targets = len({target for _, _, target in keys}) > 1
    rows = [
        [
            Entry(f"{attack}, {target}" if has_targets else attack),
            Entry(observer),
            *(
                _figure(each.get((attack, observer, target)), name)
                for each in found
                for name in names
            ),
        ]
        for attack, observer, target in keys
    ]
    if len(standings) == 1:
        return Grid("", [question.capitalize(), "Observer", *map(_title, names)], rows)
    heading = f"{question.capitalize()} {_title(names[0])}"
    return Grid("", [heading, "Observer", *(one.label for one in standings)], rows)


def parts_table(arm: ArmResult, scope: Scope) -> Grid | None:
    """Each site or each class, under the membership attack that exposes one of them most."""
    worst = surest(readings(attacks_of(arm, "membership"), "auc", scope))
    if worst is None:
        return None
    parts = worst.finding.clients if scope == "client" else worst.finding.classes
    noun, names = "site" if scope == "client" else "class", _metric_names(parts)
    names = [name for name in names if any(_has_value(part, name) for part in parts)]
    rows = [
        [Entry(part.label, note=_sides(part)), *_figures(part, names)]
        for part in parts[:_PARTS_SHOWN]
    ]
    caption = f"Under {worst.finding.attack}, the worst first."
    if len(parts) > len(rows):
        caption += f" All {len(parts):,} are in findings.csv."
    return Grid(f"Each {noun}", [capitalised(noun), *map(_title, names)], rows, caption)


def repeats_table(arm: ArmResult) -> Grid | None:
    """Each target federation, under the strongest membership attack."""
    repeated = [finding for finding in attacks_of(arm, "membership") if finding.repeats]
    if (worst := strongest(readings(repeated, "auc", "all"))) is None:
        return None
    parts = worst.finding.repeats
    names = [name for name in _metric_names(parts) if any(_has_value(one, name) for one in parts)]
    rows = [[Entry(part.label), *_figures(part, names)] for part in parts[:_PARTS_SHOWN]]
    caption = f"Under {worst.finding.attack}. No interval covers the spread between these."
    if len(parts) > len(rows):
        caption += f" All {len(parts):,} are in findings.csv."
    return Grid("Each training", ["Federation", *map(_title, names)], rows, caption)


def unlearning_table(result: AuditResult, standings: Sequence[Standing]) -> Grid | None:
    """Method by level by attack."""
    found = {
        one: {(finding.attack, finding.observer): finding for finding in findings}
        for one in standings
        if (findings := [each for each in one.arm.findings if each.question == "unlearning"])
    }
    if not found:
        return None
    every = {key: finding for findings in found.values() for key, finding in findings.items()}
    keys = sorted(every, key=lambda key: (every[key].is_baseline, -OBSERVERS.index(key[1])))
    columns = [
        f"{name} ({'chance' if every[name, who].is_baseline else who})" for name, who in keys
    ]
    rows = [
        [*_request(result, one), *(_figure(findings.get(key), "asr") for key in keys)]
        for one, findings in found.items()
    ]
    return Grid(
        "What a deletion request gives away",
        ["Method", "Level", *columns],
        rows,
        "Each attack's ASR: the overlap between the labels that it names and those that were to "
        "be forgotten, from 0 to 1. Only a lead over the chance columns is a leak.",
    )


def controls_table(result: AuditResult, standings: Sequence[Standing]) -> Grid:
    """Those that did not hold come first."""
    controls = [(one, control) for one in standings for control in one.arm.controls]
    is_mixed = len(standings) > 1
    rows = [
        [
            *[arm_entry(one)] * is_mixed,
            Entry(control.kind.capitalize(), note=control.question),
            Entry("held") if control.held else Entry(alarm="did not hold"),
            Entry(sentence(control.detail)),
        ]
        for one, control in sorted(controls, key=lambda pair: pair[1].held)
    ]
    return Grid("Controls", [*[arm_noun(result)] * is_mixed, "Control", "Result", "Detail"], rows)


def _request(result: AuditResult, one: Standing) -> list[Entry]:
    method, level = (swept_or_set(result, one.arm, key) or MISSING for key in (_METHOD, _LEVEL))
    rest = {key: value for key, value in one.arm.settings.items() if key not in (_METHOD, _LEVEL)}
    notes = [defense_label(one.arm) if has_defences(result) else "", settings_label(rest)]
    note = ", ".join(filter(None, notes))
    return [Entry(setting(method), note=note, arm=one.number), Entry(setting(level))]


def _figure(finding: Finding | None, name: str) -> Entry:
    if finding is not None and finding.skipped:
        return Entry(alarm="skipped")
    return figure_entry(finding.metrics.get(name) if finding else None, metric(name).style)


def _attack(finding: Finding) -> Entry:
    if finding.skipped:
        return Entry(finding.attack, alarm="skipped", note=finding.skipped)
    details = (
        f"{key.replace('_', ' ')} {number(value)}"
        for key, value in finding.details.items()
        if key != _CEILING
    )
    return Entry(
        finding.attack, note=", ".join([*["the chance level"] * finding.is_baseline, *details])
    )


def _figures(counted: Finding | Part, names: Sequence[str]) -> list[Entry]:
    return [
        figure_entry(counted.metrics.get(name), metric(name).style, _note(counted, name))
        for name in names
    ]


def _note(counted: Finding | Part, name: str) -> str:
    estimate = counted.metrics.get(name)
    if name == "auc" and estimate and estimate.high is not None and estimate.high < 0.5:
        return "under 0.5: a leak, reversed"
    if (
        name == "epsilon_lower_bound"
        and isinstance(counted, Finding)
        and _CEILING in counted.details
    ):
        return f"a perfect attack would show {number(counted.details[_CEILING])}"
    return ""


def _metric_names(counted: Iterable[Finding | Part]) -> list[str]:
    return list(dict.fromkeys(name for each in counted for name in each.metrics))


def _has_value(part: Part, name: str) -> bool:
    return name in part.metrics and part.metrics[name].value is not None


def _title(name: str) -> str:
    return metric(name).title


def _sides(counted: Finding | Part) -> str:
    if counted.members is None or counted.non_members is None:
        return ""
    return f"{counted.members:,} in and {counted.non_members:,} out"


def _sample(finding: Finding, group_name: str | None) -> str:
    noun = unit_noun(finding, group_name)
    if sides := _sides(finding):
        return f"{many(noun)}, {sides}"
    return "" if finding.members is None else plural(finding.members, noun)

"""Tables of single attacks: every figure of an arm, and the attacks of several side by side."""

from collections.abc import Iterable, Iterator, Sequence

from fedaudit.audit.measurements import (
    attack_findings,
    gated_metrics,
    measurements,
    metric_of,
    strongest,
    surest,
)
from fedaudit.data.naming import plural
from fedaudit.federation.guarantee import OBSERVERS
from fedaudit.questions.question import Metric, Question
from fedaudit.questions.results import ArmResult, AuditResult, Finding, Part
from fedaudit.report.content.arms import (
    Arms,
    ArmSummary,
    defense_label,
    has_defenses,
    settings_label,
)
from fedaudit.report.content.tables import Entry, TextTable, estimate_entry
from fedaudit.report.formatting import (
    MISSING,
    bound_note,
    capitalised,
    group_noun,
    many,
    number,
    sentence,
    setting,
    style_of,
    unit_noun,
)

_PARTS_SHOWN = 10


def attacks_table(result: AuditResult, arm: ArmResult, question: Question) -> TextTable:
    findings = [finding for finding in arm.findings if finding.question == question.name]
    metrics = _metrics(question, findings)
    has_targets = len({finding.target for finding in findings}) > 1
    rows = []
    for finding in findings:
        about = [Entry(finding.target or MISSING)] if has_targets else []
        about.append(Entry(finding.observer))
        rows.append([_attack(finding, metrics), *about, *_entries(finding, metrics)])
        if finding.groups:
            whole = Entry(finding.attack, note=f"by {group_noun(result.group_name)}")
            rows.append([whole, *about, *_entries(finding.groups, metrics)])
    rows += _bound_rows(arm, question, metrics, has_targets)
    samples = dict.fromkeys(_sample(finding, result.group_name) for finding in findings)
    covers = dict.fromkeys(finding.covers for finding in findings if finding.covers)
    caption = [
        sentence(f"Judged on {'; or '.join(filter(None, samples))}") if any(samples) else "",
        sentence(f"The intervals cover {'; or '.join(covers)}") if covers else "",
    ]
    columns = [
        "Attack",
        *(["Target"] if has_targets else []),
        "Observer",
        *(capitalised(one.title) for one in metrics),
    ]
    return TextTable(f"{question.title} attacks", columns, rows, " ".join(caption).strip())


def _bound_rows(
    arm: ArmResult, question: Question, metrics: Sequence[Metric], has_targets: bool
) -> Iterator[list[Entry]]:
    """Give what no attack can exceed, in a row for each set of observers who face one bound."""
    facing: dict[tuple[str, ...], list[str]] = {}
    for cell in arm.cells:
        notes = tuple(bound_note(cell.bounds.get(metric.id), metric) for metric in metrics)
        if cell.question == question.name and any(notes):
            facing.setdefault(notes, []).append(cell.observer)
    for notes, observers in facing.items():
        about = [Entry(MISSING)] if has_targets else []
        figures = (Entry(note or MISSING) for note in notes)
        yield [Entry("Any attack"), *about, Entry(", ".join(observers)), *figures]


def attacks_by_arm(arms: Arms, question: Question) -> TextTable:
    """Set a few arms side by side in one metric, or show one arm in each limited metric."""
    score = _score_metric(question)
    metrics = [score, *gated_metrics(question)[:-1]] if len(arms) == 1 else [score]
    found = [
        {
            (finding.attack, finding.observer, finding.target): finding
            for finding in one.arm.findings
            if finding.question == question.name
            and (finding.skipped or score.id in finding.metrics)
        }
        for one in arms
    ]
    every = dict.fromkeys(key for findings in found for key in findings)
    has_targets = len({target for _, _, target in every}) > 1
    rows = []
    for attack, observer, target in sorted(every, key=lambda key: OBSERVERS.index(key[1])):
        figures = (_entry(arm.get((attack, observer, target)), m) for arm in found for m in metrics)
        name = f"{attack}, {target}" if has_targets else attack
        rows.append([Entry(name), Entry(observer), *figures])
    if len(arms) == 1:
        return TextTable(
            "", [question.title, "Observer", *(capitalised(one.title) for one in metrics)], rows
        )
    heading = f"{question.title} {score.title}"
    return TextTable("", [heading, "Observer", *(one.label for one in arms)], rows)


def parts_tables(arm: ArmResult, question: Question) -> Iterator[TextTable]:
    """Tabulate the sites, classes and repeats, under the attack that exposes them most."""
    attacks, main = attack_findings(arm, question), question.main_metric

    def table(noun: str, heading: str, parts: Sequence[Part], caption: str) -> TextTable:
        resolved = {key for one in parts for key, at in one.metrics.items() if at.value is not None}
        metrics = [metric for metric in _metrics(question, parts) if metric.id in resolved]
        rows = [
            [
                Entry(part.label, note="" if noun == "training" else _sides(part)),
                *_entries(part, metrics),
            ]
            for part in parts[:_PARTS_SHOWN]
        ]
        if len(parts) > len(rows):
            caption += f" All {len(parts):,} are in findings.csv."
        columns = [capitalised(heading), *(capitalised(metric.title) for metric in metrics)]
        return TextTable(f"Each {noun}", columns, rows, caption)

    if worst := surest(measurements(attacks, main, "client")):
        caption = f"Under {worst.finding.attack}, the worst first."
        yield table("site", "site", worst.finding.clients, caption)
    if worst := surest(measurements(attacks, main, "class")):
        caption = f"Under {worst.finding.attack}, the worst first."
        yield table("class", "class", worst.finding.classes, caption)
    if worst := strongest(measurements((one for one in attacks if one.repeats), main, "all")):
        caption = f"Under {worst.finding.attack}. No interval covers the spread between these."
        yield table("training", "federation", worst.finding.repeats, caption)


def breakdown_table(result: AuditResult, arms: Arms, question: Question) -> TextTable | None:
    """Return the table that a question's `Breakdown` asks for."""
    if (breakdown := question.breakdown) is None:
        return None
    found = {
        one: {(finding.attack, finding.observer): finding for finding in findings}
        for one in arms
        if (findings := [each for each in one.arm.findings if each.question == question.name])
    }
    every = {key: finding for findings in found.values() for key, finding in findings.items()}
    keys = sorted(every, key=lambda key: (every[key].is_baseline, -OBSERVERS.index(key[1])))
    columns = [capitalised(key) for key in breakdown.keys]
    columns += [
        f"{name} ({'chance' if every[name, who].is_baseline else who})" for name, who in keys
    ]
    rows = [
        _settings_entries(result, one, question.name, breakdown.keys)
        + [_entry(findings.get(key), _score_metric(question)) for key in keys]
        for one, findings in found.items()
    ]
    return TextTable(breakdown.title, columns, rows, breakdown.caption) if rows else None


def _settings_entries(
    result: AuditResult, one: ArmSummary, table: str, keys: Sequence[str]
) -> list[Entry]:
    """Give the values of these keys in an arm, with whatever else sets it apart as a note."""
    written, rest = result.provenance.spec.get(table), dict(one.arm.settings)
    fixed = written if isinstance(written, dict) else {}
    values = [rest.pop(f"{table}.{key}", fixed.get(key)) for key in keys]
    first, *others = (MISSING if value is None else setting(value) for value in values)
    notes = [defense_label(one.arm) if has_defenses(result) else "", settings_label(rest)]
    return [Entry(first, note=", ".join(filter(None, notes)), arm=one.number), *map(Entry, others)]


def _score_metric(question: Question) -> Metric:
    main = question.main_metric
    return metric_of(question.name, main.lead_of) if main.lead_of else main


def _metrics(question: Question, counted: Iterable[Finding | Part]) -> list[Metric]:
    ids = dict.fromkeys(key for each in counted for key in each.metrics)
    return [metric_of(question.name, key) for key in ids]


def _entry(finding: Finding | None, metric: Metric) -> Entry:
    if finding is not None and finding.skipped:
        return Entry(alarm="skipped")
    return estimate_entry(finding.metrics.get(metric.id) if finding else None, style_of(metric))


def _attack(finding: Finding, metrics: Sequence[Metric]) -> Entry:
    if finding.skipped:
        return Entry(finding.attack, alarm="skipped", note=finding.skipped)
    notes = ["the chance level"] if finding.is_baseline else []
    notes += [
        f"{key.replace('_', ' ')} {number(value)}"
        for key, value in finding.details.items()
        if all(key != metric.ceiling_key for metric in metrics)
    ]
    return Entry(finding.attack, note=", ".join(notes))


def _entries(counted: Finding | Part, metrics: Sequence[Metric]) -> Iterator[Entry]:
    details = counted.details if isinstance(counted, Finding) else {}
    for metric in metrics:
        estimate, note = counted.metrics.get(metric.id), ""
        high = estimate.high if estimate and metric.is_two_sided else None
        if high is not None and high < (metric.chance or 0):
            note = f"under {metric.chance:g}: a leak, reversed"
        elif metric.ceiling_key in details:
            note = f"a perfect attack would show {number(details[metric.ceiling_key])}"
        yield estimate_entry(estimate, style_of(metric), note)


def _sides(counted: Finding | Part) -> str:
    if counted.members is None or counted.non_members is None:
        return ""
    return f"{counted.members:,} in and {counted.non_members:,} out"


def _sample(finding: Finding, group_name: str | None) -> str:
    noun = unit_noun(finding.unit, group_name)
    if sides := _sides(finding):
        return f"{many(noun)}, {sides}"
    return "" if finding.members is None else plural(finding.members, noun)

"""A decision in words, and as the list of checks that a result stores."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal

from fedaudit.audit.verdict import Decision, Reading
from fedaudit.checks.check import Check
from fedaudit.checks.registry import CHECKS, why_not_applicable
from fedaudit.data.naming import listing
from fedaudit.federation.guarantee import Guarantee
from fedaudit.questions.arm import Arm
from fedaudit.questions.game import Flag, Judgement
from fedaudit.questions.results import CheckResult, Verdict
from fedaudit.support.estimate import growth_to_settle

_MOST_REASONS = 4
_HOPELESS_GROWTH = 1000


def refutations_of(decision: Decision, judgement: Judgement) -> list[str]:
    """Return the claims that were disproved: by a game, or by a figure beyond a proven bound."""
    gravest = sorted(decision.exceeded, key=lambda pair: -_weight(pair[0]))[:1]
    return judgement.refutations + [
        f"{_stated(reading)}, and the claimed {claim} allows at most {reading.limit:.3f}."
        for reading, claim in gravest
    ]


def reasons_of(decision: Decision, judgement: Judgement) -> list[str]:
    """Say why an arm failed or is inconclusive, the weightiest reason first."""
    total = len(decision.readings)
    if decision.verdict == "fail":
        return [*refutations_of(decision, judgement), *_told(decision.readings, "fail", total)]
    unsettled = [ruling for ruling in decision.rulings if ruling.verdict == "inconclusive"]
    flags = (flag for ruling in unsettled for flag in ruling.flags)
    # A fault that no proof can mend comes before those that one could.
    messages = (f.message for f in sorted(flags, key=lambda f: CHECKS[f.check].waiver == "proof"))
    doubts = [reading for ruling in unsettled for reading in ruling.readings]
    return [*dict.fromkeys(messages), *_told(doubts, "inconclusive", total)]


def remarks_on(decision: Decision) -> Iterator[str]:
    """Name the passes that rest on an accepted ε alone, and the parts too small to tell."""
    accepted: dict[tuple[str, Guarantee], list[str]] = {}
    for ruling in decision.rulings:
        if ruling.proof and not ruling.proof.is_bounded:
            key = ruling.question, ruling.proof.guarantee
            accepted.setdefault(key, []).append(f"the {ruling.observer}")
    for (question, guarantee), observers in accepted.items():
        yield (
            f"The pass on {question} for {listing(observers)} rests on policy.max_epsilon. The "
            f"guarantee, {guarantee}, does not by itself keep every attack within the limits."
        )
    proven = {r.question for r in decision.rulings if r.proof}
    proven -= {r.question for r in decision.rulings if r.verdict and not r.proof}
    unclear = [
        reading
        for reading in decision.readings
        if reading.figure.only_fails and reading.verdict == "inconclusive"
        if reading.figure.question not in proven
        if "class" in reading.figure.scope.split()[:2] or reading.seems_beyond
    ]
    if unclear and decision.verdict != "fail":
        scopes = dict.fromkeys(r.figure.scope for r in sorted(unclear, key=_weight, reverse=True))
        yield (
            f"The sample is too small to tell for {listing(list(scopes))}. A leak beyond the limit "
            "is not ruled out there."
        )


def check_results(arm: Arm, judgement: Judgement, decision: Decision) -> list[CheckResult]:
    """Return the outcome of every check on an arm, in the order of the registry."""
    ruled = (flag for ruling in decision.rulings for flag in ruling.flags)
    flags = dict.fromkeys([*judgement.all_flags(), *ruled])
    results = []
    for check in CHECKS.values():
        if own := [flag for flag in flags if flag.check == check.id]:
            results += [_failure(check, flag, decision) for flag in own]
        elif reason := why_not_applicable(check, arm):
            results.append(_result(check, "not-applicable", reason))
        else:
            results.append(_result(check, "held"))
    return results


def _failure(check: Check, flag: Flag, decision: Decision) -> CheckResult:
    affected = [r for r in decision.rulings if check.affects(flag, r.question, r.observer)]
    judged = [ruling for ruling in affected if ruling.verdict]
    is_waived = check.waiver != "never" and bool(judged) and all(r.proof for r in judged)
    return _result(check, "waived" if is_waived else "failed", flag.message).model_copy(
        update={
            "questions": list(dict.fromkeys(ruling.question for ruling in affected)),
            "observers": list(dict.fromkeys(ruling.observer for ruling in affected)),
        }
    )


def _result(
    check: Check, outcome: Literal["held", "failed", "waived", "not-applicable"], message: str = ""
) -> CheckResult:
    is_waivable = check.waiver != "never"
    return CheckResult(
        id=check.id, kind=check.kind, outcome=outcome, message=message, waivable=is_waivable
    )


def _told(readings: Sequence[Reading], verdict: Verdict, total: int) -> list[str]:
    """Describe the weightiest readings, one for each question, observer and metric."""
    distinct = {id(reading): reading for reading in readings}.values()
    chosen = sorted((r for r in distinct if r.verdict == verdict), key=lambda r: -_weight(r))
    first: dict[tuple[str, ...], Reading] = {}
    for reading in chosen:
        figure = reading.figure
        first.setdefault((figure.question, figure.observer, figure.metric), reading)
    shown = list(first.values())[:_MOST_REASONS]
    lines = list(dict.fromkeys(map(_explained, shown)))
    if rest := len(chosen) - len(shown):
        state = "beyond their limits" if verdict == "fail" else "not settled"
        lines.append(f"{rest:,} more of the {total:,} gated figures are {state}.")
    return lines


def _weight(reading: Reading) -> float:
    least, most = reading.metric.span(reading.estimate)
    return (least if reading.verdict == "fail" else min(most, 2.0)) - reading.limit


def _subject(reading: Reading) -> str:
    figure = reading.figure
    scope = f" ({figure.scope})" if figure.scope else ""
    return (
        f"{figure.question.capitalize()}: the {reading.metric.title} of the "
        f"{figure.observer}'s {figure.attack} attack{scope}"
    )


def _stated(reading: Reading) -> str:
    found = reading.estimate
    if reading.figure.is_suppressed:
        return f"{_subject(reading)} has a value that is withheld"
    return f"{_subject(reading)} is {found.value:.3f} ({found.low:.3f} to {found.high:.3f})"


def _explained(reading: Reading) -> str:
    figure, found, metric = reading.figure, reading.estimate, reading.metric
    if found.value is None or found.low is None or found.high is None:
        needs = f"at least {2 * found.needs:,}" if found.needs else "more"
        return f"{_subject(reading)} cannot be resolved. It takes {needs} {figure.unit}."
    is_turned = metric.leak_of(found.value) != found.value
    limit = round(metric.mirrored(reading.limit), 10) if is_turned else reading.limit
    if reading.verdict == "fail":
        turned = ", which is a leak with the sign turned" if is_turned else ""
        return f"{_stated(reading)}, beyond the limit of {limit:g}{turned}."
    remedy = _remedy(reading, limit)
    return f"{_stated(reading)}, which is not clear of the limit of {limit:g}. {remedy}"


def _remedy(reading: Reading, limit: float) -> str:
    if reading.seems_beyond:
        return "The figure lies beyond it, so more data would most likely show a fail."
    growth, sample = growth_to_settle(reading.estimate, limit), reading.figure.sample
    if growth is None or growth > _HOPELESS_GROWTH:
        return "It lies so near the limit that no practical sample would settle it."
    more = max(math.ceil(sample * (growth - 1)), sample // 10, 1)
    return f"About {float(f'{more:.2g}'):,.0f} more {reading.figure.unit} would settle it."

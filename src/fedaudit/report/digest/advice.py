"""Which of the defences tried meets the policy at the least cost in accuracy."""

from collections.abc import Iterator, Sequence

from fedaudit.questions.results import AuditResult
from fedaudit.report.digest.leaks import Leak, Level
from fedaudit.report.digest.standing import UNDEFENDED, Standing, context_of
from fedaudit.report.figures import PERCENT, POINTS
from fedaudit.report.words import OBSERVER_NAMES, joined

_NAMED = 2


def advice(result: AuditResult, standings: Sequence[Standing]) -> list[str]:
    """The answer first, and then what qualifies it."""
    if result.source == "recording":
        return []
    defended = [one for one in standings if one.arm.defense != UNDEFENDED]
    passed = [one for one in standings if one.arm.verdict == "pass"]
    best = cheapest(standings)
    if result.policy is None:
        lines = ["With no policy, none can be recommended."] if defended else []
    elif best:
        lines = _recommend(best, standings)
    elif not defended:
        lines = ["No defence was tried. Add [[defenses]] to the spec to see what one would cost."]
    elif passed:
        lines = ["None of the defences tried meets the policy and keeps a usable model."]
    elif any(one.arm.verdict == "inconclusive" and not one.damage for one in defended):
        lines = ["None of the defences tried is shown to meet the policy."]
    else:
        lines = ["None of the defences tried meets the policy."]
    return lines + _undecided(defended, best) + _backfires(defended) + _wrecks(defended)


def cheapest(standings: Sequence[Standing]) -> Standing | None:
    """Among the usable arms that pass: first one that passes wherever the sweep goes.

    No defence comes before any defence, whose gain in accuracy is most likely chance.
    """
    passed = [one for one in standings if one.arm.verdict == "pass" and not one.damage]
    return max(
        passed,
        key=lambda one: (
            not _misses(one, standings),
            one.arm.defense == UNDEFENDED,
            -(one.cost or 0),
            one.arm.accuracy.value or 0,
        ),
        default=None,
    )


def _recommend(best: Standing, standings: Sequence[Standing]) -> list[str]:
    accuracy = PERCENT.whole(best.arm.accuracy)
    if best.arm.defense == UNDEFENDED:
        lines = [f"The policy is met with {best.label}.", f"Its accuracy is {accuracy}."]
    else:
        before = best.undefended and PERCENT.whole(best.undefended.arm.accuracy)
        lines = [
            f"Of the defences tried, {best.label} meets the policy at the least cost in accuracy.",
            f"It scores {accuracy}, against {before} with no defence."
            if before
            else f"It scores {accuracy}.",
        ]
    lines[-1] = " ".join([lines[-1], *_reservations(best)])
    if misses := _misses(best, standings):
        lines.append(f"That depends on the setting. It does not pass as {_names(misses)}.")
    return lines


def _reservations(best: Standing) -> Iterator[str]:
    held = best.arm.guarantee
    if held is None or held.caveat:
        yield f"It carries no formal guarantee{' of any strength' if held else ''}."
    unjudged = (leak for leak in best.leaks if leak.verdict is None and leak.level is Level.FOUND)
    if names := joined(dict.fromkeys(OBSERVER_NAMES[leak.observer] for leak in unjudged)):
        yield f"It still leaks to {names}, in ways that the policy does not judge."


def _misses(one: Standing, standings: Sequence[Standing]) -> list[Standing]:
    """The same defence, set alike, where the sweep changes something else and it does not pass."""
    return [
        other
        for other in standings
        if other.arm.verdict != "pass"
        and (other.arm.defense, other.arm.defense_settings)
        == (one.arm.defense, one.arm.defense_settings)
        and context_of(other.arm) != context_of(one.arm)
    ]


def _undecided(defended: Sequence[Standing], best: Standing | None) -> list[str]:
    open_yet = [
        one
        for one in defended
        if one.arm.verdict == "inconclusive"
        and not one.damage
        and (best is None or (one.cost or 0) < (best.cost or 0))
    ]
    lead = "Cheaper, but inconclusive" if best else "Inconclusive, and so not ruled out"
    return [f"{lead}: {_names(open_yet)}."] if open_yet else []


def _backfires(defended: Sequence[Standing]) -> list[str]:
    def backfires(one: Standing, leak: Leak) -> bool:
        before = one.undefended and one.undefended.leak(leak.question, leak.observer)
        return bool(leak.main and before and before.main and leak.main.low > before.main.high)

    worse = [one for one in defended if any(backfires(one, leak) for leak in one.leaks)]
    return [f"More leaks with {_names(worse)} than with no defence."] if worse else []


def _wrecks(defended: Sequence[Standing]) -> list[str]:
    wrecked = [one for one in defended if one.is_wrecked]
    if len(wrecked) < 2:
        return list(map(wreck_sentence, wrecked))
    least = POINTS.value(min(one.cost or 0 for one in wrecked))
    return [f"The model is wrecked by {_names(wrecked)}: accuracy falls by {least} points or more."]


def wreck_sentence(one: Standing) -> str:
    before = PERCENT.value(one.undefended.arm.accuracy.value if one.undefended else None)
    guessing = one.arm.guessing_accuracy
    beside = "" if guessing is None else f", where guessing scores {PERCENT.value(guessing)}"
    return (
        f"The model is wrecked by {one.label}: accuracy falls from {before} to "
        f"{PERCENT.value(one.arm.accuracy.value)}{beside}."
    )


def _names(standings: Sequence[Standing]) -> str:
    named = standings if len(standings) <= _NAMED else standings[: _NAMED - 1]
    rest = len(standings) - len(named)
    return joined([*(one.label for one in named), *[f"{rest} more"] * bool(rest)])

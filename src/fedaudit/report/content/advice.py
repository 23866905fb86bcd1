"""Which of the defences tried meets the policy at the least cost in utility."""

from collections.abc import Iterator

from fedaudit.audit.evidence import Leak
from fedaudit.questions.results import AuditResult
from fedaudit.report.content.arms import UNDEFENDED, Arms, ArmSummary, context_of
from fedaudit.report.formatting import joined, observer_name

_NAMED = 2


def advice(result: AuditResult, arms: Arms) -> list[str]:
    """Name the best defence first, and then what qualifies that choice."""
    if result.recommendation:
        return list(result.recommendation.advice)
    if result.source != "simulation":
        return []
    defended = [one for one in arms if one.arm.defense != UNDEFENDED]
    passed = [one for one in arms if one.arm.verdict == "pass"]
    best = cheapest(arms)
    if result.policy is None:
        lines = ["With no policy, none can be recommended."] if defended else []
    elif best:
        lines = _recommend(best, arms)
    elif not defended:
        lines = [
            "No defence was tried. The command “fedaudit recommend” searches for the cheapest."
        ]
    elif passed:
        lines = ["None of the defences tried meets the policy and keeps a usable model."]
    elif any(one.arm.verdict == "inconclusive" for one in defended):
        lines = ["None of the defences tried is shown to meet the policy."]
    else:
        lines = ["None of the defences tried meets the policy."]
    return lines + _inconclusive(defended, best) + _backfires(defended) + _wrecks(defended)


def cheapest(arms: Arms) -> ArmSummary | None:
    """Return the least costly usable arm that passes, wherever the sweep goes if one does.

    No defence comes before any defence, whose gain in utility is most likely chance.
    """
    passed = [one for one in arms if one.arm.verdict == "pass" and not one.damage]
    return max(
        passed,
        key=lambda one: (
            not _failing_settings(one, arms),
            one.arm.defense == UNDEFENDED,
            -(one.cost or 0),
            one.utility.sign * (one.utility.estimate.value or 0),
        ),
        default=None,
    )


def _recommend(best: ArmSummary, arms: Arms) -> list[str]:
    utility = best.utility
    if best.arm.defense == UNDEFENDED:
        lines = [f"The policy is met with {best.label}.", f"Its {utility.name} is {utility}."]
    else:
        cost = f"at the least cost in {utility.name}"
        before = f", against {best.undefended.utility} with no defence" if best.undefended else ""
        lines = [
            f"Of the defences tried, {best.label} meets the policy {cost}.",
            f"It scores {utility}{before}.",
        ]
    lines[-1] = " ".join([lines[-1], *_reservations(best)])
    if misses := _failing_settings(best, arms):
        lines.append(f"That depends on the setting. It does not pass as {_names(misses)}.")
    return lines


def _reservations(best: ArmSummary) -> Iterator[str]:
    held = best.arm.guarantee
    if held is None or held.caveat:
        yield f"It carries no formal guarantee{' of any strength' if held else ''}."
    unjudged = (leak for leak in best.leaks if leak.verdict is None and leak.level == "leak-found")
    if names := joined(dict.fromkeys(observer_name(leak.observer) for leak in unjudged)):
        yield f"It still leaks to {names}, in ways that the policy does not judge."


def _failing_settings(one: ArmSummary, arms: Arms) -> list[ArmSummary]:
    """Return the arms with the same defence in another setting, which do not pass."""
    return [
        other
        for other in arms
        if other.arm.verdict != "pass"
        and (other.arm.defense, other.arm.defense_settings)
        == (one.arm.defense, one.arm.defense_settings)
        and context_of(other.arm) != context_of(one.arm)
    ]


def _inconclusive(defended: Arms, best: ArmSummary | None) -> list[str]:
    undecided = [
        one
        for one in defended
        if one.arm.verdict == "inconclusive"
        and not one.damage
        and (best is None or (one.cost or 0) < (best.cost or 0))
    ]
    lead = "Cheaper, but inconclusive" if best else "Inconclusive, and so not ruled out"
    return [f"{lead}: {_names(undecided)}."] if undecided else []


def _backfires(defended: Arms) -> list[str]:
    def backfires(one: ArmSummary, leak: Leak) -> bool:
        before = one.undefended and one.undefended.leak(leak.question, leak.observer)
        return bool(leak.main and before and before.main and leak.main.low > before.main.high)

    worse = [one for one in defended if any(backfires(one, leak) for leak in one.leaks)]
    return [f"More leaks with {_names(worse)} than with no defence."] if worse else []


def _wrecks(defended: Arms) -> list[str]:
    wrecked = [one for one in defended if one.is_wrecked]
    if len(wrecked) < 2:
        return list(map(wreck_sentence, wrecked))
    utility = wrecked[0].utility
    least = utility.style.difference(min(one.cost or 0 for one in wrecked))
    change = f"{utility.name} {utility.worsens} by {least} or more"
    return [f"The model is wrecked by {_names(wrecked)}: {change}."]


def wreck_sentence(one: ArmSummary) -> str:
    utility, text = one.utility, one.utility.style.value
    before = text(one.undefended.utility.estimate.value if one.undefended else None)
    beside = "" if utility.guessing is None else f", where guessing scores {text(utility.guessing)}"
    return (
        f"The model is wrecked by {one.label}: {utility.name} {utility.worsens} from {before} to "
        f"{text(utility.estimate.value)}{beside}."
    )


def _names(arms: Arms) -> str:
    named = arms if len(arms) <= _NAMED else arms[: _NAMED - 1]
    rest = len(arms) - len(named)
    return joined([*(one.label for one in named), *([f"{rest} more"] if rest else [])])

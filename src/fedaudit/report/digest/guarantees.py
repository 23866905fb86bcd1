"""Formal guarantees: never an ε without its δ, its unit and whom it holds against."""

from collections.abc import Sequence
from dataclasses import dataclass

from fedaudit.audit.results import ArmResult
from fedaudit.federation.guarantee import OBSERVERS, Guarantee
from fedaudit.report.digest.grid import Entry
from fedaudit.report.digest.standing import Standing
from fedaudit.report.figures import number
from fedaudit.report.words import OBSERVER_NAMES, joined, sentence

# e^10 is 22,000: above it, the bound lets an attacker be all but certain.
_WEAK_EPSILON = 10
_EMPTY_EPSILON = 100
_RELATIONS = {
    "replace": "replacing one {}",
    "zero-out": "zeroing what one {} sends",
    "add-or-remove": "adding or removing one {}",
}


@dataclass(frozen=True)
class Promise:
    """What is proved of one or more arms."""

    standings: list[Standing]
    statements: tuple[str, ...]
    assumptions: tuple[str, ...]


def guarantee_entry(arm: ArmResult) -> Entry:
    held = arm.guarantee
    if held is None:
        return Entry("none")
    against = joined(
        f"{observer}s" if observer != "server" else observer for observer in held.observers
    )
    note = f"δ = {number(held.delta)}, for a {held.unit}, against {against}"
    alarm = "means nothing" if held.epsilon >= _EMPTY_EPSILON else ""
    return Entry(f"ε = {number(held.epsilon)}", note=note, alarm=alarm)


def promises(standings: Sequence[Standing]) -> list[Promise]:
    """Arms of which the same is proved share an entry."""
    sharing: dict[tuple[tuple[str, ...], tuple[str, ...]], list[Standing]] = {}
    for one in standings:
        held = [one.arm.guarantee] if one.arm.guarantee else []
        statements = [describe(guarantee) for guarantee in held] or [_why_none(one.arm)]
        statements += [f"Also {describe(other)}" for other in one.arm.other_guarantees]
        assumptions = dict.fromkeys(
            sentence(assumption)
            for guarantee in (*held, *one.arm.other_guarantees)
            for assumption in guarantee.assumptions
        )
        sharing.setdefault((tuple(statements), tuple(assumptions)), []).append(one)
    return [Promise(arms, *said) for said, arms in sharing.items()]


def describe(held: Guarantee) -> str:
    against = joined(OBSERVER_NAMES[observer] for observer in held.observers)
    free = [OBSERVER_NAMES[observer] for observer in OBSERVERS if observer not in held.observers]
    text = (
        f"ε = {number(held.epsilon)} with δ = {number(held.delta)}, for "
        f"{_RELATIONS[held.relation].format(held.unit)}, against {against}"
        + (f", and not against {joined(free, 'or')}." if free else ".")
    )
    if held.epsilon >= _EMPTY_EPSILON:
        return f"{text} An ε this large means nothing."
    return f"{text} An ε this large promises little." if held.epsilon > _WEAK_EPSILON else text


def _why_none(arm: ArmResult) -> str:
    return sentence(f"No guarantee: {arm.no_guarantee}" if arm.no_guarantee else "No guarantee")

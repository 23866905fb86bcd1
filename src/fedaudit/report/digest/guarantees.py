"""Formal guarantees: never an ε without its δ, its unit and whom it holds against."""

from collections.abc import Sequence
from dataclasses import dataclass

from fedaudit.federation.guarantee import MEANINGLESS_EPSILON, OBSERVERS, Guarantee, rounded_up
from fedaudit.questions.results import ArmResult
from fedaudit.report.digest.grid import Entry
from fedaudit.report.digest.standing import Standing
from fedaudit.report.words import capitalised, joined, sentence


@dataclass(frozen=True)
class Promise:
    """What is proved of one or more arms."""

    standings: list[Standing]
    refutations: tuple[str, ...]
    statements: tuple[str, ...]
    assumptions: tuple[str, ...]


def guarantee_entry(arm: ArmResult) -> Entry:
    held = arm.guarantee
    if held is None:
        return Entry("none")
    note = f"δ = {held.delta:g}, for a {held.unit}, against {joined(held.observers)}"
    alarm = "means nothing" if held.epsilon >= MEANINGLESS_EPSILON else ""
    alarm = "refuted" if arm.refutations else alarm
    return Entry(f"ε = {rounded_up(held.epsilon)}", note=note, alarm=alarm)


def promises(standings: Sequence[Standing]) -> list[Promise]:
    """Arms of which the same is proved share an entry."""
    sharing: dict[tuple[tuple[str, ...], ...], list[Standing]] = {}
    for one in standings:
        held = [one.arm.guarantee] if one.arm.guarantee else []
        statements = [_describe(guarantee) for guarantee in held] or [_why_none(one.arm)]
        statements += [f"Also {other}." for other in one.arm.other_guarantees]
        assumptions = dict.fromkeys(
            sentence(assumption)
            for guarantee in (*held, *one.arm.other_guarantees)
            for assumption in guarantee.assumptions
        )
        said = (tuple(one.arm.refutations), tuple(statements), tuple(assumptions))
        sharing.setdefault(said, []).append(one)
    return [Promise(arms, *said) for said, arms in sharing.items()]


def _describe(held: Guarantee) -> str:
    free = [f"the {observer}" for observer in OBSERVERS if observer not in held.observers]
    stated = held.caveat or f"{held}."
    return f"{stated} It does not hold against {joined(free, 'or')}." if free else stated


def _why_none(arm: ArmResult) -> str:
    return sentence(f"None. {capitalised(arm.no_guarantee)}") if arm.no_guarantee else "None."

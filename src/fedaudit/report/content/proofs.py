"""What is proven, in the words of the first screen: each ε, what it bounds and what it assumes."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from fedaudit.data.naming import listing
from fedaudit.federation.guarantee import OBSERVERS, Guarantee, rounded_up
from fedaudit.questions.results import ArmResult, AuditResult
from fedaudit.report.content.arms import Arms, ArmSummary, defense_label, merged_lines
from fedaudit.report.content.tables import Entry, TextTable
from fedaudit.report.formatting import (
    capitalised,
    group_noun,
    joined,
    many,
    observer_name,
    sentence,
)

_SITES_SHOWN = 8


@dataclass(frozen=True)
class Proven:
    table: TextTable | None
    """A row for each guarantee of each arm. It is None if no arm has any."""
    assumptions: list[str]
    unbounded: str
    """Says where no guarantee holds, and that nothing bounds a better attack there."""


def proven_of(result: AuditResult, arms: Arms) -> Proven:
    """Return what is proven of the arms that decide."""
    holding = [one for one in arms if one.arm.guarantee and not one.arm.refutations]
    assumptions = merged_lines(
        holding,
        lambda one: [
            sentence(in_own_words(line, result.group_name))
            for held in one.arm.guarantees
            for line in held.assumptions
        ],
    )
    return Proven(_table(result, arms) if holding else None, assumptions, _unbounded(arms))


def in_own_words(text: str, group_name: str | None) -> str:
    """Return fedaudit's text on a guarantee with the user's word for a group, such as patient."""
    noun = group_noun(group_name)
    return re.sub(r"\bgroup(s?)\b", lambda found: many(noun) if found[1] else noun, text)


def _table(result: AuditResult, arms: Arms) -> TextTable:
    is_real = result.source == "recording"
    alike: dict[tuple[tuple[Entry, ...], ...], list[ArmSummary]] = {}
    for one in arms:
        alike.setdefault(tuple(_rows(result, one.arm, is_real)), []).append(one)
    rows = []
    for own, sharing in list(alike.items())[:_SITES_SHOWN]:
        names = listing([one.label for one in sharing], _SITES_SHOWN)
        note = defense_label(sharing[0].arm) if is_real else ""
        rows += [[Entry() if at else Entry(names, note=note), *row] for at, row in enumerate(own)]
    columns = ["Site" if is_real else "Defence", "Guarantee", "Any attack on who was trained on"]
    rest = "The other sites are under Guarantees." if len(alike) > _SITES_SHOWN else ""
    return TextTable(
        "What is proven", [*columns, "Sent outside it"] if is_real else columns, rows, rest
    )


def _rows(result: AuditResult, arm: ArmResult, is_real: bool) -> Iterator[tuple[Entry, ...]]:
    if arm.refutations:
        rows = [(Entry(alarm="refuted"), Entry(arm.refutations[0]))]
    else:
        rows = [
            (_stated(held, result.group_name), _bounded(held, result.group_name))
            for held in _telling(arm)
        ]
    for at, row in enumerate(rows or [(Entry("None"), Entry(arm.no_guarantee or ""))]):
        if not is_real:
            yield row
        elif at:
            yield (*row, Entry())
        else:
            sent = arm.sent_beside
            yield (*row, Entry("Not known" if sent is None else listing(sent, 4) or "Nothing"))


def _telling(arm: ArmResult) -> list[Guarantee]:
    """Return the guarantees for the largest unit, leaving out any that a shown one implies."""
    has_groups = any(held.unit == "group" for held in arm.guarantees)
    shown: list[Guarantee] = []
    for held in arm.guarantees:
        is_implied = any(
            (one.unit, one.sites) == (held.unit, held.sites)
            and {*held.observers} <= {*one.observers}
            for one in shown
        )
        if not is_implied and not (has_groups and held.unit == "record"):
            shown.append(held)
    return shown


def _unit(held: Guarantee, group_name: str | None) -> str:
    return {"group": group_noun(group_name), "client": "site"}.get(held.unit, held.unit)


def _stated(held: Guarantee, group_name: str | None) -> Entry:
    where = f" who is at {held.sites} sites" if held.sites > 1 else ""
    if set(held.observers) == set(OBSERVERS):
        against = "everybody, even a server that cheats"
    else:
        against = joined(map(observer_name, held.observers))
    return Entry(
        f"ε = {rounded_up(held.epsilon)} for one {_unit(held, group_name)}{where}",
        note=f"δ = {held.delta:g}, against {against}",
        alarm="too large to rely on" if held.caveat else "",
    )


def _bounded(held: Guarantee, group_name: str | None) -> Entry:
    right, found = (math.ceil(round(100 * x, 6)) for x in held.chances_at_most)
    units = many(_unit(held, group_name))
    return Entry(
        f"Picks right of two {units} at most {right} times in 100",
        note=f"It names at most {found} in 100, while wrongly naming 1 in 100.",
    )


def _unbounded(arms: Arms) -> str:
    cells = [cell for one in arms for cell in one.arm.cells]
    bare = [cell for cell in cells if not cell.bounds]
    if not bare:
        return ""
    ending = "so nothing bounds a better attack than those that were tried."
    if len(bare) == len(cells):
        return f"No guarantee covers these results, {ending}"
    observers: dict[str, dict[str, None]] = {}
    for cell in bare:
        observers.setdefault(cell.question, {})[observer_name(cell.observer)] = None
    parts = (f"{question} for {joined(names)}" for question, names in observers.items())
    return capitalised(f"no guarantee covers {'; or '.join(parts)}, {ending}")

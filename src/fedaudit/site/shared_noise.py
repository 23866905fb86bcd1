"""Holding a site's ε under shared noise against the noise that the other sites really added.

A site sees only its own share, and has to assume the rest. Their results together show it.
"""

from collections.abc import Sequence

from fedaudit.audit.verdict import worst
from fedaudit.data.naming import listing
from fedaudit.federation.guarantee import HONEST, OBSERVERS
from fedaudit.questions.results import ArmResult, Cell, CheckResult
from fedaudit.site.result import SiteResult

_SAME_NOISE = 1 - 1e-6
_TOO_LITTLE = (
    "This site's ε under shared noise does not hold, since {sites} did not prove as much noise in "
    "the sum. Give every site a ledger, and the same [federation] and [[defenses]], with one "
    "planned_size."
)


def with_noise_compared(results: Sequence[SiteResult]) -> list[SiteResult]:
    """Return the results without any ε, or pass by proof, that counts on missing noise."""
    least = {result.site: (result.noise_in_sum or (0, 0))[0] for result in results}
    compared = []
    for result in results:
        needed = (result.noise_in_sum or (0, 0))[1] * _SAME_NOISE
        short = [site for site in least if site != result.site and least[site] < needed]
        if short and any(claim.observers == HONEST for claim in result.audit.guarantees):
            arm = _on_own_noise(result.audit, _TOO_LITTLE.format(sites=listing(short)))
            result = result.model_copy(update={"audit": arm})
        compared.append(result)
    return compared


def _on_own_noise(arm: ArmResult, message: str) -> ArmResult:
    own = [claim for claim in arm.guarantees if claim.observers != HONEST]
    cells = list(map(_unproven, arm.cells))
    barred = [cell for cell in arm.cells if cell.rests_on_proof]
    check = CheckResult(
        id="noise-shared",
        kind="not-what-ran",
        outcome="failed",
        message=message,
        questions=list(dict.fromkeys(cell.question for cell in barred)),
        observers=[who for who in OBSERVERS if any(cell.observer == who for cell in barred)],
    )
    changes: dict[str, object] = {
        "guarantee": next(iter(own), None),
        "other_guarantees": own[1:],
        "no_guarantee": None if own else message,
        "cells": cells,
        "verdict": worst([arm.verdict, *(cell.verdict for cell in cells)]),
        "checks": [*arm.checks, check],
    }
    for key in ("reasons", "gaps") if barred else ("warnings",):
        changes[key] = [*getattr(arm, key), message]
    return arm.model_copy(update=changes)


def _unproven(cell: Cell) -> Cell:
    if cell.rests_on_proof:
        return Cell(question=cell.question, observer=cell.observer, verdict="inconclusive")
    return cell.model_copy(update={"bounds": {}, "bounded_by": None})

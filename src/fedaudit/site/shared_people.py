"""Whether the sites' passes also cover a person who has records at several of them.

A site answers for what it gives away itself. Only an ε for all the sites says what that adds up to.
"""

from collections.abc import Sequence

from fedaudit.audit.measurements import gated_metrics, limit_of
from fedaudit.federation.guarantee import Guarantee
from fedaudit.privacy.bounds import proves
from fedaudit.questions.registry import QUESTIONS
from fedaudit.questions.results import Cell, CheckResult
from fedaudit.site.result import SiteResult

_ONE_SITE_ONLY = (
    "This pass does not cover a person who has records at several sites. Each site was judged by "
    "itself, and what they give away adds up. For such a person, every site needs a proof whose ε "
    "at {sites} sites is within the limits."
)


def one_site_only(results: Sequence[SiteResult]) -> CheckResult | None:
    """Return the note that a pass needs, unless it holds for a person at all the sites too."""
    sites = results[0].site_count
    cells = ((result, cell) for result in results for cell in result.audit.cells if cell.verdict)
    if sites == 1 or all(_covers_all_sites(*judged) for judged in cells):
        return None
    message = _ONE_SITE_ONLY.format(sites=sites)
    return CheckResult(id="shared-people", kind="note", outcome="failed", message=message)


def _covers_all_sites(result: SiteResult, cell: Cell) -> bool:
    question = QUESTIONS.get(cell.question)
    if question and question.secret != "record":
        return True
    if question is None or not cell.rests_on_proof:
        return False
    limits = {
        metric.id: limit
        for metric in gated_metrics(question)
        if (limit := limit_of(result.policy, metric)) is not None
    }
    most = (result.policy or {}).get("max_epsilon")

    def is_accepted(claim: Guarantee) -> bool:
        is_small = not isinstance(most, int | float) or claim.epsilon <= most
        return is_small and proves(claim, limits)

    return any(
        claim.sites >= result.site_count and cell.observer in claim.observers and is_accepted(claim)
        for claim in result.audit.guarantees
    )

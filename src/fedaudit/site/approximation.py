"""How far a pass can rest on references that lack the other sites' records.

Local references understate a leak. What they find is real, and can fail an audit. That they find
little is not enough for a pass: that takes a stronger attack that fails too, or a wide margin.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fedaudit.audit.verdict import CONFIDENCE, decide
from fedaudit.federation.guarantee import BEYOND_SERVER, Observer
from fedaudit.questions.game import CoverageGap, GatedMetric, Judgement
from fedaudit.questions.membership.question import MEMBERSHIP
from fedaudit.questions.policy import Policy
from fedaudit.site.inspection import Inspection
from fedaudit.site.site import Site
from fedaudit.sources.positions import AttackAssignment
from fedaudit.support.estimate import corrected

REPLAYED = "replayed-"
_UNDERSTATEMENT = 4
"""The factor by which a leak's excess over chance may be too low. docs/sites.md measures it."""
_CAVEAT = (
    "The reference models are an approximation, trained at the site without the other sites' "
    "records. An attacker with more data finds more, so read every figure as a floor."
)


def approximation_of(
    seen: Inspection, judged: Judgement, assignments: Sequence[AttackAssignment]
) -> Judgement:
    site = seen.site
    observers = {REPLAYED + own.attack.name: own.observer for own in assignments}
    replays = [
        replace(figure, observer=observers[figure.attack])
        for figure in judged.gated
        if figure.attack in observers
    ]
    policy, gaps = site.spec.policy, list[CoverageGap]()
    if not replays and not seen.claim.masks_a_site:
        gaps += _of_peers(site)
    if policy and replays:
        gaps += _beside_replays(replays, judged, policy)
    elif policy:
        gaps += with_margin(judged.gated, policy)
    return Judgement(gaps=[replace(gap, yields_to_proof=True) for gap in gaps], warnings=[_CAVEAT])


def _beside_replays(
    replays: list[GatedMetric], judged: Judgement, policy: Policy
) -> Iterator[CoverageGap]:
    """A replay knows the other sites' very steps. If it fails, a weaker observer would."""
    for observer in BEYOND_SERVER:
        if (
            _verdict(judged.gated, policy, observer)
            == "pass"
            != _verdict(replays, policy, observer)
        ):
            yield CoverageGap(
                "membership",
                observer,
                f"The {observer}'s attacks keep within the limits on local references, but not "
                f"surely on replayed ones. What a well-informed {observer} finds lies between "
                "the two, and one site cannot tell where.",
            )
            return


def _of_peers(site: Site) -> Iterator[CoverageGap]:
    if site.recording.site_count > 1 and not site.sees_others:
        yield CoverageGap(
            "membership",
            "participant",
            "A participant can take its own update out of the global model, and this recording "
            "holds no other site's update to try that with.",
        )


def with_margin(figures: Sequence[GatedMetric], policy: Policy) -> Iterator[CoverageGap]:
    limits = policy.limits("membership")
    gated = [figure for figure in figures if figure.metric in limits]
    doubted: set[Observer] = set()
    for figure in gated:
        found = figure.interval(corrected(CONFIDENCE, len(gated)))
        chance = MEMBERSHIP.metric(figure.metric).chance or 0.0
        if found.value is None or found.low is None or found.low <= chance:
            continue
        if found.value <= limits[figure.metric] < chance + _UNDERSTATEMENT * (found.value - chance):
            doubted.add(figure.observer)
    for observer in sorted(doubted):
        yield CoverageGap(
            "membership",
            observer,
            f"The {observer} finds a leak. It is within the limits, but local references "
            "understate a leak, and there is no recording that can be replayed to see by how much.",
        )


def _verdict(figures: list[GatedMetric], policy: Policy, observer: Observer) -> str | None:
    anybody = policy.model_copy(update={"observers": [observer]})
    return decide(Judgement(gated=figures), anybody, [("membership", observer)]).verdict

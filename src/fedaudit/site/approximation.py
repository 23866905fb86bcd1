"""How far a pass can rest on references that lack the other sites' records.

Local references understate a leak. What they find is real, and can fail an audit. That they find
little is not enough for a pass: that takes a stronger attack that fails too, or a wide margin.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fedaudit.attacks.membership.attack import MembershipAttack
from fedaudit.audit.verdict import CONFIDENCE, decide
from fedaudit.federation.guarantee import BEYOND_SERVER, Observer
from fedaudit.questions.game import CoverageGap, GatedMetric, Judgement
from fedaudit.questions.policy import Policy
from fedaudit.site.playback import Playback
from fedaudit.site.site import Site
from fedaudit.support.estimate import corrected

REPLAYED = "replayed-"
_UNDERSTATEMENT = 4
"""The factor by which a leak's excess over chance may be too low. docs/flower.md measures it."""
_CHANCE = {"auc": 0.5, "tpr_at_1pct_fpr": 0.01}
_CAVEAT = (
    "The reference models are an approximation, trained at the site without the other sites' "
    "records. An attacker with more data finds more, so read every figure as a floor."
)


def approximation_of(
    site: Site, seen: Playback, judged: Judgement, attacks: Sequence[MembershipAttack]
) -> Judgement:
    observers = {REPLAYED + attack.name: attack.observer for attack in attacks}
    replays = [
        replace(gauge, observer=observers[gauge.attack])
        for gauge in judged.gauges
        if gauge.attack in observers
    ]
    policy, gaps = site.spec.policy, list[CoverageGap]()
    if not replays and not seen.claim.masks_a_site:
        gaps += _of_peers(site)
    if policy and replays:
        gaps += _beside_replays(replays, judged, policy)
    elif policy:
        gaps += _with_margin(judged.gauges, policy)
    return Judgement(gaps=gaps, warnings=[_CAVEAT])


def _beside_replays(
    replays: list[GatedMetric], judged: Judgement, policy: Policy
) -> Iterator[CoverageGap]:
    """A replay knows the other sites' very steps. If it fails, a weaker observer would."""
    for observer in BEYOND_SERVER:
        if (
            _verdict(judged.gauges, policy, observer)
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


def _with_margin(gauges: Sequence[GatedMetric], policy: Policy) -> Iterator[CoverageGap]:
    limits = policy.limits("membership")
    gated = [gauge for gauge in gauges if gauge.metric in limits]
    doubted: set[Observer] = set()
    for gauge in gated:
        found, chance = gauge.interval(corrected(CONFIDENCE, len(gated))), _CHANCE[gauge.metric]
        if found.value is None or found.low is None or found.low <= chance:
            continue
        if found.value <= limits[gauge.metric] < chance + _UNDERSTATEMENT * (found.value - chance):
            doubted.add(gauge.observer)
    for observer in sorted(doubted):
        yield CoverageGap(
            "membership",
            observer,
            f"The {observer} finds a leak. It is within the limits, but local references "
            "understate a leak, and this recording cannot be replayed to see by how much.",
        )


def _verdict(gauges: list[GatedMetric], policy: Policy, observer: Observer) -> str | None:
    anybody = policy.model_copy(update={"observers": [observer]})
    return decide(Judgement(gauges=gauges), anybody, [("membership", observer)]).verdict

"""How far a pass can rest on references that lack the other sites' records.

Local references understate a leak. What they find is real, and can fail an audit. That they find
little is not enough for a pass: that takes a stronger attack that fails too, or a wide margin.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from fedaudit.checks.check import Check
from fedaudit.data.naming import plural
from fedaudit.federation.guarantee import BEYOND_SERVER, OBSERVERS, Observer
from fedaudit.questions.arm import Arm
from fedaudit.questions.attribute.guessing import CALIBRATED
from fedaudit.questions.federations import federations_of
from fedaudit.questions.game import Flag, GatedMetric, Judgement
from fedaudit.questions.membership.game import REPLAYED
from fedaudit.questions.membership.question import MEMBERSHIP
from fedaudit.questions.membership.settings import MembershipSettings
from fedaudit.questions.registry import QUESTIONS
from fedaudit.sources.finished import FinishedModel
from fedaudit.sources.recorded.run import RecordedRun
from fedaudit.sources.settings import SourceKind
from fedaudit.support.estimate import corrected

UNDERSTATEMENT = 4
"""The factor by which a leak's excess over chance may be too low. docs/sites.md measures it."""
_FULL_CALIBRATION = 8
_CONFIDENCE = 0.95
_EXACT: dict[SourceKind, str] = {"simulation": "References are trained exactly as the target is."}


def _references(arm: Arm) -> int:
    settings = arm.spec.table(MembershipSettings)
    return settings.reference_models if settings else 0


def _understated(arm: Arm, judgement: Judgement) -> Iterator[Flag]:
    limits = arm.limits("membership")
    figures = [f for f in judgement.gated if f.question == "membership" and f.metric in limits]
    is_model = isinstance(arm.source, FinishedModel)
    if is_model and not _references(arm) and limits:
        message = (
            "Without reference models the audit can show a leak, but not rule one out. Describe "
            "the training in [federation], so that it can train some."
        )
        yield Flag("references-suffice", message, "membership")
    is_exact = isinstance(arm.source, FinishedModel) and arm.source.has_exact_references
    if any(figure.attack.startswith(REPLAYED) for figure in figures):
        yield from _beside_replays(arm, figures, limits)
    elif not is_exact and (is_model or _references(arm)):
        yield from _without_margin("membership", figures, limits)
    if not is_exact and (limits := arm.limits("attribute")):
        calibrated = [
            f for f in judgement.gated if (f.question, f.attack) == ("attribute", CALIBRATED)
        ]
        yield from _without_margin("attribute", calibrated, limits)


def _beside_replays(
    arm: Arm, figures: Sequence[GatedMetric], limits: Mapping[str, float]
) -> Iterator[Flag]:
    """Flag a pass that the same attacks on replays, which know more, do not bear out."""
    own_observer = {REPLAYED + a.attack.name: a.observer for a in federations_of(arm).assignments}
    replays = [
        replace(figure, observer=own_observer[figure.attack])
        for figure in figures
        if figure.attack in own_observer
    ]
    for observer in BEYOND_SERVER:
        if _are_within(figures, limits, observer) and not _are_within(replays, limits, observer):
            message = (
                f"The {observer}'s attacks keep within the limits on local references, but not "
                f"surely on replayed ones. What a well-informed {observer} finds lies between "
                "the two, and one site cannot tell where."
            )
            yield Flag("references-suffice", message, "membership", observer)
            return


def _are_within(
    figures: Sequence[GatedMetric], limits: Mapping[str, float], observer: Observer
) -> bool:
    able = OBSERVERS[: OBSERVERS.index(observer) + 1]
    outcomes = []
    for figure in figures:
        if figure.observer in able:
            least, most = MEMBERSHIP.metric(figure.metric).span(figure.interval(_CONFIDENCE))
            outcomes.append((least if figure.only_fails else most) <= limits[figure.metric])
    return bool(outcomes) and all(outcomes)


def _without_margin(
    question: str, figures: Sequence[GatedMetric], limits: Mapping[str, float]
) -> Iterator[Flag]:
    doubted: set[Observer] = set()
    for figure in figures:
        found = figure.interval(corrected(_CONFIDENCE, len(figures)))
        chance = QUESTIONS[question].metric(figure.metric).chance or 0.0
        if found.value is None or found.low is None or found.low <= chance:
            continue
        if found.value <= limits[figure.metric] < chance + UNDERSTATEMENT * (found.value - chance):
            doubted.add(figure.observer)
    for observer in sorted(doubted):
        message = (
            f"The {observer} finds a leak. It is within the limits, but local references "
            "understate a leak, and there is no recording that can be replayed to see by how much."
        )
        yield Flag("references-suffice", message, question, observer)


def _without_peers(arm: Arm) -> Iterator[str]:
    run = arm.source
    if not isinstance(run, RecordedRun) or run.can_replay or run.inspection.claim.masks_a_site:
        return
    if run.site.recording.site_count > 1 and not run.site.sees_others:
        yield (
            "A participant can take its own update out of the global model, and this recording "
            "holds no other site's update to try that with."
        )


def _weak_references(arm: Arm) -> Iterator[str]:
    count = _references(arm)
    if isinstance(arm.source, RecordedRun) and count:
        yield (
            "The reference models are an approximation, trained at the site without the other "
            "sites' records. An attacker with more data finds more, so read every figure as a "
            "floor."
        )
    elif count < _FULL_CALIBRATION:
        yield (
            f"With {plural(count, 'reference federation')}, the calibrated membership attacks are "
            "weaker than a patient attacker's, and understate the leak."
        )


CHECKS = (
    Check(
        "references-suffice",
        "weak-attacks",
        f"Replays agree with local references, or a leak {UNDERSTATEMENT} times as large as the "
        "one that was found would still be within the limits.",
        "proof",
        after=_understated,
        about=("membership", "attribute"),
        not_for=_EXACT,
    ),
    Check(
        "participant-view-recorded",
        "weak-attacks",
        "The recording can be replayed, or holds another site's updates.",
        "proof",
        before=_without_peers,
        about=("membership",),
        observer="participant",
        not_for={
            "simulation": "A simulation has every client's updates.",
            "model": "Only the outsider is judged.",
        },
    ),
    Check(
        "strong-references",
        "note",
        f"There are {_FULL_CALIBRATION} references or more, trained as the target was.",
        "proof",
        before=_weak_references,
        about=("membership",),
    ),
)

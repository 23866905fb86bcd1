"""Whether the attacks were in a position to find a leak, had there been one."""

from collections.abc import Iterator

from fedaudit.checks.check import Check, unless_simulated
from fedaudit.questions.arm import Arm
from fedaudit.questions.game import Flag, Judgement
from fedaudit.questions.registry import QUESTIONS
from fedaudit.sources.recorded.run import RecordedRun
from fedaudit.sources.settings import SOURCE_NAMES


def _unplayable(arm: Arm) -> Iterator[Flag]:
    for name in arm.questions:
        if not arm.can_play(name):
            message = (
                f"{SOURCE_NAMES[arm.source.kind].capitalize()} cannot be tested for {name}. Remove "
                f"[{name}] and its limits, or test it in a simulation."
            )
            yield Flag("question-testable", message, name)


def _unseen_colluders(arm: Arm) -> Iterator[Flag]:
    run, colluders = arm.source, arm.recipe.federation.colluders
    if not isinstance(run, RecordedRun) or colluders < 2:
        return
    # Colluders who leave only this site have its update, which is attacked.
    leaves_others = run.site.recording.site_count - colluders > 1
    if leaves_others and (not run.site.sees_others or run.hides_updates):
        message = (
            f"The recording does not hold the updates of the {colluders} colluders, so what they "
            "learn together was not attacked. Use a defence with a proof, or test it in a "
            "simulation."
        )
        yield Flag("colluders-seen", message, observer="participant")


def _unmeasured_limits(arm: Arm, judgement: Judgement) -> Iterator[Flag]:
    for name in arm.questions:
        measured = {figure.metric for figure in judgement.gated if figure.question == name}
        limits = arm.limits(name) if measured else {}
        for metric in map(QUESTIONS[name].metric, sorted(limits.keys() - measured)):
            if metric.is_of_the_worst_off:
                message = (
                    f"No attack gave the {metric.title}, which takes two reference models or more."
                )
                yield Flag("limits-measured", message, name)
            elif metric.limit and metric.limit.implied and not metric.is_limited_by_others(limits):
                message = (
                    f"No attack gave the {metric.title}, which takes a simulation in which the "
                    f"server sees single updates. Remove policy.{metric.limit.key}."
                )
                yield Flag("limits-measured", message, name, arm.source.credited("server"))


CHECKS = (
    Check(
        "question-testable",
        "weak-attacks",
        "The source can show every question that is asked.",
        "proof",
        before=_unplayable,
        not_for={"simulation": "A simulation can show every built-in question."},
    ),
    Check("attacks-finished", "weak-attacks", "Every attack ran to its end.", "proof"),
    Check(
        "limits-measured",
        "weak-attacks",
        "Some attack gave a figure for each limit.",
        "proof",
        after=_unmeasured_limits,
    ),
    Check(
        "colluders-seen",
        "weak-attacks",
        "The attacks get all that the colluders know.",
        "proof",
        before=_unseen_colluders,
        not_for={
            "simulation": "A simulation has every client's update.",
            "model": "A finished model has no rounds.",
        },
    ),
    Check("positive-control", "weak-attacks", "The attacks find a planted leak.", "proof"),
    Check("negative-control", "not-what-ran", "The attacks find nothing where nothing can leak."),
    Check(
        "every-client-judged",
        "weak-attacks",
        "The attacks reach every client, the smallest included.",
        "proof",
        about="records",
        not_for=unless_simulated("There is one holder, and all its candidates are judged."),
        always_shown=True,
    ),
    Check(
        "every-value-asked",
        "weak-attacks",
        "Hardly any record has a hidden value that is too rare to be guessed at.",
        "proof",
        about=("attribute",),
    ),
    Check(
        "whole-update-read",
        "weak-attacks",
        "Some attack reads every part of the model that can hold records.",
        "proof",
        about=("membership", "attribute", "reconstruction"),
    ),
    Check(
        "reconstruction-works",
        "weak-attacks",
        "The attacks can rebuild records through this model and this training.",
        "proof",
        about=("reconstruction",),
    ),
    Check(
        "guesses-discriminate",
        "weak-attacks",
        "An attack's guesses do not come near most non-members too.",
        "proof",
        about=("reconstruction",),
    ),
    Check(
        "best-placed-attacker",
        "weak-attacks",
        "Without a server, the attacker is a neighbour of the target.",
        about=("participation",),
        not_for=unless_simulated("Participation is played only in a simulation."),
    ),
    Check(
        "requests-testable",
        "weak-attacks",
        "The requests to forget leave an attack room to beat guessing, and there are several.",
        about=("unlearning",),
        not_for={"model": "A finished model shows no request to forget."},
        always_shown=True,
    ),
    Check(
        "unlearning-worked",
        "not-what-ran",
        "The unlearning method made the model forget, and kept it usable.",
        about=("unlearning",),
        not_for=unless_simulated("`requests-testable` already bars a pass on unlearning."),
        always_shown=True,
    ),
)

"""Which games an arm plays, and whom and what a policy can judge in them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

from fedaudit.audit.spec import Spec
from fedaudit.audit.sweep import ArmSpec
from fedaudit.federation.guarantee import OBSERVERS, Observer
from fedaudit.jobs.job import Job, Outputs
from fedaudit.questions.arm import Arm
from fedaudit.questions.cloak.game import cloak_games
from fedaudit.questions.cloak.tuning import tuner_of
from fedaudit.questions.epsilon.game import EpsilonGame
from fedaudit.questions.game import Game, Judgement
from fedaudit.questions.membership.game import MembershipGame
from fedaudit.questions.participation.game import ParticipationGame
from fedaudit.questions.policy import Policy
from fedaudit.questions.registry import QUESTIONS
from fedaudit.questions.results import Question
from fedaudit.questions.unlearning.game import UnlearningGame
from fedaudit.support.errors import Fault, suggest


class Tuning(Protocol):
    """A stage before the games, which settles a defence's keys."""

    def jobs(self) -> Sequence[Job]: ...

    def settle(self, outputs: Outputs) -> tuple[Arm, Judgement]:
        """The arm that plays the games, and what the report should show of the tuning."""


GAMES: tuple[Callable[[Arm], Sequence[Game]], ...] = (
    lambda arm: [MembershipGame(arm, arm.spec.membership)] if arm.spec.membership else [],
    lambda arm: [ParticipationGame(arm)] if arm.spec.participation else [],
    lambda arm: [UnlearningGame(arm, arm.spec.unlearning)] if arm.spec.unlearning else [],
    lambda arm: [EpsilonGame(arm)],
    cloak_games,
)
TUNINGS: tuple[Callable[[Arm], Tuning | None], ...] = (tuner_of,)

_OBSERVERS_OF: Mapping[Question, tuple[Observer, ...]] = {
    "membership": OBSERVERS,
    "participation": ("outsider", "participant"),
    "unlearning": ("participant", "server"),
}
_LIMITED_BY = {
    "max_auc": ("membership", "participation"),
    "max_tpr_at_1pct_fpr": ("membership",),
    "max_asr_over_prior": ("unlearning",),
}


def asked(spec: Spec) -> list[tuple[Question, Observer]]:
    """Each question of the spec, with each observer who exists and does not know the answer."""
    return [
        (question, observer)
        for question in QUESTIONS
        if getattr(spec, question, None) is not None
        for observer in _OBSERVERS_OF[question]
        if observer != "server" or spec.federation.has_server
    ]


def deciding(policy: Policy, arms: Sequence[ArmSpec]) -> list[bool]:
    """Whether the overall verdict rests on each arm."""
    if policy.arm is not None:
        return [arm.stack.name == policy.arm for arm in arms]
    first = next((arm.stack.place for arm in arms if arm.defenses), "")
    return [arm.stack.place == first for arm in arms]


def policy_faults(spec: Spec, arms: Sequence[ArmSpec]) -> Iterator[Fault]:
    """A policy that applies to nothing would pass whatever leaks."""
    if (policy := spec.policy) is None:
        return
    if not any(deciding(policy, arms)):
        names = {arm.stack.name for arm in arms}
        yield Fault("policy.arm", f"no arm is '{policy.arm}'", suggest(str(policy.arm), names))
    questions = {question for question, _ in asked(spec)}
    idle = [
        Fault(
            f"policy.{key}",
            f"it limits {' and '.join(limited)}, which the spec does not ask about",
            f"Add a [{limited[0]}] table, or remove it",
        )
        for key, limited in _LIMITED_BY.items()
        if getattr(policy, key) not in (Policy.model_fields[key].default, 1)
        and questions.isdisjoint(limited)
    ]
    yield from idle
    if not idle and not all(any(policy.judges(*cell) for cell in asked(arm.spec)) for arm in arms):
        yield Fault(
            "policy",
            "it applies to nothing: no question that is asked has both a limit and an observer",
            "Ask a question, set its limit, and name observers that this federation has",
        )

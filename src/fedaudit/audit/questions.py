"""Which games an arm plays, and whom and what a policy can judge in them."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pkgutil import resolve_name

from fedaudit.audit.spec import Spec
from fedaudit.audit.sweep import ArmSpec
from fedaudit.federation.guarantee import HONEST, Observer
from fedaudit.questions.arm import Arm, SpecTables
from fedaudit.questions.epsilon.game import EpsilonGame
from fedaudit.questions.game import Game
from fedaudit.questions.policy import Policy
from fedaudit.questions.question import Limit
from fedaudit.questions.registry import DEFENSE_GAMES, QUESTIONS
from fedaudit.questions.secrets import SecretsGame
from fedaudit.support.errors import Fault, suggest


def game_makers(arm: Arm) -> Iterator[Callable[[], Game]]:
    """For each question that is asked, for the test of ε, and for defences with checks."""
    for name, question in QUESTIONS.items():
        if (settings := getattr(arm.spec, name, None)) is not None:
            game = question.game
            yield partial(resolve_name(game) if isinstance(game, str) else game, arm, settings)
    yield partial(EpsilonGame, arm)
    if arm.dataset.planted is not None:
        yield partial(SecretsGame, arm)
    for name, game in DEFENSE_GAMES.items():
        for defense in arm.defenses:
            if any(vars(kind).get("name") == name for kind in type(defense).mro()):
                yield partial(resolve_name(game), arm, defense)
                break


def asked(spec: SpecTables) -> list[tuple[str, Observer]]:
    """Each question of the spec, with each observer who exists and does not know the answer."""
    return [
        (name, observer)
        for name, question in QUESTIONS.items()
        if (settings := getattr(spec, name, None)) is not None
        for observer in question.observers
        if observer != "server" or spec.federation.has_server
        if observer in HONEST or getattr(settings, "malicious", False)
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
    limited_by: dict[Limit, list[str]] = {}
    for name, question in QUESTIONS.items():
        for limit in filter(None, (metric.limit for metric in question.metrics)):
            limited_by.setdefault(limit, []).append(name)
    idle = [
        Fault(
            f"policy.{limit.key}",
            f"it limits {' and '.join(limited)}, which the spec does not ask about",
            f"Add a [{limited[0]}] table, or remove it",
        )
        for limit, limited in limited_by.items()
        if getattr(policy, limit.key) not in (limit.default, 1) and questions.isdisjoint(limited)
    ]
    yield from idle
    if not idle and not all(any(policy.judges(*cell) for cell in asked(arm.spec)) for arm in arms):
        yield Fault(
            "policy",
            "it applies to nothing: no question that is asked has both a limit and an observer",
            "Ask a question, set its limit, and name observers that this federation has",
        )

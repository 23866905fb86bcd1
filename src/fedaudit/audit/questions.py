"""Which games an arm plays, and whom and what a policy can judge in them."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from pkgutil import resolve_name

from fedaudit.audit.spec import Spec
from fedaudit.audit.sweep import ArmSpec
from fedaudit.questions.arm import Arm, cells_of, questions_of
from fedaudit.questions.epsilon.game import EpsilonGame
from fedaudit.questions.game import Game
from fedaudit.questions.policy import Policy
from fedaudit.questions.question import Limit
from fedaudit.questions.real_run import RealRunGame
from fedaudit.questions.registry import DEFENSE_GAMES, QUESTIONS
from fedaudit.questions.secrets import SecretsGame
from fedaudit.support.errors import Fault, suggest


def game_makers(arm: Arm) -> Iterator[Callable[[], Game]]:
    """List a maker for the game of each question, and for each test of what is claimed."""
    for name in filter(arm.can_play, arm.questions):
        game = QUESTIONS[name].game
        maker = resolve_name(game) if isinstance(game, str) else game
        yield partial(maker, arm, getattr(arm.spec, name))
    if arm.real_run:
        yield partial(RealRunGame, arm.real_run)
        return
    yield partial(EpsilonGame, arm)
    if arm.dataset.planted is not None:
        yield partial(SecretsGame, arm)
    for name, game in DEFENSE_GAMES.items():
        for defense in arm.defenses:
            if any(vars(kind).get("name") == name for kind in type(defense).mro()):
                yield partial(resolve_name(game), arm, defense)
                break


def deciding(policy: Policy, arms: Sequence[ArmSpec]) -> list[bool]:
    """Tell whether the overall verdict rests on each arm."""
    if policy.arm is not None:
        return [arm.stack.name == policy.arm for arm in arms]
    first = next((arm.stack.place for arm in arms if arm.defenses), "")
    return [arm.stack.place == first for arm in arms]


def policy_faults(spec: Spec, arms: Sequence[ArmSpec]) -> Iterator[Fault]:
    """Refuse a policy that applies to nothing, since it would pass whatever leaks."""
    if (policy := spec.policy) is None:
        return
    if not any(deciding(policy, arms)):
        names = {arm.stack.name for arm in arms}
        yield Fault("policy.arm", f"no arm is '{policy.arm}'", suggest(str(policy.arm), names))
    idle = list(idle_limits(policy, questions_of(spec)))
    yield from idle
    cells = (cells_of(arm.spec, has_server=arm.spec.federation.has_server) for arm in arms)
    if not idle and not all(any(policy.judges(*cell) for cell in own) for own in cells):
        yield Fault(
            "policy",
            "it applies to nothing: no question that is asked has both a limit and an observer",
            "Ask a question, set its limit, and name observers that this federation has",
        )


def idle_limits(policy: Policy, asked: Collection[str]) -> Iterator[Fault]:
    """Refuse each limit that is set on a question that is not asked."""
    limited_by: dict[Limit, list[str]] = {}
    for name, question in QUESTIONS.items():
        for limit in filter(None, (metric.limit for metric in question.metrics)):
            limited_by.setdefault(limit, []).append(name)
    main_limits = {question.main_metric.limit for question in QUESTIONS.values()}
    for limit, limited in limited_by.items():
        harmless = (None, 1) if limit in main_limits else (None, 1, limit.default)
        is_set = limit.key in policy.model_fields_set and getattr(policy, limit.key) not in harmless
        if is_set and not set(asked).intersection(limited):
            yield Fault(
                f"policy.{limit.key}",
                f"it limits {' and '.join(limited)}, which the spec does not ask about",
                f"Add a [{limited[0]}] table, or remove it",
            )

"""The `[policy]` table: the limits that a verdict is given against."""

from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, SerializeAsAny, create_model

from fedaudit.federation.guarantee import HONEST, Observer
from fedaudit.questions.question import Limit
from fedaudit.questions.registry import QUESTIONS
from fedaudit.support.settings import Positive, Settings


class Policy(Settings):
    """What may leak, and to whom."""

    observers: Annotated[list[Observer], Field(min_length=1)] = list(HONEST)
    """Whom the limits hold against."""
    arm: str | None = None
    """The defence whose verdict is the audit's. By default the first, or else `none`."""
    max_epsilon: Positive | None = None
    """An accounted ε within this settles what small samples leave inconclusive."""
    min_utility: float | None = None
    """No model passes that is worse than this by `task.utility`. `fedaudit model` requires it."""

    def limits(self, question: str) -> dict[str, float]:
        """The limits in force on a question, by metric. A limit of 1 is none."""
        metrics = QUESTIONS[question].metrics
        values = {metric.id: getattr(self, metric.limit.key) for metric in metrics if metric.limit}
        return {name: limit for name, limit in values.items() if limit is not None and limit < 1}

    def judges(self, question: str, observer: Observer) -> bool:
        """A malicious server is audited only on request, and then counts as a server."""
        is_named = observer in self.observers or (
            observer not in HONEST and "server" in self.observers
        )
        return is_named and bool(self.limits(question))

    def __reduce__(self) -> tuple[Any, ...]:
        return _policy_of, (self.model_dump(exclude_unset=True),)


def policy_model() -> type[Policy]:
    """`Policy`, with a key for each limit of the registered questions."""
    metrics = (metric for question in QUESTIONS.values() for metric in question.metrics)
    return _with_limits(tuple({m.limit: m.chance for m in metrics if m.limit}.items()))


@cache
def _with_limits(limits: tuple[tuple[Limit, float | None], ...]) -> type[Policy]:
    keys: dict[str, Any] = {}
    for limit, chance in limits:
        # No attack stays below chance for sure, so such a limit could never be met.
        value = Annotated[float, Field(gt=chance, le=1) if chance else Field(ge=0, le=1)]
        kind = value | None if limit.default is None else value
        keys[limit.key] = kind, Field(limit.default, description=limit.description)
    return create_model("Policy", __base__=Policy, __doc__=Policy.__doc__, **keys)


def _policy_of(keys: object) -> object:
    return policy_model().model_validate(keys) if isinstance(keys, Mapping) else keys


StoredPolicy = Annotated[SerializeAsAny[Policy], BeforeValidator(_policy_of)]
"""The type of a field that holds a policy, with all its limits."""

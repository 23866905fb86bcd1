"""The `[policy]` table: the limits that a verdict is given against."""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Annotated, Any, Self

from pydantic import Field, create_model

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
    """An ε up to this counts as a proof, and a larger one does not, whatever it bounds."""
    min_utility: float | None = None
    """No model passes that is worse than this by `task.utility`. `fedaudit model` requires it."""

    def limits(self, question: str) -> dict[str, float]:
        """Return the limits in force on a question that is asked, by metric. 1 is no limit."""
        return {name: limit for name, limit in self._values(question).items() if limit < 1}

    def judges(self, question: str, observer: Observer) -> bool:
        """Tell whether a cell gets a verdict. A server that cheats counts as a server."""
        is_named = observer in self.observers or (
            observer not in HONEST and "server" in self.observers
        )
        return is_named and bool(self.limits(question))

    def for_questions(self, asked: Iterable[str]) -> Self:
        """Return the policy with the defaults of these questions, and no limit on any other."""
        keys: dict[str, float | None] = {
            metric.limit.key: None
            for question in QUESTIONS.values()
            for metric in question.metrics
            if metric.limit
        }
        for name in asked:
            values = self._values(name)
            limited = (metric for metric in QUESTIONS[name].metrics if metric.id in values)
            keys |= {metric.limit.key: values[metric.id] for metric in limited if metric.limit}
        return self.model_copy(update=keys)

    def _values(self, name: str) -> dict[str, float]:
        question, values = QUESTIONS[name], dict[str, float | None]()
        for metric in question.metrics:
            if metric.limit:
                value = getattr(self, metric.limit.key)
                default = values.get(metric.limit.follows or "", metric.limit.default)
                values[metric.id] = default if value is None else value
        main = question.main_metric
        if main.limit and main.chance is not None and set(values.values()) == {None}:
            return {main.id: min(round(main.chance + main.margin, 10), 1.0)}
        limits = {metric: value for metric, value in values.items() if value is not None}
        for metric in question.metrics:
            implied = metric.limit and metric.limit.implied and metric.limit.implied(limits)
            if implied and metric.id not in limits:
                limits[metric.id] = implied
        return limits

    def __reduce__(self) -> tuple[Any, ...]:
        return _policy_of, (self.model_dump(exclude_unset=True),)


def policy_model() -> type[Policy]:
    """Return `Policy`, with a key for each limit of the registered questions."""
    metrics = (metric for question in QUESTIONS.values() for metric in question.metrics)
    return _with_limits(tuple({m.limit: m.chance for m in metrics if m.limit}.items()))


@cache
def _with_limits(limits: tuple[tuple[Limit, float | None], ...]) -> type[Policy]:
    keys: dict[str, Any] = {}
    for limit, chance in limits:
        # No attack stays below chance for sure, so such a limit could never be met.
        value = Annotated[float, Field(gt=chance, le=1) if chance else Field(ge=0, le=1)]
        keys[limit.key] = value | None, Field(limit.default, description=limit.description)
    return create_model("Policy", __base__=Policy, __doc__=Policy.__doc__, **keys)


def _policy_of(keys: Mapping[str, Any]) -> Policy:
    return policy_model().model_validate(keys)

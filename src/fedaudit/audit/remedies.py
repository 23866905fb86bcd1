"""The changes that may bring a federation within its policy, each from mild to strong."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fedaudit.audit.defense_stacks import UNDEFENDED
from fedaudit.audit.spec import Spec
from fedaudit.audit.sweep import read_stacks
from fedaudit.data.naming import plural
from fedaudit.federation.guarantee import BEYOND_SERVER
from fedaudit.questions.membership.settings import MembershipSettings
from fedaudit.questions.registry import QUESTIONS
from fedaudit.questions.results import Cell

_CLIP_NORMS = (1.0, 0.3, 3.0, 10.0)
_REPEATS = 3
_SHORTENINGS = (1.5, 2, 3, 5, 8, 12, 20, 40)
_WEIGHT_DECAYS = (0.001, 0.003, 0.01, 0.03, 0.1)
_NOISE_MULTIPLIERS = (
    0.002,
    0.005,
    0.01,
    0.015,
    0.02,
    0.03,
    0.04,
    0.05,
    0.07,
    0.1,
    0.15,
    0.2,
    0.3,
    0.5,
    1.0,
)


@dataclass(frozen=True)
class SpecChange:
    """Keys of `[federation]` and `[model]` to set, and a `[[defenses]]` table to audit, if any.

    A key whose value is None is removed.
    """

    words: tuple[str, ...] = ()
    federation: Mapping[str, Any] = field(default_factory=dict)
    defense: Mapping[str, Any] | None = None
    arm: str = UNDEFENDED
    model: Mapping[str, Any] = field(default_factory=dict)

    def __add__(self, other: "SpecChange") -> "SpecChange":
        defended = self if self.defense else other
        new = [key for key in other.federation if key not in self.federation]
        words = (*self.words, *(other.words if new or other.defense else ()))
        federation, model = {**self.federation, **other.federation}, {**self.model, **other.model}
        return SpecChange(words, federation, defended.defense, defended.arm, model)

    def __str__(self) -> str:
        *others, last = self.words or ["no change"]
        return f"{', '.join(others)} and {last}" if others else last

    def __hash__(self) -> int:
        return hash(json.dumps([self.federation, self.defense, self.model], sort_keys=True))

    def applied_to(self, spec: Spec, seed: int) -> dict[str, Any]:
        """Return the tables of a spec whose policy judges this change, and nothing else."""
        tables = spec.model_dump(
            exclude_unset=True, exclude_none=True, exclude={"defenses", "sweep"}
        )
        for name, keys in (("federation", self.federation), ("model", self.model)):
            table = {**tables.get(name, {}), **keys}
            tables[name] = {key: value for key, value in table.items() if value is not None}
        tables["policy"] = {**tables["policy"], "arm": self.arm}
        return tables | {"seed": seed} | ({"defenses": [self.defense]} if self.defense else {})


def repeats_for(spec: Spec) -> int:
    """Return how many trainings an audit needs, as in one a blind attack can seem to work."""
    return max(spec.repeats, _REPEATS if spec.table(MembershipSettings) else 1)


UNCHANGED = SpecChange()
SECURE_AGGREGATION = SpecChange(("secure aggregation",), {"secure_aggregation": True})


@dataclass(frozen=True)
class Remedy:
    """One kind of change. Each step is taken to leak less than the last, and to cost more."""

    name: str
    steps: Sequence[SpecChange]
    alternatives: Sequence[Sequence[SpecChange]] = ()
    """The same steps with other clip norms, of which only the most useful are tried."""


def can_use_secure_aggregation(spec: Spec, unmet: Collection[Cell]) -> bool:
    federation = spec.federation
    is_possible = federation.aggregator != "fedmedian" and not federation.secure_aggregation
    return is_possible and any(cell.observer == "server" for cell in unmet)


def remedies(
    spec: Spec, unmet: Collection[Cell], private: Sequence[SpecChange]
) -> Iterator[Remedy]:
    """Yield the remedies that can help in all these cells, the most promising first.

    Args:
        spec: The federation as it is.
        unmet: The cells in which it does not pass.
        private: The tuned DP-SGD at falling values of ε, if the model can train by it.
    """
    questions, observers = {cell.question for cell in unmet}, {cell.observer for cell in unmet}
    if private and all(QUESTIONS[question].secret != "client" for question in questions):
        yield Remedy("DP-SGD with less noise", private)
    if questions == {"membership"}:  # Less overfitting does nothing for the other questions.
        yield Remedy("less training", list(dict.fromkeys(_shorter_trainings(spec))))
        if not spec.federation.train:
            yield Remedy("weight decay", [_weight_decay(decay) for decay in _WEIGHT_DECAYS])
    for table, stack in zip(spec.defenses, read_stacks(spec)[1:], strict=True):
        own = f"your defence {stack.name}"
        yield Remedy(own, [SpecChange((own,), {}, table, stack.name)])
    at_server = spec.federation.has_server and observers <= set(BEYOND_SERVER)
    name, where = ("central-dp", "the server") if at_server else ("local-dp", "each site")
    first, *others = ([_noise(name, where, z, c) for z in _NOISE_MULTIPLIERS] for c in _CLIP_NORMS)
    yield Remedy(f"noise at {where}", first, others)


def _shorter_trainings(spec: Spec) -> Iterator[SpecChange]:
    """Yield ever shorter trainings. Local epochs go first, since they overfit most."""
    federation = spec.federation
    before = 1 if federation.train else federation.local_epochs
    for factor in _SHORTENINGS:
        epochs = max(1, round(before / factor))
        rounds = max(1, min(federation.rounds, round(federation.rounds * before / factor / epochs)))
        keys: dict[str, int] = {"local_epochs": epochs} if epochs < before else {}
        keys |= {"rounds": rounds} if rounds < federation.rounds else {}
        if keys:
            each = "" if federation.train else f" of {plural(epochs, 'local epoch')}"
            yield SpecChange((f"training for only {plural(rounds, 'round')}{each}",), keys)


def _weight_decay(decay: float) -> SpecChange:
    return SpecChange(
        (f"a weight decay of {decay:g}",), {}, {"name": "l2", "weight_decay": decay}, "l2"
    )


def _noise(name: str, where: str, multiplier: float, norm: float) -> SpecChange:
    words = f"noise at {where} (a multiplier of {multiplier:g}, clipped at {norm:g})"
    return SpecChange(
        (words,), {}, {"name": name, "noise_multiplier": multiplier, "clip_norm": norm}, name
    )

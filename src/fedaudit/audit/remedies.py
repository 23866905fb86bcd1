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
_PRIVATE_BATCH, _MOST_BATCH_GROWTH = 256, 8
_REPEATS = 3
_SHORTENINGS = (1.5, 2, 3, 5, 8, 12, 20, 40)
_WEIGHT_DECAYS = (0.001, 0.003, 0.01, 0.03, 0.1)
_EPSILONS = (100.0, 50.0, 30.0, 16.0, 10.0, 8.0, 6.0, 4.0, 3.0, 2.0, 1.0)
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
class Change:
    """Keys of `[federation]` to set, and a `[[defenses]]` table to audit, if any."""

    words: tuple[str, ...] = ()
    federation: Mapping[str, Any] = field(default_factory=dict)
    defense: Mapping[str, Any] | None = None
    arm: str = UNDEFENDED

    def __add__(self, other: "Change") -> "Change":
        defended = self if self.defense else other
        federation = {**self.federation, **other.federation}
        return Change((*self.words, *other.words), federation, defended.defense, defended.arm)

    def __str__(self) -> str:
        return " and ".join(self.words) or "no change"

    def __hash__(self) -> int:
        return hash(json.dumps([self.federation, self.defense], sort_keys=True))

    def applied_to(self, spec: Spec, seed: int) -> dict[str, Any]:
        """The tables of a spec whose policy judges this change, and nothing else."""
        tables = spec.model_dump(exclude_unset=True, exclude={"defenses", "sweep"})
        tables["federation"] = {**tables.get("federation", {}), **self.federation}
        tables["policy"] = {**tables["policy"], "arm": self.arm}
        tables |= {"seed": seed, "repeats": repeats_for(spec)}
        return tables | ({"defenses": [self.defense]} if self.defense else {})


def repeats_for(spec: Spec) -> int:
    """In one training, one site's coins often fall so that a blind attack seems to work."""
    return max(spec.repeats, _REPEATS if spec.table(MembershipSettings) else 1)


SECURE_AGGREGATION = Change(("secure aggregation",), {"secure_aggregation": True})


@dataclass(frozen=True)
class Remedy:
    """One kind of change. Each step is taken to leak less than the last, and to cost more."""

    steps: Sequence[Change]
    alternatives: Sequence[Sequence[Change]] = ()
    """The same steps with other clip norms and rates, of which only the most useful are tried."""


def can_use_secure_aggregation(spec: Spec, unmet: Collection[Cell]) -> bool:
    federation = spec.federation
    is_possible = federation.aggregator != "fedmedian" and not federation.secure_aggregation
    return is_possible and any(cell.observer == "server" for cell in unmet)


def remedies(spec: Spec, unmet: Collection[Cell]) -> Iterator[Remedy]:
    """Those that can help in all these cells, the cheapest to try first."""
    questions, observers = {cell.question for cell in unmet}, {cell.observer for cell in unmet}
    most_epsilon = spec.policy.max_epsilon if spec.policy else None
    if questions == {"membership"}:  # Less overfitting does nothing for the other questions.
        yield Remedy(list(dict.fromkeys(_shorter_trainings(spec))))
        if not spec.federation.train:
            yield Remedy([_weight_decay(decay) for decay in _WEIGHT_DECAYS])
    for table, stack in zip(spec.defenses, read_stacks(spec)[1:], strict=True):
        yield Remedy([Change((f"your defence {stack.name}",), {}, table, stack.name)])
    if all(QUESTIONS[question].secret != "client" for question in questions):
        epsilons = sorted({*_EPSILONS, *filter(None, [most_epsilon])}, reverse=True)
        first, *others = (
            [_dp_sgd(e, *tuning) for e in epsilons] for tuning in _private_tunings(spec)
        )
        yield Remedy(first, others)
    at_server = spec.federation.has_server and observers <= set(BEYOND_SERVER)
    name, where = ("central-dp", "the server") if at_server else ("local-dp", "each site")
    first, *others = ([_noise(name, where, z, c) for z in _NOISE_MULTIPLIERS] for c in _CLIP_NORMS)
    yield Remedy(first, others)


def _shorter_trainings(spec: Spec) -> Iterator[Change]:
    """Local epochs go first, since they overfit most. An own loop sets its own."""
    federation = spec.federation
    before = 1 if federation.train else federation.local_epochs
    for factor in _SHORTENINGS:
        epochs = max(1, round(before / factor))
        rounds = max(1, min(federation.rounds, round(federation.rounds * before / factor / epochs)))
        keys: dict[str, int] = {"local_epochs": epochs} if epochs < before else {}
        keys |= {"rounds": rounds} if rounds < federation.rounds else {}
        if keys:
            each = f" of {plural(epochs, 'local epoch')}" * (not federation.train)
            yield Change((f"training for only {plural(rounds, 'round')}{each}",), keys)


def _weight_decay(decay: float) -> Change:
    return Change(
        (f"a weight decay of {decay:g}",), {}, {"name": "l2", "weight_decay": decay}, "l2"
    )


def _private_tunings(spec: Spec) -> Iterator[tuple[float, dict[str, float]]]:
    """Clip norms, with larger batches and rates to match: a step's noise is shared by its batch."""
    batch, rate = spec.federation.batch_size, spec.federation.learning_rate
    growth = max(1, min(_MOST_BATCH_GROWTH, _PRIVATE_BATCH // batch))
    if growth == 1:
        yield from ((norm, {}) for norm in _CLIP_NORMS)
        return
    for norm, boost in ((1.0, 1), (1.0, 2.5), (1.0, 6), (0.3, 2.5), (3.0, 1), (3.0, 0.35)):
        yield (
            norm,
            {"batch_size": batch * growth, "learning_rate": float(f"{rate * growth * boost:.2g}")},
        )


def _dp_sgd(epsilon: float, norm: float, keys: dict[str, float]) -> Change:
    words = f"noise in each training step (DP-SGD with ε = {epsilon:g}, clipped at {norm:g}"
    if keys:
        words += f", in batches of {keys['batch_size']} at a rate of {keys['learning_rate']:g}"
    defense = {"name": "dp-sgd", "epsilon": epsilon, "clip_norm": norm}
    return Change((f"{words})",), keys, defense, "dp-sgd")


def _noise(name: str, where: str, multiplier: float, norm: float) -> Change:
    words = f"noise at {where} (a multiplier of {multiplier:g}, clipped at {norm:g})"
    return Change(
        (words,), {}, {"name": name, "noise_multiplier": multiplier, "clip_norm": norm}, name
    )

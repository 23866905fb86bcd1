"""The one shape of an attack on any question: it observes federations, and then scores."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeVar

import numpy as np

from fedaudit.attacks.views import QueryView, RoundView
from fedaudit.federation.guarantee import OBSERVERS, Observer
from fedaudit.federation.records import Records
from fedaudit.federation.training import LocalTraining
from fedaudit.federation.view import Access, FederationProtocol
from fedaudit.models.factory import ModelFactory
from fedaudit.support.arrays import Array, Bools, Floats, Ints
from fedaudit.support.errors import InputError
from fedaudit.support.usercode import Pluggable
from fedaudit.tasks.task import Task

Signals = Mapping[str, Array]
"""The named arrays that an attack keeps of one federation."""
_Attack = TypeVar("_Attack", bound="Attack")


@dataclass(frozen=True, eq=False)
class Evidence:
    """The signals of several federations, stacked along a new first axis.

    The candidates are records for membership, the one target client for participation, and the
    classes for unlearning.
    """

    targets: Signals
    """The signals of the federations to be judged, whose truth is secret."""
    references: Signals
    """The signals of the attacker's own federations."""
    mask: Bools
    """A row for each reference, true for the candidates that were in."""
    labels: Ints
    """Each candidate's class or, where the task has none, its stratum."""
    prior: Floats | None = None
    """How likely each candidate is to be in before any model is seen, if not all are alike."""
    candidates: Records | None = None
    """For membership, the records themselves."""
    units: Ints | None = None
    """For membership, each candidate's group. The candidates of one are in or out together."""


class Attack(Pluggable, ABC):
    """The base of every attack. One instance serves many federations, so keep nothing on it."""

    name: ClassVar[str]
    question: ClassVar[str] = "membership"
    """Whose game reads its signals, where several questions' attacks watch one federation."""
    needs: ClassVar[Access]
    """What it reads. That decides who can run it, and what its view holds."""
    observer: ClassVar[Observer] = "outsider"
    """Set it to keep the attack from weaker observers who are shown what it needs."""
    min_references: ClassVar[int] = 0
    """The fewest reference federations that `score` can do with."""
    threshold: ClassVar[float | None] = None
    """The score above which an attack that tunes itself says "in". It then gets no references."""
    needs_classes: ClassVar[bool] = False
    """Whether it reads the outputs as the logits of one class."""

    def suits(self, task: Task) -> bool:
        """Tell whether the attack has a meaning for this task. If not, it is left out."""
        return task.has_classes or not self.needs_classes

    def suits_training(self, training: LocalTraining) -> bool:
        """Tell whether the attack is made for such training. If not, it is left out."""
        return True

    def why_unfit(self, model: ModelFactory) -> str | None:
        """Say why the attack does not apply to this model, or return None if it does.

        An attack that does not apply is left out, and the report gives the reason.
        """
        return None

    def observer_in(self, protocol: FederationProtocol) -> Observer | None:
        """Return the weakest observer who can run this attack here, or None if nobody can."""
        observer = max(protocol.recipient(self.needs), self.observer, key=OBSERVERS.index)
        return observer if protocol.has_server or observer != "server" else None

    @abstractmethod
    def observe(self, view: Any) -> Signals:
        """Turn what the observer is shown of one federation into named arrays."""

    @abstractmethod
    def score(self, evidence: Evidence) -> Floats:
        """Return scores with a row for each target and a column for each candidate.

        A higher score means that the candidate is likelier to have been trained on.
        """

    def exposure(self, evidence: Evidence) -> Floats | None:
        """Return by how many standard deviations training moves each candidate's score.

        It is used for membership, and may read the references only. Where an attack gives none,
        `lira` decides which records are the most exposed.
        """
        return None

    def details(self, evidence: Evidence) -> Mapping[str, float]:
        """Return further figures for the report."""
        return {}

    @property
    def signal_set(self) -> str:
        """The name under which its signals are kept. Attacks that observe alike share one."""
        return self.name

    @property
    def fingerprint(self) -> str:
        return self.origin.fingerprint if self.origin else type(self).__qualname__ + self.name


class QueryAttack(Attack):
    """An attack on the answers of the served model."""

    needs: ClassVar[Access] = "answers"

    def observe(self, view: QueryView) -> Signals:
        """Return the model's `answers`, which are asked for once and shared among attacks."""
        return {"answers": view.answers}

    @property
    def signal_set(self) -> str:
        return "answers" if type(self).observe is QueryAttack.observe else self.name


class SignalAttack(QueryAttack):
    """An attack on the task's membership signal, which suits every task."""

    def observe(self, view: QueryView) -> Signals:
        """Return each candidate's `signal`, whose first column rises with a better fit."""
        return {"signal": view.signal}

    @property
    def signal_set(self) -> str:
        return "signal" if type(self).observe is SignalAttack.observe else self.name


class RoundAttack(Attack):
    """An attack on the models that pass during training."""

    needs: ClassVar[Access] = "global-models"
    observer: ClassVar[Observer] = "participant"
    readings: int = 0
    """How often in a run it replays the training and takes every candidate's gradient."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # Ignoring it would hand the attack no update, and it would find nothing.
        if hasattr(cls, "needs_holders_model"):
            raise TypeError('needs_holders_model is gone. Write needs = "updates" in its place')

    @abstractmethod
    def observe(self, view: RoundView) -> Signals:
        """Return the signals of one round, or an empty dict if the round shows nothing.

        `score` gets each name's mean over the rounds, with NaN where there never was a number.
        """

    def reads_holder(self, protocol: FederationProtocol) -> bool:
        """Tell whether each holder needs a view of its own. One view for all is much faster."""
        return True

    def on_decoy(self) -> "RoundAttack | None":
        """Return the attack that runs on the decoy, where a cheaper form tests the game as well."""
        return self

    def finish(self, view: RoundView) -> Signals:
        """Return further signals from `view.state` after the last round. `seen.sent` is empty."""
        return {}


class AttackRun:
    """One attack following the rounds of one federation, against one holder."""

    def __init__(self, attack: RoundAttack) -> None:
        self._attack = attack
        self.state: dict[Any, Any] = {}
        self._totals: dict[str, Floats] = {}
        """For each signal, its sums and its counts."""
        self._last: RoundView | None = None

    def observe(self, view: RoundView) -> None:
        for name, signal in self._attack.observe(view).items():
            values = np.asarray(signal)
            if name not in self._totals:
                self._totals[name] = np.zeros((2, *values.shape))
            if values.shape != self._totals[name].shape[1:]:
                cause = f"its signal {name} changes its shape from round to round"
                raise InputError.at(place_of(self._attack), cause, "Give one shape for a name")
            known = np.isfinite(values)
            self._totals[name][0] += np.where(known, values, 0.0)
            self._totals[name][1] += known
        if type(self._attack).finish is not RoundAttack.finish:
            # Without the clients' models, or those of two rounds would be held at once.
            self._last = replace(view, seen=replace(view.seen, sent={}), known={})

    def signals(self) -> dict[str, Array]:
        means = {
            name: np.where(counts > 0, sums / np.maximum(counts, 1), np.nan)
            for name, (sums, counts) in self._totals.items()
        }
        final = self._attack.finish(self._last) if self._last else {}
        return means | {name: np.asarray(signal) for name, signal in final.items()}


def fitting(attacks: Iterable[_Attack], model: ModelFactory) -> tuple[_Attack, ...]:
    """Return the attacks that apply to this model."""
    return tuple(attack for attack in attacks if not attack.why_unfit(model))


def scores_of(attack: Attack, evidence: Evidence, targets: int) -> Floats:
    """Return the attack's scores for so many targets, after checking their shape."""
    scores = np.array(attack.score(evidence), dtype=np.float64)
    if scores.shape != (expected := (targets, len(evidence.labels))):
        raise InputError.at(
            place_of(attack),
            f"{attack.name} gave scores of shape {scores.shape}, and not {expected}",
            "Make `score` give a row for each target and a column for each candidate",
        )
    return scores


def stacked(federations: Sequence[Signals], prefix: str = "") -> dict[str, Array]:
    """Stack the signals under one prefix, with a row for each federation and NaN for a gap."""
    own = [
        {name.removeprefix(prefix): signals[name] for name in signals if name.startswith(prefix)}
        for signals in federations
    ]
    shapes = {name: array.shape for signals in own for name, array in signals.items()}
    return {
        name: np.stack([s[name] if name in s else np.full(shape, np.nan) for s in own])
        for name, shape in shapes.items()
    }


def place_of(attack: Attack) -> str:
    """Return the key at which the spec names an attack, for an error message."""
    return attack.origin.place if attack.origin else attack.name

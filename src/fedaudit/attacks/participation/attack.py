"""What a participation attack is: it observes inside a job, and later scores."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from fedaudit.attacks.participation.discriminant import Discriminant
from fedaudit.attacks.participation.views import OutsiderView, ParticipantView
from fedaudit.federation.guarantee import Observer
from fedaudit.support.arrays import Bools, Floats


class ParticipationAttack:
    """Subclass `QueryAttack` or `RoundAttack`. An attack keeps no state."""

    name: ClassVar[str]
    observer: ClassVar[Observer]

    def scores(self, signals: Floats, calibration: Floats, took_part: Bools) -> Floats:
        """One for each row of `signals`, a federation. Higher means "the target took part".

        The direction, and the signals' weights, come from the attacker's own federations.
        """
        return Discriminant.fit(self.features(calibration), took_part)(self.features(signals))

    def features(self, signals: Floats) -> Floats:
        return signals


class QueryAttack(ParticipationAttack, ABC):
    observer = "outsider"

    @abstractmethod
    def observe(self, view: OutsiderView) -> Sequence[float]: ...


class RoundAttack(ParticipationAttack, ABC):
    observer = "participant"

    @abstractmethod
    def observe(self, view: ParticipantView) -> Sequence[float]:
        """This round's signals. A federation's are those of all its rounds, end to end."""

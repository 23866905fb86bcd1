"""The base of the defences whose ε comes from the accountant."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence

from fedaudit.federation.defense import Defense, Setup
from fedaudit.federation.guarantee import Guarantee, NoGuarantee
from fedaudit.privacy.accounting import Releases
from fedaudit.privacy.plan import DEFAULT_DELTA as DEFAULT_DELTA
from fedaudit.privacy.plan import MOST_MULTIPLIER as MOST_MULTIPLIER
from fedaudit.privacy.plan import ClipNorm as ClipNorm
from fedaudit.privacy.plan import Delta as Delta
from fedaudit.privacy.plan import NoiseMultiplier as NoiseMultiplier
from fedaudit.privacy.plan import NoiseSettings
from fedaudit.support.errors import Fault, collect_into

NO_NOISE = NoGuarantee("It adds no noise, and clipping alone guarantees nothing.")


class AccountedDefense(NoiseSettings, Defense):
    def guarantees(self, setup: Setup) -> Sequence[Guarantee] | NoGuarantee:
        return self.over_runs(setup, 1)

    @abstractmethod
    def over_runs(self, setup: Setup, runs: int) -> Sequence[Guarantee] | NoGuarantee:
        """Return what holds when the whole training is done so many times, with fresh noise."""

    def _unreachable(self, plans: Iterable[Releases]) -> list[Fault]:
        faults: list[Fault] = []
        with collect_into(faults):
            for releases in plans:
                self.noise(releases)
        return faults


def delta_caveats(delta: float, count: int, unit: str) -> Sequence[str]:
    if delta * count < 1:
        return []
    return [
        f"δ = {delta:g} is too large for {count:,} {unit}s: it allows some to be published "
        f"whole. Set delta well under 1 / {count:,}."
    ]

"""Which candidates' clipped gradients lie under the noise of DP-SGD's updates."""

from fedaudit.attacks.membership.unmixing import Unmixing, UpdateUnmixing
from fedaudit.attacks.unmixing.matched_filter import MatchedFilter, even_readings
from fedaudit.attacks.unmixing.solver import Solver
from fedaudit.attacks.unmixing.suspects import Suspects
from fedaudit.attacks.unmixing.unmixer import updates_of
from fedaudit.attacks.views import RosterView
from fedaudit.federation.records import Records
from fedaudit.federation.training import LocalTraining


class UpdateMatching(UpdateUnmixing):
    """The base of the attacks that feed what an observer sees to a `MatchedFilter`."""

    name = "matched-filter"
    readings = 10

    def suits_training(self, training: LocalTraining) -> bool:
        """Tell whether the training may clip and add noise, as any but the built-in loop may."""
        return bool(training.procedure or training.own_loop)

    def stand_ins(self, view: RosterView) -> Records:
        """Return none, since only replays need them."""
        return view.population.take(slice(0))

    def solver(self, view: RosterView, suspects: Suspects) -> Solver:
        updates = updates_of(view.protocol.settings, of_one_client=self.reads_holder(view.protocol))
        readings = even_readings(updates, self.readings)
        return MatchedFilter(view.network, view.roster.training, suspects, readings)


class Matching(UpdateMatching, Unmixing):
    """Reads each holder's own updates, or their secure sums."""


class PeerMatching(Matching):
    """Reads the global steps, less the observer's own part in them."""

    needs = "global-models"

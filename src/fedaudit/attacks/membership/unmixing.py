"""Which candidates' gradients an update is made of. It suits any model, task and optimiser."""

from copy import copy

import numpy as np
from torch import Tensor

from fedaudit.attacks.attack import Evidence, RoundAttack, Signals
from fedaudit.attacks.membership.update_reading import UpdateReading
from fedaudit.attacks.unmixing.solver import Replays, Solver
from fedaudit.attacks.unmixing.suspects import Suspects, candidates_of
from fedaudit.attacks.unmixing.unmixer import Unmixer, readings_for
from fedaudit.attacks.views import RosterView, RoundView
from fedaudit.federation.records import Records
from fedaudit.federation.view import FederationProtocol
from fedaudit.support.arrays import Floats


class UpdateUnmixing(UpdateReading):
    """The base of the attacks that feed what an observer sees to one `Solver`."""

    name = "unmixing"
    threshold = 0.0
    readings = 6

    def on_decoy(self) -> RoundAttack:
        brief = copy(self)
        brief.readings = 2
        return brief

    @property
    def fingerprint(self) -> str:
        return f"{super().fingerprint} {self.readings}"

    def reads_holder(self, protocol: FederationProtocol) -> bool:
        return self.needs == "updates" and not protocol.shows_sums_only

    def suspects(self, view: RosterView, holders: list[int]) -> Suspects:
        """Return the records to regress on, and note in the state where they are in the roster."""
        suspects, view.state["places"] = candidates_of(view.roster, holders, self.stand_ins(view))
        return suspects

    def stand_ins(self, view: RosterView) -> Records:
        """Return the records that may take the place of those that no coin decides."""
        return view.population

    def solver(self, view: RosterView, suspects: Suspects) -> Solver:
        is_single = self.reads_holder(view.protocol)
        readings = readings_for(view.protocol.settings, self.readings, of_one_client=is_single)
        return Unmixer(view.network, view.roster.training, suspects, readings)

    def replay_name(self) -> str:
        """Return a name that the attacks with the same suspects share, as they do their replays."""
        return "candidates"

    def observe(self, view: RoundView) -> Signals:
        assert isinstance(view, RosterView)
        seen, (trained, shares) = view.seen, self._update(view)
        if trained is None or not shares:
            return {}
        if not view.state:
            view.state["solver"] = self.solver(view, self.suspects(view, self._behind(view)))
        given = seen.before, trained, shares, seen.number, self._replays(view)
        view.state["solver"].add(*given, is_last=seen.number == seen.rounds)
        return {}

    def unmixed(self, view: RosterView) -> Floats:
        """Return the suspects' scores, after the last round."""
        view.state["solver"].read(view.seen.before, view.seen.number, self._replays(view))
        scores: Floats = view.state.pop("solver").scores()
        return scores

    def _replays(self, view: RosterView) -> Replays:
        return view.once(("replays", self.replay_name()), dict)

    def _behind(self, view: RosterView) -> list[int]:
        """Return the holders whose records can be in the updates that the view is of."""
        if self.reads_holder(view.protocol):
            return list(np.unique(view.roster.holders[view.places]).tolist())
        return list(np.setdiff1d(view.roster.holders, view.seen.colluders).tolist())

    def _update(self, view: RosterView) -> tuple[Tensor | None, dict[int, float]]:
        """Return the model after this round's training, and each holder's share in it."""
        seen, behind = view.seen, self._behind(view)
        if self.needs == "updates":
            senders = [holder for holder in behind if holder in seen.sent]
            trained = seen.sent[senders[0]] if senders else None
        else:
            # A finished model, or a recording of the global models, does not say who trained.
            senders = [holder for holder in behind if holder in view.senders or not view.senders]
            trained = seen.peers
        weights = {holder: 1 if seen.weight else view.roster.sizes[holder] for holder in senders}
        return trained, {holder: weights[holder] / sum(weights.values()) for holder in senders}


class Unmixing(UpdateUnmixing):
    """Reads each holder's own updates, or their secure sums."""

    def finish(self, view: RoundView) -> Signals:
        assert isinstance(view, RosterView)
        if not view.state:
            return {}
        return {"score": self.unmixed(view)[np.searchsorted(view.state["places"], view.places)]}

    def score(self, evidence: Evidence) -> Floats:
        return evidence.targets["score"]


class PeerUnmixing(Unmixing):
    """Reads the global steps, less the observer's own part in them."""

    needs = "global-models"

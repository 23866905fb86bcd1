"""Each attack scores every version of a record as a membership candidate.

Its signal `versions` has a row for each candidate, which is NaN unless that is asked about.
"""

from typing import ClassVar

import numpy as np

from fedaudit.attacks.attack import Attack, Evidence, QueryAttack, Signals
from fedaudit.attacks.attribute.versions import ColumnVersions
from fedaudit.attacks.membership.matched_filter import UpdateMatching
from fedaudit.attacks.membership.unmixing import UpdateUnmixing
from fedaudit.attacks.unmixing.suspects import Suspects, candidates_of
from fedaudit.attacks.views import QueryView, RosterView, RoundView
from fedaudit.support.arrays import Floats

SIGNAL = "versions"


class AttributeAttack(Attack):
    """An attack on one hidden column."""

    question: ClassVar[str] = "attribute"

    def __init__(self, hidden: ColumnVersions) -> None:
        self.hidden = hidden

    @property
    def signal_set(self) -> str:
        return f"attribute {self.hidden.fingerprint[:16]} {self.name} {self.needs}"

    @property
    def fingerprint(self) -> str:
        return f"{super().fingerprint} {self.hidden.fingerprint}"

    def score(self, evidence: Evidence) -> Floats:
        """Return the score of each candidate's best version, which says if any was trained on."""
        return np.asarray(evidence.targets[SIGNAL].max(axis=-1))


class VersionAnswers(AttributeAttack, QueryAttack):
    """Asks the served model about every version. The game joins the answers with what it knows."""

    name = "loss"

    def observe(self, view: QueryView) -> Signals:
        hidden, count = self.hidden, self.hidden.column.count
        asked = view.suspects.rows[hidden.asked(view.suspects)]
        places = np.flatnonzero(np.isin(view.candidates.rows, asked))
        signal = np.full((len(view.candidates), count), np.nan)
        for version in range(count if len(places) else 0):
            records = hidden.records(view.candidates.take(places), np.full(len(places), version))
            signal[places, version] = view.measure(view.model.task.signal, records)[:, 0]
        return {SIGNAL: signal}


class VersionUnmixing(AttributeAttack, UpdateUnmixing):
    """Regresses each holder's updates, or their secure sums, on the gradients of every version."""

    def suspects(self, view: RosterView, holders: list[int]) -> Suspects:
        roster = view.roster
        known, places = candidates_of(roster, holders, self.stand_ins(view))
        is_asked = np.zeros(len(known.holders), np.bool_)
        is_asked[: len(places)] = self.hidden.asked(roster.candidates)[places]
        suspects, originals = self.hidden.suspects(known, is_asked)
        view.state["rows"] = np.flatnonzero(is_asked[originals])
        view.state["places"] = places[is_asked[: len(places)]]
        return suspects

    def replay_name(self) -> str:
        return self.hidden.fingerprint

    def finish(self, view: RoundView) -> Signals:
        assert isinstance(view, RosterView)
        if not view.state:
            return {}
        signal = np.full((len(view.roster.holders), self.hidden.column.count), np.nan)
        scores = self.unmixed(view)[view.state["rows"]]
        signal[view.state["places"]] = scores.reshape(-1, signal.shape[1])
        return {SIGNAL: signal[view.places]}


class PeerVersionUnmixing(VersionUnmixing):
    """Regresses the global steps, less the observer's own part, on every version's gradient."""

    needs = "global-models"


class VersionMatching(UpdateMatching, VersionUnmixing):
    """Matches each holder's noisy updates, or their secure sums, with every version's gradient."""


class PeerVersionMatching(VersionMatching):
    """Matches the global steps, less the observer's own part, with every version's gradient."""

    needs = "global-models"


ATTACKS = (
    VersionAnswers,
    PeerVersionUnmixing,
    PeerVersionMatching,
    VersionUnmixing,
    VersionMatching,
)

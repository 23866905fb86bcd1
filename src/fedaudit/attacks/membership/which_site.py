"""Which site holds a record: unmix it against each site's updates, and take the best."""

from typing import ClassVar

import numpy as np

from fedaudit.attacks.attack import Evidence, RoundAttack, Signals
from fedaudit.attacks.unmixing.suspects import (
    Suspects,
    opposite_coins,
    ranks_of,
    sample_of,
    units_of,
)
from fedaudit.attacks.unmixing.unmixer import Unmixer, readings_for
from fedaudit.attacks.views import RosterView, RoundView
from fedaudit.federation.guarantee import Observer
from fedaudit.federation.view import Access, FederationProtocol
from fedaudit.support.arrays import Bools, Floats, Ints
from fedaudit.support.seeding import stream

_PAIRS = 4000
"""The pairs of an asked record and a site to aim for."""
_MOST_SITES = 40
"""Of more sites, a sample is compared. A choice among fewer is only easier for the attacker."""
_MOST_KNOWN = 1500
"""A site's other candidates that are regressed on."""


class WhichSite(RoundAttack):
    """Guesses the site of some candidates, as the signal `site`, which is NaN for the others.

    It is told the holders of the others, and treats an asked record alike at every site.
    """

    name = "which-site"
    question: ClassVar[str] = "site"
    needs: ClassVar[Access] = "updates"
    threshold = 0.0
    readings = 6

    def observer_in(self, protocol: FederationProtocol) -> Observer | None:
        can_compare = protocol.clients > 1 and not protocol.shows_sums_only
        return super().observer_in(protocol) if can_compare else None

    def on_decoy(self) -> None:
        """Return nothing, since the non-members are its control."""

    def reads_holder(self, protocol: FederationProtocol) -> bool:
        return False

    def observe(self, view: RoundView) -> Signals:
        assert isinstance(view, RosterView)
        seen, sites = view.seen, _compared(view)
        for site in sites.tolist() if len(sites) > 1 else ():
            if site not in seen.sent:
                continue
            if site not in view.state:
                suspects = _suspects(view, site, sites)
                readings = readings_for(view.protocol.settings, self.readings, of_one_client=True)
                view.state[site] = Unmixer(view.network, view.roster.training, suspects, readings)
            view.state[site].add(
                seen.before,
                seen.sent[site],
                {site: 1.0},
                seen.number,
                is_last=seen.number == seen.rounds,
            )
        return {}

    def finish(self, view: RoundView) -> Signals:
        assert isinstance(view, RosterView)
        if not view.state:
            return {}
        is_asked = _asked(view, _compared(view))
        sites, count = np.array(list(view.state)), int(is_asked.sum())
        for unmixer in view.state.values():
            unmixer.read(view.seen.before, view.seen.number, {})
        scores = np.array([view.state.pop(site).scores()[:count] for site in sites.tolist()])
        guesses = np.full(len(is_asked), np.nan)
        guesses[is_asked] = sites[scores.argmax(axis=0)]
        return {"site": guesses}

    def score(self, evidence: Evidence) -> Floats:
        return evidence.targets["site"]


def _compared(view: RosterView) -> Ints:
    sites = np.unique(view.roster.holders[view.places])
    return np.sort(stream(0, "compared sites").permutation(sites)[:_MOST_SITES])


def _asked(view: RosterView, sites: Ints) -> Bools:
    is_asked = np.isin(view.roster.holders[view.places], sites)
    is_asked[is_asked] = sample_of(view.candidates.take(is_asked), _PAIRS // len(sites))
    return is_asked


def _suspects(view: RosterView, site: int, sites: Ints) -> Suspects:
    """Return all the asked records, and after them the site's other candidates."""
    is_asked = _asked(view, sites)
    asked = np.flatnonzero(is_asked)
    known = np.flatnonzero(~is_asked & (view.roster.holders[view.places] == site))[:_MOST_KNOWN]
    records = view.candidates.take(np.concatenate([asked, known]))
    units = units_of(records)
    coins = opposite_coins(units)
    # A site holds only its share of the asked records, and so does a replay.
    drawn = stream(0, "replayed sites").integers(len(sites), size=len(units))
    coins[:, : len(asked)] &= drawn[units[: len(asked)]] == 0
    return Suspects(records, np.full(len(records), site), coins, units, ranks_of(records, units))

"""What a site can prove by itself: from its ledger, or else by watching its own Opacus loop."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fedaudit.federation.guarantee import Guarantee, NoGuarantee
from fedaudit.jobs.runner import Runner
from fedaudit.privacy.accounting_people import People
from fedaudit.privacy.ledger import require_site
from fedaudit.privacy.ledger_check import assumptions_on_sending, sending_faults, verify
from fedaudit.privacy.ledger_format import PaidRound, read_ledger
from fedaudit.privacy.opacus_rehearsal import loop_guarantee
from fedaudit.sources.recorded.rounds import SiteRounds
from fedaudit.sources.recorded.site import Site
from fedaudit.sources.recorded.watched import WatchedRounds, disagreements

_ONLY_HERE = "The group is at this site alone. For one at several, only the larger ε holds."
_ELSEWHERE = "Each other site that holds the group has a guarantee at least as strong."
_SAME_LOOP = (
    "The site trained by federation.train and nothing else. Its recorded noise agrees with that, "
    "which only a ledger could prove."
)


@dataclass(frozen=True)
class SiteProof:
    """A site's guarantees, the main one first, or the reasons why it has none."""

    mechanism: str
    is_from_ledger: bool
    guarantees: Sequence[Guarantee] = ()
    faults: Sequence[str] = ()
    """Each is a clause, and then a sentence with the remedy."""
    is_over: bool = True
    """Whether the guarantees are those of the whole run, and not only of its rounds so far."""
    noise_in_sum: tuple[float, float] | None = None
    """As in `Verification`."""

    @property
    def reasons(self) -> list[str]:
        return [f"The site's ε is not proven: {fault}." for fault in self.faults]


def site_proof(site: Site, runner: Runner) -> SiteProof | None:
    """Return what the site's ledger or Opacus loop proves, or None if it has neither."""
    if site.settings.ledger:
        return _from_ledger(site, paid_rounds(site.base, site.settings.ledger, site.name))
    # The loop has had its trial, so any use of Opacus has imported it.
    return _from_watching(site, runner) if site.own_loop and "opacus" in sys.modules else None


def paid_rounds(base: Path, ledger: str, site: str) -> Sequence[PaidRound]:
    """Read the ledger that a spec names. Raises `InputError` if it is damaged or another site's."""
    path = base / Path(ledger).expanduser()
    content = read_ledger(path)
    require_site(content, site, path)
    return content.entries


def _from_ledger(site: Site, entries: Sequence[PaidRound]) -> SiteProof:
    colluders = site.training.colluders if site.training else 0
    found = verify(entries, site.recording, site.index, site.settings.released_metrics, colluders)
    is_opacus = any(entry.cost.trained_by == "opacus" for entry in entries)
    faults = [*found.faults, *_too_many_units(site, found.matched)]
    proof = SiteProof("opacus" if is_opacus else "dp-sgd", True, found.guarantees, faults)
    return _for_people(site, replace(proof, is_over=found.is_over, noise_in_sum=found.noise_in_sum))


def _from_watching(site: Site, runner: Runner) -> SiteProof | None:
    job = WatchedRounds(site.recipe(), SiteRounds.of(site), site.seed)
    seen = runner.run([job])[job]
    if (claim := loop_guarantee([seen])) is None:
        return None
    if isinstance(claim, NoGuarantee):
        return SiteProof("opacus", False, faults=[claim.reason.partition(": ")[2].rstrip(".")])
    recording, released = site.recording, site.settings.released_metrics
    if faults := [*sending_faults(recording, site.index, released), *disagreements(seen)]:
        return SiteProof("opacus", False, faults=faults)
    more = _SAME_LOOP, *assumptions_on_sending(recording, site.index, len(site.dataset.train))
    claim = replace(claim, assumptions=(*claim.assumptions, *more))
    return _for_people(site, SiteProof("opacus", False, [claim]))


def _too_many_units(site: Site, matched: Sequence[PaidRound]) -> list[str]:
    """Return a fault if any round drew from more units than the site's training records make."""
    train = site.dataset.train
    held = {"group": len(np.unique(site.dataset.units[train])), "record": len(train)}
    for cost in (entry.cost for entry in matched):
        if cost.units_held > held[cost.unit]:
            return [
                f"the training counted more {cost.unit}s than the site has for training, so some "
                "were split or repeated, or are held out. Train on the records and groups that "
                "`prepare` gives"
            ]
    return []


def _for_people(site: Site, proof: SiteProof) -> SiteProof:
    """Add the guarantees for a whole person, or void all if the encoding depends on the records."""
    if fitted := site.dataset.fitted_on_training:
        cause = "one training record can change how the others are encoded"
        proof = replace(proof, faults=[*proof.faults, f"{cause}. {' '.join(fitted).rstrip('.')}"])
    if proof.faults:
        return replace(proof, guarantees=())
    people, claims = People.of(site.dataset), list(proof.guarantees)
    if people.has_groups or proof.mechanism == "opacus":  # The trainer joins equal records itself.
        claims = people.with_whole_people(claims)
    if people.has_groups:
        everywhere = replace(people, most_sites=site.recording.site_count)
        joint = everywhere.with_all_sites(claims, shares_noise=True)[len(claims) :]
        claims = [replace(own, assumptions=(*own.assumptions, _ONLY_HERE)) for own in claims]
        claims += [replace(own, assumptions=(*own.assumptions, _ELSEWHERE)) for own in joint]
    return replace(proof, guarantees=claims)

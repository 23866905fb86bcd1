"""A recording as a source, seen from one site."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Self

from fedaudit.attacks.attack import Attack, RoundAttack
from fedaudit.attacks.membership.trajectory import PeerTrajectory
from fedaudit.federation.guarantee import Guarantee, NoGuarantee, Observer
from fedaudit.federation.recording.format import File
from fedaudit.federation.view import FederationProtocol
from fedaudit.jobs.runner import Runner
from fedaudit.sources.candidates import CandidateSet
from fedaudit.sources.federations import Role
from fedaudit.sources.jobs import FederationJob
from fedaudit.sources.real_run import (
    LocalFederations,
    RealRun,
    held_by,
    local_candidates,
    sized_for,
)
from fedaudit.sources.recipe import Recipe
from fedaudit.sources.recorded.fit import Fit, fit_of
from fedaudit.sources.recorded.inspection import Inspection
from fedaudit.sources.recorded.passed import PassedJob, held_models
from fedaudit.sources.recorded.proof import SiteProof, site_proof
from fedaudit.sources.recorded.rounds import RecordedJob, ReplayJob, SiteRounds
from fedaudit.sources.recorded.site import Site
from fedaudit.sources.settings import SiteSettings
from fedaudit.sources.source import Ensemble
from fedaudit.support.exhibits import Table

_NO_LEDGER = "To prove the ε of dp-sgd, train with PrivateTrainer and set site.ledger."


@dataclass(frozen=True, eq=False)
class RecordedRun(RealRun):
    kind = "recording"

    recipe: Recipe
    seed: int
    settings: SiteSettings
    site: Site
    inspection: Inspection
    fit: Fit
    proof: SiteProof | None = None

    @classmethod
    def open(cls, site: Site, runner: Runner, device: str = "cpu") -> Self:
        """Read the whole recording, find the spec's training that fits it, and check any proof."""
        inspection, fit = Inspection(site, device), fit_of(site, runner)
        recipe, proof = site.recipe(fit.defenses), site_proof(site, runner)
        return cls(recipe, site.seed, site.settings, site, inspection, fit, proof)

    def federations(
        self, attacks: tuple[Attack, ...] = (), candidates: int | None = None, references: int = 0
    ) -> Ensemble:
        site = self.site
        shared = local_candidates(site.dataset, site.recording.site_count, candidates, self.seed)
        replays = None
        if self.can_replay:
            held = held_by(shared, 0)
            calibrated = tuple(
                attack
                for attack in attacks
                if attack.min_references and not isinstance(attack, PeerTrajectory)
            )
            given = sized_for(self.recipe, held), held, self.seed, 0, references, calibrated
            replays = ReplayedFederations(*given, rounds=SiteRounds.of(site))
        local = self.local_references(shared, attacks, references)
        target = self.target(shared, attacks)
        on_own = tuple(a for a in attacks if a.needs != "global-models")
        passed = tuple(
            (observer, replace(target, attacks=on_own, passed=models))
            for observer, models in held_models(site).items()
        )
        return Ensemble(target, local, replays, passed)

    def target(
        self, candidates: CandidateSet, attacks: tuple[Attack, ...] = ()
    ) -> "RecordedFederations":
        site, held = self.site, held_by(candidates, self.site.index)
        recipe = sized_for(replace(self.recipe, defenses=()), held)
        is_exact = self.inspection.all_means or site.recording.manifest.secure_aggregation
        return RecordedFederations(
            recipe,
            held,
            self.seed,
            1,
            0,
            attacks,
            site=site,
            is_exact=is_exact,
            trained_as=self.recipe,
        )

    @cached_property
    def guarantees(self) -> Sequence[Guarantee] | NoGuarantee:
        claimed = self.inspection.claim.guarantee()
        own = self.proof.guarantees if self.proof else ()
        if not isinstance(claimed, NoGuarantee):
            return [*own, claimed]
        if self.proof:
            return own or NoGuarantee(" ".join(self.proof.reasons))
        stacks = self.site.defense_stacks
        if any(defense.name == "dp-sgd" for stack in stacks for defense in stack):
            return NoGuarantee(f"{claimed.reason} {_NO_LEDGER}")
        return claimed

    @property
    def verified(self) -> Sequence[Guarantee]:
        return self.proof.guarantees if self.proof and self.proof.is_from_ledger else ()

    @property
    def defense_name(self) -> str:
        """What the run is known to have used: the site's own defences, and the server's."""
        claim = self.site.recording.manifest.claim
        names = [defense.name for defense in self.recipe.defenses if self.fit.holds]
        if self.proof and self.proof.guarantees and self.proof.mechanism not in names:
            names.insert(0, self.proof.mechanism)
        return "+".join([*names, claim.mechanism] if claim else names) or "none"

    @property
    def refutations(self) -> list[str]:
        return self.inspection.claim.refutations()

    @property
    def sent_beside(self) -> list[str] | None:
        recording, site = self.site.recording, self.site.index
        if not (extras := recording.extras(site)).is_known:
            return None
        passed = dict.fromkeys(f"a model ({own.task})" for own in recording.passed_models(site))
        return [*map(str, extras.unlisted(())), *passed]

    @property
    def tables(self) -> list[Table]:
        return self.inspection.claim.tables()

    @property
    def hides_updates(self) -> bool:
        """Whether nobody got the site's update. Whoever knows all the others' can work it out."""
        recording, known = self.site.recording, max(self.recipe.federation.colluders, 1)
        return recording.manifest.secure_aggregation and recording.site_count - known > 1

    @property
    def can_replay(self) -> bool:
        """Whether the site's updates can be swapped for others in every round."""
        site, seen = self.site, self.inspection
        is_whole = site.holds_every_round and site.recording.follows_on and seen.diverged_in is None
        has_updates = seen.last_sent is not None and not seen.sends_differences
        return is_whole and has_updates and seen.all_means and all(site.counts.values())

    def offered(self, attacks: Sequence[Attack]) -> tuple[Attack, ...]:
        return tuple(
            attack
            for attack in attacks
            if not (self.hides_updates and attack.needs == "updates")
            if self.site.sees_others or not isinstance(attack, PeerTrajectory)
        )

    def why_unable(self, attack: Attack) -> str | None:
        site, recording = self.site, self.site.recording
        if isinstance(attack, RoundAttack) and not recording.entries:
            return "the recording kept no round"
        is_heard = site.index in site.counts and not recording.manifest.global_only
        if attack.needs == "updates" and not is_heard:
            return "the recording holds no update of this site"
        return None


@dataclass(frozen=True, eq=False)
class ReplayedFederations(LocalFederations):
    rounds: SiteRounds = field(kw_only=True)

    def job(self, role: Role, index: int) -> FederationJob:
        plain = super().job(role, index)
        same = {own.name: getattr(plain, own.name) for own in fields(plain)}
        return ReplayJob(**same, source=self.rounds)


@dataclass(frozen=True, eq=False)
class RecordedFederations(LocalFederations):
    """The recorded run, as the one target."""

    site: Site = field(kw_only=True)
    is_exact: bool = field(kw_only=True)
    trained_as: Recipe = field(kw_only=True)
    passed: tuple[File, ...] = field(default=(), kw_only=True)
    """Models of the site that the observer holds in place of its updates."""

    @cached_property
    def protocol(self) -> FederationProtocol:
        return FederationProtocol(
            self.recipe.federation,
            self.site.recording.site_count,
            is_exact=self.is_exact,
            has_lone_senders=self.site.sends_alone,
        )

    def node(self, observer: Observer) -> int | None:
        """Let the largest other site attack, since it can take the most out of the mean."""
        site = self.site
        others = sorted(site.counts.keys() - {site.index})
        if observer != "participant" or not site.sees_others or not others:
            return None
        return max(others, key=site.counts.__getitem__)

    def job(self, role: Role, index: int) -> FederationJob:
        given = self.recipe, self.candidate_set, self.members, self.seed, self.watching
        source = SiteRounds.of(self.site)
        if self.passed:
            return PassedJob(
                *given,
                source=source,
                rules=self.protocol,
                models=self.passed,
                trained_as=self.trained_as,
            )
        return RecordedJob(*given, source=source, rules=self.protocol, trained_as=self.trained_as)

"""The membership game at one site: the real split is the truth, and the recording the target."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from fedaudit.attacks.membership.attack import MembershipAttack, RoundAttack, Signals
from fedaudit.attacks.membership.probabilities import log_odds
from fedaudit.attacks.membership.trajectory import PeerTrajectory
from fedaudit.attacks.membership.views import Situation
from fedaudit.data.naming import plural
from fedaudit.federation.guarantee import Observer
from fedaudit.jobs.job import Job, Outputs
from fedaudit.questions.game import Judgement
from fedaudit.questions.membership.candidates import CandidateSet
from fedaudit.questions.membership.controls import PositiveControl, negative_control
from fedaudit.questions.membership.findings import Truth, judge_attack, skipped
from fedaudit.questions.membership.game import attacks_of
from fedaudit.questions.membership.positions import AttackAssignment
from fedaudit.questions.membership.scoring import score
from fedaudit.site.approximation import REPLAYED, approximation_of
from fedaudit.site.playback import play
from fedaudit.site.references import References, draw_candidates, watches_on
from fedaudit.site.site import Site
from fedaudit.site.split import split_control
from fedaudit.site.support import follows_on, gaps_of, holds_every_round
from fedaudit.support.arrays import Array, Floats
from fedaudit.support.errors import InputError
from fedaudit.support.seeding import stream

_OWN_SCOPE = "this site"


class SiteMembership:
    """Making it reads the whole recording, so that a fault shows before anything trains."""

    def __init__(self, site: Site, device: str = "cpu") -> None:
        self._site, settings = site, site.spec.attacking
        self.candidate_set = candidate_set = draw_candidates(site)
        self.truth = _truth(site, candidate_set)
        known = attacks_of(settings, site.spec.base)
        self._wanted = [attack for attack in known if attack.observer_in(Situation(True, ()))]
        self._attacks = [attack for attack in self._wanted if self._runs(attack)]
        self.seen = play(site, candidate_set, self._attacks, device)
        self._local, self._decoy = References.local(site, candidate_set, self._attacks)
        calibrated = [a for a in self._local.attacks if not isinstance(a, PeerTrajectory)]
        self._replayed = (
            References.replayed(site, candidate_set, calibrated) if self._replays else None
        )
        pool = np.concatenate([site.dataset.train, site.dataset.test])
        self._positive = PositiveControl(
            replace(site.dataset, train=pool), "server", site.spec.seed
        )

    def jobs(self) -> list[Job]:
        replays = self._replayed.jobs() if self._replayed else []
        return [*self._local.jobs(), *self._decoy.jobs(), *replays, *self._positive.jobs()]

    def scores(self, outputs: Outputs) -> list[tuple[AttackAssignment, dict[str, Array]]]:
        """Of each attack that runs, on local references: for the recording, and then any decoy."""
        references, decoys = self._local.signals(outputs), self._decoy.signals(outputs)
        return list(self._scored(self._attacks, self._local, references, decoys))

    def judge(self, outputs: Outputs) -> Judgement:
        site, truth = self._site, self.truth
        references, scored = self._local.signals(outputs), self.scores(outputs)
        judgement = Judgement(controls=[self._positive.judge(outputs)])
        if self._decoy.trainings and scored:
            judgement.controls.append(negative_control(scored, truth))
        for watch, results in scored:
            judgement.extend(self._judged(watch, results, watch.observer))
        replays = Judgement()
        if self._replayed:
            signals = self._replayed.signals(outputs)
            for watch, results in self._scored(self._replayed.attacks, self._replayed, signals, []):
                replays.extend(self._judged(watch, results, "server", REPLAYED))
        judgement.extend(replays)
        for attack in self._wanted:
            if reason := self._why_skipped(attack):
                judgement.extend(skipped(attack.name, self._weakest(attack.observer), reason))
        judgement.gaps += gaps_of(site, self.seen, truth)
        split = split_control(
            self.candidate_set.candidates(site.dataset),
            truth.coins[0],
            truth.units,
            self._out_of_training(references),
            stream(site.spec.seed, "split"),
        )
        judgement.controls.append(split)
        if not split.held:
            # Nothing may be gated: a figure beyond its limit is then no evidence of a leak.
            judgement.gauges.clear()
            judgement.warnings.append(split.detail)
        elif references:
            judgement.extend(approximation_of(site, self.seen, judgement, self._wanted))
        return judgement

    @property
    def _replays(self) -> bool:
        site, seen = self._site, self.seen
        is_whole = holds_every_round(site) and follows_on(site) and seen.diverged_in is None
        has_updates = seen.own_logits is not None and not seen.sends_differences
        return is_whole and has_updates and seen.all_means and all(site.counts.values())

    def _runs(self, attack: MembershipAttack) -> bool:
        lacks_peer = isinstance(attack, PeerTrajectory) and not self._site.sees_others
        return not lacks_peer and self._why_skipped(attack) is None

    def _why_skipped(self, attack: MembershipAttack) -> str | None:
        settings, recording = self._site.spec.attacking, self._site.recording
        if attack.name in settings.skip:
            return "membership.skip names it"
        if attack.min_references > settings.reference_models:
            return f"it needs {plural(attack.min_references, 'reference model')}"
        if isinstance(attack, RoundAttack) and not recording.entries:
            return "the recording kept no round"
        needs_updates = isinstance(attack, RoundAttack) and attack.needs_holders_model
        is_heard = self._site.index in self._site.counts and not recording.manifest.global_only
        if needs_updates and not is_heard:
            return "the recording holds no update of this site"
        return None

    def _scored(
        self,
        attacks: Sequence[MembershipAttack],
        references: References,
        signals: Sequence[Signals],
        decoys: Sequence[Signals],
    ) -> Iterator[tuple[AttackAssignment, dict[str, Array]]]:
        """An attack that needs no references gets none, so that no approximation touches it."""
        truth = self.truth
        for watch in watches_on(attacks, truth.holders):
            used = len(signals) if watch.attack.min_references else 0
            coins = references.coins[:used].reshape(used, len(truth.labels)).astype(np.bool_)
            targets = [self.seen.signals, *decoys]
            yield watch, score(watch, targets, signals[:used], coins, truth.labels, truth.holders)

    def _judged(
        self,
        watch: AttackAssignment,
        results: Mapping[str, Array],
        observer: Observer,
        prefix: str = "",
    ) -> Judgement:
        judgement = judge_attack(
            replace(watch, observer=self._weakest(observer)), results, self.truth
        )
        name = prefix + watch.attack.name
        judgement.findings = [f.model_copy(update={"attack": name}) for f in judgement.findings]
        judgement.gauges = [
            replace(gauge, attack=name) for gauge in judgement.gauges if gauge.scope != _OWN_SCOPE
        ]
        return judgement

    def _weakest(self, observer: Observer) -> Observer:
        """Of two sites, the other takes its own update out of the mean, and has this one's."""
        is_exposed = self._site.recording.site_count == 2 and self.seen.all_means
        return "participant" if observer == "server" and is_exposed else observer

    def _out_of_training(self, references: Sequence[Signals]) -> Floats | None:
        """Each candidate's mean log odds under the local references that did not train on it."""
        answers = [own[name] for own in references for name in own if name.endswith("/answers")]
        if len(references) < 2 or len(answers) != len(references):
            return None
        odds, is_out = log_odds(np.stack(answers), self.truth.labels), ~self._local.coins
        means: Floats = (odds * is_out).sum(axis=0) / is_out.sum(axis=0)
        return means


def _truth(site: Site, candidate_set: CandidateSet) -> Truth:
    members = np.isin(candidate_set.rows, site.dataset.train)
    sides = (len(np.unique(candidate_set.units[side])) for side in (members, ~members))
    if min(sides) < site.spec.site.min_cell:
        cause = "it leaves fewer members or non-members than site.min_cell"
        raise InputError.at("membership.candidates", cause, "Raise it, or remove it")
    return Truth(
        coins=members[None],
        judged=np.ones((1, len(candidate_set)), dtype=np.bool_),
        labels=candidate_set.labels,
        holders=np.zeros_like(candidate_set.holders),
        units=candidate_set.units,
        has_groups=site.dataset.groups is not None,
        client_names=[_OWN_SCOPE],
        class_names=site.dataset.class_names,
    )

"""One pass over the recording, which shows each round to all that read it and keeps none."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from fedaudit.attacks.membership.attack import MembershipAttack, RoundAttack, Signals
from fedaudit.federation.network import Network
from fedaudit.federation.recording.format import RoundEntry
from fedaudit.federation.recording.reader import is_mean
from fedaudit.federation.records import Records
from fedaudit.federation.round import Round
from fedaudit.questions.game import Judgement
from fedaudit.questions.membership.candidates import CandidateSet
from fedaudit.questions.membership.positions import AttackAssignment, AttackerPosition
from fedaudit.questions.membership.training_job import TrainingJob
from fedaudit.questions.membership.watching import Watcher
from fedaudit.site.claims import ClaimCheck
from fedaudit.site.forgetting import ranking_of
from fedaudit.site.references import local_recipe, query_job
from fedaudit.site.site import Site
from fedaudit.support.arrays import Bools, Floats


@dataclass
class Playback:
    """What the recording showed. Logits are the candidates'."""

    claim: ClaimCheck
    first_logits: Floats
    final_logits: Floats = field(init=False)
    own_logits: Floats | None = None
    """Under the last model that the site sent."""
    held_out_right: Bools = field(init=False)
    signals: Signals = field(init=False)
    rankings: Judgement = field(default_factory=Judgement)
    all_means: bool = True
    """Whether every round released the plain mean of the updates."""
    lost_updates: int = 0
    sends_differences: bool = False
    diverged_in: int | None = None


def play(
    site: Site, candidate_set: CandidateSet, attacks: Sequence[MembershipAttack], device: str
) -> Playback:
    recording, dataset, layout = site.recording, site.dataset, site.model.layout
    network = Network(site.model.factory, 0, device)
    candidates = candidate_set.candidates(dataset)
    vantage = AttackerPosition(None, (site.index,))
    watches = [
        AttackAssignment(a, a.observer, (replace(vantage, node=_peer(site, a)),))
        for a in attacks
        if isinstance(a, RoundAttack)
    ]
    settings = local_recipe(site, candidate_set).federation
    watcher = Watcher(
        network, candidates, np.full(len(candidate_set), site.index), watches, settings
    )
    check = ClaimCheck(recording, layout, sees_all=site.sees_others)
    seen = Playback(check, network.logits(network.initial, candidates))
    final, own = network.initial, None
    rounds = recording.rounds(lambda arrays: site.model.pack(arrays).to(device))
    for entry in recording.entries:
        played = next(rounds)
        if seen.diverged_in is None and not _is_finite(played.before, played.after):
            seen.diverged_in = entry.number
        if seen.diverged_in is None:
            watcher.observe(_noted(seen, site, network, entry, played))
            final, sent = played.after[0], played.sent_by(site.index)
            own = own if sent is None else sent.clone()
            del sent
        del played  # Or two rounds would be in memory at once.
    latest = site.model.pack(recording.folder.read_model(recording.latest.model)).to(device)
    if _is_finite(latest):
        final = latest
    elif seen.diverged_in is None:
        seen.diverged_in = recording.latest.round
    seen.final_logits = network.logits(final, candidates)
    seen.own_logits = None if own is None else network.logits(own, candidates)
    answers = network.logits(final, Records.of(dataset, dataset.test))
    seen.held_out_right = answers.argmax(axis=1) == dataset.labels[dataset.test]
    seen.signals = {**watcher.signals(), **_ask(site, candidate_set, attacks, final, device)}
    return seen


def _noted(seen: Playback, site: Site, network: Network, entry: RoundEntry, played: Round) -> Round:
    """Note what a round says of the run, and return it as the attacks are to see it."""
    end = network.layout.parameters
    was_mean = is_mean(played, end) if site.sees_others else bool(entry.is_mean)
    seen.all_means &= was_mean
    seen.lost_updates += site.index in played.left_out
    seen.claim.observe(played)
    if (own := played.sent_by(site.index)) is not None:
        distance = torch.dist(own[:end], played.before[0, :end])
        seen.sends_differences |= bool(2 * own[:end].norm() < distance)
    if entry.unlearning == site.index:
        seen.rankings.extend(ranking_of(site, network, played))
    if not site.sees_others and not was_mean and own is not None:
        # The step would give a false mean of the others, noise and all: take the update alone.
        played = replace(played, total_count=played.counts[0])
    if own is not None and not all(played.counts):
        played = replace(played, counts=(1,) * len(played.counts), total_count=len(played.counts))
    claim = site.recording.manifest.claim
    notes = {"clip_norm": claim.clip_norm} if claim and claim.clip_norm else {}
    number = played.number - site.recording.initial.round
    return replace(played, number=number, notes={**notes, **played.notes})


def _peer(site: Site, attack: MembershipAttack) -> int | None:
    """The participant who attacks: the largest, who can take the most out of the global model."""
    others = site.counts.keys() - {site.index}
    if attack.observer != "participant" or not site.sees_others or not others:
        return None
    return max(sorted(others), key=site.counts.__getitem__)


def _ask(
    site: Site,
    candidate_set: CandidateSet,
    attacks: Sequence[MembershipAttack],
    final: Tensor,
    device: str,
) -> Signals:
    """Put the very queries to the recorded model that the references get."""
    stand_in = TrainingJob(
        local_recipe(site, candidate_set), candidate_set, np.ones(len(candidate_set), np.bool_), 0
    )
    trained = {"models": final[None].cpu().numpy(), "heard": np.ones(1), "left_out": np.zeros(1)}
    return query_job(stand_in, attacks).run([trained], device)


def _is_finite(*models: Tensor) -> bool:
    return all(bool(model.isfinite().all()) for model in models)

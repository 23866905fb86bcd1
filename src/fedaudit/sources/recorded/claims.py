"""The server's claim about its clipping and noise, against what the recorded models show."""

from dataclasses import dataclass
from math import sqrt
from typing import Literal

import torch
from torch import Tensor

from fedaudit.defenses.dp.clipping import single_numbers
from fedaudit.federation.guarantee import Guarantee, NoGuarantee
from fedaudit.federation.layout import Layout
from fedaudit.federation.recording.inference import rounding
from fedaudit.federation.recording.reader import Recording
from fedaudit.federation.round import Round
from fedaudit.privacy.accounting import Releases, epsilon_of, profile_of
from fedaudit.sources.recorded.noise_checks import (
    DEVIATIONS,
    SLACK,
    NoiseHistory,
    WeightTally,
    bare_array,
)
from fedaudit.support.exhibits import Table

Outcome = Literal["agrees", "contradicted", "cannot tell"]

_LEAST_SHOWN = 0.8
"""The noise agrees only if the recording shows this much of it."""
_MASKING_MULTIPLIER = 0.5
_BLOCK = 2**16


@dataclass(frozen=True)
class _Noise:
    """One round's claimed σ, and the least and the most that its step allows."""

    claimed: float
    least: float
    most: float
    freedom: int
    multiplier: float
    """The claimed σ over the most that one update may move the model."""

    @property
    def outcome(self) -> Outcome:
        margin = DEVIATIONS / sqrt(2 * max(self.freedom, 1)) + SLACK
        if self.most < self.claimed * (1 - margin):
            return "contradicted"
        shown = self.claimed * _LEAST_SHOWN <= self.least <= self.claimed * (1 + margin)
        return "agrees" if shown and 1 - margin > _LEAST_SHOWN else "cannot tell"


class ClaimCheck:
    """Measures a server's clipping and noise, round by round.

    Where all updates are recorded, the server's step is regressed on them. The weights show the
    clipping, and what is left is the noise. Otherwise the step's length bounds the noise.
    """

    def __init__(self, recording: Recording, layout: Layout, *, sees_all: bool) -> None:
        self._recording, self._claim = recording, recording.manifest.claim
        self._layout, self._end, self._sees_all = layout, layout.parameters, sees_all
        self._noises: list[_Noise] = []
        self._history, self._weights = NoiseHistory(), WeightTally()
        self._bare: str | None = None
        """An array that got less noise than the claim says."""
        self._overshoots = False
        self._longest = 0.0
        """Where the clients are to clip, their longest update, in clip norms."""
        self._unclipped: str | None = None
        """An array of whole numbers that the server released, which no clipping covers."""
        self._passed = self._excess = self._variance = 0.0
        """How much got past the clip norm, how much would without clipping, and its variance."""

    def observe(self, played: Round) -> None:
        claim = self._claim
        if claim is None or not claim.releases_mean or played.after.equal(played.before):
            return
        sigma = played.notes.get("sigma", claim.sigma)
        clip = played.notes.get("clip_norm", claim.clip_norm)
        if sigma is None or clip is None or sigma < 0 or clip <= 0:
            return
        step = (played.after[0] - played.before[0])[: self._end]
        self._unclipped = self._unclipped or _moved_counter(self._layout, played)
        if claim.clipped_by == "clients":
            for model in played.sent[:, : self._end]:
                length = float(torch.dist(model, played.before[0, : self._end])) - rounding(model)
                self._longest = max(self._longest, length / clip)
        if self._sees_all:
            whole, freedom = self._regress(played, clip)
            noise = whole[: self._end]
            least = most = float(noise.double().norm()) / sqrt(max(freedom, 1))
        else:
            whole = played.after[0] - played.before[0]
            noise, freedom, length = step, self._end, float(step.double().norm())
            reach = clip * max(1.0, self._recording.site_count * (claim.largest_weight or 0))
            least, most = sqrt(max(length**2 - reach**2, 0) / freedom), length / sqrt(freedom)
            self._overshoots |= _along_own_update(played, step) > reach + DEVIATIONS * sigma
        found = _Noise(sigma, least, most, freedom, sigma / (clip * (claim.largest_weight or 1)))
        if found.outcome == "agrees":
            self._history.add(noise)
        if sigma and found.outcome != "contradicted":
            fitted = self._end - freedom
            self._bare = self._bare or bare_array(self._layout, played, whole / sigma, fitted)
        self._noises.append(found)

    @property
    def noise(self) -> Outcome:
        outcomes = {found.outcome for found in self._noises if found.claimed}
        if self._history.repeats or self._bare or "contradicted" in outcomes:
            return "contradicted"
        return "agrees" if outcomes == {"agrees"} else "cannot tell"

    @property
    def clipping(self) -> Outcome:
        margin = DEVIATIONS * sqrt(self._variance) + SLACK * self._excess
        if self._overshoots or self._weights.is_exceeded or self._longest > 1 + SLACK:
            return "contradicted"
        if self._longest:
            return "agrees" if self._sees_all else "cannot tell"
        if self._passed > margin:
            return "contradicted"
        return "agrees" if self._passed < self._excess - margin else "cannot tell"

    @property
    def masks_a_site(self) -> bool:
        """Whether the noise was seen, and is large beside all that any one update can add."""
        is_borne_out = self.noise == "agrees" and self.clipping != "contradicted"
        return is_borne_out and min(n.multiplier for n in self._noises) >= _MASKING_MULTIPLIER

    def guarantee(self) -> Guarantee | NoGuarantee:
        """Return the server's ε, if the noise that was seen is enough for it."""
        if self._claim is None:
            if self._recording.manifest.recorded_by == "site":
                return NoGuarantee("A site's own recording holds no claim of the server's.")
            return NoGuarantee("The server claims no guarantee.")
        if (claimed := self._claim.guarantee) is None:
            return NoGuarantee(
                f"The server claims {self._claim.mechanism}, and states no ε for it."
            )
        if self._claim.mechanism.startswith("global-dp"):  # Flower's, which scales no such number.
            self._unclipped = self._unclipped or next(iter(single_numbers(self._layout)), None)
        if self._unclipped:
            cause = f"It releases {self._unclipped}, which no clipping covers"
            return NoGuarantee(f"The server claims {claimed}. {cause}.")
        if claimed.unit != "client" or "server" in claimed.observers:
            return NoGuarantee(f"The server claims {claimed}. Its own noise cannot show that.")
        if self.noise != "agrees" or self.clipping == "contradicted":
            return NoGuarantee(f"The server claims {claimed}. The recording does not bear it out.")
        manifest = self._recording.manifest
        rounds = manifest.earlier_rounds + manifest.rounds_run - self._recording.initial.round
        # A round that the server gave up on released nothing new.
        rounds -= sum(entry.after == entry.before for entry in self._recording.entries)
        releases = Releases(rounds, replaced=claimed.relation == "replace")
        multiplier = min(found.multiplier for found in self._noises)
        if epsilon_of(releases, multiplier, claimed.delta) > claimed.epsilon * (1 + 4 * SLACK):
            return NoGuarantee(f"The server claims {claimed}. Its noise alone does not give that.")
        trust = "The server states it. The recorded noise agrees, which does not prove it random."
        more = [trust]
        if self.clipping != "agrees":
            more.append("The server clips as it says, which this recording cannot show.")
        # The bounds come from the noise in the recording, whatever the server says of them.
        _, *pairs = profile_of([(releases, multiplier)], claimed.delta)
        stated = claimed.epsilon, claimed.delta, claimed.unit, claimed.relation, claimed.observers
        return Guarantee(*stated, (*claimed.assumptions, *more), (stated[:2], *pairs))

    def refutations(self) -> list[str]:
        """Return what the recorded models disprove of the claim."""
        found = []
        if self.noise == "contradicted":
            if self._bare:
                fault = f"too little noise in {self._bare}"
            elif self._history.repeats:
                fault = "the same noise twice"
            else:
                fault = f"less noise: {self._weakest()}"
            found.append(f"Against the server's claim, its models hold {fault}.")
        if self.clipping == "contradicted":
            found.append(
                "Against the server's claim, updates moved its model further than it allows."
            )
        return found

    def tables(self) -> list[Table]:
        """Return the table of what was claimed and what was seen, if anything was claimed."""
        return [] if self._claim is None else [self._table(self._claim.mechanism)]

    def _regress(self, played: Round, clip: float) -> tuple[Tensor, int]:
        """Return the part of the step that no update explains, and its degrees of freedom."""
        step = played.after[0] - played.before[0]
        if not played.senders:
            return step, self._end
        spans = [slice(at, min(at + _BLOCK, self._end)) for at in range(0, self._end, _BLOCK)]

        def deltas(span: slice) -> Tensor:
            return played.sent[:, span].double() - played.before[:, span]

        gram = torch.stack([deltas(span) @ deltas(span).T for span in spans]).sum(dim=0)
        along = torch.stack([deltas(span) @ step[span].double() for span in spans]).sum(dim=0)
        inverse = torch.linalg.pinv(gram, hermitian=True, rtol=1e-10)
        weights = inverse @ along
        spans_of_all = [*spans, slice(self._end, None)]
        noise = torch.cat([(step[span] - weights @ deltas(span)).float() for span in spans_of_all])
        rank = round(float((inverse @ gram).trace()))
        if rank == len(played.senders) < self._end:
            shares = gram.new_tensor(played.counts) / (played.total_count or 1)
            if self._claim and self._claim.largest_weight:
                shares = torch.full_like(shares, self._claim.largest_weight)
            allowed = shares * (clip / gram.diagonal().sqrt()).clamp(max=1)
            excess, variance = shares - allowed, float(noise[: self._end].double().square().sum())
            if self._claim and self._claim.largest_weight:
                spread = variance / (self._end - rank) * inverse.diagonal()
                self._weights.add(played.senders, weights / shares - 1, spread / shares**2)
            self._passed += float(excess @ (weights - allowed))
            self._excess += float(excess @ excess)
            self._variance += variance / (self._end - rank) * float(excess @ inverse @ excess)
        return noise, self._end - rank

    def _weakest(self) -> str:
        noises = [found for found in self._noises if found.claimed]
        if not noises:
            return "nothing"
        found = min(noises, key=lambda found: found.most / found.claimed)
        span = dict.fromkeys((f"{found.least:.3g}", f"{found.most:.3g}"))
        return f"σ is {' to '.join(span)} where {found.claimed:.3g} is claimed"

    def _table(self, mechanism: str) -> Table:
        clipping = "nothing"
        if self._longest:
            clipping = f"the longest update is {self._longest:.2f} of the clip norm"
        elif self._excess:
            clipping = f"{max(self._passed / self._excess, 0):.0%} of the excess got through"
        return Table(
            id="server-claim",
            title=f"The server's claim, {mechanism}, against the recording",
            caption="The noise is that of the round with the least. Clipping shows only with every "
            "site's updates, some of them too long. Neither shows through a median or a server "
            "optimiser.",
            columns=["Claim", "Seen", "Outcome"],
            rows=[["Noise", self._weakest(), self.noise], ["Clipping", clipping, self.clipping]],
        )


def _moved_counter(layout: Layout, played: Round) -> str | None:
    """Name a counter that moved, such as BatchNorm's, which Flower averages unclipped."""
    moved = (played.after[0] - played.before[0]).abs() >= 1
    counters = (slot for slot in layout.slots if not slot.dtype.is_floating_point)
    return next((slot.name for slot in counters if moved[slot.span].any()), None)


def _along_own_update(played: Round, step: Tensor) -> float:
    if not played.senders:
        return 0.0
    update = (played.sent[0] - played.before[0])[: len(step)].double()
    return float(update @ step.double() / update.norm().clamp(min=1e-300)) * (1 - SLACK)

"""Client-level differential privacy at a trusted server (McMahan et al. 2018)."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np
from torch import Tensor

from fedaudit.defenses.dp.accounted import NO_NOISE, AccountedDefense, delta_caveats
from fedaudit.defenses.dp.adaptive import ZEROING_COST, AdaptiveClipping
from fedaudit.defenses.dp.clipping import clipped, exact_sum, noised, server_faults
from fedaudit.federation.aggregation import AggregationHook, Updates
from fedaudit.federation.defense import Setup
from fedaudit.federation.guarantee import BEYOND_SERVER, Guarantee, NoGuarantee, Relation
from fedaudit.privacy.accounting import Releases, epsilon_of, guarantee_of
from fedaudit.support.errors import Fault
from fedaudit.support.exhibits import Exhibit, Plot, Series
from fedaudit.support.settings import Probability, RecordCount, Share

_ASSUMPTIONS = (
    "The server is trusted, and its noise stays secret.",
    "The server releases only the global models: no metrics, and no word of who answered.",
)
_SECRET_SAMPLING = "Only the server and the client itself know whether a client was sampled."
_CURVE_POINTS = 25


class CentralDP(AccountedDefense):
    """Clip, sum over a fixed denominator n, add noise of σ = zC / n, then take the server's step.

    A target `epsilon` is for replacing one client, which costs more than zeroing it.
    """

    name: ClassVar[str] = "central-dp"
    works_on_sums: ClassVar[bool] = True  # The clients can clip.

    weight_cap: RecordCount | None = None
    """Weigh clients by their planned sizes, up to this many records. By default, equally."""
    secret_sampling: bool = False
    """Whether the server keeps its Poisson sample secret. Only then does sampling lower ε."""
    adaptive: bool = False
    """Whether the clip norm, from `clip_norm` on, follows a quantile of the updates' norms."""
    target_quantile: Probability = 0.5
    """The share of updates that adaptive clipping aims to leave unclipped."""
    clip_learning_rate: Share = 0.2
    """How quickly adaptive clipping moves."""

    def faults(self, setup: Setup) -> list[Fault]:
        faults = server_faults(self.name, setup)
        if setup.federation.aggregator == "fedmedian":
            cause = "central-dp bounds one client's effect on a sum, and fedmedian takes a median"
            faults.append(Fault("", cause, "Use another federation.aggregator, or dp-sgd"))
        if self.secret_sampling and setup.federation.client_sampling != "poisson":
            cause = "sampling lowers ε only if each client is drawn by a coin of its own"
            remedy = 'Set federation.client_sampling = "poisson", or remove it'
            faults.append(Fault("secret_sampling", cause, remedy))
        return faults + self._unreachable([self._releases(setup)])

    def over_runs(self, setup: Setup, runs: int) -> Sequence[Guarantee] | NoGuarantee:
        releases = self._releases(setup)
        return self.spent(self.noise(releases), runs * releases.steps, releases.rate)

    def caveats(self, setup: Setup) -> Sequence[str]:
        return delta_caveats(self.delta, len(setup.client_sizes), "client")

    def exhibits(self, setup: Setup) -> Sequence[Exhibit]:
        if isinstance(self.guarantees(setup), NoGuarantee):
            return []
        shares = np.geomspace(0.002, 2, _CURVE_POINTS).tolist()
        scale, measure = (1, ", in clip norms") if self.adaptive else (self.clip_norm, "")
        curve = Series(
            name=self.name,
            x=[scale * share for share in shares],
            y=[self.epsilon_within(share, setup) for share in shares],
        )
        plot = Plot(
            id="metric-privacy-curve",
            title="The metric privacy that holds: ε(r)",
            caption=(
                f"ε at δ = {self.delta:g}, against the outsider and the participant, between two "
                "federations in which one client's updates differ by at most r in every round. "
                "From twice the clip norm on, it is the ε for replacing the client."
            ),
            x_label=f"r: the distance between the client's two updates{measure}",
            y_label="ε",
            log_x=True,
            log_y=all(curve.y),
            series=[curve],
        )
        return [plot]

    def in_aggregation(self, setup: Setup, rng: np.random.Generator) -> AggregationHook:
        weights = self.weights(setup.client_sizes)
        return self.hook(self.noise(self._releases(setup)), _expected(setup), rng, weights)

    def hook(
        self,
        noise_multiplier: float,
        clients: float,
        rng: np.random.Generator,
        weights: Sequence[float] | None = None,
    ) -> AggregationHook:
        """Return a hook for one federation, simulated or real.

        `clients` is the number expected in a round, fixed in advance: however many answer, one
        moves the mean by at most C / `clients`. `weights` are public, by client, and at most 1.
        """
        adaptive = self._adaptive(noise_multiplier, clients)
        denominator = clients * (float(np.mean(weights)) if weights else 1.0)
        multiplier = adaptive.update_noise if adaptive else noise_multiplier
        return _Hook(self.clip_norm, multiplier, denominator, weights, adaptive, rng)

    def spent(
        self, noise_multiplier: float, rounds: int, rate: float = 1.0
    ) -> Sequence[Guarantee] | NoGuarantee:
        """Return what holds after so many rounds: for replacing a client, then for zeroing it.

        A client that sends nothing counts as zeroed. `rate` is that of secret Poisson sampling.
        """
        assumptions = _ASSUMPTIONS if rate == 1 else (*_ASSUMPTIONS, _SECRET_SAMPLING)

        def claim(relation: Relation) -> Guarantee:
            releases = Releases(rounds, rate, replaced=relation == "replace")
            cost = ZEROING_COST if self.adaptive and relation == "zero-out" else 1
            mechanism = releases, noise_multiplier / cost
            return guarantee_of(
                [mechanism], self.delta, "client", relation, BEYOND_SERVER, assumptions
            )

        claims = [claim("replace"), claim("zero-out")]
        return claims if noise_multiplier and math.isfinite(claims[0].epsilon) else NO_NOISE

    def epsilon_within(self, distance: float, setup: Setup) -> float:
        """Return ε(r), for r in clip norms. Clipping never moves two updates further apart."""
        releases = self._releases(setup)
        noise = self.noise(releases)
        shift = distance / noise
        if adaptive := self._adaptive(noise, _expected(setup)):
            # However near the two updates are, one may be clipped and the other not.
            shift = math.hypot(distance / adaptive.update_noise, 1 / adaptive.count_noise)
        near = epsilon_of(Releases(releases.steps), 1 / shift, self.delta)
        return min(near, epsilon_of(releases, noise, self.delta))

    def weights(self, client_sizes: Sequence[int]) -> list[float]:
        """Return each client's weight in the sum. The largest is 1."""
        capped = [min(size, self.weight_cap or 1) for size in client_sizes]
        largest = max(capped)
        return [size / largest for size in capped]

    def _releases(self, setup: Setup) -> Releases:
        federation = setup.federation
        amplified = self.secret_sampling and federation.client_sampling == "poisson"
        rate = federation.client_fraction if amplified else 1.0
        return Releases(federation.rounds, rate, replaced=True)

    def _adaptive(self, noise_multiplier: float, clients: float) -> AdaptiveClipping | None:
        if not self.adaptive:
            return None
        quantile, rate = self.target_quantile, self.clip_learning_rate
        return AdaptiveClipping(quantile, rate, noise_multiplier, clients)


class _Hook(AggregationHook):
    def __init__(
        self,
        clip_norm: float,
        noise_multiplier: float,
        denominator: float,
        weights: Sequence[float] | None,
        adaptive: AdaptiveClipping | None,
        rng: np.random.Generator,
    ) -> None:
        self._clip_norm = self._next_clip_norm = clip_norm
        self._noise_multiplier = noise_multiplier
        self._denominator = denominator
        self._weights = weights
        self._adaptive = adaptive
        self._rng = rng

    def before(self, updates: Updates) -> Updates:
        self._clip_norm = self._next_clip_norm
        cut, norms = clipped(updates, self._clip_norm)
        if self._adaptive:
            self._next_clip_norm = self._adaptive.next_norm(self._clip_norm, norms, self._rng)
        if min(self._weights or [1]) == 1:
            updates.notes["weight"] = 1 / self._denominator
        weights = [self._weights[client] if self._weights else 1 for client in updates.clients]
        return replace(cut, weights=updates.start.new_tensor(weights) / self._denominator)

    def between(self, aggregate: Tensor, updates: Updates) -> Tensor:
        sigma = self._noise_multiplier * self._clip_norm / self._denominator
        mean = updates.start.double() + exact_sum(updates, self._clip_norm)
        # What another defence has added to the aggregate. Alone, this one finds exactly 0.
        added = (aggregate - updates.mean()).nan_to_num(0, 0, 0)
        return noised(mean, updates, sigma, self._rng).to(aggregate) + added


def _expected(setup: Setup) -> float:
    return setup.federation.clients_per_round(len(setup.client_sizes))

"""The server-side defences as Flower strategies, which run the code that the audit simulates."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any, Self

import numpy as np
from flwr.app import ArrayRecord
from flwr.common import FitIns, Parameters
from flwr.server import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.serverapp import Grid
from flwr.serverapp.exception import PrivacyBudgetExhausted
from flwr.serverapp.strategy import Result
from pydantic import Field, model_validator
from scipy.special import ndtri
from torch import nn

from fedaudit.data.naming import plural
from fedaudit.defenses import central_dp, metric_privacy
from fedaudit.defenses.dp.accounted import delta_caveats
from fedaudit.federation.guarantee import Guarantee, NoGuarantee
from fedaudit.federation.recording.format import Claim
from fedaudit.federation.recording.restart import Attempts
from fedaudit.flower.defended import Defended, Release
from fedaudit.flower.messages import Reply, Snapshot
from fedaudit.flower.strategies import AnyStrategy
from fedaudit.privacy.accounting import Releases
from fedaudit.support.documents import validated
from fedaudit.support.errors import InputError
from fedaudit.support.settings import Count, Positive

_BITS = 52
_COUNTED = "It counts {rounds}. No other run, or earlier attempt, trained on these records."
_LOG = logging.getLogger("flwr")


class SystemNoise(np.random.Generator):
    """Draws every Gaussian value from the operating system's cryptographic generator.

    Participants see millions of noised values, and NumPy's generators are not made to keep their
    state secret from someone who sees their output.
    """

    def __init__(self) -> None:
        super().__init__(np.random.PCG64())

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        shape = () if size is None else np.broadcast_shapes(size)
        words = np.frombuffer(os.urandom(8 * prod(shape)), dtype=np.uint64)
        uniform = ((words >> np.uint64(64 - _BITS)) + 0.5) / 2**_BITS
        return loc + scale * ndtri(uniform).reshape(shape)


class _Deployment(central_dp.CentralDP):
    """The keys of `central-dp`, and the size and length of the federation that it protects."""

    clients: Count
    rounds: Count | None = None
    budget: Positive | None = None
    planned_sizes: dict[str, Count] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _fits_flower(self) -> Self:
        if self.secret_sampling:
            raise ValueError("Flower does no Poisson sampling. Remove secret_sampling")
        if (self.epsilon is None) != (self.rounds is None):
            raise ValueError("a target epsilon is spread over rounds. Give both, or neither")
        if bool(self.weight_cap) != bool(self.planned_sizes):
            raise ValueError("weight_cap applies to planned_sizes. Give both, or neither")
        return self


class CentralDP(Defended):
    """Client-level differential privacy at a trusted server, with the ε spent in each round.

    Each round's training metrics hold `epsilon`, for replacing one client, and `delta`. They hold
    against participants and outsiders, and cover the global models only: never the metrics.

    Args:
        strategy: The strategy that samples the clients and names the aggregation rule.
        clients: The number expected in a round. It is the mean's denominator, whoever answers.
        budget: Training ends before the round that would take ε above this.
        model: The network, which says what is frozen and names a list's arrays. Without it, every
            array gets noise.
        settings: The keys of `central-dp` in a spec. `epsilon` needs `rounds`, and is a budget
            too. `weight_cap` needs `planned_sizes`, the records that each named site plans to use.
    """

    takes_parts = True

    def __init__(
        self,
        strategy: AnyStrategy,
        *,
        clients: int,
        budget: float | None = None,
        model: nn.Module | None = None,
        **settings: Any,
    ) -> None:
        plan = validated(
            _Deployment, {"clients": clients, "budget": budget, **settings}, "CentralDP"
        )
        self.defense = plan
        self.noise_multiplier = plan.noise(Releases(plan.rounds or 1, replaced=True))
        self.budget = min(filter(None, (plan.budget, plan.epsilon)), default=None)
        self._earlier_rounds = 0
        self._weights = plan.weights(list(plan.planned_sizes.values()) or [1])
        weights = self._weights if plan.planned_sizes else None
        hook = plan.hook(self.noise_multiplier, clients, SystemNoise(), weights)
        super().__init__(strategy, hook, model)
        if self._federation.aggregator == "fedmedian":
            cause = "central-dp bounds one client's effect on a sum, and FedMedian takes a median"
            raise InputError.at("strategy", cause, "Wrap FedAvg or a server optimiser")
        if not self._can_afford(1):
            cause = f"it does not cover one round: {self._epsilon_text(1)}"
            raise InputError.at("budget", cause, "Raise it, or raise noise_multiplier")

    @property
    def spent(self) -> Guarantee | None:
        """The guarantee for all rounds so far. None without noise."""
        return self._after(self._rounds)

    @property
    def claim(self) -> Claim:
        fixed = not self.defense.adaptive
        return Claim(
            mechanism=self.defense.name,
            clip_norm=self.defense.clip_norm if fixed else None,
            sigma=self.notes.get("sigma") if fixed else None,
            largest_weight=1 / (self.defense.clients * float(np.mean(self._weights))),
            releases_mean=self._federation.aggregator == "fedavg",
            guarantee=self.spent,
        )

    def continue_after(self, earlier: Attempts) -> None:
        """Count the rounds that were run before a restart. A `Recorder` around it calls this.

        Raises:
            InputError: If they had less noise, which this strategy's ε would not cover.
        """
        own = self._for_rounds(earlier.rounds) if earlier.rounds else None
        for claim in earlier.claims:
            spent = claim.guarantee if claim and claim.mechanism == self.defense.name else None
            if own and not (spent and spent.epsilon <= own.epsilon and spent.delta <= own.delta):
                rounds = plural(earlier.rounds, "round")
                cause = f"the {rounds} in the recording's folder had less noise, or none"
                remedy = "Go on with the same settings. A run on other records needs a new folder"
                raise InputError.at("CentralDP", cause, remedy)
        self._earlier_rounds = max(self._earlier_rounds, earlier.rounds)

    def start(
        self, grid: Grid, initial_arrays: ArrayRecord, num_rounds: int = 3, *args: Any, **more: Any
    ) -> Result:
        """Run as Flower does, for no more rounds than the budget covers."""
        covered = next((n for n in range(num_rounds) if not self._can_afford(n + 1)), num_rounds)
        result = super().start(grid, initial_arrays, covered, *args, **more)
        if covered < num_rounds:
            _LOG.warning("Stopped after %d of %d rounds. %s", covered, num_rounds, self._refusal())
            result.arrays = result.arrays or initial_arrays
        return result

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters | None:
        parameters = super().initialize_parameters(client_manager)
        if not parameters or not parameters.tensors:
            cause = "there are none, so Flower would send one client's own weights to all"
            raise InputError.at("initial_parameters", cause, "Give them to the wrapped strategy")
        return parameters

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        """Ask nobody in the rounds beyond the budget, since a legacy server cannot be stopped."""
        if not self._can_afford(1):
            _LOG.warning("Round %d is skipped. %s", server_round, self._refusal())
            return []
        return super().configure_fit(server_round, parameters, client_manager)

    def summary(self) -> None:
        plan, noise = self.defense, self.noise_multiplier
        _LOG.info("\t├──> central-dp: C = %g, z = %g, n = %d", plan.clip_norm, noise, plan.clients)
        for caveat in delta_caveats(plan.delta, plan.clients, "client"):
            _LOG.warning("%s", caveat)
        super().summary()

    def _send_out(self, model: Snapshot) -> None:
        self._require_budget()
        super()._send_out(model)

    def _release(self, number: int, replies: Sequence[Reply], failures: Sequence[str]) -> Release:
        self._require_budget()
        release = super()._release(number, replies, failures)
        _LOG.info("Privacy spent: %s", self._epsilon_text(self._rounds))
        return release

    def _sender(self, reply: Reply, row: int) -> tuple[int, float]:
        """Take no weight from the count that a client reports, since that depends on its data."""
        sites = list(self.defense.planned_sizes)
        if sites and reply.site not in sites:
            raise ValueError(f"'{reply.site}' is not in planned_sizes")
        return sites.index(reply.site) if sites else row, 1

    def _figures(self) -> dict[str, float]:
        spent = self.spent
        accounted = {"epsilon": spent.epsilon, "delta": spent.delta} if spent else {}
        return super()._figures() | accounted

    def _after(self, rounds: int) -> Guarantee | None:
        return self._for_rounds(self._earlier_rounds + rounds)

    def _for_rounds(self, rounds: int) -> Guarantee | None:
        claims = self.defense.spent(self.noise_multiplier, rounds)
        if isinstance(claims, NoGuarantee):
            return None
        counted = _COUNTED.format(rounds=plural(rounds, "round"))
        return replace(claims[0], assumptions=(*claims[0].assumptions, counted))

    def _epsilon_text(self, rounds: int) -> str:
        spent = self._after(rounds)
        return (
            "without noise there is no guarantee" if spent is None else spent.caveat or str(spent)
        )

    def _can_afford(self, more_rounds: int) -> bool:
        if self.budget is None:
            return True
        spent = self._after(self._rounds + more_rounds)
        return spent is not None and spent.epsilon <= self.budget

    def _require_budget(self) -> None:
        if not self._can_afford(1):
            raise PrivacyBudgetExhausted(self._refusal())

    def _refusal(self) -> str:
        cost = self._epsilon_text(self._rounds + 1)
        return f"Another round would break the budget of {self.budget:g}: {cost}"


class MetricPrivacy(Defended):
    """Clips each update to C, aggregates, and adds noise of σ = zC / (n·d).

    It has no formal guarantee: d depends on the private updates, and shows in the noise.

    Args:
        strategy: The strategy that samples the clients and names the aggregation rule.
        model: The network, which says what is frozen and names a list's arrays. Without it, the
            distance and the noise cover every array that is sent, as in the paper.
        settings: The keys of `metric-privacy` in a spec, such as `clip_norm` and
            `noise_multiplier`.
    """

    def __init__(
        self, strategy: AnyStrategy, *, model: nn.Module | None = None, **settings: Any
    ) -> None:
        self.defense = validated(metric_privacy.MetricPrivacy, settings, "MetricPrivacy")
        super().__init__(strategy, self.defense.hook(SystemNoise()), model)

    @property
    def claim(self) -> Claim:
        return Claim(
            mechanism=self.defense.name,
            clip_norm=self.defense.clip_norm,
            releases_mean=self._federation.aggregator == "fedavg",
        )

    def summary(self) -> None:
        _LOG.info("\t├──> metric-privacy, with no guarantee: %s", self.defense)
        super().summary()

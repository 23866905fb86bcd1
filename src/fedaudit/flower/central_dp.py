"""The `central-dp` defence as a Flower strategy."""

import logging
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.exception import PrivacyBudgetExhausted
from flwr.serverapp.strategy import Result, Strategy
from pydantic import Field, model_validator

from fedaudit.defenses import central_dp
from fedaudit.defenses.dp.accounted import delta_caveats
from fedaudit.defenses.dp.accounting import Releases
from fedaudit.federation.guarantee import Guarantee, NoGuarantee
from fedaudit.federation.recording.format import Claim
from fedaudit.flower.defended import Defended
from fedaudit.flower.noise import SystemNoise
from fedaudit.flower.sites import claimed_name
from fedaudit.support.documents import validated
from fedaudit.support.errors import InputError
from fedaudit.support.settings import Count, Positive

_LOG = logging.getLogger("flwr")


class _Deployment(central_dp.CentralDP):
    """The defence's keys, and what a spec would have said of the federation."""

    clients: Count
    rounds: Count | None = None
    budget: Positive | None = None
    planned_sizes: dict[str, Count] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _fits_flower(self) -> Self:
        if self.secret_sampling:
            raise ValueError("Flower does not draw each client by a coin. Remove secret_sampling")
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
        clients: The number expected in a round. It is the mean's denominator, whoever answers.
        budget: `start` ends before the round that would take ε above this.
        settings: The keys of `central-dp` in a spec. `epsilon` needs `rounds`, and is a budget
            too. `weight_cap` needs `planned_sizes`, the records that each named site plans to use.
    """

    def __init__(
        self, strategy: Strategy, *, clients: int, budget: float | None = None, **settings: Any
    ) -> None:
        plan = validated(
            _Deployment, {"clients": clients, "budget": budget, **settings}, "CentralDP"
        )
        self.defense = plan
        self.noise_multiplier = plan.noise(Releases(plan.rounds or 1, replaced=True))
        self.budget = min(filter(None, (plan.budget, plan.epsilon)), default=None)
        self._weights = plan.weights(list(plan.planned_sizes.values()) or [1])
        weights = self._weights if plan.planned_sizes else None
        super().__init__(
            strategy, plan.hook(self.noise_multiplier, clients, SystemNoise(), weights)
        )
        if self._federation.aggregator == "fedmedian":
            cause = "central-dp bounds one client's effect on a sum, and FedMedian takes a median"
            raise InputError.at("strategy", cause, "Wrap FedAvg or a server optimiser")
        if not self._can_afford(1):
            cause = f"it does not cover one round: {self._said(1)}"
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

    def start(
        self, grid: Grid, initial_arrays: ArrayRecord, num_rounds: int = 3, *args: Any, **more: Any
    ) -> Result:
        """As Flower's, with no more rounds than the budget covers."""
        covered = next((n for n in range(num_rounds) if not self._can_afford(n + 1)), num_rounds)
        result = super().start(grid, initial_arrays, covered, *args, **more)
        if covered < num_rounds:
            _LOG.warning("Stopped after %d of %d rounds. %s", covered, num_rounds, self._refusal())
            result.arrays = result.arrays or initial_arrays
        return result

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if not self._can_afford(1):
            raise PrivacyBudgetExhausted(self._refusal())
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        if not self._can_afford(1):
            raise PrivacyBudgetExhausted(self._refusal())
        released = super().aggregate_train(server_round, replies)
        _LOG.info("Privacy spent: %s", self._said(self._rounds))
        return released

    def summary(self) -> None:
        plan, noise = self.defense, self.noise_multiplier
        _LOG.info("\t├──> central-dp: C = %g, z = %g, n = %d", plan.clip_norm, noise, plan.clients)
        for caveat in delta_caveats(plan.delta, plan.clients, "client"):
            _LOG.warning("%s", caveat)
        super().summary()

    def _sender(self, reply: Message) -> tuple[int, float]:
        """A count that a client reports depends on its data, so no weight is taken from it."""
        sites = list(self.defense.planned_sizes)
        if sites and claimed_name(reply) not in sites:
            raise ValueError(f"'{claimed_name(reply)}' is not in planned_sizes")
        return sites.index(claimed_name(reply)) if sites else reply.metadata.src_node_id, 1

    def _figures(self) -> dict[str, float]:
        spent = self.spent
        accounted = {"epsilon": spent.epsilon, "delta": spent.delta} if spent else {}
        return super()._figures() | accounted

    def _after(self, rounds: int) -> Guarantee | None:
        claims = self.defense.spent(self.noise_multiplier, rounds)
        return None if isinstance(claims, NoGuarantee) else claims[0]

    def _said(self, rounds: int) -> str:
        spent = self._after(rounds)
        return (
            "without noise there is no guarantee" if spent is None else spent.caveat or str(spent)
        )

    def _can_afford(self, more_rounds: int) -> bool:
        if self.budget is None:
            return True
        spent = self._after(self._rounds + more_rounds)
        return spent is not None and spent.epsilon <= self.budget

    def _refusal(self) -> str:
        cost = self._said(self._rounds + 1)
        return f"Another round would break the budget of {self.budget:g}: {cost}"

"""The server-side defences as Flower strategies, which run the code that the audit simulates."""

import logging
import os
from collections.abc import Iterable, Mapping
from math import prod
from typing import Any, Self, cast

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.exception import PrivacyBudgetExhausted
from flwr.serverapp.strategy import FedAvg, Result, Strategy
from pydantic import Field, model_validator
from scipy.special import ndtri
from torch import Tensor

from fedaudit.defenses import central_dp, metric_privacy
from fedaudit.defenses.dp.accounted import delta_caveats
from fedaudit.defenses.dp.accounting import Releases
from fedaudit.federation.aggregation import AggregationHook, Aggregator, Updates, finite_rows
from fedaudit.federation.guarantee import Guarantee, NoGuarantee
from fedaudit.federation.layout import Layout
from fedaudit.federation.recording.format import Claim
from fedaudit.flower.messages import Snapshot, claimed_name, record_count
from fedaudit.flower.strategies import Wrapper, aggregator_settings
from fedaudit.support.documents import validated
from fedaudit.support.errors import InputError
from fedaudit.support.settings import Count, Positive

_BITS = 52
_LOG = logging.getLogger("flwr")
_RUNNING_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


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


class Defended(Wrapper):
    """The wrapped strategy samples and instructs the clients. The simulator's own code aggregates.

    A reply that holds a NaN, or not the model's arrays, is left out and logged.
    """

    def __init__(self, strategy: Strategy, hook: AggregationHook) -> None:
        super().__init__(strategy)
        self.notes: Mapping[str, float] = {}
        """The hook's figures of the last round, such as `sigma`."""
        self._federation = aggregator_settings(strategy)
        self._aggregator = Aggregator(self._federation, [hook])
        self._rounds = 0
        self._sent_out = Snapshot(ArrayRecord())

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if not arrays:
            cause = "it is empty, so there is nothing to measure an update from"
            raise InputError.at("initial_arrays", cause, "Give the model's starting weights")
        self._sent_out = Snapshot(arrays)
        return self.strategy.configure_train(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        current = _tensors(self._sent_out)
        layout = Layout.of_arrays(current, [n for n in current if n.endswith(_RUNNING_STATISTICS)])
        replies = list(replies)
        models = torch.empty(len(replies), layout.size)
        accepted: list[Message] = []
        clients: list[int] = []
        counts: list[float] = []
        for reply in replies:
            try:
                models[len(accepted)] = _model(reply, layout)
                client, count = self._sender(reply)
                if client in clients:
                    raise ValueError("its site has answered already")
            except (TypeError, ValueError, EOFError) as error:
                _LOG.warning("Node %s is left out: %s", reply.metadata.src_node_id, error)
                continue
            accepted.append(reply)
            clients.append(client)
            counts.append(count)
        start, models = layout.pack(current), models[: len(accepted)]
        updates = Updates.by_count(server_round, layout, start, clients, models, counts)
        released = layout.unpack(self._aggregator(updates))
        self._rounds += 1
        self.notes = updates.notes
        arrays = ArrayRecord({name: Array(released[name].numpy()) for name in current})
        metrics = self._clients_metrics(accepted)
        metrics.update(self._figures(), **{"left-out": len(replies) - len(accepted)})
        return arrays, metrics

    def _sender(self, reply: Message) -> tuple[int, float]:
        """The client's number for the hook, and its weight. A `ValueError` leaves it out."""
        key = cast(FedAvg, self.strategy).weighted_by_key
        if not (count := record_count(reply, key)):
            raise ValueError(f"its reply has no positive '{key}'")
        return reply.metadata.src_node_id, count

    def _figures(self) -> dict[str, float]:
        """What the round's metrics say of the defence."""
        return {name.replace("_", "-"): float(value) for name, value in self.notes.items()}

    def _clients_metrics(self, replies: list[Message]) -> MetricRecord:
        strategy = cast(FedAvg, self.strategy)
        key = strategy.weighted_by_key
        contents = [
            reply.content
            for reply in replies
            if len(reply.content.metric_records) == 1 and record_count(reply, key)
        ]
        return strategy.train_metrics_aggr_fn(contents, key) if contents else MetricRecord()


def _tensors(arrays: Snapshot) -> dict[str, Tensor]:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def _model(reply: Message, layout: Layout) -> Tensor:
    if reply.has_error():
        raise ValueError(f"it failed: {reply.error.reason}")
    arrays = _tensors(Snapshot.of_reply(reply) or Snapshot(ArrayRecord()))
    if {name: array.shape for name, array in arrays.items()} != {
        slot.name: slot.shape for slot in layout.slots
    }:
        raise ValueError("its arrays are not those of the model")
    model = layout.pack(arrays)
    if not finite_rows(model[None])[0]:
        raise ValueError("its model holds a NaN or an infinity")
    return model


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
        _LOG.info("Privacy spent: %s", self._epsilon_text(self._rounds))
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

    def _refusal(self) -> str:
        cost = self._epsilon_text(self._rounds + 1)
        return f"Another round would break the budget of {self.budget:g}: {cost}"


class MetricPrivacy(Defended):
    """Clips each update to C, aggregates, and adds noise of σ = zC / (n·d).

    It has no formal guarantee: d depends on the private updates, and shows in the noise.

    Args:
        settings: The keys of `metric-privacy` in a spec, such as `clip_norm` and
            `noise_multiplier`.
    """

    def __init__(self, strategy: Strategy, **settings: Any) -> None:
        self.defense = validated(metric_privacy.MetricPrivacy, settings, "MetricPrivacy")
        super().__init__(strategy, self.defense.hook(SystemNoise()))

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

"""The `[federation]` table."""

from typing import Literal

from fedaudit.data.partition import PartitionSettings
from fedaudit.support.settings import (
    BelowOne,
    NonNegative,
    Positive,
    RecordCount,
    Repetitions,
    Share,
)

TopologyName = Literal["server", "full", "ring", "star"]
AggregatorName = Literal[
    "fedavg", "fedavgm", "fedmedian", "fedprox", "fedopt", "fedadam", "fedyogi"
]
Augmentation = Literal["flip", "crop", "rotate"]


class FederationSettings(PartitionSettings):
    """How the records are shared out and trained on.

    An aggregator ignores the keys of the others, so that a sweep can cover several.
    """

    topology: TopologyName = "server"
    """Who sends models to whom. In `star`, the first client is the hub."""
    aggregator: AggregatorName = "fedavg"
    """How the clients' models become the next model."""
    rounds: Repetitions = 10
    """Rounds of training and aggregation."""
    client_fraction: Share = 1.0
    """The share of the clients that trains in a round."""
    client_sampling: Literal["fixed", "poisson"] = "fixed"
    """`fixed` draws the same number of clients each round; `poisson` tosses a coin for each."""

    local_epochs: Repetitions = 1
    """Passes over a client's records in a round."""
    batch_size: RecordCount = 32
    """Records in a local step."""
    optimizer: Literal["sgd", "adam"] = "adam"
    """The clients' optimiser. Its state starts afresh each round."""
    learning_rate: NonNegative = 0.001
    """The clients' learning rate."""
    momentum: BelowOne = 0.0
    """The momentum of `sgd`."""
    weight_decay: NonNegative = 0.0
    """This multiple of the parameters is added to their gradient."""
    class_weights: Literal["balanced"] | list[Positive] | None = None
    """A loss weight for each class, or `balanced` by each client's own class counts."""
    augment: list[Augmentation] = []
    """Random changes to training images: a mirror, a shift of up to 1/8, a turn of up to 15°."""
    precision: Literal["float32", "bfloat16"] = "float32"
    """The precision of products in local training. Weights stay in float32."""

    server_learning_rate: Positive | None = None
    """η. By default 0.1 for `fedavgm` and `fedadam`, 0.01 for `fedyogi` and 1 for `fedopt`."""
    server_momentum: BelowOne = 0.5
    """β of `fedavgm`."""
    proximal_mu: NonNegative = 0.5
    """μ of `fedprox`."""
    beta_1: BelowOne = 0.9
    """β₁ of `fedadam` and `fedyogi`."""
    beta_2: BelowOne = 0.99
    """β₂ of `fedadam` and `fedyogi`."""
    tau: Positive = 0.001
    """τ of `fedadam` and `fedyogi`."""

    @property
    def has_server(self) -> bool:
        return self.topology == "server"

    def clients_per_round(self, clients: int) -> float:
        """How many of that many clients train in a round; under `poisson`, on average."""
        expected = clients * self.client_fraction
        return expected if self.client_sampling == "poisson" else max(1, int(expected + 1e-9))

"""The `[federation]` table."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from fedaudit.data.partition import PartitionSettings
from fedaudit.support.settings import (
    BelowOne,
    NonNegative,
    Positive,
    RecordCount,
    Reference,
    Repetitions,
    Share,
)
from fedaudit.support.usercode import is_code_reference

TopologyName = Literal["server", "full", "ring", "star"]
AggregatorName = Literal[
    "fedavg", "fedavgm", "fedmedian", "fedprox", "fedopt", "fedadam", "fedyogi"
]
Augmentation = Literal["flip", "crop", "rotate"]
OptimizerName = Literal["sgd", "adam", "adamw"]


def _code(reference: str) -> str:
    if not is_code_reference(reference):
        raise ValueError(f"'{reference}' names no Python file. Write file.py:function")
    return reference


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
    secure_aggregation: bool = False
    """Whether the server is shown only who took part, and the weighted sum of their models."""
    colluders: Annotated[int, Field(ge=0)] = 0
    """The participants that pool what they know, with each other and with the server."""
    local_layers: list[Annotated[str, Field(min_length=1)]] = []
    """Layers that stay at each client, as in FedBN and FedPer: names, or patterns with *."""

    train: Annotated[Reference, AfterValidator(_code)] | None = None
    """Your own loop as `file.py:function`, called as train(model, dataset, context)."""
    local_epochs: Repetitions = 1
    """Passes over a client's records in a round."""
    batch_size: RecordCount = 32
    """Records in a local step."""
    optimizer: OptimizerName = "adam"
    """The clients' optimiser. Its state starts afresh each round."""
    learning_rate: NonNegative = 0.001
    """The clients' learning rate."""
    schedule: Literal["constant", "cosine"] = "constant"
    """`cosine` lowers the rate from round to round, along half a cosine that ends at 0."""
    momentum: BelowOne = 0.0
    """The momentum of `sgd`."""
    weight_decay: NonNegative = 0.0
    """This multiple of the parameters is added to their gradient. `adamw` shrinks them instead."""
    max_grad_norm: Positive | None = None
    """The L2 norm to which each batch's gradient is cut. It gives no privacy guarantee."""
    label_smoothing: BelowOne = 0.0
    """The share of each target that is spread evenly over all classes."""
    class_weights: Literal["balanced"] | list[Positive] | None = None
    """A loss weight for each class, or `balanced` by each client's own class counts."""
    augment: list[Augmentation] = []
    """Random changes to training images: a mirror, a shift of up to 1/8, a turn of up to 15°."""
    precision: Literal["float32", "bfloat16"] = "float32"
    """The precision of products in local training. Weights stay in float32."""

    average_last: Repetitions = 1
    """The model that is served is the mean of this many of the last global models."""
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

    @model_validator(mode="after")
    def _can_be_summed(self) -> Self:
        if self.secure_aggregation and not self.has_server:
            raise ValueError(
                f"secure_aggregation needs a server, and '{self.topology}' has none. Remove it"
            )
        if self.secure_aggregation and self.aggregator == "fedmedian":
            cause = "fedmedian needs every update in the clear, and secure_aggregation hides them"
            raise ValueError(f"{cause}. Use another aggregator")
        return self

    @model_validator(mode="after")
    def _leaves_a_victim(self) -> Self:
        # The sites of the data decide the number of clients later, so that case is checked then.
        if self.partition != "site" and self.colluders >= self.clients:
            raise ValueError(
                f"colluders is {self.colluders}, which leaves none of the {self.clients} clients "
                f"to attack. Use at most {self.clients - 1}"
            )
        return self

    @property
    def has_server(self) -> bool:
        return self.topology == "server"

    def clients_per_round(self, clients: int) -> float:
        """Return how many of that many clients train in a round; under `poisson`, on average."""
        expected = clients * self.client_fraction
        return expected if self.client_sampling == "poisson" else max(1, int(expected + 1e-9))

"""The settings of private training, and the plan that they give a site before the run."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fedaudit.federation.settings import FederationSettings
from fedaudit.federation.training import LocalTraining
from fedaudit.privacy.accounting import MOST_NOISE, Releases, noise_for
from fedaudit.support.errors import Fault, InputError
from fedaudit.support.settings import Count, Positive, RecordCount, Settings

# The upper limits keep the product of the two far inside the range of a 32-bit float.
MOST_MULTIPLIER = 1e6
ClipNorm = Annotated[float, Field(gt=0, le=1e12)]
NoiseMultiplier = Annotated[float, Field(ge=0, le=MOST_MULTIPLIER)]
Delta = Annotated[float, Field(gt=0, lt=1)]
DEFAULT_DELTA = 1e-5

ClippedUnit = Literal["group", "record"]


class NoiseSettings(Settings):
    """The keys of a defence whose noise is given, or is found from a target ε."""

    clip_norm: ClipNorm = 1.0
    """C: the L2 norm to which each contribution is cut."""
    noise_multiplier: NoiseMultiplier | None = None
    """z: the standard deviation of the noise on a sum, in clip norms."""
    epsilon: Positive | None = None
    """A target for the whole run, instead of `noise_multiplier`."""
    delta: Delta = DEFAULT_DELTA
    """The δ at which ε is stated."""

    @model_validator(mode="after")
    def _one_noise_level(self) -> Self:
        if self.noise_multiplier is None and self.epsilon is None:
            raise ValueError("the amount of noise is missing. Give noise_multiplier or epsilon")
        if self.noise_multiplier is not None and self.epsilon is not None:
            raise ValueError("noise_multiplier and epsilon both set the noise. Keep one")
        return self

    def noise(self, releases: Releases) -> float:
        """Return the noise multiplier for these releases. Raise `InputError` if none reaches ε."""
        if self.epsilon is None:
            return self.noise_multiplier or 0.0
        if (found := noise_for(releases, self.epsilon, self.delta)) is None:
            raise InputError.at(
                "epsilon",
                f"ε = {self.epsilon:g} at δ = {self.delta:g} cannot be reached: it takes noise of "
                f"over {MOST_NOISE:,.0f} clip norms, which would leave nothing of the training",
                "Raise epsilon, or train for fewer rounds",
            )
        return found


@dataclass(frozen=True)
class SitePlan:
    """What a site does in each round. It is fixed before the run, whatever the site then holds."""

    steps: int
    rate: float
    """The chance that a step draws a unit."""
    size: int
    """The planned number of units, which is also the weight that the site sends."""
    clip_norm: float
    noise_multiplier: float
    """The noise that this site adds, in clip norms."""
    honest_sites: int = 1
    """The fewest sites whose noise an observer cannot take out of a sum."""
    fewest_sites: int = 1
    """The fewest sites in a sum that may be opened."""

    @property
    def expected_batch(self) -> float:
        return self.rate * self.size

    @property
    def gradient_noise(self) -> float:
        """The standard deviation of the noise on each coordinate of a step's gradient."""
        return self.noise_multiplier * self.clip_norm / self.expected_batch


class PrivateSettings(NoiseSettings):
    """The keys of `dp-sgd`."""

    unit: ClippedUnit | None = None
    """What is drawn, clipped and protected as a whole. By default the group, if there are any."""
    planned_size: RecordCount | None = None
    """The units that a site plans for, which is public. By default they are counted once."""
    shared_noise: bool = False
    """Whether the sites add the noise between them, behind secure aggregation."""
    min_clients: Count | None = None
    """For `shared_noise`: the fewest clients in a sum that may be opened. By default, all."""

    @model_validator(mode="after")
    def _sum_is_shared(self) -> Self:
        if self.min_clients and not self.shared_noise:
            raise ValueError("min_clients is set but not used. Set shared_noise, or remove it")
        return self

    def clipped_unit(self, has_groups: bool) -> ClippedUnit:
        return self.unit or ("group" if has_groups else "record")

    def stated_size(self, federation: FederationSettings) -> int | None:
        """Return the planned size that the spec gives every site, if it gives one."""
        is_only_a_limit = federation.partition == "site"
        return self.planned_size or (None if is_only_a_limit else federation.records_per_client)

    def plan(self, federation: FederationSettings, clients: int, counted: int) -> SitePlan:
        """Return a site's plan.

        Args:
            federation: The `[federation]` table, whose `batch_size` counts units here.
            clients: The number of sites.
            counted: The site's units before the run, for when the spec states no size.

        Raises:
            InputError: If no noise reaches the target ε.
        """
        stated = self.stated_size(federation)
        size = max(1, stated or counted)
        batches = math.ceil(size / federation.batch_size)
        steps, rate, honest, fewest = federation.local_epochs * batches, 1 / batches, 1, 1
        if self.shared_noise:
            # Each site relies on the others' noise, so all need the same rate. They cannot know
            # each other's counts, so without a stated size every unit takes part in every step.
            steps, rate = 1, rate if stated else 1.0
            fewest = self._fewest_sites(federation, clients)
            honest = max(1, fewest - max(1, federation.colluders))
        # Every round counts, since a server knows which sites it asked.
        noise = self.noise(Releases(federation.rounds * steps, rate)) / math.sqrt(honest)
        return SitePlan(steps, rate, size, self.clip_norm, noise, honest, fewest)

    def sharing_faults(self, federation: FederationSettings, clients: int) -> Iterator[Fault]:
        """Yield each condition of `shared_noise` that this federation does not meet."""
        if not self.shared_noise:
            return
        if not federation.secure_aggregation:
            cause = "the server would see each site's update, with only a share of the noise"
            yield Fault("shared_noise", cause, "Set federation.secure_aggregation = true")
        if federation.local_layers:
            cause = "local layers never enter the sum, so they would get only a share of the noise"
            yield Fault("shared_noise", cause, "Remove federation.local_layers")
        yield from step_faults(LocalTraining.of(federation))
        drawn = federation.clients_per_round(clients)
        most = clients if federation.client_sampling == "poisson" else drawn
        if self._fewest_sites(federation, clients) > most:
            cause = f"it is {self.min_clients}, and a round has at most {most:g} clients"
            yield Fault("min_clients", cause, "Lower it")
        if not self.min_clients and federation.client_sampling == "poisson" and drawn < clients:
            cause = "under Poisson sampling a round may have a single client"
            yield Fault("shared_noise", cause, "Set min_clients, below which no sum is opened")

    def _fewest_sites(self, federation: FederationSettings, clients: int) -> int:
        return self.min_clients or int(federation.clients_per_round(clients))


def step_faults(training: LocalTraining) -> Iterator[Fault]:
    """Yield the ways in which a round is not one plain step, as shared noise needs it to be."""
    to_server = 'and move it to the server with federation.aggregator = "{}"'
    for is_wrong, cause, remedy in (
        (
            training.optimizer != "sgd",
            f"{training.optimizer} would rescale each site's noise before the sum",
            f'Set federation.optimizer = "sgd", {to_server.format("fedadam")}',
        ),
        (
            training.momentum > 0,
            "a round is one step, so a site's momentum would do nothing",
            f"Remove federation.momentum, {to_server.format('fedavgm')}",
        ),
        (
            training.epochs > 1,
            "a second local step would start from weights that have only a share of the noise",
            "Set federation.local_epochs = 1, and raise federation.rounds",
        ),
        (
            training.max_grad_norm is not None or bool(training.before_sending),
            "clipping a site's noisy step would shrink its share of the noise",
            "Remove federation.max_grad_norm, and any defence that acts before sending",
        ),
        (
            training.cosine_rounds > 0,
            "a site that missed a round would step at another rate than the rest",
            "Remove federation.schedule",
        ),
    ):
        if is_wrong:
            yield Fault("shared_noise", cause, remedy)

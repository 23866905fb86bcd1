"""The job of the participation game: train some federations, and let the attacks observe."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from fedaudit.attacks.attack import Attack, AttackRun, QueryAttack, RoundAttack, Signals, stacked
from fedaudit.attacks.participation.registry import ATTACKS
from fedaudit.attacks.participation.view import ParticipationView
from fedaudit.attacks.views import QueryView
from fedaudit.data.partition import Partition
from fedaudit.federation.defense import Defense
from fedaudit.federation.records import Records
from fedaudit.federation.round import Round
from fedaudit.federation.simulator import Simulator, train_clients
from fedaudit.federation.training import ClientFit
from fedaudit.federation.unstepping import Unstepper
from fedaudit.federation.view import FederationProtocol, RoundViews
from fedaudit.jobs.job import Effort, Job, Output
from fedaudit.questions.participation.assignment import ClientAssignment
from fedaudit.questions.participation.pairs import TargetPair
from fedaudit.sources.recipe import Recipe, Served
from fedaudit.support.arrays import Ints
from fedaudit.support.seeding import derive_seed, stream

_TEST_RECORDS = 500
_OBSERVING_SECONDS = 0.002


@dataclass(frozen=True, eq=False)
class ParticipationTrials(Job):
    """One side of some trials. The output has a row of signals for each, by `signal_prefix`.

    The two sides of a trial share its initial model, its records and its random numbers.
    """

    recipe: Recipe
    query_defenses: tuple[Defense, ...]
    partition: Partition
    pairs: tuple[TargetPair, ...]
    shadow_fraction: float
    seed: int
    attacks: tuple[Attack, ...] = ATTACKS
    mislabels_target: bool = False
    """Whether the target puts all its records in the rarest class, as a control."""
    absent: bool = False
    """Whether the target, of the only pair, stays away. Otherwise everybody takes part."""
    numbers: tuple[int, ...] = ()
    """Which trials these are. Those of the attacker's calibration count down from -1."""

    def run(self, inputs: Sequence[Output], device: str) -> Output:
        assignment = ClientAssignment(self.recipe.dataset, self.recipe.federation, self.partition)
        seeds = (derive_seed(self.seed, "participation", number) for number in self.numbers)
        return stacked([self._play(assignment, seed, device) for seed in seeds])

    def effort(self) -> Effort:
        sizes, rounds = self.recipe.client_sizes, self.recipe.federation.rounds
        test = min(len(self.recipe.dataset.test), _TEST_RECORDS)
        probed = sum(test + self.shadow_fraction * sizes[pair.target] for pair in self.pairs)
        trials = len(self.numbers)
        return Effort(
            self.recipe,
            federations=trials,
            queries=trials * probed * (rounds + 3),
            seconds=trials * rounds * len(self.pairs) * _OBSERVING_SECONDS,
        )

    @property
    def protocol(self) -> FederationProtocol:
        protocol = self.recipe.protocol(self.query_defenses)
        return replace(protocol, planned_counts=self.recipe.client_sizes)

    def _play(self, assignment: ClientAssignment, seed: int, device: str) -> Signals:
        held, dataset = assignment.draw(stream(seed, "records")), self.recipe.dataset
        # A real site has one set of records, so the attacker has one shadow set to calibrate on.
        shadow_seed = self.seed if assignment.real_sites else seed
        shadows = {pair: self._shadow_set(held[pair.target], shadow_seed) for pair in self.pairs}
        rows = stream(self.seed, "participation test set").permutation(dataset.test)
        test = Records.of(dataset, rows[:_TEST_RECORDS])
        simulator = self.recipe.simulator(self._clients(assignment, held, seed), seed, device)
        observed = self._follow_rounds(simulator, shadows, test)
        served = Served(
            self.recipe, simulator.network, simulator.served, simulator.clients, self.query_defenses
        )
        for pair, shadow in shadows.items():
            is_central = (
                self.recipe.federation.has_server and not self.protocol.settings.local_layers
            )
            query = served(None if is_central else pair.attacker)
            for attack in self.attacks:
                if isinstance(attack, QueryAttack):
                    rng = stream(0, attack.name)
                    view = QueryView(
                        query, shadow, test, self.protocol, rng, shadow, self.recipe.model
                    )
                    observed[signal_prefix(pair, attack)] = attack.observe(view)
        return {
            prefix + name: np.asarray(signal)
            for prefix, signals in observed.items()
            for name, signal in signals.items()
        }

    def _follow_rounds(
        self, simulator: Simulator, shadows: dict[TargetPair, Records], test: Records
    ) -> dict[str, Signals]:
        network, protocol = simulator.network, self.protocol
        attacks = [attack for attack in self.attacks if isinstance(attack, RoundAttack)]
        runs = {pair: {signal_prefix(pair, a): AttackRun(a) for a in attacks} for pair in shadows}
        unstepper = Unstepper(protocol.settings, network.layout.parameters)
        # Undoing a server optimiser's step is slow, and the built-in attacks read the step itself.
        is_undone = any(attack.origin for attack in attacks)
        for round_ in simulator:
            aggregate = unstepper.of(round_) if is_undone else None
            views = RoundViews(round_, protocol, network.layout, aggregate)
            for pair, shadow in shadows.items():
                seen = views.shown_to("participant", pair.attacker, [pair.target])
                if (own := seen.sent.get(pair.attacker)) is None:
                    own = _trained_aside(simulator, round_, pair.attacker, self.seed)
                given = seen, pair.target, shadow, test, protocol, network
                for run in runs[pair].values():
                    run.observe(ParticipationView(*given, run.state, own=own))
        return {prefix: run.signals() for own in runs.values() for prefix, run in own.items()}

    def _clients(
        self, assignment: ClientAssignment, held: Sequence[Ints], seed: int
    ) -> list[Records]:
        dataset, pair = self.recipe.dataset, self.pairs[0]
        if self.absent and pair.stand_in:
            held = assignment.draw(stream(seed, "records"), stand_in_for=pair.target)
        clients = [Records.of(dataset, rows) for rows in held]
        if not self.absent:
            clients[pair.target] = self._targets_records(held[pair.target])
        elif not pair.stand_in:
            clients[pair.target] = clients[pair.target].take(slice(0))
        return clients

    def _targets_records(self, rows: Ints) -> Records:
        dataset = self.recipe.dataset
        if not self.mislabels_target:
            return Records.of(dataset, rows)
        rarest = np.bincount(dataset.labels, minlength=dataset.num_classes).argmin()
        return Records.of(dataset, rows, np.full(len(rows), rarest))

    def _shadow_set(self, targets_rows: Ints, seed: int) -> Records:
        """Return the target's records that the attacker holds, whether or not it takes part."""
        count = math.ceil(self.shadow_fraction * len(targets_rows))
        return self._targets_records(stream(seed, "shadow set").permutation(targets_rows)[:count])


def signal_prefix(pair: TargetPair, attack: Attack) -> str:
    return f"{attack.name}/{pair.target}/"


def _trained_aside(simulator: Simulator, round_: Round, client: int, seed: int) -> Tensor:
    """Return what a client that sent nothing would have sent."""
    local_seed = derive_seed(seed, "aside", round_.number)
    start, records = round_.received_by(client), simulator.clients[client]
    fit = ClientFit(client, start, records, local_seed, round_.number)
    return train_clients(simulator.network, simulator.training, [fit])[0]

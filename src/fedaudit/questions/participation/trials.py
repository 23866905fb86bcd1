"""The job of the participation game: train some federations, and let the attacks watch."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from torch import Tensor

from fedaudit.attacks.participation.attack import QueryAttack, RoundAttack
from fedaudit.attacks.participation.registry import ATTACKS
from fedaudit.attacks.participation.views import OutsiderView, ParticipantView, Probe
from fedaudit.data.partition import Partition
from fedaudit.federation.defense import Defense, Host, Query
from fedaudit.federation.records import Records
from fedaudit.federation.round import Round
from fedaudit.federation.simulator import Simulator, train_clients
from fedaudit.federation.training import ClientFit
from fedaudit.jobs.job import Effort, Job, Output
from fedaudit.questions.participation.assignment import ClientAssignment
from fedaudit.questions.participation.pairs import TargetPair
from fedaudit.questions.recipe import Recipe
from fedaudit.support.arrays import Ints
from fedaudit.support.seeding import derive_seed, stream

_TEST_RECORDS = 500
_WATCHING_SECONDS = 0.002


@dataclass(frozen=True, eq=False)
class ParticipationTrials(Job):
    """One side of some trials. The output has a row of signals for each, by `signal_name`.

    The two sides of a trial share its initial model, its records and its random numbers.
    """

    recipe: Recipe
    query_defenses: tuple[Defense, ...]
    partition: Partition
    pairs: tuple[TargetPair, ...]
    shadow_fraction: float
    seed: int
    mislabels_target: bool = False
    """Whether the target puts all its records in the rarest class, as a control."""
    absent: bool = False
    """Whether the target, of the only pair, stays away. Otherwise everybody takes part."""
    numbers: tuple[int, ...] = ()
    """Which trials these are. Those of the attacker's calibration count down from -1."""

    def run(self, inputs: Sequence[Output], device: str) -> Output:
        assignment = ClientAssignment(self.recipe.dataset, self.recipe.federation, self.partition)
        seeds = (derive_seed(self.seed, "participation", number) for number in self.numbers)
        played = [self._play(assignment, seed, device) for seed in seeds]
        return {name: np.array([signals[name] for signals in played]) for name in played[0]}

    def effort(self) -> Effort:
        sizes, rounds = self.recipe.client_sizes, self.recipe.federation.rounds
        test = min(len(self.recipe.dataset.test), _TEST_RECORDS)
        probed = sum(test + self.shadow_fraction * sizes[pair.target] for pair in self.pairs)
        trials = len(self.numbers)
        return Effort(
            self.recipe,
            federations=trials,
            queries=trials * probed * (rounds + 3),
            seconds=trials * rounds * len(self.pairs) * _WATCHING_SECONDS,
        )

    def _play(self, assignment: ClientAssignment, seed: int, device: str) -> dict[str, list[float]]:
        held = assignment.draw(stream(seed, "records"))
        # A real site has one set of records, so the attacker has one shadow set to calibrate on.
        shadow_seed = self.seed if assignment.real_sites else seed
        probes = {pair: self._probe(held[pair.target], shadow_seed) for pair in self.pairs}
        simulator = self.recipe.simulator(self._clients(assignment, held, seed), seed, device)
        signals: dict[str, list[float]] = defaultdict(list)
        for round_ in simulator:
            for pair, probe in probes.items():
                view = self._participant_view(simulator, round_, pair, probe)
                for attack in ATTACKS:
                    if isinstance(attack, RoundAttack):
                        signals[signal_name(pair, attack.name)] += attack.observe(view)
        for pair, probe in probes.items():
            answers = OutsiderView(probe.losses(self._served(simulator, pair.attacker)))
            for attack in ATTACKS:
                if isinstance(attack, QueryAttack):
                    signals[signal_name(pair, attack.name)] += attack.observe(answers)
        return signals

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

    def _probe(self, targets_rows: Ints, seed: int) -> Probe:
        dataset = self.recipe.dataset
        count = math.ceil(self.shadow_fraction * len(targets_rows))
        shadow = stream(seed, "shadow set").permutation(targets_rows)[:count]
        test = stream(self.seed, "participation test set").permutation(dataset.test)[:_TEST_RECORDS]
        return Probe(self._targets_records(shadow), Records.of(dataset, test))

    def _served(self, simulator: Simulator, node: int) -> Query:
        """The server's model, or else that of the attacker's node, as an outsider meets it."""
        topology, clients = simulator.topology, simulator.clients
        query: Query = partial(simulator.network.logits, simulator.models[topology.model_of[node]])
        own = Records.joined(clients) if topology.has_server else clients[node]
        host = Host(
            own, [clients[c] for c in topology.circle(node)], self.recipe.dataset.num_classes
        )
        for defense in self.query_defenses:
            query = defense.at_query(query, host)
        return query

    def _participant_view(
        self, simulator: Simulator, round_: Round, pair: TargetPair, probe: Probe
    ) -> ParticipantView:
        topology, network, federation = round_.topology, simulator.network, self.recipe.federation
        circle, before = topology.circle(pair.attacker), round_.received_by(pair.attacker)
        own, weight = round_.sent_by(pair.attacker), 0.0
        if own is None:
            own = _trained_aside(simulator, round_, pair.attacker, self.seed)
        else:
            # From the planned sizes: the real total would give the answer away.
            sizes = self.recipe.client_sizes
            total = federation.client_fraction * sum(sizes[client] for client in circle)
            weight = sizes[pair.attacker] / total
        is_neighbour = not topology.has_server and pair.target in circle
        return ParticipantView(
            number=round_.number,
            rounds=federation.rounds,
            before=before,
            after=round_.after[topology.model_of[pair.attacker]],
            own=own,
            own_weight=weight,
            neighbour=round_.sent_by(pair.target) if is_neighbour else None,
            parameters=network.layout.parameters,
            losses=lambda model: probe.losses(partial(network.logits, model)),
        )


def signal_name(pair: TargetPair, attack: str) -> str:
    return f"{attack}-{pair.target}"


def _trained_aside(simulator: Simulator, round_: Round, client: int, seed: int) -> Tensor:
    """What a client that sent nothing would have sent."""
    local_seed = derive_seed(seed, "aside", round_.number)
    task = ClientFit(client, round_.received_by(client), simulator.clients[client], local_seed)
    return train_clients(simulator.network, simulator.training, [task])[0]

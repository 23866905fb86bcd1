"""Pairs each target client with the participant that attacks it."""

from collections.abc import Sequence
from dataclasses import dataclass

from fedaudit.data.naming import fold
from fedaudit.data.partition import Partition
from fedaudit.federation.topology import Topology
from fedaudit.questions.participation.assignment import ClientAssignment
from fedaudit.questions.participation.settings import ParticipationSettings
from fedaudit.support.errors import Fault, InputError, collect_into, raise_faults, suggest


@dataclass(frozen=True)
class TargetPair:
    target: int
    attacker: int
    stand_in: bool

    @property
    def game(self) -> str:
        return "against a stand-in" if self.stand_in else "against its removal"


def target_pairs(
    settings: ParticipationSettings,
    partition: Partition,
    topology: Topology,
    assignment: ClientAssignment,
) -> list[TargetPair]:
    """Return a pair for each target, or raise `InputError` if the game cannot be played."""
    names = partition.names
    if len(names) < 2:
        raise InputError.at(
            "participation",
            "a federation of one client has nobody else to ask whether it took part",
            "Use two clients or more, or remove the table",
        )
    faults: list[Fault] = []
    targets, chosen = list(range(len(names))), None
    with collect_into(faults):
        if settings.target != "all":
            targets = [_client(settings.target, names, "participation.target")]
    with collect_into(faults):
        if settings.attacker is not None:
            chosen = _client(settings.attacker, names, "participation.attacker")
    raise_faults(faults)
    if targets == [chosen]:
        cause = "it is the target, which knows whether it took part"
        raise InputError.at("participation.attacker", cause, "Name another client, or remove it")

    def attacker(target: int) -> int:
        if chosen is not None and chosen != target:
            return chosen
        return min(
            (client for client in range(len(names)) if client != target),
            key=lambda c: (topology.distance(c, target), -len(partition.records[c])),
        )

    pairs = [
        TargetPair(
            target,
            attacker(target),
            settings.stand_in is not False and assignment.has_stand_in(target),
        )
        for target in targets
    ]
    if settings.stand_in:
        raise_faults(_no_stand_in(names[pair.target]) for pair in pairs if not pair.stand_in)
    return pairs


def _client(given: int | str, names: Sequence[str], place: str) -> int:
    if isinstance(given, int):
        if 0 <= given < len(names):
            return given
        remedy = f"Give an index from 0 to {len(names) - 1}"
        if str(given) in names:
            remedy += f', or write "{given}" in quotes for the site of that name'
        raise InputError.at(place, f"there is no client {given}", remedy)
    folded = [fold(name) for name in names]
    if fold(given) not in folded:
        raise InputError.at(place, f"there is no client '{given}'", suggest(given, names))
    return folded.index(fold(given))


def _no_stand_in(name: str) -> Fault:
    return Fault(
        "participation.stand_in",
        f"too few records are spare for a client as large as {name} and like the others",
        "Give the clients fewer, with federation.records_per_client or counts, or set it to false",
    )

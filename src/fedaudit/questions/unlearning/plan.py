"""Which requests are put to which federations, the judged ones and the attacker's own."""

from collections.abc import Iterator, Sequence

from fedaudit.attacks.unlearning.registry import ATTACKS
from fedaudit.attacks.unlearning.view import OutputLayer, UnlearningAttack
from fedaudit.data.partition import Partition
from fedaudit.federation.records import Records
from fedaudit.questions.unlearning.attacker_records import AttackerRecords
from fedaudit.questions.unlearning.calibration import Calibration
from fedaudit.questions.unlearning.outcomes import Attempt
from fedaudit.questions.unlearning.trials import UnlearningTrials
from fedaudit.sources.recipe import Recipe
from fedaudit.support.arrays import Ints
from fedaudit.support.errors import Fault, InputError, collect_into, raise_faults
from fedaudit.support.seeding import derive_seed, stream
from fedaudit.unlearning.requests import Requests
from fedaudit.unlearning.settings import UnlearningSettings

TRIALS_PER_FEDERATION = 5
FEWEST_FEDERATIONS = 10
"""With fewer clusters, an interval is wide and yet may miss how much federations differ."""


class TrialPlan:
    """The requests and their federations, which are the same whatever the defence and method."""

    def __init__(
        self,
        recipe: Recipe,
        partition: Partition,
        settings: UnlearningSettings,
        seed: int,
        repeats: int = 1,
        attacks: Sequence[UnlearningAttack] = ATTACKS,
    ) -> None:
        self._recipe, self._partition, self._settings = recipe, partition, settings
        self._seed = derive_seed(seed, "unlearning")
        protocol, dataset = recipe.protocol(), recipe.dataset
        self.attempts = [
            Attempt(attack, observer)
            for attack in attacks
            if (observer := attack.observer_in(protocol))
        ]
        clients, faults = partition.records, list[Fault]()
        with collect_into(faults):
            self.requests = self._requests(clients)
        with collect_into(faults):
            OutputLayer.of(recipe.network(0, "cpu"), Records.of(dataset, dataset.train))
        raise_faults(faults)
        self.records = AttackerRecords.of(dataset, partition, stream(self._seed, "attacker"))
        each = trials_per_federation(settings, repeats)
        self.judged = [
            self._trials(clients, self.requests, count, number, judged=True)
            for number, count in enumerate(blocks(settings.trials, each))
        ]
        self.simulated = self._simulated()
        self.calibration = Calibration(self.judged, self.simulated, self.requests.odds())

    def _simulated(self) -> list[UnlearningTrials]:
        """Return the attacker's own trials, or none if it lacks the classes of a request."""
        settings, jobs = self._settings, []
        each = max(TRIALS_PER_FEDERATION, settings.trials_per_federation or 0)
        for number, count in enumerate(blocks(settings.calibration_trials, each)):
            rng = stream(self._seed, "simulated clients", number)
            clients = self.records.like(self._partition.records, rng)
            if not all(map(len, clients)):
                return []
            try:
                requests = self._requests(clients)
            except InputError:
                return []
            jobs.append(self._trials(clients, requests, count, number, judged=False))
        return jobs

    def _requests(self, clients: Sequence[Ints]) -> Requests:
        dataset = self._recipe.dataset
        records = [Records.of(dataset, own) for own in clients]
        return Requests(self._settings, records, dataset.class_names, self._partition.names)

    def _trials(
        self, clients: Sequence[Ints], requests: Requests, count: int, number: int, *, judged: bool
    ) -> UnlearningTrials:
        seed = derive_seed(self._seed, "judged" if judged else "simulated", number)
        rng = stream(seed, "requests")
        return UnlearningTrials(
            self._recipe,
            clients,
            [requests.draw(rng) for _ in range(count)],
            self._settings.method_settings(),
            tuple(attempt.attack for attempt in self.attempts),
            self.records.probe,
            self.records.strangers if judged else self.records.probe,
            seed,
            judged,
        )


def trials_per_federation(settings: UnlearningSettings, repeats: int) -> int:
    usual = min(TRIALS_PER_FEDERATION, settings.trials // FEWEST_FEDERATIONS)
    return max(1, min(settings.trials_per_federation or usual, settings.trials // repeats))


def blocks(total: int, size: int) -> Iterator[int]:
    return (min(size, total - start) for start in range(0, total, size))

"""Which requests are put to which federations, the judged ones and the attacker's own."""

from collections.abc import Iterator, Sequence

from fedaudit.attacks.unlearning.view import OutputLayer
from fedaudit.federation.records import Records
from fedaudit.questions.arm import Arm
from fedaudit.questions.unlearning.attacker_records import AttackerRecords
from fedaudit.questions.unlearning.calibration import Calibration
from fedaudit.questions.unlearning.trials import UnlearningTrials
from fedaudit.support.arrays import Ints
from fedaudit.support.errors import Fault, InputError, collect_into, raise_faults
from fedaudit.support.seeding import derive_seed, stream
from fedaudit.unlearning.requests import Requests
from fedaudit.unlearning.settings import UnlearningSettings

TRIALS_PER_FEDERATION = 5
FEWEST_FEDERATIONS = 10
"""With fewer clusters, an interval is wide and yet may miss how much federations differ."""


class Plan:
    """Every arm, whatever its defence and method, gets the same requests."""

    def __init__(self, arm: Arm, settings: UnlearningSettings) -> None:
        self._arm, self._settings = arm, settings
        self._seed = derive_seed(arm.spec.seed, "unlearning")
        clients, faults = arm.partition.records, list[Fault]()
        with collect_into(faults):
            self.requests = self._requests(clients)
        with collect_into(faults):
            OutputLayer.of(arm.recipe.network(0, "cpu"), Records.of(arm.dataset, arm.dataset.train))
        raise_faults(faults)
        self.records = AttackerRecords.of(
            arm.dataset, arm.partition, stream(self._seed, "attacker")
        )
        usual = min(TRIALS_PER_FEDERATION, settings.trials // FEWEST_FEDERATIONS)
        each = max(
            1, min(settings.trials_per_federation or usual, settings.trials // arm.spec.repeats)
        )
        self.judged = [
            self._trials(clients, self.requests, count, number, judged=True)
            for number, count in enumerate(_blocks(settings.trials, each))
        ]
        self.simulated = self._simulated()
        self.calibration = Calibration(self.judged, self.simulated, self.requests.odds())

    def _simulated(self) -> list[UnlearningTrials]:
        """Empty if the attacker lacks records of the classes that a request needs."""
        settings, jobs = self._settings, []
        each = max(TRIALS_PER_FEDERATION, settings.trials_per_federation or 0)
        for number, count in enumerate(_blocks(settings.calibration_trials, each)):
            rng = stream(self._seed, "simulated clients", number)
            clients = self.records.like(self._arm.partition.records, rng)
            if not all(map(len, clients)):
                return []
            try:
                requests = self._requests(clients)
            except InputError:
                return []
            jobs.append(self._trials(clients, requests, count, number, judged=False))
        return jobs

    def _requests(self, clients: Sequence[Ints]) -> Requests:
        dataset = self._arm.dataset
        records = [Records.of(dataset, own) for own in clients]
        return Requests(self._settings, records, dataset.class_names, self._arm.partition.names)

    def _trials(
        self, clients: Sequence[Ints], requests: Requests, count: int, number: int, *, judged: bool
    ) -> UnlearningTrials:
        seed = derive_seed(self._seed, "judged" if judged else "simulated", number)
        rng = stream(seed, "requests")
        return UnlearningTrials(
            self._arm.recipe,
            clients,
            [requests.draw(rng) for _ in range(count)],
            self._settings.method_settings(),
            self.records.probe,
            self.records.strangers if judged else self.records.probe,
            seed,
            judged,
        )


def _blocks(total: int, size: int) -> Iterator[int]:
    return (min(size, total - start) for start in range(0, total, size))

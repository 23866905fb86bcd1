"""One federation in fedaudit's simulator, on one thread, as a worker runs it."""

import sys
import time

from benchmarks.speed.workloads import BATCH_SIZE, LEARNING_RATE, SEED, Trial
from fedaudit.federation.defense import Setup
from fedaudit.federation.network import Network
from fedaudit.federation.settings import FederationSettings
from fedaudit.federation.simulator import Simulator


def main(trial: Trial) -> None:
    settings = FederationSettings(
        clients=trial.clients,
        rounds=trial.rounds,
        local_epochs=trial.workload.local_epochs,
        batch_size=BATCH_SIZE,
        optimizer="sgd",
        learning_rate=LEARNING_RATE,
    )
    network = Network(trial.workload.factory, SEED)
    setup = Setup(settings, network.factory, tuple(map(len, trial.shares)))
    simulator = Simulator(network, setup, trial.shares, SEED)
    round_ends = [time.time() for _ in simulator]
    trial.report(network, simulator.models[0], round_ends)


if __name__ == "__main__":
    main(Trial.from_json(sys.argv[1]))

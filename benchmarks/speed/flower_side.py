"""One federation in Flower's simulator, with one Ray actor for each core."""

import logging
import sys
import time

from flwr.app import ArrayRecord, ConfigRecord, Context, MetricRecord, RecordDict
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation

from benchmarks.speed import flower_client
from benchmarks.speed.workloads import SEED, Trial
from fedaudit.federation.network import Network


def main(trial: Trial) -> None:
    network = Network(trial.workload.factory, SEED)
    server = ServerApp()
    round_ends: list[float] = []
    results: list[ArrayRecord] = []

    def end_round(replies: list[RecordDict], _: str) -> MetricRecord:
        if len(replies) == trial.clients:
            round_ends.append(time.time())
        return MetricRecord()

    @server.main()
    def serve(grid: Grid, _: Context) -> None:
        strategy = FedAvg(
            fraction_evaluate=0.0,
            min_train_nodes=trial.clients,
            min_available_nodes=trial.clients,
            train_metrics_aggr_fn=end_round,
        )
        initial = ArrayRecord(network.layout.unpack(network.initial))
        config = ConfigRecord({"trial": trial.to_json()})
        results.append(strategy.start(grid, initial, trial.rounds, train_config=config).arrays)

    logging.getLogger("flwr").setLevel(logging.ERROR)
    run_simulation(
        server,
        flower_client.app,
        trial.clients,
        backend_config={
            "client_resources": {"num_cpus": 1, "num_gpus": 0},
            "init_args": {"address": "local", "num_cpus": trial.cores, "log_to_driver": False},
        },
    )
    if len(round_ends) != trial.rounds:
        raise RuntimeError("Some of Flower's clients did not answer")
    trial.report(network, network.layout.pack(results[0].to_torch_state_dict()), round_ends)


if __name__ == "__main__":
    main(Trial.from_json(sys.argv[1]))

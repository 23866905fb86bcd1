"""The server. fedaudit adds one line for the recording, and one for a defence."""

import torch
from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from safetensors.torch import save_file

from fedaudit.flower import CentralDP, MetricPrivacy, Recorder
from hospitals.task import build

app = ServerApp()


class RepeatableFedAvg(FedAvg):
    """Sums the replies in one order, however they arrive, so that two runs agree in every bit."""

    def aggregate_train(self, server_round, replies):
        def digest(reply):
            return reply.content["arrays"].object_id if reply.has_content() else ""

        return super().aggregate_train(server_round, sorted(replies, key=digest))


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    sites, noise = config["sites"], config["noise-multiplier"]
    sampling = {"min_train_nodes": sites, "min_available_nodes": sites, "fraction_evaluate": 0.0}
    if config["defense"] == "central-dp":
        strategy = CentralDP(FedAvg(**sampling), clients=sites, noise_multiplier=noise, budget=50)
    elif config["defense"] == "metric-privacy":
        strategy = MetricPrivacy(FedAvg(**sampling), noise_multiplier=noise)
    else:
        strategy = RepeatableFedAvg(**sampling)
    if config["recording"]:
        strategy = Recorder(strategy, config["recording"])

    torch.manual_seed(0)
    result = strategy.start(grid, ArrayRecord(build().state_dict()), num_rounds=config["rounds"])
    if config["weights"]:
        save_file(result.arrays.to_torch_state_dict(), config["weights"])

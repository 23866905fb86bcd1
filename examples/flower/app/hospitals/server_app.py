"""The server, which sees only the sum of the updates. It takes the first model from fedaudit."""

import numpy as np
from flwr.app import Context
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import Grid, ServerApp

import fedaudit  # fedaudit

SITES = 3
app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    model = fedaudit.prepare_model(config["spec"])  # fedaudit
    start = ndarrays_to_parameters([array.numpy() for array in model.state_dict().values()])
    everybody = {"min_fit_clients": SITES, "min_available_clients": SITES}
    # An evaluation would send each site's loss, which no noise covers.
    strategy = FedAvg(initial_parameters=start, fraction_evaluate=0.0, **everybody)
    run = LegacyContext(context, ServerConfig(config["num-server-rounds"]), strategy)
    # 1.0 means all sites, so no smaller sum can be opened. No site's weight may pass max_weight.
    masking = SecAggPlusWorkflow(num_shares=1.0, reconstruction_threshold=1.0, max_weight=5000)
    DefaultWorkflow(masking)(grid, run)
    np.savez(config["weights"], *run.state.array_records["parameters"].to_numpy_ndarrays())

"""The example's task as an app of Flower's legacy interface. The deployment's test runs it."""

from pathlib import Path

import torch
from flwr.client import ClientApp, NumPyClient
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerApp, ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg
from hospitals import task
from safetensors.numpy import save_file

from fedaudit.flower import Recorder, SiteRecorder, site_name_mod

ROUNDS = 2


def arrays_of(model):
    return [array.numpy() for array in model.state_dict().values()]


class Site(NumPyClient):
    def __init__(self, records):
        self.dataset, _ = task.load_data(records)

    def fit(self, parameters, config):
        model = task.build()
        arrays = map(torch.tensor, parameters)
        model.load_state_dict(dict(zip(model.state_dict(), arrays, strict=True)))
        torch.manual_seed(config["round"])
        task.train(model, self.dataset)
        return arrays_of(model), len(self.dataset), {}

    def evaluate(self, parameters, config):
        return 0.0, 1, {}


def record_if_asked(message, context, call_next):
    if not context.run_config["recording"]:
        return call_next(message, context)
    folder = Path(context.node_config["records"]).with_name("own-recording")
    return SiteRecorder(folder, sites=3, rounds=ROUNDS)(message, context, call_next)


class RepeatableFedAvg(FedAvg):
    """Sums the results in one order, and has only the last model evaluated."""

    def aggregate_fit(self, server_round, results, failures):
        ordered = sorted(results, key=lambda result: result[1].parameters.tensors)
        return super().aggregate_fit(server_round, ordered, failures)

    def configure_evaluate(self, server_round, parameters, client_manager):
        if server_round < ROUNDS:
            return []
        return super().configure_evaluate(server_round, parameters, client_manager)


def components(context):
    config = context.run_config

    def save(server_round, arrays, _):
        if server_round == ROUNDS:
            save_file({str(at): array for at, array in enumerate(arrays)}, config["weights"])

    torch.manual_seed(0)
    strategy = RepeatableFedAvg(
        fraction_evaluate=1.0 if config["recording"] else 0.0,
        min_fit_clients=3,
        min_available_clients=3,
        initial_parameters=ndarrays_to_parameters(arrays_of(task.build())),
        on_fit_config_fn=lambda number: {"round": number},
        evaluate_fn=save,
    )
    if config["recording"]:
        strategy = Recorder(strategy, config["recording"])
    return ServerAppComponents(strategy=strategy, config=ServerConfig(ROUNDS))


server = ServerApp(server_fn=components)
client = ClientApp(
    lambda context: Site(context.node_config["records"]).to_client(),
    [site_name_mod, record_if_asked],
)

"""Flower's real strategies and client apps, over a grid that stays in this process."""

import copy
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
from flwr.app import Array, ArrayRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import LegacyContext, Server, ServerConfig, SimpleClientManager
from flwr.server import strategy as legacy_strategies
from flwr.server.compat.grid_client_proxy import GridClientProxy

from fedaudit.federation.layout import Layout
from fedaudit.federation.recording.reader import Recording
from fedaudit.flower import site_name_mod

NAMES = ("north", "south", "west")


def record(arrays) -> ArrayRecord:
    return ArrayRecord({name: Array(np.asarray(array)) for name, array in arrays.items()})


def plain(arrays: ArrayRecord) -> dict[str, np.ndarray]:
    return {name: array.numpy() for name, array in arrays.items()}


def initial(size: int = 6) -> ArrayRecord:
    return record({"weight": np.zeros((size, 2), np.float32), "bias": np.ones(2, np.float32)})


def wander(node: int, number: int, arrays):
    rng = np.random.default_rng([node, number])
    return {name: a + rng.normal(size=a.shape).astype(np.float32) for name, a in arrays.items()}


class LocalGrid:
    """Node n trains by `train(n, round, arrays)` on `counts[n]` records. None is no answer."""

    def __init__(self, train=wander, names=NAMES, counts=(10, 20, 70, 5), mods=(site_name_mod,)):
        self.names = dict(enumerate(names))
        self.sent, self.states = {}, defaultdict(RecordDict)
        self.app = ClientApp(mods=list(mods))

        @self.app.query()
        def _(message, context):
            return Message(RecordDict(), reply_to=message)

        @self.app.evaluate()
        def _(message, context):
            return Message(RecordDict({"m": MetricRecord({"num-examples": 1})}), reply_to=message)

        @self.app.train()
        def _(message, context):
            node, number = context.node_id, message.content["config"]["server-round"]
            arrays = self.sent[number, node] = train(node, number, plain(message.content["arrays"]))
            if arrays is None:
                raise TimeoutError
            metrics = MetricRecord({"num-examples": counts[node], "loss": 1.0})
            content = RecordDict({"arrays": record(arrays), "metrics": metrics})
            return Message(content, reply_to=message)

    def get_node_ids(self):
        return list(self.names)

    def send_and_receive(self, messages, timeout=None):
        replies = []
        for message in sorted(messages, key=lambda message: message.metadata.dst_node_id):
            node = message.metadata.dst_node_id
            context = Context(1, node, {"site": self.names[node]}, self.states[node], {})
            try:
                replies.append(self.app(copy.deepcopy(message), context))
            except TimeoutError:
                continue
            except RuntimeError as error:
                replies.append(Message(Error(1, str(error)), reply_to=message))
        return replies


def read(path):
    """The recording, its layout and its rounds."""
    recording = Recording.open(path)
    layout = Layout.of_arrays(recording.folder.read_model(recording.initial.model))
    return recording, layout, list(recording.rounds(layout.pack))


class Trainee(NumPyClient):
    """A legacy client, which trains by `train(node, round, arrays)` as `LocalGrid`'s nodes do."""

    def __init__(self, grid, node):
        self.grid, self.node = grid, node

    def fit(self, parameters, config):
        received = {str(place): array for place, array in enumerate(parameters)}
        sent = self.grid.train(self.node, config["round"], received)
        self.grid.sent[config["round"], self.node] = sent
        return list(sent.values()), self.grid.counts[self.node], {"loss": 1.0}

    def evaluate(self, parameters, config):
        return 1.0, 1, {}


class LegacyGrid(LocalGrid):
    """The same with `NumPyClient`s, which keep their state between messages."""

    run = SimpleNamespace(run_id=1)

    def __init__(self, train=wander, names=NAMES, counts=(10, 20, 70), mods=(site_name_mod,)):
        self.train, self.counts, self.sent = train, counts, {}
        self.names, self.states = dict(enumerate(names)), defaultdict(RecordDict)
        self.app = ClientApp(lambda context: Trainee(self, context.node_id).to_client(), list(mods))

    def serve(self, strategy, rounds=3, workflow=None):
        """Run Flower's legacy server, or a workflow. Returns the last model and the history."""
        config = ServerConfig(num_rounds=rounds)
        if workflow is None:
            server = Server(client_manager=SimpleClientManager(), strategy=strategy)
            server.set_max_workers(1)
            for node in self.names:
                server.client_manager().register(GridClientProxy(node, self, 1))
            history, _ = server.fit(rounds, timeout=None)
            return parameters_to_ndarrays(server.parameters), history
        context = LegacyContext(Context(1, 0, {}, RecordDict(), {}), config, strategy)
        workflow(self, context)
        return context.state.array_records["parameters"].to_numpy_ndarrays(), context.history


def legacy(kind=legacy_strategies.FedAvg, start=None, **options):
    """A legacy strategy that tells its clients the round."""
    parameters = ndarrays_to_parameters(list(plain(start or initial()).values()))
    return kind(initial_parameters=parameters, on_fit_config_fn=lambda n: {"round": n}, **options)

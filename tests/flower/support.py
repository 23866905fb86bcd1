"""Flower's real strategies and client apps, over a grid that stays in this process."""

import numpy as np
from flwr.app import Array, ArrayRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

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
        self.sent = {}
        self.app = ClientApp(mods=list(mods))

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
            context = Context(1, node, {"site": self.names[node]}, RecordDict(), {})
            try:
                replies.append(self.app(message, context))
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

"""A site's training. All that fedaudit adds is the mod."""

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from fedaudit.flower import site_name_mod
from hospitals import task

app = ClientApp(mods=[site_name_mod])


@app.train()
def train(message: Message, context: Context) -> Message:
    dataset, _ = task.load_data(context.node_config["records"])
    model = task.build()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    torch.manual_seed(message.content["config"]["server-round"])
    task.train(model, dataset)
    metrics = MetricRecord({"num-examples": len(dataset)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)

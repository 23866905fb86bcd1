"""A site's training. All that fedaudit adds is the mod."""

import numpy as np
import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from torch.nn.functional import cross_entropy

from fedaudit.flower import site_name_mod
from hospitals.model import build

EPOCHS, BATCH_SIZE, LEARNING_RATE = 30, 32, 0.003

app = ClientApp(mods=[site_name_mod])


@app.train()
def train(message: Message, context: Context) -> Message:
    with np.load(str(context.node_config["records"])) as records:
        images, labels = torch.tensor(records["x_train"]), torch.tensor(records["y_train"])
    model = build()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE)
    order = torch.Generator().manual_seed(message.content["config"]["server-round"])
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(labels), generator=order).split(BATCH_SIZE):
            optimizer.zero_grad()
            cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
    metrics = MetricRecord({"num-examples": len(labels)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)

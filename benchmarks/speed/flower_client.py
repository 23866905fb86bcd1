"""Flower's client, with every cost taken out that a careful user would take out.

Each Ray actor builds its model and optimiser once and keeps its clients' records as tensors. There
is no DataLoader, no evaluation and no logging. It takes the batches that fedaudit takes.
"""

from functools import cache

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from torch import Tensor, nn

from benchmarks.speed.workloads import BATCH_SIZE, LEARNING_RATE, SEED, Trial
from fedaudit.federation.training import ClientFit
from fedaudit.support.seeding import derive_seed

app = ClientApp()
_trial = cache(Trial.from_json)


@cache
def _model(trial: Trial) -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.set_num_threads(1)
    model = trial.workload.factory.build(SEED)
    if trial.channels_last:
        model.to(memory_format=torch.channels_last)
    return model, torch.optim.SGD(model.parameters(), LEARNING_RATE)


@cache
def _tensors(trial: Trial, client: int) -> tuple[Tensor, Tensor]:
    return trial.shares[client].tensors(slice(None), torch.device("cpu"))


@app.train()
def train(message: Message, context: Context) -> Message:
    config = message.content["config"]
    trial, client = _trial(config["trial"]), int(context.node_config["partition-id"])
    model, optimizer = _model(trial)
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    inputs, labels = _tensors(trial, client)
    seed = derive_seed(SEED, "local", config["server-round"], client)
    task = ClientFit(client, torch.empty(0), trial.shares[client], seed)
    for order in torch.from_numpy(task.epoch_orders(trial.workload.local_epochs)):
        for batch in order.split(BATCH_SIZE):
            optimizer.zero_grad()
            logits = model(inputs.index_select(0, batch))
            nn.functional.cross_entropy(logits, labels[batch]).backward()
            optimizer.step()
    content = {
        "arrays": ArrayRecord(model.state_dict()),
        "metrics": MetricRecord({"num-examples": len(labels)}),
    }
    return Message(RecordDict(content), reply_to=message)

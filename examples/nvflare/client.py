"""A site's script for NVFlare's Client API. It knows nothing of fedaudit."""

import sys
from pathlib import Path

import nvflare.client as flare
import torch
from task import Net, load_data, train

flare.init()
dataset, _ = load_data(Path(sys.argv[1]) / flare.get_site_name() / "records.npz")
model = Net()
while flare.is_running():
    received = flare.receive()
    if received is None:
        break
    model.load_state_dict(received.params)
    torch.manual_seed(received.current_round)
    steps = train(model, dataset)
    flare.send(flare.FLModel(params=model.state_dict(), meta={"NUM_STEPS_CURRENT_ROUND": steps}))

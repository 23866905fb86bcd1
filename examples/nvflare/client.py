"""A hospital's script for NVFlare's Client API. The lines that fedaudit adds are marked."""

import sys
from pathlib import Path

import nvflare.client as flare

import fedaudit  # fedaudit

flare.init()
spec = Path(sys.argv[1], flare.get_site_name(), "site.toml")
site = fedaudit.prepare(spec)  # fedaudit
trainer = fedaudit.PrivateTrainer(spec, budget=8.0)  # fedaudit
while flare.is_running() and (received := flare.receive()):
    site.model.load_state_dict(received.params)
    weight = trainer.train(site.model, site.train_set, groups=site.groups)  # fedaudit
    meta = {"NUM_STEPS_CURRENT_ROUND": weight}
    flare.send(flare.FLModel(params=site.model.state_dict(), meta=meta))

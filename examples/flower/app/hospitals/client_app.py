"""A hospital's client. Its SuperNode runs in the folder that holds site.toml and its records.

SecAgg+ needs Flower's legacy `NumPyClient`. The lines that fedaudit adds are marked.
"""

from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp

import fedaudit  # fedaudit
from fedaudit.flower import SiteRecorder  # fedaudit


class Hospital(NumPyClient):
    def fit(self, parameters, config):
        site = fedaudit.prepare("site.toml")  # fedaudit
        arrays = site.model.state_dict().values()
        for array, values in zip(arrays, parameters, strict=True):
            array.copy_(array.new_tensor(values))
        trainer = fedaudit.PrivateTrainer("site.toml", budget=8.0)  # fedaudit
        weight = trainer.train(site.model, site.train_set, groups=site.groups)  # fedaudit
        return [array.numpy() for array in arrays], weight, {}


recorder = SiteRecorder("recordings", sites=3)  # fedaudit
app = ClientApp(lambda context: Hospital().to_client(), mods=[secaggplus_mod, recorder])

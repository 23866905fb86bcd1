"""One module that stands in for every model of a federation, by taking on its weights."""

import numpy as np
import torch
from torch import Tensor, nn

from fedaudit.data.dataset import as_inputs
from fedaudit.federation.layout import Layout
from fedaudit.federation.records import Records, chunks
from fedaudit.models.factory import ModelFactory
from fedaudit.models.settings import BUILT_IN
from fedaudit.support.arrays import Array, Floats


class Network:
    def __init__(self, factory: ModelFactory, seed: int, device: str = "cpu") -> None:
        self.factory = factory
        self.device = torch.device(device)
        self._module = factory.build(seed).to(self.device)
        self.layout = Layout.of_module(self._module)
        self.initial = self.read()

    def load(self, weights: Tensor) -> nn.Module:
        """The module with these weights, in eval mode. The next `load` overwrites it."""
        arrays = self._arrays()
        with torch.no_grad():
            for name, view in self.layout.views(weights).items():
                arrays[name].copy_(view)
        return self._module.eval()

    def read(self) -> Tensor:
        """The module's weights as they are now."""
        return self.layout.pack(self._arrays())

    def logits(self, weights: Tensor, records: Records | Array) -> Floats:
        """Logits in float64 for records, or for features as stored.

        Dropout is off and running statistics stay as they are, so a query leaves no trace.
        """
        module = self.load(weights)
        read = records.features if isinstance(records, Records) else records.__getitem__
        logits = np.empty((len(records), self.factory.num_classes))
        with torch.no_grad():
            for chunk in chunks(len(records), self.factory.input_shape):
                inputs = torch.from_numpy(as_inputs(read(chunk))).to(self.device)
                logits[chunk] = module(self._arranged(inputs)).float().cpu().numpy()
        return logits

    def _arranged(self, inputs: Tensor) -> Tensor:
        """Channels last is some three times as fast, but breaks `view` in a user's model."""
        if inputs.ndim == 4 and self.factory.settings.kind in BUILT_IN:
            return inputs.to(memory_format=torch.channels_last)
        return inputs

    def _arrays(self) -> dict[str, Tensor]:
        # Looked up each time, since a layer may rebind a buffer instead of changing it in place.
        return dict(self._module.named_parameters()) | dict(self._module.named_buffers())

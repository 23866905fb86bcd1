"""One module that stands in for every model of a federation, by taking on its weights."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor, nn

from fedaudit.federation.layout import Layout
from fedaudit.federation.records import Positions, Records, chunks
from fedaudit.models.factory import ModelFactory
from fedaudit.models.settings import BUILT_IN
from fedaudit.support.arrays import Array, Floats
from fedaudit.tasks.task import Inputs, Measure, Task

_OUTPUTS_AT_ONCE = 2**15


class Network:
    def __init__(self, factory: ModelFactory, seed: int, device: str = "cpu") -> None:
        self.factory, self.task = factory, factory.task
        self.device = torch.device(device)
        self._module = factory.build(seed).to(self.device)
        self.layout = Layout.of_module(self._module)
        self.array_names = frozenset(self._arrays())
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

    def batch(self, records: Records, positions: Positions) -> tuple[Inputs, Tensor]:
        """The inputs and the targets of some records, on the network's device."""
        inputs = self.factory.taken(self.task.inputs(records.features(positions), self.device))
        return inputs, self.task.targets(records.targets(positions), self.device)

    def forward(self, inputs: Inputs) -> Tensor:
        """The loaded module's outputs, in the form that the task reads."""
        return self.factory.forward(self._module, inputs)

    def chunks(self, count: int) -> list[slice]:
        """Slices of that many records, each small enough for one forward pass."""
        return chunks(count, self.factory.input_shape, math.prod(self.factory.output_shape))

    def logits(self, weights: Tensor, records: Records | Array) -> Floats:
        """All the outputs in float64, for records or for features as stored.

        Dropout is off and running statistics stay as they are, so a query leaves no trace.
        """
        logits = np.empty((len(records), *self.factory.output_shape))
        for chunk, outputs in self._outputs(weights, records):
            logits[chunk] = outputs.cpu().numpy()
        return logits

    def measure(self, measure: Measure, weights: Tensor, records: Records) -> Floats:
        """(records, columns) in float64. Unlike `logits`, it keeps no outputs beyond a batch."""
        return _measured(self.task, measure, self._outputs(weights, records), records)

    def _outputs(self, weights: Tensor, records: Records | Array) -> Iterator[tuple[slice, Tensor]]:
        self.load(weights)
        read = records.features if isinstance(records, Records) else records.__getitem__
        # Channels last is some three times as fast, but breaks `view` in a user's model.
        channels_last = self.factory.settings.kind in BUILT_IN
        for chunk in self.chunks(len(records)):
            inputs = self.task.inputs(read(chunk), self.device)
            if channels_last and isinstance(inputs, Tensor) and inputs.ndim == 4:
                inputs = inputs.to(memory_format=torch.channels_last)
            with torch.no_grad():
                outputs = self.forward(inputs)
            yield chunk, outputs

    def _arrays(self) -> dict[str, Tensor]:
        # Looked up each time, since a layer may rebind a buffer instead of changing it in place.
        return dict(self._module.named_parameters()) | dict(self._module.named_buffers())


def measure_answers(
    model: ModelFactory, measure: Measure, query: Callable[[Array], Floats], records: Records
) -> Floats:
    """As `Network.measure`, on what a served model answers."""
    # A defence may answer probabilities so near 1 that float32 would round them.
    kind = torch.float64 if model.task.has_classes else torch.float32
    answers = (
        (part, torch.tensor(query(records.features(part)), dtype=kind))
        for part in records.blocks(math.prod(model.output_shape))
    )
    return _measured(model.task, measure, answers, records)


def _gathered(batches: Iterator[tuple[slice, Tensor]]) -> Iterator[tuple[slice, Tensor]]:
    """Batches of few outputs joined, since measuring each alone costs as much as running it."""
    start, waiting = 0, []
    for chunk, outputs in batches:
        waiting.append(outputs)
        if (chunk.stop - start) * outputs[0].numel() >= _OUTPUTS_AT_ONCE:
            yield slice(start, chunk.stop), torch.cat(waiting) if len(waiting) > 1 else outputs
            start, waiting = chunk.stop, []
    if waiting:
        yield slice(start, None), torch.cat(waiting)


def _measured(
    task: Task, measure: Measure, batches: Iterator[tuple[slice, Tensor]], records: Records
) -> Floats:
    rows = [
        measure(outputs, task.targets(records.targets(chunk), outputs.device))
        for chunk, outputs in _gathered(batches)
    ]
    if not rows:
        return np.empty((0, 1))
    return torch.cat(rows).reshape(len(records), -1).numpy(force=True).astype(np.float64)

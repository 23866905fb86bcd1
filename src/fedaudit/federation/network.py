"""One module that stands in for every model of a federation, by taking on its weights."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from fedaudit.federation.frozen import FrozenCache, FrozenOutputs, Split, split
from fedaudit.federation.layout import Layout
from fedaudit.federation.records import Positions, Records, chunks
from fedaudit.models.factory import ModelFactory
from fedaudit.support.arrays import Array, Floats
from fedaudit.tasks.task import Inputs, Measure, Task

_OUTPUTS_AT_ONCE = 2**15
_TRIAL_RECORDS = 3


class Network:
    """A model's module on one device. All weights are flat vectors, as `layout` arranges them.

    Args:
        factory: Builds the module.
        seed: Decides the starting weights.
        device: Where the module runs.
    """

    def __init__(self, factory: ModelFactory, seed: int, device: str = "cpu") -> None:
        self.factory, self.task = factory, factory.task
        self.device = torch.device(device)
        self._module, self._seed = factory.build(seed).to(self.device), seed
        self.layout = Layout.of_module(self._module)
        self.array_names = frozenset(self._arrays())
        self.initial = self.read()

    def load(self, weights: Tensor) -> nn.Module:
        """Return the module with these weights, in eval mode. The next `load` overwrites it."""
        with torch.no_grad():
            for slot, (layer, name) in zip(self.layout.slots, self._owners, strict=True):
                getattr(layer, name).copy_(weights[slot.span].view(slot.shape))
        return self._module.eval()

    @cached_property
    def _owners(self) -> list[tuple[nn.Module, str]]:
        paths = (slot.name.rpartition(".") for slot in self.layout.slots)
        return [(self._module.get_submodule(path), name) for path, _, name in paths]

    def read(self) -> Tensor:
        """Return the module's weights as they are now."""
        return self.layout.pack(self._arrays())

    def batch(self, records: Records, positions: Positions) -> tuple[Inputs, Tensor]:
        """Return the inputs and the targets of some records, on the network's device."""
        inputs = self.factory.taken(self.task.inputs(records.features(positions), self.device))
        return inputs, self.task.targets(records.targets(positions), self.device)

    def prepared(self, records: Records, positions: Positions) -> Inputs | FrozenOutputs:
        """Return a batch for `forward`: the frozen layers' kept outputs, or else the inputs."""
        kept = self._frozen and self._frozen[1].outputs(records.take(positions))
        return kept or self.arranged(self.task.inputs(records.features(positions), self.device))

    def arranged(self, inputs: Inputs) -> Inputs:
        """Put images' channels last in memory, where convolutions are up to three times as fast."""
        if self.factory.takes_channels_last and isinstance(inputs, Tensor):
            return inputs.to(memory_format=torch.channels_last)
        return inputs

    def forward(self, inputs: Inputs | FrozenOutputs) -> Tensor:
        """Return the loaded module's outputs, in the form that the task reads."""
        if not isinstance(inputs, FrozenOutputs):
            return self.factory.forward(self._module, inputs)
        assert self._frozen
        returned = self._frozen[0].rest[self._module.training](*inputs.values)
        return self.factory.outputs_in(returned, len(inputs.values[0]))

    @cached_property
    def _frozen(self) -> tuple[Split, FrozenCache] | None:
        """The module in a frozen part and the rest, if a trial shows that they equal the whole."""
        factory, module, mode = self.factory, self._module, self._module.training
        can_trace = factory.settings.kind != "hf" and not factory.takes_tuple
        parts = split(module, self.layout) if can_trace else None
        if parts is None:
            module.train(mode)
            return None

        def front(inputs: Inputs) -> FrozenOutputs:
            taken = factory.taken(self.arranged(inputs))
            given = taken if isinstance(taken, tuple) else (taken,)
            for hook in module._forward_pre_hooks.values():
                given = hook(module, given) or given
            with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
                return FrozenOutputs(parts.front(*given))

        inputs = factory.example(_TRIAL_RECORDS)[0]
        inputs = (
            inputs.to(self.device)
            if isinstance(inputs, Tensor)
            else tuple(x.to(self.device) for x in inputs)
        )
        try:
            with torch.no_grad():
                whole, example = factory.forward(module.eval(), inputs), front(inputs)
                again = factory.outputs_in(parts.rest[False](*example.values), _TRIAL_RECORDS)
            is_by_record = all(len(values) == _TRIAL_RECORDS for values in example.values)
            is_same = is_by_record and torch.allclose(whole, again, rtol=1e-3, atol=1e-4)
        except Exception:  # Something other than a batch of tensors crosses the cut.
            is_same = False
        module.train(mode)
        if not is_same:
            return None
        is_seeded = not (self.array_names - self.layout.by_name.keys()) <= factory.start.keys()
        key = factory.fingerprint, self._seed if is_seeded else None, self.device

        def run(records: Records) -> FrozenOutputs:
            return front(self.task.inputs(records.features(), self.device))

        return parts, FrozenCache(key, run, example)

    def chunks(self, count: int) -> list[slice]:
        """Split that many records into slices, each small enough for one forward pass."""
        return chunks(count, self.factory.input_shape, math.prod(self.factory.output_shape))

    def logits(self, weights: Tensor, records: Records | Array) -> Floats:
        """Return all the outputs in float64, for records or for features as stored.

        Dropout is off and running statistics stay as they are, so a query leaves no trace.
        """
        logits = np.empty((len(records), *self.factory.output_shape))
        for chunk, outputs in self._outputs(weights, records):
            logits[chunk] = outputs.cpu().numpy()
        return logits

    def measure(self, measure: Measure, weights: Tensor, records: Records) -> Floats:
        """Return a row of float64 for each record, keeping no outputs beyond a batch."""
        return _measured(self.task, measure, self._outputs(weights, records), records)

    def _outputs(self, weights: Tensor, records: Records | Array) -> Iterator[tuple[slice, Tensor]]:
        self.load(weights)
        for chunk in self.chunks(len(records)):
            if isinstance(records, Records):
                inputs = self.prepared(records, chunk)
            else:
                inputs = self.arranged(self.task.inputs(records[chunk], self.device))
            with torch.no_grad():
                outputs = self.forward(inputs)
            yield chunk, outputs

    def _arrays(self) -> dict[str, Tensor]:
        # Looked up each time, since a layer may rebind a buffer instead of changing it in place.
        return dict(self._module.named_parameters()) | dict(self._module.named_buffers())


class Undefended:
    """A served model that nothing stands in front of, so that records can go straight to it."""

    def __init__(self, network: Network, weights: Tensor) -> None:
        self._network, self._weights, self.device = network, weights, str(network.device)

    def __call__(self, records: Records | Array) -> Floats:
        return self._network.logits(self._weights, records)

    def measure(self, measure: Measure, records: Records) -> Floats:
        return self._network.measure(measure, self._weights, records)


def answers_to(query: Callable[[Array], Floats], records: Records) -> Floats:
    """Return what a served model answers to each of the records."""
    if isinstance(query, Undefended):
        return query(records)
    return np.concatenate([query(records.features(part)) for part in records.blocks()])


def measure_answers(
    model: ModelFactory, measure: Measure, query: Callable[[Array], Floats], records: Records
) -> Floats:
    """Measure a served model's answers, as `Network.measure` does a model's outputs."""
    if isinstance(query, Undefended):
        return query.measure(measure, records)
    # A defence may answer probabilities so near 1 that float32 would round them.
    kind = torch.float64 if model.task.has_classes else torch.float32
    answers = (
        (part, torch.tensor(query(records.features(part)), dtype=kind))
        for part in records.blocks(math.prod(model.output_shape))
    )
    return _measured(model.task, measure, answers, records)


def _gathered(batches: Iterator[tuple[slice, Tensor]]) -> Iterator[tuple[slice, Tensor]]:
    """Join batches of few outputs, since measuring each alone costs as much as running it."""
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

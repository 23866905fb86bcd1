"""A model's arrays as one flat vector, the form in which weights travel through a federation."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor, nn

from fedaudit.models.adapt import fixed_buffers


@dataclass(frozen=True)
class Slot:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    span: slice


@dataclass(frozen=True)
class Layout:
    """Where each named array lies in the vector. Trainable parameters come first, then buffers."""

    slots: tuple[Slot, ...]
    parameters: int
    """The length of the vector's trainable part."""

    @classmethod
    def of_arrays(cls, arrays: Mapping[str, Tensor], buffers: Collection[str] = ()) -> Self:
        """Lay out named arrays. An array of whole numbers always counts as a buffer."""
        fixed = {*buffers, *(name for name in arrays if not arrays[name].is_floating_point())}
        slots, start = [], 0
        for name in sorted(arrays, key=fixed.__contains__):
            array = arrays[name]
            span = slice(start, start + array.numel())
            slots.append(Slot(name, tuple(array.shape), array.dtype, span))
            start = span.stop
        return cls(tuple(slots), sum(arrays[name].numel() for name in arrays.keys() - fixed))

    @classmethod
    def of_module(cls, module: nn.Module) -> Self:
        """Lay out all that training can change in a module, which has to be in training mode."""
        arrays = {name: p.detach() for name, p in module.named_parameters() if p.requires_grad}
        moving = module.state_dict().keys() - fixed_buffers(module)
        buffers = {name: buffer for name, buffer in module.named_buffers() if name in moving}
        return cls.of_arrays(arrays | buffers, buffers)

    @property
    def size(self) -> int:
        return int(self.slots[-1].span.stop)

    @cached_property
    def by_name(self) -> Mapping[str, Slot]:
        return {slot.name: slot for slot in self.slots}

    def pack(self, arrays: Mapping[str, Tensor], dtype: torch.dtype = torch.float32) -> Tensor:
        """Return one new vector of arrays, which are paired with their slots by name."""
        return torch.cat([arrays[slot.name].detach().reshape(-1).to(dtype) for slot in self.slots])

    def views(self, weights: Tensor) -> dict[str, Tensor]:
        """Return each array as a view of the vector, or of a stack of vectors."""
        stack = weights.shape[:-1]
        return {s.name: weights[..., s.span].view((*stack, *s.shape)) for s in self.slots}

    def unpack(self, weights: Tensor) -> dict[str, Tensor]:
        """Return each array as a copy in its own type."""
        views = self.views(self.made_valid(weights))
        return {slot.name: views[slot.name].to(slot.dtype, copy=True) for slot in self.slots}

    def made_valid(self, weights: Tensor) -> Tensor:
        """Round counters and clip variances at zero, which averaging or noise may call for."""
        if self.parameters == self.size:
            return weights
        weights = weights.clone()
        for slot in self.slots:
            if not slot.dtype.is_floating_point:
                weights[slot.span].round_()
            if slot.name.endswith(("running_var", "num_batches_tracked")):
                weights[slot.span].clamp_(min=0)
        return weights
